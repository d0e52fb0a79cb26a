"""Reads what a run has recorded of its corpus: the files in plan.json, and their changes in the journal.

Both may be long, so the run's `StartCache` keeps them in a form that is quick to load.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from xxhash import xxh3_128

from lmstream.base import atomic, migrations
from lmstream.base.errors import LmstreamError
from lmstream.base.formats import RUN_FORMAT, read_document, to_json, unreadable
from lmstream.base.run_directory import RunDirectory
from lmstream.base.secrets import Secret
from lmstream.base.start_cache import StartCache
from lmstream.data.files.plan import Plan
from lmstream.data.files.table import FileTable
from lmstream.data.following.known_files import Changes
from lmstream.data.history import SourceHistory
from lmstream.data.texts.records import FilePlace
from lmstream.engine.device.host_memory import trim_heap
from lmstream.run.events import SelectionChanged
from lmstream.run.journal import Journal

ENTRIES_A_SAVE = 1000  # the history is cached again after this many, which a start folds in 0.03 s
_LEAST_CACHED_BYTES = 1 << 20  # of plan.json
_SETTINGS = ("data.train", "data.eval")
_PLAN, _HISTORY = "plan", "history"


@dataclass(frozen=True)
class PlannedSource:
    """One source in plan.json."""

    entry: dict[str, Any]  # all but its files
    files: FileTable

    @classmethod
    def parse(cls, entry: Mapping[str, Any]) -> Self:
        entry = dict(entry)
        files = entry.pop("files")
        versions = [each or "" for each in entry.pop("file_versions", ())] or [""] * len(files)
        names, sizes = [name for name, _ in files], [size for _, size in files]
        return cls(entry, FileTable.from_columns(names, sizes, versions))

    def stored(self) -> dict[str, Any]:
        files = list(zip(self.files.names, self.files.sizes, strict=True))
        return self.entry | {"files": files, "file_versions": list(self.files.versions)}

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.files, self.entry["piece_bytes"], self.entry["window_pieces"])

    def places(self) -> dict[str, FilePlace]:
        fingerprints = self.entry.get("fingerprints", {})
        return {
            name: FilePlace(name, size, version, fingerprints.get(name, ""))
            for name, size, version in zip(
                self.files.names, self.files.sizes, self.files.versions, strict=True
            )
        }


@dataclass(frozen=True)
class PlanFile:
    """The content of plan.json."""

    number: int
    tokenizer: str  # the fingerprint of its ids
    sources: dict[str, list[PlannedSource]]  # by setting
    digest: str = ""  # of the file

    @classmethod
    def parse(cls, document: Mapping[str, Any], digest: str = "") -> Self:
        sources = {setting: list(map(PlannedSource.parse, document[setting])) for setting in _SETTINGS}
        return cls(document["number"], document["tokenizer"], sources, digest)

    @classmethod
    def read(cls, path: Path, cache: StartCache, exposed: Sequence[Secret] = ()) -> Self:
        try:
            with path.open("rb") as stream:
                digest, size = hashlib.file_digest(stream, xxh3_128).hexdigest(), stream.tell()
        except OSError as error:
            raise unreadable(path, error) from error
        if not exposed and (packed := cache.load(_PLAN, digest)):
            number, tokenizer, sources = packed
            unpacked = {
                setting: [PlannedSource(entry, FileTable.unpack(files)) for entry, files in own]
                for setting, own in sources.items()
            }
            return cls(number, tokenizer, unpacked, digest)
        document = migrations.with_redacted_names(read_document(path, RUN_FORMAT), exposed)
        plan_file = cls.parse(document, digest)
        if not exposed and size >= _LEAST_CACHED_BYTES:
            plan_file._save(cache)
        return plan_file

    @classmethod
    def write(
        cls,
        path: Path,
        number: int,
        tokenizer: str,
        sources: dict[str, list[PlannedSource]],
        cache: StartCache,
    ) -> None:
        document = {"format": RUN_FORMAT, "number": number, "tokenizer": tokenizer}
        document |= {setting: [each.stored() for each in sources[setting]] for setting in _SETTINGS}
        content = (to_json(document) + "\n").encode()
        atomic.write_file(path, content)
        if len(content) >= _LEAST_CACHED_BYTES:
            cls(number, tokenizer, sources, xxh3_128(content).hexdigest())._save(cache)

    def _save(self, cache: StartCache) -> None:
        sources = {
            setting: [(each.entry, each.files.pack()) for each in own]
            for setting, own in self.sources.items()
        }
        cache.save(_PLAN, self.digest, (self.number, self.tokenizer, sources))


class FoldedSource(NamedTuple):
    """What the journal says of one source."""

    history: SourceHistory
    was_followed: bool  # some change came from data.follow, and not from new rules or settings


def fold_changes(plan_file: PlanFile, journal: Journal, cache: StartCache) -> list[FoldedSource]:
    """Each source of data.train, with the journal's changes of files. It is empty if there are none.

    The cache has them up to some entry, so that only the later ones are read.
    """
    planned = plan_file.sources["data.train"]
    entries, folded = _cached_fold(plan_file, journal, cache)
    if entries:
        trim_heap()  # loading has made two copies
    not_followed = [
        each for events in (journal.readings, journal.selections) for x in events for each in x.files
    ]
    for event in journal.file_changes(plan_file.number, after=entries):
        # Most corpora never need a record of each file, which would take seconds for a million.
        folded = folded or [FoldedSource(SourceHistory(source.places()), False) for source in planned]
        history, was_followed = folded[event.source]
        changes = Changes.parse(event.added, event.gone, event.back, event.places)
        history.apply(changes, event.at, planned[event.source].plan)
        if not was_followed and event not in not_followed:
            folded[event.source] = FoldedSource(history, True)
    if cache.may_write and not journal.exposed and journal.entries >= entries + ENTRIES_A_SAVE:
        packed = [(history.pack(), was_followed) for history, was_followed in folded]
        cache.save(_HISTORY, plan_file.digest, (journal.entries, journal.digest(journal.entries), packed))
    return folded


def _cached_fold(plan_file: PlanFile, journal: Journal, cache: StartCache) -> tuple[int, list[FoldedSource]]:
    """How many of the journal's entries the cache has folded, and the result."""
    entries, digest, packed = cache.load(_HISTORY, plan_file.digest) or (0, "", [])
    if not entries or digest != journal.digest(entries):
        return 0, []
    return entries, [
        FoldedSource(SourceHistory.unpack(history, source.plan), was_followed)
        for source, (history, was_followed) in zip(plan_file.sources["data.train"], packed, strict=False)
    ]


def always_excluded(planned: Sequence[str], changes: Sequence[SelectionChanged]) -> list[str]:
    """The patterns that have held for all of a plan. A listing without their files has every planned one."""
    return [pattern for pattern in planned if all(pattern in each.exclude for each in changes)]


def cache_history(run: RunDirectory, journal: Journal) -> None:
    """For a running run. It goes by the records alone, so that the result is that of any start."""
    cache = StartCache(run.start_cache, may_write=True)
    with suppress(LmstreamError):  # an outage is reported by a write that matters
        fold_changes(PlanFile.read(run.plan, cache), journal, cache)
