"""What a run says about itself before its first step."""

import getpass
import shlex
import socket
from collections.abc import Sequence

from lmstream import phrases
from lmstream.cluster.device import Device
from lmstream.commands.corpora import Corpus, describe_corpora
from lmstream.commands.forecast import Forecast, worries
from lmstream.config.schema import Config, TrainSettings, settled
from lmstream.evaluation.heldout import EvaluationSet
from lmstream.run.directory import RunDirectory
from lmstream.tasks.engine import Engine

Rows = list[tuple[str, str | None]]


def seconds_left(forecast: Forecast, progress: float) -> float | None:
    return forecast.step_seconds and forecast.step_seconds * forecast.steps * (1 - progress)


def describe_plan(
    config: Config,
    engine: Engine,
    corpora: Sequence[Corpus],
    evaluation_blocks: int,
    forecast: Forecast,
    progress: float,
) -> Rows:
    settings, device = config.train, engine.device
    batch = f"{phrases.count(settings.batch_size, 'block')} of {engine.task.block_size:,} tokens"
    evaluation = (
        f"{phrases.count(evaluation_blocks, 'block')} {'of data.eval' if config.data.eval else 'held out'}"
    )
    memory = forecast.memory_bytes and f"about {phrases.size(forecast.memory_bytes)} a step"
    return [
        ("model", f"{config.model.name}, {engine.parameters:,} parameters"),
        ("corpus", describe_corpora(corpora)),
        ("precision", f"{device.precision} on {device.where} ({device.hardware})"),
        ("batch", f"{batch}, {min(settled(settings.micro_batch), settings.batch_size)} at a time"),
        ("memory", memory or None),
        (
            "disk",
            f"up to {phrases.size(forecast.run_bytes)}, and {phrases.size(forecast.cache_bytes)} of shards",
        ),
        ("evaluation", f"{evaluation}, in {_about(forecast.evaluation_seconds)}"),
        (
            "length",
            f"about {phrases.count(forecast.steps, 'step')}; an epoch takes {_about(forecast.epoch_seconds)}",
        ),
        ("time", f"expected duration from here: {_about(seconds_left(forecast, progress))}"),
    ]


def describe_watching(run: RunDirectory) -> Rows:
    return [
        ("watch", f"tensorboard --logdir {shlex.quote(str(run.tensorboard))} --port 6006"),
        ("from afar", f"ssh -L 6006:localhost:6006 {_login()}, then open http://localhost:6006"),
    ]


def describe_length(settings: TrainSettings) -> str:
    limits = {"train.steps": settings.steps, "train.tokens": settings.tokens}
    return (
        " or ".join(f"{key}={limit}" for key, limit in limits.items() if limit)
        or f"train.epochs={settings.epochs:g}"
    )


def cautions(
    config: Config,
    device: Device,
    corpora: Sequence[Corpus],
    evaluation_set: EvaluationSet,
    forecast: Forecast,
    stored_checkpoints: int,
) -> list[str]:
    found = [
        *(each for corpus in corpora for each in corpus.warnings()),
        *evaluation_set.warnings,
        *worries(config, forecast, stored_checkpoints),
    ]
    if not evaluation_set and config.eval.blocks:
        found.append("the corpus is too small to hold a block out, so nothing is evaluated: set data.eval")
    if settled(config.train.warmup_steps) > forecast.steps:
        found.append(
            f"train.warmup_steps is more than the run's {forecast.steps:,} steps: train.lr is never reached"
        )
    if device.is_cpu and device.precision not in ("fp32", device.native_precision):
        found.append(
            f"{device.precision} can be many times slower than fp32 on this CPU: see train.precision"
        )
    return found


def _about(seconds: float | None) -> str:
    return "an unknown time" if seconds is None else f"about {phrases.duration(seconds)}"


def _login() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()
