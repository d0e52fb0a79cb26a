"""The corpora that a run began with, and whether the files as they lie now are still those."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from lmstream import atomic, phrases
from lmstream.config.schema import DataSettings
from lmstream.config.sources import Source, Sources, sources_of
from lmstream.corpus.left_out import OTHER_SPLIT, included_warning
from lmstream.corpus.listing import describe_entries, list_corpus
from lmstream.corpus.plan import Plan, describe_differences, digest_of, file_digests, sampled_files
from lmstream.corpus.search import AccessDeniedError
from lmstream.corpus.splits import find_surplus
from lmstream.corpus.storage import AccessLostError, CorpusFile, is_remote, locate
from lmstream.data.portable import missing_parts
from lmstream.errors import InputError
from lmstream.formats import DATA_VERSION, RUN_FORMAT, read_document, to_json
from lmstream.progress import ProgressCallback, no_progress
from lmstream.run.directory import RunDirectory

_NEW_RUN = "start a new run with run=runs/another-name"


class _OtherCorpusError(InputError):
    """The files are not those of the plan."""


@dataclass(frozen=True)
class Corpus:
    source: Source
    root: str
    plan: Plan
    left_out: dict[str, list[str]] = field(default_factory=dict)
    commits: dict[str, str] = field(default_factory=dict)  # that its hf:// repositories are pinned to
    version: int = DATA_VERSION  # of the rules that it was listed by
    lost_bytes: int = 0  # of the files left out that may have been meant as text
    remarks: Sequence[str] = ()  # warnings about its files

    @classmethod
    def find_all(
        cls,
        setting: str,
        sources: Sources | None,
        on_progress: ProgressCallback = no_progress,
        commits: Mapping[str, str] | None = None,
        version: int = DATA_VERSION,
    ) -> list[Self]:
        corpora = []
        for source in sources_of(sources):
            found = list_corpus(setting, source.entries, on_progress, commits, version)
            plan, commits = Plan(found.files), found.commits  # sources in one repository share its commit
            corpora.append(
                cls(
                    source,
                    found.root,
                    plan,
                    found.left_out,
                    commits,
                    version,
                    found.lost_bytes,
                    found.warnings,
                )
            )
        return corpora

    @property
    def entries(self) -> list[str]:
        return [self.source.entries] if isinstance(self.source.entries, str) else self.source.entries

    @property
    def place(self) -> str:
        """For messages."""
        return describe_entries(self.entries)

    def describe(self) -> str:
        return f"{self.place}: {phrases.count(len(self.plan.files), 'file')}, {phrases.size(self.plan.size)}"

    def warnings(self) -> list[str]:
        found = list(self.remarks)
        if missing := missing_parts([file.name for file in self.plan.files]):
            found.append(
                f"{self.place} lacks these parts of its shards: {', '.join(phrases.first_few(missing))}"
            )
        return found

    @cached_property
    def resolved(self) -> set[str]:
        locations = (locate(self.root, file.name) for file in self.plan.files)
        return {each if is_remote(each) else os.path.realpath(each) for each in locations}


def describe_corpora(corpora: Sequence[Corpus]) -> str:
    if len(corpora) == 1:
        return corpora[0].describe()
    total = sum(corpus.source.weight for corpus in corpora)
    return "\n".join(
        f"{each.source.name}, {each.source.weight / total:.0%}: {each.describe()}" for each in corpora
    )


@dataclass(frozen=True)
class Corpora:
    train: list[Corpus]
    eval: list[Corpus]  # a run needs them only to draw its evaluation set
    number: int = 0  # of the plan: how many times the run has planned anew
    is_stored: bool = False

    @classmethod
    def find(cls, data: DataSettings, on_progress: ProgressCallback = no_progress) -> Self:
        return cls(
            Corpus.find_all("data.train", data.train, on_progress, version=data.version),
            Corpus.find_all("data.eval", data.eval, on_progress, version=data.version),
        )

    @classmethod
    def replan(
        cls, run: RunDirectory, before: DataSettings, now: DataSettings, on_progress: ProgressCallback
    ) -> Self:
        stored = _read(run, before, now, on_progress)
        with _refusal_is_passing(now.train == before.train):
            train = Corpus.find_all("data.train", now.train, on_progress, version=now.version)
        return cls(train, [], stored["number"] + 1)

    @classmethod
    def reopen(
        cls,
        run: RunDirectory,
        before: DataSettings,
        now: DataSettings,
        on_progress: ProgressCallback = no_progress,
        sampling: bool = False,
    ) -> Self:
        """The run's own plan, over the files as they lie now. Raises if they are another corpus."""
        stored = _read(run, before, now, on_progress)
        moved = now.train != before.train
        with _refusal_is_passing(not moved):
            train = _reopen("data.train", stored, now.train, on_progress, sampling or moved)
        if train[0].version < 2:
            train[0] = replace(train[0], remarks=[*train[0].remarks, *_splits_evaluated(stored["data.eval"])])
        return cls(train, [], stored["number"], is_stored=True)

    def store(self, run: RunDirectory, tokenizer: str) -> None:
        earlier = read_document(run.plan, RUN_FORMAT)["data.eval"] if self.number else []
        plans = {
            "data.train": list(map(_stored, self.train)),
            "data.eval": earlier or list(map(_stored, self.eval)),
        }
        document = {"format": RUN_FORMAT, "number": self.number, "tokenizer": tokenizer, **plans}
        atomic.write_file(run.plan, to_json(document) + "\n")


def is_planned_corpus(plan: dict[str, Any], sources: Sources, moved: bool) -> bool:
    """Whether `sources` hold the training files that a plan.json lists, wherever they lie."""
    try:
        with _refusal_is_passing(not moved):
            _reopen("data.train", plan, sources, no_progress, sampling=moved)
    except _OtherCorpusError:
        return False
    return True


def check_tokenizer(run: RunDirectory, fingerprint: str) -> None:
    if read_document(run.plan, RUN_FORMAT)["tokenizer"] != fingerprint:
        raise InputError(
            f"the tokenizer no longer gives the ids that it gave when {run.path} began",
            f"restore the model's files and the versions of transformers and tokenizers, or {_NEW_RUN}",
        )


@contextmanager
def _refusal_is_passing(was_read_before: bool) -> Iterator[None]:
    try:
        yield
    except AccessDeniedError as error:
        if not was_read_before:
            raise
        raise AccessLostError(phrases.first_line(error)) from None


def _read(
    run: RunDirectory, before: DataSettings, now: DataSettings, on_progress: ProgressCallback
) -> dict[str, Any]:
    stored = read_document(run.plan, RUN_FORMAT)
    if now.eval != before.eval:
        if not (now.eval and before.eval):
            raise InputError("data.eval cannot be added to a run or taken from it", _NEW_RUN)
        _reopen("data.eval", stored, now.eval, on_progress, sampling=True)
    return stored


def _splits_evaluated(planned: Sequence[dict[str, Any]]) -> list[str]:
    """From the plan alone, as a resume does not list data.eval again."""
    sources = ([name for name, _ in each["files"]] for each in planned)
    names = [name for own in sources for name in find_surplus(own, (), "data.eval").other_splits]
    remedy = "this run keeps data.version=1, and a new run takes only one split of a folder"
    return included_warning("data.eval", {OTHER_SPLIT: names} if names else {}, remedy)


def _stored(corpus: Corpus) -> dict[str, Any]:
    files = corpus.plan.files
    return {
        "name": corpus.source.name,
        "weight": corpus.source.weight,
        "piece_bytes": corpus.plan.piece_bytes,
        "window_pieces": corpus.plan.window_pieces,
        "data_version": corpus.version,
        "sample": digest_of(corpus.root, sampled_files(files)),
        "digests": file_digests(corpus.root, files),
        "root_digest": _root_digest(corpus),
        "files": [(file.name, file.size) for file in files],
        "file_versions": [file.version for file in files],
    } | ({"commits": corpus.commits} if corpus.commits else {})


def _reopen(
    setting: str, document: dict[str, Any], sources: Sources, on_progress: ProgressCallback, sampling: bool
) -> list[Corpus]:
    stored = document[setting]
    commits = {name: commit for each in stored for name, commit in each.get("commits", {}).items()}
    found = Corpus.find_all(setting, sources, on_progress, commits, stored[0].get("data_version", 1))
    other_way = (
        "go on over the corpus as it is now with `lmstream resume --replan`, or "
        if setting == "data.train"
        else ""
    )
    if [each["weight"] for each in stored] != [corpus.source.weight for corpus in found]:
        raise _OtherCorpusError(
            f"{setting} has other sources or weights than this run began with", other_way + _NEW_RUN
        )
    reopened = []
    for planned, corpus in zip(stored, found, strict=True):
        differences = describe_differences(
            [CorpusFile(*file) for file in planned["files"]], corpus.plan.files
        )
        remarks: list[str] = []
        if not differences:
            differences, remarks = _compare_content(corpus, planned, sampling)
        if differences:
            raise _OtherCorpusError(
                f"{setting}: {corpus.place} is not the corpus that this run began with",
                *phrases.first_few(differences),
                f"put the files back, or {other_way}{_NEW_RUN}",
            )
        plan = Plan(corpus.plan.files, planned["piece_bytes"], planned["window_pieces"])
        source = corpus.source._replace(name=planned["name"])
        reopened.append(replace(corpus, source=source, plan=plan, remarks=[*corpus.remarks, *remarks]))
    return reopened


def _compare_content(
    corpus: Corpus, planned: dict[str, Any], everywhere: bool
) -> tuple[list[str], list[str]]:
    """What the plan's digests show to differ in files that may have been written since; and warnings."""
    root, files, digests = corpus.root, corpus.plan.files, planned.get("digests", {})
    then = dict(zip((name for name, _ in planned["files"]), planned.get("file_versions", ()), strict=False))
    suspects = {
        file for file in files if everywhere or not file.version or file.version != then.get(file.name)
    }
    differences = [
        f"{phrases.one_line(file.name)} has the same size, but other content"
        for file in files
        if file in suspects and file.name in digests and digest_of(root, [file]) != digests[file.name]
    ]
    sample = sampled_files(files)
    if not (differences or suspects.isdisjoint(sample)) and digest_of(root, sample) != planned["sample"]:
        differences = ["the files have the same names and sizes, but other content"]
    if differences and corpus.version < 2 and not everywhere:  # such a run has always gone on
        cause = f"{corpus.place} has been rewritten since this run began: {differences[0]}"
        return [], [f"{cause}; a run with data.version=1 goes on over it, and a new run would stop"]
    written = [
        file.name for file in files if file.version and then.get(file.name) not in (None, "", file.version)
    ]
    if not written or planned.get("root_digest") != _root_digest(corpus):  # a copy has new times throughout
        return differences, []
    return differences, [
        f"{phrases.count(len(written), 'file')} of {corpus.place} may have been edited since this run began:"
        f" {phrases.one_line(', '.join(phrases.first_few(written)))}\n"
        "  the times differ, though not the sizes or the few bytes that are compared"
    ]


def _root_digest(corpus: Corpus) -> str:
    """Not the root itself, as a URL may hold a password."""
    return hashlib.sha256(os.fsencode(corpus.root)).hexdigest()[:16]
