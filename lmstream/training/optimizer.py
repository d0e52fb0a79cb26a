"""AdamW with clipping and loss scaling, its state kept by parameter name."""

import math
from typing import Any

import torch
from torch import nn

from lmstream.cluster.device import Device


class Optimizer:
    def __init__(self, model: nn.Module, device: Device) -> None:
        self._parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        spared = {name for name in self._parameters if _is_bias_or_norm(model, name)}
        groups = [
            {
                "params": [each for name, each in self._parameters.items() if name not in spared],
                "decays": True,
            },
            {"params": [each for name, each in self._parameters.items() if name in spared], "decays": False},
        ]
        self._adamw = torch.optim.AdamW([group for group in groups if group["params"]], fused=True)
        self._scaler = device.loss_scaler()
        self._scaler.scale(torch.zeros((), device=device.where))  # it makes its state at its first use
        # Made now, not in the first update: memory then runs out only where a step can be done again.
        for each in self._parameters.values():
            moments = {kind: torch.zeros_like(each) for kind in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[each] = {"step": torch.zeros((), device=each.device), **moments}

    @property
    def loss_scale(self) -> float | None:
        return self._scaler.get_scale() if self._scaler.is_enabled() else None

    def update(self, lr: float, weight_decay: float, clip_norm: float | None, wanted: bool) -> float:
        """Returns the gradient's norm before clipping. Weights change only if it is finite and `wanted`."""
        for group in self._adamw.param_groups:
            group["lr"], group["weight_decay"] = lr, weight_decay if group["decays"] else 0.0
        self._scaler.unscale_(self._adamw)
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), clip_norm or math.inf).item()
        if wanted and math.isfinite(norm):
            self._scaler.step(self._adamw)
        self._scaler.update()
        return norm

    def state_dict(self) -> dict[str, Any]:
        moments = {
            f"{name}.{kind}": tensor
            for name, parameter in self._parameters.items()
            for kind, tensor in self._adamw.state[parameter].items()
        }
        return {"loss_scale": self._scaler.state_dict(), **moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Empty where the checkpoint was written in another precision.
        if loss_scale := state.pop("loss_scale"):
            self._scaler.load_state_dict(loss_scale)
        for key, tensor in state.items():
            name, _, kind = key.rpartition(".")
            self._adamw.state[self._parameters[name]][kind].copy_(tensor)


def _is_bias_or_norm(model: nn.Module, name: str) -> bool:
    owner, _, attribute = name.rpartition(".")
    in_norm = "norm" in type(model.get_submodule(owner)).__name__.lower()
    return in_norm or attribute.endswith("bias") or model.get_parameter(name).ndim < 2
