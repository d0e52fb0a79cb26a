"""Gives each `auto` its value. None of them is settled by timing."""
# MERGED: """The settings under which a finished model is put to use: its run's or its own, and then the user's."""

from collections.abc import Collection

from lmstream.checkpoint.model_source import ModelSource, started_journal
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.device.device import Device
from lmstream.distributed.context import DistContext
from lmstream.launch.changes import FITTED_TO_HARDWARE, automatic_settings
from lmstream.model.spec import ModelSpec
from lmstream.run.journal import Journal
from lmstream.tasks.build import settings_of_model, task_class
from lmstream.training import auto_settings

_DECIDE_THE_MEMORY = (
    "train.batch_size",
    "train.precision",
    "train.optimizer",
    "train.parallel",
    "train.fast_path",
    "unfreeze.",
)
_CPU_EVAL_BLOCKS = 32
_GPU_EVAL_BLOCKS = 256


def reopen_for_hardware(
    config: Config, journal: Journal, changed: Collection[str], dist: DistContext | None = None
) -> Config:
    """Sets back to `auto` what was fitted to other hardware, or to another need of memory."""
    automatic = automatic_settings(config, journal, changed)
    device = Device.choose("auto" if "train.device" in automatic else config.train.device, "auto", dist)
    stale: Collection[str] = ()
    if device.hardware != journal.hardware or "train.device" in changed:
        stale = FITTED_TO_HARDWARE
    elif any(key.startswith(_DECIDE_THE_MEMORY) for key in changed):
        stale = ["train.micro_batch", "train.parallel"]
    # Whether compiling pays depends on the run's length, and on a compiler that may have come since.
    return dotted.with_changes(config, {key: "auto" for key in [*stale, "train.compile"] if key in automatic})


def settle_for_device(config: Config, device: Device) -> Config:
    settings = {
        "train.device": device.name,
        "train.precision": device.precision,
        "train.processes": device.processes,
    }
    if config.eval.blocks == "auto":
        blocks = _CPU_EVAL_BLOCKS if device.is_cpu else _GPU_EVAL_BLOCKS
        return dotted.with_changes(
            config, settings | {"eval.blocks": blocks * task_class(config.task).eval_scale}
        )
    return dotted.with_changes(config, settings)


def config_for(source: ModelSource, spec: ModelSpec, settings: dotted.Settings) -> Config:
    if not source.run:
        own = settings_of_model(spec, settings.get("task"))
        given = {key: value for key, value in settings.items() if not (key in own and value == "auto")}
        return dotted.build(dotted.PLACEHOLDERS | own | given | {"run": ".", "model.name": source.name})
    journal = started_journal(source.run)
    # In a settings file, `auto` means for this run what it became.
    automatic = {*journal.automatic, "data.labels", "data.unanswerable"}
    given = {
        key: value for key, value in settings.items() if not (key in automatic and value in ("auto", None))
    }
    return auto_settings.reopen_for_hardware(dotted.with_changes(journal.config, given), journal, given)
