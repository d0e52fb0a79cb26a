"""Linear layers with LoRA, and gated MLPs. Their products add into each other, and they save little."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from lmstream.engine.model.quantized import NF4Linear
from lmstream.engine.model.tiling import has_own_forward

_PLAIN_LAYERS = (nn.Linear, Conv1D, NF4Linear)


class Projection(NamedTuple):
    """The tensors of a linear layer, and of its adapter, which adds `b @ a` to its weight."""

    weight: Tensor | NF4Linear  # one in 4 bits is unpacked for each product
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None

    @staticmethod
    def of(layer: Any) -> "Projection":
        if type(layer) in _PLAIN_LAYERS:
            return Projection(_weight_of(layer), layer.bias, None, None)
        base = layer.base_layer
        a = layer.lora_A["default"].weight * layer.scaling["default"]
        return Projection(_weight_of(base), base.bias, a, layer.lora_B["default"].weight)

    def matrix(self) -> Tensor:
        return self.weight if isinstance(self.weight, Tensor) else self.weight.unpack()

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the outputs, and what lies between the adapter's two factors."""
        outputs = functional.linear(inputs, self.matrix(), self.bias)
        if self.a is None or self.b is None:
            return outputs, None
        between = inputs @ self.a.T
        return outputs.addmm_(between, self.b.T), between

    def backward(
        self, grad: Tensor, inputs: Tensor, between: Tensor, to_inputs: bool, total: Tensor | None = None
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        """Returns the gradient of the inputs if `to_inputs`, added to `total`, and those of its tensors."""
        own = [
            grad.T @ inputs if isinstance(self.weight, Tensor) and self.weight.requires_grad else None,
            grad.sum(0) if self.bias is not None and self.bias.requires_grad else None,
        ]
        if to_inputs:
            total = grad @ self.matrix() if total is None else total.addmm_(grad, self.matrix())
        if self.a is None or self.b is None:
            return total, [*own, None, None]
        grad_between = grad @ self.b
        if total is not None:
            total.addmm_(grad_between, self.a)
        return total, [*own, grad_between.T @ inputs, (between.T @ grad).T]


def _weight_of(layer: Any) -> Any:
    if isinstance(layer, NF4Linear):
        return layer
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it does more than its class's `forward`."""
    forward_hooks = module._forward_hooks or module._forward_pre_hooks
    backward_hooks = module._backward_hooks or module._backward_pre_hooks
    return bool(forward_hooks or backward_hooks) or has_own_forward(module)


def is_projection(layer: Any) -> bool:
    """Whether `Projection` has all that the layer does. Dropout, DoRA and hooks do more."""
    if type(layer) in _PLAIN_LAYERS:
        return not is_hooked(layer)
    return (
        type(layer).__module__ == "peft.tuners.lora.layer"
        and type(layer.base_layer) in _PLAIN_LAYERS
        and list(layer.lora_A) == layer.active_adapters == ["default"]
        and isinstance(layer.lora_dropout["default"], nn.Identity)
        and layer.lora_B["default"].bias is None
        and not (layer.lora_variant or layer.merged or layer.disable_adapters)
        and not any(map(is_hooked, layer.modules()))
    )


def adapted_linear(layer: Any, inputs: Tensor) -> Any:
    """Stands in for the `forward` of peft's linear layer."""
    outputs = _Linear.apply(inputs.flatten(0, -2), *Projection.of(layer))  # type: ignore[no-untyped-call]
    return outputs.unflatten(0, inputs.shape[:-1])


def gated_mlp(mlp: Any, hidden: Tensor) -> Any:
    """Stands in for the `forward` of Llama's MLP."""
    tensors = [each for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj) for each in Projection.of(layer)]
    outputs = _GatedMlp.apply(mlp.act_fn, hidden.flatten(0, -2), *tensors)  # type: ignore[no-untyped-call]
    return outputs.unflatten(0, hidden.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *tensors: Any) -> Tensor:
        outputs, between = Projection(*tensors).forward(inputs)
        _save(ctx, inputs, between, *tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, between, *tensors = _saved(ctx)
        to_inputs = ctx.needs_input_grad[0]
        grad_inputs, grads = Projection(*tensors).backward(grad_output, inputs, between, to_inputs)
        return grad_inputs, *grads


class _GatedMlp(torch.autograd.Function):
    """Saves two of the four wide tensors. The backward pass computes the activation and the product again."""

    @staticmethod
    def forward(ctx: Any, activation: nn.Module, hidden: Tensor, *tensors: Any) -> Tensor:
        gate_proj, up_proj, down_proj = _projections(tensors)
        gate, gate_between = gate_proj.forward(hidden)
        up, up_between = up_proj.forward(hidden)
        outputs, down_between = down_proj.forward(activation(gate).mul_(up))
        ctx.activation = activation
        _save(ctx, hidden, gate, up, gate_between, up_between, down_between, *tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, gate, up, gate_between, up_between, down_between, *tensors = _saved(ctx)
        to_hidden = ctx.needs_input_grad[1]
        gate_proj, up_proj, down_proj = _projections(tensors)
        with torch.enable_grad():
            active = ctx.activation(gate := gate.detach().requires_grad_())
        product = active * up
        grad, down_grads = down_proj.backward(grad_output, product, down_between, True)
        assert grad is not None
        grad_up = torch.mul(grad, active, out=product)
        grad_hidden, up_grads = up_proj.backward(grad_up, hidden, up_between, to_hidden)
        del product, grad_up
        [grad_gate] = torch.autograd.grad(active, gate, grad.mul_(up))
        grad_hidden, gate_grads = gate_proj.backward(grad_gate, hidden, gate_between, to_hidden, grad_hidden)
        return None, grad_hidden, *gate_grads, *up_grads, *down_grads


def _projections(tensors: Sequence[Any]) -> list[Projection]:
    size = len(Projection._fields)
    return [Projection(*tensors[start : start + size]) for start in range(0, len(tensors), size)]


def _save(ctx: Any, *values: Tensor | NF4Linear | None) -> None:
    """Like `save_for_backward`, which takes only tensors."""
    ctx.packed = [each if isinstance(each, NF4Linear) else None for each in values]
    ctx.save_for_backward(*(None if isinstance(each, NF4Linear) else each for each in values))


def _saved(ctx: Any) -> list[Any]:
    return [packed or tensor for packed, tensor in zip(ctx.packed, ctx.saved_tensors, strict=True)]
