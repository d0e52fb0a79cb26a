"""Saves and restores a named map of stateful parts: tensors in safetensors, the rest in JSON."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file, save_file

from lmstream.checkpoint.store import STATE, read_state
from lmstream.formats import CHECKPOINT_FORMAT, to_json

_FILE_BYTES = 2 * 10**9  # bounds the copy that leaves the device at one time


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Each value is a tensor, or something that JSON holds."""

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        """The tensors are views of files that rotation deletes: copy them."""


def save_parts(folder: Path, parts: Mapping[str, Stateful], facts: Mapping[str, Any]) -> None:
    document = {"format": CHECKPOINT_FORMAT, **facts}
    for name, part in parts.items():
        state = part.state_dict()
        tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        document[name] = {key: value for key, value in state.items() if key not in tensors}
        for number, group in enumerate(_bounded_groups(tensors), 1):
            on_cpu = {key: tensor.cpu().contiguous() for key, tensor in group.items()}
            save_file(on_cpu, folder / f"{name}-{number:05d}.safetensors")
    (folder / STATE).write_text(to_json(document, indent=2))


def restore_parts(folder: Path, parts: Mapping[str, Stateful]) -> None:
    document = read_state(folder)
    for name, part in parts.items():
        state = dict(document[name])
        for path in folder.glob(f"{name}-*.safetensors"):
            state |= load_file(path)
        part.load_state_dict(state)


def _bounded_groups(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    group: dict[str, torch.Tensor] = {}
    size = 0
    for key, tensor in tensors.items():
        if group and size + tensor.nbytes > _FILE_BYTES:
            yield group
            group, size = {}, 0
        group[key] = tensor
        size += tensor.nbytes
    if group:
        yield group
