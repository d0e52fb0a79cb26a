"""The rules of .gitignore and .gitattributes, compared with git's own answers."""

import os
import shutil
import subprocess
import tempfile
from itertools import product
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lmstream.data.files.source_trees import FolderRules

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

FOLDERS = ["", "a/", "b/", "a/b/", "a/b/a/", "a/b.c/"]
FILES = [folder + name for folder, name in product(FOLDERS, ["a.c", "ab", "c", "1 ", "é.c", "#!", "[*"])]
PARTS = ["a", "b", "c", "*", "**", "*.c", "a*", "?", "?b", "??.c", "é*", "[ab]", "[!a]*", "[^b-c]", "?**"]
PARTS += ["[[:digit:]]*", "1\\ ", "1 ", "\\#!", "#!", "\\[\\*", "[*", "[]a]*", "c\\", ""]
PATTERNS = st.builds(
    lambda start, parts, end: start + "/".join(parts) + end,
    st.sampled_from(["", "", "/", "!", "!/"]),
    st.lists(st.sampled_from(PARTS), min_size=1, max_size=3),
    st.sampled_from(["", "", "/", "  ", "\r"]),
)
STATES = ["linguist-vendored", "-linguist-vendored", "!linguist-vendored", "linguist-vendored=false", "text"]
ATTRIBUTES = st.builds("{} {}".format, PATTERNS.filter(lambda each: " " not in each), st.sampled_from(STATES))
EXAMPLES = 60


def in_some_folders(lines):
    return st.dictionaries(st.sampled_from(FOLDERS[:4]), st.lists(lines, min_size=1, max_size=5), min_size=1)


@pytest.fixture(scope="module")
def checkout():
    with tempfile.TemporaryDirectory() as folder:
        for name in FILES:
            (Path(folder) / name).parent.mkdir(parents=True, exist_ok=True)
            (Path(folder) / name).touch()
        git(folder, "init")
        yield Path(folder)


def git(folder, *arguments):
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1"}
    paths = "\0".join(FILES).encode()
    done = subprocess.run(["git", *arguments], cwd=folder, input=paths, capture_output=True, env=environment)
    assert done.returncode in (0, 1), done.stderr
    return done.stdout.decode().split("\0")[:-1]


def write(checkout, name, lines):
    contents = {folder: "".join(f"{line}\n" for line in lines.get(folder, ())).encode() for folder in FOLDERS}
    for folder, content in contents.items():
        (checkout / folder / name).write_bytes(content)
    return contents


def rules_for(file, ignore, attributes):
    rules, folder = FolderRules().with_files(ignore.get("", b""), attributes.get("", b"")), ""
    for name in file.split("/")[:-1]:
        folder += f"{name}/"
        rules = rules.within(name).with_files(ignore.get(folder, b""), attributes.get(folder, b""))
    return rules, file[len(folder) :]


@settings(max_examples=EXAMPLES, deadline=None)
@given(in_some_folders(PATTERNS))
@example({"": ["[^/]*.c", "[*/[ab]", "a\\/c"]})
@example({"": ["*", "!*/", "!*.c"]})
@example({"": ["a/", "!a/a.c"], "a/": ["!c"]})
@example({"": ["*.c", "!a"], "a/": ["!/a.c"]})
@example({"": ["a/**", "!a/b/", "!a/**/c"]})
def test_the_ignored_files_are_those_of_git_check_ignore(checkout, lines):
    contents = write(checkout, ".gitignore", lines)
    found = {file: rules_for(file, contents, {}) for file in FILES}
    ignored = [file for file, (rules, name) in found.items() if rules.reason_for(name) == "git-ignored"]
    assert ignored == git(checkout, "check-ignore", "-z", "--stdin")


@settings(max_examples=EXAMPLES // 2, deadline=None)
@given(in_some_folders(ATTRIBUTES))
@example({"": ["a/** linguist-vendored", "b linguist-vendored"], "a/": ["*.c -linguist-vendored"]})
def test_the_vendored_files_are_those_of_git_check_attr(checkout, lines):
    contents = write(checkout, ".gitattributes", lines)
    found = [rules_for(file, {}, contents) for file in FILES]
    states = git(checkout, "check-attr", "-z", "--stdin", "linguist-vendored")[2::3]
    values = {"set": True, "unset": False, "false": False, "unspecified": None}
    assert [rules.vendored.value_of(name) for rules, name in found] == [values[state] for state in states]
