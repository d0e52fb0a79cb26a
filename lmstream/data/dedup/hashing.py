"""The first half of `dedup`: reads the corpus in units of a few pieces, and stores each one's hashes.

A unit's file appears only when it is whole, so the work survives a kill and can be split among machines.
"""

import json
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass
from functools import cache
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmstream.base import atomic, secrets
from lmstream.base.cgroups import usable_cores
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.progress import ProgressCallback, no_progress
from lmstream.data.counts import Counts
from lmstream.data.dedup.signatures import BANDS, Hashes, Words
from lmstream.data.files.file_types import format_of
from lmstream.data.files.plan import Piece, Span
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.drop_list import text_ids
from lmstream.data.texts.paragraphs import Paragraphs
from lmstream.data.texts.records import BadText, PortableSample, ReadOptions, Text

UNIT_PIECES = 32
OVERLAP_WORDS = 13  # so many words in a row that data.eval also has are an overlap
# The rows of a unit's table, which has a column for each text.
ID, CONTENT, SIZE, PLACE, SPAN, LINE, IN_EVAL, FIRST_BAND = range(8)
_WHOLE_TEXT = (1 << 16) - 1
HEAD_LENGTH = 120  # characters: the first words that the list shows, and enough more to recognise a key


@dataclass(frozen=True)
class Source:
    """A corpus, and how to read it."""

    name: str
    root: str
    options: ReadOptions
    piece_bytes: int


class StoredParagraphs(NamedTuple):
    """The keys of a unit's paragraphs, in ascending order and once for each text, and where each one lies."""

    keys: Hashes
    places: Hashes  # 32 bits for its text's column, and 16 each for its start and its end in that text

    @classmethod
    def of(cls, found: Paragraphs, first_column: int) -> "StoredParagraphs":
        starts, ends = np.rint(found.extents * _WHOLE_TEXT).astype(np.int64)
        return cls(found.keys, ((first_column + found.texts) << 32 | starts << 16 | ends).astype(np.uint64))

    @classmethod
    def join(cls, parts: Sequence["StoredParagraphs"]) -> "StoredParagraphs":
        every = cls(*np.concatenate([np.zeros((2, 0), np.uint64), *parts], axis=1))
        _, rows = np.unique(every.keys + (every.places >> np.uint64(32)), return_index=True)
        rows = rows[np.argsort(every.keys[rows], kind="stable")]  # quick, as they are nearly in order
        return cls(every.keys[rows], every.places[rows])

    def columns(self, rows: slice | NDArray[np.int64]) -> NDArray[np.int64]:
        return self.places[rows].astype(np.int64) >> 32

    def extents(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        places = self.places[rows].astype(np.int64)
        return np.asarray((np.stack([places >> 16, places]) & _WHOLE_TEXT) / _WHOLE_TEXT)


class Notes(NamedTuple):
    """What the list needs to describe some texts without reading them again."""

    files: list[str]
    heads: list[str]
    details: list[
        str
    ]  # the batch of an Arrow file, the address of a page, the number of a record, or nothing
    span_lines: list[int]  # the lines in each span, where those of its texts count from its start


@dataclass(frozen=True)
class Unit:
    """Some neighbouring pieces of one source."""

    source: Source
    pieces: Sequence[Piece]
    path: Path
    near: bool  # whether to make signatures, and the keys of paragraphs
    eval_hashes: Path | None

    @property
    def is_done(self) -> bool:
        return self.path.exists()

    @property
    def spans(self) -> list[Span]:
        return [span for piece in self.pieces for span in piece]

    def notes(self, columns: NDArray[np.int64]) -> Notes:
        """Those of the texts in these columns, which must be in ascending order, and of every span."""
        notes = Notes([], [], [], [])
        first = 0
        with self.path.with_suffix(".notes").open("rb") as file:
            for line in file:  # of a piece
                piece = Notes(*json.loads(line))
                stop = first + len(piece.files)
                for column in columns[slice(*np.searchsorted(columns, [first, stop]))] - first:
                    notes.files.append(piece.files[column])
                    notes.heads.append(piece.heads[column])
                    notes.details.append(piece.details[column])
                notes.span_lines.extend(piece.span_lines)
                first = stop
        return notes

    def paragraphs(self) -> StoredParagraphs:
        return StoredParagraphs(*np.asarray(np.load(self.path.with_suffix(".keys"), mmap_mode="r")))

    def counts(self) -> Counts:
        return Counts(**json.loads(self.path.with_suffix(".json").read_bytes()))

    def row(self, number: int | slice) -> Hashes:
        """Reads a part of the table, and leaves nothing mapped."""
        return np.array(np.load(self.path, mmap_mode="r")[number])

    def texts_at(self, columns: NDArray[np.int64], on_progress: ProgressCallback) -> Iterator[Text]:
        """Reads texts again. The columns must be in ascending order."""
        for piece, places in groupby(self.row(PLACE)[columns].tolist(), lambda place: place >> 32):
            on_progress("reading what is kept", piece / len(self.pieces))
            records = _reader(self.source).records(self.pieces[piece])
            texts = [each for each in records if isinstance(each, Text) and each.content]
            yield from (texts[place % (1 << 32)] for place in places)


def hash_units(units: Sequence[Unit], on_progress: ProgressCallback) -> None:
    """Does those units that are not done yet, on every core."""
    left = [unit for unit in units if not unit.is_done]
    workers = min(len(left), usable_cores())
    if workers <= 1:
        for number, unit in enumerate(left):
            on_progress("hashing", 1 - (len(left) - number) / len(units))
            _hash_unit(unit)
        close_readers()
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (secrets.in_use(),))
    try:
        waiting, done = iter(left), len(units) - len(left)
        running = {pool.submit(_hash_unit, unit) for unit in islice(waiting, 2 * workers)}
        while running:
            on_progress("hashing", done / len(units))
            finished, running = wait(running, 0.5, FIRST_COMPLETED)
            done += len([each.result() for each in finished])
            running |= {pool.submit(_hash_unit, unit) for unit in islice(waiting, len(finished))}
    except BrokenProcessPool:
        raise LmstreamError(
            "a process that was hashing the corpus was killed", "run again: it goes on from there"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def overlap_hashes(texts: Sequence[Text], by_words: bool) -> Hashes:
    """What to look for in training texts: each of these whole, and with `by_words` its runs of words."""
    whole = np.array(text_ids("", 0, texts)[1], np.uint64)
    runs = [_overlap_runs([text.content for text in texts]).hashes] if by_words else []
    return np.concatenate([whole, *runs])


def _overlap_runs(texts: Sequence[str]) -> Words:
    return Words.of(texts, whole_words=True).runs(OVERLAP_WORDS)


def close_readers() -> None:
    while _readers():
        _readers().popitem()[1].extractor.close()


def _hash_unit(unit: Unit) -> None:
    # A unit of short lines has a million texts, so the pieces' tables wait on disk.
    with tempfile.TemporaryFile(dir=unit.path.parent) as tables:
        counts = Counts()
        widths = []
        paragraphs = []
        with atomic.new_file(unit.path.with_suffix(".notes")) as temporary, temporary.open("w") as file:
            for number in range(len(unit.pieces)):
                first = counts.texts
                notes = Notes([], [], [], [])
                texts, table = _hash_piece(unit, number, counts, notes)
                file.write(f"{json.dumps(notes)}\n")
                tables.write(table.tobytes())
                widths.append(len(texts))
                if unit.near and not unit.source.options.parser:
                    paragraphs.append(StoredParagraphs.of(Paragraphs.of(texts), first))
        atomic.write_file(unit.path.with_suffix(".json"), json.dumps(asdict(counts.trimmed())))
        with atomic.new_file(unit.path.with_suffix(".keys")) as temporary, temporary.open("wb") as keys:
            np.save(keys, np.stack(StoredParagraphs.join(paragraphs)))
        _save_side_by_side(unit.path, tables, len(table), widths)


def _save_side_by_side(path: Path, tables: IO[bytes], rows: int, widths: Sequence[int]) -> None:
    """Makes one table of those that follow each other in a file."""
    cell = np.dtype(np.uint64)
    header = {"descr": cell.str, "fortran_order": False, "shape": (rows, sum(widths))}
    with atomic.new_file(path) as temporary, temporary.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for row in range(rows):
            for before, width in zip(accumulate(widths, initial=0), widths, strict=False):
                tables.seek(cell.itemsize * (rows * before + row * width))
                file.write(tables.read(cell.itemsize * width))


def _hash_piece(unit: Unit, number: int, counts: Counts, notes: Notes) -> tuple[list[str], Hashes]:
    """Returns the piece's texts and its part of the table, and adds to `counts` and `notes`."""
    reader = _reader(unit.source)
    piece = unit.pieces[number]
    spans_before = sum(map(len, unit.pieces[:number]))
    lines_before = reader.lines_read
    texts: list[str] = []
    rows: dict[int, list[int]] = {ID: [], CONTENT: [], SPAN: [], LINE: []}
    for span, records in zip(piece, reader.records_by_span(piece), strict=True):
        own = list(_texts_among(records, counts))
        ids, contents = text_ids(unit.source.name, span.start, own)
        rows[ID] += ids
        rows[CONTENT] += contents
        rows[SPAN] += [spans_before + len(notes.span_lines)] * len(own)
        rows[LINE] += [text.location.line for text in own]
        texts += [text.content for text in own]
        _take_notes(notes, span, own)
        notes.span_lines.append(reader.lines_read - lines_before)  # a part of a file has a piece to itself
    table = np.zeros((FIRST_BAND + BANDS * unit.near, len(texts)), np.uint64)
    for row, values in rows.items():
        table[row] = values
    table[PLACE] = np.arange(len(texts)) + (number << 32)
    table[SIZE] = [len(text) if text.isascii() else len(text.encode()) for text in texts]
    counts.texts, counts.text_bytes = counts.texts + len(texts), counts.text_bytes + int(table[SIZE].sum())
    # Two questions about one passage are nearly equal, and no copies.
    if unit.near and not unit.source.options.parser:
        table[FIRST_BAND:] = Words.of(texts).signatures().T
    if unit.eval_hashes:
        evaluated = np.load(unit.eval_hashes, mmap_mode="r")
        table[IN_EVAL] = _are_in(table[CONTENT], evaluated)
        if not unit.source.options.parser:
            runs = _overlap_runs(texts)
            table[
                IN_EVAL,
                np.searchsorted(runs.starts, np.flatnonzero(_are_in(runs.hashes, evaluated)), "right") - 1,
            ] = 1
    return texts, table


def _take_notes(notes: Notes, span: Span, texts: Sequence[Text]) -> None:
    kind = format_of(span.file.name).kind
    if kind == "arrow":
        notes.details.extend(f"batch {text.location.start + 1}" for text in texts)
    elif kind == "warc":
        notes.details.extend(f"id {text.location.id}" for text in texts)
    else:
        notes.details.extend(
            f"record {text.location.record}" if text.location.record else "" for text in texts
        )
    notes.files.extend(text.file for text in texts)
    notes.heads.extend(text.content[:HEAD_LENGTH] for text in texts)


def _texts_among(records: Sequence[object], counts: Counts) -> Iterator[Text]:
    for record in records:
        if isinstance(record, BadText):
            counts.reject_bad(record)
        elif isinstance(record, PortableSample):
            raise InputError(
                f"{record.file} is tokenized already", "run dedup on the text, and prepare it again"
            )
        elif isinstance(record, Text) and record.content:
            yield record


def _are_in(values: Hashes, ordered: Hashes) -> np.ndarray:
    return np.asarray(ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)] == values)


def _reader(source: Source) -> PieceReader:
    """One for all of a source's units, so that it keeps its place in a gzip file."""
    if source.name not in (readers := _readers()):
        readers[source.name] = PieceReader(source.root, source.options, source.piece_bytes, no_progress)
    return readers[source.name]


@cache
def _readers() -> dict[str, PieceReader]:
    return {}


def _start_worker(logins: Sequence[secrets.Secret]) -> None:
    secrets.use(logins)
    _end_with_parent()


def _end_with_parent() -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
