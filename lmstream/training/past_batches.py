"""Forms the batches of a run's steps again, without its model, and whether or not it is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lmstream.base.errors import InputError
from lmstream.base.progress import ProgressCallback
from lmstream.base.run_directory import RunDirectory, resume_command
from lmstream.data.loader import Batch, DataLoader, Position
from lmstream.data.replay import ReplayPool
from lmstream.engine.build import model_spec_for
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.tasks.build import build_task
from lmstream.engine.tasks.task import Task
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.console import Console
from lmstream.run.journal import Journal
from lmstream.run.records import RecordFile
from lmstream.training.checkpoint.model_source import started_journal
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.loop import schedule
from lmstream.training.loop.follower import must_wait
from lmstream.training.loop.rollback import next_position
from lmstream.training.loop.schedule import Progress
from lmstream.training.start.data_pipeline import DataPipeline
from lmstream.training.start.stored_plan import check_tokenizer, reopen_corpora


class NoSuchBatchError(InputError):
    """The batch of one step cannot be formed, though those of others may."""


@dataclass(frozen=True)
class PastBatches:
    """A run's loader, with what it takes to find the position of a step."""

    run: RunDirectory
    journal: Journal
    task: Task
    loader: DataLoader
    on_progress: ProgressCallback

    def batch_of(self, step: int) -> Batch:
        return next(self.batches_from(step))

    def batches_from(self, step: int) -> Iterator[Batch]:
        """Yields the batches from `step` on, and raises NoSuchBatchError after the last.

        It replays the loader from the last logged step before `step`, so that little of the corpus is read.
        """
        journal, loader, metrics = self.journal, self.loader, RecordFile(self.run.metrics)
        done, position = Progress(), Position()
        if record := metrics.last_logged(step - 1):
            done = Progress(record["step"], record["tokens"], record["epoch"])
            position = Position.parse(record["position"])
        if step <= journal.planned_after:
            raise NoSuchBatchError(
                f"step {step:,} was over the corpus as it was before `resume --replan`",
                f"peek at step {journal.planned_after + 1:,} or later",
            )
        first = done.step
        while schedule.fraction_done(done, config := journal.config_after(done.step)) < 1:
            start = next_position(position, loader.plan, done.epoch, journal)
            if must_wait(start, loader, config, journal):
                raise NoSuchBatchError(
                    f"the text for step {max(step, done.step + 1):,} has not arrived yet",
                    f"peek at a step from 1 to {done.step:,}",
                )
            batch = loader.batch_at(start, config.train.batch_size)
            done, position = done.after(batch), batch.end
            if done.step < step:
                self.on_progress(f"finding step {step:,}", (done.step - first) / (step - first))
                continue
            logged = metrics.last_logged(done.step)
            if logged and logged["step"] == done.step and logged["batch"] != batch.digest:
                raise has_changed(done.step)
            yield batch
        raise NoSuchBatchError(
            f"{self.run.path} has no step {max(step, done.step + 1):,}",
            f"its steps go from 1 to {done.step:,}",
        )


def has_changed(step: int) -> NoSuchBatchError:
    cause = f"the batch of step {step:,} cannot be formed again: its text, or the way to read it, has changed"
    return NoSuchBatchError(cause, "peek at a later step")


@contextmanager
def open_past(run: RunDirectory, console: Console) -> Iterator[PastBatches]:
    journal, store = started_journal(run), CheckpointStore(run.checkpoints)
    config, steps = journal.config, store.steps()
    corpora = reopen_corpora(run, journal, config.data, console.progress)
    if not corpora.is_stored or any(any(corpus.relisted) for corpus in corpora.train):
        cause = f"this lmstream reads other files of the corpus than {run.path} has read so far"
        raise InputError(cause, f"run `{resume_command(run.path)}` first")
    silence_libraries(download_bars=console.is_terminal)
    spec = model_spec_for(config, store.path(steps[-1]) if steps else None)
    check_tokenizer(run, spec.tokenizer.fingerprint)
    task = build_task(config, spec)
    with DataPipeline(corpora, task.encoder, config, console.progress) as pipeline:
        loader = pipeline.loader(EvaluationSet.read(run.evaluation_set), journal)
        loader.replay = ReplayPool.read(run.replay_pool, config)
        yield PastBatches(run, journal, task, loader, console.progress)
