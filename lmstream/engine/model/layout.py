"""A layout lists the tensors in a base model's files. Checkpoints keep it, for the export to follow."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from lmstream.base import phrases
from lmstream.base.formats import to_json

LAYOUT = "base_tensors.json"

_FEW = 0.05  # of all elements


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of the base model."""

    dtype: str
    shape: list[int] | None  # None if the run has asked for another, as with a new vocabulary

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(str(tensor.dtype).removeprefix("torch."), list(tensor.shape))


@dataclass(frozen=True)
class Layout:
    """The names, dtypes and shapes that an export must have."""

    tensors: Mapping[str, StoredTensor]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls({name: StoredTensor.of(each) for name, each in tensors.items()})

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        if not (checkpoint / LAYOUT).exists():
            return None
        stored = json.loads((checkpoint / LAYOUT).read_bytes())
        return cls({name: StoredTensor(*each) for name, each in stored.items()})

    def to_bytes(self) -> bytes:
        return to_json({name: [each.dtype, each.shape] for name, each in self.tensors.items()}).encode()

    def changed(
        self, resized: Collection[str], added: Mapping[str, Tensor], removed: Collection[str]
    ) -> Self:
        """Returns the layout after the changes that a run has asked for."""
        kept = {
            name: replace(each, shape=None) if name in resized else each
            for name, each in self.tensors.items()
            if name not in removed
        }
        return replace(self, tensors={**Layout.of(added).tensors, **kept})

    def in_fp32_by_exception(self) -> set[str]:
        """Names the tensors that a model in half precision keeps in fp32, such as Qwen 3.5's decay rates."""
        wide = {name for name, each in self.tensors.items() if each.dtype == "float32"}
        sizes = {name: math.prod(each.shape or ()) for name, each in self.tensors.items()}
        return wide if sum(sizes[name] for name in wide) < _FEW * sum(sizes.values()) else set()

    def difference(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Says how the names or shapes of `tensors` depart from the layout, if they do."""
        if missing := sorted(self.tensors.keys() - tensors.keys()):
            return f"it lacks the base model's {phrases.listing(missing)}"
        if extra := sorted(tensors.keys() - self.tensors.keys()):
            return f"the base model has no {phrases.listing(extra)}"
        for name, each in self.tensors.items():
            if each.shape not in (None, found := list(tensors[name].shape)):
                return f"its {name} has the shape {found}, and the base model's {each.shape}"
        return None
