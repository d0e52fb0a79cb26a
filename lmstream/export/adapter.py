"""Exports a LoRA run's adapter for peft, on the original base model, and verifies it with `AutoPeftModel`."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch

from lmstream import phrases
from lmstream.errors import InputError
from lmstream.export.base_model import BaseModel
from lmstream.export.model_folder import TOLERANCE, verified_logits
from lmstream.formats import to_json
from lmstream.imports import import_peft
from lmstream.model.lora import ADAPTER_WEIGHTS
from lmstream.model.probe import LogitProbe
from lmstream.model.spec import ADAPTER_SETTINGS
from lmstream.tasks.task import Task
from lmstream.tokenizer.files import write_files

_HALF_TOLERANCE = 0.05  # peft holds a trained head, and the model some of its tables, in the base's dtype


def write_adapter(task: Task, base: BaseModel, folder: Path) -> None:
    spec, model = task.spec, task.load(merge=False)
    assert spec.adapter
    expected, *_ = verified_logits(model, spec)
    settings = json.loads(Path(spec.adapter, ADAPTER_SETTINGS).read_bytes()) | {
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "inference_mode": True,
        # Unlike a `task_type`, this lets both AutoPeftModel and its class for the task load the adapter.
        "auto_mapping": {"base_model_class": type(model).__name__, "parent_library": type(model).__module__},
    }
    options = {} if model.get_output_embeddings() else {"num_labels": model.config.num_labels}
    del model
    shutil.copyfile(Path(spec.adapter, ADAPTER_WEIGHTS), folder / ADAPTER_WEIGHTS)
    write_files(spec.side_files | {ADAPTER_SETTINGS: f"{to_json(settings, indent=2)}\n".encode()}, folder)
    if problem := _problem_in_peft(folder, expected, options):
        raise InputError(
            f"the adapter was not written, because on {base.name} {problem}",
            "name the model that the run began with as --base, or export the merged model with --format hf",
        )


def _problem_in_peft(folder: Path, expected: LogitProbe, options: dict[str, Any]) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = import_peft().AutoPeftModel.from_pretrained(folder, **options)
        model = loaded.get_base_model()
        distance = expected.distance(LogitProbe.on(model, expected.tokens))
    except Exception as error:  # the loaders of peft and transformers raise exceptions of any type
        return f"peft cannot load it: {phrases.first_line(error)}"
    is_exact = all(each.dtype == torch.float32 for each in model.parameters())
    if distance > (TOLERANCE if is_exact else _HALF_TOLERANCE):
        return f"it gives logits that are {distance:.1%} off the run's"
    return None
