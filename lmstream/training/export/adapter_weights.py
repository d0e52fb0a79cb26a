"""What an adapter changes in a model, read from peft's layers. Several are joined and written as one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from lmstream.engine.model.lora import peft_key
from lmstream.engine.model.low_rank import LowRank, joined
from lmstream.engine.model.types import PreTrainedModel


class NotLowRankError(ValueError):
    """The adapter does more than add a product to a matrix, as DoRA does."""


class Target(NamedTuple):
    """A matrix that has an adapter."""

    module: str
    parameter: str | None = None  # set if the adapter is on one tensor of the module, as for experts
    position: int = 0  # of that tensor in its module, which decides how peft nests their adapters
    is_embedding: bool = False

    @property
    def name(self) -> str:
        return f"{self.module}.{self.parameter}" if self.parameter else self.module

    @property
    def weight(self) -> str:
        return f"{self.module}.{self.parameter or 'weight'}"


@dataclass(frozen=True)
class AdapterWeights:
    """An adapter's weights, by their names in the model without adapters."""

    factors: dict[Target, LowRank]
    rows: dict[str, dict[int, Tensor]]  # by table and token
    whole: dict[str, Tensor]  # the tensors that it replaces, such as a classifier's head
    copied_modules: list[str]  # peft's `modules_to_save`, whose tensors are among `whole`

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """Reads the adapter that `attach_adapters` has loaded."""
        if (kind := model.peft_config["default"].peft_type) != "LORA":
            raise NotLowRankError(kind.value)
        factors: dict[Target, LowRank] = {}
        rows = {}
        copied = []
        whole = {
            _plain_name(name): each.data
            for name, each in model.named_parameters()
            if each.requires_grad and ".default." not in f"{name}."
        }
        for path, module in model.named_modules():
            name = _plain_name(path)
            if hasattr(module, "lora_A"):
                factors |= _factors_of(name, module)
            elif "token_adapter" in module._modules and not module.token_adapter.tied_adapter:
                layer = module.token_adapter
                values = layer.trainable_tokens_delta["default"].data
                rows[name] = dict(zip(layer.token_indices["default"], values, strict=True))
            elif "modules_to_save" in module._modules:
                copied.append(name)
                whole |= module.modules_to_save["default"].state_dict(prefix=f"{name}.")
        return cls(factors, rows, whole, copied)

    def after(self, earlier: Sequence[Self], model: PreTrainedModel, alpha: float) -> Self:
        """Joins the adapters that were merged into `model` with this one, which is attached to it.

        Every joined adapter has the same `alpha`. Replaced tensors and rows take their values in `model`.
        """
        adapters = [*earlier, self]
        whole = {name: _value(model, name) for each in adapters for name in each.whole}
        parts: dict[Target, list[LowRank]] = {}
        rows: dict[str, dict[int, Tensor]] = {}
        for each in adapters:
            for target, factors in each.factors.items():
                if each is self or target.weight not in whole:
                    parts.setdefault(target, []).append(factors)
            for table in (name for name in each.rows if f"{name}.weight" not in whole):
                tokens = sorted({*rows.get(table, ()), *each.rows[table]})
                rows[table] = dict(zip(tokens, _rows(model, table, tokens, self.rows), strict=True))
        sums = {key: joined(each, alpha / sum(part.rank for part in each)) for key, each in parts.items()}
        return type(self)(
            sums, rows, whole, sorted({name for each in adapters for name in each.copied_modules})
        )

    def renamed(self, rename: Callable[[str], str]) -> Self:
        return type(self)(
            {key._replace(module=rename(key.module)): each for key, each in self.factors.items()},
            {rename(name): each for name, each in self.rows.items()},
            {rename(name): each for name, each in self.whole.items()},
            [rename(name) for name in self.copied_modules],
        )

    def settings(self) -> dict[str, Any]:
        """The entries of adapter_config.json that say where the weights go."""
        ranks = {key.name: each.rank for key, each in self.factors.items()}
        modules = [key.name for key in self.factors if not key.parameter]
        [(usual, _)] = Counter(ranks[name] for name in modules or ranks).most_common(1)
        settings = {
            "r": usual,
            "rank_pattern": {name: rank for name, rank in ranks.items() if rank != usual},
            "alpha_pattern": {},
            "target_modules": modules,
            "target_parameters": [key.name for key in self.factors if key.parameter] or None,
            "trainable_token_indices": {name: list(each) for name, each in self.rows.items()} or None,
            "modules_to_save": self.copied_modules or None,
        }
        return settings | ({"lora_dropout": 0.0} if settings["target_parameters"] else {})

    def tensors(self) -> dict[str, Tensor]:
        """The contents of adapter_model.safetensors."""
        found: dict[str, Tensor] = {}
        for key, each in self.factors.items():
            outer = sum(
                other.module == key.module and other.position > key.position for other in self.factors
            )
            path = key.module + ".base_layer" * outer
            form = "{}.lora_embedding_{}" if key.is_embedding else "{}.lora_{}.weight"
            found |= {form.format(path, "A"): each.a, form.format(path, "B"): each.b}
        for name, rows in self.rows.items():
            found[f"{name}.token_adapter.trainable_tokens_delta"] = torch.stack(list(rows.values()))
        wrappers = Counter(key.module for key in self.factors)
        for name, tensor in self.whole.items():
            module, _, leaf = name.rpartition(".")
            found[f"{module}{'.base_layer' * wrappers[module]}.{leaf}"] = tensor
        return {
            peft_key(name): each.clone(memory_format=torch.contiguous_format) for name, each in found.items()
        }


def _factors_of(name: str, layer: Any) -> dict[Target, LowRank]:
    """Returns nothing for an adapter that peft has created, but for which the folder held no weights."""
    if "default" in layer.lora_embedding_A:
        target = Target(name, is_embedding=True)
        a, b = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
    else:
        parameter = getattr(layer, "parameter_name", None)
        position = list(layer.get_base_layer()._parameters).index(parameter) if parameter else 0
        target = Target(name, parameter, position)
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    if layer.lora_variant or layer.lora_bias.get("default") or a.ndim != 2:
        raise NotLowRankError("a variant of LoRA, such as DoRA")
    if not (a.requires_grad or (a.any() and b.any())):
        return {}
    return {target: LowRank(a.data, b.data, layer.r["default"], layer.scaling["default"])}


def _plain_name(name: str) -> str:
    return name.replace(".base_layer", "").replace(".token_adapter", "")


def _unwrapped(model: PreTrainedModel, name: str) -> nn.Module:
    module = model.get_submodule(name)
    module = getattr(module, "token_adapter", module)
    unwrapped: nn.Module = module.get_base_layer() if hasattr(module, "get_base_layer") else module
    return unwrapped


def _value(model: PreTrainedModel, name: str) -> Tensor:
    """A tensor of `model`, with any trained rows, but without its low-rank adapter."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path) if leaf == "weight" else _unwrapped(model, path)
    value: Tensor = getattr(module, leaf).detach()
    return value


def _rows(
    model: PreTrainedModel, table: str, tokens: Sequence[int], trained: dict[str, dict[int, Tensor]]
) -> list[Tensor]:
    stored: Any = _unwrapped(model, table).weight
    return [trained.get(table, {}).get(token, stored.data[token]).float() for token in tokens]
