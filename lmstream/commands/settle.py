"""Gives each `auto` its value. None of them is settled by timing."""

from collections.abc import Collection

from lmstream.cluster.device import Device
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.run.journal import Journal

_FITTED_TO_HARDWARE = ("train.device", "train.precision", "train.micro_batch", "train.processes")
_AUTOMATIC = (*_FITTED_TO_HARDWARE, "train.warmup_steps", "eval.blocks", "data.block_size")
_CPU_EVAL_BLOCKS = 32
_GPU_EVAL_BLOCKS = 256


def left_to_lmstream(config: Config, journal: Journal, changed: Collection[str]) -> list[str]:
    settings = dotted.settings_of(config)
    still = set(journal.automatic) - set(changed)
    return [key for key in _AUTOMATIC if settings[key] in ("auto", None) or key in still]


def reopen_for_hardware(config: Config, journal: Journal, changed: Collection[str]) -> Config:
    """Sets back to `auto` what was fitted to other hardware, or to another batch size or precision."""
    automatic = left_to_lmstream(config, journal, changed)
    device = Device.choose("auto" if "train.device" in automatic else config.train.device, "auto")
    stale: Collection[str] = ()
    if device.hardware != journal.hardware or "train.device" in changed:
        stale = _FITTED_TO_HARDWARE
    elif {"train.batch_size", "train.precision"} & set(changed):
        stale = ["train.micro_batch"]
    return dotted.changed(config, {key: "auto" for key in stale if key in automatic})


def settle_for_device(config: Config, device: Device) -> Config:
    settings = {"train.device": str(device.where), "train.precision": device.precision, "train.processes": 1}
    if config.eval.blocks == "auto":
        return dotted.changed(
            config, settings | {"eval.blocks": _CPU_EVAL_BLOCKS if device.is_cpu else _GPU_EVAL_BLOCKS}
        )
    return dotted.changed(config, settings)
