"""Stores a run's corpora in plan.json, and checks on resume that the files match it. Needs no torch."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, NamedTuple

from lmstream.base import atomic, migrations, phrases
from lmstream.base.config.schema import DataSettings
from lmstream.base.errors import InputError
from lmstream.base.formats import RUN_FORMAT, read_document, to_json
from lmstream.base.progress import ProgressCallback, no_progress
from lmstream.base.run_directory import RunDirectory
from lmstream.data.corpora import Corpora, Corpus, find_train
from lmstream.data.files.left_out import POINTER
from lmstream.data.files.plan import Plan, describe_differences, digest_of, file_digests, sampled_files
from lmstream.data.files.search import AccessDeniedError
from lmstream.data.files.storage import AccessLostError, CorpusFile, is_remote, locate, loss_of
from lmstream.data.following.known_files import Changes, KnownFiles
from lmstream.data.history import SourceHistory
from lmstream.data.rules import NO_LONGER_READ, reading_rules
from lmstream.data.texts.records import FilePlace
from lmstream.data.tokenizer.fingerprint import Fingerprint
from lmstream.run.events import FilesChanged
from lmstream.run.journal import Journal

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


def replan_corpora(
    run: RunDirectory, journal: Journal, now: DataSettings, on_progress: ProgressCallback
) -> Corpora:
    """Makes the run's next plan from the training files as they are now."""
    stored = _read_plan(run, journal, now, on_progress)
    with _denied_access_as_outage(now.train == journal.config.data.train):
        train = find_train(now, on_progress)
    return Corpora(train, [], stored["number"] + 1)


def reopen_corpora(
    run: RunDirectory,
    journal: Journal,
    now: DataSettings,
    on_progress: ProgressCallback = no_progress,
    sampling: bool = False,
) -> Corpora:
    """Applies the run's stored plan to the files where they are now. Raises if the files differ.

    Returns the next plan instead, if new reading rules leave nothing of the stored one's order.
    """
    stored = _read_plan(run, journal, now, on_progress)
    moved = now.train != journal.config.data.train
    try:
        with _denied_access_as_outage(not moved):
            train = _reopen("data.train", stored, now, on_progress, moved, sampling, journal)
    except _PlanOutdatedError:
        return replan_corpora(run, journal, now, on_progress)
    return Corpora(train, [], stored["number"], is_stored=True)


def store_plan(corpora: Corpora, run: RunDirectory, tokenizer: Fingerprint) -> None:
    earlier = read_document(run.plan, RUN_FORMAT)["data.eval"] if corpora.number else []
    document = {"format": RUN_FORMAT, "number": corpora.number, "tokenizer": tokenizer.ids}
    document["data.train"] = list(map(_plan_entry, corpora.train))
    document["data.eval"] = earlier or list(map(_plan_entry, corpora.eval))
    atomic.write_file(run.plan, to_json(document) + "\n")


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
    for planned, corpus, recorded in zip(
        stored, found, _as_recorded(stored, found, follow, journal, document["number"]), strict=True
    ):
        plan, known, edits = recorded.plan, recorded.history.known, list[str]()
        differences: list[str] = []
        if recorded.may_differ:
            if has_new_rules:
                relisted = _relisted(corpus, planned, known, moved)
                # A following run takes in new files by itself, once they are whole.
                corpus = replace(corpus, relisted=relisted._replace(added=()) if follow else relisted)
                known = known.copy()  # the history gets them when they are journaled
                known.apply(corpus.relisted)
            files = corpus.plan.files
            listed = [file for file in files if file.name in known.by_path or file.name not in known.gone]
            differences = describe_differences(known.present(), listed)
        if recorded.is_followed:
            has_changed = bool(differences or known.gone) or _has_other_versions(corpus, known)
            corpus = replace(corpus, has_changed=has_changed)
            # A moved corpus must have some file of the old one.
            names = (file.name for file in corpus.plan.files)
            if follow and not ((moved or sampling) and known.by_path.keys().isdisjoint(names)):
                differences = []
            # A following run takes in a replaced file by itself, if it can tell that file by its fingerprint.
            replaceable = planned.get("fingerprints", {}) if follow and not (moved or sampling) else {}
            digests = {
                name: each for name, each in planned.get("digests", {}).items() if name not in replaceable
            }
            differences = differences or _rewritten(corpus, plan.files, digests, known)
        elif not differences:
            differences, edits = _compare_content(corpus, plan.files, planned, known.gone, moved or sampling)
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
        is_recut = is_recut or _is_recut(plan, planned, corpus.relisted)
        source = corpus.source._replace(name=planned["name"])
        corpus = replace(corpus, file_warnings=[*corpus.file_warnings, *edits], may_be_edited=bool(edits))
        reopened.append(replace(corpus, source=source, plan=plan, history=recorded.history))
    if is_recut and setting == "data.train":
        raise _PlanOutdatedError("new reading rules cut data.train into other pieces", remedy)
    return reopened


def _as_recorded(
    stored: Sequence[dict[str, Any]],
    found: Sequence[Corpus],
    follow: bool,
    journal: Journal | None,
    number: int,
) -> list[_Recorded]:
    """Each source as the plan `number` and the journal have it. Only this reads all the changes of files."""

    def events(source: int | None = None) -> Iterator[FilesChanged]:
        return journal.file_changes(number, source) if journal else iter(())

    by_new_rules = [each for reading in journal.readings for each in reading.files] if journal else []
    has_events, sources = any(events()), []
    for index, (planned, corpus) in enumerate(zip(stored, found, strict=True)):
        files = corpus.plan.files
        may_differ = has_events or planned["files"] != [[file.name, file.size] for file in files]
        is_followed = follow or (has_events and any(each not in by_new_rules for each in events(index)))
        places = {}  # most corpora need no record of each file, which would take seconds for a million
        if may_differ or follow:
            files = _as_planned(files, planned, is_followed)
            places = _planned_places(planned)
        plan = Plan(files, planned["piece_bytes"], planned["window_pieces"])
        sources.append(_Recorded(plan, SourceHistory(places), may_differ, is_followed))
    for event in events() if has_events else ():
        source = sources[event.source]
        changes = Changes.parse(event.added, event.gone, event.back, event.places)
        source.history.apply(changes, event.at, source.plan)
    return sources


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


def _as_planned(listed: Sequence[CorpusFile], planned: dict[str, Any], followed: bool) -> list[CorpusFile]:
    """The files of the plan, each with its version and commit if it is still listed."""
    found = {file.name: (file.version, "" if followed else file.pinned) for file in listed}
    return [CorpusFile(name, size, *found.get(name, ("", "")), followed) for name, size in planned["files"]]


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
    new = [file for file in corpus.plan.files if file.name not in known and file.name not in known.by_path]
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
