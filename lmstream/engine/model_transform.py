"""The interface of the one-time changes to a model. To add one, subclass `ModelTransform` and register it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import torch

from lmstream.base.config.registry import MODEL_TRANSFORMS
from lmstream.base.config.schema import Config
from lmstream.base.progress import ProgressCallback
from lmstream.data.loader import DataLoader
from lmstream.engine.device.device import Device
from lmstream.engine.model.placement import WeightFormat
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks.task import Task


@dataclass(frozen=True)
class TrainingStart:
    """What only a real run has, when it starts or resumes."""

    task: Task
    device: Device
    loader: DataLoader
    on_progress: ProgressCallback
    checkpoint: Path | None  # where the weights were loaded from, in a resume
    save_base: Callable[[PreTrainedModel, set[str]], None]  # is told which weights will train in full


@dataclass(frozen=True)
class ModelSetup:
    """How a model is to be held and run. It may differ from `config`, as when an evaluation lacks memory."""

    config: Config
    weights: WeightFormat
    precision: str
    fast: bool  # train.fast_path
    device: torch.device | None  # None leaves the weights where they are: FSDP's, and the planner's


class ModelTransform:
    """Changes a loaded model in place. Override either method, or both.

    Every transform's `choose_weights` runs, in the order of `MODEL_TRANSFORMS`, and then every `prepare`.
    The planner calls both on a model whose tensors have no values, and which may lack some of its layers.
    """

    def choose_weights(self, model: PreTrainedModel, config: Config, start: TrainingStart | None) -> None:
        """Freezes weights or sets first values, before memory is estimated and they leave their files.

        To freeze some, call `freezing.keep_frozen`. `start` is None in the planner.
        An evaluation of a stored model does not call this.
        """

    def prepare(self, model: PreTrainedModel, setup: ModelSetup) -> None:
        """Changes how the model computes, for training and evaluation alike. The weights keep their names."""


def choose_weights(model: PreTrainedModel, config: Config, start: TrainingStart | None = None) -> None:
    for path in MODEL_TRANSFORMS:
        resolve_name(path)().choose_weights(model, config, start)


def prepare_model(model: PreTrainedModel, setup: ModelSetup) -> None:
    for path in MODEL_TRANSFORMS:
        resolve_name(path)().prepare(model, setup)
