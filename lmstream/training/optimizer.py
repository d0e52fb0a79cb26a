"""The optimizer, with clipping and loss scaling. Its state is kept by parameter name."""
# MERGED: """Dynamic loss scaling for fp16, by the rule and with the stored state of torch's GradScaler. GradScaler keeps its scale on the device, and the host would wait each time it read it. The host knows each step's gradient norm anyway, and that says whether the step overflowed. """

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lmstream import phrases
from lmstream.distributed.parallel import copy_local_part, local_part
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.errors import InputError

_MOMENTS = ("exp_avg", "exp_avg_sq")


def optimizer_class(kind: str, device: str) -> Any:
    if kind == "adafactor":
        from transformers.optimization import Adafactor  # torch's own scales the rate by each weight's size

        return Adafactor
    if kind == "adamw":
        return torch.optim.AdamW
    remedy = "or set train.optimizer=adamw, which is fused too"
    try:
        from apex.optimizers import FusedAdam
    except ImportError:
        raise InputError(
            "train.optimizer=apex needs NVIDIA's apex, which is not installed",
            "build it from github.com/NVIDIA/apex (the PyPI package of that name is something else)",
            remedy,
        ) from None
    if device != "cuda":
        raise InputError("train.optimizer=apex works only on CUDA", f"use a GPU, {remedy}")
    try:
        FusedAdam([nn.Parameter(torch.zeros(1))])
    except (RuntimeError, ImportError) as error:
        raise InputError(
            f"train.optimizer=apex needs apex's CUDA extension: {phrases.first_line(error)}",
            "build apex again with APEX_CPP_EXT=1 APEX_CUDA_EXT=1",
            remedy,
        ) from None
    return FusedAdam


class Optimizer:
    """It starts with no weights, and so with no memory: `follow` takes on those that are being trained."""

    def __init__(self, engine: Engine, kind: str, epsilon: float) -> None:
        self._engine, self._kind = engine, kind
        self._class = optimizer_class(kind, engine.device.torch_device.type)
        self._options = {
            "adamw": {"eps": epsilon, "fused": True},
            "apex": {"eps": epsilon},
            "adafactor": {"lr": 0.0, "relative_step": False, "scale_parameter": False},
        }[kind]
        self._trained: dict[str, nn.Parameter] = {}
        self._state: dict[str, dict[str, Any]] = {}
        self._inner: Any = None
        self._scaling = LossScale() if engine.device.precision == "fp16" else None

    @property
    def loss_scale(self) -> float | None:
        return self._scaling.scale if self._scaling else None

    def follow(self) -> None:
        """State is made now, not in an update: memory then runs out only where a step can be redone."""
        engine = self._engine
        trained = {name: each for name, each in engine.parallel.weights.items() if each.requires_grad}
        remedies = MemoryEstimate.of(engine, self._kind).remedies(engine.device)
        with engine.dist.sync_errors(), engine.device.explaining_oom("the optimizer's state", *remedies):
            state = {name: self._state.get(name) or self._fresh(each) for name, each in trained.items()}
        self._trained, self._state = trained, state
        self._build()

    def rehearse(self) -> None:
        """Takes the memory that an update takes for a moment, while running out of it still does no harm."""
        if self._kind == "adafactor":
            largest = max(self._trained.values(), key=torch.numel)
            largest.new_empty(2, *largest.shape)

    def gradient_norm(self) -> Tensor:
        """Of this process's part of the gradient, times the loss scale. It stays on the device."""
        gradients, device = self._gradients(), self._engine.device
        if not device.is_cpu:
            return nn.utils.get_total_norm(gradients)
        # A dot product is several times as fast there as a norm.
        squares = sum(torch.dot(flat, flat).item() for flat in (each.reshape(-1) for each in gradients))
        return torch.tensor(math.sqrt(squares), dtype=torch.float64)

    def update(
        self, lr: float, weight_decay: float, clip_norm: float | None, norm: float, wanted: bool
    ) -> None:
        """Weights change only if that is `wanted`, and the whole gradient's unscaled `norm` is finite."""
        for group in self._inner.param_groups:
            group["lr"], group["weight_decay"] = lr, weight_decay if group["decays"] else 0.0
        if wanted and math.isfinite(norm):
            clipping = clip_norm / (norm + 1e-6) if clip_norm and norm > clip_norm else 1
            if (factor := clipping / (self.loss_scale or 1)) != 1:
                torch._foreach_mul_(self._gradients(), factor)
            self._inner.step()
            if self._kind == "apex":
                torch._foreach_add_([each["step"] for each in self._state.values()], 1)
        if self._scaling:
            self._scaling.update(overflowed=not math.isfinite(norm))

    def state_dict(self) -> dict[str, Any]:
        kept = {f"{name}.{key}": value for name, state in self._state.items() for key, value in state.items()}
        loss_scale = self._scaling.state_dict() if self._scaling else {}
        return {"loss_scale": loss_scale, "factored": self._kind == "adafactor", **kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Empty where the checkpoint was written in another precision.
        if (loss_scale := state.pop("loss_scale")) and self._scaling:
            self._scaling = LossScale(**loss_scale)
        factored = state.pop("factored")
        for key, value in state.items() if factored == (self._kind == "adafactor") else ():
            name, _, kind = key.rpartition(".")
            if name not in self._trained:  # it has been frozen since
                continue
            if not factored:
                copy_local_part(self._state[name][kind], value)
            else:
                is_tensor = isinstance(value, Tensor)
                self._state[name][kind] = (
                    value.to(self._engine.device.torch_device, copy=True) if is_tensor else value
                )
        self._build()

    def _fresh(self, weight: Tensor) -> dict[str, Any]:
        if self._kind == "adafactor":
            return {}  # it makes its own, which is small
        moments = {kind: torch.zeros_like(weight) for kind in _MOMENTS}
        return {"step": torch.zeros((), device=self._engine.device.torch_device), **moments}

    def _build(self) -> None:
        groups: dict[tuple[bool, int], dict[str, Any]] = {}
        for name, each in self._trained.items():
            decays = not _is_bias_or_norm(self._engine.model, name)
            # apex counts steps by group, and a weight that was unfrozen late has taken fewer.
            steps = int(self._state[name]["step"]) if self._kind == "apex" else 0
            groups.setdefault((decays, steps), {"params": [], "decays": decays, "step": steps})[
                "params"
            ].append(each)
        self._inner = self._class(list(groups.values()), **self._options)
        self._inner.state.update({each: self._state[name] for name, each in self._trained.items()})

    def _gradients(self) -> list[Tensor]:
        return [local_part(each.grad) for each in self._trained.values() if each.grad is not None]


def _is_bias_or_norm(model: nn.Module, name: str) -> bool:
    owner, _, attribute = name.rpartition(".")
    in_norm = "norm" in type(model.get_submodule(owner)).__name__.lower()
    return in_norm or attribute.endswith("bias") or model.get_parameter(name).ndim < 2


@dataclass
class LossScale:
    scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    _growth_tracker: int = 0  # steps since the scale last changed

    def update(self, overflowed: bool) -> None:
        self._growth_tracker += 1
        if overflowed or self._growth_tracker >= self.growth_interval:
            self.scale *= self.backoff_factor if overflowed else self.growth_factor
            self._growth_tracker = 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)
