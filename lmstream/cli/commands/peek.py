"""`peek`: shows the blocks of one training step as text."""

from typing import Any

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.base.progress import ProgressCallback
from lmstream.base.run_directory import RunDirectory, resume_command
from lmstream.data.loader import Batch, DataLoader, Position
from lmstream.data.replay import ReplayPool
from lmstream.data.shard import Shard, block_at
from lmstream.engine.build import model_spec_for
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.tasks.build import build_task
from lmstream.engine.tasks.presenter import Presenter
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

_LOSS_MARK = "⟦{}⟧"


def peek(run: RunDirectory, step: int, console: Console) -> dict[str, Any]:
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
        batch = _batch_of(step, run, journal, loader, console.progress)
    if _logged_digest(run, step) not in (None, batch.digest):
        cause = (
            f"the batch of step {step:,} cannot be formed again: its text, or the way to read it, has changed"
        )
        raise InputError(cause, "peek at a later step")
    blocks = [_decode_block(task.presenter, shard, row) for shard, row in batch.blocks]
    return {"step": step, "epoch": batch.epoch, "batch": batch.digest, "blocks": blocks}


def describe_blocks(batch: dict[str, Any]) -> str:
    blocks = "\n\n".join(
        f"===== step {batch['step']}, block {number}: {phrases.one_line(', '.join(block['sources']))} =====\n"
        f"{_describe_block(block)}"
        for number, block in enumerate(batch["blocks"], 1)
    )
    legend = f"{_LOSS_MARK.format('This')} marks the tokens that carry loss.\n\n"
    return legend + blocks if any("parts" in block for block in batch["blocks"]) else blocks


def _decode_block(presenter: Presenter, shard: Shard, row: int) -> dict[str, Any]:
    block = block_at(shard.arrays, row)
    tokens = block["tokens"][: block.get("lengths")].tolist()
    text = presenter.spec.tokenizer.decode(tokens)
    details = presenter.describe_block(block)
    return {"tokens": tokens, "text": text, "sources": shard.sources_of(row), **details}


def _describe_block(block: dict[str, Any]) -> str:
    parts = [(_LOSS_MARK if part["loss"] else "{}").format(part["text"]) for part in block.get("parts", ())]
    targets = [
        f"\n{name}: {'(none in this block)' if block[name] is None else block[name]}"
        for name in ("label", "answer")
        if name in block
    ]
    return "".join([*(parts or [block["text"]]), *targets])


def _logged_digest(run: RunDirectory, step: int) -> str | None:
    last = RecordFile(run.metrics).last_logged(step)
    return last["batch"] if last and last["step"] == step else None


def _batch_of(
    step: int, run: RunDirectory, journal: Journal, loader: DataLoader, on_progress: ProgressCallback
) -> Batch:
    """Replays the loader from the last logged step before `step`, so that little of the corpus is read."""
    done, position = Progress(), Position()
    if record := RecordFile(run.metrics).last_logged(step - 1):
        done = Progress(record["step"], record["tokens"], record["epoch"])
        position = Position.parse(record["position"])
    if step <= journal.planned_after:
        raise InputError(
            f"step {step:,} was over the corpus as it was before `resume --replan`",
            f"peek at step {journal.planned_after + 1:,} or later",
        )
    first = done.step
    while schedule.fraction_done(done, config := journal.config_after(done.step)) < 1:
        start = next_position(position, loader.plan, done.epoch, journal.rollbacks)
        if must_wait(start, loader, config, journal):
            raise InputError(
                f"the text for step {step:,} has not arrived yet", f"peek at a step from 1 to {done.step:,}"
            )
        batch = loader.batch_at(start, config.train.batch_size)
        done, position = done.after(batch), batch.end
        if done.step == step:
            return batch
        on_progress(f"finding step {step:,}", (done.step - first) / (step - first))
    raise InputError(f"{run.path} has no step {step:,}", f"its steps go from 1 to {done.step:,}")
