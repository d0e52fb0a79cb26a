"""The manual's links lead somewhere, its commands and settings parse, and it stays short."""

import ast
import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest
import typer
import yaml

from lmstream.base.config import dotted
from lmstream.base.config.load import parse_overrides, read_file
from lmstream.cli.app import app
from lmstream.cli.legacy.flags import parse_flags

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCE = sorted(ROOT.glob("lmstream/**/*.py"))
CONFIGS = sorted(ROOT.glob("configs/*.yaml"))
MOST_WORDS = 29_200
CLI = typer.main.get_command(app)
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_ENDINGS = (".log", ".py", ".safetensors", ".txt")
SHELL_OPERATORS = {"|", "||", "&&", ";", ">"}


def name_of(path):
    return str(path.relative_to(ROOT))


def prose_of(page):
    return FENCED.sub("", page.read_text())


def blocks_of(page, language):
    return [body for kind, body in FENCED.findall(page.read_text()) if kind == language]


def spans_of(page):
    return [" ".join(each.split()) for each in re.findall(r"`([^`]+)`", prose_of(page))]


def leads_somewhere(target, anchor):
    if not (anchor and target.is_file()):
        return target.exists() and not anchor
    headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def links_of(page):
    links = re.findall(r"\]\((?!http)([^()#\s]*)#?([^()\s]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def commands_in(script):
    """The arguments of each `lmstream` command in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = list(lexer) if "lmstream " in line else []
        for start in (index + 1 for index, word in enumerate(words) if word == "lmstream"):
            yield list(takewhile(lambda word: word not in SHELL_OPERATORS, words[start:]))


def find_command(arguments):
    """Returns the command that the first words name, and the words after them."""
    command = CLI
    while arguments and arguments[0] in getattr(command, "commands", {}):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


def check_settings(arguments):
    settings = parse_overrides([each for each in arguments if re.match(r"[\w.]+=", each)])
    examples = [read_file(ROOT / each) for each in arguments if each.startswith("configs/")]
    dotted.build(dotted.PLACEHOLDERS | (examples[0] if examples else {}) | settings)


def check_command(arguments):
    """Raises what the real parser would, and runs nothing."""
    command, rest = find_command(arguments)
    if rest in (["--help"], ["--version"]):
        return
    assert not hasattr(command, "commands"), f"lmstream {shlex.join(arguments)} names no command"
    command.make_context(command.name, list(rest))
    if command.name == "legacy":
        parse_flags(rest)
    check_settings(rest)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    assert [link for link in links_of(page) if not leads_somewhere(*link)] == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n\n[a](#a-title) [b](#comment) [c](gone.md)\n\n```sh\n# comment\n```\n")
    assert [leads_somewhere(*link) for link in links_of(page)] == [True, False, False]


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_every_page_that_the_code_names_exists():
    others = [*ROOT.glob("tools/**/*.py"), *ROOT.glob("examples/*.ipynb")]
    named = [
        (name_of(path), page, anchor)
        for path in [*SOURCE, *CONFIGS, *others]
        for page, anchor in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text())
    ]
    assert named
    assert [each for each in named if not leads_somewhere(ROOT / each[1], each[2])] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_command_on_a_page_parses(page):
    for script in blocks_of(page, "sh"):
        for arguments in commands_in(script):
            check_command(arguments)
    for span in spans_of(page):
        if span.startswith("lmstream ") and "COMMAND" not in span:
            [arguments] = commands_in(span)
            if find_command(arguments)[1]:  # a sentence may name a command without its arguments
                check_command(arguments)


@pytest.mark.parametrize("page", [each for each in PAGES if each.name != "CHANGELOG.md"], ids=name_of)
def test_every_setting_on_a_page_parses(page):
    for block in blocks_of(page, "yaml"):
        dotted.build(dotted.PLACEHOLDERS | dotted.flatten(yaml.safe_load(block) or {}))
    group = "|".join(dotted.SECTIONS)
    for span in spans_of(page):
        if re.match(rf"'?(({group})\.\w+|task)=", span):
            check_settings(shlex.split(span))
        elif re.fullmatch(rf"({group})\.\w+", span) and not span.endswith(FILE_ENDINGS):
            assert span in dotted.KEYS


def test_the_commands_in_the_configs_and_in_the_help_parse():
    examples = [
        example
        for path in [*CONFIGS, ROOT / "lmstream/cli/app.py"]
        for example in re.findall(r"(?:^#  |Example:) (.*lmstream .*)", path.read_text(), re.MULTILINE)
    ]
    assert len(examples) > len(CONFIGS)
    for arguments in commands_in("\n".join(examples)):
        check_command(arguments)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("lmstream dedup data.train=corpus/", "Missing"),
        ("lmstream trian settings.yaml", "names no command"),
        ("while lmstream status --wach; do :; done", "No such option"),
        ("lmstream train \\\n train.learning_rate=1", "train.learning_rate"),
        ("srun lmstream train train.schedule=cosin | tee log", "cannot be cosin"),
        ("lmstream train configs/absent.yaml", "cannot read"),
    ],
)
def test_a_wrong_command_is_noticed(line, cause):
    [arguments] = commands_in(line)
    with pytest.raises(Exception, match=cause):
        check_command(arguments)


def test_the_commands_page_has_every_flag_of_every_command():
    table = (ROOT / "docs/reference/commands.md").read_text().partition("## ")[0]
    listed = {}
    for synopsis in re.findall(r"^\| `(.*?)` \|", table, re.MULTILINE):
        command, rest = find_command(synopsis.split())
        listed.setdefault(command, set()).update(re.findall(r"--[\w-]+", " ".join(rest)))
    listed[CLI.commands["sample"]] |= listed[CLI.commands["chat"]]
    listed[CLI.commands["legacy"]] -= {"--print_yaml"}  # legacy has a parser and a page of its own
    commands = [
        leaf for each in CLI.commands.values() for leaf in getattr(each, "commands", {"": each}).values()
    ]
    assert listed == {
        command: {
            flag for each in command.params for flag in [*each.opts, *each.secondary_opts] if flag[0] == "-"
        }
        for command in commands
    }


def test_troubleshooting_quotes_real_messages():
    strings = "\n".join(
        node.value
        for path in SOURCE
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    page = (ROOT / "docs/guides/troubleshooting.md").read_text()
    quoted = re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)
    assert quoted
    assert [part for each in quoted for part in each.split("…") if part.strip() not in strings] == []


def test_the_manual_is_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    assert sum(len(page.read_text().split()) for page in pages) <= MOST_WORDS
