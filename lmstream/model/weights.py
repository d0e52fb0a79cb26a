"""Loading a model's weights, and writing a folder that `transformers` loads."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

from lmstream import phrases
from lmstream.errors import InputError
from lmstream.model.blueprint import Blueprint, loading

_DROPOUT_SETTING = re.compile(r"dropout|pdrop|layerdrop")
_PART_SIZE = "2GB"
_WHOLE_MODEL = "set model.name to a whole model of a kind that the task trains"


def load_model(blueprint: Blueprint, auto_class: Any, config: Any, new_head: bool) -> Any:
    """In fp32 whatever the stored dtype: half-precision weights do not survive AdamW.

    With `new_head`, weights outside the body may be missing; `model.new_weights` names those made afresh.
    """
    with loading(f"the weights of {blueprint.name}", _WHOLE_MODEL, name_is_good=True):
        model, report = auto_class.from_pretrained(
            blueprint.name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
    model.new_weights = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    body = f"{model.base_model_prefix}."
    missing = [
        name
        for name in model.new_weights
        if not new_head or (name.startswith(body) and ".pooler." not in name)
    ]
    if missing:
        raise InputError(
            f"{blueprint.name} lacks weights that a {type(model).__name__} needs",
            ", ".join(phrases.first_few(missing)),
            _WHOLE_MODEL,
        )
    embeddings = model.get_input_embeddings().weight.shape[0]
    if blueprint.tokenizer.size > embeddings:
        raise InputError(
            f"the tokenizer of {blueprint.name} has {blueprint.tokenizer.size:,} ids,"
            f" but the model has only {embeddings:,} embeddings",
            "call resize_token_embeddings on the model and save it, or use the tokenizer it was trained with",
        )
    for parameter in model.parameters():
        # Off the mapped file: rotation deletes it, and its alignment would change the last bits of sums.
        parameter.data = parameter.data.clone()
    # The model's own generation settings are copied as a file; transformers refuses to save some of them.
    model.generation_config = transformers.GenerationConfig()
    return model


def stored_dtype(blueprint: Blueprint) -> str:
    return str(blueprint.config.dtype or torch.float32).removeprefix("torch.")


def write_model(model: Any, blueprint: Blueprint, folder: Path) -> None:
    model.save_pretrained(folder, max_shard_size=_PART_SIZE)
    (folder / "generation_config.json").unlink(missing_ok=True)
    for name, content in blueprint.companions.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def set_dropout(config: Any, rate: float) -> None:
    for name, value in config.to_dict().items():
        is_rate = isinstance(value, int | float) and not isinstance(value, bool)
        if is_rate and _DROPOUT_SETTING.search(name) and (rate == 0 or "layerdrop" not in name):
            setattr(config, name, rate)
