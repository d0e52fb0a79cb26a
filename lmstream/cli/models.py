"""The commands that look at a model, or put it to use."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lmstream.cli.terminal import Json, Model, Run, Settings, show
from lmstream.formats import to_json

app = typer.Typer()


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
    from lmstream.commands.eval import evaluate

    with open_console(sys.stderr) as console:
        record = evaluate(model, given, every_block, console)
    show(to_json(record, indent=2) if as_json else describe_evaluation(record))


@app.command()
def sample(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 100,
    seed: Annotated[int | None, typer.Option(help="Gives the same text each time.")] = None,
    device: Annotated[str, typer.Option(help="As train.device; cpu leaves a busy GPU alone.")] = "auto",
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
) -> None:
    """Generate text."""
    from lmstream.commands.sample import sample
    from lmstream.run.console import open_console

    with open_console(sys.stderr) as console:
        text = sample(model, prompt, tokens, seed, device, console, raw)
    show(text)


@app.command()
def predict(
    model: Model,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The records: a file, folder, glob or URL.")],
    settings: Settings = None,
    to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .jsonl or .csv file. Left out: standard output.")
    ] = None,
    form: Annotated[str | None, typer.Option("--format", help="jsonl or csv. Left out: by --to.")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens of a chat model's reply.")] = 256,
) -> None:
    """Label, answer or reply to each record of a file."""
    from lmstream.config.load import read_settings, split_arguments
    from lmstream.run.console import Console, open_console

    given = read_settings(*split_arguments(settings or []))
    from lmstream.commands.predict import predict

    # Bars would be drawn over rows that go to the same terminal.
    with (open_console if to or not sys.stdout.isatty() else Console)(sys.stderr) as console:
        predict(model, file, given, to, form, tokens, console)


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
    show(to_json(batch) if as_json else describe_blocks(batch))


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
