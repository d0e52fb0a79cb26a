"""Builds the parts of a run, from a checkpoint or from the base model, and hands them to the loop."""

import gc
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from lmstream import disk, phrases
from lmstream.checkpoint.checkpointer import Checkpointer
from lmstream.checkpoint.contents import Stateful, restore_parts, write_base
from lmstream.checkpoint.store import CheckpointStore, Retention, find_damage, read_state
from lmstream.checkpoint.writer import AsyncCheckpointWriter, Snapshot
from lmstream.commands.export import write_export
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.data.cache import open_cache
from lmstream.data.corpora import Corpora, check_tokenizer
from lmstream.data.loader import DataLoader
from lmstream.device.device import Device, NoDeviceError
from lmstream.distributed.context import DistContext
from lmstream.engine.build import Assembly, model_spec_for
from lmstream.engine.engine import Engine
from lmstream.errors import InputError, LmstreamError
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.launch.changes import ResolvedRequest, automatic_settings
from lmstream.launch.lifecycle import note_metrics_gaps
from lmstream.model.load_errors import silence_libraries
from lmstream.model.spec import ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.model.weights import stored_dtype
from lmstream.run.directory import NULL_RUN, RunDirectory
from lmstream.run.journal import Entry, Journal
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.reporter import StatusReporter
from lmstream.tasks.build import resolve_task
from lmstream.tasks.task import Task
from lmstream.training import auto_settings, recovery
from lmstream.training.cadence import Cadences
from lmstream.training.data_pipeline import DataPipeline
from lmstream.training.divergence import Diagnosis, DivergedError, DivergenceDetector
from lmstream.training.estimate import Workload
from lmstream.training.eval_runner import EvalRunner
from lmstream.training.metrics import MetricsProcessor
from lmstream.training.oom_retry import OomRetry
from lmstream.training.optimizer import Optimizer
from lmstream.training.preflight import Announcement
from lmstream.training.state import TrainState
from lmstream.training.trainer import Trainer
from lmstream.training.unfreezing import Unfreezer


@dataclass
class Job:
    """Every process builds the same parts. Only the leader writes to the run."""

    run: RunDirectory
    journal: Journal
    orders: ResolvedRequest
    corpora: Corpora
    reporter: StatusReporter
    dist: DistContext
    config: Config = field(init=False)  # its `auto`s are settled as the parts are built
    store: CheckpointStore = field(init=False)

    def train(self) -> None:
        """After a rollback, the parts are built again just as they are after a restart."""
        self.reporter.on_write_error = lambda error: self._make_room() if disk.is_full(error) else None
        self.store = CheckpointStore(self.run.checkpoints)
        self.reporter.folder.on_move.append(self.store.move_into)
        self._check_all_have_the_corpus()
        while True:
            try:
                task, step = self._train_from_checkpoint()
                break
            except DivergedError as error:
                diagnosis = error.diagnosis
            gc.collect()  # frees the diverged model
            self.journal.entries = self.dist.run_on_main(partial(self._roll_back, diagnosis))
            self.orders = ResolvedRequest(self.journal.config)
        gc.collect()
        if self.dist.is_main:
            self._export(task, step)

    def _train_from_checkpoint(self) -> tuple[Task, int]:
        """Returns the task, and the last step."""
        reporter = self.reporter
        self.config = self.orders.config
        automatic = self._left_to_lmstream()
        device = self._choose_device()
        reporter.signals.check()
        reporter.set_state("starting", "verifying checkpoints")
        chosen = self.dist.run_on_main(self._choose_checkpoint)
        checkpoint = self.run.checkpoints / chosen if chosen else None
        task = self._settle_task(checkpoint)
        assembly = Assembly(self.config, task, device, self.dist, checkpoint)
        with DataPipeline.open(
            self.corpora, task, self.config, reporter.progress, reporter.set_warning
        ) as pipeline:
            if not checkpoint:  # tokenizing goes on while the weights load
                pipeline.prefetch_first_window()
            with reporter.signals.at_once():
                model = assembly.load_model()
            evaluation_set = self._evaluation_set(pipeline, task.spec)
            loader = pipeline.loader(evaluation_set)
            engine = assembly.engine_for(
                model, loader, reporter.progress, partial(self._keep_base, task.spec)
            )
            return task, self._train(engine, loader, evaluation_set, checkpoint, automatic)

    def _train(
        self,
        engine: Engine,
        loader: DataLoader,
        evaluation_set: EvaluationSet,
        checkpoint: Path | None,
        automatic: list[str],
    ) -> int:
        journal, reporter, spec = self.journal, self.reporter, engine.task.spec
        optimizer = Optimizer(engine, self.config.train.optimizer, self.config.train.epsilon)
        learner = TrainState(engine, optimizer, journal, self.corpora.number, reporter.progress)
        unfreezer = Unfreezer(engine, optimizer, journal, reporter)
        parts: dict[str, Stateful] = {"learner": learner, "stream": loader, "unfreezer": unfreezer}
        restore_parts(checkpoint, parts)
        workload = Workload.of(self.config, engine.task, loader, learner.upcoming, len(evaluation_set))
        announcement = Announcement(
            self.run, journal, self.orders, reporter, engine, learner, evaluation_set, workload
        )
        with engine.device.raising_on_oom(), engine.device.detecting_shared_gpu():
            speed = announcement.known_speed()
            self.config, estimate = announcement.settle(self.config, automatic)
            self._adopt_new_plan(spec, learner.done.step)
            announcement.tell(self.config, estimate, self.corpora.train, timed=bool(speed))
            tell_times = partial(announcement.tell_times, self.config, estimate)
            if speed:
                tell_times(speed)
            # Only now does the optimizer take its memory, so a run that cannot fit has said why.
            unfreezer.apply(learner.done.step)
            restore_parts(checkpoint, {"optimizer": optimizer})
            base_dtype = read_state(checkpoint)["base_dtype"] if checkpoint else stored_dtype(spec)
            snapshot = Snapshot(engine, self.run.base, base_dtype, parts | {"optimizer": optimizer}, journal)
            self._loop(snapshot, loader, learner, unfreezer, evaluation_set, None if speed else tell_times)
        return learner.done.step

    def _loop(
        self,
        snapshot: Snapshot,
        loader: DataLoader,
        learner: TrainState,
        unfreezer: Unfreezer,
        evaluation_set: EvaluationSet,
        on_speed: Callable[[float], None] | None,
    ) -> None:
        engine, reporter, dist, step = snapshot.engine, self.reporter, self.dist, learner.done.step
        metrics_log = MetricsLog(self.run if dist.is_main else NULL_RUN, step, reporter.log_writer)
        note_metrics_gaps(self.run if dist.is_main else NULL_RUN, step, reporter)
        writer = AsyncCheckpointWriter(
            self.store, snapshot, metrics_log, self._make_room, reporter.keep_alive
        )
        doctor, saving = DivergenceDetector(learner, engine, loader, reporter), self.config.checkpoint
        retention = Retention(saving.keep, saving.milestones)
        saver = Checkpointer(
            self.store, retention, saving.background, writer, learner, doctor, metrics_log, reporter, dist
        )
        shrinker = OomRetry(learner, engine, self.journal, reporter, saver)
        recorder = MetricsProcessor(learner, engine, loader, metrics_log, reporter, on_speed)
        examiner = EvalRunner(engine, evaluation_set, self.journal, shrinker, metrics_log, reporter)
        last = dist.broadcast(metrics_log.last)
        when = Cadences.resumed(self.config, step, last, bool(evaluation_set), dist.clock)
        reporter.set_state("training")
        loop = Trainer(learner, loader, shrinker, unfreezer, doctor, recorder, examiner, saver)
        loop.train(when, dist, reporter.signals)

    def _export(self, task: Task, step: int) -> None:
        """From the last checkpoint, which is whole however the model was spread or adapted."""
        self.reporter.set_state("saving", "writing the finished model")
        checkpoint = self.store.path(step)
        task = replace(task, spec=task.spec.saved_in(checkpoint))
        model = task.load()
        if disk.free_bytes(self.run.path) < 8 * model.num_parameters():
            self._make_room()
        dtype, reporter = read_state(checkpoint)["base_dtype"], self.reporter
        reporter.folder.check()  # or the export would make the old folder again
        written = write_export(model, task.spec, dtype, self.run.model, task.stop_ids, reporter.keep_alive)
        written.tell(self.config, reporter.info, reporter.warn)
        self.reporter.update(model_step=step)

    def _check_all_have_the_corpus(self) -> None:
        if self.dist.world_size == 1:
            return
        listing = [(file.name, file.size) for corpus in self.corpora.train for file in corpus.plan.files]
        digests = self.dist.all_gather(hashlib.sha256(repr(listing).encode()).hexdigest(), "the corpus")
        if other := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None):
            raise InputError(
                f"process {other} finds other files in data.train than process 0 does",
                "give every machine the same corpus, at the same path",
            )

    def _left_to_lmstream(self) -> list[str]:
        automatic = automatic_settings(self.config, self.journal, self.orders.changed)
        if "train.processes" in automatic or self.config.train.processes == self.dist.world_size:
            return automatic
        self.reporter.warn(
            f"the launcher decides: train.processes is {self.dist.world_size}, not {self.config.train.processes}"
        )
        return [*automatic, "train.processes"]

    def _choose_device(self) -> Device:
        with self._expecting_its_gpus():
            config = auto_settings.reopen_for_hardware(
                self.config, self.journal, self.orders.changed, self.dist
            )
            device = Device.choose(config.train.device, config.train.precision, self.dist)
            if device.is_cpu and self.config.train.device not in ("cpu", "auto"):
                raise NoDeviceError(f"torch {torch.__version__} finds no GPU")
        device.set_up(config.train.deterministic, config.train.tf32)
        device.connect(self.dist)
        self.config = auto_settings.settle_for_device(config, device)
        return device

    @contextmanager
    def _expecting_its_gpus(self) -> Iterator[None]:
        """A GPU that has gone is no mistake in the settings: after a reboot, the driver may be late."""
        try:
            yield
        except NoDeviceError as error:
            if not self.journal.started or {"train.device", "train.processes"} & set(self.orders.changed):
                raise
            lost = LmstreamError(
                f"the run trained on {self.config.train.device}, but {phrases.first_line(error)}",
                "check the driver with nvidia-smi, and start again",
                "or resume on other devices, as with train.device=cpu or train.processes=auto",
            )
            self.reporter.set_warning("device", phrases.first_line(lost), alert="lost GPU")
            raise lost from error

    def _choose_checkpoint(self) -> str | None:
        checkpoint = recovery.choose_checkpoint(self.store, self.journal, self.reporter)
        if checkpoint and self.config.lora.rank and (damage := find_damage(self.run.base)):
            raise InputError(
                f"the base model in {self.run.base} is damaged: {damage}", "restore it from a copy"
            )
        return checkpoint.name if checkpoint else None

    def _roll_back(self, diagnosis: Diagnosis) -> list[Entry]:
        recovery.roll_back(diagnosis, self.store, self.journal, self.reporter)
        return self.journal.entries

    def _settle_task(self, checkpoint: Path | None) -> Task:
        self.reporter.set_state("starting", "loading the model")
        self.reporter.info(f"loading {checkpoint or self.config.model.name}")
        silence_libraries(download_bars=self.reporter.console.is_terminal)
        with self.reporter.signals.at_once():
            spec = model_spec_for(self.config, checkpoint)
        if self.journal.started:
            check_tokenizer(self.run, spec.tokenizer.fingerprint)
        task, resolved = resolve_task(self.config, spec, self.corpora.train, self.reporter.progress)
        self.config = dotted.with_changes(self.config, resolved)
        return task

    def _evaluation_set(self, pipeline: DataPipeline, spec: ModelSpec) -> EvaluationSet:
        if self.journal.started:
            if not self.corpora.is_stored:
                pipeline.read_first_windows()
            return EvaluationSet.read(self.run.evaluation_set)
        drawn = pipeline.first_evaluation_set()
        if self.dist.is_main:
            drawn.write(self.run.evaluation_set)
        self._store_plan(spec)
        return drawn

    def _adopt_new_plan(self, spec: ModelSpec, step: int) -> None:
        if not self.corpora.is_stored:
            # The journal first: a start that finds it ahead of plan.json plans anew by itself.
            self.journal.add("plan", step, number=self.corpora.number)
            self._store_plan(spec)
            self.reporter.info(f"after step {step:,}, a fresh pass begins over the corpus as it is now")

    def _store_plan(self, spec: ModelSpec) -> None:
        if self.dist.is_main:
            self.corpora.store(self.run, spec.tokenizer.fingerprint)
        self.corpora = replace(self.corpora, is_stored=True)

    def _keep_base(self, spec: ModelSpec, model: PreTrainedModel) -> None:
        if self.dist.is_main:
            self.reporter.set_state("starting", "storing the base model")
            write_base(model, spec, self.run.base)

    def _make_room(self) -> None:
        cache = open_cache(self.config.data)
        if disk.same_volume(cache.folder, self.run.path) and cache.clear():
            self.reporter.warn(
                f"the disk is full, so the shard cache {cache.folder} was emptied", topic="room"
            )
