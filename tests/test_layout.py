"""The shape that docs/architecture.md promises a reader."""

import ast
from pathlib import Path

import typer

import lmstream
from lmstream.cli.app import app

SOURCE = Path(lmstream.__file__).parent


def test_commands_holds_one_file_for_each_command_and_nothing_else():
    files = {path.stem for path in (SOURCE / "cli/commands").glob("*.py")} - {"__init__"}
    assert files == set(typer.main.get_command(app).commands)


def test_every_module_and_public_class_has_a_docstring():
    missing = []
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__main__.py"}:
        module = ast.parse(path.read_text())
        public = [each for each in module.body if isinstance(each, ast.ClassDef) and each.name[0] != "_"]
        missing += [
            (path.name, getattr(each, "name", ""))
            for each in [module, *public]
            if not ast.get_docstring(each)
        ]
    assert missing == []
