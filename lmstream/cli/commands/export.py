"""`export`: writes a run's model as a model folder, an adapter or GGUF, here or on the Hub."""

import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from lmstream.base import disk
from lmstream.base.config import values
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.base.imports import require_extra
from lmstream.base.run_directory import RunDirectory
from lmstream.data.tokenizer import hub
from lmstream.data.tokenizer.sample import TokenSample
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.build import build_task
from lmstream.engine.tasks.task import Task
from lmstream.run.checkpoint_store import CheckpointStore, best_step
from lmstream.run.console import Console
from lmstream.run.lock import is_locked
from lmstream.run.records import RecordFile, evaluation_losses
from lmstream.run.status import losses_in, read_stored_status
from lmstream.training.averaging import averaged_task, steps_to_average
from lmstream.training.checkpoint.model_source import ModelSource, started_journal
from lmstream.training.export.adapter import loading_advice, write_adapter
from lmstream.training.export.base_model import BaseModel
from lmstream.training.export.card import ModelCard
from lmstream.training.export.choice import better_of_earlier
from lmstream.training.export.model_folder import DTYPE_NAMES, new_export_folder
from lmstream.training.export.upload import SCHEME, HubRepository
from lmstream.training.scored_export import ScoredExport, score_checkpoint

if TYPE_CHECKING:
    from lmstream.training.export.gguf.folder import GgufExport

_DTYPES = {"hf": list(DTYPE_NAMES), "adapter": ["fp32"], "gguf": ["f16", "fp16", "q8_0"]}


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `lmstream export`."""

    to: str
    best: bool = False
    dtype: str | None = None
    form: str = "hf"
    base: str | None = None
    public: bool = False
    average: int | None = None
    last: bool = False

    def check(self) -> None:
        if self.form not in _DTYPES:
            raise InputError(f"--format cannot be {self.form}", f"choose one of {', '.join(_DTYPES)}")
        if self.dtype and self.dtype not in _DTYPES[self.form]:
            choices = ", ".join(_DTYPES[self.form])
            raise InputError(
                f"--dtype cannot be {self.dtype}", f"for --format {self.form}, choose one of {choices}"
            )
        if sum(map(bool, (self.best, self.last, self.average))) > 1:
            raise InputError("--best, --last and --average each choose what to export", "give one of them")
        if self.public and not self.to.startswith(SCHEME):
            raise InputError(
                "--public is only for an upload", f"leave it out, or give --to {SCHEME}user/name"
            )
        if not self.to.startswith(SCHEME) and re.match(r"[a-z0-9]+://", self.to):
            raise InputError(f"--to cannot be {self.to}", f"give a folder, or {SCHEME}user/name")
        if self.form == "gguf":
            require_extra("gguf", "gguf", "--format gguf")


def export(run: RunDirectory, options: ExportOptions, console: Console) -> None:
    options.check()
    repository = (
        HubRepository(options.to.removeprefix(SCHEME), options.public)
        if options.to.startswith(SCHEME)
        else None
    )
    to = Path(repository.name) if repository else disk.new_folder_path(Path(options.to))
    with ExitStack() as stack:
        store = CheckpointStore(run.checkpoints)
        if options.average or is_locked(run):
            store = store.snapshot(stack.enter_context(_scratch_folder(run)))
        if options.best:
            source = _best_checkpoint(run, store, console)
        else:
            source = ModelSource.of_run(run, store, console.warn, last=options.last or bool(options.average))
        steps = steps_to_average(run, store, options.average, console.warn) if options.average else []
        if store.folder != run.checkpoints:  # the run must be able to free the space of the others
            for unused in set(store.steps()) - {source.step, *steps}:
                shutil.rmtree(store.path(unused))
        silence_libraries(download_bars=False)
        journal, base = started_journal(run), options.base and values.model_name(options.base)
        task = build_task(journal.config, load_model_spec(source.name))
        original = BaseModel(base, hub.revision_of(base)) if base else BaseModel.of(journal)
        card = ModelCard(run, read_stored_status(run), source.step, to.name, options.form, original, steps)
        sample = TokenSample.read(run.token_sample)
        writer = _Writer(task, journal.config, options.dtype, card, original, sample, console)
        writer.check(options.form, uploads=bool(repository))
        if steps:
            folder = stack.enter_context(_scratch_folder(run)) / "model"
            writer = replace(writer, task=averaged_task(run, store, steps, folder, console))
        if repository:
            repository.create()
            to = stack.enter_context(_scratch_folder(run)) / "export"
        else:
            disk.new_folder_path(to)  # again, as files may have been put there while this was averaging
        described = {"hf": writer.folder, "adapter": writer.adapter, "gguf": writer.gguf}[options.form](to)
        if repository:
            repository.upload(to, f"Upload step {source.step} with lmstream", console.warn)
    place = f"{options.to} ({'public' if options.public else 'private'})" if repository else to
    what = f"the average of {len(steps)} checkpoints" if steps else f"step {source.step:,}"
    console.info(f"exported {what} of {run.path} to {place}, {described}")


@contextmanager
def _scratch_folder(run: RunDirectory) -> Iterator[Path]:
    """The run's disk has room for a model, and /tmp often has not. Also removes what killed exports left."""
    prefix = f".export-{socket.gethostname()}-"
    for path in run.path.glob(f"{prefix}*"):
        if (pid := path.name.removeprefix(prefix).partition("-")[0]).isdecimal() and not psutil.pid_exists(
            int(pid)
        ):
            shutil.rmtree(path, ignore_errors=True)
    parent = run.path if disk.can_write(run.path) else None
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=parent) as name:
        yield Path(name)


@dataclass(frozen=True)
class _Writer:
    """Has a method for each format, which writes a new folder and returns a few words that describe it."""

    task: Task
    config: Config
    dtype: str | None
    card: ModelCard
    base: BaseModel
    sample: TokenSample | None
    console: Console

    def check(self, form: str, uploads: bool) -> None:
        """Refuses what cannot be written in this format, before anything is made."""
        if form == "adapter" and not self.task.spec.adapter:
            cause = "it has no checkpoint left" if self.config.lora.rank else "it does not use lora.rank"
            raise InputError(
                f"the run has no adapter, as {cause}", "export the whole model, with --format hf"
            )
        if form == "adapter" and uploads and self.base.is_local:
            raise InputError(
                f"the adapter would name a folder of this machine as its base: {self.base.name}",
                "name that model on the Hub with --base, or upload the whole model with --format hf",
            )
        if form == "gguf":
            if not self.task.objective.stop_ids:
                raise InputError(
                    f"GGUF is for models that generate text, not task={self.config.task}", "use --format hf"
                )
            self._gguf_export()

    def folder(self, to: Path) -> str:
        console = self.console
        is_live = is_locked(self.card.run)
        export = ScoredExport(
            self.task, self.card, console.info, console.warn, console.progress, on_cpu=is_live
        )
        return f"in {export.write(to, self.dtype).dtype}"

    def adapter(self, to: Path) -> str:
        with new_export_folder(to) as folder:
            write_adapter(self.task, self.base, folder)
            self.card.write(folder)
        if advice := loading_advice(to):
            self.console.warn(advice)
        if self.base.is_local:
            self.console.warn(
                f"the adapter names {self.base.name} as its base, and loads only where that folder exists;"
                " if the Hub has that model, name it with --base"
            )
        elif not self.base.revision:
            self.console.warn(f"the revision of {self.base.name} is not known, so peft will take its newest")
        return f"as an adapter for {self.base.name}"

    def gguf(self, to: Path) -> str:
        export = self._gguf_export()
        with new_export_folder(to) as folder:
            report = export.write(folder, self.card.name, self.console)
            self.card.write(folder)
        report.log(self.console.info, self.console.warn)
        return f"as {export.file_name}, with a Modelfile for `ollama create`"

    def _gguf_export(self) -> "GgufExport":
        from lmstream.training.export.gguf.folder import GgufExport

        return GgufExport(
            self.task, self.sample, "q8_0" if self.dtype == "q8_0" else "f16", self.card.run.path
        )


def _best_checkpoint(run: RunDirectory, store: CheckpointStore, console: Console) -> ModelSource:
    evaluations = RecordFile(run.metrics).of_kind("eval")
    losses = losses_in(read_stored_status(run)) | evaluation_losses(evaluations)
    step = best_step(store.steps(), losses)
    if step is None:
        raise InputError(
            f"no checkpoint of {run.path} has been evaluated yet", "leave out --best to take the newest"
        )
    if losses[step] > losses.get(0, losses[step]):
        console.warn(f"the best loss, {losses[step]:.4f}, is worse than the base model's {losses[0]:.4f}")
    score = partial(
        score_checkpoint, run, store, warn=console.warn, on_progress=console.progress, on_cpu=is_locked(run)
    )
    step = better_of_earlier(step, store.steps(), evaluations, score)
    return ModelSource.find(str(store.path(step)), console.warn)
