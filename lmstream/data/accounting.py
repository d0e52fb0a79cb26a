"""Accounts for each stored byte of a piece, and samples its texts' hashes, for the report of `prepare`."""

from collections import Counter
from collections.abc import Mapping, Sequence

from xxhash import xxh3_64_intdigest

from lmstream.corpus.plan import Piece
from lmstream.corpus.records import BadText, Example, PortableSample, Reason, Record, Text
from lmstream.data.counts import EMPTY, KEPT, Counts

_ONE_IN = 32  # texts has its hash kept. The hash decides which, so all copies of a text are kept or none.


def stored_by_outcome(piece: Piece, records: Sequence[Sequence[Record]], encoded: Counts) -> dict[str, int]:
    """Divides each span's bytes among its records by their sizes. `encoded` counts only what the task did."""
    found = Counter[str]()
    for span, own in zip(piece, records, strict=True):
        sizes = Counter[str]()
        for record in own:
            if isinstance(record, BadText):
                sizes[record.reason] += record.size or record.number * (record.reason != Reason.MAYBE_MISREAD)
            else:
                sizes[KEPT] += len(record.tar if isinstance(record, PortableSample) else record.content)
        # A span in the middle of a long record has none of its own.
        is_inside = not own and span.stop - span.start < span.file.size
        found.update(
            _divide(span.stop - span.start, sizes) or {KEPT if is_inside else EMPTY: span.stop - span.start}
        )
    by_task = _divide(found[KEPT], {KEPT: encoded.text_bytes, **encoded.rejected_bytes})
    if by_task:
        del found[KEPT]
        found.update(by_task)
    return dict(+found)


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
