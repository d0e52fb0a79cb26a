"""Lists a run's corpora, stores their plan in plan.json, and checks on resume that the files match it."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self

from lmstream import atomic, migrations, phrases
from lmstream.config.checks import WITHOUT_FIELDS
from lmstream.config.conditions import is_excluded
from lmstream.config.schema import DataSettings
from lmstream.config.sources import Source, Sources, sources_of
from lmstream.corpus.drop_list import DropList, listing_digest
from lmstream.corpus.file_types import format_of
from lmstream.corpus.left_out import EXCLUDED, POINTER, describe_left_out
from lmstream.corpus.listing import describe_entries, list_corpus
from lmstream.corpus.plan import Plan, describe_differences, digest_of, file_digests, new_plan, sampled_files
from lmstream.corpus.records import FilePlace, ReadOptions
from lmstream.corpus.rules import NO_LONGER_READ, reading_rules
from lmstream.corpus.search import AccessDeniedError
from lmstream.corpus.selection import Selection
from lmstream.corpus.storage import AccessLostError, CorpusFile, is_remote, locate, loss_of
from lmstream.corpus.watcher import Changes, KnownFiles, first_places, whole_files
from lmstream.data.cache import open_cache
from lmstream.data.portable import missing_parts
from lmstream.documents.extractor import Extractor
from lmstream.errors import InputError
from lmstream.formats import RUN_FORMAT, read_document, to_json
from lmstream.progress import ProgressCallback, no_progress
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.tokenizer.fingerprint import Fingerprint

_NEW_RUN = "start a new run with run=runs/another-name"


class NoTextYetError(InputError):
    """A followed corpus has no whole file to begin with."""


class _CorpusChangedError(InputError):
    """The files differ from those that the run's plan lists."""


class _PlanOutdatedError(_CorpusChangedError):
    """The files are as they were, but new reading rules make other pieces of them."""


@dataclass(frozen=True)
class Corpus:
    """One source of data, with the listing of its files and their division into pieces."""

    source: Source
    root: str
    plan: Plan
    left_out: dict[str, list[str]] = field(default_factory=dict)
    left_out_bytes: dict[str, int] = field(default_factory=dict)
    commits: dict[str, str] = field(default_factory=dict)  # the pinned commit of each hf:// repository
    lost_bytes: int = 0  # the size of the left-out files that may have been meant as text
    file_warnings: Sequence[str] = ()
    has_changed: bool = False  # it is followed, and its files differed from the run's at the start
    setting: str = ""  # that names it; without one, all the splits in an archive are read
    selection: Selection | None = None
    may_be_edited: bool = False  # some files were written to after the run began, though they look the same
    relisted: Changes = field(default_factory=Changes)  # by new reading rules, and not journaled yet
    # With data.follow, by name. Its readers share this, and the run updates it as files grow and move.
    places: dict[str, FilePlace] = field(default_factory=dict)

    @classmethod
    def find_all(
        cls,
        setting: str,
        sources: Sources | None,
        on_progress: ProgressCallback = no_progress,
        commits: Mapping[str, str] | None = None,
        data: DataSettings | None = None,
        may_be_empty: bool = False,
    ) -> list[Self]:
        """Lists the files of each source, as `data` says. `setting` names the sources in error messages."""
        corpora, exclude = [], data.exclude if data else []
        for source in sources_of(sources):
            found = list_corpus(setting, source.entries, on_progress, commits, exclude, may_be_empty)
            commits = found.commits  # sources in one repository share its commit
            plan, left_out = new_plan(found.files), (found.left_out, found.left_out_bytes)
            corpus = cls(source, found.root, plan, *left_out, commits, found.lost_bytes, found.warnings)
            corpora.append(corpus._with_selection(setting, data) if data else corpus)
        return corpora

    def reading(self, options: ReadOptions, data: DataSettings) -> ReadOptions:
        """Adds to a task's `options` the choices of what to read, and the cache of extracted texts."""
        extractor = Extractor(open_cache(data))
        return replace(
            options, setting=self.setting, selection=self.selection, extractor=extractor, places=self.places
        )

    def _with_selection(self, setting: str, data: DataSettings) -> Self:
        drop, warnings = DropList.open(data.drop) if data.drop and setting == "data.train" else None, []
        if drop:
            drop.check_fits(drop_list_settings(data), self.source.name)
            if drop.sources[self.source.name] != listing_digest(self.plan.files):
                warnings.append(
                    f"{drop.path} was made from other files than {self.place} has; run `lmstream dedup` again"
                )
            elif drop.may_miss_documents and any(
                format_of(file.name).may_hold_documents for file in self.plan.files
            ):
                warnings.append(
                    f"{drop.path} was made before an upgrade, and does not drop a document whose text"
                    " has changed since; run `lmstream dedup` again"
                )
        if (
            setting == "data.train"
            and len(sources_of(data.train)) == 1
            and (idle := self._idle_patterns(data.exclude))
        ):
            warnings.append(f"data.exclude: no file of {self.place} matches {phrases.listing(idle)}")
        if data.where and setting == "data.train" and (passing := self._file_without_fields()):
            warnings.append(f"data.where keeps every text of a file without fields, such as {passing}")
        # An evaluation set seldom has the fields that the training records are chosen by.
        chosen = (
            data.where if setting == "data.train" else {},
            data.template,
            data.language,
            data.exclude,
            drop,
        )
        selection = Selection(*chosen, self.source.name) if any(chosen) else None
        return replace(
            self, setting=setting, selection=selection, file_warnings=[*self.file_warnings, *warnings]
        )

    def _file_without_fields(self) -> str | None:
        """Names one, if the corpus also has records. Otherwise data.where is reported as having no effect."""
        files = {format_of(file.name).kind: file.name for file in self.plan.files}
        plain = sorted(files.keys() & WITHOUT_FIELDS)
        return phrases.one_line(files[plain[0]]) if 0 < len(plain) < len(files) else None

    def _idle_patterns(self, patterns: Sequence[str]) -> list[str]:
        names = self.left_out.get(EXCLUDED, ())
        idle = [each for each in patterns if not any(is_excluded(name, [each]) for name in names)]
        has_archive = idle and any(format_of(file.name).kind in ("tar", "zip") for file in self.plan.files)
        return [] if has_archive else idle

    @property
    def place(self) -> str:
        """The corpus's location, as messages show it."""
        return describe_entries(self.source.locations)

    def describe(self) -> str:
        return f"{self.place}: {phrases.count(len(self.plan.files), 'file')}, {phrases.size(self.plan.size)}"

    def with_whole_files(self, data: DataSettings, on_progress: ProgressCallback) -> Self:
        """For a following run: leaves what is still being written for later."""
        options = ReadOptions(split=data.split, encoding=data.encoding)
        files = whole_files(self.root, self.plan.files, options, on_progress)
        if not any(file.size for file in files):
            cause = "every file is still being written" if self.plan.size else "it has no file to read"
            raise NoTextYetError(
                f"data.train: there is no text in {self.place} yet: {cause}",
                *describe_left_out(self.left_out),
                "start again when it has a whole file",
            )
        return replace(self, plan=new_plan(files), places=first_places(self.root, files, on_progress))

    def warnings(self) -> list[str]:
        found = list(self.file_warnings)
        if missing := missing_parts([file.name for file in self.plan.files]):
            parts = phrases.listing(missing)
            found.append(f"{self.place} lacks these parts of its shards: {parts}")
        return found

    @cached_property
    def real_paths(self) -> set[str]:
        """The real path or URL of every file."""
        locations = (locate(self.root, file.name) for file in self.plan.files)
        return {each if is_remote(each) else os.path.realpath(each) for each in locations}


def drop_list_settings(data: DataSettings) -> dict[str, Any]:
    """What decides which texts there are. A list for data.drop fits only those it was made with."""
    names = ("text_field", "pair_field", "label_field", "template", "split", "encoding")
    return {f"data.{name}": getattr(data, name) for name in (*names, "where", "language", "exclude")}


def check_outside_corpus(to: Path, corpora: Sequence[Corpus], why: str) -> None:
    entries = (Path(os.path.realpath(entry)) for corpus in corpora for entry in corpus.source.locations)
    if any(to.is_relative_to(entry) for entry in entries):
        raise InputError(f"{to} lies within data.train, {why}", "name a folder outside it")


def describe_corpora(corpora: Sequence[Corpus]) -> str:
    if len(corpora) == 1:
        return corpora[0].describe()
    total = sum(corpus.source.weight for corpus in corpora)
    return "\n".join(
        f"{each.source.name}, {each.source.weight / total:.0%}: {each.describe()}" for each in corpora
    )


@dataclass(frozen=True)
class Corpora:
    """The training and evaluation corpora of a run."""

    train: list[Corpus]
    eval: list[Corpus]  # a run needs them only to draw its evaluation set
    number: int = 0  # the plan's number: how many times the run has replanned
    is_stored: bool = False  # the plan was read from plan.json

    @classmethod
    def find(cls, data: DataSettings, on_progress: ProgressCallback = no_progress) -> Self:
        return cls(
            _find_train(data, on_progress),
            Corpus.find_all("data.eval", data.eval, on_progress, data=data),
        )

    @classmethod
    def replan(
        cls, run: RunDirectory, journal: Journal, now: DataSettings, on_progress: ProgressCallback
    ) -> Self:
        """Makes the run's next plan from the training files as they are now."""
        stored = _read_plan(run, journal, now, on_progress)
        with _denied_access_as_outage(now.train == journal.config.data.train):
            train = _find_train(now, on_progress)
        return cls(train, [], stored["number"] + 1)

    @classmethod
    def reopen(
        cls,
        run: RunDirectory,
        journal: Journal,
        now: DataSettings,
        on_progress: ProgressCallback = no_progress,
        sampling: bool = False,
    ) -> Self:
        """Applies the run's stored plan to the files where they are now. Raises if the files differ.

        Returns the next plan instead, if new reading rules leave nothing of the stored one's order.
        """
        stored = _read_plan(run, journal, now, on_progress)
        moved = now.train != journal.config.data.train
        try:
            with _denied_access_as_outage(not moved):
                train = _reopen("data.train", stored, now, on_progress, moved, sampling, journal)
        except _PlanOutdatedError:
            return cls.replan(run, journal, now, on_progress)
        return cls(train, [], stored["number"], is_stored=True)

    def store(self, run: RunDirectory, tokenizer: Fingerprint) -> None:
        earlier = read_document(run.plan, RUN_FORMAT)["data.eval"] if self.number else []
        document = {"format": RUN_FORMAT, "number": self.number, "tokenizer": tokenizer.ids}
        document["data.train"] = list(map(_plan_entry, self.train))
        document["data.eval"] = earlier or list(map(_plan_entry, self.eval))
        atomic.write_file(run.plan, to_json(document) + "\n")


def _find_train(data: DataSettings, on_progress: ProgressCallback) -> list[Corpus]:
    corpora = Corpus.find_all("data.train", data.train, on_progress, data=data, may_be_empty=data.follow)
    return [corpus.with_whole_files(data, on_progress) for corpus in corpora] if data.follow else corpora


def is_planned_corpus(plan: dict[str, Any], data: DataSettings, moved: bool) -> bool:
    """Returns whether data.train holds the training files that a plan.json lists, wherever they are."""
    try:
        with _denied_access_as_outage(not moved):
            _reopen("data.train", plan, data, no_progress, moved)
    except _CorpusChangedError as error:
        return isinstance(error, _PlanOutdatedError)
    return True


def check_tokenizer(run: RunDirectory, fingerprint: Fingerprint) -> None:
    if read_document(run.plan, RUN_FORMAT)["tokenizer"] != fingerprint.ids:
        raise InputError(
            f"the tokenizer no longer gives the ids that it gave when {run.path} began",
            f"restore the model's files and the versions of transformers and tokenizers, or {_NEW_RUN}",
        )


@contextmanager
def _denied_access_as_outage(was_read_before: bool) -> Iterator[None]:
    """Treats denied access to a corpus that was readable before as an outage, not as the user's mistake."""
    try:
        yield
    except AccessDeniedError as error:
        if not was_read_before:
            raise
        raise AccessLostError(phrases.first_line(error)) from None


def _read_plan(
    run: RunDirectory, journal: Journal, now: DataSettings, on_progress: ProgressCallback
) -> dict[str, Any]:
    stored: dict[str, Any] = migrations.with_redacted_names(
        read_document(run.plan, RUN_FORMAT), journal.exposed
    )
    before = journal.config.data
    if now.eval != before.eval:
        if not (now.eval and before.eval):
            raise InputError("data.eval cannot be added to a run or taken from it", _NEW_RUN)
        _reopen("data.eval", stored, now, on_progress, moved=True)
    return stored


def _plan_entry(corpus: Corpus) -> dict[str, Any]:
    files = corpus.plan.files
    optional = {
        "commits": corpus.commits,
        "drop": _drop_digest(corpus),
        "fingerprints": {name: each.fingerprint for name, each in corpus.places.items() if each.fingerprint},
        # A pointer that `git lfs pull` has replaced is a change to the corpus, not to the rules.
        "left_out": [name for why, names in corpus.left_out.items() if why != POINTER for name in names],
    }
    return {
        "name": corpus.source.name,
        "weight": corpus.source.weight,
        "piece_bytes": corpus.plan.piece_bytes,
        "window_pieces": corpus.plan.window_pieces,
        "pieces": len(corpus.plan),
        "sample": digest_of(corpus.root, sampled_files(files)),
        "digests": file_digests(corpus.root, files),
        "root_digest": _root_digest(corpus),
        "files": [(file.name, file.size) for file in files],
        "file_versions": [file.version for file in files],
    } | {name: value for name, value in optional.items() if value}


def _drop_digest(corpus: Corpus) -> str | None:
    return corpus.selection.drop.digest if corpus.selection and corpus.selection.drop else None


def _reopen(
    setting: str,
    document: dict[str, Any],
    data: DataSettings,
    on_progress: ProgressCallback,
    moved: bool,
    sampling: bool = False,
    journal: Journal | None = None,
) -> list[Corpus]:
    stored = document[setting]
    commits = {name: commit for each in stored for name, commit in each.get("commits", {}).items()}
    sources, follow = (data.train, data.follow) if setting == "data.train" else (data.eval, False)
    has_new_rules = journal is None or journal.rules != reading_rules()
    found = Corpus.find_all(setting, sources, on_progress, commits, data, may_be_empty=follow and not moved)
    replan = "go on over the corpus as it is now with `lmstream resume --replan`, or "
    remedy = replan + _NEW_RUN if setting == "data.train" else _NEW_RUN
    if [each["weight"] for each in stored] != [corpus.source.weight for corpus in found]:
        raise _CorpusChangedError(f"{setting} has other sources or weights than this run began with", remedy)
    reopened, is_recut = [], False
    for index, (planned, corpus) in enumerate(zip(stored, found, strict=True)):
        events = list(journal.file_changes(document["number"], index)) if journal else []
        files, edits = corpus.plan.files, list[str]()
        differences: list[str] = []
        may_differ = events or planned["files"] != [[file.name, file.size] for file in files]
        # Most corpora need no record of each file, which would take seconds for a million of them.
        known = KnownFiles.of(
            _planned_places(planned) if follow or may_differ else {}, map(Changes.of, events)
        )
        if may_differ:
            if has_new_rules:
                relisted = _relisted(corpus, planned, known, moved)
                # A following run takes in new files by itself, once they are whole.
                corpus = replace(corpus, relisted=relisted._replace(added=()) if follow else relisted)
                known.apply(corpus.relisted)
            listed = [file for file in files if file.name in known.by_path or file.name not in known.gone]
            differences = describe_differences(known.present(), listed)
            files = _as_planned(files, planned)
        by_new_rules = [each for reading in journal.readings for each in reading.files] if journal else []
        if follow or any(event not in by_new_rules for event in events):
            has_changed = bool(differences or known.gone) or _has_other_versions(corpus, known)
            corpus = replace(corpus, has_changed=has_changed, places=known.places)
            files = [CorpusFile(file.name, file.size, file.version, followed=True) for file in files]
            # A moved corpus must have some file of the old one.
            names = (file.name for file in corpus.plan.files)
            if follow and not ((moved or sampling) and known.by_path.keys().isdisjoint(names)):
                differences = []
            # A following run takes in a replaced file by itself, if it can tell that file by its fingerprint.
            replaceable = planned.get("fingerprints", {}) if follow and not (moved or sampling) else {}
            digests = {
                name: each for name, each in planned.get("digests", {}).items() if name not in replaceable
            }
            differences = differences or _rewritten(corpus, files, digests, known)
        elif not differences:
            differences, edits = _compare_content(corpus, files, planned, known.gone, moved or sampling)
        if planned.get("drop") != _drop_digest(corpus):
            raise _CorpusChangedError(
                "data.drop is not the list that this run has used", f"put that back, or {remedy}"
            )
        if differences:
            raise _CorpusChangedError(
                f"{setting}: {corpus.place} is not the corpus that this run began with",
                *phrases.first_few(differences),
                f"put the files back, or {remedy}",
            )
        plan = Plan(files, planned["piece_bytes"], planned["window_pieces"])
        is_recut = is_recut or _is_recut(plan, planned, corpus.relisted)
        source = corpus.source._replace(name=planned["name"])
        corpus = replace(corpus, file_warnings=[*corpus.file_warnings, *edits], may_be_edited=bool(edits))
        reopened.append(replace(corpus, source=source, plan=plan))
    if is_recut and setting == "data.train":
        raise _PlanOutdatedError("new reading rules cut data.train into other pieces", remedy)
    return reopened


def _planned_places(planned: dict[str, Any]) -> dict[str, FilePlace]:
    versions = chain(planned.get("file_versions", ()), repeat(""))
    fingerprints = planned.get("fingerprints", {})
    return {
        name: FilePlace(name, size, version, fingerprints.get(name, ""))
        for (name, size), version in zip(planned["files"], versions, strict=False)
    }


def _has_other_versions(corpus: Corpus, known: KnownFiles) -> bool:
    versions = {path: known.places[name].version for path, name in known.by_path.items()}
    return any(file.version != versions.get(file.name) for file in corpus.plan.files)


def _as_planned(listed: Sequence[CorpusFile], planned: dict[str, Any]) -> list[CorpusFile]:
    """The files of the plan, each with its version and commit if it is still listed."""
    found = {file.name: (file.version, file.pinned) for file in listed}
    return [CorpusFile(name, size, *found.get(name, ("", ""))) for name, size in planned["files"]]


def _relisted(corpus: Corpus, planned: dict[str, Any], known: KnownFiles, moved: bool) -> Changes:
    """The differences from the `known` files that come from new reading rules, and not from the user."""
    listed = {file.name for file in corpus.plan.files}
    left_out = {name for names in corpus.left_out.values() for name in names}
    was_left_out = migrations.left_out_of(planned)
    # A Hub repository is listed at the commit that the run began with, so the user cannot have changed it.
    is_pinned = "commits" in planned and not moved and all(file.pinned for file in corpus.plan.files)

    def is_still_there(file: CorpusFile) -> bool:
        path = locate(corpus.root, file.name)
        return file.name in left_out and (is_remote(path) or os.path.getsize(path) == file.size)

    unlisted = [file for file in known.present() if file.name not in listed]
    new = [
        file for file in corpus.plan.files if file.name not in known.places and file.name not in known.by_path
    ]
    return Changes(
        added=[file for file in new if is_pinned or was_left_out(file.name)],
        gone={
            known.by_path[file.name]: NO_LONGER_READ for file in unlisted if is_pinned or is_still_there(file)
        },
    )


def _is_recut(plan: Plan, planned: dict[str, Any], relisted: Changes) -> bool:
    """Whether the pieces have other numbers now, or no planned file is left, so that no place is left."""
    has_lost_all = all(file.name in relisted.gone for file in plan.files)
    return has_lost_all or migrations.had_other_pieces(planned, len(plan))


def _rewritten(
    corpus: Corpus, planned: Sequence[CorpusFile], digests: Mapping[str, str], known: KnownFiles
) -> list[str]:
    """Checks the stored digests of a followed corpus, for those files that the run would go on reading."""
    sizes = {file.name: file.size for file in corpus.plan.files}
    checked = (file for file in planned if file.name in digests and known.by_path.get(file.name) == file.name)
    return [
        f"{phrases.one_line(file.name)} has other content than it had"
        for file in checked
        if not loss_of(file.name, known.places[file.name].size, sizes.get(file.name))
        and digest_of(corpus.root, [file]) != digests[file.name]
    ]


def _compare_content(
    corpus: Corpus,
    files: Sequence[CorpusFile],
    planned: dict[str, Any],
    gone: Collection[str],
    check_all: bool,
) -> tuple[list[str], list[str]]:
    """Checks the digests of files that may have been rewritten. Returns the differences and warnings."""
    root, digests = corpus.root, planned.get("digests", {})
    if not check_all and [file.version or None for file in files] == planned.get("file_versions"):
        return [], []
    names = [name for name, _ in planned["files"]]
    versions = dict(zip(names, planned.get("file_versions", ()), strict=False))
    suspects = {
        file for file in files if check_all or not file.version or file.version != versions.get(file.name)
    }
    suspects = {file for file in suspects if file.name not in gone}
    differences = [
        f"{phrases.one_line(file.name)} has the same size, but other content"
        for file in files
        if file in suspects and file.name in digests and digest_of(root, [file]) != digests[file.name]
    ]
    sample = sampled_files(files)
    is_whole = not any(file.name in gone for file in sample)
    if (
        is_whole
        and not (differences or suspects.isdisjoint(sample))
        and digest_of(root, sample) != planned["sample"]
    ):
        differences = ["the files have the same names and sizes, but other content"]
    dated = [file for file in files if file.version and versions.get(file.name)]
    written = [file.name for file in dated if file.version != versions[file.name]]
    if not written or planned.get("root_digest") != _root_digest(corpus):  # every copied file has a new time
        return differences, []
    return differences, [
        f"{phrases.count(len(written), 'file')} of {corpus.place} may have been edited since this run began:"
        f" {phrases.one_line(phrases.listing(written))}\n"
        "  the times differ, though not the sizes or the few bytes that are compared"
    ]


def _root_digest(corpus: Corpus) -> str:
    return hashlib.sha256(os.fsencode(corpus.root)).hexdigest()[:16]
