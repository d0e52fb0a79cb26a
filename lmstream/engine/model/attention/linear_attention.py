"""Gated delta networks, as in Qwen 3.5: packing texts through them, and testing their kernels on the GPU.

Such a layer looks back in two ways, through a recurrent state and through a short convolution. Both are cut
at the start of each text. That needs no list of boundaries, so the shapes are the same in every batch, and
it works alike with flash-linear-attention's kernels and with the plain torch code.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmstream.engine.device.device import DTYPES, Device
from lmstream.engine.model.attention.kernel_probe import kernel_fault, random_tensors
from lmstream.engine.model.optional_kernels import Function, OptionalKernel, optional_kernels, replacing
from lmstream.engine.model.types import PreTrainedModel

_DELTA_RULE = "torch_chunk_gated_delta_rule"
_CONVOLUTION = "causal_conv1d_fn"
_ONLY_IN_DECODING = {"torch_recurrent_gated_delta_rule", "causal_conv1d_update"}
# The log of the decay at a text's first token. It leaves 1e-13 of the state, far below fp32's rounding.
# A lower value would cost the kernels precision, as they subtract running sums of it.
_FORGET = -30.0
_PROBE_TOKENS = 128  # two of the kernel's chunks


@contextmanager
def separating_texts(model: PreTrainedModel) -> Iterator[None]:
    """Makes these layers start afresh wherever `position_ids` does. It must enclose the backward pass too.

    A model that does not hand its keyword arguments down to them raises a TypeError.
    """
    kernels = {each.name: each for each in optional_kernels(model) if each.name not in _ONLY_IN_DECODING}
    if not kernels or not kernels.keys() <= {_DELTA_RULE, _CONVOLUTION}:
        yield
        return
    with (
        replacing((each, _packed_form(name, each.current)) for name, each in kernels.items()),
        model.register_forward_pre_hook(_hand_down_positions, with_kwargs=True),
    ):
        yield


def failed_kernels(model: PreTrainedModel, device: Device) -> dict[str, str]:
    """Tests an installed delta rule on the GPU, at the model's sizes. Returns the fault of each package."""
    kernel = next((each for each in optional_kernels(model) if each.name == _DELTA_RULE), None)
    if not (kernel and kernel.is_installed) or device.torch_device.type != "cuda":
        return {}
    if torch.are_deterministic_algorithms_enabled():  # it will not be used
        return {}
    if not (examples := _delta_rule_inputs(model, kernel)):
        return {}
    dtype = DTYPES[device.precision]
    query, key, value, gate, beta = random_tensors((1, _PROBE_TOKENS, *each.shape[2:]) for each in examples)
    gate = gate.abs() / -10
    gate[:, _PROBE_TOKENS // 3] = _FORGET
    inputs = [query.to(dtype), key.to(dtype), value.to(dtype), gate, beta.sigmoid().to(dtype)]

    def run(function: Function, *given: Tensor) -> Tensor:
        output: Tensor = function(*given[:3], g=given[3], beta=given[4], use_qk_l2norm_in_kernel=True)[0]
        return output

    fault = kernel_fault(partial(run, kernel.chosen), partial(run, kernel.in_torch), inputs, model, device)
    return {kernel.package: fault} if fault else {}


def _delta_rule_inputs(model: PreTrainedModel, kernel: OptionalKernel) -> list[Tensor]:
    """What the model passes, so that the kernels that the test compiles are those that training needs."""
    calls = []

    def record(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        calls.append([query, key, value, options["g"], options["beta"]])
        return kernel.in_torch(query, key, value, **options)

    with torch.no_grad(), replacing([(kernel, record)]):
        model(input_ids=torch.arange(5, 9, device=model.device)[None], use_cache=False)
    return calls[0] if calls else []


def _hand_down_positions(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"text_positions": kwargs.get("position_ids")}


@cache  # one object for all steps, or torch.compile would compile again
def _packed_form(name: str, function: Function) -> Function:
    return partial(_delta_rule if name == _DELTA_RULE else _convolution, function)


def _delta_rule(
    original: Function, *args: Tensor, g: Tensor, text_positions: Tensor | None, **options: Any
) -> Any:
    if text_positions is not None:
        g = g.masked_fill((text_positions == 0)[..., None], _FORGET)
    return original(*args, g=g, **options)


def _convolution(
    original: Function,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    text_positions: Tensor | None,
    **options: Any,
) -> Any:
    """A sum over the few taps, each left out where it would reach into the text before."""
    if text_positions is None:
        return original(hidden, weight, bias, activation=activation, **options)
    hidden, taps = hidden.mT, weight.to(hidden.dtype).flip(-1).T.contiguous()  # channels last
    length, dilation = hidden.shape[1], options.get("dilation", 1)
    reach = (len(taps) - 1) * dilation
    padded = functional.pad(hidden, (0, 0, reach, 0))
    total = padded[:, reach:] * taps[0]
    for tap in range(1, len(taps)):
        back = tap * dilation
        same_text = (text_positions >= back)[..., None].to(hidden.dtype)
        total = torch.addcmul(total, padded[:, reach - back :][:, :length] * taps[tap], same_text)
    if bias is not None:
        total = total + bias.to(total.dtype)
    if activation is not None:
        from transformers.activations import ACT2FN  # slow to import, and `prepare` needs none of it

        total = ACT2FN[activation](total)
    return total.mT
