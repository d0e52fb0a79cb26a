"""Moves tensors from main memory into mapped files, so that a model larger than memory can be rewritten."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from lmstream.engine.device.host_memory import spare_memory

_MARGIN = 2  # room is left for the rest of the work, such as a weight in fp32


class Spill:
    """Keeps tensors in memory if all `expected_bytes` fit, and otherwise in nameless files in `folder`."""

    def __init__(self, folder: Path, expected_bytes: int) -> None:
        self._folder = folder
        self._is_needed = _MARGIN * expected_bytes > spare_memory()

    def __call__(self, tensor: Tensor) -> Tensor:
        if not self._is_needed or not tensor.numel():
            return tensor
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            # Writing first makes a full disk an OSError. Through the mapping it would be a SIGBUS.
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
        return mapped.view(tensor.shape)
