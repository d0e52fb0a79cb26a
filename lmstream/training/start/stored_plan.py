"""Stores a run's corpora in plan.json, and checks on resume that the files match it. Needs no torch."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from lmstream.base import migrations, phrases
from lmstream.base.config.conditions import is_excluded
from lmstream.base.config.schema import DataSettings
from lmstream.base.config.sources import has_moved
from lmstream.base.errors import InputError
from lmstream.base.imports import gc_paused
from lmstream.base.progress import ProgressCallback, no_progress
from lmstream.base.run_directory import RunDirectory
from lmstream.base.start_cache import StartCache
from lmstream.data.corpora import Choice, Corpora, Corpus, find_train
from lmstream.data.files.left_out import POINTER
from lmstream.data.files.plan import Plan, describe_differences, digest_of, file_digests, sampled_files
from lmstream.data.files.search import AccessDeniedError
from lmstream.data.files.storage import AccessLostError, CorpusFile, is_remote, locate, loss_of
from lmstream.data.files.table import FileTable, Strings
from lmstream.data.following.known_files import Changes, KnownFiles
from lmstream.data.history import SourceHistory
from lmstream.data.rules import NO_LONGER_READ, reading_rules
from lmstream.data.tokenizer.fingerprint import Fingerprint
from lmstream.run.journal import Journal
from lmstream.training.corpus_record import (
    FoldedSource,
    PlanFile,
    PlannedSource,
    always_excluded,
    fold_changes,
)
from lmstream.training.drop_lists import kept_drop_list

_NEW_RUN = "start a new run with run=runs/another-name"


class _CorpusChangedError(InputError):
    """The files differ from those that the run's plan lists."""


class _PlanOutdatedError(_CorpusChangedError):
    """The files are as they were, but new reading rules make other pieces of them."""


class _Recorded(NamedTuple):
    """One source, as the run's records have it."""

    plan: Plan
    history: SourceHistory
    may_differ: bool  # from the files that are listed now
    is_followed: bool  # now, or earlier under this plan


@gc_paused()  # a million files make many objects, and no garbage
def open_corpora(
    run: RunDirectory,
    journal: Journal,
    now: DataSettings,
    replan: bool,
    cache: StartCache,
    on_progress: ProgressCallback,
) -> Corpora:
    """The corpora that a start trains on: those of the stored plan, or of a new one."""
    if not journal.started:
        return Corpora.find(now, on_progress, cache)
    stored = _read_plan(run, journal, now, on_progress, cache)
    if replan or journal.plan > stored.number:
        return _replanned(stored, journal, now, on_progress, cache)
    return _reopened(stored, journal, now, on_progress, cache, sampling=False)


def reopen_corpora(
    run: RunDirectory,
    journal: Journal,
    now: DataSettings,
    on_progress: ProgressCallback = no_progress,
    sampling: bool = False,
) -> Corpora:
    """Applies the run's stored plan to the files where they are now. Raises if the files differ.

    It writes nothing. If new reading rules leave nothing of the stored order, it returns the next plan.
    """
    cache = StartCache(run.start_cache)
    stored = _read_plan(run, journal, now, on_progress, cache)
    return _reopened(stored, journal, now, on_progress, cache, sampling)


@gc_paused()
def store_plan(corpora: Corpora, run: RunDirectory, tokenizer: Fingerprint) -> None:
    cache = StartCache(run.start_cache, may_write=True)
    earlier = PlanFile.read(run.plan, cache).sources["data.eval"] if corpora.number else []
    sources = {
        "data.train": list(map(_planned_source, corpora.train)),
        "data.eval": earlier or list(map(_planned_source, corpora.eval)),
    }
    PlanFile.write(run.plan, corpora.number, tokenizer.ids, sources, cache)


def is_planned_corpus(plan: dict[str, Any], data: DataSettings, moved: bool) -> bool:
    """Returns whether data.train holds the training files that a plan.json lists, wherever they are."""
    try:
        with _denied_access_as_outage(not moved):
            _reopen("data.train", PlanFile.parse(plan), data, no_progress, moved)
    except _CorpusChangedError as error:
        return isinstance(error, _PlanOutdatedError)
    return True


def check_tokenizer(run: RunDirectory, fingerprint: Fingerprint) -> None:
    if PlanFile.read(run.plan, StartCache(run.start_cache)).tokenizer != fingerprint.ids:
        raise InputError(
            f"the tokenizer no longer gives the ids that it gave when {run.path} began",
            f"restore the model's files and the versions of transformers and tokenizers, or {_NEW_RUN}",
        )


def _replanned(
    stored: PlanFile, journal: Journal, now: DataSettings, on_progress: ProgressCallback, cache: StartCache
) -> Corpora:
    """Makes the run's next plan from the training files as they are now."""
    with _denied_access_as_outage(not has_moved(journal.config.data.train, now.train)):
        train = find_train(now, on_progress, cache)
    return Corpora(train, [], stored.number + 1)


def _reopened(
    stored: PlanFile,
    journal: Journal,
    now: DataSettings,
    on_progress: ProgressCallback,
    cache: StartCache,
    sampling: bool,
) -> Corpora:
    moved = has_moved(journal.config.data.train, now.train)
    try:
        with _denied_access_as_outage(not moved):
            train = _reopen("data.train", stored, now, on_progress, moved, sampling, journal, cache)
    except _PlanOutdatedError:
        return _replanned(stored, journal, now, on_progress, cache)
    weights = [each.entry["weight"] for each in stored.sources["data.train"]]
    return Corpora(train, [], stored.number, is_stored=True, stored_weights=weights)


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
    run: RunDirectory, journal: Journal, now: DataSettings, on_progress: ProgressCallback, cache: StartCache
) -> PlanFile:
    stored = PlanFile.read(run.plan, cache, journal.exposed)
    before = journal.config.data
    if now.eval != before.eval:
        if not (now.eval and before.eval):
            raise InputError("data.eval cannot be added to a run or taken from it", _NEW_RUN)
        first = now.model_copy(update={"exclude": journal.start.settings.get("data.exclude", [])})
        _reopen("data.eval", stored, first, on_progress, moved=True)
    return stored


def _planned_source(corpus: Corpus) -> PlannedSource:
    files = corpus.plan.files
    optional = {
        "commits": corpus.commits,
        "finds_code": corpus.finds_code,
        "drop": corpus.choice.drop and corpus.choice.drop.digest,
        "fingerprints": {name: each.fingerprint for name, each in corpus.places.items() if each.fingerprint},
        # A pointer that `git lfs pull` has replaced is a change to the corpus, not to the rules.
        "left_out": [name for why, names in corpus.left_out.items() if why != POINTER for name in names],
    }
    entry = {
        "name": corpus.source.name,
        "weight": corpus.source.weight,
        "exclude": corpus.choice.exclude,
        "where": corpus.choice.where,
        "piece_bytes": corpus.plan.piece_bytes,
        "window_pieces": corpus.plan.window_pieces,
        "pieces": len(corpus.plan),
        "sample": digest_of(corpus.root, sampled_files(files)),
        "digests": file_digests(corpus.root, files),
        "root_digest": _root_digest(corpus),
    } | {name: value for name, value in optional.items() if value}
    return PlannedSource(entry, files.as_stored())


def _planned_choice(entry: Mapping[str, Any], data: DataSettings, journal: Journal | None) -> Choice:
    """A plan of an earlier release states only its list, as the other settings could not change."""
    first = journal.start.settings if journal else {"data.exclude": data.exclude}
    drop = (
        kept_drop_list(journal.run, entry.get("drop"), journal.config.data.drop, data.drop)
        if journal
        else None
    )
    exclude = entry.get("exclude", first.get("data.exclude", []))
    return Choice(exclude, entry.get("where", first.get("data.where", {})), drop)


def _reopen(
    setting: str,
    plan_file: PlanFile,
    data: DataSettings,
    on_progress: ProgressCallback,
    moved: bool,
    sampling: bool = False,
    journal: Journal | None = None,
    cache: StartCache | None = None,
) -> list[Corpus]:
    stored = plan_file.sources[setting]
    commits = {name: commit for each in stored for name, commit in each.entry.get("commits", {}).items()}
    sources, follow = (data.train, data.follow) if setting == "data.train" else (data.eval, False)
    has_new_rules = journal is None or journal.rules != reading_rules()
    finds_code = any(each.entry.get("finds_code") for each in stored)
    choice = _planned_choice(stored[0].entry if stored else {}, data, journal)
    changes = journal.selections_of(plan_file.number) if journal else []
    unwanted = data.exclude if setting == "data.train" else []
    found = Corpus.find_all(
        setting,
        sources,
        on_progress,
        commits,
        data.model_copy(update={"exclude": always_excluded(choice.exclude, changes)}),
        follow and not moved,
        None if follow else cache,
        finds_code,
        choice,
    )
    replan = "go on over the corpus as it is now with `lmstream resume --replan`, or "
    remedy = replan + _NEW_RUN if setting == "data.train" else _NEW_RUN
    if len(stored) != len(found):
        raise _CorpusChangedError(f"{setting} has other sources than this run began with", remedy)
    if setting == "data.eval" and [x.entry["weight"] for x in stored] != [x.source.weight for x in found]:
        raise _CorpusChangedError("data.eval has other weights than this run began with", remedy)
    reopened, is_recut = [], False
    folded = fold_changes(plan_file, journal, cache) if journal and cache else []
    for index, (source, corpus) in enumerate(zip(stored, found, strict=True)):
        planned = source.entry
        recorded = _as_recorded(source, corpus.plan.files, follow, folded[index] if folded else None)
        plan, known, edits = recorded.plan, recorded.history.known, list[str]()
        differences: list[str] = []
        missing: set[str] = set()
        if recorded.may_differ:
            corpus = replace(corpus, access_sample=None)
            if has_new_rules:
                relisted = _relisted(corpus, planned, known, moved)
                # A following run takes in new files by itself, once they are whole.
                corpus = replace(corpus, relisted=relisted._replace(added=()) if follow else relisted)
                known = known.copy()  # the history gets them when they are journaled
                known.apply(corpus.relisted)
            files = corpus.plan.files
            listed = [file for file in files if file.name in known.by_path or file.name not in known.gone]
            present = known.present()
            if unwanted or changes:
                missing = _missing(present, listed, unwanted)
                present = [file for file in present if file.name not in missing]
                # Those that were left out at the last change, and are wanted now, join at this start.
                aside = [*unwanted, *(changes[-1].exclude if changes else ())]
                kept = {file.name for file in present}
                listed = [file for file in listed if file.name in kept or not is_excluded(file.name, aside)]
            differences = describe_differences(present, listed)
        if recorded.is_followed:
            has_changed = bool(differences or known.gone) or _has_other_versions(corpus, known)
            corpus = replace(corpus, has_changed=has_changed)
            # A moved corpus must have some file of the old one.
            names = corpus.plan.files.names
            if follow and not ((moved or sampling) and known.by_path.keys().isdisjoint(names)):
                differences = []
            # A following run takes in a replaced file by itself, if it can tell that file by its fingerprint.
            replaceable = planned.get("fingerprints", {}) if follow and not (moved or sampling) else {}
            digests = {
                name: each for name, each in planned.get("digests", {}).items() if name not in replaceable
            }
            digests = {name: each for name, each in digests.items() if name not in missing}
            differences = differences or _rewritten(corpus, plan.files, digests, known)
        elif not differences:
            missing |= _overwritten(corpus, plan.files, planned.get("digests", {}), unwanted, missing)
            gone = {*known.gone, *missing} if missing else known.gone
            differences, edits = _compare_content(corpus, plan.files, source, gone, moved or sampling)
        if differences:
            raise _CorpusChangedError(
                f"{setting}: {corpus.place} is not the corpus that this run began with",
                *phrases.first_few(differences),
                f"put the files back{', name them in data.exclude' * (setting == 'data.train')}, or {remedy}",
            )
        is_recut = is_recut or _is_recut(source, corpus.relisted)
        named = corpus.source._replace(name=planned["name"])
        selection = corpus.selection and replace(corpus.selection, source=named.name)
        corpus = replace(corpus, selection=selection, missing=() if follow else missing)
        corpus = replace(corpus, file_warnings=[*corpus.file_warnings, *edits], may_be_edited=bool(edits))
        reopened.append(replace(corpus, source=named, plan=plan, history=recorded.history))
    if is_recut and setting == "data.train":
        raise _PlanOutdatedError("new reading rules cut data.train into other pieces", remedy)
    return reopened


def _missing(planned: Sequence[CorpusFile], listed: Sequence[CorpusFile], exclude: Sequence[str]) -> set[str]:
    """The excluded files of a plan that are gone, or have another size. The run can do without them."""
    sizes = {file.name: file.size for file in listed}
    return {
        each.name for each in planned if sizes.get(each.name) != each.size and is_excluded(each.name, exclude)
    }


def _overwritten(
    corpus: Corpus, files: FileTable, digests: Mapping[str, str], exclude: Sequence[str], missing: set[str]
) -> set[str]:
    """The excluded files that have their old size, but other content."""
    names = {name for name in digests if is_excluded(name, exclude)} - missing
    checked = _among(files, names & set(corpus.plan.files.names)) if names else []
    return {file.name for file in checked if digest_of(corpus.root, [file]) != digests[file.name]}


def _as_recorded(
    source: PlannedSource, listed: FileTable, follow: bool, folded: FoldedSource | None
) -> _Recorded:
    may_differ = bool(folded) or not source.files.has_same_files(listed)
    is_followed = follow or bool(folded and folded.was_followed)
    if not (may_differ or follow):
        return _Recorded(source.plan.over(listed), SourceHistory(), may_differ, is_followed)
    files = _as_planned(listed, source.files, is_followed)
    history = folded.history if folded else SourceHistory(source.places())
    history.plan = history.plan and history.plan.over(files)
    return _Recorded(source.plan.over(files), history, may_differ, is_followed)


def _has_other_versions(corpus: Corpus, known: KnownFiles) -> bool:
    versions = {path: known.places[name].version for path, name in known.by_path.items()}
    files = corpus.plan.files
    return any(
        version != versions.get(name) for name, version in zip(files.names, files.versions, strict=True)
    )


def _as_planned(listed: FileTable, planned: FileTable, followed: bool) -> FileTable:
    """The files of the plan, each with its version and commit if it is still listed."""
    names = list(planned.names)
    versions = dict(zip(listed.names, listed.versions, strict=True))
    pinned = {} if followed else dict(zip(listed.names, listed.pinned, strict=True))
    return replace(
        planned,
        versions=Strings.of([versions.get(name, "") for name in names]),
        pinned=Strings.of([pinned.get(name, "") for name in names]),
        followed=bytearray([followed]) * len(names),
    )


def _relisted(corpus: Corpus, planned: dict[str, Any], known: KnownFiles, moved: bool) -> Changes:
    """The differences from the `known` files that come from new reading rules, and not from the user."""
    listed = set(corpus.plan.files.names)
    left_out = {name for names in corpus.left_out.values() for name in names}
    was_left_out = migrations.left_out_of(planned)
    # A Hub repository is listed at the commit that the run began with, so the user cannot have changed it.
    is_pinned = "commits" in planned and not moved and "" not in corpus.plan.files.pinned

    def is_still_there(file: CorpusFile) -> bool:
        path = locate(corpus.root, file.name)
        return file.name in left_out and (is_remote(path) or os.path.getsize(path) == file.size)

    unlisted = [file for file in known.present() if file.name not in listed]
    new = [file for file in corpus.plan.files if file.name not in known and file.name not in known.by_path]
    return Changes(
        added=[file for file in new if is_pinned or was_left_out(file.name)],
        gone={
            known.by_path[file.name]: NO_LONGER_READ for file in unlisted if is_pinned or is_still_there(file)
        },
    )


def _is_recut(source: PlannedSource, relisted: Changes) -> bool:
    """Whether the pieces have other numbers now, or no planned file is left, so that no place is left."""
    files = source.files
    has_lost_all = bool(relisted.gone) and all(name in relisted.gone for name in files.names)
    planned = source.entry | {"files": zip(files.names, files.sizes, strict=True)}
    return has_lost_all or migrations.had_other_pieces(planned, len(source.plan))


def _rewritten(
    corpus: Corpus, planned: FileTable, digests: Mapping[str, str], known: KnownFiles
) -> list[str]:
    """Checks the stored digests of a followed corpus, for those files that the run would go on reading."""
    sizes = dict(zip(corpus.plan.files.names, corpus.plan.files.sizes, strict=True))
    checked = (file for file in _among(planned, digests) if known.by_path.get(file.name) == file.name)
    return [
        f"{phrases.one_line(file.name)} has other content than it had"
        for file in checked
        if not loss_of(file.name, known.places[file.name].size, sizes.get(file.name))
        and digest_of(corpus.root, [file]) != digests[file.name]
    ]


def _among(files: FileTable, names: Collection[str]) -> list[CorpusFile]:
    return [files[row] for row, name in enumerate(files.names) if name in names]


def _compare_content(
    corpus: Corpus, files: FileTable, source: PlannedSource, gone: Collection[str], check_all: bool
) -> tuple[list[str], list[str]]:
    """Checks the digests of files that may have been rewritten. Returns the differences and warnings."""
    root, digests, before = corpus.root, source.entry.get("digests", {}), source.files
    if not check_all and files.versions == before.versions and "" not in files.versions:
        return [], []
    sample = sampled_files(files)
    versions = {file.name: file.version for file in [*_among(before, digests), *sampled_files(before)]}

    def is_suspect(file: CorpusFile) -> bool:
        return file.name not in gone and (
            check_all or not file.version or file.version != versions[file.name]
        )

    differences = [
        f"{phrases.one_line(file.name)} has the same size, but other content"
        for file in _among(files, digests)
        if is_suspect(file) and digest_of(root, [file]) != digests[file.name]
    ]
    is_whole = not any(file.name in gone for file in sample)
    if (
        is_whole
        and not differences
        and any(map(is_suspect, sample))
        and digest_of(root, sample) != source.entry["sample"]
    ):
        differences = ["the files have the same names and sizes, but other content"]
    if source.entry.get("root_digest") != _root_digest(corpus):  # every copied file has a new time
        return differences, []
    dated = zip(files.names, files.versions, before.versions, strict=True)
    if not (
        written := [name for name, now, then in dated if now and then and now != then and name not in gone]
    ):
        return differences, []
    return differences, [
        f"{phrases.count(len(written), 'file')} of {corpus.place} may have been edited since this run began:"
        f" {phrases.one_line(phrases.listing(written))}\n"
        "  the times differ, though not the sizes or the few bytes that are compared"
    ]


def _root_digest(corpus: Corpus) -> str:
    return hashlib.sha256(os.fsencode(corpus.root)).hexdigest()[:16]
