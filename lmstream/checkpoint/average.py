"""Averages the weights of several checkpoints into a new folder, reading one tensor at a time."""

import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from lmstream.formats import to_json
from lmstream.model.spec import ADAPTER_SETTINGS

_WEIGHT_FILES = ("model*.safetensors", "adapter_model.safetensors")


def write_average(checkpoints: Sequence[Path], to: Path, on_progress: Callable[[float], None]) -> None:
    """The last checkpoint gives the layout and the other files. Memory holds one of its files at a time."""
    last = checkpoints[-1]
    with ExitStack() as stack:
        # All are opened first, so that a live run cannot rotate one away meanwhile.
        opened = [
            {path.name: stack.enter_context(safe_open(path, "pt")) for path in _weight_files(folder)}
            for folder in checkpoints
        ]
        holders = [{key: file for file in files.values() for key in file.keys()} for files in opened]  # noqa: SIM118
        shutil.copytree(last, to, ignore=shutil.ignore_patterns("*.safetensors"))
        done = 0
        for name, file in opened[-1].items():
            tensors = {}
            for key in file.keys():  # noqa: SIM118
                on_progress((done := done + 1) / len(holders[-1]))
                tensors[key] = _average(key, [each[key].get_tensor(key) for each in holders])
            save_file(tensors, to / name, metadata={"format": "pt"})
    if (path := to / ADAPTER_SETTINGS).exists():
        settings = json.loads(path.read_bytes())
        wider = {name: settings[name] * len(checkpoints) for name in ("r", "lora_alpha")}
        path.write_text(to_json(settings | wider, indent=2))


def _weight_files(folder: Path) -> list[Path]:
    return [path for pattern in _WEIGHT_FILES for path in sorted(folder.glob(pattern))]


def _average(key: str, tensors: Sequence[Tensor]) -> Tensor:
    """The mean of LoRA's products is no product of means, so adapters are joined into a wider one."""
    parts = set(key.split("."))
    if parts & {"lora_A", "lora_embedding_A"}:
        return torch.cat(list(tensors))
    if parts & {"lora_B", "lora_embedding_B"}:
        return torch.cat(list(tensors), dim=1) / len(tensors)
    if not tensors[-1].is_floating_point():
        return tensors[-1]
    total = torch.zeros_like(tensors[-1], dtype=torch.float32)
    for each in tensors:
        total += each
    return total.div_(len(tensors)).to(tensors[-1].dtype)
