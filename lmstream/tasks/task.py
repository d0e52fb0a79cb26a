"""What the loop and the evaluation need from a task."""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from lmstream.cluster.device import Tensors
from lmstream.stream.builder import Encoder
from lmstream.stream.shard import Arrays


class Task(Encoder, Protocol):
    @property
    def auto_class(self) -> Any:
        """The `transformers` class that loads a model for this task."""

    def check(self, model: Any) -> None:
        """Raises InputError if the model cannot learn this task."""

    def losses(self, model: Any, blocks: Tensors) -> torch.Tensor:
        """The summed loss of each block's targets, in nats."""

    def targets(self, blocks: Arrays) -> NDArray[np.int64]:
        """The number of targets in each block."""

    def target_bytes(self, blocks: Arrays) -> int:
        """The bytes of text that the blocks' targets stand for."""

    def prompts(self, blocks: Arrays | None) -> list[str]:
        """What to show samples of, when the user names nothing. `blocks` is the evaluation set."""

    def sample(self, model: Any, prompt: str, tokens: int) -> str: ...
