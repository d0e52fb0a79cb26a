"""What a run says about itself before its first step."""

import getpass
import shlex
import socket
from collections.abc import Sequence
from typing import Any

from lmstream import phrases
from lmstream.config.schema import Config, resolved_int
from lmstream.config.unused import unused_settings
from lmstream.corpus.file_types import format_of
from lmstream.data.corpora import Corpus, describe_corpora
from lmstream.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.launch.changes import describe_length as describe_length
from lmstream.model.freezing import earliest_last_stage
from lmstream.model.layers import layers_of
from lmstream.model.lora import describe_adapters
from lmstream.run.directory import RunDirectory
from lmstream.tasks.version1 import unlearnable
from lmstream.training.estimate import RunEstimate, worries

Rows = list[tuple[str, str | None]]

_SPREADS = {
    "ddp": "ddp: each process has the whole model",
    "fsdp": "fsdp: each process has a part of the model",
}
_STARTS = {
    "transfer": "each starts from the model's own tokens that spell it",
    "reuse": "each takes the embedding that its id had",
    "random": "their embeddings start at random",
}


def seconds_left(estimate: RunEstimate, progress: float) -> float | None:
    return estimate.step_seconds and estimate.step_seconds * estimate.steps * (1 - progress)


def describe_plan(
    config: Config,
    engine: Engine,
    corpora: Sequence[Corpus],
    evaluation_blocks: int,
    estimate: RunEstimate,
) -> Rows:
    settings, device = config.train, engine.device
    batch = f"{phrases.count(settings.batch_size, 'block')} of {engine.task.block_size:,} tokens"
    evaluation = (
        f"{phrases.count(evaluation_blocks, 'block')} {'of data.eval' if config.data.eval else 'held out'}"
    )
    in_each = " in each process" if device.processes > 1 else ""
    memory = estimate.memory_bytes and f"about {phrases.size(estimate.memory_bytes)} a step"
    return [
        ("model", f"{config.model.name}, {engine.parameters:,} parameters"),
        ("vocabulary", _describe_vocabulary(config, engine)),
        ("trained", _describe_trained(config, engine)),
        ("new head", _describe_new_head(engine)),
        ("corpus", describe_corpora(corpora)),
        ("precision", f"{device.precision} on {device.name} ({device.hardware})"),
        ("parallel", _SPREADS[engine.parallel.name] if device.processes > 1 else None),
        (
            "batch",
            f"{batch}, {min(resolved_int(settings.micro_batch), settings.batch_size)} at a time{in_each}",
        ),
        ("memory", memory or None),
        (
            "disk",
            f"up to {phrases.size(estimate.run_bytes)}, and {phrases.size(estimate.cache_bytes)} of shards",
        ),
        ("compiled", "in the first step, which takes longer" if settings.compile else None),
        ("evaluation", evaluation),
        ("length", f"about {phrases.count(estimate.steps, 'step')}"),
    ]


def describe_times(estimate: RunEstimate, progress: float) -> Rows:
    evaluation = (
        f", an evaluation {_about(estimate.evaluation_seconds)}" if estimate.evaluation_seconds else ""
    )
    return [
        ("pace", f"an epoch takes {_about(estimate.epoch_seconds)}{evaluation}"),
        ("time", f"expected duration from here: {_about(seconds_left(estimate, progress))}"),
    ]


def describe_watching(run: RunDirectory) -> Rows:
    return [
        ("watch", f"tensorboard --logdir {shlex.quote(str(run.tensorboard))} --port 6006"),
        ("from afar", f"ssh -L 6006:localhost:6006 {_login()}, then open http://localhost:6006"),
    ]


def cautions(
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
        *unlearnable(config, engine, corpora),
        *worries(config, estimate, stored_checkpoints),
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


def _unused(config: Config, engine: Engine, corpora: Sequence[Corpus]) -> list[str]:
    kinds = (format_of(file.name).kind for corpus in corpora for file in corpus.plan.files)
    has_dropout = engine.task.model_config(0.0).to_dict() != engine.task.model_config(0.5).to_dict()
    return unused_settings(config, kinds, has_dropout)


def _slow_on_older_gpus(device: Device, model: Any) -> list[str]:
    found, heads = [], getattr(model, "num_attention_heads", None)
    if device.precision == "bf16":
        found.append("this GPU only emulates bf16, which is several times slower: set train.precision=fp16")
    if (getattr(model, "num_key_value_heads", None) or heads) != heads:
        found.append(
            "this GPU has no fast kernel for the model's grouped-query attention, so time and memory grow"
            " with the square of a block: keep data.block_size low, or use an RTX 30, an A100 or later"
        )
    return found


def _describe_vocabulary(config: Config, engine: Engine) -> str | None:
    spec = engine.task.spec
    start = f"; {_STARTS[spec.source_vocab.embeddings]}" if spec.source_vocab else ""
    return config.model.tokenizer and f"{spec.tokenizer.size:,} tokens, of {config.model.tokenizer}{start}"


def _describe_trained(config: Config, engine: Engine) -> str | None:
    trained = f"{MemoryEstimate.of(engine, config.train.optimizer).trained:,} parameters"
    if config.lora.rank:
        return f"{describe_adapters(engine.model)}: {trained}"
    if config.unfreeze.at is not None:
        return f"embeddings and head first, then layers from both ends, up to {trained}"
    return "all parameters, from fresh weights" if engine.task.spec.from_scratch else None


def _describe_new_head(engine: Engine) -> str | None:
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in engine.model.new_weights))
    return f"a new head is being trained: {', '.join(phrases.first_few(modules))}" if modules else None


def _about(seconds: float | None) -> str:
    return "an unknown time" if seconds is None else f"about {phrases.duration(seconds)}"


def _login() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()
