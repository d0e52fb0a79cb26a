"""Types for a run's settings after `auto` has been given a value. They only narrow fields of `schema.py`.

A `Config` is what the user asked for. It becomes a `SizedConfig` when the device is chosen, and `Resolved`
when the model and the data are known too. An `auto` that a run has no use for, like `data.labels`, stays.
"""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict

from lmstream.base.config import dotted
from lmstream.base.config.schema import Config, EvalSettings, TrainSettings
from lmstream.base.errors import InputError

_NARROWING = ConfigDict(defer_build=True, use_attribute_docstrings=False)  # so that importing costs little


class SizedEval(EvalSettings):
    """`eval`, with the size of the evaluation set."""

    model_config = _NARROWING
    blocks: int


class SizedTrain(TrainSettings):
    """`train`, with the size of the batch."""

    model_config = _NARROWING
    batch_size: int


class ResolvedTrain(SizedTrain):
    """`train`, with every value that a step reads."""

    micro_batch: int
    lr: float
    warmup_steps: int
    compile: bool


class SizedConfig(Config):
    """Settings from which the data can be built."""

    model_config = _NARROWING
    train: SizedTrain
    eval: SizedEval

    @classmethod
    def of(cls, config: Config, picked: Mapping[str, Any] | None = None) -> Self:
        """`config` with the `picked` values. Raises InputError if a narrowed setting is still `auto`."""
        fields = dict(dotted.with_changes(config, picked) if picked else config)
        for name in ("train", "eval"):
            section: Any = cls.model_fields[name].annotation
            for key, value in fields[name]:
                if value == "auto" and section.model_fields[key].is_required():
                    raise InputError(f"{name}.{key} is auto, where a value must have been picked")
            # Validating again would turn each Secret into its redacted text.
            fields[name] = section.model_construct(**dict(fields[name]))
        return cls.model_construct(**fields)


class Resolved(SizedConfig):
    """The settings that the journal holds, and that a step reads."""

    train: ResolvedTrain
