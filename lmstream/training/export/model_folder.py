"""Exports a trained model as a folder, and verifies it by loading it with plain `transformers`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor

from lmstream.base import atomic, phrases
from lmstream.base.errors import InputError, LmstreamError
from lmstream.data.tokenizer.sample import TokenSample
from lmstream.engine.device.device import DTYPES, is_out_of_memory
from lmstream.engine.device.host_memory import MappedFiles, trim_heap
from lmstream.engine.device.spill import Spill
from lmstream.engine.model.dequantize import DEQUANTIZED_FROM
from lmstream.engine.model.placement import WeightFormat
from lmstream.engine.model.probe import PROBE_TEXTS, TOLERANCE, LogitProbe
from lmstream.engine.model.saving import write_model
from lmstream.engine.model.side_files import as_ids, with_stop_ids
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.towers import attach_towers
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.weight_files import find_targets
from lmstream.engine.model.weights import map_weights, stored_dtype
from lmstream.engine.optimizers.rounding import cast_matrices, rounded
from lmstream.run.checkpoint_store import STATE, read_state
from lmstream.training.checkpoint.contents import left_out_parts, read_probe

DTYPE_NAMES = DTYPES | {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
_MAX_NAMES_SHOWN = 30
_ROUNDING_WARNING = 0.25


@dataclass(frozen=True)
class ExportReport:
    """What the user should know about a finished export."""

    dtype: str
    left_out: list[str]  # the base model's weights and files that the export lacks
    rounding: float  # how far rounding to `dtype` moved the logits
    from_run: float  # how far the original weights' logits are from those of the run
    trained_in: str  # the format of the weights during training
    has_probe: bool  # whether the run saved logits to compare with
    missed_by_peft: list[str]
    dequantized_from: str | None  # the format that the base model was published in

    def log(self, info: Callable[[str], None], warn: Callable[[str], None]) -> None:
        if self.left_out:
            named = phrases.listing(self.left_out, _MAX_NAMES_SHOWN)
            info(f"the export leaves out these parts of the base model: {named}")
        if self.dequantized_from:
            info(f"the base was dequantized from {self.dequantized_from}, so the export is in {self.dtype}")
        if not self.has_probe:
            info("the export was compared with the saved weights only, as the run left no logits with them")
        if self.from_run > TOLERANCE and self.trained_in != "fp32":
            info(
                f"the adapters trained on a base in {self.trained_in}, and are merged into the original"
                f" weights, which moves the logits by up to {self.from_run:.1%} of their usual size"
            )
        if self.rounding > _ROUNDING_WARNING:
            warn(
                f"rounding to {self.dtype} moves the export's logits by up to {self.rounding:.0%} of their"
                " usual size; `lmstream export --dtype fp32` keeps them"
            )
        if self.missed_by_peft:
            warn(
                f"peft alone fails to load {phrases.count(len(self.missed_by_peft), 'weight')} of the"
                f" checkpoint, such as {self.missed_by_peft[0]}; use the merged export, which has them all"
            )


class ExportMismatchError(InputError):
    """The export does not reproduce the trained model. It is an InputError because a retry cannot help."""

    def __init__(self, cause: str, spec: ModelSpec) -> None:
        super().__init__(
            f"the export is not the model that was trained, so it was not written: {cause}",
            f"{spec.adapter or spec.name} is as it was",
            "export with the versions of transformers and peft that trained it; if these are, report a bug",
        )


def write_export(
    model: PreTrainedModel,
    spec: ModelSpec,
    dtype: str,
    to: Path,
    stop_ids: Sequence[int] = (),
    keep_alive: Callable[[], None] = lambda: None,
    add_card: Callable[[Path], None] = lambda folder: None,
    sample: TokenSample | None = None,
    to_nearest: bool = False,
) -> ExportReport:
    """Exports `model`, which was loaded from `spec` with `merge=False`, and frees its weights.

    `stop_ids` will end generation. The folder appears only after it has been loaded back and has
    reproduced the run's logits, and the ids of the run's `sample` of its corpus. `to_nearest` rules out
    stochastic rounding.
    """
    attach_towers(model)
    largest = max(
        abs(end.item()) for each in model.parameters() if each.numel() for end in each.detach().aminmax()
    )
    if dtype not in DTYPE_NAMES or largest > torch.finfo(DTYPE_NAMES[dtype]).max:
        dtype = "float32"  # the weights would overflow in the requested dtype, or it is unknown
    left_out, (exact, saved, trained_in) = left_out_parts(model, spec), verified_logits(model, spec)
    keep_alive()
    with new_export_folder(to, keep_alive) as folder:
        target = DTYPE_NAMES[dtype]
        round_weight = _rounding(target, spec, to_nearest)
        rounding = _write_verified(model, spec, target, round_weight, folder, exact, stop_ids, keep_alive)
        _check_tokenizer(folder, spec, sample)
        add_card(folder)
        left_out = [each for each in left_out if not os.path.exists(folder / each)]  # such as the card
    moved = saved.distance(exact) if saved and spec.adapter else 0.0
    dequantized_from = getattr(spec.config, DEQUANTIZED_FROM, None)
    return ExportReport(
        dtype,
        left_out,
        rounding,
        moved,
        trained_in,
        bool(saved),
        model.missed_by_peft,
        dequantized_from,
    )


def base_dtype_of(spec: ModelSpec) -> str:
    """The dtype that the base model of a checkpoint, or of an export, was published in."""
    source = Path(spec.adapter or spec.name)
    return str(read_state(source)["base_dtype"]) if (source / STATE).exists() else stored_dtype(spec)


@contextmanager
def new_export_folder(to: Path, keep_alive: Callable[[], None] = lambda: None) -> Iterator[Path]:
    try:
        with atomic.new_folder(to, keep_alive) as folder:
            yield folder
    except (OSError, SafetensorError) as error:
        raise LmstreamError(
            f"cannot write {to}: {phrases.first_line(error)}",
            "check the space and permissions there, and run again",
        ) from error


def verified_logits(model: PreTrainedModel, spec: ModelSpec) -> tuple[LogitProbe, LogitProbe | None, str]:
    """Checks a loaded checkpoint against the logits that its run saved.

    Returns its own logits, the saved ones if there are any, and the format that the run held its weights in.
    """
    source = Path(spec.adapter or spec.name)
    if not (saved := read_probe(source)):
        return LogitProbe.of(model, spec.tokenizer), None, "fp32"
    exact, trained_in = LogitProbe.on(model, saved.tokens), read_state(source).get("weights", "fp32")
    if trained_in != "nf4":  # whose rounding differs between devices, so it cannot be repeated here
        # The GPU may have held a frozen base, or a copy of offloaded weights, more coarsely than the files.
        weights = WeightFormat(trained_in, lora=bool(spec.adapter))
        held = None if trained_in == "fp32" else weights.dtypes(model)
        _refuse_mismatch(saved.mismatch(model, held, None if held else exact), "the saved model", spec)
    return exact, saved, trained_in


def _write_verified(
    model: PreTrainedModel,
    spec: ModelSpec,
    dtype: torch.dtype,
    round_weight: Callable[[Tensor], Tensor],
    folder: Path,
    exact: LogitProbe,
    stop_ids: Sequence[int],
    keep_alive: Callable[[], None],
) -> float:
    """Writes and verifies the folder. Returns how far rounding has moved the logits from `exact`.

    It frees `model`'s weights before loading the folder, so that only one model is ever in memory.
    """
    keep = Spill(folder, model.num_parameters() * dtype.itemsize)
    if hasattr(model, "merge_adapters"):
        model.merge_adapters(dtype, lambda weight: keep(round_weight(weight)))
    files = MappedFiles()
    as_in_training = _cast_in_training(model, spec, dtype)
    for each in _weights_to_round(model, dtype):
        stored = each.data
        each.data = keep(stored.to(dtype) if each in as_in_training else round_weight(stored))
        files.release(stored)
    for each in (buffers := [each for each in model.buffers() if each.dtype == dtype]):
        each.data = each.data.float()  # as `map_weights` will have them
    written = LogitProbe.on(model, exact.tokens)
    for each in buffers:
        each.data = each.data.to(dtype)
    if dtype == torch.float32:
        _refuse_mismatch(exact.mismatch(model, found=written), "the merged model", spec)
    keep_alive()
    if stop_ids:
        spec = replace(spec, side_files=with_stop_ids(spec.side_files, model.config, stop_ids))
    write_model(model, spec, folder, dtype)
    model.carried = {}
    for each in model.parameters():
        each.data = each.data.new_empty(0)
    trim_heap()
    keep_alive()
    with _loading_back(spec):
        _check_model(folder, model, spec, written, stop_ids)
    return exact.distance(written)


def _rounding(dtype: torch.dtype, spec: ModelSpec, to_nearest: bool) -> Callable[[Tensor], Tensor]:
    """Where `dtype` holds the base's values exactly, the nearest value would often undo a weight's training.

    Rounding up or down by chance keeps such small updates on average. The seeds are fixed, so that a
    checkpoint always gives the same files.
    """
    base = DTYPE_NAMES.get(base_dtype_of(spec), torch.float32)
    if to_nearest or dtype == torch.float32 or torch.finfo(base).eps < torch.finfo(dtype).eps:
        return lambda weight: weight.to(dtype)
    seeds = count()
    return lambda weight: rounded(weight, dtype, next(seeds))


def _cast_in_training(model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype) -> set[Tensor]:
    """The weights that the run itself rounded to the nearest value in bf16, for each pass and evaluation."""
    source = Path(spec.name)
    if dtype != torch.bfloat16 or spec.adapter or not (source / STATE).exists():
        return set()
    is_cast = read_state(source).get("precision") == "bf16"
    return set(map(model.get_parameter, cast_matrices(model))) if is_cast else set()


def _weights_to_round(model: PreTrainedModel, dtype: torch.dtype) -> list[Tensor]:
    """Returns the weights to cast, without those that transformers or the base model keeps in fp32."""
    state, kept = model.state_dict(keep_vars=True), getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    wide = {id(each) for name, each in state.items() if any(part in name for part in kept)}
    if model.layout and dtype != torch.float32:
        targets = find_targets(model, model.layout.in_fp32_by_exception())
        wide |= {id(state[each.name]) for each in targets.values()}
    weights = {id(each): each for each in state.values() if each.is_floating_point() and each.dtype != dtype}
    return [each for key, each in weights.items() if key not in wide]


@contextmanager
def _loading_back(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers' loaders raise exceptions of any type
        if isinstance(error, ExportMismatchError) or is_out_of_memory(error) or getattr(error, "errno", None):
            raise
        cause = f"transformers cannot load it: {phrases.first_line(error)}"
        raise ExportMismatchError(cause, spec) from error


def _check_model(
    folder: Path, trained: PreTrainedModel, spec: ModelSpec, expected: LogitProbe, stop_ids: Sequence[int]
) -> None:
    model, report = map_weights(str(folder), trained.auto_class)
    kind = type(trained)
    if report.files.config.architectures != [kind.__name__] or type(model) is not kind:
        raise ExportMismatchError(f"it is not a {kind.__name__}", spec)
    if trained.layout and (difference := trained.layout.difference(report.files.headers)):
        raise ExportMismatchError(difference, spec)
    if report.missing:
        raise ExportMismatchError(f"it lacks {phrases.listing(report.missing)}", spec)
    _refuse_mismatch(expected.mismatch(model), "loaded back, it", spec)
    if stop_ids and (ignored := sorted(set(stop_ids) - set(as_ids(model.generation_config.eos_token_id)))):
        names = ", ".join(spec.tokenizer.pretrained.convert_ids_to_tokens(ignored))
        raise ExportMismatchError(f"it would not stop at {names}", spec)


def _check_tokenizer(folder: Path, spec: ModelSpec, sample: TokenSample | None) -> None:
    original = spec.tokenizer.pretrained
    with _loading_back(spec):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    texts = [*PROBE_TEXTS, " and ".join(original.get_added_vocab())]
    if any(tokenizer(text)["input_ids"] != original(text)["input_ids"] for text in texts):
        raise ExportMismatchError("its tokenizer gives other ids", spec)
    if sample and (
        difference := sample.first_difference(partial(tokenizer.encode, add_special_tokens=False))
    ):
        raise ExportMismatchError(f"its tokenizer gives other ids: {difference}", spec)
    if original.chat_template and _default_template(tokenizer) != _default_template(original):
        raise ExportMismatchError("its tokenizer has another chat template", spec)


def _default_template(tokenizer: Any) -> Any:
    templates = tokenizer.chat_template
    template = templates.get("default") if isinstance(templates, dict) else templates
    return template and template.splitlines()  # reading the template's file changes its line endings


def _refuse_mismatch(distance: float | None, subject: str, spec: ModelSpec) -> None:
    if distance:
        raise ExportMismatchError(f"{subject} gives logits that are {distance:.1%} off the run's", spec)
