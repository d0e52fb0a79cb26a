"""What the names of files and folders say about source code: its languages, and what nobody wrote by hand."""

import re

_LANGUAGES = """
    py pyi pyx pxd c h cc cpp cxx c++ hh hpp hxx h++ inl ipp tcc inc cu cuh cl m mm s asm rs go zig nim d v sv
    svh vhd vhdl java kt kts scala sc groovy clj cljs cljc cs fs fsi fsx vb swift dart ts tsx mts cts jsx vue
    svelte astro coffee elm rb rake php pl pm lua tcl r jl f f90 f95 f03 for hs lhs ml mli ex exs erl hrl lisp
    el scm rkt pas adb ads cob cbl sol lean gd cr hx sh bash zsh fish ps1 psm1 bat cmd awk vim sql proto
    thrift graphql gql tf hcl nix glsl hlsl wgsl metal vert frag
"""
_WEB_ASSETS = "js mjs cjs css scss sass less"
_SUPPORTING = """
    yaml yml toml ini cfg xml xsd xsl xslt jsonc json5 def td cmake mk mak am ac in m4 gradle sbt bzl bazel
    cabal gemspec csproj dockerfile jinja jinja2 j2 erb ejs hbs mustache liquid twig tmpl tpl pug haml jsp
    cshtml razor mdx adoc
"""
# A web site has scripts and styles too, and any folder may have settings. So only these show a program.
PROGRAM_ENDINGS = frozenset(_LANGUAGES.split())
WEB_ENDINGS = frozenset(_WEB_ASSETS.split())
_ENDINGS = PROGRAM_ENDINGS | WEB_ENDINGS | frozenset(_SUPPORTING.split())

JSON_SETTINGS = re.compile(r"package\.json|[jt]sconfig(\.[\w.-]+)?\.json")  # they hold no records
_SOURCE_NAME = re.compile(
    r"configure|(gnu)?makefile|(docker|container)file(\.[\w.-]+)?|(gem|rake|jenkins|vagrant|just|pod)file"
    rf"|cmakelists\.txt|go\.mod|meson\.build|{JSON_SETTINGS.pattern}"
)

RULE_FILES = (".gitignore", ".gitattributes")
CHECKOUT_SIGNS = (".git", ".hg", ".svn")
_PROJECT_FILES = """
    pyproject.toml setup.py package.json Cargo.toml go.mod pom.xml build.gradle build.gradle.kts
    CMakeLists.txt Gemfile composer.json mix.exs Package.swift
"""
PROJECT_SIGNS = frozenset(_PROJECT_FILES.split())
VIRTUAL_ENVIRONMENT_SIGN = "pyvenv.cfg"

VENDORED_FOLDER = re.compile(
    r"node_modules|bower_components|jspm_packages|_?vendor(ed)?|(third|3rd)[-_]?party|(site|dist)-packages"
    r"|(?-i:Pods|Carthage)",
    re.IGNORECASE,
)
GENERATED_FOLDER = re.compile(r"__pycache__|__generated__|CMakeFiles|htmlcov|[^/]*\.(egg|dist)-info")
GENERATED_FILE = re.compile(
    r".*\.(lock|lockb|lockfile|pyc|(js|css)\.map)|(package|pnpm)-lock\.\w+|packages\.lock\.json|go\.sum"
    r"|npm-shrinkwrap\.json|.*_pb2(_grpc)?\.pyi?|.*[._]pb(\.gw)?\.(go|cc|h|c|swift|dart|rb|js|ts|d\.ts)"
    r"|.*\.(generated\.\w+|designer\.cs|(g|freezed)\.dart)"
)
MINIFIED_FILE = re.compile(r".*[.-]min\.(m?js|css)")
SECRET_FILE = re.compile(
    r"(.*\.)?env|.*\.(pem|key|p12|pfx|jks|keystore|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?"
    r"|(.*[._-])?(secrets?|credentials?|passwords?)([._-][\w.-]*)?\.(ya?ml|toml|ini|cfg|xml|json|txt)"
    r"|secrets?|credentials?|passwords?|(api[_-]?key|token)(\.txt)?|kubeconfig|htpasswd|netrc"
    r"|wp-config\.php|local_settings\.py"
)


def ending_of(name: str) -> str:
    _, dot, ending = name.rpartition("/")[2].rpartition(".")
    return ending.lower() if dot else ""


def is_source_file(name: str) -> bool:
    return ending_of(name) in _ENDINGS or bool(_SOURCE_NAME.fullmatch(name.rpartition("/")[2].lower()))
