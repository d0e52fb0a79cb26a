"""The optimizer step: unscaling, clipping and updating. `lmstream/engine/optimizers/` has the algorithms."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lmstream.base import migrations
from lmstream.base.config.schema import TrainSettings
from lmstream.engine.device.device import Device
from lmstream.engine.distributed.offload import OptimizerOffload
from lmstream.engine.distributed.parallel import copy_local_shard, local_shard
from lmstream.engine.engine import Engine
from lmstream.engine.memory import USE_LESS_MEMORY, MemoryEstimate
from lmstream.engine.optimizers.rounding import cast_matrices, dither, fits_bf16, round_into, rounding_noise
from lmstream.engine.optimizers.spec import OptimizerSpec, ParamGroup, assign_groups, optimizer_spec


@dataclass
class LossScale:
    """Dynamic loss scaling for fp16, with the rule and the stored state of torch's GradScaler.

    GradScaler keeps its scale on the device, so the host would wait for the GPU at each read. The host
    reads the gradient norm anyway, and that tells whether the step overflowed.
    """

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


class Optimizer:
    """Clips and unscales the gradient, steps each algorithm, and keeps their state by weight name.

    It takes no memory until `allocate_state` is called. Under train.offload=[optimizer] it works on the CPU,
    on the masters of the model's weights.
    """

    def __init__(self, engine: Engine, settings: TrainSettings) -> None:
        self._engine, self._settings, self._spec = engine, settings, optimizer_spec(settings.optimizer)
        self._trained: dict[str, nn.Parameter] = {}
        self._groups: dict[str, ParamGroup] = {}  # by the name of each trained weight
        self._torch_optimizers: dict[OptimizerSpec, torch.optim.Optimizer] = {}
        self._state: dict[str, dict[str, Any]] = {}
        self._undithered: list[Tensor] = []
        self._temporary_bytes = 0
        self._scaling = LossScale() if engine.device.precision == "fp16" else None
        self._offload = engine.parallel if isinstance(engine.parallel, OptimizerOffload) else None
        self._device = Device(torch.device("cpu"), "fp32") if self._offload else engine.device

    @property
    def loss_scale(self) -> float | None:
        return self._scaling.scale if self._scaling else None

    def allocate_state(self) -> None:
        """Takes on the weights that are trainable now. Call it again whenever more are unfrozen."""
        engine, memory = self._engine, MemoryEstimate.of(self._engine, self._settings.optimizer)
        in_model = {name: each for name, each in engine.parallel.weights.items() if each.requires_grad}
        groups = assign_groups(self._settings.optimizer, engine.model, in_model)
        with (
            engine.dist.sync_errors(),
            self._device.explaining_oom("the optimizer's state", USE_LESS_MEMORY),
        ):
            trained = engine.parallel.weights_to_update()
            state = {
                name: self._state.get(name) or groups[name].algorithm.initial_state(each)
                for name, each in trained.items()
            }
        self._trained, self._state = trained, state
        self._groups = groups
        self._undithered = self._find_undithered()
        self._temporary_bytes = memory.update_bytes // memory.shards
        self._build()

    def check_step_fits(self) -> None:
        """Allocates and frees the temporary memory of `step`, while an out-of-memory error can be retried."""
        if self._temporary_bytes:
            next(iter(self._trained.values())).new_empty(self._temporary_bytes, dtype=torch.uint8)

    def gradient_norm(self) -> Tensor:
        """The norm of this process's part of the gradient, times the loss scale. It stays on the device."""
        if self._offload:
            return self._offload.gradient_norm()
        gradients = self._gradients()
        if not self._engine.device.is_cpu:
            norm: Tensor = torch.stack(torch._foreach_norm(gradients, 2, torch.float32)).norm()
            return norm
        # On a CPU, a dot product is several times as fast as a norm.
        squares = sum(
            torch.dot(flat, flat).item() for flat in (each.reshape(-1).float() for each in gradients)
        )
        return torch.tensor(math.sqrt(squares), dtype=torch.float64)

    def step(
        self, lr: float, weight_decay: float, clip_norm: float | None, norm: float, skip: bool, seed: int
    ) -> None:
        """Updates the weights, unless told to `skip`. `norm` is the unscaled norm of the whole gradient.

        `seed` decides how the updates of bf16 weights are rounded.
        """
        for optimizer in self._torch_optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]
                group["weight_decay"] = weight_decay if group["decays"] else 0.0
        if not skip:
            for number, weight in enumerate(self._undithered):
                dither(local_shard(weight.detach()), rounding_noise(seed + number, self._device))
            self._undithered = []
            clipping = clip_norm / (norm + 1e-6) if clip_norm and norm > clip_norm else 1
            factor = clipping / (self.loss_scale or 1)
            if self._offload or self._engine.weights.trained_itemsize < 4:
                self._step_each_weight(factor, rounding_noise(seed, self._device))
            else:
                if factor != 1:
                    torch._foreach_mul_(self._gradients(), factor)
                for algorithm, optimizer in self._torch_optimizers.items():
                    algorithm.step(optimizer)
        if self._scaling:
            self._scaling.update(overflowed=not math.isfinite(norm))

    def state_dict(self) -> dict[str, Any]:
        kept = {f"{name}.{key}": value for name, state in self._state.items() for key, value in state.items()}
        loss_scale, layout = self._scaling.state_dict() if self._scaling else {}, self._spec.state_layout
        if self._scaling:
            kept["fp32_modules"] = self._engine.model.fp32_modules.names
        return {"loss_scale": loss_scale, "factored": layout == "adafactor", "layout": layout, **kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fp32_modules = state.pop("fp32_modules", [])
        # The stored loss scale is empty if the checkpoint was written in another precision.
        if (loss_scale := state.pop("loss_scale")) and self._scaling:
            self._scaling = LossScale(**loss_scale)
            self._engine.model.fp32_modules.restore(fp32_modules)
        layout = migrations.optimizer_layout(state.pop("layout", None), state.pop("factored"))
        for stored_key, value in state.items() if layout == self._spec.state_layout else ():
            name, _, key = stored_key.rpartition(".")
            if name not in self._trained:  # it has been frozen since
                continue
            allocated = self._state[name].get(key)
            # A state keeps the dtype that it was stored in, such as 8 bits for an embedding's moments.
            if isinstance(allocated, Tensor) and allocated.dtype == value.dtype:
                copy_local_shard(allocated, value)
            elif isinstance(value, Tensor):
                self._state[name][key] = value.to(self._device.torch_device, copy=True)
            else:
                self._state[name][key] = value
        self._build()

    def _step_each_weight(self, factor: float, noise: Tensor) -> None:
        """An updated master is on its way to the GPU while the CPU updates the next."""
        names: dict[Tensor, str] = {each: name for name, each in self._trained.items()}
        for algorithm, optimizer in self._torch_optimizers.items():
            for weight in _step_through_fp32(algorithm, optimizer, factor, noise):
                if self._offload:
                    self._offload.upload(names[weight])

    def _find_undithered(self) -> list[Tensor]:
        """The trained fp32 weights that autocast rounds, and that still have the values of a bf16 base."""
        engine = self._engine
        if engine.device.precision != "bf16" or engine.weights.lora or engine.weights.exact.dtype != "fp32":
            return []
        names = cast_matrices(engine.model)
        matrices = (each for name, each in self._trained.items() if name in names and each.is_contiguous())
        return [each for each in matrices if fits_bf16(local_shard(each.detach()))]

    def _build(self) -> None:
        torch_groups: dict[OptimizerSpec, dict[Hashable, dict[str, Any]]] = defaultdict(dict)
        states: dict[OptimizerSpec, dict[Tensor, dict[str, Any]]] = defaultdict(dict)
        for name, weight in self._trained.items():
            algorithm, _, lr_scale, decays = self._groups[name]
            options = algorithm.group_options(self._state[name]) | {"lr_scale": lr_scale, "decays": decays}
            alike = torch_groups[algorithm].setdefault(tuple(options.items()), {"params": [], **options})
            alike["params"].append(weight)
            states[algorithm][weight] = self._state[name]
        self._torch_optimizers = {}
        for algorithm, groups in torch_groups.items():
            optimizer = algorithm.build(list(groups.values()), self._settings)
            optimizer.state.update(states[algorithm])
            self._torch_optimizers[algorithm] = optimizer

    def _gradients(self) -> list[Tensor]:
        return [local_shard(each.grad) for each in self._trained.values() if each.grad is not None]


@torch.no_grad()
def _step_through_fp32(
    algorithm: OptimizerSpec, optimizer: torch.optim.Optimizer, factor: float, noise: Tensor
) -> Iterator[Tensor]:
    """Updates one weight at a time, and yields it. One in bf16 is copied to fp32, and rounded back."""
    groups, states = optimizer.param_groups, optimizer.state
    for group in groups:
        for weight in (each for each in group["params"] if each.grad is not None):
            copy, state = weight.detach().float(), states[weight]
            copy.grad = weight.grad.float()
            if factor != 1:
                copy.grad.mul_(factor)
            optimizer.param_groups = [group | algorithm.group_options(state) | {"params": [copy]}]
            optimizer.state = defaultdict(dict, {copy: state})
            algorithm.step(optimizer)
            if weight.dtype != copy.dtype:
                round_into(local_shard(weight.detach()), local_shard(copy), noise)
            del copy, optimizer.param_groups, optimizer.state  # free it before the next is made
            yield weight
    optimizer.param_groups, optimizer.state = groups, states
