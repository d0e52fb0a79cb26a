"""Measures how far half precision moves a model's predictions, so that `train.precision=auto` can avoid it.

Some models, such as the small Pythias, have attention scores so large that bf16 cannot tell them apart.
"""

import torch
from torch import Tensor

from lmstream.engine.device.device import DTYPES, Device
from lmstream.engine.model.probe import PROBE_TEXTS, outputs_on, rounding_outputs, shortened
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.weights import stored_dtype

_MOST_NATS = 0.02  # a token; see docs/benchmarks.md for what models have
_LEAST_FACTOR = 4  # by which the other precision must be better


def precision_in_place_of_bf16(
    model: PreTrainedModel, spec: ModelSpec, block_size: int, device: Device
) -> str | None:
    """Returns None if bf16 suits the model, or if the user has chosen it. Call it under `fp32_math`."""
    # A model that is published in bf16 was trained in it.
    if not (device.is_auto and device.precision == "bf16") or stored_dtype(spec) == "bfloat16":
        return None
    finer = "fp32" if device.is_cpu else "fp16"
    ids = spec.tokenizer.pretrained(" ".join(PROBE_TEXTS), verbose=False)["input_ids"]
    tokens = torch.tensor([shortened(ids, block_size)], device=model.device)
    exact = _log_probabilities(model, tokens, "fp32")

    def divergence(precision: str) -> float:
        rounded = _log_probabilities(model, tokens, precision)
        return float(torch.where(exact.exp() > 0, exact.exp() * (exact - rounded), 0).sum(-1).mean())

    nats = divergence("bf16")
    return finer if nats > _MOST_NATS and divergence(finer) < nats / _LEAST_FACTOR else None


def _log_probabilities(model: PreTrainedModel, tokens: Tensor, precision: str) -> Tensor:
    """Rounds each layer's output. Autocast could be very slow, as a model for FSDP is probed on the CPU."""
    with torch.no_grad(), rounding_outputs(model, lambda each: each.to(DTYPES[precision]).float()):
        logits: Tensor = outputs_on(model, tokens)[0]
    return logits.float().log_softmax(-1)
