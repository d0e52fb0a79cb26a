"""Takes a run from the reading rules that it has trained under to today's, as one entry of its journal."""

from contextlib import suppress
from dataclasses import dataclass

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.data.counts import Counts
from lmstream.data.files.storage import FileLostError
from lmstream.data.loader import DataLoader
from lmstream.data.report import warnings_for
from lmstream.data.rules import reading_rules
from lmstream.data.source import SourcePosition
from lmstream.run.events import FilesChanged, Replanned, RulesChanged
from lmstream.training.loop.loss_health import LossHealth
from lmstream.training.loop.state import TrainState
from lmstream.training.start.context import RunContext


def last_batch_differs(state: TrainState, loader: DataLoader) -> bool:
    """Forms the checkpoint's last batch again, unless that means tokenizing text for it alone."""
    if not (state.last and state.last_request):
        return False
    batch = loader.batch_if_at_hand(*state.last_request, state.position, state.next_position)
    return batch is not None and batch.digest != state.last.batch


def other_batch_error(step: int) -> InputError:
    return InputError(
        f"the batch of step {step:,} no longer has the tokens that the run trained on",
        "the corpus's text has changed, or the libraries that read and tokenize it have",
        "put them back, or go on over the corpus as it is now with `lmstream resume --replan`",
    )


@dataclass(frozen=True)
class RuleChange:
    """Every process calls `take_in`, before it reads a batch. Each finds the same, and rank 0 journals it."""

    context: RunContext
    state: TrainState
    loader: DataLoader

    def take_in(self, renders_otherwise: bool) -> None:
        journal, state = self.context.journal, self.state
        is_new = journal.started and self.context.dist.broadcast(journal.rules != reading_rules())
        if is_new or any(state.step <= each.step for each in journal.readings):
            for source, _ in self.loader.sources_at(state.next_position):
                source.forget_shards()
        if is_new:
            with self.context.dist.sync_errors():
                event = self._apply(renders_otherwise)
            if not self.context.corpora.is_stored:  # so that after a kill the next start still plans anew
                journal.append(Replanned(step=state.step, number=self.context.corpora.number))
            journal.append(event)
            self._report(event)
        if any(each.differs and each.step >= state.step for each in journal.readings):
            for source, position in self.loader.sources_at(state.next_position):
                source.count_again(position)
        if any(each.differs and each.step == state.step for each in journal.readings):
            state.health = LossHealth(healthy_through=state.step)  # its reference batch is another one now

    def _apply(self, renders_otherwise: bool) -> RulesChanged:
        """Brings the loader up to today's rules, and returns what a later start needs to do the same."""
        state, corpora = self.state, self.context.corpora.train
        shares, files = self._shares_of_windows(), []
        for index, (source, position) in enumerate(self.loader.sources_at(state.next_position)):
            if any(changes := corpora[index].relisted):
                at = source.next_boundary(position)
                source.apply(changes, at, position)
                files.append(
                    FilesChanged(
                        step=state.step, plan=self.loader.plan, source=index, at=at, **changes.stored()
                    )
                )
        other_batch = last_batch_differs(state, self.loader)
        if other_batch and any(corpus.may_be_edited for corpus in corpora):
            raise other_batch_error(state.step)
        redirects: list[tuple[int, int, SourcePosition, int]] = []
        for index, (source, position) in enumerate(self.loader.sources_at(state.next_position)):
            if (share := shares.get(index)) is None:
                continue
            with suppress(FileLostError):  # the run journals that when it next needs the file
                if (offset := source.offset_at(position, share)) != position.offset:
                    source.redirect(position, offset)
                    redirects.append((self.loader.plan, index, position, offset))
        differs = bool(files or other_batch or redirects or renders_otherwise)
        return RulesChanged(
            step=state.step, rules=reading_rules(), files=files, offsets=redirects, differs=differs
        )

    def _shares_of_windows(self) -> dict[int, float | None]:
        """How far each source had come in its window. Going on from there keeps the epoch and schedule."""
        state = self.state
        if not state.last or state.position != state.next_position:
            return {}
        epochs = list(state.last.epochs.values()) or [state.progress.epoch - state.position.epochs_before]
        sources = zip(self.loader.sources_at(state.position), epochs, strict=True)
        return {
            index: source.share_of_window(position, epoch)
            for index, ((source, position), epoch) in enumerate(sources)
        }

    def _report(self, event: RulesChanged) -> None:
        reporter, step = self.context.live.reporter, self.state.step
        if not event.differs:
            reporter.info(
                f"after step {step:,}, the run reads its corpus with an upgraded lmstream or library"
            )
            return
        lines = [f"after step {step:,}, the run has other blocks, as an upgrade reads its corpus differently"]
        for corpus in self.context.corpora.train:
            added = [file.name for file in corpus.relisted.added]
            for names, how in [(list(corpus.relisted.gone), "without"), (added, "with")]:
                if names:
                    lines.append(f"it goes on {how} {phrases.one_line(phrases.listing(names))}")
        if self.state.config.data.drop:
            lines.append(
                "data.drop no longer finds a text that has changed: `lmstream dedup` makes a new list"
            )
        counts = Counts()
        for source, position in self.loader.sources_at(self.state.next_position):
            for shard in source.shards_at(position):
                counts.add(shard.counts)
        lines += warnings_for(counts).values()  # the run's own counts date from the old rules
        lines.append("it keeps its place and its evaluation set; one window may repeat or miss some text")
        reporter.warn("\n  ".join(lines), topic="reading")
        reporter.set_warning("reading", None)  # otherwise it would be repeated at the end of the run
