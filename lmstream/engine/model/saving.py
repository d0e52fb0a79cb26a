"""Saves a model as a folder that `transformers` loads, with the tensor names of its base model."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig

from lmstream.base.errors import InputError
from lmstream.base.formats import to_json
from lmstream.data.tokenizer.files import write_files
from lmstream.engine.model.layout import Layout
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.towers import attach_towers, detach_towers
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.vocabulary import GENERATION
from lmstream.engine.model.weight_files import find_targets
from lmstream.engine.model.weights import dropout_rates

FILE_BYTES = 2 * 10**9  # the most in one file, which limits how much is gathered or moved to the CPU at once

_LAYER = re.compile(r".*?\.\d+\.|")


def config_to_save(model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype) -> PreTrainedConfig:
    config = copy.deepcopy(model.config)
    # Save the base model's dropout rates. The run applies its `model.dropout` again when it resumes.
    config.get_text_config().update(dropout_rates(spec.config.get_text_config()))
    if type(config) not in model.auto_class._model_mapping:
        # This is the text part of a larger model, such as Mllama, and loads only with the full config.
        text, config = config, copy.deepcopy(spec.config)
        config.text_config = text
    for part in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        part.dtype = dtype
    config.architectures = [type(model).__name__]
    return config


def write_model(model: PreTrainedModel, spec: ModelSpec, folder: Path, dtype: torch.dtype) -> None:
    """Writes the weights as they are, and names `dtype` in the config."""
    attach_towers(model)
    folder.mkdir(parents=True, exist_ok=True)
    if model.layout:
        _write_tensors(_in_layout(model, model.layout, model.state_dict()), folder)
    else:
        model._weight_conversions = None  # gives the family's usual names, whatever the checkpoint's were
        state = {name: each for name, each in model.state_dict().items() if name not in model.absent_weights}
        model.save_pretrained(folder, state_dict=state, max_shard_size=FILE_BYTES)
        (folder / GENERATION).unlink(missing_ok=True)
    config_to_save(model, spec, dtype).save_pretrained(folder)
    write_files(spec.side_files, folder)


def check_layout(model: PreTrainedModel, name: str) -> None:
    """Tries the export's renaming on shapes alone, so that a run cannot train for weeks and then fail it."""
    if not model.layout:
        return
    carried = dict(model.carried)
    attach_towers(model)
    state = {key: each.to("meta") for key, each in model.state_dict().items()}
    difference = model.layout.difference(dict(_in_layout(model, model.layout, state)))
    detach_towers(model)
    model.carried = carried
    if difference:
        raise InputError(
            f"an export of {name} could not have the form of its files: {difference}",
            "load it with transformers, save it with save_pretrained, and set model.name to that copy",
        )


def split_into_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    room = FILE_BYTES
    for name, tensor in tensors:
        size = tensor.numel() * tensor.element_size()
        if size > room and group:
            yield group
            group, room = {}, FILE_BYTES
        group[name] = tensor
        room -= size
    if group:
        yield group


def name_files(sizes: Sequence[Mapping[str, int]]) -> tuple[list[str], dict[str, bytes]]:
    """Given the bytes of each tensor in each weight file, returns the files' names, and any index."""
    if len(sizes) == 1:
        return ["model.safetensors"], {}
    names = [f"model-{number:05d}-of-{len(sizes):05d}.safetensors" for number in range(1, len(sizes) + 1)]
    index = {
        "metadata": {"total_size": sum(sum(each.values()) for each in sizes)},
        "weight_map": {key: name for name, keys in zip(names, sizes, strict=True) for key in keys},
    }
    return names, {"model.safetensors.index.json": to_json(index, indent=2).encode()}


def _in_layout(
    model: PreTrainedModel, layout: Layout, state: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors under the base model's names. Fused ones are split, one layer at a time."""
    from transformers.core_model_loading import revert_weight_conversion

    targets = find_targets(model, layout.tensors)
    copies = {name: each.name for name, each in targets.items() if each.is_copy}
    yield from ((name, state[target]) for name, target in copies.items())
    yield from model.carried.items()
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    converted = targets.keys() - copies.keys()
    for name in sorted(state.keys() - set(copies.values())) if converted else ():
        layers[_LAYER.findall(name)[0]][name] = state[name]
    for layer in layers.values():
        for name, each in revert_weight_conversion(model, layer).items():
            if name in converted:
                yield name, _as_stored(each, layout.tensors[name].shape)


def _as_stored(tensor: Tensor, shape: list[int] | None) -> Tensor:
    """transformers transposes some experts only if their shape does not fit the model, and so never back."""
    is_transposed = tensor.ndim > 1 and list(tensor.shape) != shape == list(tensor.mT.shape)
    return tensor.mT if is_transposed else tensor


def _write_tensors(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    sizes: list[dict[str, int]] = []
    for group in split_into_files(tensors):
        save_file(_unshared(group), folder / f"{len(sizes)}.part", metadata={"format": "pt"})
        sizes.append({name: each.nbytes for name, each in group.items()})
        group.clear()  # frees the split tensors before the next are made
    names, index = name_files(sizes)
    for number, name in enumerate(names):
        (folder / f"{number}.part").rename(folder / name)
    write_files(index, folder)


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses two names for one tensor, yet many models store a tied weight twice."""
    seen, found = set(), {}
    for name, each in tensors.items():
        found[name] = each.clone() if each.data_ptr() in seen else each
        seen.add(each.data_ptr())
    return {name: each.contiguous() for name, each in found.items()}
