"""Keeps padded blocks in memory without their padding, which is most of a shard of short records."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


class UnpaddedArrays(Mapping[str, NDArray[Any]]):
    """A compact stand-in for padded arrays. Indexing pads a whole array again, so prefer `block`."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._dtypes = {name: array.dtype for name, array in arrays.items()}
        self._shape, self._lengths = arrays["tokens"].shape, arrays["lengths"].copy()
        self._ends = np.cumsum(self._lengths)
        self._pad_values: dict[str, NDArray[Any]] = {}
        self._values: dict[str, NDArray[Any]] = {}
        mask = _token_mask(self._lengths)
        for name, array in arrays.items():
            if array.shape == self._shape:
                self._values[name] = array[:, : mask.shape[1]][mask]
                self._pad_values[name] = array[:, -1].copy()
            else:  # not per token; byte strings become objects, as numpy pads them to the longest
                self._values[name] = array.astype(object) if array.dtype.kind == "S" else array.copy()

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._pad_values:
            return self._values[name].astype(self._dtypes[name], copy=False)
        array, mask = self._pad_values[name][:, None].repeat(self._shape[1], 1), _token_mask(self._lengths)
        array[:, : mask.shape[1]][mask] = self._values[name]
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def block(self, row: int) -> dict[str, Any]:
        block: dict[str, Any] = {}
        length, end = self._lengths[row], self._ends[row]
        for name, values in self._values.items():
            if name in self._pad_values:
                block[name] = np.full(self._shape[1], self._pad_values[name][row])
                block[name][:length] = values[end - length : end]
            else:
                block[name] = self._dtypes[name].type(values[row])
        return block


def without_padding(arrays: Mapping[str, NDArray[Any]], name: str) -> NDArray[Any]:
    """Returns the rows of one padded array joined end to end, without their padding."""
    if isinstance(arrays, UnpaddedArrays):
        return arrays._values[name]
    mask = _token_mask(arrays["lengths"])
    return arrays[name][:, : mask.shape[1]][mask]


def _token_mask(lengths: NDArray[Any]) -> NDArray[np.bool_]:
    """Returns a mask of the real tokens, as wide as the longest block."""
    return np.arange(lengths.max(initial=0), dtype=lengths.dtype) < lengths[:, None]
