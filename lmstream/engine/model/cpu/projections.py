"""Linear layers with LoRA, and gated MLPs. Their products add into each other, and they save little."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Projection(NamedTuple):
    """The tensors of a linear layer, and of its adapter, which adds `b @ a` to its weight."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None

    @staticmethod
    def of(layer: Any) -> "Projection":
        if type(layer) is nn.Linear:
            return Projection(layer.weight, layer.bias, None, None)
        a = layer.lora_A["default"].weight * layer.scaling["default"]
        return Projection(layer.base_layer.weight, layer.base_layer.bias, a, layer.lora_B["default"].weight)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the outputs, and what lies between the adapter's two factors."""
        outputs = functional.linear(inputs, self.weight, self.bias)
        if self.a is None or self.b is None:
            return outputs, None
        between = inputs @ self.a.T
        return outputs.addmm_(between, self.b.T), between

    def backward(
        self, grad: Tensor, inputs: Tensor, between: Tensor, total: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Returns the gradient of the inputs, added to `total`, and that of each of its own tensors."""
        total = grad @ self.weight if total is None else total.addmm_(grad, self.weight)
        own = [
            grad.T @ inputs if self.weight.requires_grad else None,
            grad.sum(0) if self.bias is not None and self.bias.requires_grad else None,
        ]
        if self.a is None or self.b is None:
            return total, [*own, None, None]
        grad_between = grad @ self.b
        return total.addmm_(grad_between, self.a), [*own, grad_between.T @ inputs, (between.T @ grad).T]


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it does more than its class's `forward`."""
    forward_hooks = module._forward_hooks or module._forward_pre_hooks
    backward_hooks = module._backward_hooks or module._backward_pre_hooks
    return bool(forward_hooks or backward_hooks) or "forward" in vars(module)


def is_projection(layer: Any) -> bool:
    """Whether `Projection` has all that the layer does. 4 bits, dropout, DoRA and hooks do more."""
    if any(map(is_hooked, layer.modules())):
        return False
    if type(layer) is nn.Linear:
        return True
    return (
        type(layer).__module__ == "peft.tuners.lora.layer"
        and type(layer.base_layer) is nn.Linear
        and list(layer.lora_A) == layer.active_adapters == ["default"]
        and isinstance(layer.lora_dropout["default"], nn.Identity)
        and layer.lora_B["default"].bias is None
        and not (layer.lora_variant or layer.merged or layer.disable_adapters)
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
        ctx.save_for_backward(inputs, between, *tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, between, *tensors = ctx.saved_tensors
        grad_inputs, grads = Projection(*tensors).backward(grad_output, inputs, between)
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
        ctx.save_for_backward(hidden, gate, up, gate_between, up_between, down_between, *tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, gate, up, gate_between, up_between, down_between, *tensors = ctx.saved_tensors
        gate_proj, up_proj, down_proj = _projections(tensors)
        with torch.enable_grad():
            active = ctx.activation(gate := gate.detach().requires_grad_())
        product = active * up
        grad, down_grads = down_proj.backward(grad_output, product, down_between)
        grad_hidden, up_grads = up_proj.backward(torch.mul(grad, active, out=product), hidden, up_between)
        del product
        [grad_gate] = torch.autograd.grad(active, gate, grad.mul_(up))
        grad_hidden, gate_grads = gate_proj.backward(grad_gate, hidden, gate_between, grad_hidden)
        return None, grad_hidden, *gate_grads, *up_grads, *down_grads


def _projections(tensors: Sequence[Any]) -> list[Projection]:
    size = len(Projection._fields)
    return [Projection(*tensors[start : start + size]) for start in range(0, len(tensors), size)]
