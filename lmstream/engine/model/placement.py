"""Moves a loaded model to its device, a tensor at a time, in the dtypes that it will train in."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from lmstream.base.config.schema import Config
from lmstream.engine.device.device import DTYPES, Device
from lmstream.engine.device.host_memory import MappedFiles
from lmstream.engine.model.experts import use_grouped_products
from lmstream.engine.model.quantized import NF4Experts, NF4Linear, quantizable_experts, quantizable_layers
from lmstream.engine.model.types import PreTrainedModel


@dataclass(frozen=True)
class WeightFormat:
    """How a model's weights are held in memory."""

    dtype: str = "fp32"  # of every weight, except as the other fields say
    lora: bool = False  # the trained weights are in fp32
    quantized: bool = False  # the frozen matrices of the layers are in NF4
    with_experts: bool = True  # those matrices include the fused experts
    masters: str | None = None  # the dtype of the exact weights in main memory, if the optimizer is there

    @classmethod
    def for_training(cls, config: Config, device: Device) -> Self:
        """Like `of`, but under train.offload=[optimizer] a GPU holds only a copy in the passes' precision."""
        held = cls.of(config, device.precision)
        if "optimizer" not in config.train.offload or device.torch_device.type != "cuda":
            return held
        return replace(
            held, dtype=held.dtype if held.lora else device.precision, masters=config.train.weights
        )

    @classmethod
    def of(cls, config: Config, precision: str) -> Self:
        if not config.lora.rank:
            return cls(config.train.weights)
        base = config.lora.base
        dtype = precision if base in ("auto", "nf4") else base
        with_experts = config.lora.expert_rank is not None
        return cls(dtype, lora=True, quantized=base == "nf4", with_experts=with_experts)

    @property
    def name(self) -> str:
        return "nf4" if self.quantized else self.dtype

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def trained_itemsize(self) -> int:
        return 4 if self.lora else self.itemsize

    @property
    def exact(self) -> Self:
        """The format that the optimizer updates, and that checkpoints store."""
        return replace(self, dtype=self.masters, masters=None) if self.masters and not self.lora else self

    def has_master(self, weight: Tensor) -> bool:
        """Except under LoRA, a frozen weight has one too, because checkpoints store it exactly."""
        return bool(self.masters) and (weight.requires_grad or not self.lora)

    def dtypes(self, model: PreTrainedModel) -> dict[str, torch.dtype]:
        """The dtype of each floating-point weight, by name. transformers keeps a few in fp32."""
        kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
        if self.dtype == "fp16" or self.quantized:
            kept += getattr(model, "_keep_in_fp32_modules", None) or ()

        def needs_fp32(name: str, weight: Tensor) -> bool:
            is_adapter = self.lora and (weight.requires_grad or ".lora_" in name)
            return is_adapter or any(f".{part}." in f".{name}." for part in kept)

        return {
            name: torch.float32 if needs_fp32(name, each) else DTYPES[self.dtype]
            for name, each in model.named_parameters()
            if each.is_floating_point()
        }

    def quantized_weights(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """Every tensor that `Placement` will put in 4 bits, by name. A pass unpacks one of them at a time."""
        matrices = {f"{name}.weight": each.weight for name, each in self.quantized_layers(model).items()}
        return matrices | self.quantized_experts(model)

    def quantized_layers(self, model: PreTrainedModel) -> dict[str, Any]:
        """The modules to replace by NF4Linear, by name."""
        return quantizable_layers(model, self._kept_in_fp32(model)) if self.quantized else {}

    def quantized_experts(self, model: PreTrainedModel) -> dict[str, nn.Parameter]:
        """The tensors to replace by NF4Experts, by name."""
        is_wanted = self.quantized and self.with_experts
        return quantizable_experts(model, self._kept_in_fp32(model)) if is_wanted else {}

    def _kept_in_fp32(self, model: PreTrainedModel) -> set[str]:
        dtypes = replace(self, dtype="bf16").dtypes(model)
        return {name for name, each in dtypes.items() if each == torch.float32}


class Placement:
    """Copies a model's weights out of their memory-mapped files, to a device and into a format.

    The CPU needs a copy too: rotation deletes a checkpoint's files, and their alignment affects rounding.
    If the format has masters, `model.originals` keeps what they start from, each with its master's dtype.
    """

    def __init__(self, model: PreTrainedModel, weights: WeightFormat, device: torch.device) -> None:
        self._model, self._weights, self._device = model, weights, device
        self._pending = {id(model.get_parameter(name)): each for name, each in weights.dtypes(model).items()}
        self._files = MappedFiles()
        if weights.masters:
            model.originals = {
                name: (each.data, dtype)
                for name, dtype in weights.exact.dtypes(model).items()
                if weights.has_master(each := model.get_parameter(name))
            }
        use_grouped_products(model)

    def place_all(self) -> None:
        dtype = DTYPES[self._weights.dtype]
        for name, layer in self._weights.quantized_layers(self._model).items():
            self._model.set_submodule(name, NF4Linear(layer, dtype, self._device))
            self._pending.pop(id(layer.weight))
            self._files.release(layer.weight)
        # By name, so that each tensor is freed once it is packed: loading has stacked most of them in memory.
        for name in list(self._weights.quantized_experts(self._model)):
            path, _, attribute = name.rpartition(".")
            weight = self._model.get_parameter(name)
            NF4Experts(self._model.get_submodule(path), attribute, dtype, self._device)
            self._pending.pop(id(weight))
            self._files.release(weight)
        self.place(self._model)

    def place(self, module: nn.Module) -> None:
        """Places those weights of `module` that are not placed yet. FSDP calls it for one layer at a time."""
        for each in module.modules():
            # FSDP has replaced the weights of the layers that it has sharded.
            if not any(hasattr(weight, "device_mesh") for weight in each.parameters(recurse=False)):
                each._apply(self._copy, recurse=False)
                if (
                    self._device.type == "cpu"
                    and self._weights.itemsize < 4
                    and isinstance(each, nn.LayerNorm)
                ):
                    each.register_forward_pre_hook(_cast_to_weight)

    def _copy(self, tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter)
        if is_weight and id(tensor) not in self._pending:
            return tensor  # it is tied to one that has been placed, or it is quantized
        dtype = self._pending.pop(id(tensor)) if is_weight else tensor.dtype
        # It travels in its stored dtype, so the host never holds a wider copy.
        copy = tensor.to(self._device).to(dtype, copy=tensor.device == self._device)
        # Releasing an original would undo any change to it since it was loaded.
        if not (is_weight and self._weights.has_master(tensor)):
            self._files.release(tensor)
        return copy


def _cast_to_weight(norm: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A CPU's layer norm refuses fp32 input for half-precision weights, and autocast does not cast it."""
    if inputs and isinstance(norm.weight, Tensor) and torch.is_autocast_enabled("cpu"):
        return (inputs[0].to(norm.weight.dtype), *inputs[1:])
    return inputs
