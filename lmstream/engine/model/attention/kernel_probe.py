"""Tests a GPU kernel against plain torch code, forward and backward, before a run relies on it."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from lmstream.base import phrases
from lmstream.engine.device.device import Device, is_out_of_memory
from lmstream.engine.model.types import PreTrainedModel

_TOLERANCE = 0.05  # bf16 rounds to 0.004, and a wrong kernel is off by tenths


def random_tensors(shapes: Iterable[Sequence[int]]) -> list[Tensor]:
    """The same numbers at every start. torch's own generator is left as it is."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def kernel_fault(
    kernel: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    model: PreTrainedModel,
    device: Device,
) -> str | None:
    """Returns what is wrong with `kernel`, if anything. `reference` runs in fp32, where the model lies."""
    expected = _with_gradients(reference, [each.to(model.device, torch.float32) for each in inputs])
    try:
        found = _with_gradients(kernel, [each.to(device.torch_device) for each in inputs])
    except Exception as error:  # a kernel that cannot be built or run here fails in any way
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise
        return f"fails on this GPU: {phrases.first_line(error)}"
    pairs = zip(found, expected, strict=True)
    if all((one - other).norm() <= _TOLERANCE * other.norm() for one, other in pairs):
        return None
    return "gives other results than plain torch code on this GPU"


def _with_gradients(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    inputs = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        output = function(*inputs)
    [direction] = random_tensors([output.shape])
    gradients = torch.autograd.grad(output, inputs, direction.to(output))
    return [each.detach().float().cpu() for each in (output, *gradients)]
