"""Builds the parts of a run, from a checkpoint or from the base model, and hands them to the loop."""

import gc
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from lmstream import disk
from lmstream.checkpoint.parts import Stateful, restore_parts
from lmstream.checkpoint.store import CheckpointStore, Retention, read_state
from lmstream.cluster.device import Device
from lmstream.commands import settle
from lmstream.commands.cache import open_cache
from lmstream.commands.changes import Orders, write_request
from lmstream.commands.corpora import Corpora, check_tokenizer
from lmstream.commands.export import write_export
from lmstream.commands.forecast import obstacles, size_up
from lmstream.commands.pipeline import Pipeline
from lmstream.commands.summary import (
    cautions,
    describe_length,
    describe_plan,
    describe_watching,
    seconds_left,
)
from lmstream.commands.tasks import settle_task
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.evaluation.heldout import EvaluationSet
from lmstream.model.blueprint import Blueprint, load_blueprint, quieten_libraries
from lmstream.model.weights import stored_dtype
from lmstream.run.directory import RunDirectory
from lmstream.run.history import History
from lmstream.run.journal import Journal
from lmstream.run.monitor import Monitor
from lmstream.run.report import table
from lmstream.stream.batches import BatchStream
from lmstream.tasks.engine import Engine
from lmstream.tasks.task import Task
from lmstream.training import loop, recovery
from lmstream.training.cadence import Cadences
from lmstream.training.doctor import DivergedError, Doctor
from lmstream.training.examiner import Examiner
from lmstream.training.learner import Learner
from lmstream.training.optimizer import Optimizer
from lmstream.training.recorder import Recorder
from lmstream.training.saver import Saver
from lmstream.training.shrinker import Shrinker
from lmstream.training.snapshot import Snapshot

_LENGTHS = {"train.epochs", "train.steps", "train.tokens"}
# A process cannot change these as it goes, so from an older checkpoint they take effect early.
_SET_AT_THE_START = ("train.device", "train.precision", "train.deterministic")


@dataclass
class Job:
    run: RunDirectory
    journal: Journal
    orders: Orders
    corpora: Corpora
    monitor: Monitor
    config: Config = field(init=False)  # its `auto`s are settled as the parts are built

    def train(self) -> None:
        """After a rollback, the parts are built again just as they are after a restart."""
        self.monitor.on_write_error = lambda error: self._make_room() if disk.is_full(error) else None
        store = CheckpointStore(self.run.checkpoints)
        while True:
            try:
                return self._train_from_checkpoint(store)
            except DivergedError as error:
                diagnosis = error.diagnosis
            gc.collect()  # frees the diverged model
            recovery.roll_back(diagnosis, store, self.journal, self.monitor)
            self.orders = Orders(self.journal.config)

    def _train_from_checkpoint(self, store: CheckpointStore) -> None:
        monitor, journal = self.monitor, self.journal
        self.config = self.orders.config
        automatic = settle.left_to_lmstream(self.config, journal, self.orders.changed)
        device = self._choose_device()
        monitor.signals.check()
        monitor.enter("starting", "verifying checkpoints")
        checkpoint = recovery.choose_checkpoint(store, journal, monitor)
        blueprint, task = self._load_blueprint(checkpoint)
        with Pipeline.open(self.corpora, task, self.config, monitor.watch, monitor.stand_by) as pipeline:
            if not checkpoint:  # tokenizing goes on while the weights load
                pipeline.start_on_the_opening()
            with device.fitting(self.config.model.name), monitor.signals.at_once():
                engine = Engine.of(
                    task.load(self.config.model.dropout, new_head=not checkpoint), task, device
                )
                optimizer = Optimizer(engine.model, device)
            evaluation_set = self._evaluation_set(pipeline, blueprint)
            batches = pipeline.batches(evaluation_set)
            learner = Learner(engine, optimizer, journal, self.corpora.number, monitor.watch)
            parts: dict[str, Stateful] = {"learner": learner, "optimizer": optimizer, "stream": batches}
            if checkpoint:
                restore_parts(checkpoint, parts)
            base_dtype = read_state(checkpoint)["base_dtype"] if checkpoint else stored_dtype(blueprint)
            snapshot = Snapshot(engine, blueprint, base_dtype, parts, journal)
            with device.guarding_memory():
                self._settle_and_announce(snapshot, batches, learner, evaluation_set, automatic, store)
                self._loop(snapshot, batches, learner, evaluation_set, store)
        monitor.enter("saving", "writing the finished model")
        if disk.free_bytes(self.run.path) < snapshot.size:
            self._make_room()
        write_export(engine.model, blueprint, base_dtype, self.run.model)
        monitor.update(model_step=learner.done.step)

    def _loop(
        self,
        snapshot: Snapshot,
        batches: BatchStream,
        learner: Learner,
        evaluation_set: EvaluationSet,
        store: CheckpointStore,
    ) -> None:
        engine, config, monitor, step = snapshot.engine, self.config, self.monitor, learner.done.step
        history = History(self.run, step, monitor.scribe)
        shrinker = Shrinker(learner, engine, self.journal, monitor)
        doctor = Doctor(learner, engine, batches, monitor.watch)
        recorder = Recorder(learner, batches, history, monitor)
        examiner = Examiner(engine, evaluation_set, self.journal, shrinker, history, monitor)
        retention = Retention(config.checkpoint.keep, config.checkpoint.milestones)
        saver = Saver(store, retention, snapshot, learner, doctor, history, monitor, self._make_room)
        when = Cadences.resumed(config, step, history.last, bool(evaluation_set), time.monotonic)
        monitor.enter("training")
        loop.train(learner, batches, shrinker, doctor, recorder, examiner, saver, when)

    def _choose_device(self) -> Device:
        config = settle.reopen_for_hardware(self.config, self.journal, self.orders.changed)
        device = Device.choose(config.train.device, config.train.precision)
        if device.is_cpu and self.config.train.device not in ("cpu", "auto"):
            lost = f"the run trained on {self.config.train.device}, which is not here: it goes on on the CPU"
            self.monitor.stand_by("device", lost, alert="lost GPU")
        device.set_up(config.train.deterministic, config.train.tf32)
        self.config = settle.settle_for_device(config, device)
        return device

    def _load_blueprint(self, checkpoint: Path | None) -> tuple[Blueprint, Task]:
        name = str(checkpoint or self.config.model.name)
        self.monitor.enter("starting", "loading the model")
        self.monitor.say(f"loading {name}")
        quieten_libraries(download_bars=self.monitor.console.is_terminal)
        with self.monitor.signals.at_once():
            blueprint = load_blueprint(name)
        if self.journal.begun:
            check_tokenizer(self.run, blueprint.tokenizer.fingerprint)
        self.config, task = settle_task(self.config, blueprint, self.corpora.train, self.monitor.watch)
        return blueprint, task

    def _evaluation_set(self, pipeline: Pipeline, blueprint: Blueprint) -> EvaluationSet:
        if self.journal.begun:
            if not self.corpora.is_stored:
                pipeline.read_openings()
            return EvaluationSet.read(self.run.evaluation_set)
        drawn = pipeline.first_evaluation_set()
        drawn.write(self.run.evaluation_set)
        self._store_plan(blueprint)
        return drawn

    def _store_plan(self, blueprint: Blueprint) -> None:
        self.corpora.store(self.run, blueprint.tokenizer.fingerprint)
        self.corpora = replace(self.corpora, is_stored=True)

    def _settle_and_announce(
        self,
        snapshot: Snapshot,
        batches: BatchStream,
        learner: Learner,
        evaluation_set: EvaluationSet,
        automatic: list[str],
        store: CheckpointStore,
    ) -> None:
        engine, monitor, corpus = snapshot.engine, self.monitor, self.corpora.train
        speed = monitor.status.tokens_per_second if engine.device.hardware == self.journal.hardware else None
        engine.checkpoint_activations(self.config.train.activation_checkpointing)
        config, forecast = size_up(
            self.config,
            engine,
            snapshot.blueprint,
            batches,
            learner.upcoming,
            len(evaluation_set),
            speed,
            monitor.watch,
        )
        self._record(config, learner.done.step, automatic, engine.device)
        if not self.corpora.is_stored:
            # The journal first: a start that finds it ahead of plan.json plans anew by itself.
            self.journal.add("plan", learner.done.step, number=self.corpora.number)
            self._store_plan(snapshot.blueprint)
            monitor.say(f"after step {learner.done.step:,}, a fresh pass begins over the corpus as it is now")
        monitor.update(eta_seconds=seconds_left(forecast, learner.progress))
        monitor.update(save_seconds=monitor.status.save_seconds or forecast.save_seconds)
        plan = describe_plan(config, engine, corpus, len(evaluation_set), forecast, learner.progress)
        monitor.say(table(*plan, *describe_watching(self.run)))
        found = cautions(config, engine.device, corpus, evaluation_set, forecast, len(store.steps()))
        if learner.progress == 1 and (self.orders.replan or _LENGTHS & set(self.orders.changed)):
            found.append(f"the run has reached its length already: {describe_length(config.train)}")
        for number, warning in enumerate([*obstacles(config, forecast), *found]):
            monitor.stand_by(f"caution {number}", warning)

    def _record(self, config: Config, step: int, automatic: list[str], device: Device) -> None:
        before = self.journal.config_after(step) if self.journal.begun else config
        self.journal.record(
            step, config, [*self.orders.named, *_SET_AT_THE_START], automatic, device.hardware
        )
        if self.orders.given:  # only now: until the journal has them, its differences must count again
            write_request(self.run, self.orders.given)
        self.config, old = config, dotted.settings_of(before)
        for key, value in dotted.differences(before, self.journal.config_after(step)).items():
            change = f"from {dotted.shown(old[key])} to {dotted.shown(value)}"
            self.monitor.say(f"after step {step:,}, {key} changes {change}")

    def _make_room(self) -> None:
        cache = open_cache(self.config.data)
        if disk.same_volume(cache.folder, self.run.path) and cache.clear():
            self.monitor.warn(
                f"the disk is full, so the shard cache {cache.folder} was emptied", topic="room"
            )
