"""Estimates the disk space of a whole run, for a forecast and for a run that is about to start."""

from lmstream.base.config.schema import Config

_EXTRA_CHECKPOINTS = 2  # the best, and the one being written


def run_bytes(config: Config, steps: int, checkpoint_bytes: int, model_bytes: int) -> int:
    """The most that a run of `steps` takes. `model_bytes` is the size of the whole model as it is stored."""
    milestones = config.checkpoint.milestones
    if isinstance(milestones, int):
        reached = steps // milestones
    else:
        reached = sum(step <= steps for step in milestones or ())
    checkpoints = config.checkpoint.keep + reached + _EXTRA_CHECKPOINTS
    models = 2 if config.lora.rank else 1  # the finished model, and LoRA's base
    return checkpoints * checkpoint_bytes + models * model_bytes
