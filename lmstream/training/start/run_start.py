"""What a start reads from the run directory, and what it stores there. Every process calls these."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.dotted import with_changes
from lmstream.base.config.resolved import Resolved, SizedConfig
from lmstream.base.config.schema import Config
from lmstream.base.config.traits import Trait
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.imports import gc_paused
from lmstream.data.loader import DataLoader
from lmstream.data.replay import ReplayPool
from lmstream.data.rules import reading_rules
from lmstream.data.shard import tokens_in
from lmstream.data.tokenizer import hub
from lmstream.engine.build import model_spec_for
from lmstream.engine.device.device import Device, NoDeviceError
from lmstream.engine.distributed.devices import choose_device, connect_devices
from lmstream.engine.engine import Engine
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.sizing import outdated_settings, precision_for
from lmstream.run.events import Replanned, Start
from lmstream.run.request import automatic_settings, write_request
from lmstream.training.checkpoint.contents import write_lora_base
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.retain import RetainSet
from lmstream.training.loop.rollback import choose_checkpoint
from lmstream.training.loop.state import TrainState
from lmstream.training.start.base_text import BaseText
from lmstream.training.start.chat_probe import keep_chat_model, resolve_chat
from lmstream.training.start.context import RunContext
from lmstream.training.start.data_pipeline import DataPipeline
from lmstream.training.start.replay_writer import ReplayWriter
from lmstream.training.start.stored_plan import store_plan


def automatic_keys(context: RunContext) -> list[str]:
    """The settings that are left to lmstream."""
    request, world_size = context.request, context.dist.world_size
    automatic = automatic_settings(request.config, context.journal, request.changed)
    if "train.processes" in automatic or (asked := request.config.train.processes) == world_size:
        return automatic
    context.live.reporter.warn(f"the launcher decides: train.processes is {world_size}, not {asked}")
    return [*automatic, "train.processes"]


def set_up_device(context: RunContext, automatic: list[str]) -> tuple[Config, Device]:
    """Returns the settings, with `auto` again for what was picked for other conditions, and the device."""
    asked = context.request.config
    dist = context.dist
    with _explaining_lost_gpu(context):
        outdated = outdated_settings(
            asked, automatic, context.request.changed, context.journal.hardware, dist
        )
        config = with_changes(asked, outdated)
        precision = precision_for(config, automatic, context.live.reporter.warn)
        device = choose_device(config.train.device, precision, dist)
        if device.is_cpu and asked.train.device not in ("cpu", "auto"):
            raise NoDeviceError(f"torch {torch.__version__} finds no GPU")
    device.set_up(config.train.deterministic, config.train.tf32)
    connect_devices(device, dist)
    return config, device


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


def find_checkpoint(context: RunContext) -> Path | None:
    """Rank 0 verifies the checkpoints, and broadcasts the name of the newest good one."""
    run, reporter = context.run, context.live.reporter

    def choose() -> str | None:
        checkpoint = choose_checkpoint(context.store, context.journal, reporter)
        has_base = checkpoint and context.request.config.lora.rank
        if has_base and (damage := context.store.damage_in(run.base)):
            raise InputError(f"the base model in {run.base} is damaged: {damage}", "restore it from a copy")
        context.store.verify_ahead([])  # a folder that was not needed may be written anew
        return checkpoint.name if checkpoint else None

    context.live.signals.check()
    reporter.set_state("starting", "verifying checkpoints")
    name = context.dist.run_on_main(choose)
    return run.checkpoints / name if name else None


def load_spec(context: RunContext, checkpoint: Path | None) -> ModelSpec:
    config, reporter = context.request.config, context.live.reporter
    reporter.set_state("starting", "loading the model")
    reporter.info(f"loading {checkpoint or config.model.name}")
    silence_libraries(download_bars=reporter.console.is_terminal)
    with context.live.signals.interruptible(), gc_paused():  # a vocabulary is many objects, and no garbage
        return model_spec_for(config, checkpoint)


def read_or_draw_eval_set(context: RunContext, pipeline: DataPipeline, is_auto: bool) -> EvaluationSet:
    """Reads the run's evaluation set. A new run draws it, and stores it along with the list of files."""
    if context.journal.started:
        if not context.corpora.is_stored:  # after --replan, refuse a corpus without blocks now
            pipeline.read_first_windows()
        return EvaluationSet.read(context.run.evaluation_set)
    eval_set = pipeline.first_evaluation_set(is_auto)
    if context.dist.is_main:
        eval_set.write(context.run.evaluation_set)
    _store_plan(context, pipeline.encoder.spec)
    return eval_set


def store_eval_set(context: RunContext, eval_set: EvaluationSet) -> None:
    if context.dist.is_main:
        context.journal.persist(partial(eval_set.write, context.run.evaluation_set))


def read_or_write_base_text(
    context: RunContext,
    config: SizedConfig,
    engine: Engine,
    loader: DataLoader,
    eval_set: EvaluationSet,
    state: TrainState,
) -> tuple[SizedConfig, RetainSet | None]:
    """Gives the loader its replay pool. A new run makes and stores that and the retain set.

    Returns the settings with `model.chats` and `data.replay` picked, and the retain set.
    """
    run, reporter = context.run, context.live.reporter
    is_optional = config.data.replay == "auto"
    config = resolve_chat(config, engine)
    writer = BaseText(config, engine, reporter.progress, reporter.warn)
    if context.journal.started:
        retain_set, pool = RetainSet.read(run.retain_set), ReplayPool.read(run.replay_pool, config)
    else:
        retain_set = writer.retain_set(tokens_in(eval_set.arrays))
        pool = _first_pool(writer, loader, is_optional) if config.data.replay_share else None
        writer.free_base()
        for made, path in [(retain_set, run.retain_set), (pool, run.replay_pool)]:
            if context.dist.is_main:
                made.write(path) if made else path.unlink(missing_ok=True)
    if config.data.replay_share and not pool:
        config = SizedConfig.of(config, {"data.replay": 0.0})
    if config.replays_conversations:
        keep_chat_model(engine, config)
    grow = partial(_grow_pool, context, state, writer)
    loader.replay = pool and replace(pool, warn=reporter.set_warning, grow=grow)
    return config, retain_set


def _first_pool(writer: BaseText, loader: DataLoader, is_optional: bool) -> ReplayPool | None:
    try:
        return ReplayWriter(writer, writer.config.replays_conversations).first_stage(loader)
    except InputError as error:
        if not is_optional:
            raise
        writer.warn(
            f"the result will not be a chat model, as {phrases.first_line(error)}\n"
            "  raise data.block_size, or add a source of conversations: see docs/guides/chat.md"
        )
        return None


def _grow_pool(context: RunContext, state: TrainState, writer: BaseText, pool: ReplayPool) -> None:
    pool.add_stage(blocks := ReplayWriter.next_stage(writer, pool, context.journal, state.step))
    if context.dist.is_main:
        context.journal.persist(partial(pool.write, context.run.replay_pool))
    if blocks is not None:
        context.live.reporter.info(f"the pool of data.replay has grown to {len(pool.shard):,} blocks")


@contextmanager
def saving_base(
    context: RunContext, spec: ModelSpec
) -> Iterator[Callable[[PreTrainedModel, set[str]], None]]:
    """Yields the function that stores a LoRA run's base model. The folder is whole when the block ends."""

    def save(model: PreTrainedModel, trained: set[str]) -> None:
        if context.dist.is_main:
            context.live.reporter.set_state("starting", "storing the base model")
            stack.callback(write_lora_base(model, spec, trained, context.run.base).result)

    with ExitStack() as stack:
        yield save


def journal_the_start(
    context: RunContext,
    step: int,
    config: Resolved,
    automatic: list[str],
    hardware: str,
    spec: ModelSpec,
    at_once: Collection[str],
) -> None:
    """Writes this start's settings, and any new plan, to the journal, and prints what has changed.

    The settings of `at_once` apply from this step, even if the journal has them for a later one.
    """
    journal, request, info = context.journal, context.request, context.live.reporter.info
    before = journal.config_after(step) if journal.started else config
    now = [*request.named, *at_once, *dotted.keys_with(Trait.AT_START)]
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
        store_plan(context.corpora, context.run, spec.tokenizer.fingerprint)
    context.corpora = replace(context.corpora, is_stored=True)
