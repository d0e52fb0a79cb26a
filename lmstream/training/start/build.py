"""Builds a `Trainer` from the newest good checkpoint, or from the base model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from lmstream.base.config.registry import HOOKS
from lmstream.base.config.resolved import SizedConfig
from lmstream.base.config.sources import sources_of
from lmstream.data.loader import DataLoader
from lmstream.engine.build import build_engine, load_weights
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model.weights import stored_dtype
from lmstream.engine.sizing import precision_settings
from lmstream.engine.tasks.task import Task
from lmstream.run.checkpoint_store import Retention, StoredPart, read_state
from lmstream.run.events import SelectionChanged, parse_line, to_line
from lmstream.run.metrics_log import MetricsLog
from lmstream.training.checkpoint.checkpointer import Checkpointer
from lmstream.training.checkpoint.contents import CheckpointSource, Stateful, restore_parts
from lmstream.training.checkpoint.writer import AsyncCheckpointWriter
from lmstream.training.drop_lists import keep_drop_list, kept_drop_list
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.retain import RetainSet
from lmstream.training.loop.divergence import DivergenceDetector
from lmstream.training.loop.follower import CorpusFollower
from lmstream.training.loop.hook import HookContext
from lmstream.training.loop.metrics import MetricsProcessor
from lmstream.training.loop.oom_retry import OomRetry
from lmstream.training.loop.optimizer import Optimizer
from lmstream.training.loop.selector import SELECTION_KEYS, Selector
from lmstream.training.loop.state import TrainState
from lmstream.training.loop.trainer import Trainer
from lmstream.training.loop.unfreezing import Unfreezer
from lmstream.training.start import run_start
from lmstream.training.start.context import RunContext, report_metrics_gaps
from lmstream.training.start.data_pipeline import DataPipeline, build_data
from lmstream.training.start.estimate import Workload
from lmstream.training.start.preflight import Preflight, check_checkpoint_fits, report_plan, report_times
from lmstream.training.start.resume_check import ResumeCheck
from lmstream.training.start.rule_change import RuleChange

OnSpeed = Callable[[float], None]


@dataclass(frozen=True)
class _Parts:
    """What a step needs, as of the checkpoint. Only the optimizer's state is not allocated yet."""

    config: SizedConfig
    engine: Engine
    loader: DataLoader
    state: TrainState
    optimizer: Optimizer
    unfreezer: Unfreezer
    follower: CorpusFollower
    selector: Selector
    selection: SelectionChanged | None  # of this start; the loader has it, and the journal not yet
    eval_set: EvaluationSet
    retain_set: RetainSet | None
    stored: dict[str, Stateful]  # the parts that a checkpoint stores, by name


@contextmanager
def build_trainer(context: RunContext) -> Iterator[Trainer]:
    """Builds the data, the engine and the loop, and prints the plan. Every process calls this.

    Each `auto` setting gets its value as soon as the part that decides it exists.
    """
    reporter = context.live.reporter
    automatic = run_start.automatic_keys(context)
    config, device = run_start.set_up_device(context, automatic)
    checkpoint = run_start.find_checkpoint(context)
    resume_check = ResumeCheck(context)
    spec = resume_check.check_tokenizer(run_start.load_spec(context, checkpoint), bool(checkpoint))
    _read_own_drop_list(context)
    task, data = build_data(config, device, spec, context.corpora, reporter.progress)
    resume_check.check_template(task.encoder)
    data = replace(data, warn=reporter.set_warning, on_draw=partial(run_start.store_eval_set, context))
    with data:
        engine, loader, eval_set = _load(context, task, data, device, checkpoint, "eval.blocks" in automatic)
        sized = SizedConfig.of(data.config, precision_settings(data.config, engine.device))
        parts = _restore(context, sized, engine, loader, eval_set, checkpoint, resume_check)
        workload = Workload(parts.config, engine, loader, parts.state.next_position)
        with device.raising_on_oom(), device.detecting_shared_gpu():
            speed = reporter.status.tokens_per_second if device.hardware == context.journal.hardware else None
            preflight = _resolve(context, parts, workload)
            at_once = SELECTION_KEYS if parts.selection else frozenset()
            run_start.journal_the_start(
                context, parts.state.step, preflight.config, automatic, device.hardware, spec, at_once
            )
            if parts.selection:
                parts.selector.record(parts.selection)
            on_speed = _report(context, preflight, workload, parts.state, speed)
            with _build_loop(context, parts, checkpoint, on_speed) as trainer:
                yield trainer


def _read_own_drop_list(context: RunContext) -> None:
    """Puts the run's copy in place of the user's list, which may be edited while the run trains."""
    choice = context.corpora.train[0].choice
    if not (drop := choice.drop) or drop.path.parent == context.run.drop_lists:
        return
    with context.dist.sync_errors():
        if context.dist.is_main:
            keep_drop_list(context.run, drop)
    choice = choice._replace(drop=kept_drop_list(context.run, drop.digest))
    train = [replace(each, selection=each.selection_for(choice)) for each in context.corpora.train]
    context.corpora = replace(context.corpora, train=train)


def _load(
    context: RunContext,
    task: Task,
    data: DataPipeline,
    device: Device,
    checkpoint: Path | None,
    auto_blocks: bool,
) -> tuple[Engine, DataLoader, EvaluationSet]:
    """Tokenizing runs in the background while the weights load."""
    if not checkpoint:
        data.prefetch_first_window()
    with context.live.signals.interruptible():
        model = load_weights(data.config, task, device, checkpoint)
    eval_set = run_start.read_or_draw_eval_set(context, data, auto_blocks)
    loader = data.loader(eval_set, context.journal)
    with run_start.saving_base(context, task.spec) as save_base:
        engine = build_engine(
            data.config, task, model, device, context.dist, loader, data.on_progress, checkpoint, save_base
        )
    return engine, loader, eval_set


def _restore(
    context: RunContext,
    config: SizedConfig,
    engine: Engine,
    loader: DataLoader,
    eval_set: EvaluationSet,
    checkpoint: Path | None,
    resume_check: ResumeCheck,
) -> _Parts:
    """Finds the run's place, takes in what changed while it was stopped, and checks that the data agree."""
    state = TrainState(context.journal, context.corpora.number)
    optimizer = Optimizer(engine, config.train)
    unfreezer = Unfreezer(engine, optimizer, context.journal, context.live.reporter)
    stored: dict[str, Stateful] = {
        StoredPart.STATE: state,
        StoredPart.LOADER: loader,
        StoredPart.UNFREEZER: unfreezer,
    }
    restore_parts(checkpoint, stored)
    with engine.device.raising_on_oom(), engine.device.detecting_shared_gpu():
        config, retain_set = run_start.read_or_write_base_text(
            context, config, engine, loader, eval_set, state
        )
    RuleChange(context, state, loader).take_in(resume_check.renders_otherwise)
    corpora = context.corpora.train
    follower = CorpusFollower(state, loader, corpora, engine.task.encoder, config, context.live, context.dist)
    follower.catch_up()
    resume_check.check_last_batch(state, loader)
    selector = Selector(state, loader, context.corpora, context.live.reporter)
    selection = _reselect(context, selector, config) if context.journal.started else None
    if context.dist.is_main and not (context.journal.started and context.corpora.is_stored):
        selector.check_new_plan()
    resume_check.store_sample(engine.task.encoder, loader, state, eval_set.arrays)
    return _Parts(
        config,
        engine,
        loader,
        state,
        optimizer,
        unfreezer,
        follower,
        selector,
        selection,
        eval_set,
        retain_set,
        stored,
    )


def _reselect(context: RunContext, selector: Selector, config: SizedConfig) -> SelectionChanged | None:
    """Takes in a choice of text or weights that differs from the run's latest. A new plan has it already."""
    if not context.corpora.is_stored:
        return None

    def decide() -> str | None:
        event = selector.decide(config, context.request.named, is_start=True)
        return to_line(event) if event else None

    with context.dist.sync_errors():
        line = context.dist.run_on_main(decide)
    if not line or not isinstance(event := parse_line(line, []), SelectionChanged):
        return None
    selector.apply(event)
    return event


def _resolve(context: RunContext, parts: _Parts, workload: Workload) -> Preflight:
    must_measure = parts.config.train.micro_batch == "auto"
    block_bytes = workload.measure_block(context.live.reporter.progress) if must_measure else None
    config = workload.resolve(block_bytes)
    estimate = workload.estimate(config, block_bytes)
    # After a rollback, the corpora still have the weights that the process began with.
    sources = zip(context.corpora.train, sources_of(config.data.train), strict=True)
    corpora = [replace(each, source=each.source._replace(weight=now.weight)) for each, now in sources]
    return Preflight(config, parts.engine, corpora, parts.eval_set, estimate)


def _report(
    context: RunContext, preflight: Preflight, workload: Workload, state: TrainState, speed: float | None
) -> OnSpeed | None:
    """Prints the plan. Without an earlier `speed`, it returns the function that prints the times later."""
    context.dist.run_on_main(partial(check_checkpoint_fits, preflight, context))
    report_plan(preflight, context, state.finished, timed=bool(speed))

    def on_speed(tokens_per_second: float) -> None:
        seconds = workload.tokens_per_block / tokens_per_second
        timed = workload.with_times(preflight.estimate, seconds, len(preflight.eval_set))
        report_times(preflight.config, timed, state.fraction_done, context.live.reporter)

    if not speed:
        return on_speed
    on_speed(speed)
    return None


@contextmanager
def _build_loop(
    context: RunContext, parts: _Parts, checkpoint: Path | None, on_speed: OnSpeed | None
) -> Iterator[Trainer]:
    engine = parts.engine
    state = parts.state
    live = context.live
    # This allocates the optimizer's state: last, so that a run that cannot fit has already said why.
    parts.unfreezer.apply(state.step)
    _keep_in_checkpoints(parts, StoredPart.OPTIMIZER, parts.optimizer, checkpoint)
    log = MetricsLog(live.directory, state.step, live.log_writer, parts.config.log.to)
    report_metrics_gaps(live, state.step)
    divergence = DivergenceDetector(state, engine, parts.loader, live.reporter)
    checkpointer = _build_checkpointer(context, parts, checkpoint, log, divergence)
    oom_retry = OomRetry(state, engine, context.journal, live.reporter, checkpointer)
    metrics = MetricsProcessor(state, engine, parts.loader, log, live, on_speed)
    trainer = Trainer(
        engine, parts.optimizer, state, parts.follower, oom_retry, metrics, divergence, checkpointer, live
    )
    log.on_record = trainer.on_record
    try:
        _add_hooks(context, trainer, parts, checkpoint)
        yield trainer
    finally:  # these refer back to the trainer, and would keep the model alive
        trainer.hooks.clear()
        log.on_record = lambda record: None


def _build_checkpointer(
    context: RunContext,
    parts: _Parts,
    checkpoint: Path | None,
    log: MetricsLog,
    divergence: DivergenceDetector,
) -> Checkpointer:
    settings = parts.config.checkpoint
    base_dtype = read_state(checkpoint)["base_dtype"] if checkpoint else stored_dtype(parts.engine.task.spec)
    source = CheckpointSource(parts.engine, context.run.base, base_dtype, parts.stored, context.journal)
    keep_alive = context.live.reporter.keep_alive
    writer = AsyncCheckpointWriter(context.store, source, log, context.make_room, keep_alive)
    return Checkpointer(
        context.store,
        Retention.of(settings),
        settings.background,
        writer,
        log,
        context.live,
        context.dist,
        healthy_through=lambda: parts.state.health.healthy_through,
        check_weights=divergence.check_weights,
    )


def _add_hooks(context: RunContext, trainer: Trainer, parts: _Parts, checkpoint: Path | None) -> None:
    hook_context = HookContext(
        state=parts.state,
        engine=parts.engine,
        optimizer=parts.optimizer,
        metrics=trainer.metrics,
        live=context.live,
        follower=parts.follower,
        selector=parts.selector,
        unfreezer=parts.unfreezer,
        oom_retry=trainer.oom_retry,
        eval_set=parts.eval_set,
        retain_set=parts.retain_set,
        callbacks=context.callbacks,
        last_records=context.dist.broadcast(trainer.metrics.metrics_log.last),
        report_evaluation=trainer.after_evaluation,
    )
    for name, path in HOOKS.items():
        hook = resolve_name(path)(hook_context)
        trainer.hooks.append(hook)
        if hasattr(hook, "state_dict"):
            _keep_in_checkpoints(parts, f"hook_{name}", hook, checkpoint)


def _keep_in_checkpoints(parts: _Parts, name: str, part: Stateful, checkpoint: Path | None) -> None:
    restore_parts(checkpoint, {name: part})
    parts.stored[name] = part
