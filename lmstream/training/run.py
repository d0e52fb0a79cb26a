"""Trains an open run to its end: builds the trainer, rolls back after a divergence, and exports the model."""

import gc
import hashlib
from dataclasses import replace
from functools import partial

from lmstream.base import disk
from lmstream.base.errors import DivergenceError, DoesNotFitError, InputError, UnrecoverableError
from lmstream.data.corpora import Corpora
from lmstream.data.files.plan import new_plan
from lmstream.data.following.known_files import Changes
from lmstream.engine.device.host_memory import free_unused_memory
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.model.weights import stored_parameters
from lmstream.engine.tasks.task import Task
from lmstream.run.checkpoint_store import find_damage
from lmstream.run.journal import Journal
from lmstream.run.records import RecordFile
from lmstream.run.request import ResolvedRequest
from lmstream.training.evaluation.quiz.questions import keep_quiz
from lmstream.training.export.card import ModelCard
from lmstream.training.export.choice import step_to_export
from lmstream.training.export.user_files import keep_user_files
from lmstream.training.loop.rollback import Divergence, roll_back
from lmstream.training.scored_export import ScoredExport, score_checkpoint
from lmstream.training.start.build import build_trainer
from lmstream.training.start.context import RunContext


def run_training(context: RunContext, is_trial: bool = False) -> None:
    """Trains to the end, then exports. After a rollback it builds the trainer again, as a restart would."""
    context.live.reporter.on_write_error = lambda error: context.make_room() if disk.is_full(error) else None
    context.live.folder.on_move.append(context.store.follow_rename)
    if context.request.config.data.follow and not context.corpora.is_stored:
        context.corpora = _as_rank_0_found_it(context.corpora, context.dist)
    _check_same_corpus(context.corpora, context.dist)
    if quiz := context.request.config.eval.quiz:
        with context.dist.sync_errors():
            if context.dist.is_main:
                keep_quiz(quiz, context.run, context.live.reporter.warn)
    while True:
        try:
            with build_trainer(context) as trainer:
                try:
                    trainer.train()
                    task, step = trainer.engine.task, trainer.state.step
                finally:
                    del trainer  # the model must be freed before the next one is loaded
            break
        except DivergenceError as error:
            [divergence] = error.args
            if is_trial:
                raise UnrecoverableError(f"at step {divergence.step:,} {divergence.symptom}") from None
        except DoesNotFitError as error:
            from lmstream.engine.planning.report import append_plan  # which few starts need to import

            # Every process plans, so that none ends long before the one that prints the error.
            append_plan(error, context.request.config, context.dist.world_size)
            raise
        gc.collect()
        _roll_back(context, divergence)
        context.request = ResolvedRequest(context.journal.config)
    free_unused_memory()
    if context.dist.is_main and not is_trial:
        _export(context, task, _choose_step(context, step))


def _as_rank_0_found_it(corpora: Corpora, dist: DistContext) -> Corpora:
    """A followed corpus may grow between the listings of two processes."""
    if dist.world_size == 1:
        return corpora
    listings = dist.run_on_main(lambda: [Changes(corpus.plan.files).stored() for corpus in corpora.train])
    plans = (new_plan(Changes.parse(**listing).added) for listing in listings)
    return replace(
        corpora, train=[replace(each, plan=plan) for each, plan in zip(corpora.train, plans, strict=True)]
    )


def _check_same_corpus(corpora: Corpora, dist: DistContext) -> None:
    if dist.world_size == 1:
        return
    listing = [(file.name, file.size) for corpus in corpora.train for file in corpus.plan.files]
    digests = dist.all_gather(hashlib.sha256(repr(listing).encode()).hexdigest(), "the corpus")
    if other := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None):
        raise InputError(
            f"process {other} finds other files in data.train than process 0 does",
            "give every machine the same corpus, at the same path",
        )


def _roll_back(context: RunContext, divergence: Divergence) -> None:
    def on_main() -> str:
        roll_back(divergence, context.store, context.journal, context.live.reporter)
        return context.journal.text()

    text = context.dist.run_on_main(on_main)
    if not context.dist.is_main:
        context.journal = Journal(context.run, text)


def _choose_step(context: RunContext, last: int) -> int:
    journal = context.journal
    reporter = context.live.reporter
    evaluations = RecordFile(context.run.metrics).of_kind("eval")
    since = journal.corpus_changed_after
    on_progress = partial(_show_export, context)
    score = partial(score_checkpoint, context.run, context.store, warn=reporter.warn, on_progress=on_progress)
    policy = journal.config.checkpoint.export
    step = step_to_export(policy, last, context.store.steps(), evaluations, since, score)
    if step == last:
        return last
    if damage := find_damage(context.store.path(step)):
        reporter.warn(f"model/ gets the last step, as the best, step {step:,}, is damaged: {damage}")
        return last
    reporter.info(
        f"model/ gets step {step:,}, whose evaluation was better than that of the last step, {last:,};"
        " `lmstream export --last` writes that one"
    )
    return step


def _show_export(context: RunContext, activity: str, fraction: float) -> None:
    context.live.reporter.keep_alive()  # not `progress`, which would give up the export for a stop
    context.live.reporter.console.progress(activity, fraction)


def _export(context: RunContext, task: Task, step: int) -> None:
    """Exports from a checkpoint, which holds the whole model even after FSDP or LoRA."""
    run, reporter, checkpoint = context.run, context.live.reporter, context.store.path(step)
    reporter.set_state("saving", "writing the finished model")
    task = task.with_weights(task.spec.saved_in(checkpoint))
    if disk.free_bytes(run.path) < 8 * stored_parameters(task.spec):
        context.make_room()
    context.live.folder.check()  # if the run was renamed, the export would create the old folder again
    on_progress = partial(_show_export, context)
    card = ModelCard(run, reporter.status, step, run.path.name)
    add_files = partial(keep_user_files, run.model, info=reporter.warn)
    export = ScoredExport(
        task, card, reporter.info, reporter.warn, on_progress, reporter.keep_alive, add_files
    )
    export.write(run.model)
    reporter.status.model_step = step
