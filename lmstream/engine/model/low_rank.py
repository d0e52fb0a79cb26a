"""Adds up LoRA adapters. A sum of products is no product of sums, so they are joined into a wider one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LowRank:
    """One adapter's two weights as peft stores them. It adds `scale * b @ a`, for each expert if any."""

    a: Tensor  # (experts * rank, inputs)
    b: Tensor  # (outputs, rank * experts)
    rank: int
    scale: float


def joined(parts: Sequence[LowRank], scale: float) -> LowRank:
    """Returns an adapter of the given `scale` that adds as much as all the `parts` together."""
    a = torch.cat([each.a.unflatten(0, (-1, each.rank)) for each in parts], dim=1).flatten(0, 1)
    b = torch.cat([each.b * (each.scale / scale) for each in parts], dim=1)
    return LowRank(a, b, sum(each.rank for each in parts), scale)
