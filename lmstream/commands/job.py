"""Builds the parts of a run, from a checkpoint or from the base model, and hands them to the loop."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lmstream import phrases
from lmstream.checkpoint.parts import Stateful, restore_parts
from lmstream.checkpoint.store import CheckpointStore, read_state
from lmstream.cluster.device import Device, is_out_of_memory
from lmstream.commands import settle
from lmstream.commands.corpora import Corpora, check_tokenizer
from lmstream.commands.export import write_export
from lmstream.commands.pipeline import draw_evaluation_set, make_task, open_builder
from lmstream.commands.summary import cautions, summarize
from lmstream.config import dotted
from lmstream.config.schema import Config, settled
from lmstream.errors import InputError
from lmstream.evaluation.heldout import EvaluationSet
from lmstream.model.blueprint import Blueprint, load_blueprint, quieten_libraries
from lmstream.model.weights import stored_dtype
from lmstream.run.directory import RunDirectory
from lmstream.run.history import History
from lmstream.run.journal import Journal
from lmstream.run.monitor import Monitor
from lmstream.stream.batches import BatchStream
from lmstream.stream.builder import ShardBuilder
from lmstream.stream.order import windows_of
from lmstream.stream.survey import read_opening
from lmstream.tasks.engine import Engine
from lmstream.tasks.task import Task
from lmstream.training import loop, schedule, sizing
from lmstream.training.cadence import Cadence, Cadences
from lmstream.training.examiner import Examiner
from lmstream.training.learner import Learner
from lmstream.training.optimizer import Optimizer
from lmstream.training.recorder import Recorder
from lmstream.training.saver import Saver


@dataclass
class Job:
    run: RunDirectory
    journal: Journal
    config: Config  # with the changes applied; its `auto`s are settled as the parts are built
    changes: Collection[str]
    corpora: Corpora
    monitor: Monitor

    def train(self, on_recorded: Callable[[], None]) -> None:
        """`on_recorded` is called once the journal holds the settings."""
        run, monitor = self.run, self.monitor
        automatic = settle.left_to_lmstream(self.config, self.journal, self.changes)
        device = self._choose_device()
        store = CheckpointStore(run.checkpoints)
        checkpoint = self._find_checkpoint(store)
        blueprint, task = self._load_blueprint(checkpoint)
        base_dtype = read_state(checkpoint)["base_dtype"] if checkpoint else stored_dtype(blueprint)
        with (
            open_builder(self.corpora.train, task, self.config.data, monitor.watch) as builder,
            self._explaining_memory(),
        ):
            if not checkpoint:  # tokenizing goes on while the weights load
                builder.request(windows_of(builder.plan, self.config.seed, 0)[0])
            with monitor.signals.at_once():
                engine = Engine.load(blueprint, task, device, self.config.model.dropout)
            evaluation_set = self._evaluation_set(builder, blueprint, task)
            batches = BatchStream(builder, self.config.seed, evaluation_set.held_out)
            optimizer = Optimizer(engine.model, device)
            learner = Learner(engine, optimizer, self.journal, monitor.watch)
            parts: dict[str, Stateful] = {"learner": learner, "optimizer": optimizer, "stream": batches}
            if checkpoint:
                restore_parts(checkpoint, parts)
            step = learner.done.step
            steps = self._settle_sizes(engine, batches, learner)
            self._record(step, automatic, device)
            on_recorded()
            history = History(run, step)
            self._announce(engine, batches, learner, evaluation_set, steps)
            monitor.update(evaluation=history.last.get("eval"))
            recorder = Recorder(learner, batches, history, monitor)
            examiner = Examiner(engine, evaluation_set, self.config, history, monitor)
            saver = Saver(
                store, self.config.checkpoint.keep, engine, blueprint, base_dtype, parts, history, monitor
            )
            monitor.enter("training")
            loop.train(
                learner, batches, recorder, examiner, saver, self._cadences(step, history, evaluation_set)
            )
            monitor.enter("saving", "writing the finished model")
            write_export(engine.model, blueprint, base_dtype, run.model)

    def _choose_device(self) -> Device:
        config = settle.reopen_for_hardware(self.config, self.journal, self.changes)
        device = Device.choose(config.train.device, config.train.precision)
        device.set_up(config.train.deterministic)
        self.config = settle.settle_for_device(config, device)
        return device

    def _find_checkpoint(self, store: CheckpointStore) -> Path | None:
        monitor = self.monitor
        monitor.signals.check()
        monitor.enter("starting", "verifying checkpoints")
        step = store.newest_good(monitor.warn)
        if step is None:
            if monitor.status.checkpoint:
                raise InputError(
                    f"the checkpoints of {self.run.path} are gone; it was at step {monitor.status.step:,}",
                    "restore one from a copy, or start again from the base model in a new `run`",
                )
            monitor.update(loss=None, lr=None)
            return None
        store.set_aside_after(step)
        monitor.update(checkpoint=str(store.path(step)))
        return store.path(step)

    def _load_blueprint(self, checkpoint: Path | None) -> tuple[Blueprint, Task]:
        name = str(checkpoint or self.config.model.name)
        self.monitor.enter("starting", "loading the model")
        self.monitor.say(f"loading {name}")
        quieten_libraries(download_bars=self.monitor.console.is_terminal)
        with self.monitor.signals.at_once():
            blueprint = load_blueprint(name)
        if self.journal.begun:
            check_tokenizer(self.run, blueprint.tokenizer.fingerprint)
        task = make_task(self.config, blueprint)
        self.config = dotted.changed(self.config, {"data.block_size": task.block_size})
        return blueprint, task

    def _evaluation_set(self, builder: ShardBuilder, blueprint: Blueprint, task: Task) -> EvaluationSet:
        if self.journal.begun:
            return EvaluationSet.read(self.run.evaluation_set)
        train, own = self.corpora.train, self.corpora.eval
        read_opening(builder, self.config.seed, train.name)  # refuses a corpus that gives no block
        drawn, warnings = draw_evaluation_set(own or train, task, self.config, self.monitor.watch)
        if own and own.shares_files_with(train):
            warnings.append(
                "data.eval shares files with data.train, so evaluation is on text that is trained on"
            )
        for warning in warnings:
            self.monitor.warn(warning)
        drawn.write(self.run.evaluation_set)
        self.corpora.store(self.run, blueprint.tokenizer.fingerprint)
        return drawn

    def _settle_sizes(self, engine: Engine, batches: BatchStream, learner: Learner) -> int:
        """Returns the expected number of steps."""
        settings = self.config.train
        steps = schedule.expected_steps(
            settings, batches.blocks_an_epoch(learner.position), engine.task.block_size
        )
        if settings.warmup_steps == "auto":
            self.config = dotted.changed(
                self.config, {"train.warmup_steps": schedule.automatic_warmup(steps)}
            )
        if settings.micro_batch == "auto":
            block = batches.batch_at(learner.position, 1).arrays
            fitting = sizing.fit_micro_batch(engine, block, settings.batch_size, self.monitor.watch)
            self.config = dotted.changed(self.config, {"train.micro_batch": fitting})
        return steps

    def _record(self, step: int, automatic: list[str], device: Device) -> None:
        before = self.journal.config if self.journal.begun else self.config
        self.journal.record(step, self.config, automatic, device.hardware)
        old = dotted.settings_of(before)
        for key, value in dotted.differences(before, self.config).items():
            self.monitor.say(
                f"after step {step:,}, {key} changes from {dotted.shown(old[key])} to {dotted.shown(value)}"
            )

    def _announce(
        self,
        engine: Engine,
        batches: BatchStream,
        learner: Learner,
        evaluation_set: EvaluationSet,
        steps: int,
    ) -> None:
        monitor, settings, block_size = self.monitor, self.config.train, engine.task.block_size
        speed = monitor.status.tokens_per_second
        if not speed:
            block = batches.batch_at(learner.position, 1).arrays
            micro_batch = min(settled(settings.micro_batch), settings.batch_size)
            speed = block_size / sizing.seconds_a_block(engine, block, micro_batch, monitor.watch)
        seconds = steps * (1 - learner.progress) * settings.batch_size * block_size / speed
        monitor.update(eta_seconds=seconds)
        monitor.say(
            summarize(self.run, self.config, engine, self.corpora.train, evaluation_set, steps, seconds)
        )
        for warning in [
            *self.corpora.train.warnings(),
            *cautions(self.config, engine.device, evaluation_set),
        ]:
            monitor.warn(warning)

    def _cadences(self, step: int, history: History, evaluation_set: EvaluationSet) -> Cadences:
        config, clock = self.config, time.monotonic
        evaluated, sampled = history.last.get("eval", {}), history.last.get("sample", {})
        return Cadences(
            log=Cadence(config.log.every, clock, step),
            evaluation=Cadence(
                config.eval.every if evaluation_set else "off",
                clock,
                evaluated.get("step"),
                evaluated.get("seconds", 0),
            ),
            sample=Cadence(config.sample.every, clock, sampled.get("step")),
            checkpoint=Cadence(config.checkpoint.every, clock, step),
        )

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            micro_batch = self.config.train.micro_batch
            smaller = isinstance(micro_batch, int) and micro_batch > 1
            raise InputError(
                f"out of memory on {self.config.train.device}: {phrases.first_line(error)}",
                f"resume with train.micro_batch={settled(micro_batch) // 2}"
                if smaller
                else "start a new run with a lower data.block_size or a smaller model",
            ) from error
