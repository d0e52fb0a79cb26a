"""Padded blocks, kept in memory without their padding, which is most of a shard of short records."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


class UnpaddedArrays(Mapping[str, NDArray[Any]]):
    """Gives the arrays that it was made from. Each is padded anew when asked for, so prefer `block`."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._dtypes = {name: array.dtype for name, array in arrays.items()}
        self._shape, self._lengths = arrays["tokens"].shape, arrays["lengths"].copy()
        self._ends = np.cumsum(self._lengths)
        self._fillers: dict[str, NDArray[Any]] = {}
        self._kept: dict[str, NDArray[Any]] = {}
        filled = filled_places(self._lengths)
        for name, array in arrays.items():
            if array.shape == self._shape:
                self._kept[name] = array[:, : filled.shape[1]][filled]
                self._fillers[name] = array[:, -1].copy()
            else:  # numpy pads bytes to the longest
                self._kept[name] = array.astype(object) if array.dtype.kind == "S" else array.copy()

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._fillers:
            return self._kept[name].astype(self._dtypes[name], copy=False)
        array, filled = self._fillers[name][:, None].repeat(self._shape[1], 1), filled_places(self._lengths)
        array[:, : filled.shape[1]][filled] = self._kept[name]
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._kept

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)

    def block(self, row: int) -> dict[str, Any]:
        block: dict[str, Any] = {}
        length, end = self._lengths[row], self._ends[row]
        for name, kept in self._kept.items():
            if name in self._fillers:
                block[name] = np.full(self._shape[1], self._fillers[name][row])
                block[name][:length] = kept[end - length : end]
            else:
                block[name] = self._dtypes[name].type(kept[row])
        return block


def without_padding(arrays: Mapping[str, NDArray[Any]], name: str) -> NDArray[Any]:
    """The rows of one array of padded blocks, joined end to end."""
    if isinstance(arrays, UnpaddedArrays):
        return arrays._kept[name]
    filled = filled_places(arrays["lengths"])
    return arrays[name][:, : filled.shape[1]][filled]


def filled_places(lengths: NDArray[Any]) -> NDArray[np.bool_]:
    """As wide as the longest block."""
    return np.arange(lengths.max(initial=0), dtype=lengths.dtype) < lengths[:, None]
