"""The commands. Each imports its own code, so that `--help` and `status` answer at once."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from lmstream.errors import LmstreamError
from lmstream.formats import to_json
from lmstream.phrases import printable, write

app = typer.Typer(
    help="Fine-tune language models for weeks on corpora far larger than memory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_RUN_HELP = "A run directory. Left out: the current directory, or the latest under runs/."
Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE.yaml] [KEY=VALUE]...", help="A YAML file, then overrides."),
]
Run = Annotated[str | None, typer.Argument(metavar="[RUN]", help=_RUN_HELP)]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a checkpoint, a model folder or a hub name.")
]
Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON document; all else goes to standard error.")
]

_WATCH_SECONDS = 2.0


@app.command()
def train(settings: Settings = None) -> None:
    """Start a run, or resume it if it exists.

    Example: lmstream train model.name=openai-community/gpt2 data.train=corpus/
    """
    from lmstream.commands.train import train
    from lmstream.config.load import load_config, split_arguments

    train(load_config(*split_arguments(settings or [])))


@app.command()
def resume(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN] [KEY=VALUE]...", help=_RUN_HELP)
    ] = None,
) -> None:
    """Resume a run with its stored settings."""
    from lmstream.commands.train import resume
    from lmstream.config.load import split_arguments

    resume(*split_arguments(arguments or []))


@app.command()
def demo(overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None) -> None:
    """Fine-tune distilgpt2 on Python's reference, in runs/demo."""
    from lmstream.commands.demo import demo

    demo(overrides or [])


@app.command()
def prepare(settings: Settings = None, as_json: Json = False) -> None:
    """Tokenize the whole corpus now, and report on it. Optional."""
    from lmstream.config.load import load_config, split_arguments
    from lmstream.run.console import open_console

    config = load_config(*split_arguments(settings or []))
    from lmstream.commands.prepare import prepare

    with open_console(sys.stderr if as_json else sys.stdout) as console:
        report = prepare(config, console)
    if as_json:
        _print(to_json(report, indent=2))


@app.command()
def status(
    run: Run = None,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the run until it ends.")] = False,
) -> None:
    """Say where a run is."""
    from dataclasses import asdict

    from lmstream.run.directory import RunDirectory
    from lmstream.run.report import describe_status
    from lmstream.run.status import LIVE_STATES, read_status

    found = RunDirectory.find(run)
    while (current := read_status(found)).state in LIVE_STATES and watch:
        _print(describe_status(current) + "\n", to_error=as_json, clear=True)
        time.sleep(_WATCH_SECONDS)
    _print(
        to_json(asdict(current), indent=2) if as_json else describe_status(current),
        clear=watch and not as_json,
    )


@app.command("eval")
def evaluate(
    model: Model,
    settings: Settings = None,
    every_block: Annotated[bool, typer.Option("--all", help="Score every block of data.eval.")] = False,
    as_json: Json = False,
) -> None:
    """Score a model on the evaluation sample."""
    from lmstream.config.load import read_settings, split_arguments
    from lmstream.run.console import open_console
    from lmstream.run.report import describe_evaluation

    given = read_settings(*split_arguments(settings or []))
    from lmstream.commands.evaluate import evaluate

    with open_console(sys.stderr) as console:
        record = evaluate(model, given, every_block, console)
    _print(to_json(record, indent=2) if as_json else describe_evaluation(record))


@app.command()
def sample(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 100,
    seed: Annotated[int | None, typer.Option(help="Gives the same text each time.")] = None,
    device: Annotated[str, typer.Option(help="As train.device; cpu leaves a busy GPU alone.")] = "auto",
) -> None:
    """Generate text."""
    from lmstream.commands.sample import sample
    from lmstream.run.console import open_console

    with open_console(sys.stderr) as console:
        text = sample(model, prompt, tokens, seed, device, console)
    _print(text)


@app.command()
def peek(
    step: Annotated[int, typer.Option(min=1, help="The step to show, from 1.")],
    run: Run = None,
    as_json: Json = False,
) -> None:
    """Show the blocks of a step as text, with their files."""
    from lmstream.run.console import open_console
    from lmstream.run.directory import RunDirectory

    found = RunDirectory.find(run)
    from lmstream.commands.peek import describe_blocks, peek

    with open_console(sys.stderr) as console:
        batch = peek(found, step, console)
    _print(to_json(batch) if as_json else describe_blocks(batch))


@app.command()
def export(
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    run: Run = None,
    best: Annotated[
        bool, typer.Option("--best", help="The best checkpoint by evaluation, not the newest.")
    ] = False,
    dtype: Annotated[str | None, typer.Option(help="fp32, bf16 or fp16. Left out: the base model's.")] = None,
) -> None:
    """Write a model folder for from_pretrained."""
    from lmstream.run.console import open_console
    from lmstream.run.directory import RunDirectory

    found = RunDirectory.find(run)
    from lmstream.commands.export import export

    with open_console() as console:
        export(found, to, best, dtype, console)


def main() -> None:
    try:
        app(prog_name="lmstream")
    except LmstreamError as error:
        _print(f"error: {error}", to_error=True)
        sys.exit(error.exit_code)
    finally:
        _release_closed_output()


def _print(text: str, to_error: bool = False, clear: bool = False) -> None:
    stream = sys.stderr if to_error else sys.stdout
    home = "\x1b[H\x1b[J" if clear and stream.isatty() else ""
    write(stream, f"{home}{printable(text)}\n")


def _release_closed_output() -> None:
    """Python exits 120 if its last flush fails, which would turn a clean stop into a failure."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
