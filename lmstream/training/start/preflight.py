"""What a run reports before its first step: a table of its plan, warnings, and what will make it fail."""

import getpass
import math
import shlex
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import transformers

from lmstream.base import disk, phrases
from lmstream.base.config import dotted
from lmstream.base.config.checks import unused_settings
from lmstream.base.config.resolved import Resolved
from lmstream.base.config.schema import Cadence, Config
from lmstream.base.config.traits import Trait
from lmstream.base.config.values import duration_seconds
from lmstream.base.errors import InputError
from lmstream.data.cache import open_cache
from lmstream.data.corpora import Corpus, describe_corpora
from lmstream.data.files.file_types import format_of
from lmstream.data.files.storage import locate
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate, check_suits_offload
from lmstream.engine.model.freezing import earliest_last_stage
from lmstream.engine.model.layers import layers_of
from lmstream.engine.model.lora import describe_adapters
from lmstream.engine.model.optional_kernels import slow_kernel_warnings
from lmstream.engine.model.placement import WeightFormat
from lmstream.run.describe import table
from lmstream.run.reporter import StatusReporter
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.loop.schedule import describe_length
from lmstream.training.start.context import RunContext
from lmstream.training.start.estimate import RunEstimate

_TOO_MUCH_TIME = 0.2
_NO_END = "no fixed end: `lmstream finish` cools the run down and ends it"
_DISK_REMEDY = "make room, or set `run` to another disk"
Rows = list[tuple[str, str | None]]

_STRATEGIES = {
    "ddp": "ddp: each process has the whole model",
    "fsdp": "fsdp: each process has a part of the model",
}
_EMBEDDINGS = {
    "transfer": "each starts from the model's own tokens that spell it",
    "reuse": "each takes the embedding that its id had",
    "random": "their embeddings start at random",
}


@dataclass(frozen=True)
class Preflight:
    """A run that is ready for its first step. `train` and `check` both describe it and look for problems."""

    config: Resolved
    engine: Engine
    corpora: Sequence[Corpus]
    eval_set: EvaluationSet
    estimate: RunEstimate

    @cached_property
    def _memory(self) -> MemoryEstimate:
        return MemoryEstimate.of(self.engine, self.config.train.optimizer)

    def describe(self) -> Rows:
        config, engine, estimate, spec = self.config, self.engine, self.estimate, self.engine.task.spec
        settings, device, several = config.train, engine.device, engine.device.processes > 1
        start = f"; {_EMBEDDINGS[spec.source_vocab.embeddings]}" if spec.source_vocab else ""
        tokenizer = config.model.tokenizer
        new_modules = dict.fromkeys(name.rpartition(".")[0] for name in engine.model.new_weights)
        head = phrases.listing(list(new_modules))
        batch_size = settings.batch_size
        batch = f"{phrases.count(batch_size, 'block')} of {engine.task.block_size:,} tokens"
        micro_batch = min(settings.micro_batch, batch_size)
        run_size, cache_size = phrases.size(estimate.run_bytes), phrases.size(estimate.cache_bytes)
        origin = "of data.eval" if config.data.eval and not self.eval_set.held_out else "held out"
        if self.eval_set.scores_whole:
            origin += f", and all {len(self.eval_set.final()):,} at the end"
        is_finer = device.is_auto and device.precision != device.native_precision
        return [
            ("model", f"{config.model.name}, {engine.parameters:,} parameters"),
            ("vocabulary", tokenizer and f"{spec.tokenizer.size:,} tokens, of {tokenizer}{start}"),
            ("context", f"stretched to {context:,} tokens" if (context := config.model.context) else None),
            ("trained", self._describe_trained()),
            ("weights", _describe_weights(engine.weights.exact)),
            ("offloaded", self._describe_offloaded()),
            ("new head", head and f"a new head is being trained: {head}"),
            ("corpus", describe_corpora(self.corpora)),
            ("replay", self._describe_replay()),
            ("precision", f"{device.precision} on {device.name} ({device.hardware})"),
            ("rounding", "bf16 would be too coarse for this model" if is_finer else None),
            ("overflow", engine.model.fp32_modules.describe() if device.precision == "fp16" else None),
            ("attention", engine.varlen.summary),
            ("parallel", _STRATEGIES[engine.parallel.name] if several else None),
            ("batch", f"{batch}, {micro_batch} at a time{' in each process' if several else ''}"),
            ("rate", f"up to {settings.lr:g}"),
            ("memory", f"about {phrases.size(size)} a step" if (size := estimate.memory_bytes) else None),
            ("disk", f"up to {run_size}, and {cache_size} of shards"),
            ("compiled", "in the first step, which takes longer" if settings.compile else None),
            ("evaluation", f"{phrases.count(len(self.eval_set), 'block')} {origin}"),
            ("length", f"about {phrases.count(estimate.steps, 'step')}" if estimate.steps else _NO_END),
        ]

    def _describe_replay(self) -> str | None:
        config = self.config
        if not (share := config.data.replay_share):
            return None
        if config.replays_conversations:
            return f"{share:.1%} of the blocks are the base model's own conversations, to keep it chatting"
        return f"{share:.0%} of the blocks are text that the base model wrote"

    def blockers(self, processes: int = 1) -> list[str]:
        """What will make the run fail. `check` builds one process, and says how many `processes` will run."""
        config, settings, estimate = self.config, self.config.train, self.estimate
        memory, found = self._memory, []
        check_suits_offload(memory, processes)
        if processes > 1 and settings.parallel != "ddp" and memory.can_shard:
            memory = min(memory, replace(memory, shards=processes), key=lambda each: each.state_bytes)
        if memory.state_bytes > estimate.device_bytes:
            when = " at the last stage of unfreezing" if config.unfreeze.at is not None else ""
            found.append(
                f"weights, gradients and optimizer state need {phrases.size(memory.state_bytes)}{when}, and"
                f" {settings.device} has {phrases.size(estimate.device_bytes)}:"
                " `lmstream check` lists the recipes that need less"
            )
        if shortage := self.disk_shortage():
            found.append(f"{shortage}: {_DISK_REMEDY}")
        return found

    def disk_shortage(self) -> str | None:
        """Says so if not one checkpoint fits the run's disk."""
        needed = self.estimate.checkpoint_bytes
        free = disk.free_bytes(Path(self.config.run))
        if free >= needed:
            return None
        return (
            f"a checkpoint needs {phrases.size(needed)}, and {self.config.run} has {phrases.size(free)} free"
        )

    def warnings(self, stored_checkpoints: int) -> Iterator[str]:
        """What the user should know, though the run can start."""
        config, task, model = self.config, self.engine.task, self.engine.model
        device, name, steps = self.engine.device, config.model.name, self.estimate.steps or math.inf
        yield from (each for corpus in self.corpora for each in corpus.warnings())
        yield from self.eval_set.warnings
        if (quiz := config.eval.quiz) and any(_has_file(corpus, quiz) for corpus in self.corpora):
            yield "eval.quiz is also in data.train, so the model may learn its answers by heart: move it out"
        if tokens := getattr(model, "untrained_tokens", None):
            yield (
                f"{name} was never trained on {', '.join(tokens)}, and this run leaves their embeddings"
                " frozen, so the model may never learn to end its turn; a new run trains them"
            )
        yield from self._resource_warnings(stored_checkpoints)
        kinds = (format_of(file.name).kind for corpus in self.corpora for file in corpus.plan.files)
        has_dropout = task.objective.model_config(0.0).to_dict() != task.objective.model_config(0.5).to_dict()
        yield from unused_settings(config, kinds, has_dropout, self.engine.loss_fn.has_router_loss)
        if (last := earliest_last_stage(config.unfreeze, len(layers_of(model)), config.eval.every)) >= steps:
            lower = "eval.every" if config.unfreeze.at == "plateau" else "unfreeze.at"
            yield (
                f"some layers will never be trained: the last stage of unfreezing cannot begin before step"
                f" {last:,}, and the run has about {steps:,}; lower {lower}, or set unfreeze.at=null"
            )
        if task.block_size <= (task.spec.stretched_from or 0):
            yield (
                f"blocks of {task.block_size:,} tokens train none of the positions that model.context adds:"
                " raise data.block_size, or leave model.context out"
            )
        if fallback := self.engine.loss_fn.fallback:
            yield f"{fallback}, which is slower and takes more memory"
        if slowdown := self.engine.parallel.slowdown():
            yield slowdown
        if fault := self.engine.varlen.fault:
            yield f"attention gets a mask, which is slower and takes more memory, as {fault}"
        if device.torch_device.type == "cuda":
            yield from slow_kernel_warnings(model)
        if task.spec.borrowed_tokenizer and not task.spec.from_scratch:
            yield f"{name} has no tokenizer files, so model.tokenizer is taken to be its own"
        # Losing spaces and line breaks harms only a model that generates text, not an encoder.
        if model.can_generate() and (lost := task.spec.tokenizer.round_trip_loss()):
            yield f"the tokenizer drops {lost}, so the model cannot learn them: see model.tokenizer"
        if not self.eval_set and config.eval.blocks:
            yield "the corpus is too small to hold a block out, so nothing is evaluated: set data.eval"
        elif self.eval_set and (small := [name for name, size in self.eval_set.sizes.items() if not size]):
            yield f"too small to hold a block out, and so not evaluated: {', '.join(small)}; see data.eval"
        if config.train.warmup_steps > steps:
            yield f"train.warmup_steps is more than the run's {steps:,} steps: train.lr is never reached"
        if device.is_cpu and device.precision not in ("fp32", device.native_precision):
            yield f"{device.precision} can be many times slower than fp32 on this CPU: see train.precision"
        if config.train.optimizer == "muon" and device.native_precision != "bf16":
            yield "Muon computes in bf16, which can be very slow on this device: see train.optimizer"
        if device.torch_device.type == "cuda" and not device.is_ampere_or_later:
            yield from _older_gpu_warnings(device, model.config.get_text_config())

    def _resource_warnings(self, stored_checkpoints: int) -> Iterator[str]:
        estimate, run, cache = self.estimate, Path(self.config.run), open_cache(self.config.data).folder
        if estimate.memory_bytes and estimate.state_bytes <= estimate.device_bytes < estimate.memory_bytes:
            need = phrases.size(estimate.memory_bytes)
            yield f"a step needs about {need}, and will be split further to fit"
        to_come = estimate.run_bytes - stored_checkpoints * estimate.checkpoint_bytes
        for path, needed, remedy in [
            (run, to_come, "lower checkpoint.keep or checkpoint.milestones"),
            (cache, estimate.cache_bytes, "lower data.cache_size, or move data.cache"),
        ]:
            if needed > (free := disk.free_bytes(path)):
                growth = phrases.size(needed)
                yield f"{path} may grow by {growth}, and has {phrases.size(free)} free: {remedy}"

    def _describe_offloaded(self) -> str | None:
        size = self._memory.host_bytes
        return f"the gradients and the optimizer, in {phrases.size(size)} of main memory" if size else None

    def _describe_trained(self) -> str | None:
        trained = f"{self._memory.trained.total:,} parameters"
        if self.config.lora.rank:
            return f"{describe_adapters(self.engine.model)}: {trained}"
        if self.config.unfreeze.at is not None:
            return f"embeddings and head first, then layers from both ends, up to {trained}"
        return "all parameters, from fresh weights" if self.engine.task.spec.from_scratch else None


def check_checkpoint_fits(preflight: Preflight, context: RunContext) -> None:
    """Refuses to begin work that could not be saved. A run that has a checkpoint waits for room instead."""
    if context.store.steps() or not preflight.disk_shortage():
        return
    context.make_room()
    if shortage := preflight.disk_shortage():
        raise InputError(shortage, _DISK_REMEDY)


def report_plan(preflight: Preflight, context: RunContext, finished: bool, timed: bool) -> None:
    """Prints the table of the run, and its warnings. `timed` says that `report_times` follows at once."""
    reporter, request, logdir = context.live.reporter, context.request, str(context.run.tensorboard)
    reporter.status.save_seconds = reporter.status.save_seconds or preflight.estimate.save_seconds
    will_time = preflight.estimate.steps and not timed
    rows = [
        ("time", "the expected duration follows the second step" if will_time else None),
        ("watch", f"tensorboard --logdir {shlex.quote(logdir)} --port 6006"),
        ("from afar", f"ssh -L 6006:localhost:6006 {_login()}, then open http://localhost:6006"),
    ]
    reporter.info(table(*preflight.describe(), *rows))
    found = [*preflight.blockers(), *preflight.warnings(len(context.store.steps()))]
    if finished and (request.replan or set(dotted.keys_with(Trait.LENGTH)) & set(request.changed)):
        found.append(f"the run has reached its length already: {describe_length(preflight.config.train)}")
    for number, warning in enumerate(found):
        reporter.set_warning(f"caution {number}", warning)


def report_times(config: Config, estimate: RunEstimate, done: float, reporter: StatusReporter) -> None:
    """Prints the expected duration, once the speed is known, and warns of cadences that cost much time."""
    if (last := reporter.status.evaluation) and last.get("quiz"):  # a step's speed says little of writing
        estimate = replace(estimate, evaluation_seconds=last["seconds"])
    reporter.status.eta_seconds = estimate.seconds_left(done)
    reporter.info(table(*describe_times(estimate, done)))
    for number, warning in enumerate(cadence_warnings(config, estimate)):
        reporter.set_warning(f"cadence {number}", warning)


def describe_times(estimate: RunEstimate, fraction_done: float) -> Rows:
    evaluation = f", an evaluation {_about(seconds)}" if (seconds := estimate.evaluation_seconds) else ""
    left = _about(estimate.seconds_left(fraction_done))
    return [
        ("pace", f"an epoch takes {_about(estimate.epoch_seconds)}{evaluation}"),
        ("time", f"expected duration from here: {left}" if estimate.steps else None),
    ]


def cadence_warnings(config: Config, estimate: RunEstimate) -> Iterator[str]:
    step = estimate.step_seconds
    for key, every, seconds, doing in [
        ("eval.every", config.eval.every, estimate.evaluation_seconds, "evaluating"),
        ("checkpoint.every", config.checkpoint.every, estimate.save_seconds, "saving"),
    ]:
        if seconds and step and (share := time_share(every, seconds, step)) > _TOO_MUCH_TIME:
            better = math.ceil(20 * seconds / step)
            yield f"{key}={every} spends about {share:.0%} of the time {doing}: {key}={better} spends 5%"


def time_share(every: Cadence, work_seconds: float, step_seconds: float) -> float:
    """The fraction of the time that work on this cadence takes; 0 for `auto`, which limits itself."""
    if every in ("auto", "off"):
        return 0.0
    steps = every if isinstance(every, int) else math.ceil(duration_seconds(every) / step_seconds)
    return work_seconds / (work_seconds + steps * step_seconds)


def _older_gpu_warnings(device: Device, config: transformers.PreTrainedConfig) -> Iterator[str]:
    if device.precision == "bf16":
        yield "this GPU only emulates bf16, which is several times slower: set train.precision=fp16"
    heads = getattr(config, "num_attention_heads", None)
    if (getattr(config, "num_key_value_heads", None) or heads) != heads:
        yield (
            "this GPU has no fast kernel for the model's grouped-query attention, so time and memory grow"
            " with the square of a block: keep data.block_size low, or use an RTX 30, an A100 or later"
        )


def _describe_weights(weights: WeightFormat) -> str | None:
    if weights.lora:
        return f"frozen in {weights.name}, with the adapters in fp32"
    return None if weights.dtype == "fp32" else f"in {weights.dtype}, with each update rounded stochastically"


def _about(seconds: float | None) -> str:
    return "an unknown time" if seconds is None else f"about {phrases.duration(seconds)}"


def _login() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()


def _has_file(corpus: Corpus, path: str) -> bool:
    return any(locate(corpus.root, name) == path for name in corpus.plan.files.names)
