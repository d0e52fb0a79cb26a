"""Renames an adapter's weights between a model's text-only class and its whole class, with the towers."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file, save_file

from lmstream.base.formats import to_json
from lmstream.engine.model.spec import ADAPTER_SETTINGS
from lmstream.engine.model.types import PreTrainedModel

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."

_TEXT_ONLY_PATHS = ("model", "lm_head")
# The entries of adapter_config.json that name modules or tensors.
_NAMING = (
    "target_modules",
    "target_parameters",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "trainable_token_indices",
)


def text_paths(model: PreTrainedModel) -> list[str]:
    """Where the class keeps its text model, and its output layer if it has one."""
    paths = {id(each): name for name, each in model.named_modules()}
    body = paths[id(model.get_input_embeddings())].rpartition(".")[0]
    head = model.get_output_embeddings()
    return [body, paths[id(head)]] if head else [body]


def moving(old: Sequence[str], new: Sequence[str]) -> Callable[[str], str]:
    """Returns a function that moves a name from one of the `old` paths to the matching `new` one."""

    def rename(name: str) -> str:
        pairs = (each for each in zip(old, new, strict=False) if f"{name}.".startswith(f"{each[0]}."))
        before, after = next(pairs, ("", ""))
        return after + name.removeprefix(before)

    return rename


@contextmanager
def named_for(model: PreTrainedModel, folder: Path) -> Iterator[Path]:
    """Yields the adapter's folder, or a renamed copy if it was trained on only the text part of `model`."""
    stored = load_file(folder / ADAPTER_WEIGHTS)
    is_text_only = any(name.startswith(f"{PEFT_PREFIX}model.layers.") for name in stored)
    if not is_text_only or "model.layers" in dict(model.named_modules()):
        yield folder
        return
    rename = moving(_TEXT_ONLY_PATHS, text_paths(model))
    settings = json.loads((folder / ADAPTER_SETTINGS).read_bytes())
    for key in _NAMING:
        if isinstance(names := settings.get(key), dict):
            settings[key] = {rename(name): value for name, value in names.items()}
        elif isinstance(names, list):
            settings[key] = [rename(each) if isinstance(each, str) else each for each in names]
    with tempfile.TemporaryDirectory() as copy:
        renamed = {
            PEFT_PREFIX + rename(name.removeprefix(PEFT_PREFIX)): each for name, each in stored.items()
        }
        save_file(renamed, Path(copy, ADAPTER_WEIGHTS))
        Path(copy, ADAPTER_SETTINGS).write_text(to_json(settings))
        yield Path(copy)
