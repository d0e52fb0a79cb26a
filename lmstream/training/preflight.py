"""Checks a run before its first step: what will make it fail, and what deserves a warning."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import transformers

from lmstream import disk, phrases
from lmstream.config.registry import OPTIMIZERS
from lmstream.config.schema import Cadence, Config, resolved_int
from lmstream.config.unused import unused_settings
from lmstream.config.values import duration_seconds
from lmstream.corpus.file_types import format_of
from lmstream.data.cache import open_cache
from lmstream.data.corpora import Corpus
from lmstream.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.model.freezing import earliest_last_stage
from lmstream.model.layers import layers_of
from lmstream.tasks.version1 import version1_warnings
from lmstream.training.estimate import RunEstimate

_TOO_MUCH_TIME = 0.2


def start_warnings(
    config: Config,
    engine: Engine,
    corpora: Sequence[Corpus],
    evaluation_set: EvaluationSet,
    estimate: RunEstimate,
    stored_checkpoints: int,
) -> list[str]:
    device, spec = engine.device, engine.task.spec
    found = [
        *(each for corpus in corpora for each in corpus.warnings()),
        *evaluation_set.warnings,
        *_untrained_tokens(config.model.name, engine),
        *version1_warnings(config.data, engine.task, corpora),
        *_resource_warnings(config, estimate, stored_checkpoints),
        *_unused(config, engine, corpora),
    ]
    thawed = earliest_last_stage(config.unfreeze, len(layers_of(engine.model)), config.eval.every)
    if thawed >= estimate.steps:
        lower = "eval.every" if config.unfreeze.at == "plateau" else "unfreeze.at"
        found.append(
            f"some layers will never be trained: the last stage of unfreezing cannot begin before step"
            f" {thawed:,}, and the run has about {estimate.steps:,}; lower {lower}, or set unfreeze.at=null"
        )
    if engine.loss_fn.fallback:
        found.append(
            f"{engine.loss_fn.fallback}, so its own loss is used, which is slower and takes more memory"
        )
    if spec.borrowed_tokenizer and not spec.from_scratch:
        found.append(f"{config.model.name} has no tokenizer files, so model.tokenizer is taken to be its own")
    # An encoder's tokenizer may flatten the layout; a model that writes text would learn to write without it.
    if engine.model.can_generate() and (lost := spec.tokenizer.round_trip_loss()):
        found.append(f"the tokenizer drops {lost}, so the model cannot learn them: see model.tokenizer")
    if not evaluation_set and config.eval.blocks:
        found.append("the corpus is too small to hold a block out, so nothing is evaluated: set data.eval")
    if resolved_int(config.train.warmup_steps) > estimate.steps:
        found.append(
            f"train.warmup_steps is more than the run's {estimate.steps:,} steps: train.lr is never reached"
        )
    if device.is_cpu and device.precision not in ("fp32", device.native_precision):
        found.append(
            f"{device.precision} can be many times slower than fp32 on this CPU: see train.precision"
        )
    if device.torch_device.type == "cuda" and not device.is_ampere_or_later:
        found += _slow_on_older_gpus(device, engine.model.config.get_text_config())
    return found


def _untrained_tokens(name: str, engine: Engine) -> list[str]:
    if not (tokens := getattr(engine.model, "untrained_tokens", None)):
        return []
    return [
        f"{name} was never trained on {', '.join(tokens)}, and LoRA leaves the embeddings"
        " frozen, so the model may never learn to end its turn: set lora.rank=null, start from an"
        " instruction-tuned model, or end turns with {{ eos_token }} in data.chat_template"
    ]


def _unused(config: Config, engine: Engine, corpora: Sequence[Corpus]) -> list[str]:
    kinds = (format_of(file.name).kind for corpus in corpora for file in corpus.plan.files)
    has_dropout = engine.task.model_config(0.0).to_dict() != engine.task.model_config(0.5).to_dict()
    return unused_settings(config, kinds, has_dropout)


def _slow_on_older_gpus(device: Device, model: transformers.PreTrainedConfig) -> list[str]:
    found, heads = [], getattr(model, "num_attention_heads", None)
    if device.precision == "bf16":
        found.append("this GPU only emulates bf16, which is several times slower: set train.precision=fp16")
    if (getattr(model, "num_key_value_heads", None) or heads) != heads:
        found.append(
            "this GPU has no fast kernel for the model's grouped-query attention, so time and memory grow"
            " with the square of a block: keep data.block_size low, or use an RTX 30, an A100 or later"
        )
    return found


def time_share(every: Cadence, work_seconds: float, step_seconds: float) -> float:
    """The share of the time that a cadence gives to its work; 0 for those that space themselves."""
    if every in ("auto", "off"):
        return 0.0
    steps = every if isinstance(every, int) else math.ceil(duration_seconds(every) / step_seconds)
    return work_seconds / (work_seconds + steps * step_seconds)


def blockers(config: Config, engine: Engine, estimate: RunEstimate, processes: int = 1) -> list[str]:
    """What will end the run, unless it changes. The engine may stand for one of several `processes`."""
    found, settings = [], config.train
    memory = MemoryEstimate.of(engine, settings.optimizer)
    if processes > 1 and settings.parallel != "ddp" and OPTIMIZERS[settings.optimizer].supports_fsdp:
        memory = min(memory, replace(memory, shards=processes), key=lambda each: each.state_bytes)
    if memory.state_bytes > estimate.device_bytes:
        when = " at the last stage of unfreezing" if config.unfreeze.at is not None else ""
        need = (
            f"weights, gradients and optimizer state need {phrases.size(memory.state_bytes)}{when}, and"
            f" {settings.device} has {phrases.size(estimate.device_bytes)}"
        )
        found.append(f"{need}: {'; '.join(memory.remedies(engine.device))}")
    if (free := disk.free_bytes(Path(config.run))) < estimate.checkpoint_bytes:
        found.append(
            f"a checkpoint needs {phrases.size(estimate.checkpoint_bytes)}, and {config.run} has"
            f" {phrases.size(free)} free: make room, or set `run` to another disk"
        )
    return found


def _resource_warnings(config: Config, estimate: RunEstimate, stored_checkpoints: int) -> list[str]:
    found = []
    if estimate.memory_bytes and estimate.state_bytes <= estimate.device_bytes < estimate.memory_bytes:
        found.append(
            f"a step needs about {phrases.size(estimate.memory_bytes)}, and will be split further to fit"
        )
    run, cache = Path(config.run), open_cache(config.data).folder
    to_come = estimate.run_bytes - stored_checkpoints * estimate.checkpoint_bytes
    for path, needed, remedy in [
        (run, to_come, "lower checkpoint.keep or checkpoint.milestones"),
        (cache, estimate.cache_bytes, "lower data.cache_size, or move data.cache"),
    ]:
        if needed > (free := disk.free_bytes(path)):
            found.append(
                f"{path} may grow by {phrases.size(needed)}, and has {phrases.size(free)} free: {remedy}"
            )
    return found


def cadence_warnings(config: Config, estimate: RunEstimate) -> list[str]:
    found = []
    for key, every, seconds, doing in [
        ("eval.every", config.eval.every, estimate.evaluation_seconds, "evaluating"),
        ("checkpoint.every", config.checkpoint.every, estimate.save_seconds, "saving"),
    ]:
        if seconds and estimate.step_seconds:
            share = time_share(every, seconds, estimate.step_seconds)
            if share > _TOO_MUCH_TIME:
                better = math.ceil(20 * seconds / estimate.step_seconds)
                found.append(
                    f"{key}={every} spends about {share:.0%} of the time {doing}: {key}={better} spends 5%"
                )
    return found
