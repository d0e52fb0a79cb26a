"""`export`: a run's model as a folder for `from_pretrained`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError

from lmstream import atomic, disk, phrases
from lmstream.checkpoint.contents import left_out_of, read_probe
from lmstream.checkpoint.model_source import ModelSource, started_journal
from lmstream.checkpoint.store import STATE, CheckpointStore, best_step, read_state
from lmstream.config.schema import Config
from lmstream.device.device import DTYPES
from lmstream.errors import InputError, LmstreamError
from lmstream.export.model_folder import write_verified
from lmstream.model.load_errors import silence_libraries
from lmstream.model.spec import ModelSpec, load_model_spec
from lmstream.model.types import PreTrainedModel
from lmstream.model.weights import dropout_rates, stored_dtype
from lmstream.run.console import Console
from lmstream.run.directory import RunDirectory
from lmstream.run.records import RecordFile, evaluation_losses
from lmstream.run.status import losses_in, read_stored_status
from lmstream.tasks.build import build_task

_DTYPE_NAMES = DTYPES | {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
_MOST_NAMED = 30
_MUCH_ROUNDING = 0.25


def export(run: RunDirectory, to: Path, best: bool, dtype: str | None, console: Console) -> None:
    if dtype and dtype not in _DTYPE_NAMES:
        raise InputError(f"--dtype cannot be {dtype}", f"choose one of {', '.join(_DTYPE_NAMES)}")
    to = to.expanduser().resolve()
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(
            f"{to} exists and is not an empty folder", "export to a new folder, or remove it first"
        )
    if not disk.can_write(to):
        raise InputError(f"cannot write to {to}", "export to a place where you may make a folder")
    source = _best_of(run, console) if best else ModelSource.newest_of(run, console.warn)
    silence_libraries(download_bars=False)
    config, folder = started_journal(run).config, Path(source.name)
    task = build_task(config, load_model_spec(source.name))
    spec = task.spec
    base_dtype = read_state(folder)["base_dtype"] if (folder / STATE).exists() else stored_dtype(spec)
    written = write_export(task.load(), spec, dtype or base_dtype, to, task.stop_ids)
    console.info(f"exported step {source.step:,} of {run.path} to {to}, in {written.dtype}")
    written.tell(config, console.info, console.warn)


@dataclass(frozen=True)
class ExportReport:
    dtype: str
    left_out: list[str]  # of what the base model had
    rounding: float  # how far `dtype` moved the logits
    dropout: set[float]  # the rates in its config
    has_probe: bool
    missed_by_peft: list[str]

    def tell(self, config: Config, info: Callable[[str], None], warn: Callable[[str], None]) -> None:
        if self.left_out:
            named = ", ".join(phrases.first_few(self.left_out, _MOST_NAMED))
            info(f"the export leaves out these parts of the base model: {named}")
        if not self.has_probe:
            info("the export was compared with the saved weights only, as the run left no logits with them")
        if self.rounding > _MUCH_ROUNDING:
            warn(
                f"rounding to {self.dtype} moves the export's logits by up to {self.rounding:.0%} of their"
                " usual size; `lmstream export --dtype fp32` keeps them"
            )
        if self.missed_by_peft:
            warn(
                f"peft alone fails to load {phrases.count(len(self.missed_by_peft), 'weight')} of the"
                f" checkpoint, such as {self.missed_by_peft[0]}; use the merged export, which has them all"
            )
        if config.data.version < 2 and self.dropout == {config.model.dropout}:
            warn(
                f"the export has model.dropout={config.model.dropout} in its config.json, as this run did not"
                " keep the base model's rates; a new run does"
            )


def write_export(
    model: PreTrainedModel,
    spec: ModelSpec,
    dtype: str,
    to: Path,
    stop_ids: Sequence[int] = (),
    keep_alive: Callable[[], None] = lambda: None,
) -> ExportReport:
    """Uses up `model`, which was loaded from `blueprint`. The export stops at each of `stop_ids`.

    The folder appears only once it has been loaded back, and has given the run's logits.
    """
    largest = max(each.detach().abs().max().item() for each in model.parameters() if each.numel())
    if dtype not in _DTYPE_NAMES or largest > torch.finfo(_DTYPE_NAMES[dtype]).max:
        dtype = "float32"  # rather than weights that are infinite
    probe, left_out = read_probe(Path(spec.adapter or spec.name)), left_out_of(model, spec)
    try:
        with atomic.new_folder(to, keep_alive) as folder:
            rounding = write_verified(model, spec, _DTYPE_NAMES[dtype], folder, probe, stop_ids, keep_alive)
    except (OSError, SafetensorError) as error:
        raise LmstreamError(
            f"cannot write {to}: {phrases.first_line(error)}",
            "check the space and permissions there, and run again",
        ) from error
    rates = dropout_rates(model.config.get_text_config())
    dropout = {rate for name, rate in rates.items() if "layerdrop" not in name}
    return ExportReport(dtype, left_out, rounding, dropout, probe is not None, model.missed_by_peft)


def _best_of(run: RunDirectory, console: Console) -> ModelSource:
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
