"""Accounts for each stored byte of a piece, and samples its texts' hashes, for the report of `prepare`."""

from collections import Counter
from collections.abc import Mapping, Sequence

from xxhash import xxh3_64_intdigest

from lmstream.data.counts import EMPTY, KEPT, Counts
from lmstream.data.files.plan import Piece, Span
from lmstream.data.files.storage import CorpusFile
from lmstream.data.texts.records import BadText, Example, PortableSample, Reason, Record, Text

_ONE_IN = 32  # texts has its hash kept. The hash decides which, so all copies of a text are kept or none.


def stored_by_outcome(piece: Piece, records: Sequence[Sequence[Record]], encoded: Counts) -> dict[str, int]:
    """Divides each file's bytes among its records by their sizes. `encoded` counts only what the task did.

    For a part of a file it gives only those sizes, as a record may end far from where its bytes lie.
    """
    found = Counter[str]()
    for span, own in zip(piece, records, strict=True):
        if (
            span.file.size
            and not _is_part(span)
            and len(own) == 1
            and type(own[0]) is Text
            and own[0].content
        ):
            found[KEPT] += span.file.size  # a shortcut for a piece of a thousand small files
            continue
        sizes = Counter[str]()
        for record in own:
            if isinstance(record, BadText):
                sizes[record.reason] += record.size or record.number * (record.reason != Reason.MAYBE_MISREAD)
            else:
                sizes[KEPT] += len(record.tar if isinstance(record, PortableSample) else record.content)
        found.update(sizes if _is_part(span) else _divide(span.file.size, sizes) or {EMPTY: span.file.size})
    by_task = _divide(found[KEPT], {KEPT: encoded.text_bytes, **encoded.rejected_bytes})
    if by_task:
        del found[KEPT]
        found.update(by_task)
    return dict(+found)


class ByteAccounts:
    """Adds up `stored_by_outcome` over pieces."""

    def __init__(self) -> None:
        self._whole = Counter[str]()
        self._parts: dict[CorpusFile, tuple[int, Counter[str]]] = {}

    def add(self, piece: Piece, outcomes: Mapping[str, int]) -> None:
        size = sum(span.stop - span.start for span in piece)
        if _is_part(piece[0]):
            before, sizes = self._parts.get(piece[0].file, (0, Counter()))
            self._parts[piece[0].file] = (before + size, sizes + Counter(outcomes))
        else:
            self._whole.update(outcomes or {KEPT: size})  # an older shard does not say

    def totals(self) -> Counter[str]:
        parts = (Counter(_divide(size, sizes) or {KEPT: size}) for size, sizes in self._parts.values())
        return sum(parts, self._whole)


def _is_part(span: Span) -> bool:
    return span.stop - span.start < span.file.size


def _divide(total: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Whole shares that add up to `total`. Empty if no weight is above 0."""
    if not (whole := sum(weights.values())):
        return {}
    shares = {name: total * weight // whole for name, weight in weights.items()}
    shares[max(weights, key=weights.__getitem__)] += total - sum(shares.values())
    return shares


def sampled_hashes(texts: Sequence[Text]) -> list[int]:
    plain = (text.content for text in texts if text.content and not isinstance(text, Example))
    return [each for content in plain if (each := xxh3_64_intdigest(content.encode())) % _ONE_IN == 0]


class CopyEstimate:
    """Estimates the share of exact copies from the sampled hashes. It thins them out to bound its memory."""

    _MOST, _LEAST = 200_000, 100

    def __init__(self) -> None:
        self._seen, self._one_in = Counter[int](), _ONE_IN

    def add(self, hashes: Sequence[int]) -> None:
        self._seen.update(each for each in hashes if each % self._one_in == 0)
        if len(self._seen) > self._MOST:
            self._one_in *= 2
            self._seen = Counter({each: n for each, n in self._seen.items() if each % self._one_in == 0})

    @property
    def share(self) -> float:
        """0 if there are too few to tell."""
        return 1 - len(self._seen) / self._seen.total() if len(self._seen) >= self._LEAST else 0.0
