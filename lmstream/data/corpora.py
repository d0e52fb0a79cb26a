"""Lists the files of each source of data, and cuts them into pieces."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

from lmstream.base import phrases
from lmstream.base.config.checks import WITHOUT_FIELDS
from lmstream.base.config.conditions import Condition, is_excluded
from lmstream.base.config.schema import DataSettings
from lmstream.base.config.sources import Source, Sources, sources_of
from lmstream.base.errors import InputError
from lmstream.base.progress import ProgressCallback, no_progress
from lmstream.base.start_cache import StartCache
from lmstream.data.cache import open_cache
from lmstream.data.documents.extractor import Extractor
from lmstream.data.files.file_types import PORTABLE_ENDING, format_of
from lmstream.data.files.left_out import EXCLUDED, describe_left_out
from lmstream.data.files.listing import describe_entries, list_corpus, relative_entries
from lmstream.data.files.plan import Plan, new_plan
from lmstream.data.files.storage import is_remote, locate
from lmstream.data.following.known_files import Changes
from lmstream.data.following.watcher import first_places, whole_files
from lmstream.data.history import SourceHistory
from lmstream.data.portable import missing_parts
from lmstream.data.texts.drop_list import DropList, listing_digest
from lmstream.data.texts.records import FilePlace, ReadOptions
from lmstream.data.texts.selection import Selection

_CHOOSING = ("data.where", "data.exclude")


class Choice(NamedTuple):
    """The settings that choose among the texts, and may change within a pass."""

    exclude: Sequence[str] = ()
    where: Mapping[str, Condition] = {}
    drop: DropList | None = None

    def is_like(self, other: "Choice") -> bool:
        ours, theirs = ((list(x.exclude), x.where, x.drop and x.drop.digest) for x in (self, other))
        return ours == theirs


class NoTextYetError(InputError):
    """A followed corpus has no whole file to begin with."""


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
    access_sample: Sequence[str] | None = None  # of the listing, if the plan has the same files
    finds_code: bool = True  # whether folders of source code are read; a run keeps to what it began with
    has_changed: bool = False  # it is followed, and its files differed from the run's at the start
    setting: str = ""  # that names it; without one, all the splits in an archive are read
    selection: Selection | None = None  # in a run, the one that its plan began with
    missing: Collection[str] = ()  # planned files that have been excluded, and then deleted or rewritten
    may_be_edited: bool = False  # some files were written to after the run began, though they look the same
    relisted: Changes = field(default_factory=Changes)  # by new reading rules, and not journaled yet
    history: SourceHistory = field(default_factory=SourceHistory)  # its stream adds to this

    @classmethod
    def find_all(
        cls,
        setting: str,
        sources: Sources | None,
        on_progress: ProgressCallback = no_progress,
        commits: Mapping[str, str] | None = None,
        data: DataSettings | None = None,
        may_be_empty: bool = False,
        cache: StartCache | None = None,
        finds_code: bool = True,
        planned: Choice | None = None,
    ) -> list[Self]:
        """Lists the files of each source, as `data` says. `setting` names the sources in error messages.

        For a run's stored plan, the texts are chosen as `planned`.
        """
        corpora, exclude = [], data.exclude if data else []
        for number, source in enumerate(sources_of(sources)):
            found = list_corpus(
                setting,
                source.entries,
                on_progress,
                commits,
                exclude,
                may_be_empty,
                cache,
                number,
                finds_code,
            )
            commits = found.commits  # sources in one repository share its commit
            plan, left_out = new_plan(found.files), (found.left_out, found.left_out_bytes)
            corpus = cls(
                source,
                found.root,
                plan,
                *left_out,
                commits,
                found.lost_bytes,
                found.warnings,
                found.access_sample,
                finds_code,
            )
            corpora.append(corpus._with_selection(setting, data, planned) if data else corpus)
        if corpora and planned is None and (drop := corpora[0].choice.drop):
            warnings = [*corpora[0].file_warnings, *check_places(drop, corpora)]
            corpora[0] = replace(corpora[0], file_warnings=warnings)
        return corpora

    def reading(self, options: ReadOptions, data: DataSettings) -> ReadOptions:
        """Adds to a task's `options` the choices of what to read, and the cache of extracted texts."""
        extractor = Extractor(open_cache(data))
        return replace(
            options,
            setting=self.setting,
            finds_code=self.finds_code,
            named=relative_entries(self.root, self.source.locations),
            selection=self.selection,
            extractor=extractor,
            places=self.places,
        )

    def _with_selection(self, setting: str, data: DataSettings, planned: Choice | None) -> Self:
        fixed = Selection(template=data.template, languages=data.language)
        corpus, warnings = replace(self, setting=setting, selection=fixed), []
        if setting != "data.train":  # an evaluation set seldom has the fields that training is chosen by
            choice = Choice(data.exclude)
        elif planned is not None:
            choice = planned
        else:
            choice = Choice(data.exclude, data.where, DropList.open(data.drop) if data.drop else None)
            warnings += self.check_drop_list(choice.drop, data) if choice.drop else []
            if len(sources_of(data.train)) == 1 and (idle := self.idle_patterns(data.exclude)):
                warnings.append(f"data.exclude: no file of {self.place} matches {phrases.listing(idle)}")
            warnings += self.where_warnings() if data.where else []
        selection = corpus.selection_for(choice)
        return replace(corpus, selection=selection, file_warnings=[*self.file_warnings, *warnings])

    @property
    def choice(self) -> Choice:
        own = self.selection
        return Choice(own.exclude, own.where, own.drop) if own else Choice()

    def selection_for(self, choice: Choice) -> Selection | None:
        """The corpus's selection, but with that choice."""
        fixed = self.selection or Selection()
        chosen = (choice.where, fixed.template, fixed.languages, choice.exclude, choice.drop)
        return Selection(*chosen, self.source.name) if any(chosen) else None

    def check_drop_list(self, drop: DropList, data: DataSettings) -> list[str]:
        """Raises InputError if the list would drop the wrong texts. Otherwise it returns any warnings."""
        settings = drop_list_settings(data)
        made_with = {key: drop.settings.get(key, settings[key]) for key in _CHOOSING}
        drop.check_fits(settings | made_with, self.source.name)
        again = "run `lmstream dedup` again"
        if other := [key for key in _CHOOSING if made_with[key] != settings[key]]:
            risk = "it may drop a copy whose original is left out"
            return [f"{drop.path} was made with another {other[0]}, so {risk}; {again}"]
        if self.source.name in drop.sources and drop.sources[self.source.name] != self._listing_digest(data):
            return [f"{drop.path} was made from other files than {self.place} has; {again}"]
        if drop.may_miss_documents and any(format_of(x).may_hold_documents for x in self.plan.files.names):
            return [
                f"{drop.path} was made before an upgrade, and does not drop a document whose text"
                f" has changed since; {again}"
            ]
        return []

    def _listing_digest(self, data: DataSettings) -> str:
        added = [each for each in data.exclude if each not in self.choice.exclude] if self.setting else []
        return listing_digest(
            file for file in self.plan.files if not (added and is_excluded(file.name, added))
        )

    def where_warnings(self, is_only_warning: bool = False) -> list[str]:
        """For a corpus with no records at all, a start reports instead that data.where has no effect."""
        files = {format_of(name).kind: name for name in self.plan.files.names}
        plain = sorted(files.keys() & WITHOUT_FIELDS)
        if not plain or (len(plain) == len(files) and not is_only_warning):
            return []
        example = phrases.one_line(files[plain[0]])
        return [f"data.where keeps every text of a file without fields, such as {example}"]

    def idle_patterns(self, patterns: Sequence[str]) -> list[str]:
        """Those that match no file."""
        idle = [each for each in patterns if not any(is_excluded(name, [each]) for name in self.names())]
        has_archive = idle and any(format_of(file.name).kind in ("tar", "zip") for file in self.plan.files)
        return [] if has_archive else idle

    def names(self) -> Iterable[str]:
        """Of the files that are excluded, that are planned, and that have joined since."""
        return chain(self.left_out.get(EXCLUDED, ()), self.plan.files.names, self.places)

    @property
    def has_portable_shards(self) -> bool:
        return self.plan.files.names.has_ending(PORTABLE_ENDING)

    @property
    def places(self) -> Mapping[str, FilePlace]:
        """With data.follow, by name. Its readers share this, and it changes as files grow, move and go."""
        return self.history.known.places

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
        history = SourceHistory(first_places(self.root, files, on_progress))
        return replace(self, plan=new_plan(files), history=history, access_sample=None)

    def warnings(self) -> list[str]:
        found = list(self.file_warnings)
        if self.has_portable_shards and (missing := missing_parts(list(self.plan.files.names))):
            parts = phrases.listing(missing)
            found.append(f"{self.place} lacks these parts of its shards: {parts}")
        return found

    def files_that_decide_access(self) -> Iterable[str]:
        """Paths or URLs. Whoever may read these may read the whole corpus."""
        return self.access_sample or (locate(self.root, name) for name in self.plan.files.names)

    @cached_property
    def real_paths(self) -> set[str]:
        """The real path or URL of every file."""
        locations = (locate(self.root, name) for name in self.plan.files.names)
        return {each if is_remote(each) else os.path.realpath(each) for each in locations}


def drop_list_settings(data: DataSettings) -> dict[str, Any]:
    """What decides which texts there are. A list for data.drop fits only those it was made with."""
    names = ("text_field", "pair_field", "label_field", "template", "split", "encoding")
    return {f"data.{name}": getattr(data, name) for name in (*names, "where", "language", "exclude")}


def check_places(drop: DropList, corpora: Sequence[Corpus]) -> list[str]:
    return drop.check_places([(each.root, each.names()) for each in corpora])


def check_outside_corpus(to: Path, corpora: Sequence[Corpus], why: str) -> None:
    entries = (Path(os.path.realpath(entry)) for corpus in corpora for entry in corpus.source.locations)
    if any(to.is_relative_to(entry) for entry in entries):
        raise InputError(f"{to} lies within data.train, {why}", "name a folder outside it")


def describe_corpora(corpora: Sequence[Corpus]) -> str:
    if len(corpora) == 1:
        return corpora[0].describe()
    total = sum(corpus.source.weight for corpus in corpora)
    is_mixed = len({corpus.source.kind for corpus in corpora}) > 1
    return "\n".join(
        f"{each.source.name}, {each.source.weight / total:.0%}: {each.describe()}"
        + f" of {each.source.kind}" * is_mixed
        for each in corpora
    )


@dataclass(frozen=True)
class Corpora:
    """The training and evaluation corpora of a run."""

    train: list[Corpus]
    eval: list[Corpus]  # a run needs them only to draw its evaluation set
    number: int = 0  # the plan's number: how many times the run has replanned
    is_stored: bool = False  # the plan was read from plan.json
    stored_weights: Sequence[float] = ()

    @property
    def weights(self) -> list[float]:
        """Those that the plan began with."""
        return list(self.stored_weights or (corpus.source.weight for corpus in self.train))

    @classmethod
    def find(
        cls, data: DataSettings, on_progress: ProgressCallback = no_progress, cache: StartCache | None = None
    ) -> Self:
        return cls(
            find_train(data, on_progress, cache),
            Corpus.find_all("data.eval", data.eval, on_progress, data=data),
        )


def find_train(
    data: DataSettings, on_progress: ProgressCallback, cache: StartCache | None = None
) -> list[Corpus]:
    if not data.follow:
        return Corpus.find_all("data.train", data.train, on_progress, data=data, cache=cache)
    corpora = Corpus.find_all("data.train", data.train, on_progress, data=data, may_be_empty=True)
    return [corpus.with_whole_files(data, on_progress) for corpus in corpora]
