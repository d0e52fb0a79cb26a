"""Carries out changes of data.exclude, data.where, data.drop and the sources' weights within a pass."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.conditions import is_excluded
from lmstream.base.config.schema import Config, DataSettings
from lmstream.base.config.sources import sources_of
from lmstream.base.config.traits import Trait
from lmstream.base.errors import InputError
from lmstream.data.builder import is_excluded_file
from lmstream.data.corpora import Choice, Corpora, Corpus, check_places
from lmstream.data.files.listing import list_corpus
from lmstream.data.files.storage import CorpusFile, FileLostError
from lmstream.data.following.known_files import Changes
from lmstream.data.idle_places import idle_place_warnings
from lmstream.data.loader import DataLoader, Position
from lmstream.data.reselection import Skips
from lmstream.data.source import SourceStream, Trial
from lmstream.data.texts.drop_list import DropList
from lmstream.run.events import FilesChanged, SelectionChanged
from lmstream.run.journal import Journal
from lmstream.run.reporter import StatusReporter
from lmstream.training.corpus_record import always_excluded
from lmstream.training.drop_lists import keep_drop_list, kept_drop_list
from lmstream.training.loop import schedule
from lmstream.training.loop.state import TrainState

SELECTION_KEYS = frozenset([*dotted.keys_with(Trait.SELECTION), "data.train"])
_MOST_CHECKED_BYTES = 32 << 20  # read to check the places in a drop list, while training waits
_REPLAN = "stop the run, and give the change to `lmstream resume --replan`, which begins a fresh pass"


def reselect(loader: DataLoader, corpora: Corpora, journal: Journal, event: SelectionChanged) -> None:
    """Gives the loader one of the journal's changes. The sources' histories must have its files already."""
    position = Position.parse(event.position)
    choice = Choice(event.exclude, event.where, kept_drop_list(journal.run, event.drop))
    for index, (source, place) in enumerate(loader.sources_at(position)):
        skips = event.skips[index]
        let_in = sum(file[1] for each in event.files if each.source == index for file in each.added)
        source.reselect(place, corpora.train[index].selection_for(choice), skips and Skips(*skips), let_in)
    loader.reweigh(position, event.weights)


def _replacement_warnings(choice: Choice, before: Choice) -> list[str]:
    """A user who gives only a new pattern, condition or list may mean to add it to the old ones."""
    warnings = []
    for key, old, new in [
        ("data.exclude", before.exclude, choice.exclude),
        ("data.where", before.where, choice.where),
    ]:
        if new and old and set(old).isdisjoint(new):
            warnings.append(
                f"the new {key} replaces the old one, so what {phrases.listing(list(old))} kept out may be"
                " trained on: to keep that out too, give both"
            )
    if choice.drop and before.drop and choice.drop.lacks_all_of(before.drop):
        warnings.append(
            "the new data.drop replaces the old one, so what that kept out may be trained on:"
            " to keep that out too, put the lines of both into one file"
        )
    return warnings


@dataclass
class Selector:
    """Rank 0 calls `decide`. Every process then calls `apply` with its event, and `record`."""

    state: TrainState
    loader: DataLoader
    corpora: Corpora
    reporter: StatusReporter

    def __post_init__(self) -> None:
        self._show_skipped()

    def decide(self, config: Config, named: Collection[str], is_start: bool) -> SelectionChanged | None:
        """Returns the event that takes the run to these settings, if it needs one, or raises InputError.

        A change that lies ahead in the journal is left to come, so that an interruption changes nothing. It
        applies at once if the user has `named` such a setting, or if a rollback has gone back before it.
        """
        data, position = config.data, self.state.next_position
        events = self._events()
        is_ahead = bool(events) and Position.parse(events[-1].position) > position
        is_pending = is_ahead and (self._is_rolled_back() or not SELECTION_KEYS.isdisjoint(named))
        before, weights_before = self._latest()
        choice = Choice(data.exclude, data.where, self._drop_list(data, before, named, is_start))
        weights = [source.weight for source in sources_of(data.train)]
        if choice.is_like(before) and weights == weights_before and not is_pending:
            if is_start:
                self._warn(self._drop_warnings(data, choice.drop))
            return None
        warnings = self._drop_warnings(data, choice.drop) + self._idle_warnings(choice, before)
        warnings += _replacement_warnings(choice, before)
        choice = choice._replace(drop=choice.drop and self._own_copy(choice.drop))
        files = self._files_let_in(data, choice, before)
        trials = self._try(choice, files)
        self._check_run_goes_on(config, trials, files)
        earlier = [each for each in events if Position.parse(each.position) < position]
        skipped = sum(each.skipped for each in trials)
        return SelectionChanged(
            step=self.state.step,
            plan=self.loader.plan,
            position=position,
            exclude=list(choice.exclude),
            where=dict(choice.where),
            drop=choice.drop.digest if choice.drop else None,
            weights=weights,
            files=files,
            skips=[each.skips for each in trials],
            skipped=skipped,
            left=sum(each.left for each in trials),
            skipped_in_all=self._skipped_by(earlier) + skipped - self._counted_ahead(earlier, trials),
            warnings=warnings,
        )

    def check_new_plan(self) -> None:
        """Warns of what only reading can tell about the drop list. For a stored plan, `decide` does."""
        self._warn(self._idle_places(self.corpora.train[0].choice.drop))

    def apply(self, event: SelectionChanged) -> None:
        for each in event.files:
            source, place = self.loader.source_at(each.source, self.state.next_position)
            source.apply(Changes.parse(each.added, {}, []), source.next_boundary(place), place)
        reselect(self.loader, self.corpora, self.state.journal, event)

    def record(self, event: SelectionChanged) -> None:
        self.state.journal.append(event)
        self.reporter.info(event.describe())
        self._warn(event.warnings)
        self._show_skipped()

    def _is_rolled_back(self) -> bool:
        """Whether a rollback has undone the run's latest change."""
        journal = self.state.journal
        return any(
            selections == len(journal.selections) and rollback.step < journal.selections[-1].step
            for rollback, selections in zip(journal.rollbacks, journal.selections_before, strict=True)
        )

    def _warn(self, warnings: Sequence[str]) -> None:
        self.reporter.set_warning("selection", None)  # those of an earlier choice no longer hold
        self.reporter.set_warning("selection", "\n  ".join(warnings) or None)

    def _events(self) -> list[SelectionChanged]:
        return self.state.journal.selections_of(self.loader.plan)

    def _latest(self) -> tuple[Choice, list[float]]:
        if not (events := self._events()):
            return self.corpora.train[0].choice, self.corpora.weights
        drop = kept_drop_list(self.state.journal.run, events[-1].drop)
        return Choice(events[-1].exclude, events[-1].where, drop), events[-1].weights

    def _skipped_by(self, events: Sequence[SelectionChanged]) -> int:
        """The run's total after these events of its present plan."""
        of_other_plans = [each for each in self.state.journal.selections if each.plan != self.loader.plan]
        return next((each.skipped_in_all for each in reversed([*of_other_plans, *events])), 0)

    def _counted_ahead(self, earlier: Sequence[SelectionChanged], trials: Sequence[Trial]) -> int:
        """The blocks that the last change would still skip, and that this one decides on instead."""
        if not earlier:
            return 0
        positions = (Position.parse(earlier[-1].position), self.state.next_position)
        sources = zip(earlier[-1].skips, trials, *map(self.loader.sources_at, positions), strict=True)
        return sum(
            int(Skips(*skips).mask(now.offset + trial.left)[now.offset :].sum())
            for skips, trial, (_, then), (_, now) in sources
            if skips and then[:2] == now[:2]
        )

    def _show_skipped(self) -> None:
        self.reporter.status.skipped_blocks = self._skipped_by(self._events())

    def _drop_list(
        self, data: DataSettings, before: Choice, named: Collection[str], is_start: bool
    ) -> DropList | None:
        """A start reads the user's list again, as it does config.yaml. So does `set data.drop=...`."""
        if not (is_start or "data.drop" in named):
            return before.drop
        try:
            return DropList.open(data.drop) if data.drop else None
        except InputError as error:
            if "data.drop" in named or not before.drop or data.drop != self.state.journal.config.data.drop:
                raise
            self.reporter.warn(f"{phrases.first_line(error)}; the run goes on with its own copy")
            return before.drop

    def _own_copy(self, drop: DropList) -> DropList | None:
        run = self.state.journal.run
        try:
            keep_drop_list(run, drop)
        except OSError as error:
            cause = f"cannot copy {drop.path} to {run.drop_lists}: {error.strerror}"
            raise InputError(cause, "check the space and the permissions there") from None
        return kept_drop_list(run, drop.digest)

    def _drop_warnings(self, data: DataSettings, drop: DropList | None) -> list[str]:
        if not drop:
            return []
        drop = replace(drop, path=Path(data.drop or drop.path))  # messages name the user's list
        warnings = [each for corpus in self.corpora.train for each in corpus.check_drop_list(drop, data)]
        return [*dict.fromkeys(warnings), *check_places(drop, self.corpora.train), *self._idle_places(drop)]

    def _idle_places(self, drop: DropList | None) -> list[str]:
        builders = [source.builder for source, _ in self.loader.sources_at(self.state.next_position)]
        return idle_place_warnings(drop, builders, self.reporter.progress, _MOST_CHECKED_BYTES)

    def _idle_warnings(self, choice: Choice, before: Choice) -> list[str]:
        """Of the parts of the change that take nothing out."""
        corpora, warnings = self.corpora.train, []
        new = [each for each in choice.exclude if each not in before.exclude]
        if idle := [each for each in new if all(corpus.idle_patterns([each]) for corpus in corpora)]:
            warnings.append(f"data.exclude: no file of data.train matches {phrases.listing(idle)}")
        if not choice.is_like(before._replace(exclude=choice.exclude)):
            portable = [corpus.place for corpus in corpora if corpus.has_portable_shards]
            warnings += [f"data.where and data.drop take nothing out of the shards in {x}" for x in portable]
        if choice.where and choice.where != before.where:
            warnings += [each for corpus in corpora for each in corpus.where_warnings(is_only_warning=True)]
        return warnings

    def _files_let_in(self, data: DataSettings, choice: Choice, before: Choice) -> list[FilesChanged]:
        """The files that the plan lacks for a pattern that is now gone. A following run finds them itself."""
        found = []
        for index, (source, place) in enumerate(self.loader.sources_at(self.state.next_position)):
            corpus = self.corpora.train[index]
            selection = corpus.selection_for(choice)
            if back := [name for name in corpus.missing if not is_excluded_file(name, selection)]:
                cause = f"{phrases.one_line(back[0])} was gone or had changed when this run was last started"
                raise InputError(cause, "keep it in data.exclude, or put it back and resume the run")
            if data.follow or set(before.exclude) <= set(choice.exclude):
                continue
            if added := self._unplanned_files(corpus, source, choice, before):
                at, stored = source.next_boundary(place), Changes(added).stored()
                found.append(
                    FilesChanged(step=self.state.step, plan=self.loader.plan, source=index, at=at, **stored)
                )
        return found

    def _unplanned_files(
        self, corpus: Corpus, source: SourceStream, choice: Choice, before: Choice
    ) -> list[CorpusFile]:
        patterns = always_excluded(corpus.choice.exclude, self._events())
        listing = list_corpus(
            "data.train",
            corpus.source.locations,
            self.reporter.progress,
            corpus.commits,
            [each for each in patterns if each in choice.exclude],
            may_be_empty=True,
            finds_code=corpus.finds_code,
        )
        plan = source.builder.plan
        planned = {span.file.name for piece in range(len(plan)) for span in plan.piece(piece)}
        listed = set(listing.files.names)
        unlisted = (name for name in planned - listed if name not in corpus.history.known.gone)
        if lost := next((name for name in unlisted if not is_excluded(name, choice.exclude)), None):
            raise InputError(f"with that data.exclude, {phrases.one_line(lost)} would not be read", _REPLAN)
        added = [
            file
            for file in listing.files
            if file.name not in planned
            and is_excluded(file.name, before.exclude)
            and not is_excluded(file.name, choice.exclude)
        ]
        if any(file.pinned for file in added):
            raise InputError(f"files of {corpus.place} cannot join a pass that is under way", _REPLAN)
        return added

    def _try(self, choice: Choice, files: Sequence[FilesChanged]) -> list[Trial]:
        trials, gaining = [], {each.source for each in files}
        for index, (source, place) in enumerate(self.loader.sources_at(self.state.next_position)):
            selection = self.corpora.train[index].selection_for(choice)
            try:
                trial = source.try_selection(place, selection, gains_files=index in gaining)
            except FileLostError as error:
                raise InputError(
                    phrases.first_line(error), "make the change once the run has noticed that"
                ) from None
            trials.append(trial)
        return trials

    def _check_run_goes_on(
        self, config: Config, trials: Sequence[Trial], files: Sequence[FilesChanged]
    ) -> None:
        """The next batch would otherwise come from an epoch that the run is not to have."""
        state, position = self.state, self.state.next_position
        if len(trials) > 1 or trials[0].has_more or files or config.data.follow:
            return
        _, place = self.loader.source_at(0, position)
        at_end = state.progress._replace(epoch=position.epochs_before + place.epoch + 1)
        if schedule.fraction_done(state.progress, config) < 1 == schedule.fraction_done(at_end, config):
            raise InputError(
                "every block that is left of the run's last epoch holds text that this change removes",
                f"add train.epochs={at_end.epoch + 1:g} to the change, for one more pass without that text",
            )
