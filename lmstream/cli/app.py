"""The commands. Each imports its own code, so that `--help` and `status` answer at once."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from lmstream import __version__
from lmstream.cli import language, models
from lmstream.cli.terminal import RUN_HELP, Json, Run, Settings, caught_signals, leave, show
from lmstream.errors import LmstreamError
from lmstream.formats import to_json

app = typer.Typer(
    help="Fine-tune language models for weeks on corpora far larger than memory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(models.app)
app.add_typer(language.app)


class _ListsSettings(typer.core.TyperCommand):
    """A command whose help ends with every setting. The schema is imported only if help is asked for."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from lmstream.config.reference import settings_help

        formatter.write(f"\nSettings, with their defaults:\n{settings_help(formatter.width)}\n")


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"lmstream {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(cls=_ListsSettings)
def train(settings: Settings = None) -> None:
    """Start a run, or resume it if it exists.

    Example: lmstream train model.name=openai-community/gpt2 data.train=corpus/
    """
    with caught_signals() as signals:
        from lmstream.commands.train import train
        from lmstream.config.load import load_config, split_arguments

        leave(train(load_config(*split_arguments(settings or [])), signals=signals))


@app.command()
def resume(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN] [KEY=VALUE]...", help=RUN_HELP)
    ] = None,
    replan: Annotated[
        bool, typer.Option("--replan", help="Begin a fresh pass over the corpus as it is now.")
    ] = False,
) -> None:
    """Resume a run with its stored settings."""
    with caught_signals() as signals:
        from lmstream.commands.resume import resume
        from lmstream.config.load import split_arguments

        leave(resume(*split_arguments(arguments or []), replan=replan, signals=signals))


@app.command()
def demo(overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None) -> None:
    """Fine-tune distilgpt2 on Python's reference, in runs/demo."""
    with caught_signals() as signals:
        from lmstream.commands.demo import demo

        leave(demo(overrides or [], signals))


@app.command()
def check(settings: Settings = None, as_json: Json = False) -> None:
    """Find what would fail, and estimate time, memory and disk."""
    _report_on("check", settings, as_json)


@app.command()
def profile(
    settings: Settings = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to trace.")] = 3,
    to: Annotated[Path, typer.Option(metavar="FILE", help="Where the trace goes.")] = Path("trace.json"),
    as_json: Json = False,
) -> None:
    """Write a torch profiler trace of a few steps."""
    _report_on("profile", settings, as_json, steps=steps, to=to)


@app.command()
def prepare(
    settings: Settings = None,
    part: Annotated[str | None, typer.Option(metavar="I/N", help="Only the Ith of N parts, from 1.")] = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="Write portable shards there.")] = None,
    as_json: Json = False,
) -> None:
    """Tokenize the whole corpus now, and report on it. Optional."""
    _report_on("prepare", settings, as_json, part=part, to=to)


@app.command()
def cache(
    settings: Settings = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete every shard. That costs only time.")] = False,
    as_json: Json = False,
) -> None:
    """Show the shard cache, or clear it."""
    from lmstream.commands.cache import cache
    from lmstream.config.load import read_settings, split_arguments

    report, text = cache(read_settings(*split_arguments(settings or [])), clear)
    show(to_json(report, indent=2) if as_json else text)


@app.command()
def status(
    run: Run = None,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the run until it ends.")] = False,
) -> None:
    """Say where a run is."""
    from lmstream.commands.status import follow
    from lmstream.run.directory import RunDirectory

    for status, text, last in follow(RunDirectory.find(run), watch):
        if last and as_json:
            show(to_json(status, indent=2))
        else:
            show(text if last else f"{text}\n", to_error=as_json, clear=watch)


@app.command()
def stop(run: Run = None) -> None:
    """Ask a live run to save and stop, and wait until it has."""
    from lmstream.commands.stop import stop
    from lmstream.run.console import open_console
    from lmstream.run.directory import RunDirectory

    stop(RunDirectory.find(run), open_console())


@app.command()
def save(run: Run = None) -> None:
    """Ask a live run to save and go on, and wait until it has."""
    from lmstream.commands.save import save
    from lmstream.run.console import open_console
    from lmstream.run.directory import RunDirectory

    save(RunDirectory.find(run), open_console())


@app.command()
def service(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN | SETTINGS...]", help=RUN_HELP)
    ] = None,
    install: Annotated[
        bool, typer.Option("--install", help="Write the unit where systemd finds it.")
    ] = False,
    system: Annotated[
        bool | None, typer.Option("--system/--user", help="Left out: --system for root.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Left out: lmstream- and the run's name.")] = None,
) -> None:
    """Print or install a systemd unit."""
    from lmstream.commands.service import plan_service

    planned = plan_service(arguments or [], system, name)
    show(planned.install() if install else planned.unit.text().rstrip())
    for warning in planned.warnings:
        show(f"warning: {warning}", to_error=True)


@app.command()
def schema() -> None:
    """Print a JSON Schema of the settings file, for editors."""
    from lmstream.commands.schema import schema

    show(schema())


def main() -> None:
    try:
        app(prog_name="lmstream")
    except LmstreamError as error:
        with suppress(OSError):  # the exit code matters more than a closed terminal
            if not error.reported_elsewhere:
                show(f"error: {error}", to_error=True)
        sys.exit(error.exit_code)
    finally:
        _release_closed_output()


def _report_on(command: str, settings: list[str] | None, as_json: bool, **options: Any) -> None:
    from lmstream.config.load import load_config, split_arguments
    from lmstream.run.console import open_console

    config = load_config(*split_arguments(settings or []))  # a mistake is told before torch is imported
    report_on = getattr(import_module(f"lmstream.commands.{command}"), command)
    with open_console(sys.stderr if as_json else sys.stdout) as console:
        report = report_on(config, console, **options)
    if as_json:
        show(to_json(report, indent=2))


def _release_closed_output() -> None:
    """Python exits 120 if its last flush fails, which would turn a clean stop into a failure."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
