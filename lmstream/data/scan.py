"""Reads a corpus outside the training loop: its first window, its raw texts, or all of its shards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from lmstream.base.errors import InputError
from lmstream.base.progress import ProgressCallback
from lmstream.data.builder import ShardBuilder
from lmstream.data.counts import Counts
from lmstream.data.files.plan import Plan
from lmstream.data.formats.reader import PieceReader
from lmstream.data.order import windows_of
from lmstream.data.report import check_labels, no_blocks_error
from lmstream.data.shard import Shard
from lmstream.data.texts.records import BadText, PortableSample, ReadOptions, Text

_WINDOWS_TRIED = 4
_READ_WHOLE_UP_TO = 128 << 20  # bytes; a larger corpus is only sampled, so that start-up time is bounded
_PREFETCH_PIECES = 4
_SAMPLED_PIECES = 3
_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class FirstWindow:
    """The shards of the first window that has a block. Like any window, it draws from the whole corpus."""

    pieces: list[int]
    shards: list[Shard]
    counts: Counts
    corpus_blocks: float  # the estimated number of blocks in the whole corpus
    warnings: Sequence[str] = ()


def read_first_window(
    builder: ShardBuilder, seed: int, check: Callable[[Counts], str | None] = lambda counts: None
) -> FirstWindow:
    """`check` may raise an error that explains the counts better, or return a warning."""
    counts, read = Counts(), 0
    for pieces in windows_of(builder.plan, seed, 0)[:_WINDOWS_TRIED]:
        shards = builder.get(pieces)
        read += builder.plan.size_of(pieces)
        for shard in shards:
            counts.add(shard.counts)
        check_labels(builder.corpus, counts)
        if counts.blocks:
            warnings = list(filter(None, [check(counts)]))
            return FirstWindow(pieces, shards, counts, counts.blocks * builder.plan.size / read, warnings)
    check(counts)
    raise no_blocks_error(builder.corpus, counts, builder.encoder.block_size, read, builder.plan.size)


def sampled_pieces(plan: Plan) -> list[int]:
    """A few pieces, spread over the corpus. They depend on no seed."""
    window = windows_of(plan, 0, 0)[0]
    places = {each * (len(window) - 1) // (_SAMPLED_PIECES - 1) for each in range(_SAMPLED_PIECES)}
    return [window[place] for place in sorted(places)]


@dataclass(eq=False)
class TextScanner:
    """Reads raw texts to resolve a `setting` that must be known before any text can be encoded."""

    corpus: str  # its name, for messages
    plan: Plan
    root: str
    options: ReadOptions
    setting: str
    on_progress: ProgressCallback

    def __post_init__(self) -> None:
        self._reader = PieceReader(self.root, self.options, self.plan.piece_bytes, self.on_progress)
        self._counts = Counts()
        self._pieces_read: set[int] = set()

    @property
    def bytes_read(self) -> int:
        return self.plan.size_of(list(self._pieces_read))

    def first_texts(self, seed: int) -> Iterator[Text]:
        """Yields the texts of the first window that has any."""
        for pieces in windows_of(self.plan, seed, 0)[:_WINDOWS_TRIED]:
            yield from self.texts_of(pieces)
            if self._counts.texts:
                return
        del self._counts.problems[_PROBLEMS_SHOWN:]
        raise no_blocks_error(self.corpus, self._counts, 0, self.bytes_read, self.plan.size)

    def remaining_texts(self) -> Iterator[Text]:
        """Yields the rest of a small corpus, or a large one's first piece and, if seekable, its last."""
        last = len(self.plan) - 1
        if self.plan.size <= _READ_WHOLE_UP_TO:
            return self.texts_of(range(last + 1))
        in_order = any(last in pieces for pieces in self.plan.sequential_files())
        return self.texts_of([0] if in_order else [0, last])

    def sample(self) -> Iterator[Text | PortableSample]:
        """Yields the records of the `sampled_pieces`."""
        pieces = sampled_pieces(self.plan)
        for done, index in enumerate(pieces):
            self.on_progress(f"settling {self.setting}", done / len(pieces))
            records = self._reader.records(self.plan.piece(index))
            yield from (record for record in records if not isinstance(record, BadText))

    def texts_of(self, pieces: Iterable[int]) -> Iterator[Text]:
        """Yields the texts of these pieces, skipping pieces that were read before."""
        unread = [index for index in pieces if index not in self._pieces_read]
        for done, index in enumerate(unread):
            self.on_progress(f"settling {self.setting}", done / len(unread))
            self._pieces_read.add(index)
            for record in self._reader.records(self.plan.piece(index)):
                if isinstance(record, Text):
                    self._counts.texts += 1
                    yield record
                elif isinstance(record, BadText):
                    self._counts.reject_bad(record)
                else:
                    cause = f"{self.setting} cannot be settled from portable shards"
                    raise InputError(cause, "give it a value")


def every_shard(builder: ShardBuilder, counts: Counts, pieces: range | None = None) -> Iterator[Shard]:
    """Yields the shards in corpus order, building a few ahead, and adds their counts to `counts`."""
    pieces = range(len(builder.plan)) if pieces is None else pieces
    for done, index in enumerate(pieces):
        builder.request(pieces[done : done + _PREFETCH_PIECES])
        [shard] = builder.get([index], part_of=pieces)
        counts.add(shard.counts)
        check_labels(builder.corpus, counts)
        yield shard
    if not counts.blocks and len(pieces) == len(builder.plan):
        size = builder.plan.size
        raise no_blocks_error(builder.corpus, counts, builder.encoder.block_size, size, size)
