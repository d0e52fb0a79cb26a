"""The shape that docs/architecture.md promises a reader."""

import ast
import inspect
import re
from pathlib import Path

import typer
from torch.nn.modules.module import register_module_forward_pre_hook

import lmstream
from lmstream.cli.app import app

SOURCE = Path(lmstream.__file__).parent
ROOT = SOURCE.parent


def test_commands_holds_one_file_for_each_command_and_nothing_else():
    files = {path.stem for path in (SOURCE / "commands").glob("*.py")} - {"__init__"}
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


def test_a_step_takes_the_calls_that_the_architecture_page_lists(bench):
    stacks = []

    def note_the_stack(module, _):
        if type(module).__name__ == "GPT2Model":
            frames = [each.frame.f_code for each in reversed(inspect.stack(0))]
            own = [each for each in frames if Path(each.co_filename).is_relative_to(SOURCE)]
            stacks.append(
                [(str(Path(each.co_filename).relative_to(SOURCE)), each.co_qualname) for each in own]
            )

    with register_module_forward_pre_hook(note_the_stack):
        assert (
            bench.cli("train", *bench.settings("train.steps=1", "eval.every=off", "sample.every=off")).code
            == 0
        )
    step = next(stack for stack in stacks if ("training/trainer.py", "Trainer.train_step") in stack)
    page = (ROOT / "docs/architecture.md").read_text()
    listed = re.findall(r"^\| \d+ \| \[`([\w.]+)`\]\(\.\./lmstream/(\S+)\) \|", page, re.MULTILINE)
    assert step[1:] == [(file, name) for name, file in listed], "below `main`"
    assert len(listed) <= 11
