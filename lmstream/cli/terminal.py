"""The arguments that several commands take, and their ways of printing and leaving."""

import sys
from contextlib import AbstractContextManager
from typing import Annotated, Any

import typer

from lmstream.phrases import printable, write
from lmstream.run.signals import Signals

RUN_HELP = "A run directory. Left out: the current directory, or the latest under runs/."
Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE.yaml] [KEY=VALUE]...", help="A YAML file, then overrides."),
]
Run = Annotated[str | None, typer.Argument(metavar="[RUN]", help=RUN_HELP)]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a checkpoint, a model folder or a hub name.")
]
Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON document; all else goes to standard error.")
]


def caught_signals() -> AbstractContextManager[Signals]:
    """Before the imports, which take long enough for a signal to fall among them."""
    return Signals().caught(to_the_end=True)


def leave(status: dict[str, Any]) -> None:
    raise typer.Exit(status["exit_code"] or 0)


def show(text: str, to_error: bool = False, clear: bool = False) -> None:
    stream = sys.stderr if to_error else sys.stdout
    home = "\x1b[H\x1b[J" if clear and stream.isatty() else ""
    write(stream, f"{home}{printable(text)}\n")
