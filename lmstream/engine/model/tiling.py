"""Runs MLPs and norms on slices of a long block, so that only one slice's activations exist at a time."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmstream.engine.device.device import is_out_of_memory
from lmstream.engine.model.experts import fused_experts
from lmstream.engine.model.layers import hidden_size
from lmstream.engine.model.types import PreTrainedModel

_MOST_TILES = 8  # by then attention holds more than an MLP does; more would only lengthen compiling
_MLP_VALUES = 20  # that an MLP's passes hold, for each token and unit of the model's width
_MLP_SHARE = 0.25  # of the device's memory; above it, tiles are worth one more forward pass of the MLP
_CANDIDATE = re.compile(r"(MLP|Mlp|FeedForward|FFN|Norm)$")
_ROUTING = re.compile(r"expert|router", re.IGNORECASE)
_PROBE_SLICES = [3, 5]  # tokens
_TOLERANCE = 1e-4


def tile_length(block_size: int, width: int, itemsize: int, memory: int, offloading: bool) -> int | None:
    """The tokens of a tile in a run that checkpoints its activations, or None if tiles would not pay.

    A tile has at least `width` tokens, since the activations of fewer are smaller than the weights.
    """
    tiles = min(_MOST_TILES, block_size // width)
    is_short_of_memory = offloading or _MLP_VALUES * block_size * width * itemsize > _MLP_SHARE * memory
    return -(-block_size // tiles) if tiles > 1 and is_short_of_memory else None


@dataclass(frozen=True)
class Tileable:
    """A module that acts on each token alone, when it is called with so many tensors and nothing else."""

    module: nn.Module
    inputs: int = 1


class Tiling:
    """Switches the tiles of some modules on and off. Each tile is computed again in the backward pass."""

    def __init__(self, modules: Iterable[Tileable], **options: Any) -> None:
        """`options` go to torch's `checkpoint`."""
        self._unwrapped = list(modules)
        self._options = {"use_reentrant": False, **options}
        self.length: int | None = None

    def set_length(self, length: int | None) -> None:
        """Sets the tokens of a tile. With None, the modules run whole."""
        self.length = length
        while length and self._unwrapped:
            each = self._unwrapped.pop()
            vars(each.module)["tiled"] = _Tiled(self, each.module.forward, each.inputs)
            # With a partial or a closure here, torch.compile would compile every layer on its own.
            each.module.forward = MethodType(_forward_in_tiles, each.module)

    def run(self, forward: Callable[..., Any], tiles: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [checkpoint(partial(_call_contiguous, forward), *tile, **self._options) for tile in tiles]


@dataclass(frozen=True)
class _Tiled:
    tiling: Tiling
    whole: Callable[..., Any]  # the forward pass that the module had
    inputs: int


def _forward_in_tiles(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    tiling, whole = module.tiled.tiling, module.tiled.whole
    if not tiling.length or kwargs or len(args) != module.tiled.inputs or args[0].ndim < 2:
        return whole(*args, **kwargs)
    leading = list(args[0].shape[:-1])  # the tokens may come before the heads, or after them
    if max(leading) <= tiling.length:
        return whole(*args)
    dim = leading.index(max(leading))
    tiles = list(zip(*(each.split(tiling.length, dim) for each in args), strict=True))
    return torch.cat(tiling.run(whole, tiles), dim)


def has_own_forward(module: nn.Module) -> bool:
    """Whether it runs anything but its class's `forward`. Tiles that are switched off do not count."""
    tiled = vars(module).get("tiled")
    forward = tiled.whole if tiled and not tiled.tiling.length else module.forward
    return getattr(forward, "__func__", None) is not type(module).forward


def _call_contiguous(forward: Callable[..., Any], *tile: Tensor) -> Any:
    """A slice of several blocks has gaps, and some modules take views of their input."""
    return forward(*(each.contiguous() for each in tile))


def tileable_modules(model: PreTrainedModel, block_size: int) -> list[Tileable]:
    """Finds the MLPs, norms and fused experts whose tiles give what the whole gives. It must compute in fp32.

    Routers stay whole, for their loss. So do modules with dropout, whose tiles would drop other elements.
    """
    if block_size < 2 * hidden_size(model):  # too short for two tiles
        return []
    found = [Tileable(each.module, 3) for each in fused_experts(model) if not _has_dropout(each.outermost)]
    verdicts: dict[tuple[type, int], bool] = {}
    for module in _candidates(model):
        own = next(module.parameters(recurse=False), None)  # a norm's, which may be of one head
        size = hidden_size(model) if own is None else own.shape[-1]
        if (kind := (type(module), size)) not in verdicts:
            verdicts[kind] = _acts_on_each_token(module, size, model.get_input_embeddings().weight.device)
        if verdicts[kind]:
            found.append(Tileable(module))
    return list(dict.fromkeys(found))  # layers may share a module


def _candidates(parent: nn.Module) -> Iterator[nn.Module]:
    for name, child in parent.named_children():
        if name == "experts":  # each has a few of the tokens already
            continue
        routes = any(_ROUTING.search(each) for each, _ in child.named_modules())
        if _CANDIDATE.search(type(child).__name__) and not routes and not _has_dropout(child):
            yield child
        else:
            yield from _candidates(child)


def _has_dropout(module: nn.Module) -> bool:
    """A family may use `nn.Dropout`, whose rate is `p`, or keep the rate and call the function."""
    fields = (field for each in module.modules() for field in vars(each).items())
    return any(isinstance(value, float) and value > 0 for key, value in fields if key == "p" or "drop" in key)


def _acts_on_each_token(module: nn.Module, size: int, device: torch.device) -> bool:
    """Tries it, as a name proves nothing: RWKV's feed-forward module also reads the token before."""
    steps = torch.arange(sum(_PROBE_SLICES) * size, dtype=torch.float32, device=device)
    hidden = steps.sin().view(1, -1, size)
    try:
        with torch.no_grad():
            whole = module(hidden)
            tiled = torch.cat([module(each) for each in hidden.split(_PROBE_SLICES, 1)], 1)
            differs = (whole - tiled).norm() > _TOLERANCE * whole.norm()
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        if is_out_of_memory(error):
            raise
        return False  # it takes or returns more than the hidden states
    return not differs  # in the planner, which has no values, nothing differs
