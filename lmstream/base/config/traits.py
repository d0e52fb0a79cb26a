"""The metadata that a setting in `schema.py` can carry. `dotted.keys_with` lists a trait's settings."""

from dataclasses import dataclass
from enum import Flag, auto


class Trait(Flag):
    """What a setting bears on. A setting with no trait may change on resume, and applies from that step."""

    FIXED = auto()  # A run that has trained cannot change it: it decides what the blocks or the model are.
    MOVABLE = auto()  # On resume, it may only name a new location of the same files, or new weights.
    AT_START = auto()  # A process applies it when it starts, even if it resumes from an older checkpoint.
    AUTO = auto()  # lmstream picks the value for `auto` or null, and the journal stores it.
    HARDWARE = auto()  # An `auto` value is picked again on other hardware.
    MEMORY = auto()  # It changes a step's memory, so an `auto` micro-batch and strategy are picked again.
    LIVE = auto()  # `lmstream set` can change it while the run trains.
    SELECTION = auto()  # It chooses among the texts, and may change within a pass.
    LENGTH = auto()  # It sets the length of the run.
    PROCESS = auto()  # It still matters once no step is left, as the device does for a last evaluation.
    EVAL_SET = auto()  # It decides which blocks are in the evaluation set.
    EXPERIMENT = auto()  # Runs that differ in it are different experiments, and cannot share a mirror.


@dataclass(frozen=True)
class Tasks:
    """The tasks that read a setting. Other tasks refuse it, or with `warn_only`, warn and ignore it."""

    names: tuple[str, ...]
    warn_only: bool = False
    off: object = "auto"  # a value that, like the default, asks nothing of the other tasks


@dataclass(frozen=True)
class Required:
    """A setting that the user must give, with the hint that is shown when it is missing."""

    hint: str
