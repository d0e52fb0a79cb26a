"""Fetches each batch. With data.follow, it also takes in new files, drops lost ones, and waits for text."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lmstream.base import phrases
from lmstream.base.config.conditions import is_excluded
from lmstream.base.config.schema import Config
from lmstream.base.errors import LmstreamError, StopRequested
from lmstream.data.corpora import Corpus
from lmstream.data.files.listing import list_corpus
from lmstream.data.files.storage import CorpusFile, FileLostError, is_remote
from lmstream.data.following.known_files import Changes
from lmstream.data.following.watcher import FileWatcher
from lmstream.data.loader import Batch, DataLoader, Position
from lmstream.data.rules import NO_LONGER_READ
from lmstream.data.source import NoTextLeftError
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.tasks.encoder import Encoder
from lmstream.engine.tasks.mixed_encoder import encoder_of
from lmstream.run.events import FilesChanged
from lmstream.run.journal import Journal
from lmstream.run.live import LiveRun
from lmstream.training.corpus_record import ENTRIES_A_SAVE, always_excluded, cache_history
from lmstream.training.loop.state import TrainState

_LOOK_SECONDS, _REMOTE_LOOK_SECONDS = 1.0, 10.0  # the least time between two looks at the corpus
_REST_FACTOR = 200  # after a listing, rest this many times as long as it took: under 1% of the time
_FAILURES_TO_WARN = 3  # a listing also fails if a file is renamed while it runs
_PAUSE_SECONDS = 0.1
_BYTES_A_TOKEN = 4
_NAMES_SHOWN = 5


def must_wait(position: Position, loader: DataLoader, config: Config, journal: Journal) -> bool:
    """Whether a following run has used all its text, as many times as train.epochs asks."""
    if not config.data.follow or journal.cooldown_after(math.inf):  # once told to finish, it never waits
        return False
    return loader.passes_done(position) >= _passes(config)


def _passes(config: Config) -> int:
    return 1 if config.train.epochs == "inf" else math.ceil(config.train.epochs)


def rest_after_listing(seconds: float, remote: bool) -> float:
    return max(_REMOTE_LOOK_SECONDS if remote else _LOOK_SECONDS, _REST_FACTOR * seconds)


@dataclass
class CorpusFollower:
    """A thread on rank 0 watches the corpus. Between steps, every process journals what it has found."""

    state: TrainState
    loader: DataLoader
    corpora: Sequence[Corpus]
    encoder: Encoder
    config: Config
    live: LiveRun
    dist: DistContext

    def __post_init__(self) -> None:
        self._follows, self._reporter = self.config.data.follow, self.live.reporter
        found: list[tuple[int, dict[str, Any]]] = []  # a source's number, and its stored changes
        self._found, self._has_found = found, self.dist.vote("files", lambda: bool(found))
        self._ended, self._looking = threading.Event(), threading.Lock()
        watches = self._follows and self.dist.is_main
        self._watchers = list(map(self._watcher, self.corpora)) if watches else []
        self._exclude: Sequence[str] = self.config.data.exclude
        self._reporter.status.pending_files = 0
        self._has_no_text = False  # no block is left in a whole pass, until the files change
        self.has_lost_text = False  # since a cool-down's length was last checked
        self._cached_entries = self.state.journal.entries
        self._unchecked_step = self._last_step_to_check() if self._follows else None

    def catch_up(self) -> None:
        """Takes in what has changed while the run was stopped. Call it before the first batch is read."""
        if self._follows and self.dist.broadcast(any(corpus.has_changed for corpus in self.corpora)):
            self._look()
            self._journal_found()
        for corpus in self.corpora if self._watchers else ():
            self._warn_of_lost(corpus)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._watchers:
            # Nothing waits for this thread at the end, as it may be stuck on a lost mount.
            threading.Thread(target=self._watch, name="following", daemon=True).start()
        try:
            yield
        finally:
            self._ended.set()

    def take_changes(self) -> None:
        if self.state.step == self._unchecked_step:
            self.has_lost_text = True
            self._unchecked_step = None
        if self._has_found():
            self._journal_found()

    def reselect(self, exclude: Sequence[str]) -> None:
        """The run has another choice of text."""
        self._exclude = exclude
        self._has_no_text = False

    def next_batch(self) -> Batch | None:
        """Returns None if the run must wait for more text."""
        state = self.state
        failed = None
        with self._reporter.timing("data"):
            while True:
                batch, lost = None, None
                try:
                    if not (
                        self._has_no_text
                        or must_wait(state.next_position, self.loader, state.config, state.journal)
                    ):
                        batch = self.loader.batch_at(state.next_position, state.settings.batch_size)
                except FileLostError as error:
                    lost = [error.root, error.name, error.how]
                except NoTextLeftError:
                    if not self._follows:
                        raise
                    self._has_no_text = self.has_lost_text = True
                if self._follows:  # another process may have read the file just before it was lost
                    lost = next(filter(None, self.dist.all_gather(lost, "lost files")), None)
                if not lost:
                    break
                if lost == failed:
                    self._drop(*lost)
                self._look_after_failure()
                failed = lost
        if batch and self._reporter.status.state == "waiting":
            self._reporter.set_state("training")
        return batch

    def steps_of_text(self) -> int | None:
        """The most steps that a cool-down may take, or None for any number. Only rank 0 knows.

        It may use the text that is still to come, and at least one more pass over the files that are there.
        Many passes over the few files that are left in an inbox would ruin the model.
        """
        if self._has_no_text:
            return 0
        if len(self._watchers) != 1:  # a mix repeats its sources anyway
            return None
        state, known = self.state, self._watchers[0].known
        source, position = self.loader.source_at(0, state.next_position)
        with self._looking:
            present = sum(file.size for file in known.present())
        blocks_a_byte = source.counts.blocks / max(1, source.counts.stored_bytes)
        if not blocks_a_byte:
            return None
        epoch = state.progress.epoch - state.position.epochs_before
        unread = min(present, max(0.0, position.epoch + 1 - epoch) * source.builder.plan.size)
        passes = max(1, _passes(state.config) - position.epoch - 1)
        corpus_blocks = state.settings.batch_size * (1 - state.config.data.replay_share)
        return math.ceil((unread + passes * present) * blocks_a_byte / corpus_blocks)

    def pause(self) -> None:
        """Waits a moment for new text. That counts as progress, so that it is no stall."""
        if self._reporter.status.state != "waiting":
            self._reporter.set_state("waiting", "for new text")
            self._reporter.info(
                f"step {self.state.step:,}: all text is used; waiting for more, or for `lmstream finish`"
            )
            self._reporter.alert("waiting")
        self.live.signals.check()
        self._reporter.keep_alive()
        time.sleep(_PAUSE_SECONDS)

    def _last_step_to_check(self) -> int | None:
        """The journal's last step, if it has a loss or a finish: a kill may have come before the check.

        A check at any other step could shorten a cool-down that an uninterrupted run would keep.
        """
        journal = self.state.journal
        changes = journal.file_changes(self.loader.plan, step=journal.last_step)
        steps = [event.step for event in changes if event.gone]
        steps += [cooldown.step for cooldown in journal.cooldowns]
        return journal.last_step if journal.last_step in steps else None

    def _watcher(self, corpus: Corpus) -> FileWatcher:
        known = corpus.history.known.copy()  # a watcher is ahead of the journal
        options = encoder_of(corpus.source, self.encoder).read_options(self.config.data)
        least_bytes = 0 if options.parser else _BYTES_A_TOKEN * self.encoder.block_size
        return FileWatcher(corpus.root, known, options, least_bytes, self._check_not_ended)

    def _check_not_ended(self, activity: str, fraction: float) -> None:
        if self._ended.is_set():
            raise StopRequested

    def _watch(self) -> None:
        remote, failures = any(is_remote(corpus.root) for corpus in self.corpora), 0
        rest = rest_after_listing(0, remote)
        while not self._ended.wait(rest):
            try:
                rest, failures = rest_after_listing(self._look(), remote), 0
                self._reporter.set_warning("following", None)
            except (LmstreamError, OSError, MemoryError) as error:
                if (failures := failures + 1) >= _FAILURES_TO_WARN:
                    cause = f"cannot look for new files: {phrases.first_line(error)}; trying again"
                    self._reporter.set_warning("following", cause)
            except StopRequested:
                return

    def _look(self) -> float:
        """Lists the corpus, and queues what has changed. Returns the seconds that the listing cost."""
        seconds = 0.0
        for index, (corpus, watcher) in enumerate(zip(self.corpora, self._watchers, strict=False)):
            # A local listing mostly waits for the training thread to yield the interpreter, which is free.
            clock = time.monotonic if is_remote(corpus.root) else time.thread_time
            started, entries = clock(), corpus.source.locations
            always = always_excluded(
                corpus.choice.exclude, self.state.journal.selections_of(self.loader.plan)
            )
            with self._looking:  # so that an older listing never follows a newer one
                listing = list_corpus(
                    "data.train",
                    entries,
                    self._check_not_ended,
                    None,
                    always,
                    may_be_empty=True,
                    finds_code=corpus.finds_code,
                )
                if listing.root != corpus.root:  # the folder that a glob starts from is gone
                    raise LmstreamError(f"{corpus.root} is gone")
                seconds += clock() - started
                files: Sequence[CorpusFile] = listing.files
                if (exclude := self._exclude) != always:
                    known = watcher.known.by_path  # an excluded file that the run has taken in is not lost
                    files = [
                        each for each in files if each.name in known or not is_excluded(each.name, exclude)
                    ]
                changes = watcher.look(files, time.time())
                if any(changes):
                    self._found.append((index, changes.stored()))
            stuck = phrases.one_line(phrases.listing(watcher.stuck(time.time())))
            cause = f"{corpus.place}: not trained on, as incomplete or damaged: {stuck}" if stuck else None
            self._reporter.set_warning(f"incomplete in {corpus.place}", cause)
            news = [warning for warning in listing.warnings if warning not in corpus.file_warnings]
            self._reporter.set_warning(f"left out of {corpus.place}", "\n".join(news) or None)
        self._reporter.status.pending_files = sum(len(watcher.pending) for watcher in self._watchers)
        return seconds

    def _drop(self, root: str, name: str, how: str) -> None:
        for index, corpus in enumerate(self.corpora):
            source, _ = self.loader.source_at(index, self.state.next_position)
            if corpus.root == root and source.builder.plan.has_file(name):
                changes = Changes(gone={name: how})
                for watcher in self._watchers[index : index + 1]:
                    with self._looking:
                        watcher.known.apply(changes)
                self._journal(index, changes)

    def _look_after_failure(self) -> None:
        """A file that could not be read may only have moved. Or a whole folder of files may have gone."""
        self.dist.run_on_main(self._look_once)
        self._journal_found()
        for source, _ in self.loader.sources_at(self.state.next_position):
            source.builder.leave_out(source.builder.gone)  # which forgets the reads that failed

    def _look_once(self) -> None:
        with suppress(LmstreamError, OSError):
            self._look()

    def _journal_found(self) -> None:
        found = self.dist.run_on_main(lambda: [self._found.pop(0) for _ in range(len(self._found))])
        for index, stored in found:
            self._journal(index, Changes.parse(**stored))
        journal = self.state.journal
        if self.dist.is_main and journal.entries >= self._cached_entries + ENTRIES_A_SAVE:
            cache_history(self.live.directory, journal)
            self._cached_entries = journal.entries

    def _journal(self, index: int, changes: Changes) -> None:
        state, corpus = self.state, self.corpora[index]
        source, position = self.loader.source_at(index, state.next_position)
        at = source.next_boundary(position)
        state.journal.append(
            FilesChanged(step=state.step, plan=self.loader.plan, source=index, at=at, **changes.stored())
        )
        known = corpus.history.known
        for name, place in changes.places.items():
            if name in known and known.place(name).path != place.path:
                moved = f"{known.place(name).path} is now {place.path}; its text is not taken again"
                self._reporter.log_to_file(phrases.one_line(moved))
        source.apply(changes, at, position)
        self._has_no_text = False
        self.has_lost_text |= bool(changes.gone)
        if changes.added:
            paths = [known.place(file.name).path for file in changes.added]
            names = phrases.one_line(phrases.listing(paths, 3))
            size = phrases.size(sum(file.size - file.head for file in changes.added))
            self._reporter.info(f"after step {state.step:,}, {size} of new text joins the epoch: {names}")
        for name, how in changes.gone.items():
            self._reporter.log_to_file(phrases.one_line(f"{name} {how}"))
        if (changes.gone or changes.back) and self._watchers:
            self._reporter.set_warning(f"lost from {corpus.place}", None)  # so that it is printed again
            self._warn_of_lost(corpus)

    def _warn_of_lost(self, corpus: Corpus) -> None:
        known = corpus.history.known
        latest, number = list(islice(known.gone.latest(), _NAMES_SHOWN)), len(known.gone)
        lost = ", ".join(f"{place.path} {how}" for place, how, _ in latest if how != NO_LONGER_READ)
        files = phrases.count(number, "file")
        more = f", and {number - len(latest):,} more" if number > len(latest) else ""
        warning = f"the run goes on without {files} of {corpus.place}: {phrases.one_line(lost)}{more}"
        self._reporter.set_warning(f"lost from {corpus.place}", warning if lost else None)
