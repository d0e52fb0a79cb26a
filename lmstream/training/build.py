"""Builds a `Trainer` from the newest good checkpoint, or from the base model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from lmstream import phrases
from lmstream.checkpoint.checkpointer import Checkpointer
from lmstream.checkpoint.contents import CheckpointSource, Stateful, restore_parts, write_lora_base
from lmstream.checkpoint.store import Retention, StoredPart, find_damage, read_state
from lmstream.checkpoint.writer import AsyncCheckpointWriter
from lmstream.config import dotted
from lmstream.config.dotted import with_changes
from lmstream.config.schema import Config
from lmstream.config.traits import Trait
from lmstream.corpus.rules import reading_rules
from lmstream.data.loader import DataLoader
from lmstream.data.replay import ReplayPool
from lmstream.data.shard import tokens_in
from lmstream.device.device import NoDeviceError
from lmstream.distributed.devices import choose_device, connect_devices
from lmstream.engine.build import build_engine, load_weights, model_spec_for
from lmstream.engine.engine import Engine
from lmstream.engine.sizing import device_settings, precision_for, stale_settings, step_settings
from lmstream.errors import InputError, LmstreamError
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.evaluation.retain import RetainSet
from lmstream.model.load_errors import silence_libraries
from lmstream.model.spec import ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.model.weights import stored_dtype
from lmstream.run.events import Replanned, Start
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.request import automatic_settings, write_request
from lmstream.tasks.build import resolve_task
from lmstream.tokenizer import hub
from lmstream.training import schedule
from lmstream.training.base_text import BaseText
from lmstream.training.cadence import Cadences
from lmstream.training.callbacks import Callbacks
from lmstream.training.context import RunContext, report_metrics_gaps
from lmstream.training.data_pipeline import DataPipeline
from lmstream.training.default_rate import rate_settings
from lmstream.training.divergence import DivergenceDetector
from lmstream.training.estimate import Workload
from lmstream.training.eval_runner import EvalRunner
from lmstream.training.follower import CorpusFollower
from lmstream.training.interventions import Interventions
from lmstream.training.metrics import MetricsProcessor
from lmstream.training.oom_retry import OomRetry
from lmstream.training.optimizer import Optimizer
from lmstream.training.preflight import Preflight, check_checkpoint_fits, report_plan, report_times
from lmstream.training.resume_check import ResumeCheck
from lmstream.training.rollback import choose_checkpoint
from lmstream.training.rule_change import RuleChange
from lmstream.training.state import TrainState
from lmstream.training.trainer import Trainer
from lmstream.training.unfreezing import Unfreezer


@contextmanager
def build_trainer(context: RunContext) -> Iterator[Trainer]:
    """Builds every part of the trainer, restores its state, and prints the plan. Every process calls this.

    This is also where each `auto` setting gets its value, as soon as the part that decides it exists.
    """
    journal, dist, live, reporter = context.journal, context.dist, context.live, context.live.reporter
    config, progress, automatic = context.request.config, reporter.progress, _automatic_settings(context)

    # The device.
    with _explaining_lost_gpu(context):
        config = with_changes(config, stale_settings(config, journal, context.request.changed, dist))
        device = choose_device(config.train.device, precision_for(config, automatic, reporter.warn), dist)
        if device.is_cpu and context.request.config.train.device not in ("cpu", "auto"):
            raise NoDeviceError(f"torch {torch.__version__} finds no GPU")
    device.set_up(config.train.deterministic, config.train.tf32)
    connect_devices(device, dist)
    config = with_changes(config, device_settings(config, device))

    # The checkpoint, and the task.
    checkpoint = _find_checkpoint(context)
    resume_check = ResumeCheck(context)
    spec = resume_check.check_tokenizer(_load_spec(context, checkpoint), from_checkpoint=bool(checkpoint))
    task, task_settings = resolve_task(config, spec, context.corpora.train, progress)
    resume_check.check_template(task)
    config = with_changes(config, task_settings)

    on_draw = partial(_store_eval_set, context)
    with DataPipeline(context.corpora, task, config, progress, reporter.set_warning, on_draw) as pipeline:
        # The data and the model. Tokenizing runs in the background while the weights load.
        if not checkpoint:
            pipeline.prefetch_first_window()
        with live.signals.interruptible():
            model = load_weights(config, task, device, checkpoint)
        eval_set = _eval_set(context, pipeline, "eval.blocks" in automatic)
        loader, save_base = pipeline.loader(eval_set, journal), partial(_save_base, context, task.spec)
        engine = build_engine(config, task, model, device, dist, loader, progress, checkpoint, save_base)

        # The state that a checkpoint stores. To store more, add a part with state_dict and load_state_dict.
        state = TrainState(journal, context.corpora.number)
        optimizer = Optimizer(engine, config.train)
        unfreezer = Unfreezer(engine, optimizer, journal, reporter)
        parts: dict[str, Stateful] = {
            StoredPart.STATE: state,
            StoredPart.LOADER: loader,
            StoredPart.UNFREEZER: unfreezer,
        }
        restore_parts(checkpoint, parts)
        with device.raising_on_oom(), device.detecting_shared_gpu():
            retain_set = _base_text(context, config, engine, loader, eval_set, state)
        RuleChange(context, state, loader).take_in(resume_check.renders_otherwise)
        follower = CorpusFollower(state, loader, context.corpora.train, task, config, live, dist)
        follower.catch_up()
        resume_check.check_last_batch(state, loader)
        resume_check.store_sample(task, loader, state, eval_set.arrays)
        workload = Workload(config, engine, loader, state.next_position)

        with device.raising_on_oom(), device.detecting_shared_gpu():
            # The settings that depend on the size of the model and the run, and then the plan.
            speed = reporter.status.tokens_per_second if device.hardware == journal.hardware else None
            block_bytes = workload.measure_block(progress) if config.train.micro_batch == "auto" else None
            picked = step_settings(config.train, engine, workload.steps, block_bytes)
            picked |= rate_settings(config, engine.parameters, engine.weight_rms)
            config = with_changes(config, picked | schedule.warmup_settings(config.train, workload.steps))
            estimate = workload.estimate(config, block_bytes)
            _journal_the_start(context, state.step, config, automatic, device.hardware, spec)
            preflight = Preflight(config, engine, context.corpora.train, eval_set, estimate)
            dist.run_on_main(partial(check_checkpoint_fits, preflight, context))
            report_plan(preflight, context, state.finished, timed=bool(speed))

            def on_speed(tokens_per_second: float) -> None:
                seconds = workload.tokens_per_block / tokens_per_second
                timed = workload.with_times(estimate, seconds, len(eval_set))
                report_times(config, timed, state.fraction_done, reporter)

            if speed:
                on_speed(speed)

            # This allocates the optimizer's state: last, so that a run that cannot fit has already said why.
            unfreezer.apply(state.step)
            restore_parts(checkpoint, {StoredPart.OPTIMIZER: optimizer})
            parts[StoredPart.OPTIMIZER] = optimizer

            # Logging, checkpoints and evaluation.
            log = MetricsLog(live.directory, state.step, live.log_writer, config.log.to)
            log.on_record = callbacks = Callbacks(context.callbacks, engine, live)
            report_metrics_gaps(live, state.step)
            base_dtype = read_state(checkpoint)["base_dtype"] if checkpoint else stored_dtype(task.spec)
            source = CheckpointSource(engine, context.run.base, base_dtype, parts, journal)
            divergence = DivergenceDetector(state, engine, loader, reporter)
            checkpointer = Checkpointer(
                context.store,
                Retention.of(config.checkpoint),
                config.checkpoint.background,
                AsyncCheckpointWriter(context.store, source, log, context.make_room, reporter.keep_alive),
                log,
                live,
                dist,
                healthy_through=lambda: state.health.healthy_through,
                check_weights=divergence.check_weights,
            )
            oom_retry = OomRetry(state, engine, journal, reporter, checkpointer)
            metrics = MetricsProcessor(state, engine, loader, log, live, None if speed else on_speed)
            yield Trainer(
                engine,
                optimizer,
                follower,
                state,
                unfreezer,
                oom_retry,
                divergence,
                metrics,
                EvalRunner(engine, eval_set, retain_set, state, oom_retry, log, live),
                checkpointer,
                Cadences(state.step, dist.broadcast(log.last), bool(eval_set), dist.clock),
                Interventions(state, metrics, live, dist),
                callbacks,
                live,
            )


def _automatic_settings(context: RunContext) -> list[str]:
    request, world_size = context.request, context.dist.world_size
    automatic = automatic_settings(request.config, context.journal, request.changed)
    if "train.processes" in automatic or (asked := request.config.train.processes) == world_size:
        return automatic
    context.live.reporter.warn(f"the launcher decides: train.processes is {world_size}, not {asked}")
    return [*automatic, "train.processes"]


@contextmanager
def _explaining_lost_gpu(context: RunContext) -> Iterator[None]:
    """Makes a missing GPU exit 1, so that the run is restarted: after a boot, the driver may load late."""
    try:
        yield
    except NoDeviceError as error:
        if not context.journal.started or {"train.device", "train.processes"} & set(context.request.changed):
            raise
        lost = LmstreamError(
            f"the run trained on {context.request.config.train.device}, but {phrases.first_line(error)}",
            "check the driver with nvidia-smi, and start again",
            "or resume on other devices, as with train.device=cpu or train.processes=auto",
        )
        context.live.reporter.set_warning("device", phrases.first_line(lost), alert="lost GPU")
        raise lost from error


def _find_checkpoint(context: RunContext) -> Path | None:
    """Rank 0 verifies the checkpoints, and broadcasts the name of the newest good one."""
    run, reporter = context.run, context.live.reporter

    def choose() -> str | None:
        checkpoint = choose_checkpoint(context.store, context.journal, reporter)
        if checkpoint and context.request.config.lora.rank and (damage := find_damage(run.base)):
            raise InputError(f"the base model in {run.base} is damaged: {damage}", "restore it from a copy")
        return checkpoint.name if checkpoint else None

    context.live.signals.check()
    reporter.set_state("starting", "verifying checkpoints")
    name = context.dist.run_on_main(choose)
    return run.checkpoints / name if name else None


def _load_spec(context: RunContext, checkpoint: Path | None) -> ModelSpec:
    config, reporter = context.request.config, context.live.reporter
    reporter.set_state("starting", "loading the model")
    reporter.info(f"loading {checkpoint or config.model.name}")
    silence_libraries(download_bars=reporter.console.is_terminal)
    with context.live.signals.interruptible():
        return model_spec_for(config, checkpoint)


def _eval_set(context: RunContext, pipeline: DataPipeline, is_auto: bool) -> EvaluationSet:
    """Reads the run's evaluation set. A new run draws it, and stores it along with the list of files."""
    if context.journal.started:
        if not context.corpora.is_stored:  # after --replan, refuse a corpus without blocks now
            pipeline.read_first_windows()
        return EvaluationSet.read(context.run.evaluation_set)
    eval_set = pipeline.first_evaluation_set(is_auto)
    if context.dist.is_main:
        eval_set.write(context.run.evaluation_set)
    _store_plan(context, pipeline.task.spec)
    return eval_set


def _store_eval_set(context: RunContext, eval_set: EvaluationSet) -> None:
    if context.dist.is_main:
        context.journal.persist(partial(eval_set.write, context.run.evaluation_set))


def _base_text(
    context: RunContext,
    config: Config,
    engine: Engine,
    loader: DataLoader,
    eval_set: EvaluationSet,
    state: TrainState,
) -> RetainSet | None:
    """Gives the loader its replay pool, and returns the retain set. A new run makes and stores both."""
    run, reporter = context.run, context.live.reporter
    writer = BaseText(config, engine, reporter.progress, reporter.warn)
    if context.journal.started:
        retain_set, pool = RetainSet.read(run.retain_set), ReplayPool.read(run.replay_pool, config)
    else:
        retain_set = writer.retain_set(tokens_in(eval_set.arrays))
        pool = writer.replay_pool(loader) if config.data.replay else None
        for made, path in [(retain_set, run.retain_set), (pool, run.replay_pool)]:
            if context.dist.is_main:
                made.write(path) if made else path.unlink(missing_ok=True)
    grow = partial(_grow_pool, context, state, replace(writer))  # a copy, which holds no base model
    loader.replay = pool and replace(pool, warn=reporter.set_warning, grow=grow)
    return retain_set


def _grow_pool(context: RunContext, state: TrainState, writer: BaseText, pool: ReplayPool) -> None:
    pool.add_stage(blocks := writer.more_replay(pool, context.journal, state.step))
    if context.dist.is_main:
        context.journal.persist(partial(pool.write, context.run.replay_pool))
    if blocks is not None:
        context.live.reporter.info(f"the pool of data.replay has grown to {len(pool.shard):,} blocks")


def _save_base(context: RunContext, spec: ModelSpec, model: PreTrainedModel, trained: set[str]) -> None:
    if context.dist.is_main:
        context.live.reporter.set_state("starting", "storing the base model")
        write_lora_base(model, spec, trained, context.run.base)


def _journal_the_start(
    context: RunContext, step: int, config: Config, automatic: list[str], hardware: str, spec: ModelSpec
) -> None:
    """Writes this start's settings, and any new plan, to the journal, and prints what has changed."""
    journal, request, info = context.journal, context.request, context.live.reporter.info
    before = journal.config_after(step) if journal.started else config
    now = [*request.named, *dotted.keys_with(Trait.AT_START)]
    if journal.started:
        journal.record_settings(step, config, now, automatic, hardware)
    else:
        journal.append(
            Start(
                step=step,
                settings=dotted.settings_of(config),
                automatic=automatic,
                hardware=hardware,
                base_revision=hub.revision_of(config.model.name),
                rules=reading_rules(),
            )
        )
    if request.given:
        write_request(context.run, request.given)
    for line in dotted.describe_changes(before, journal.config_after(step)):
        info(f"after step {step:,}, {line}")
    if not context.corpora.is_stored:
        # The journal first: if a kill leaves it ahead of plan.json, the next start plans anew by itself.
        journal.append(Replanned(step=step, number=context.corpora.number))
        _store_plan(context, spec)
        info(f"after step {step:,}, a fresh pass begins over the corpus as it is now")


def _store_plan(context: RunContext, spec: ModelSpec) -> None:
    if context.dist.is_main:
        context.corpora.store(context.run, spec.tokenizer.fingerprint)
    context.corpora = replace(context.corpora, is_stored=True)
