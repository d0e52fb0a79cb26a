"""Writes a trained model as a folder, and proves with plain `transformers` that the folder is that model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from lmstream import phrases
from lmstream.device.device import is_out_of_memory
from lmstream.errors import InputError
from lmstream.model.probe import PROBE_TEXTS, LogitProbe
from lmstream.model.side_files import as_ids, stopping_at
from lmstream.model.spec import ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.model.weights import write_model

_TOLERANCE = 1e-3  # all is compared in fp32, where devices differ by about 1e-5


class ExportMismatchError(InputError):
    """Trying again would give the same."""

    def __init__(self, cause: str, spec: ModelSpec) -> None:
        super().__init__(
            f"the export is not the model that was trained, so it was not written: {cause}",
            f"{spec.adapter or spec.name} is as it was",
            "export with the versions of transformers and peft that trained it; if these are, report a bug",
        )


def write_verified(
    model: PreTrainedModel,
    spec: ModelSpec,
    dtype: torch.dtype,
    folder: Path,
    trained: LogitProbe | None,
    stop_ids: Sequence[int],
    keep_alive: Callable[[], None],
) -> float:
    """Returns how far rounding to `dtype` moved the logits. `trained` is the run's probe, if it left one.

    `model` gives up its weights before the folder is loaded, so that only one model is ever in memory.
    """
    exact = LogitProbe.on(model, trained.tokens) if trained else LogitProbe.of(model, spec.tokenizer)
    _check_logits(trained or exact, exact, "the saved model", spec)
    keep_alive()
    weights = _weights_to_round(model, dtype)
    for each in weights:
        each.data.copy_(each.data.to(dtype))
    rounded = LogitProbe.on(model, exact.tokens) if weights else exact
    for each in weights:
        each.data = each.data.to(dtype)
    keep_alive()
    if stop_ids:
        spec = replace(spec, side_files=stopping_at(spec.side_files, model.config, stop_ids))
    write_model(model, spec, folder)
    for each in model.parameters():
        each.data = each.data.new_empty(0)
    keep_alive()
    try:
        _check_folder(folder, model.auto_class, spec, rounded, stop_ids)
    except Exception as error:  # the loaders raise every type
        if isinstance(error, ExportMismatchError) or is_out_of_memory(error) or getattr(error, "errno", None):
            raise
        cause = f"transformers cannot load it: {phrases.first_line(error)}"
        raise ExportMismatchError(cause, spec) from error
    return exact.distance(rounded)


def _weights_to_round(model: PreTrainedModel, dtype: torch.dtype) -> list[Tensor]:
    """Not those that transformers keeps in fp32 whatever the dtype, such as a router's bias."""
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    weights = {
        id(each): each
        for name, each in model.state_dict(keep_vars=True).items()
        if each.is_floating_point() and each.dtype != dtype and not any(part in name for part in kept)
    }
    return list(weights.values())


def _check_folder(
    folder: Path, auto_class: Any, spec: ModelSpec, expected: LogitProbe, stop_ids: Sequence[int]
) -> None:
    own = spec.tokenizer.pretrained
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if any(tokenizer(text)["input_ids"] != own(text)["input_ids"] for text in PROBE_TEXTS):
        raise ExportMismatchError("its tokenizer gives other ids", spec)
    if own.chat_template and _default_template(tokenizer) != _default_template(own):
        raise ExportMismatchError("its tokenizer has another chat template", spec)
    model, report = auto_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, use_kernels=False
    )
    if missing := sorted(report["missing_keys"]):
        raise ExportMismatchError(f"it lacks {', '.join(phrases.first_few(missing))}", spec)
    _check_logits(expected, LogitProbe.on(model, expected.tokens), "loaded back, it", spec)
    if stop_ids and (passed := sorted(set(stop_ids) - set(as_ids(model.generation_config.eos_token_id)))):
        names = ", ".join(own.convert_ids_to_tokens(passed))
        raise ExportMismatchError(f"it would not stop at {names}", spec)


def _default_template(tokenizer: Any) -> Any:
    templates = tokenizer.chat_template
    template = templates.get("default") if isinstance(templates, dict) else templates
    return template and template.splitlines()  # a file is read with its line ends changed


def _check_logits(expected: LogitProbe, found: LogitProbe, subject: str, spec: ModelSpec) -> None:
    if (distance := expected.distance(found)) > _TOLERANCE:
        raise ExportMismatchError(f"{subject} gives logits that are {distance:.1%} off the run's", spec)
