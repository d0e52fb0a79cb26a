"""`train.optimizer=adamw8bit`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmstream.base.config.schema import TrainSettings
from lmstream.base.imports import import_bitsandbytes
from lmstream.engine.model.quantized import check_bitsandbytes
from lmstream.engine.optimizers.spec import NamedParameter, OptimizerSpec, ParamGroup, TrainedSizes

_BLOCK = 256  # elements that share a scale
_SLICE = 2**30  # the most elements for one call of a kernel, which counts them in 32 bits


class AdamW8bit(OptimizerSpec):
    """bitsandbytes' AdamW, which keeps each moment in 8 bits.

    Embeddings keep 32, as a frequent token's moments would round those of its rare neighbours to zero.
    So do tensors of under 4,096 elements.
    """

    state_layout = "adam8bit"
    can_offload = False  # a CPU takes over 30 times as long as for AdamW

    def check(self, device: torch.device) -> None:
        check_bitsandbytes("train.optimizer=adamw8bit", device)

    def groups(self, named_parameters: Sequence[NamedParameter]) -> list[ParamGroup]:
        embeddings = [each for each in named_parameters if each.is_embedding]
        others = [each for each in named_parameters if not each.is_embedding]
        return [*_AdamW32bit().split_by_decay(embeddings), *self.split_by_decay(others)]

    def build(self, groups: list[dict[str, Any]], settings: TrainSettings) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = _class()(groups, betas=tuple(settings.betas), eps=settings.epsilon)
        return optimizer

    def state_bytes(self, sizes: TrainedSizes) -> int:
        return 2 * (sizes.total + 4 * sizes.total // _BLOCK)

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        return _new_state(weight)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Has the torch optimizer update views of a large weight and its state, in place of the whole."""
        groups = optimizer.param_groups
        states = optimizer.state
        optimizer.param_groups = []
        optimizer.state = defaultdict(dict)
        for group in groups:
            parts: dict[Tensor, dict[str, Any]] = {}
            for weight in (each for each in group["params"] if each.grad is not None):
                if weight.numel() <= _SLICE:
                    parts[weight] = states[weight]
                else:
                    parts |= _slices(weight, states[weight])
                    states[weight]["step"] += 1  # each slice counts in a copy
            optimizer.param_groups.append(group | {"params": list(parts)})
            optimizer.state.update(parts)
        optimizer.step()
        optimizer.param_groups = groups
        optimizer.state = states


class _AdamW32bit(AdamW8bit):
    """The same optimizer with moments in fp32. bitsandbytes chooses its kernel by the state's dtype."""

    def state_bytes(self, sizes: TrainedSizes) -> int:
        return 8 * sizes.total

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        return _new_state(weight, min_8bit_size=weight.numel() + 1)


def _new_state(weight: Tensor, **options: int) -> dict[str, Any]:
    optimizer = _class()([weight], **options)
    optimizer.init_state(optimizer.param_groups[0], weight, 0, 0)
    return dict(optimizer.state[weight])


def _slices(weight: Tensor, state: dict[str, Any]) -> dict[Tensor, dict[str, Any]]:
    """Flat views of a weight, each with its gradient, and the views of its state that belong to each."""
    assert weight.grad is not None
    sizes = {"state1": _SLICE, "state2": _SLICE, "absmax1": _SLICE // _BLOCK, "absmax2": _SLICE // _BLOCK}
    views = {key: _split(state[key], size) for key, size in sizes.items() if key in state}
    gradients = _split(weight.grad, _SLICE)
    slices = {}
    for number, part in enumerate(_split(weight, _SLICE)):
        part.grad = gradients[number]
        slices[part] = state | {key: each[number] for key, each in views.items()}
    return slices


def _split(tensor: Tensor, size: int) -> tuple[Tensor, ...]:
    tensor.data = tensor.data.contiguous()
    return tuple(torch.split(tensor.data.view(-1), size))


def _class() -> Any:
    return import_bitsandbytes("train.optimizer=adamw8bit").optim.AdamW8bit
