"""The first half of `dedup`: reads the corpus in units of a few pieces, and stores each one's hashes.

A unit's file appears only when it is whole, so the work survives a kill and can be split among machines.
"""

import json
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from lmstream.base import atomic, secrets
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.progress import ProgressCallback, no_progress
from lmstream.data.counts import Counts
from lmstream.data.dedup.signatures import BANDS, Hashes, Words
from lmstream.data.files.plan import Piece
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.drop_list import text_ids
from lmstream.data.texts.records import BadText, PortableSample, ReadOptions, Text

UNIT_PIECES = 32
OVERLAP_WORDS = 13  # so many words in a row that data.eval also has are an overlap
# The rows of a unit's table, which has a column for each text.
ID, CONTENT, SIZE, PLACE, IN_EVAL, FIRST_BAND = range(6)


@dataclass(frozen=True)
class Source:
    """A corpus, and how to read it."""

    name: str
    root: str
    options: ReadOptions
    piece_bytes: int


@dataclass(frozen=True)
class Unit:
    """Some neighbouring pieces of one source."""

    source: Source
    pieces: Sequence[Piece]
    path: Path
    near: bool  # whether to make signatures
    eval_hashes: Path | None

    @property
    def is_done(self) -> bool:
        return self.path.exists()

    def counts(self) -> Counts:
        return Counts(**json.loads(self.path.with_suffix(".json").read_bytes()))

    def row(self, number: int | slice) -> Hashes:
        """Reads a part of the table, and leaves nothing mapped."""
        return np.array(np.load(self.path, mmap_mode="r")[number])

    def text_at(self, column: int, on_progress: ProgressCallback) -> Text:
        piece, number = divmod(int(self.row(PLACE)[column]), 1 << 32)
        reader = PieceReader(self.source.root, self.source.options, self.source.piece_bytes, on_progress)
        return [
            each for each in reader.records(self.pieces[piece]) if isinstance(each, Text) and each.content
        ][number]


def hash_units(units: Sequence[Unit], on_progress: ProgressCallback) -> None:
    """Does those units that are not done yet, on every core."""
    left = [unit for unit in units if not unit.is_done]
    workers = min(
        len(left), len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    if workers <= 1:
        for number, unit in enumerate(left):
            on_progress("hashing", 1 - (len(left) - number) / len(units))
            _hash_unit(unit)
        _readers().clear()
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


def _hash_unit(unit: Unit) -> None:
    counts, source = Counts(), unit.source
    if source.name not in (
        readers := _readers()
    ):  # one for all units, so that it keeps its place in a gzip file
        readers[source.name] = PieceReader(source.root, source.options, source.piece_bytes, no_progress)
    tables = [_hash_piece(unit, number, readers[source.name], counts) for number in range(len(unit.pieces))]
    atomic.write_file(unit.path.with_suffix(".json"), json.dumps(asdict(counts.trimmed())))
    with atomic.new_file(unit.path) as temporary, temporary.open("wb") as file:
        np.save(file, np.concatenate(tables, axis=1))


def _hash_piece(unit: Unit, number: int, reader: PieceReader, counts: Counts) -> Hashes:
    texts, ids, contents, piece = list[str](), list[int](), list[int](), unit.pieces[number]
    for span, records in zip(piece, reader.records_by_span(piece), strict=True):
        own = list(_texts_among(records, counts))
        for found, more in zip((ids, contents), text_ids(unit.source.name, span.start, own), strict=True):
            found += more
        texts += [text.content for text in own]
    table = np.zeros((FIRST_BAND + BANDS * unit.near, len(texts)), np.uint64)
    table[ID], table[CONTENT], table[PLACE] = ids, contents, np.arange(len(texts)) + (number << 32)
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
    return table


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
