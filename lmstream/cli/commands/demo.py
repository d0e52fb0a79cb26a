"""`demo`: fine-tunes distilgpt2 on the language reference that ships with Python."""

import re
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmstream.base import atomic, phrases
from lmstream.base.config import dotted
from lmstream.base.config.load import parse_overrides
from lmstream.base.errors import InputError
from lmstream.base.run_directory import RunDirectory, resume_command
from lmstream.base.signals import Signals
from lmstream.cli.commands.train import train
from lmstream.run.console import open_console
from lmstream.run.describe import table
from lmstream.run.records import RecordFile

_SETTINGS = {
    "run": "runs/demo",
    "model.name": "distilbert/distilgpt2",
    "data.block_size": 64,
    "train.steps": 60,
    "train.batch_size": 4,
    "train.lr": 2e-4,
    "checkpoint.every": "1m",
    "checkpoint.keep": 1,
    "eval.every": 30,
    "sample.prompts": ['The "for" statement is used to'],
    "sample.tokens": 48,
    "log.every": 5,
}


def demo(overrides: Sequence[str], signals: Signals) -> dict[str, Any]:
    given = parse_overrides(overrides)
    unset_steps = {"train.steps": None} if given.keys() & {"train.epochs", "train.tokens"} else {}
    config = dotted.build(dotted.PLACEHOLDERS | _SETTINGS | unset_steps | given)
    run = RunDirectory.at(config.run)
    if "data.train" not in given:
        config = dotted.with_changes(config, {"data.train": _write_corpus(run.path / "python-topics.txt")})
    status = train(config, signals=signals)
    if status["state"] == "finished":
        open_console().info(_describe_outcome(run, status["step"]))
    return status


def python_topics() -> str:
    """Returns Python's reference without its many repeated paragraphs, which would leak held-out text."""
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in re.split(r"\n\s*\n", topics[name]):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph.strip("\n"))
    return "\n\n".join(filter(None, paragraphs.values())) + "\n"


def _write_corpus(path: Path) -> Path:
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_file(path, python_topics())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "set `run` to a writable folder") from None
    return path


def _describe_outcome(run: RunDirectory, step: int) -> str:
    losses = [phrases.decimal(record["loss"], 3) for record in RecordFile(run.metrics).of_kind("eval")]
    samples = [textwrap.indent(row["texts"][0], "    ") for row in RecordFile(run.samples).of_kind("sample")]
    folder = shlex.quote(str(run.path))
    lines = [f"\nheld-out loss: {losses[0]} before, {losses[-1]} after"] if losses else []
    lines += [f"\nsample before:\n{samples[0]}", f"\nsample after:\n{samples[-1]}"] if samples else []
    commands = table(
        ("train on", f"{resume_command(run.path)} train.steps={2 * step}"),
        ("look", f"lmstream status {folder}"),
        ("watch", f"tensorboard --logdir {shlex.quote(str(run.tensorboard))}"),
        ("generate", f"lmstream sample {folder} --prompt 'A class definition'"),
    )
    return "\n".join([*lines, "\ntry next:", textwrap.indent(commands, "    ")])
