"""Defines every command's arguments, in the order that `--help` lists the commands.

Each command imports its implementation late. That keeps `--help` and `status` fast, and reports a mistake in
the settings before the slow import of torch.
"""

import atexit
import gc
import os
import re
import shutil
import sys
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer
from typer import Argument, Option

from lmstream import __version__
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.formats import to_json
from lmstream.base.imports import import_transformers
from lmstream.base.phrases import printable, write
from lmstream.base.run_directory import RunDirectory
from lmstream.base.signals import Signals

if TYPE_CHECKING:
    from lmstream.base.config.schema import Config
    from lmstream.run.console import Console

RUN_HELP = "A run directory. Left out: the current directory, or the latest under runs/."
Settings = Annotated[
    list[str] | None, Argument(metavar="[FILE.yaml] [KEY=VALUE]...", help="A YAML file, then overrides.")
]
Run = Annotated[str | None, Argument(metavar="[RUN]", help=RUN_HELP)]
RunAndOverrides = Annotated[list[str] | None, Argument(metavar="[RUN] [KEY=VALUE]...", help=RUN_HELP)]
Model = Annotated[str, Argument(metavar="MODEL", help="A run, a checkpoint, a model folder or a hub name.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document; all else goes to standard error.")]
NewFolder = Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")]
Part = Annotated[str | None, Option(metavar="I/N", help="Only the Ith of N parts, from 1.")]
Show = Annotated[int, Option(metavar="N", min=0, max=1000, help="Show N texts, and some rejected ones.")]
Tokens = Annotated[int, Option(min=1, help="The most tokens to generate.")]
Seed = Annotated[int | None, Option(help="Gives the same text each time.")]
DeviceName = Annotated[str, Option(help="As train.device; cpu leaves a busy GPU alone.")]
Temperature = Annotated[
    float | None, Option(min=0, max=10, help="0 takes the likeliest token. Left out: 0.8.")
]
TopP = Annotated[
    float | None, Option(min=0, max=1, help="Draw from this much probability. Left out: the top 50.")
]
System = Annotated[str | None, Option(metavar="TEXT", help="A chat model's system prompt.")]

app = typer.Typer(
    help="Fine-tune language models for weeks on corpora far larger than memory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
tokenizer = typer.Typer(help="Make a tokenizer for a corpus.", no_args_is_help=True)
app.add_typer(tokenizer, name="tokenizer")


class _CommandWithSettingsHelp(typer.core.TyperCommand):
    """A command whose help ends with every setting. The schema is imported only if help is asked for."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from lmstream.base.config.reference import settings_help

        formatter.write(f"\nSettings, with their defaults:\n{settings_help(formatter.width)}\n")


def _show_version(wanted: bool) -> None:
    if wanted:
        _print(f"lmstream {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(cls=_CommandWithSettingsHelp)
def train(settings: Settings = None) -> None:
    """Start a run, or resume it if it exists.

    Example: lmstream train model.name=openai-community/gpt2 data.train=corpus/
    """
    with _catch_signals() as signals:
        from lmstream.cli.commands.train import train

        _exit_with(train(_load_config(settings), signals=signals))


@app.command()
def resume(
    arguments: RunAndOverrides = None,
    replan: Annotated[
        bool, Option("--replan", help="Begin a fresh pass over the corpus as it is now.")
    ] = False,
) -> None:
    """Resume a run with its stored settings."""
    with _catch_signals() as signals:
        from lmstream.base.config.load import split_arguments
        from lmstream.cli.commands.resume import resume

        _exit_with(resume(*split_arguments(arguments or []), replan=replan, signals=signals))


@app.command()
def demo(overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...")] = None) -> None:
    """Fine-tune distilgpt2 on Python's reference, in runs/demo."""
    with _catch_signals() as signals:
        from lmstream.cli.commands.demo import demo

        _exit_with(demo(overrides or [], signals))


@app.command()
def check(
    settings: Settings = None,
    gpu: Annotated[
        str | None,
        Option(metavar="SIZE_OR_NAME", help="Plan for this GPU, such as 24GB or H100, without weights."),
    ] = None,
    gpus: Annotated[int | None, Option(metavar="N", min=1, help="How many such GPUs.")] = None,
    price: Annotated[
        float | None, Option(metavar="PER_GPU_HOUR", help="Turn the hours into a cost, at this price.")
    ] = None,
    show: Show = 0,
    as_json: Json = False,
) -> None:
    """Find what would fail, and estimate time, memory and disk.

    Example: lmstream check model.name=Qwen/Qwen3-8B data.block_size=2048 --gpu 24GB
    """
    if gpu is None:
        if gpus:
            raise InputError("--gpus needs --gpu", f"say which GPU, as in --gpu 80GB --gpus {gpus}")
        _run_report("check", settings, as_json, show=show, price=price)
        return
    if show:
        raise InputError("--show reads the corpus, and --gpu does not", "give one of them")
    from lmstream.engine.device.gpus import find_card

    card, given = find_card(gpu), _read_settings(settings)
    import_transformers()
    from lmstream.cli.commands.check import check_for_gpu

    report, text = check_for_gpu(given, card, gpus, price)
    if as_json:
        _print(text, to_stderr=True)
    _print(to_json(report, indent=2) if as_json else text)


@app.command()
def tune(
    budget: Annotated[str, Option(metavar="B", help="A duration such as 2h, or a share of the run: 15%.")],
    to: Annotated[Path, Option(metavar="FILE", help="The settings file to write, for `train`.")],
    settings: Settings = None,
    tries: Annotated[
        list[str] | None,
        Option("--try", metavar="KEY=A,B", help="Values to try; repeat it for more. Left out: the rate."),
    ] = None,
    forget: Annotated[
        str | None, Option(metavar="SHARE", help="The most that the loss on eval.retain may rise, as in 2%.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Choose the rate, or other settings, by short trials.

    Example: lmstream tune settings.yaml --budget 15% --to tuned.yaml
    """
    with _catch_signals() as signals:
        from lmstream.base.config.load import split_arguments
        from lmstream.cli.commands.tune import tune

        given, (name, _) = _read_settings(settings), split_arguments(settings or [])
        with _open_console(sys.stderr) as console:
            report, text = tune(given, name, to, budget, tries or [], forget, console, signals)
    if as_json:
        _print(text, to_stderr=True)
    _print(to_json(report, indent=2) if as_json else text)


@app.command()
def profile(
    settings: Settings = None,
    steps: Annotated[int, Option(min=1, help="How many steps to trace.")] = 3,
    to: Annotated[Path, Option(metavar="FILE", help="Where the trace goes.")] = Path("trace.json"),
    as_json: Json = False,
) -> None:
    """Write a torch profiler trace of a few steps."""
    _run_report("profile", settings, as_json, steps=steps, to=to)


@app.command()
def prepare(
    settings: Settings = None,
    part: Part = None,
    show: Show = 0,
    to: Annotated[Path | None, Option(metavar="DIR", help="Write portable shards there.")] = None,
    as_json: Json = False,
) -> None:
    """Tokenize the whole corpus now, and report on it. Optional."""
    _run_report("prepare", settings, as_json, part=part, to=to, show=show)


@app.command()
def dedup(
    to: Annotated[Path, Option(metavar="FILE", help="The list to write, for data.drop.")],
    settings: Settings = None,
    part: Part = None,
    exact: Annotated[bool, Option("--exact", help="Look only for exact copies, which is faster.")] = False,
    keep: Annotated[
        str,
        Option(metavar="WHICH", help="The copy to keep: first, last, newest, oldest, longest or a pattern."),
    ] = "first",
    as_json: Json = False,
) -> None:
    """Find copies and repeated paragraphs in the corpus, and texts that overlap data.eval.

    Example: lmstream dedup data.train=corpus/ --to drop.txt
    """
    given = _read_settings(settings)
    from lmstream.cli.commands.dedup import dedup

    with _open_console(sys.stderr if as_json else sys.stdout) as console:
        report = dedup(given, to, part, exact, console, keep)
    if as_json:
        _print(to_json(report, indent=2))


@app.command()
def cache(
    settings: Settings = None,
    clear: Annotated[bool, Option("--clear", help="Delete every shard. That costs only time.")] = False,
    as_json: Json = False,
) -> None:
    """Show the shard cache, or clear it."""
    from lmstream.cli.commands.cache import cache

    report, text = cache(_read_settings(settings), clear)
    _print(to_json(report, indent=2) if as_json else text)


@app.command()
def status(
    run: Run = None,
    as_json: Json = False,
    watch: Annotated[bool, Option("--watch", help="Follow the run until it ends.")] = False,
    every_run: Annotated[bool, Option("--all", help="List every run under the folder RUN.")] = False,
) -> None:
    """Say where a run is."""
    from lmstream.cli.commands.status import poll_status, status_of_all

    if every_run:
        if watch:
            raise InputError(
                "--watch follows one run", "leave out --all, or use `watch lmstream status --all`"
            )
        statuses, table = status_of_all(run)
        _print(to_json(statuses, indent=2) if as_json else table)
        return
    for status, text, last in poll_status(RunDirectory.find(run), watch):
        if last and as_json:
            _print(to_json(status, indent=2))
        else:
            _print(text if last else f"{text}\n", to_stderr=as_json, clear=watch)


@app.command()
def stop(run: Run = None) -> None:
    """Ask a live run to save and stop, and wait until it has."""
    from lmstream.cli.commands.stop import stop

    stop(_find_run(run), _open_console())


@app.command()
def save(run: Run = None) -> None:
    """Ask a live run to save and go on, and wait until it has."""
    from lmstream.cli.commands.save import save

    save(_find_run(run), _open_console())


@app.command("set")
def set_settings(arguments: RunAndOverrides = None) -> None:
    """Change the settings of a live run, or store the change for a stopped one.

    Example: lmstream set train.lr=2e-5 eval.every=1h
    """
    from lmstream.cli.commands.set import set_settings

    set_settings(*_run_and_overrides(arguments), _open_console())


@app.command()
def finish(
    run: Run = None,
    steps: Annotated[int | None, Option(metavar="N", min=1, help="Cool down for this many steps.")] = None,
    duration: Annotated[
        str | None, Option("--in", metavar="DURATION", help="Have the model by then, as in 8h.")
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Wait until a live run has finished.")] = False,
) -> None:
    """Cool a run down, then evaluate and export. A stopped run is resumed for it."""
    from lmstream.cli.commands.finish import finish

    _exit_with(finish(_find_run(run), steps, duration, wait, _open_console()))


@app.command()
def fork(
    to: NewFolder,
    arguments: RunAndOverrides = None,
    step: Annotated[int | None, Option(metavar="N", min=1, help="Left out: the newest checkpoint.")] = None,
) -> None:
    """Make a new, stopped run from a checkpoint."""
    from lmstream.cli.commands.fork import fork

    run, overrides = _run_and_overrides(arguments)
    fork(run, to, step, overrides, _open_console())


@app.command()
def service(
    arguments: Annotated[list[str] | None, Argument(metavar="[RUN | SETTINGS...]", help=RUN_HELP)] = None,
    install: Annotated[bool, Option("--install", help="Write the unit where systemd finds it.")] = False,
    system: Annotated[bool | None, Option("--system/--user", help="Left out: --system for root.")] = None,
    name: Annotated[str | None, Option(help="Left out: lmstream- and the run's name.")] = None,
) -> None:
    """Print or install a systemd unit."""
    from lmstream.cli.commands.service import plan_service

    service = plan_service(arguments or [], system, name)
    _print(service.install() if install else service.unit.text().rstrip())
    for warning in service.warnings():
        _print(f"warning: {warning}", to_stderr=True)


@app.command()
def schema() -> None:
    """Print a JSON Schema of the settings file, for editors."""
    from lmstream.cli.commands.schema import schema

    _print(schema())


@app.command("eval")
def evaluate(
    model: Model,
    settings: Settings = None,
    every_block: Annotated[bool, Option("--all", help="Score every block of data.eval.")] = False,
    recite: Annotated[
        bool, Option("--recite", help="Measure how much training text it gives back word for word.")
    ] = False,
    tasks: Annotated[
        str | None, Option(metavar="A,B", help="Run these tasks of lm-evaluation-harness.")
    ] = None,
    include_path: Annotated[Path | None, Option(metavar="DIR", help="A folder of tasks of your own.")] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="The most examples of each task.")] = None,
    fewshot: Annotated[int | None, Option(metavar="N", min=0, help="Solved examples in each prompt.")] = None,
    chat_template: Annotated[bool, Option("--chat-template", help="Ask the tasks as a user would.")] = False,
    as_json: Json = False,
) -> None:
    """Score a model on the evaluation sample and eval.quiz, or on benchmarks."""
    given = _read_settings(settings)
    options = {
        "include_path": include_path,
        "limit": limit,
        "fewshot": fewshot,
        "chat_template": chat_template,
    }
    measures = {"--all": every_block, "--tasks": tasks is not None, "--recite": recite}
    if len(asked := [flag for flag, is_given in measures.items() if is_given]) > 1:
        raise InputError(f"{asked[0]} and {asked[1]} score different texts", "give one of them")
    if tasks is not None:
        import_transformers()
        from lmstream.cli.commands.eval import describe_scores, evaluate_tasks
        from lmstream.run.console import Console

        record = evaluate_tasks(model, given, tasks, options, Console(sys.stderr))
        _print(to_json(record, indent=2) if as_json else describe_scores(record))
        return
    if unused := [name for name, value in options.items() if value is not None and value is not False]:
        raise InputError(
            f"--{unused[0].replace('_', '-')} needs --tasks", "name them, as in --tasks hellaswag"
        )
    import_transformers()
    if recite:
        from lmstream.cli.recite import describe_recital, measure_recital

        with _open_console(sys.stderr) as console:
            record = measure_recital(model, given, console)
        _print(to_json(record, indent=2) if as_json else describe_recital(record))
        return
    from lmstream.cli.commands.eval import describe_result, evaluate

    with _open_console(sys.stderr) as console:
        record = evaluate(model, given, every_block, console)
    _print(to_json(record, indent=2) if as_json else describe_result(record))


@app.command()
def compare(
    arguments: Annotated[
        list[str], Argument(metavar="MODEL MODEL... [SETTINGS...]", help="Runs, checkpoints or base models.")
    ],
    as_json: Json = False,
) -> None:
    """Score models on the same text, each against the first.

    Example: lmstream compare openai-community/gpt2 runs/a runs/b data.eval=valid.txt
    """
    settings = [
        each for each in arguments if re.search(r"=|\.ya?ml$", each.lower()) and not os.path.isdir(each)
    ]
    given = _read_settings(settings)
    import_transformers()
    from lmstream.cli.commands.compare import compare, describe_comparison

    with _open_console(sys.stderr) as console:
        report = compare([each for each in arguments if each not in settings], given, console)
    _print(
        to_json(report, indent=2)
        if as_json
        else describe_comparison(report, shutil.get_terminal_size().columns)
    )


@app.command()
def sample(
    model: Model,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    tokens: Tokens = 100,
    seed: Seed = None,
    device: DeviceName = "auto",
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    temperature: Temperature = None,
    top_p: TopP = None,
    system: System = None,
) -> None:
    """Generate text."""
    import_transformers()
    from lmstream.cli.commands.sample import GenerationOptions, sample

    options = GenerationOptions(tokens, seed, device, temperature, top_p, system)
    with _open_console(sys.stderr) as console:
        text = sample(model, prompt, options, console, raw)
    _print(text)


@app.command()
def chat(
    model: Model,
    tokens: Tokens = 1024,
    seed: Seed = None,
    device: DeviceName = "auto",
    temperature: Temperature = None,
    top_p: TopP = None,
    system: System = None,
) -> None:
    """Talk to a chat model, or to a run as far as it has trained."""
    import_transformers()
    from lmstream.cli.commands.chat import chat
    from lmstream.cli.commands.sample import GenerationOptions
    from lmstream.run.console import Console

    chat(model, GenerationOptions(tokens, seed, device, temperature, top_p, system), Console(sys.stderr))


@app.command()
def predict(
    model: Model,
    file: Annotated[str, Argument(metavar="FILE", help="The records: a file, folder, glob or URL.")],
    settings: Settings = None,
    to: Annotated[
        Path | None, Option(metavar="FILE", help="A .jsonl or .csv file. Left out: standard output.")
    ] = None,
    form: Annotated[str | None, Option("--format", help="jsonl or csv. Left out: by --to.")] = None,
    tokens: Annotated[
        int, Option(min=1, help="The most tokens of a chat model's reply, except in a quiz.")
    ] = 256,
    as_json: Annotated[
        bool, Option("--json", help="For a quiz: print one JSON document, with the score.")
    ] = False,
) -> None:
    """Label, answer or reply to each record of a file, or score a quiz.

    Example: lmstream predict runs/docs eval.quiz=quiz.csv --to answers.csv
    """
    if file.startswith("eval.quiz="):
        file, settings = file.partition("=")[2], [*(settings or []), file]
    if as_json and form and not to:
        raise InputError("--json and --format both choose what is printed", "give one of them, or add --to")
    given = _read_settings(settings)
    import_transformers()
    from lmstream.cli.commands.predict import predict
    from lmstream.run.console import Console

    # Draw no progress bars if the predictions are printed to the same terminal.
    with (_open_console if to or not sys.stdout.isatty() else Console)(sys.stderr) as console:
        report = predict(model, file, given, to, form, tokens, console, as_json)
    if as_json:
        _print(to_json(report, indent=2))


@app.command()
def peek(
    run: Run = None,
    step: Annotated[int | None, Option(min=1, help="The step to show, from 1.")] = None,
    steps: Annotated[str | None, Option(metavar="A:B", help="The steps to search, with both ends.")] = None,
    worst: Annotated[
        int | None, Option(metavar="N", min=1, help="Show the blocks that had the highest loss.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the blocks of a step, or the worst of many steps, with their files and lines.

    Example: lmstream peek --steps 900:1000 --worst 5
    """
    directory = _find_run(run)
    import_transformers()
    from lmstream.cli.commands.peek import describe_blocks, peek

    with _open_console(sys.stderr) as console:
        batch = peek(directory, step, console, steps, worst)
    _print(to_json(batch) if as_json else describe_blocks(batch))


@app.command()
def export(
    to: Annotated[str, Option(metavar="DIR", help="A new or empty folder, or hf://user/name.")],
    run: Run = None,
    best: Annotated[
        bool, Option("--best", help="The best checkpoint by evaluation, not the newest.")
    ] = False,
    dtype: Annotated[
        str | None, Option(help="fp32, bf16 or fp16; left out: the base model's. For gguf: f16 or q8_0.")
    ] = None,
    form: Annotated[str, Option("--format", help="hf (a model folder), adapter or gguf.")] = "hf",
    base: Annotated[str | None, Option(metavar="NAME", help="The base model's name on the Hub.")] = None,
    public: Annotated[bool, Option("--public", help="Upload to a public repository.")] = False,
    average: Annotated[
        int | None, Option(metavar="N", min=2, help="Average the N newest checkpoints.")
    ] = None,
    last: Annotated[
        bool,
        Option("--last", help="The newest checkpoint, even if a finished run's model/ has a better one."),
    ] = False,
) -> None:
    """Write the model for transformers, peft or llama.cpp, or upload it."""
    directory = _find_run(run)
    import_transformers()
    from lmstream.cli.commands.export import ExportOptions, export

    with _open_console() as console:
        export(
            directory,
            ExportOptions(to, best, dtype and dtype.lower(), form.lower(), base, public, average, last),
            console,
        )


@app.command()
def sync(run: Run = None) -> None:
    """Send a stopped run's trackers the steps that they lack."""
    from lmstream.cli.commands.sync import sync

    sync(_find_run(run), _open_console())


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, options_metavar="FLAGS"
)
def legacy(context: typer.Context) -> None:
    """Run a command line of ru_transformers' run_lm_finetuning.py.

    It takes that script's flags, which docs/reference/legacy.md lists, and any dotted.key=value.
    With --print_yaml it prints the equal settings instead.

    Example: lmstream legacy --output_dir=out --model_name_or_path=gpt2 --do_train --train_data_file=corpus
    """
    with _catch_signals() as signals:
        from lmstream.cli.commands.legacy import equivalent_yaml, run_legacy
        from lmstream.cli.legacy.flags import parse_flags
        from lmstream.run.console import Console

        flags = parse_flags(context.args)
        if flags.print_yaml:
            _print(equivalent_yaml(flags, Console(sys.stderr)).rstrip())
        else:
            _exit_with(run_legacy(flags, Console(sys.stdout), signals))


@tokenizer.command("train")
def train_tokenizer(
    to: NewFolder,
    settings: Settings = None,
    kind: Annotated[str, Option(help="bpe (byte-level) or sentencepiece (unigram).")] = "bpe",
    size: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=10**7,
            help="Tokens. Left out: the base model's; with --extend, 8,000 more.",
        ),
    ] = None,
    extend: Annotated[bool, Option("--extend", help="Add to the vocabulary of model.name.")] = False,
    sample: Annotated[str, Option(metavar="SIZE", help="The most text to learn from.")] = "100MB",
    as_json: Json = False,
) -> None:
    """Train a tokenizer on a sample of the corpus.

    Example: lmstream tokenizer train model.name=openai-community/gpt2 data.train=corpus/ --to tokenizer/
    """
    given = _read_settings(settings)
    from lmstream.cli.commands.tokenizer import train_tokenizer

    with _open_console(sys.stderr if as_json else sys.stdout) as console:
        report = train_tokenizer(given, to, kind, size, sample, console, extend)
    if as_json:
        _print(to_json(report, indent=2))


def main() -> None:
    atexit.register(gc.freeze)  # or Python spends seconds at exit, collecting torch's objects
    # By default, full collections recur all through the import of torch, and take a seventh of its time.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    try:
        app(prog_name="lmstream")
    except LmstreamError as error:
        with suppress(OSError):  # the exit code matters more than a closed terminal
            if not error.reported_elsewhere:
                _print(f"error: {error}", to_stderr=True)
        sys.exit(error.exit_code)
    finally:
        _redirect_closed_output()


def _load_config(arguments: list[str] | None) -> "Config":
    from lmstream.base.config.load import load_config, split_arguments

    return load_config(*split_arguments(arguments or []))


def _read_settings(arguments: list[str] | None) -> dict[str, Any]:
    from lmstream.base.config.load import read_settings, split_arguments

    return read_settings(*split_arguments(arguments or []))


def _find_run(name: str | None) -> RunDirectory:
    """Of two live runs, the latest is whichever has just written its status, so neither is chosen."""
    from lmstream.run.lock import is_locked

    live = [str(run.path) for run in RunDirectory.nearby() if is_locked(run)] if name is None else []
    if len(live) > 1:
        raise InputError(f"{len(live)} runs are live: {', '.join(live)}", "name the one that you mean")
    return RunDirectory.find(name)


def _run_and_overrides(arguments: list[str] | None) -> tuple[RunDirectory, list[str]]:
    from lmstream.base.config.load import split_arguments

    run, overrides = split_arguments(arguments or [])
    return _find_run(run), overrides


def _open_console(stream: TextIO | None = None) -> "Console":
    from lmstream.run.console import open_console

    return open_console(stream)


def _catch_signals() -> AbstractContextManager[Signals]:
    """Enter this before the slow imports, because a signal may arrive during them."""
    return Signals().installed(ignore_afterwards=True)


def _exit_with(status: dict[str, Any]) -> None:
    raise typer.Exit(status["exit_code"] or 0)


def _print(text: str, to_stderr: bool = False, clear: bool = False) -> None:
    stream = sys.stderr if to_stderr else sys.stdout
    clear_screen = "\x1b[H\x1b[J" if clear and stream.isatty() else ""
    write(stream, f"{clear_screen}{printable(text)}\n")


def _run_report(command: str, settings: list[str] | None, as_json: bool, **options: Any) -> None:
    """Runs `check`, `profile` or `prepare`, and prints its report as JSON if asked."""
    config = _load_config(settings)
    import_transformers()
    run_command = getattr(import_module(f"lmstream.cli.commands.{command}"), command)
    with _open_console(sys.stderr if as_json else sys.stdout) as console:
        report = run_command(config, console, **options)
    if as_json:
        _print(to_json(report, indent=2))


def _redirect_closed_output() -> None:
    """Points a closed stdout or stderr at /dev/null, or Python's last flush would fail and exit 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
