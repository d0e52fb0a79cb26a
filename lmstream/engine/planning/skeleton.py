"""Builds a run's model from its config alone, on the meta device, where weights take no memory."""

import copy
from dataclasses import dataclass, field
from typing import Any, Self, cast

import torch
import transformers
from torch import nn

from lmstream.base.config.schema import Config
from lmstream.engine.model.dequantize import check_not_quantized
from lmstream.engine.model.load_errors import WORKING_FAMILY, loading
from lmstream.engine.model.positions import as_adapter_needs
from lmstream.engine.model.spec import ModelSpec, base_and_adapter, load_model_config
from lmstream.engine.model.towers import detach_towers
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.weights import model_class, set_dropout
from lmstream.engine.model_transform import choose_weights
from lmstream.engine.tasks.build import block_size_for, task_kind


@dataclass
class Skeletons:
    """The model of a run, without values. It is built once for each choice of trained weights."""

    model_config: transformers.PreTrainedConfig
    block_size: int
    _built: dict[str, PreTrainedModel] = field(default_factory=dict)

    @classmethod
    def of(cls, config: Config) -> Self:
        """Reads config.json, and no other file of the model."""
        name, adapter = base_and_adapter(config.model.name)
        stored = as_adapter_needs(load_model_config(name), adapter)
        check_not_quantized(name, stored)
        # The block size depends on the config only, so this spec needs no tokenizer.
        spec = ModelSpec(name, stored, cast(Any, None), {}, from_scratch=config.model.from_scratch)
        spec = spec.with_context(config.model.context)
        text = spec.config.get_text_config()
        if config.model.dropout is not None:
            set_dropout(text, config.model.dropout)
        if getattr(text, "pad_token_id", None) is None:
            text.pad_token_id = 0  # a decoder that classifies needs one
        return cls(spec.config, block_size_for(config, spec))

    def model_for(self, config: Config) -> PreTrainedModel:
        """The model, with the adapters and the frozen weights that these settings give it."""
        key = repr((config.lora.model_dump(exclude={"base"}), config.unfreeze))
        if key not in self._built:
            self._built[key] = self._build(config)
        return self._built[key]

    def _build(self, config: Config) -> PreTrainedModel:
        name = config.model.name
        auto_class = model_class(task_kind(config.task).objective.auto_class, self.model_config)
        with torch.device("meta"):
            with loading(f"the architecture of {name} for task={config.task}", WORKING_FAMILY):
                model = auto_class.from_config(
                    copy.deepcopy(self.model_config), dtype=torch.float32, trust_remote_code=False
                )
            detach_towers(model)
            model.towers = {}  # `carried` still has their tensors
            model.new_weights = []
            for each in model.modules() if config.lora.rank else ():
                if type(each).__name__ == "FalconLinear":  # LoRA would need values to recognize it
                    each.__class__ = nn.Linear
            choose_weights(model, config)
        return model
