"""Builds the parts of a run, from a checkpoint or from the base model, and hands them to the loop."""

import gc
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lmstream import disk, phrases
from lmstream.checkpoint.checkpointer import Saver
from lmstream.checkpoint.contents import Stateful, restore_parts, write_base
from lmstream.checkpoint.store import CheckpointStore, Retention, find_damage, read_state
from lmstream.checkpoint.writer import Snapshot, Writer
from lmstream.commands.cache import open_cache
from lmstream.commands.export import write_export
from lmstream.config.schema import Config
from lmstream.data.corpora import Corpora, check_tokenizer
from lmstream.data.loader import BatchStream
from lmstream.device.device import Device, NoDeviceError
from lmstream.distributed.context import Cluster
from lmstream.engine.build import Assembly, blueprint_for
from lmstream.engine.engine import Engine
from lmstream.errors import InputError, LmstreamError
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.launch.changes import Orders, left_to_lmstream
from lmstream.launch.lifecycle import note_metrics_gaps
from lmstream.model.load_errors import quieten_libraries
from lmstream.model.spec import Blueprint
from lmstream.model.weights import stored_dtype
from lmstream.run.directory import NOWHERE, RunDirectory
from lmstream.run.journal import Entry, Journal
from lmstream.run.metrics_log import History
from lmstream.run.reporter import Monitor
from lmstream.tasks.build import settle_task
from lmstream.tasks.task import Task
from lmstream.training import auto_settings, recovery
from lmstream.training.cadence import Cadences
from lmstream.training.data_pipeline import Pipeline
from lmstream.training.divergence import Diagnosis, DivergedError, Doctor
from lmstream.training.estimate import Workload
from lmstream.training.eval_runner import Examiner
from lmstream.training.metrics import Recorder
from lmstream.training.oom_retry import Shrinker
from lmstream.training.optimizer import Optimizer
from lmstream.training.preflight import Announcement
from lmstream.training.state import Learner
from lmstream.training.trainer import Loop
from lmstream.training.unfreezing import Unfreezer


@dataclass
class Job:
    """Every process builds the same parts. Only the leader writes to the run."""

    run: RunDirectory
    journal: Journal
    orders: Orders
    corpora: Corpora
    monitor: Monitor
    cluster: Cluster
    config: Config = field(init=False)  # its `auto`s are settled as the parts are built
    store: CheckpointStore = field(init=False)

    def train(self) -> None:
        """After a rollback, the parts are built again just as they are after a restart."""
        self.monitor.on_write_error = lambda error: self._make_room() if disk.is_full(error) else None
        self.store = CheckpointStore(self.run.checkpoints)
        self.monitor.folder.on_move.append(self.store.move_into)
        self._check_all_have_the_corpus()
        while True:
            try:
                task, step = self._train_from_checkpoint()
                break
            except DivergedError as error:
                diagnosis = error.diagnosis
            gc.collect()  # frees the diverged model
            self.journal.entries = self.cluster.by_leader(partial(self._roll_back, diagnosis))
            self.orders = Orders(self.journal.config)
        gc.collect()
        if self.cluster.leads:
            self._export(task, step)

    def _train_from_checkpoint(self) -> tuple[Task, int]:
        """Returns the task, and the last step."""
        monitor = self.monitor
        self.config = self.orders.config
        automatic = self._left_to_lmstream()
        device = self._choose_device()
        monitor.signals.check()
        monitor.enter("starting", "verifying checkpoints")
        chosen = self.cluster.by_leader(self._choose_checkpoint)
        checkpoint = self.run.checkpoints / chosen if chosen else None
        task = self._settle_task(checkpoint)
        assembly = Assembly(self.config, task, device, self.cluster, checkpoint)
        with Pipeline.open(self.corpora, task, self.config, monitor.watch, monitor.stand_by) as pipeline:
            if not checkpoint:  # tokenizing goes on while the weights load
                pipeline.start_on_the_opening()
            with monitor.signals.at_once():
                model = assembly.load_model()
            evaluation_set = self._evaluation_set(pipeline, task.blueprint)
            batches = pipeline.batches(evaluation_set)
            engine = assembly.engine_for(
                model, batches, monitor.watch, partial(self._keep_base, task.blueprint)
            )
            return task, self._train(engine, batches, evaluation_set, checkpoint, automatic)

    def _train(
        self,
        engine: Engine,
        batches: BatchStream,
        evaluation_set: EvaluationSet,
        checkpoint: Path | None,
        automatic: list[str],
    ) -> int:
        journal, monitor, blueprint = self.journal, self.monitor, engine.task.blueprint
        optimizer = Optimizer(engine, self.config.train.optimizer, self.config.train.epsilon)
        learner = Learner(engine, optimizer, journal, self.corpora.number, monitor.watch)
        unfreezer = Unfreezer(engine, optimizer, journal, monitor)
        parts: dict[str, Stateful] = {"learner": learner, "stream": batches, "unfreezer": unfreezer}
        restore_parts(checkpoint, parts)
        workload = Workload.of(self.config, engine.task, batches, learner.upcoming, len(evaluation_set))
        announcement = Announcement(
            self.run, journal, self.orders, monitor, engine, learner, evaluation_set, workload
        )
        with engine.device.guarding_memory(), engine.device.naming_other_programs():
            speed = announcement.known_speed()
            self.config, forecast = announcement.settle(self.config, automatic)
            self._adopt_new_plan(blueprint, learner.done.step)
            announcement.tell(self.config, forecast, self.corpora.train, timed=bool(speed))
            tell_times = partial(announcement.tell_times, self.config, forecast)
            if speed:
                tell_times(speed)
            # Only now does the optimizer take its memory, so a run that cannot fit has said why.
            unfreezer.apply(learner.done.step)
            restore_parts(checkpoint, {"optimizer": optimizer})
            base_dtype = read_state(checkpoint)["base_dtype"] if checkpoint else stored_dtype(blueprint)
            snapshot = Snapshot(engine, self.run.base, base_dtype, parts | {"optimizer": optimizer}, journal)
            self._loop(snapshot, batches, learner, unfreezer, evaluation_set, None if speed else tell_times)
        return learner.done.step

    def _loop(
        self,
        snapshot: Snapshot,
        batches: BatchStream,
        learner: Learner,
        unfreezer: Unfreezer,
        evaluation_set: EvaluationSet,
        on_speed: Callable[[float], None] | None,
    ) -> None:
        engine, monitor, cluster, step = snapshot.engine, self.monitor, self.cluster, learner.done.step
        history = History(self.run if cluster.leads else NOWHERE, step, monitor.scribe)
        note_metrics_gaps(self.run if cluster.leads else NOWHERE, step, monitor)
        writer = Writer(self.store, snapshot, history, self._make_room, monitor.advance)
        doctor, saving = Doctor(learner, engine, batches, monitor), self.config.checkpoint
        retention = Retention(saving.keep, saving.milestones)
        saver = Saver(
            self.store, retention, saving.background, writer, learner, doctor, history, monitor, cluster
        )
        shrinker = Shrinker(learner, engine, self.journal, monitor, saver)
        recorder = Recorder(learner, engine, batches, history, monitor, on_speed)
        examiner = Examiner(engine, evaluation_set, self.journal, shrinker, history, monitor)
        last = cluster.from_leader(history.last)
        when = Cadences.resumed(self.config, step, last, bool(evaluation_set), cluster.clock)
        monitor.enter("training")
        loop = Loop(learner, batches, shrinker, unfreezer, doctor, recorder, examiner, saver)
        loop.train(when, cluster, monitor.signals)

    def _export(self, task: Task, step: int) -> None:
        """From the last checkpoint, which is whole however the model was spread or adapted."""
        self.monitor.enter("saving", "writing the finished model")
        checkpoint = self.store.path(step)
        task = replace(task, blueprint=task.blueprint.saved_in(checkpoint))
        model = task.load()
        if disk.free_bytes(self.run.path) < 8 * model.num_parameters():
            self._make_room()
        dtype, monitor = read_state(checkpoint)["base_dtype"], self.monitor
        monitor.folder.check()  # or the export would make the old folder again
        written = write_export(model, task.blueprint, dtype, self.run.model, task.stop_ids, monitor.advance)
        written.tell(self.config, monitor.say, monitor.warn)
        self.monitor.update(model_step=step)

    def _check_all_have_the_corpus(self) -> None:
        if self.cluster.size == 1:
            return
        listing = [(file.name, file.size) for corpus in self.corpora.train for file in corpus.plan.files]
        digests = self.cluster.gather(hashlib.sha256(repr(listing).encode()).hexdigest(), "the corpus")
        if other := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None):
            raise InputError(
                f"process {other} finds other files in data.train than process 0 does",
                "give every machine the same corpus, at the same path",
            )

    def _left_to_lmstream(self) -> list[str]:
        automatic = left_to_lmstream(self.config, self.journal, self.orders.changed)
        if "train.processes" in automatic or self.config.train.processes == self.cluster.size:
            return automatic
        self.monitor.warn(
            f"the launcher decides: train.processes is {self.cluster.size}, not {self.config.train.processes}"
        )
        return [*automatic, "train.processes"]

    def _choose_device(self) -> Device:
        with self._expecting_its_gpus():
            config = auto_settings.reopen_for_hardware(
                self.config, self.journal, self.orders.changed, self.cluster
            )
            device = Device.choose(config.train.device, config.train.precision, self.cluster)
            if device.is_cpu and self.config.train.device not in ("cpu", "auto"):
                raise NoDeviceError(f"torch {torch.__version__} finds no GPU")
        device.set_up(config.train.deterministic, config.train.tf32)
        device.connect(self.cluster)
        self.config = auto_settings.settle_for_device(config, device)
        return device

    @contextmanager
    def _expecting_its_gpus(self) -> Iterator[None]:
        """A GPU that has gone is no mistake in the settings: after a reboot, the driver may be late."""
        try:
            yield
        except NoDeviceError as error:
            if not self.journal.begun or {"train.device", "train.processes"} & set(self.orders.changed):
                raise
            lost = LmstreamError(
                f"the run trained on {self.config.train.device}, but {phrases.first_line(error)}",
                "check the driver with nvidia-smi, and start again",
                "or resume on other devices, as with train.device=cpu or train.processes=auto",
            )
            self.monitor.stand_by("device", phrases.first_line(lost), alert="lost GPU")
            raise lost from error

    def _choose_checkpoint(self) -> str | None:
        checkpoint = recovery.choose_checkpoint(self.store, self.journal, self.monitor)
        if checkpoint and self.config.lora.rank and (damage := find_damage(self.run.base)):
            raise InputError(
                f"the base model in {self.run.base} is damaged: {damage}", "restore it from a copy"
            )
        return checkpoint.name if checkpoint else None

    def _roll_back(self, diagnosis: Diagnosis) -> list[Entry]:
        recovery.roll_back(diagnosis, self.store, self.journal, self.monitor)
        return self.journal.entries

    def _settle_task(self, checkpoint: Path | None) -> Task:
        self.monitor.enter("starting", "loading the model")
        self.monitor.say(f"loading {checkpoint or self.config.model.name}")
        quieten_libraries(download_bars=self.monitor.console.is_terminal)
        with self.monitor.signals.at_once():
            blueprint = blueprint_for(self.config, checkpoint)
        if self.journal.begun:
            check_tokenizer(self.run, blueprint.tokenizer.fingerprint)
        self.config, task = settle_task(self.config, blueprint, self.corpora.train, self.monitor.watch)
        return task

    def _evaluation_set(self, pipeline: Pipeline, blueprint: Blueprint) -> EvaluationSet:
        if self.journal.begun:
            if not self.corpora.is_stored:
                pipeline.read_openings()
            return EvaluationSet.read(self.run.evaluation_set)
        drawn = pipeline.first_evaluation_set()
        if self.cluster.leads:
            drawn.write(self.run.evaluation_set)
        self._store_plan(blueprint)
        return drawn

    def _adopt_new_plan(self, blueprint: Blueprint, step: int) -> None:
        if not self.corpora.is_stored:
            # The journal first: a start that finds it ahead of plan.json plans anew by itself.
            self.journal.add("plan", step, number=self.corpora.number)
            self._store_plan(blueprint)
            self.monitor.say(f"after step {step:,}, a fresh pass begins over the corpus as it is now")

    def _store_plan(self, blueprint: Blueprint) -> None:
        if self.cluster.leads:
            self.corpora.store(self.run, blueprint.tokenizer.fingerprint)
        self.corpora = replace(self.corpora, is_stored=True)

    def _keep_base(self, blueprint: Blueprint, model: Any) -> None:
        if self.cluster.leads:
            self.monitor.enter("starting", "storing the base model")
            write_base(model, blueprint, self.run.base)

    def _make_room(self) -> None:
        cache = open_cache(self.config.data)
        if disk.same_volume(cache.folder, self.run.path) and cache.clear():
            self.monitor.warn(
                f"the disk is full, so the shard cache {cache.folder} was emptied", topic="room"
            )
