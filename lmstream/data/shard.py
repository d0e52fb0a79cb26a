"""The shard format: a WebDataset tar with one sample of named arrays and a JSON member."""

import io
import json
import tarfile
import tokenize
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmstream.base.formats import SHARD_FORMAT
from lmstream.data.counts import Counts
from lmstream.data.text_index import TextIndex

# Named arrays with one row per block. "tokens" is always present. Code outside a task knows three others:
# "lengths" counts the tokens before a block's padding, "begins" marks the first token of each record, and
# "continues" marks a block of the same record as the one before. A per-token array is constant in padding.
# Plain blocks hold "tokens" alone. Beside blocks that mark their targets as "learned", they get that layout
# too, and "running" marks them.
Arrays = Mapping[str, NDArray[Any]]
FileSpan = tuple[str, int, int]  # a file, and the range of blocks that hold its text

# The exceptions that reading a missing or damaged shard can raise.
UNREADABLE = (OSError, ValueError, KeyError, TypeError, SyntaxError, tokenize.TokenError, tarfile.TarError)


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


@dataclass(frozen=True)
class Shard:
    """The blocks of one piece, with the files and texts that they hold, and the counts of its texts."""

    arrays: Arrays
    sources: Sequence[FileSpan]
    counts: Counts
    index: TextIndex = field(default_factory=TextIndex)

    def __len__(self) -> int:
        return blocks_in(self.arrays)

    def unpadded(self) -> "Shard":
        """Returns the same blocks stored without their padding, which takes less memory."""
        return replace(self, arrays=UnpaddedArrays(self.arrays)) if "lengths" in self.arrays else self

    def sources_of(self, row: int) -> list[str]:
        return [file for file, first, after in self.sources if first <= row < after]


def shard_bytes(key: str, shard: Shard, **notes: Any) -> bytes:
    own = {"sources": shard.sources, "counts": vars(shard.counts), "index": shard.index.stored()}
    return pack(key, shard.arrays, own | notes)


def sample_bytes(key: str, shard: Shard, **notes: Any) -> bytes:
    """Serializes a shard without the end-of-tar marker, so that samples can be concatenated."""
    whole = shard_bytes(key, shard, **notes)
    with tarfile.open(fileobj=io.BytesIO(whole), mode="r:") as tar:
        last = tar.getmembers()[-1]
    return whole[: last.offset_data + last.size + -last.size % tarfile.BLOCKSIZE]


def read_shard(path: Path) -> Shard:
    return as_shard(*unpack(path))


def as_shard(arrays: Arrays, notes: Mapping[str, Any]) -> Shard:
    sources = [tuple(source) for source in notes["sources"]]
    return Shard(arrays, sources, Counts(**notes["counts"]), TextIndex.parse(notes.get("index", ())))


def merge(shards: Sequence[Shard]) -> Shard:
    counts, sources, offsets = Counts(), [], []
    for shard in shards:
        offsets.append(offset := counts.blocks)
        sources += [(file, first + offset, after + offset) for file, first, after in shard.sources]
        counts.add(shard.counts)
    index = TextIndex.merged([shard.index for shard in shards], offsets)
    return Shard(concatenate([shard.arrays for shard in shards]), sources, counts, index)


def pack(key: str, arrays: Arrays, notes: Mapping[str, Any]) -> bytes:
    """Serializes arrays and JSON notes as a tar, with a checksum over both."""
    from webdataset.writer import TarWriter  # imports torch, which reading does not need

    sample = {f"{name}.npy": array for name, array in arrays.items()}
    header = {"format": SHARD_FORMAT, "crc32": _checksum(arrays, notes), **notes}
    stream = io.BytesIO()
    with TarWriter(stream, user="", group="", mtime=0) as writer:
        # The JSON member marks where a sample begins. It is written alone because the writer sorts members.
        writer.write({"__key__": key, "json": header})
        writer.write({"__key__": key, **sample})
    return stream.getvalue()


def unpack(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """Reads a file's arrays and notes. No memory map: later damage to it must not reach checked arrays."""
    return unpack_bytes(path.read_bytes())


def unpack_bytes(content: bytes) -> tuple[Arrays, dict[str, Any]]:
    stream = io.BytesIO(content)
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        members = {member.name.partition(".")[2]: member for member in tar}
    header = members.pop("json")
    notes = json.loads(content[header.offset_data : header.offset_data + header.size])
    if "tokens.npy" not in members or notes.pop("format") > SHARD_FORMAT:
        raise ValueError(f"not a shard of format {SHARD_FORMAT}")
    arrays = {}
    for name, member in members.items():
        stream.seek(member.offset_data)
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        flat = np.frombuffer(content, dtype, int(np.prod(shape)), stream.tell())
        arrays[name.removesuffix(".npy")] = flat.reshape(shape)
    if notes.pop("crc32") != _checksum(arrays, notes):
        raise ValueError("it does not match its checksum")
    return arrays, notes


def _checksum(arrays: Arrays, notes: Mapping[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(notes).encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.ravel().view(np.uint8).data, checksum)
    return checksum


def gather(blocks: Sequence[tuple[Shard, int]]) -> Arrays:
    """Copies the given rows of the given shards into new arrays."""
    found = [block_at(shard.arrays, row) for shard, row in blocks]
    if any(block.keys() != found[0].keys() for block in found):
        return concatenate([{name: each[None] for name, each in block.items()} for block in found])
    return {name: np.stack([block[name] for block in found]) for name in found[0]}


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    if any(part.keys() != parts[0].keys() for part in parts):
        parts = list(map(_marked, parts))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def laid_out_like(arrays: Arrays, other: Arrays) -> Arrays:
    """Returns those of the blocks that came in the layout of `other`, plain or marked, and in that layout."""
    if arrays.keys() == other.keys():
        return arrays
    marked = _marked(arrays)
    chosen = marked["running"] != ("learned" in other)
    return {name: marked[name][chosen] for name in other}


def _marked(arrays: Arrays) -> Arrays:
    """Returns blocks in the one layout that holds both running text and marked records."""
    size, width = arrays["tokens"].shape
    if "learned" in arrays:
        return {"running": np.zeros(size, bool), **arrays}
    begins = np.tile(np.arange(width) == 0, (size, 1))
    marks = {"lengths": np.full(size, width, "<i4"), "learned": ~begins, "begins": begins}
    return {"running": np.ones(size, bool), **arrays, **marks}


def rows(arrays: Arrays, start: int, stop: int) -> Arrays:
    return {name: array[start:stop] for name, array in arrays.items()}


def block_at(arrays: Arrays, row: int) -> Arrays:
    if isinstance(arrays, UnpaddedArrays):
        return arrays.block(row)
    return {name: array[row] for name, array in arrays.items()}


def blocks_in(arrays: Arrays) -> int:
    return len(arrays["lengths" if "lengths" in arrays else "tokens"])


def tokens_in(arrays: Arrays) -> int:
    """Counts the tokens, not including padding."""
    return int(arrays["lengths"].sum()) if "lengths" in arrays else arrays["tokens"].size


def typical_block(arrays: Arrays) -> Arrays:
    """Returns one block of about the length that a micro-batch is padded to."""
    row = int(arrays["lengths"].argsort()[len(arrays["lengths"]) * 3 // 4]) if "lengths" in arrays else 0
    return rows(arrays, row, row + 1)


def record_ranges(arrays: Arrays) -> list[range]:
    """Returns the row ranges that must be scored together: a record may continue over several blocks."""
    size = blocks_in(arrays)
    edges = [*(np.flatnonzero(~arrays["continues"]).tolist() if "continues" in arrays else range(size)), size]
    return [range(first, after) for first, after in pairwise(edges)]


def sort_by_length(arrays: Arrays) -> tuple[Arrays, NDArray[np.int64]]:
    """Sorts the blocks, longest first. Also returns the new row of each original block."""
    order = np.argsort(-arrays["lengths"], kind="stable")
    return {name: array[order] for name, array in arrays.items()}, np.argsort(order)


def without_padding(arrays: Mapping[str, NDArray[Any]], name: str) -> NDArray[Any]:
    """Returns the rows of one padded array joined end to end, without their padding."""
    if isinstance(arrays, UnpaddedArrays):
        return arrays._values[name]
    mask = _token_mask(arrays["lengths"])
    return arrays[name][:, : mask.shape[1]][mask]


def all_tokens(arrays: Arrays) -> NDArray[Any]:
    """Returns the blocks' tokens end to end, not including padding."""
    return without_padding(arrays, "tokens") if "lengths" in arrays else arrays["tokens"].ravel()


def _token_mask(lengths: NDArray[Any]) -> NDArray[np.bool_]:
    """Returns a mask of the real tokens, as wide as the longest block."""
    return np.arange(lengths.max(initial=0), dtype=lengths.dtype) < lengths[:, None]
