"""The commands for teaching a model a new language."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lmstream.cli.terminal import Json, Settings, caught_signals, leave, show
from lmstream.formats import to_json

app = typer.Typer()
tokenizer = typer.Typer(help="Make a tokenizer for a corpus.", no_args_is_help=True)
app.add_typer(tokenizer, name="tokenizer")


@tokenizer.command("train")
def train_tokenizer(
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    settings: Settings = None,
    kind: Annotated[str, typer.Option(help="bpe (byte-level) or sentencepiece (unigram).")] = "bpe",
    size: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10**7, help="Tokens. Left out: as many as the base model has."),
    ] = None,
    sample: Annotated[str, typer.Option(metavar="SIZE", help="The most text to learn from.")] = "100MB",
    as_json: Json = False,
) -> None:
    """Train a tokenizer on a sample of the corpus.

    Example: lmstream tokenizer train model.name=openai-community/gpt2 data.train=corpus/ --to tokenizer/
    """
    from lmstream.config.load import read_settings, split_arguments
    from lmstream.run.console import open_console

    given = read_settings(*split_arguments(settings or []))
    from lmstream.commands.tokenizer import train_tokenizer

    with open_console(sys.stderr if as_json else sys.stdout) as console:
        report = train_tokenizer(given, to, kind, size, sample, console)
    if as_json:
        show(to_json(report, indent=2))


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, options_metavar="FLAGS"
)
def legacy(context: typer.Context) -> None:
    """Run a command line of ru_transformers' run_lm_finetuning.py.

    It takes that script's flags, which docs/legacy.md lists, and any dotted.key=value.
    With --print_yaml it prints the equal settings instead.

    Example: lmstream legacy --output_dir=out --model_name_or_path=gpt2 --do_train --train_data_file=corpus
    """
    with caught_signals() as signals:
        from lmstream.commands.legacy import equal_yaml, run_legacy
        from lmstream.legacy.flags import parse_flags
        from lmstream.run.console import Console

        flags = parse_flags(context.args)
        if flags.print_yaml:
            show(equal_yaml(flags, Console(sys.stderr)).rstrip())
        else:
            leave(run_legacy(flags, Console(sys.stdout), signals))
