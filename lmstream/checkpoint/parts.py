"""Saves and restores a named map of stateful parts: tensors in safetensors, the rest in JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file

from lmstream.checkpoint.contents import Contents, bounded_groups
from lmstream.checkpoint.store import STATE, read_state
from lmstream.formats import CHECKPOINT_FORMAT, to_json


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Each value is a tensor, or something that JSON holds."""

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        """The tensors are views of files that rotation deletes: copy them."""


def parts_contents(parts: Mapping[str, Stateful], facts: Mapping[str, Any]) -> Contents:
    document, files = {"format": CHECKPOINT_FORMAT, **facts}, {}
    for name, part in parts.items():
        state = part.state_dict()
        tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        document[name] = {key: value for key, value in state.items() if key not in tensors}
        for number, group in enumerate(bounded_groups(tensors), 1):
            files[f"{name}-{number:05d}.safetensors"] = group
    return Contents({STATE: to_json(document, indent=2).encode()}, files)


def restore_parts(folder: Path | None, parts: Mapping[str, Stateful]) -> None:
    """Without a checkpoint, they stay as they were made."""
    if not folder:
        return
    document = read_state(folder)
    for name, part in parts.items():
        state = dict(document[name])
        for path in folder.glob(f"{name}-*.safetensors"):
            state |= load_file(path)
        part.load_state_dict(state)
