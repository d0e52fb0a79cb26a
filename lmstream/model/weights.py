"""Loading a model's weights, and writing a folder that `transformers` loads."""

import copy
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


def load_model(blueprint: Blueprint, auto_class: Any, dropout: float | None = None) -> Any:
    """In fp32 whatever the stored dtype: half-precision weights do not survive AdamW."""
    config = copy.deepcopy(blueprint.config)
    if dropout is not None:
        _set_dropout(config.get_text_config(), dropout)
    with loading(
        f"the weights of {blueprint.name}",
        "set model.name to a whole model of a kind that the task trains",
        name_is_good=True,
    ):
        model, report = auto_class.from_pretrained(
            blueprint.name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{blueprint.name} lacks weights that a {type(model).__name__} needs",
            ", ".join(phrases.first_few(missing)),
            "set model.name to a whole model of a kind that the task trains",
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


def _set_dropout(config: Any, rate: float) -> None:
    for name, value in config.to_dict().items():
        is_rate = isinstance(value, int | float) and not isinstance(value, bool)
        if is_rate and _DROPOUT_SETTING.search(name) and (rate == 0 or "layerdrop" not in name):
            setattr(config, name, rate)
