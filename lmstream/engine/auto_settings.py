"""Picks values for the `auto` settings that depend on the hardware. No choice depends on timing.

Each function returns only the settings that it decides, and the caller applies them to its Config.
"""

from collections.abc import Collection

from lmstream.config import dotted
from lmstream.config.dotted import Settings
from lmstream.config.schema import Config, TrainSettings
from lmstream.config.traits import Trait
from lmstream.device.device import Device
from lmstream.distributed.context import DistContext
from lmstream.distributed.devices import choose_device
from lmstream.engine import sizing
from lmstream.engine.engine import Engine
from lmstream.run.journal import Journal
from lmstream.run.request import automatic_settings
from lmstream.tasks.build import task_class

_CPU_EVAL_BLOCKS = 32
_GPU_EVAL_BLOCKS = 256


def stale_settings(config: Config, journal: Journal, changed: Collection[str], dist: DistContext) -> Settings:
    """Sets back to `auto` the values that were picked for other hardware, or for another need of memory."""
    automatic = automatic_settings(config, journal, changed)
    device = choose_device("auto" if "train.device" in automatic else config.train.device, "auto", dist)
    stale = []
    if device.hardware != journal.hardware or "train.device" in changed:
        stale = dotted.keys_with(Trait.HARDWARE)
    elif set(changed) & set(dotted.keys_with(Trait.MEMORY)):
        stale = ["train.micro_batch", "train.parallel"]
    # Whether compiling pays depends on the run's length, and on a compiler that may be newly installed.
    return {key: "auto" for key in [*stale, "train.compile"] if key in automatic}


def device_settings(config: Config, device: Device) -> Settings:
    """The device, the precision, the number of processes and the size of the evaluation set."""
    blocks = (_CPU_EVAL_BLOCKS if device.is_cpu else _GPU_EVAL_BLOCKS) * task_class(config.task).eval_scale
    return {
        "train.device": device.name,
        "train.precision": device.precision,
        "train.processes": device.processes,
        "eval.blocks": blocks if config.eval.blocks == "auto" else config.eval.blocks,
    }


def step_settings(settings: TrainSettings, engine: Engine, steps: int, block_bytes: int | None) -> Settings:
    """The micro-batch, compiling and the parallel strategy, for a run of `steps` steps."""
    picked: Settings = {}
    if settings.micro_batch == "auto":
        local_batch = -(-settings.batch_size // engine.dist.world_size)
        picked["train.micro_batch"] = sizing.fit_micro_batch(
            engine, block_bytes, local_batch, settings.optimizer
        )
    if settings.compile == "auto":
        pays = sizing.worth_compiling(engine, steps * settings.batch_size, settings.deterministic)
        picked["train.compile"] = engine.dist.broadcast(pays)
    if engine.dist.world_size > 1:
        picked["train.parallel"] = engine.parallel.name
    return picked
