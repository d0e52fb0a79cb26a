"""The tensors in a model's files, and where each goes in the model that transformers builds from them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from torch import Tensor
from transformers import PreTrainedConfig

from lmstream.data.tokenizer import hub
from lmstream.engine.model.dequantize import BLOCK_SCALE, dequantize_tensor, dequantized_headers, is_quantized
from lmstream.engine.model.types import PreTrainedModel


class Target(NamedTuple):
    """The tensor of a model that a stored tensor is loaded into."""

    name: str
    is_copy: bool  # otherwise transformers converts it, as when it fuses the matrices of all experts


@dataclass(frozen=True)
class WeightFiles:
    """A model's weight files. Those in MXFP4 or FP8 appear as if they had been dequantized."""

    paths: list[Path]
    config: PreTrainedConfig  # as it is stored, with any quantization
    headers: dict[str, Tensor]  # each stored tensor, on the meta device

    @classmethod
    def of(cls, name: str, config: PreTrainedConfig) -> Self:
        paths = [each for each in hub.weight_files(name) if each.suffix != ".json"]
        headers = {key: each for path in paths for key, each in _load(path, "meta").items()}
        return cls(paths, config, dequantized_headers(name, headers) if is_quantized(config) else headers)

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        """Returns copies of these tensors, without any that cannot be dequantized."""
        stored: dict[str, Tensor] = {}
        for path in self.paths if names else ():
            tensors = _load(path, "cpu")
            stored |= {key: tensors[key].clone() for key in tensors if key.removesuffix(BLOCK_SCALE) in names}
        if not is_quantized(self.config):
            return stored
        found = {name: dequantize_tensor(name, stored, self.config) for name in names}
        return {name: each for name, each in found.items() if each is not None}


def find_targets(model: PreTrainedModel, stored: Iterable[str]) -> dict[str, Target]:
    """Renames stored tensors as `from_pretrained` does. Those that the model has no place for are absent."""
    from transformers import conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    state, prefix = model.state_dict(), model.base_model_prefix
    conversions = conversion_mapping.get_model_conversion_mapping(model)
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    renamings = [each for each in conversions if not isinstance(each, WeightConverter)]
    targets = {}
    for name in stored:
        target, converter = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, converter = name, None
        if target in state:
            targets[name] = Target(target, is_copy=converter is None)
    # As after `from_pretrained`, these are what `revert_weight_conversion` will undo.
    model._weight_conversions = [each for each in conversions if each.was_used()]
    return targets


def _load(path: Path, device: str) -> dict[str, Tensor]:
    from transformers.modeling_utils import load_state_dict

    return dict(load_state_dict(path, map_location=device))
