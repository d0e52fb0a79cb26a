"""Finds out which of a model's masks variable-length attention can replace, and tests the kernel on the GPU.

The model runs on a few tokens wherever it lies, which under FSDP is the CPU. Only the kernel needs the GPU.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import masking_utils

from lmstream.base import phrases
from lmstream.engine.device.device import DTYPES, Device, is_out_of_memory
from lmstream.engine.model.attention.kernel_probe import kernel_fault, random_tensors
from lmstream.engine.model.attention.varlen_attention import (
    LARGEST_HEAD,
    Function,
    OpaqueMask,
    TextBoundaries,
    VarlenAttention,
    attend,
    needs_mask,
    wrapping_attention,
    wrapping_masks,
)
from lmstream.engine.model.types import PreTrainedModel

_PACKED = np.array([[0, 1, 2, 3, 4, 5, 0, 1], [0, 0, 1, 2, 3, 4, 5, 6]])
_UNPACKED = np.array([range(8)] * 2)
_WINDOW = 3  # the kernel is tested with this in place of a window that is longer than the probe
_TOLERANCE = 1e-4
_OWN_WAY = "the model computes attention in a way of its own"


def choose_varlen_attention(
    model: PreTrainedModel, device: Device, packed: bool, block_size: int
) -> VarlenAttention:
    """Call it under `fp32_math`, with the model in eval mode."""
    implementation = model.config.get_text_config()._attn_implementation
    if device.torch_device.type != "cuda" or not model.can_generate():
        return VarlenAttention()
    probe = _Probe(model, implementation, _PACKED if packed else _UNPACKED)
    windows = {each for each in probe.windows() if needs_mask(implementation, packed, each, block_size)}
    if not windows:
        return _with_masks(_OWN_WAY) if packed else VarlenAttention()
    if not device.is_ampere_or_later or device.precision == "fp32":
        return _with_masks("flash attention needs half precision and an Ampere GPU or later")
    if not (calls := probe.calls(windows)):
        return _with_masks(_OWN_WAY)
    obstacles = {call.window: why for call in calls if (why := _obstacle(call, implementation, block_size))}
    served = [call for call in calls if call.window not in obstacles]
    if not served:
        return _with_masks(next(iter(obstacles.values())))
    for call in {each.signature: each for each in served}.values():
        if fault := _fault(call, probe, device):
            return VarlenAttention(fault=f"variable-length attention {fault}")
    summary = "variable-length flash attention"
    if obstacles:
        masked = phrases.count(len(calls) - len(served), "layer")
        summary += f"; a mask in {masked}, as {next(iter(obstacles.values()))}"
    return VarlenAttention(implementation, frozenset(each.window for each in served), summary)


@dataclass(frozen=True)
class _Placeholder(OpaqueMask):
    """Goes through the model as `TextBoundaries` would."""

    window: int | None
    own: Tensor | None  # the mask that transformers made


@dataclass(frozen=True)
class _Call:
    """A call of the model's attention function."""

    function: Function
    module: nn.Module
    shapes: tuple[torch.Size, ...]  # of the queries, keys and values
    window: int | None
    args: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def signature(self) -> tuple[object, ...]:
        """Layers that agree in this need only one test."""
        return type(self.module), self.shapes, self.window, *self.options


@dataclass
class _Probe:
    """Watches a model build its masks and attend."""

    model: PreTrainedModel
    implementation: str
    positions: NDArray[np.int64]
    _is_causal: dict[int | None, bool] = field(default_factory=dict)  # of the masks, by their window
    _logits: Tensor | None = None

    def windows(self) -> set[int | None]:
        """Those of the masks that say no more than boundaries and a window do."""
        if self.implementation in ("sdpa", "eager"):
            with wrapping_masks(self.implementation, self._note_mask):
                self._logits = self._run()
        return {window for window, is_causal in self._is_causal.items() if is_causal}

    def calls(self, windows: set[int | None]) -> list[_Call]:
        """The calls that get those masks in training. Empty if anything else in the model needs them."""
        assert self._logits is not None
        try:
            calls, logits = self._record(windows)
            if not (logits - self._logits).norm() <= _TOLERANCE * self._logits.norm():
                return []
            with ExitStack() as stack:  # so that they pass their dropout
                for call in calls:
                    stack.callback(setattr, call.module, "training", False)
                    call.module.training = True
                return self._record(windows)[0]
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return []

    def visible(self, window: int | None) -> Tensor:
        """The mask that boundaries and a window stand for."""
        positions = torch.tensor(self.positions, device=self.model.device)
        index = torch.arange(positions.shape[1], device=positions.device)
        back = index[:, None] - index
        return ((back >= 0) & (back <= positions[..., None]) & (back < (window or len(index))))[:, None]

    def _note_mask(self, original: Function, **given: Any) -> Any:
        window = given.get("local_size")
        whole = masking_utils.sdpa_mask(
            **given | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        )
        plain = not given.get("use_vmap") and given.get("attention_mask") is None
        is_causal = plain and torch.equal(whole, self.visible(window))
        self._is_causal[window] = is_causal and self._is_causal.get(window, True)
        return original(**given)

    def _record(self, windows: set[int | None]) -> tuple[list[_Call], Tensor]:
        calls = []

        def mask(original: Function, **given: Any) -> Any:
            own, window = original(**given), given.get("local_size")
            return _Placeholder(window, own) if window in windows else own

        def attention(original: Function, module: nn.Module, *args: Any, **options: Any) -> Any:
            query, key, value, *rest = args
            given = rest.pop(0) if rest else options.pop("attention_mask")
            if isinstance(given, _Placeholder):
                shapes = (query.shape, key.shape, value.shape)
                calls.append(_Call(original, module, shapes, given.window, tuple(rest), options))
                given = given.own
            return original(module, query, key, value, given, *rest, **options)

        with wrapping_masks(self.implementation, mask), wrapping_attention(self.implementation, attention):
            return calls, self._run()

    def _run(self) -> Tensor:
        tokens = torch.arange(5, 5 + self.positions.size, device=self.model.device).view(self.positions.shape)
        inputs = {"position_ids": tokens.new_tensor(self.positions)} if self.positions is _PACKED else {}
        with torch.no_grad():
            logits: Tensor = self.model(input_ids=tokens, **inputs, use_cache=False).logits
        return logits


def _with_masks(reason: str) -> VarlenAttention:
    return VarlenAttention(summary=f"with a mask, as {reason}")


def _obstacle(call: _Call, implementation: str, block_size: int) -> str | None:
    """What the kernel cannot do for this call. A test on a few tokens would miss some of it."""
    options, chunk = call.options, getattr(getattr(call.module, "config", None), "attention_chunk_size", None)
    if options.get("dropout"):
        return "the model has dropout in its attention, which model.dropout=0 turns off"
    if max(shape[-1] for shape in call.shapes) > LARGEST_HEAD:
        return f"flash attention takes no heads of a size above {LARGEST_HEAD}"
    if options.get("softcap"):
        return "the model caps its attention scores"
    if chunk and call.window == chunk < block_size:
        return f"the model attends within chunks of {chunk:,} tokens"
    # A model has eager attention because SDPA cannot do what it needs. Of that, only sinks are known here.
    is_known = (options.get("s_aux") is not None) == (implementation == "eager")
    is_whole = all((shape[0], shape[2]) == _PACKED.shape for shape in call.shapes)
    if not (is_known and is_whole) or call.args or options.get("position_bias") is not None:
        return _OWN_WAY
    return None


def _fault(call: _Call, probe: _Probe, device: Device) -> str | None:
    window, scale, sinks = call.window and _WINDOW, call.options.get("scaling"), call.options.get("s_aux")
    query, key, value = random_tensors(call.shapes)
    if scale:  # scores of about 1, whatever the model's scale is
        query = query / (scale * query.shape[-1] ** 0.5)
    visible = probe.visible(window)
    mask = torch.zeros_like(visible, dtype=torch.float32).masked_fill(
        ~visible, torch.finfo(torch.float32).min
    )

    def own(*inputs: Tensor) -> Tensor:
        output: Tensor = call.function(call.module, *inputs, mask, **call.options)[0]
        return output

    texts = TextBoundaries.of(probe.positions, window, device)
    sinks = None if sinks is None else sinks.detach().to(device.torch_device)
    inputs = [each.to(DTYPES[device.precision]) for each in (query, key, value)]
    return kernel_fault(
        partial(attend, texts=texts, scale=scale, sinks=sinks), own, inputs, probe.model, device
    )
