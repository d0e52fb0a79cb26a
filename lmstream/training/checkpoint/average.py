"""Averages the weights of several checkpoints into a new folder, reading one tensor at a time."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from lmstream.base.errors import LmstreamError
from lmstream.base.formats import to_json
from lmstream.engine.model.low_rank import LowRank, joined
from lmstream.engine.model.spec import ADAPTER_SETTINGS

_WEIGHT_FILES = ("model*.safetensors", "adapter_model.safetensors")


def write_average(checkpoints: Sequence[Path], to: Path, on_progress: Callable[[float], None]) -> None:
    """The last checkpoint gives the layout and the other files. Memory holds one of its files at a time."""
    last = checkpoints[-1]
    settings = json.loads(path.read_bytes()) if (path := last / ADAPTER_SETTINGS).exists() else {}
    with ExitStack() as stack:
        # All are opened first: without hard links, a live run may rotate one away meanwhile.
        opened = [
            {path.name: stack.enter_context(safe_open(path, "pt")) for path in _weight_files(folder)}
            for folder in checkpoints
        ]
        if gone := [folder for folder in checkpoints if not folder.exists()]:
            raise LmstreamError(f"{gone[0]} was rotated away just now", "run the command again")
        holders = [{key: file for file in files.values() for key in file.keys()} for files in opened]  # noqa: SIM118
        shutil.copytree(last, to, ignore=shutil.ignore_patterns("*.safetensors"))
        done = 0
        for name, file in opened[-1].items():
            tensors: dict[str, Tensor] = {}
            for key in file.keys():  # noqa: SIM118
                on_progress((done := done + 1) / len(holders[-1]))
                if ".lora_A." in key:
                    tensors |= _average_adapter(key, holders, _rank_of(key, settings))
                elif ".lora_B." not in key:
                    tensors[key] = _average([each[key].get_tensor(key) for each in holders])
            save_file(tensors, to / name, metadata={"format": "pt"})
    if settings:
        wider = {name: settings[name] * len(checkpoints) for name in ("r", "lora_alpha")}
        ranks = {name: rank * len(checkpoints) for name, rank in settings["rank_pattern"].items()}
        (to / ADAPTER_SETTINGS).write_text(to_json(settings | wider | {"rank_pattern": ranks}, indent=2))


def _weight_files(folder: Path) -> list[Path]:
    return [path for pattern in _WEIGHT_FILES for path in sorted(folder.glob(pattern))]


def _rank_of(key: str, settings: Mapping[str, Any]) -> int:
    """The tensors of one module of experts all have the same rank."""
    module = key.removeprefix("base_model.model.").partition(".lora_")[0].replace(".base_layer", "")
    ranks = (rank for name, rank in settings["rank_pattern"].items() if name.rpartition(".")[0] == module)
    return int(next(ranks, settings["r"]))


def _average_adapter(key: str, holders: Sequence[Mapping[str, Any]], rank: int) -> dict[str, Tensor]:
    """`key` names the adapter's weight A. The wider adapter keeps the scale, as its alpha grows too."""
    keys = (key, key.replace(".lora_A.", ".lora_B."))
    pairs = ([each[name].get_tensor(name) for name in keys] for each in holders)
    mean = joined([LowRank(a, b, rank, 1 / len(holders)) for a, b in pairs], scale=1)
    return dict(zip(keys, (mean.a, mean.b), strict=True))


def _average(tensors: Sequence[Tensor]) -> Tensor:
    if not tensors[-1].is_floating_point():
        return tensors[-1]
    total = torch.zeros_like(tensors[-1], dtype=torch.float32)
    for each in tensors:
        total += each
    return total.div_(len(tensors)).to(tensors[-1].dtype)
