"""`export`: writes a run's model as a folder that `from_pretrained` loads."""

from pathlib import Path

from lmstream import disk
from lmstream.checkpoint.model_source import ModelSource, started_journal
from lmstream.checkpoint.store import STATE, CheckpointStore, best_step, read_state
from lmstream.errors import InputError
from lmstream.export.model_folder import DTYPE_NAMES, write_export
from lmstream.model.load_errors import silence_libraries
from lmstream.model.spec import load_model_spec
from lmstream.model.weights import stored_dtype
from lmstream.run.console import Console
from lmstream.run.directory import RunDirectory
from lmstream.run.records import RecordFile, evaluation_losses
from lmstream.run.status import losses_in, read_stored_status
from lmstream.tasks.build import build_task


def export(run: RunDirectory, to: Path, best: bool, dtype: str | None, console: Console) -> None:
    if dtype and dtype not in DTYPE_NAMES:
        raise InputError(f"--dtype cannot be {dtype}", f"choose one of {', '.join(DTYPE_NAMES)}")
    to = disk.new_folder_path(to)
    source = _best_checkpoint(run, console) if best else ModelSource.newest_of(run, console.warn)
    silence_libraries(download_bars=False)
    config, folder = started_journal(run).config, Path(source.name)
    task = build_task(config, load_model_spec(source.name))
    base_dtype = read_state(folder)["base_dtype"] if (folder / STATE).exists() else stored_dtype(task.spec)
    report = write_export(task.load(merge=False), task.spec, dtype or base_dtype, to, task.stop_ids)
    console.info(f"exported step {source.step:,} of {run.path} to {to}, in {report.dtype}")
    report.log(config, console.info, console.warn)


def _best_checkpoint(run: RunDirectory, console: Console) -> ModelSource:
    store = CheckpointStore(run.checkpoints)
    losses = losses_in(read_stored_status(run)) | evaluation_losses(RecordFile(run.metrics).of_kind("eval"))
    step = best_step(store.steps(), losses)
    if step is None:
        raise InputError(
            f"no checkpoint of {run.path} has been evaluated yet", "leave out --best to take the newest"
        )
    if losses[step] > losses.get(0, losses[step]):
        console.warn(f"the best loss, {losses[step]:.4f}, is worse than the base model's {losses[0]:.4f}")
    return ModelSource.find(str(store.path(step)), console.warn)
