"""Writes a run's model folder, scores the written files, and checks that they keep what the run gained."""

import filecmp
import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.base.errors import LmstreamError
from lmstream.base.progress import ProgressCallback
from lmstream.base.run_directory import RunDirectory
from lmstream.data.tokenizer.sample import TokenSample
from lmstream.engine.device.device import DTYPES, Device, is_out_of_memory
from lmstream.engine.memory import usable_memory
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.model.weights import stored_parameters
from lmstream.engine.tasks.build import build_task
from lmstream.engine.tasks.task import Task
from lmstream.run.checkpoint_store import STATE, CheckpointStore, find_damage, read_state
from lmstream.run.journal import Journal
from lmstream.run.records import Record, RecordFile, as_record, on_first_set
from lmstream.run.status import read_stored_status
from lmstream.training.checkpoint.model_source import ModelSource
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.mix import set_weights
from lmstream.training.evaluation.run_score import score_sets
from lmstream.training.evaluation.standalone import config_for, load_engine
from lmstream.training.export.card import ModelCard
from lmstream.training.export.model_folder import ExportReport, base_dtype_of, write_export

_MAX_SHARE_LOST = 0.03
_NOISE = 1e-3  # in nats; two orders of the same sums in half precision may differ by this much
_MAX_CPU_FLOPS = 1e14  # about a quarter of an hour


class _LostGainError(Exception):
    """Discards a folder whose rounding has cost too much. Its argument says how much."""


def share_lost(before: float, trained: float, exported: float | None) -> float:
    """The share of training's fall in loss that the export lacks, or 0 if that is too little to matter."""
    gain = before - trained
    lost = gain if exported is None else exported - trained  # None is a loss that is not finite
    return lost / gain if gain > _NOISE and lost > max(_NOISE, _MAX_SHARE_LOST * gain) else 0.0


def score_checkpoint(
    run: RunDirectory,
    store: CheckpointStore,
    step: int,
    warn: Callable[[str], None],
    on_progress: ProgressCallback,
    on_cpu: bool = False,
) -> Record | None:
    """Evaluates a checkpoint on the run's widest set. Returns None, and says why, if it cannot."""
    checkpoint = store.path(step)
    try:
        if damage := find_damage(checkpoint):
            raise LmstreamError(damage)
        task = build_task(Journal(run).config, load_model_spec(str(checkpoint)))
        card = ModelCard(run, read_stored_status(run), step, run.path.name)
        return ScoredExport(task, card, warn, warn, on_progress, on_cpu=on_cpu).score_source(checkpoint)
    except Exception as error:
        if not (isinstance(error, LmstreamError) or is_out_of_memory(error)):
            raise
        warn(f"step {step:,} may be the best, but cannot be scored again: {phrases.first_line(error)}")
        return None


@dataclass(frozen=True)
class ScoredExport:
    """Exports the weights that `task` loads, with a card that has the score of the files themselves."""

    task: Task
    card: ModelCard
    info: Callable[[str], None]
    warn: Callable[[str], None]
    on_progress: ProgressCallback
    keep_alive: Callable[[], None] = lambda: None
    add_files: Callable[[Path], None] = lambda folder: None
    on_cpu: bool = False  # leaves the GPU to a live run

    def write(self, to: Path, dtype: str | None = None) -> ExportReport:
        """Without a `dtype` it takes the base model's, or fp32 if that loses a real share of the gain."""
        wanted = dtype or base_dtype_of(self.task.spec)
        source = Path(self.task.spec.adapter or self.task.spec.name)
        if (source / STATE).exists() and "precision" not in read_state(source):
            # A checkpoint of an earlier release gives the files that it always gave, if those keep its gain.
            with suppress(_LostGainError):
                return self._write(to, wanted, may_discard=True, to_nearest=True)
        try:
            return self._write(to, wanted, may_discard=not dtype)
        except _LostGainError as error:
            self.warn(f"{error}, so it is written in float32; a server must be told to keep that dtype")
        return self._write(to, "float32", may_discard=False)

    def score_source(self, checkpoint: Path) -> Record:
        return self._score(self.task, *self._settings_for(self.task, checkpoint), self._blocks.final())

    def _write(self, to: Path, dtype: str, may_discard: bool, to_nearest: bool = False) -> ExportReport:
        task = self.task
        sample = TokenSample.read(self.card.run.token_sample)
        complete = partial(self._complete, may_discard=may_discard)
        model = task.objective.load(merge=False)
        stop_ids = task.objective.stop_ids
        report = write_export(
            model, task.spec, dtype, to, stop_ids, self.keep_alive, complete, sample, to_nearest
        )
        report.log(self.info, self.warn)
        return report

    def _complete(self, folder: Path, may_discard: bool) -> None:
        score = None
        try:
            score = self._checked_score(folder, may_discard) if self._blocks else None
        except Exception as error:
            if not (isinstance(error, LmstreamError) or is_out_of_memory(error)):
                raise
            self.info(f"the export is not scored, and its card says so: {phrases.first_line(error)}")
        replace(self.card, score=score).write(folder)
        self.add_files(folder)

    def _checked_score(self, folder: Path, may_discard: bool) -> Record:
        evaluations = RecordFile(self.card.run.metrics).of_kind("eval")
        own = [each for each in evaluations if each["step"] == self.card.step and not self.card.averaged]
        final = self._blocks.final()
        is_on_final = own and (own[-1]["blocks"], own[-1].get("covered")) == (len(final), final.covered)
        if is_on_final and self._has_same_bytes(folder):
            return own[-1]
        exported = self.task.with_weights(self.task.spec.saved_in(folder))
        dtype = exported.spec.config.dtype
        config, device = self._settings_for(exported, folder)
        score = self._score(exported, config, device, final)
        self.info(f"the export itself has an evaluation loss of {phrases.decimal(score['loss'])}")
        # The gain is measured on the blocks that the run began with.
        loss = on_first_set(score)["loss"]
        losses = (on_first_set(each)["loss"] for each in evaluations)
        before = next((each for each in losses if each is not None), None)
        if before is None:
            return score
        recorded = on_first_set(own[-1])["loss"] if own else None
        if recorded is not None and not share_lost(before, recorded, loss):
            return score
        # The run's figure may be from other hardware, or from a base in 4 bits. Here only the files differ.
        trained = self._score(self.task, config, device, self._blocks)["loss"]
        if trained is not None and (share := share_lost(before, trained, loss)):
            name = str(dtype).removeprefix("torch.")
            lost = f"in {name}, the export loses {share:.0%} of what the run gained in evaluation loss"
            is_rounded = dtype.itemsize < 4
            if is_rounded and may_discard:
                raise _LostGainError(lost)
            self.warn(
                f"{lost}; {'`lmstream export --dtype fp32` keeps it' if is_rounded else 'report a bug'}"
            )
        return score

    def _has_same_bytes(self, folder: Path) -> bool:
        """Whether the weight files are those of the checkpoint, so that its evaluation is theirs too."""
        spec = self.task.spec
        if spec.adapter or not Path(spec.name, STATE).exists():
            return False
        names = [path.name for path in folder.glob("*.safetensors")]
        return filecmp.cmpfiles(spec.name, folder, names, shallow=False)[0] == names

    def _settings_for(self, exported: Task, folder: Path) -> tuple[Config, Device]:
        """Computes as the run did, so that the figures compare, unless that would round the weights again."""
        run = self.card.run
        given: dotted.Settings = {"train.device": "cpu"} if self.on_cpu else {}
        config = config_for(ModelSource(str(folder), run=run), exported.spec, given)
        device = Device.choose(config.train.device, config.train.precision)
        dtype = exported.spec.config.dtype
        if DTYPES[device.precision] != dtype:
            device = replace(device, precision="fp32")
        parameters = stored_parameters(exported.spec)
        if (size := parameters * dtype.itemsize) > usable_memory(device):
            raise LmstreamError(f"its {phrases.size(size)} do not fit on {device.name}")
        flops = 2 * parameters * self._blocks.final().arrays["tokens"].size
        if device.is_cpu and self._journal.config.train.device != "cpu" and flops > _MAX_CPU_FLOPS:
            raise LmstreamError("that would take long on a CPU")
        held: dotted.Settings = {"lora.base": device.precision} if config.lora.rank else {}
        if device.precision == "fp32":
            held["train.weights"] = "fp32"
        return dotted.with_changes(config, held), device

    def _score(self, task: Task, config: Config, device: Device, blocks: EvaluationSet) -> Record:
        journal = self._journal
        micro_batch = config.eval.micro_batch or journal.config.train.micro_batch
        try:
            with device.raising_on_oom():
                engine = load_engine(task, device, config, self.info)
                evaluator = Evaluator(engine, micro_batch, self.on_progress, lambda _: None)
                result = score_sets(evaluator, blocks, self._blocks, self.card.step, set_weights(journal))
                del engine, evaluator
        finally:
            gc.collect()  # the device never holds two models
            device.empty_cache()
        return as_record(result)

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self.card.run)

    @cached_property
    def _blocks(self) -> EvaluationSet:
        return EvaluationSet.read(self.card.run.evaluation_set)
