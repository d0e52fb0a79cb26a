"""`check`: finds what would fail, and estimates time, memory and disk. It does not create a run."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from lmstream.base import disk
from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import sources_of
from lmstream.base.errors import DoesNotFitError, InputError, LmstreamError
from lmstream.base.progress import no_progress
from lmstream.base.run_directory import RunDirectory
from lmstream.data.corpora import Corpora, Corpus
from lmstream.data.files.storage import is_remote
from lmstream.data.kinds import with_kinds
from lmstream.data.report import describe_counts
from lmstream.engine.device.gpus import Card
from lmstream.engine.planning.cost import check_price, cost_of, describe_cost
from lmstream.engine.planning.recipes import make_plan
from lmstream.engine.planning.report import append_plan, describe_plan, plan_fields
from lmstream.engine.planning.target import Target
from lmstream.engine.tasks.prompter import Prompter
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.console import Console
from lmstream.run.describe import table
from lmstream.run.journal import Journal
from lmstream.run.request import ResolvedRequest
from lmstream.training.evaluation.quiz.examiner import context_of
from lmstream.training.evaluation.quiz.questions import open_quiz
from lmstream.training.launch.mirroring import check_mirror
from lmstream.training.launch.processes import process_count
from lmstream.training.launch.resolve import check_could_resume
from lmstream.training.start.corpus_profile import CorpusProfile
from lmstream.training.start.dry_run import dry_run
from lmstream.training.start.estimate import RunEstimate
from lmstream.training.start.preflight import cadence_warnings, describe_times


def check(config: Config, console: Console, show: int = 0, price: float | None = None) -> dict[str, Any]:
    check_price(price)
    run = RunDirectory.at(config.run)
    _check_run(run, config)
    quiz = open_quiz(config.eval.quiz, run, console.warn)
    processes = process_count(ResolvedRequest(config), Journal.in_memory())
    try:
        with dry_run(config, console) as (preflight, loader):
            prompter = Prompter.of(
                preflight.engine.objective, bool(quiz) and preflight.config.model.chats is True
            )
            for question in quiz:  # the chat template may refuse one
                context_of(prompter, question)
            estimate, counts = preflight.estimate, loader.counts
            reading_warnings = loader.warnings()
            profile = CorpusProfile.of(
                preflight.corpora, preflight.engine.task.encoder, preflight.config, console.progress, show
            )
    except DoesNotFitError as error:
        append_plan(error, config, processes)
        raise
    if processes > 1:
        console.info(f"these figures are for one process; the run will have {processes}")
    times = [*describe_times(estimate, fraction_done=0), ("cost", _describe_cost(estimate, price))]
    console.info(
        table(*preflight.describe(), *times, ("first window", describe_counts(counts)), *profile.describe())
    )
    for text in profile.describe_examples():
        console.info(text)
    warnings = [
        *reading_warnings.values(),
        *preflight.warnings(len(CheckpointStore(run.checkpoints).steps())),
        *cadence_warnings(config, estimate),
    ]
    for warning in warnings:
        console.warn(warning)
    if problems := preflight.blockers(processes):
        failure = InputError("this run would fail", *problems)
        append_plan(failure, config, processes)
        raise failure
    console.info("nothing stands in the way of this run")
    return {
        **asdict(estimate),
        "price": price,
        "cost": cost_of(estimate.seconds_left(0), 1, price),
        "rejected_share": counts.rejected_share,
        "warnings": warnings,
        **profile.fields(),
    }


def check_for_gpu(
    given: dotted.Settings, card: Card, gpus: int | None, price: float | None = None
) -> tuple[dict[str, Any], str]:
    """`check --gpu`: plans from the model's config alone. Returns the plan's fields, and its text."""
    check_price(price)
    config = dotted.build(given | {key: given.get(key) or "." for key in ("run", "data.train")})
    config = _with_local_kinds(config) if given.get("data.train") else config
    processes = config.train.processes
    target = Target(card, gpus or (1 if processes == "auto" else processes), price=price)
    plan = make_plan(config, target, list_corpus=bool(given.get("data.train")))
    return plan_fields(plan), describe_plan(plan)


def _with_local_kinds(config: Config) -> Config:
    """Finds the kind of each source of data.train, if the files are on this machine."""
    if not any(is_remote(entry) for source in sources_of(config.data.train) for entry in source.locations):
        with suppress(LmstreamError):  # the corpus may be only on the machine that will train
            corpora = Corpus.find_all("data.train", config.data.train, data=config.data)
            return with_kinds(config, Corpora(corpora, []), no_progress)[0]
    return config


def _describe_cost(estimate: RunEstimate, price: float | None) -> str | None:
    """The times are for one device. Several share the hours, so together they cost about the same."""
    cost = cost_of(estimate.seconds_left(0) if estimate.steps else estimate.epoch_seconds, 1, price)
    if cost is None:
        return None
    what = "the run's steps" if estimate.steps else "each epoch"
    return f"about {describe_cost(cost)} for {what}, at {price:g} for each GPU-hour"


def _check_run(run: RunDirectory, config: Config) -> None:
    """Checks that the run could start or resume."""
    run.check_no_foreign_files()
    if not disk.can_write(run.path):
        raise InputError(f"cannot write to {run.path}", "set `run` to a writable folder")
    if config.checkpoint.remote:
        check_mirror(run, config.checkpoint.remote)
    check_could_resume(run, config)
