"""Sets a head with a new vocabulary to predict each token about as often as the corpus has it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_SMOOTHING = 0.5  # added to each token's count
_PROBE_ROWS, _PROBE_LENGTH = 8, 128
_ROUNDS = 3
_RIDGE = 1e-3


@torch.no_grad()
def match_frequencies(model: Any, tokens: Tensor, shown: Tensor, show: Callable[[float], None]) -> None:
    """`tokens` are blocks to count in, and `shown` are the first few as the model is given them.

    A head with no bias gets one all the same: its rows move along the direction in which the hidden
    states are nearly constant. That moves tied embeddings too, and so the states; hence the rounds.
    """
    head = model.get_output_embeddings()
    counts = torch.bincount(tokens.flatten(), minlength=len(head.weight)).to(head.weight) + _SMOOTHING
    wanted, probe = (counts / counts.sum()).log(), shown[:_PROBE_ROWS, :_PROBE_LENGTH].to(model.device)
    moved, best = head.weight if head.bias is None else head.bias, None
    for number in range(_ROUNDS + 1):
        show(number / (_ROUNDS + 1))
        hidden, predicted = _look(model, head, probe)
        # Mean log-probabilities, not mean probabilities: a few confident places would rule those.
        error = wanted - predicted
        distance = float((wanted.exp() * error).sum())
        if best and not distance < best[0]:
            moved.copy_(best[1])
            return
        if number < _ROUNDS:
            best, error = (distance, moved.clone()), error - error.mean()
            moved += error if head.bias is not None else torch.outer(error, _constant_direction(hidden))


def _look(model: Any, head: Any, probe: Tensor) -> tuple[Tensor, Tensor]:
    """What the head is given, and the mean log-probability of each token."""
    caught: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, given: caught.append(given[0].flatten(0, -2))):
        means = [functional.log_softmax(model(input_ids=row[None]).logits[0], 1).mean(0) for row in probe]
    return torch.cat(caught), torch.stack(means).mean(0)


def _constant_direction(hidden: Tensor) -> Tensor:
    """A short vector whose product with every hidden state is close to 1."""
    states = hidden.cpu().double()
    moments = states.T @ states / len(states)
    ridge = _RIDGE * moments.diagonal().mean() * torch.eye(len(moments))
    direction: Tensor = torch.linalg.solve(moments + ridge, states.mean(0))
    return direction.to(hidden)
