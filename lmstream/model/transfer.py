"""Moves a model's weights to another vocabulary."""

# MERGED: """Sets a head to predict each new token about as often as the corpus has it."""
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lmstream.model.layers import weights_by_layer
from lmstream.model.loss import NO_TARGET
from lmstream.model.types import PreTrainedModel
from lmstream.model.vocabulary import SourceVocab
from lmstream.tokenizer.tokenizer import Tokenizer
from lmstream.tokenizer.transfer import old_spellings

_USUAL_SPREAD = 0.02
PROBE_ROWS = 8
_PROBE_LENGTH = 128
_SMOOTHING = 0.5  # added to each token's count
_ROUNDS = 3
_RIDGE = 1e-3
_LEVELS = sorted((tenths / 10 for tenths in range(-200, 201)), key=abs)


def with_vocabulary(
    model: PreTrainedModel, config: Any, source_vocab: SourceVocab, tokenizer: Tokenizer
) -> Any:
    """The model that `config` describes, with these weights. What was tied stays tied."""
    text, state = config.get_text_config(), model.state_dict()
    spelt = old_spellings(source_vocab.tokenizer, tokenizer) if source_vocab.embeddings == "transfer" else []
    spread = getattr(text, "initializer_range", _USUAL_SPREAD)
    moved: dict[int, Tensor] = {}
    for name in token_weights(model):
        old = state[name]
        if old.data_ptr() not in moved:
            fresh = old.new_empty(text.vocab_size, *old.shape[1:]).normal_(0, spread * (old.ndim > 1))
            if source_vocab.embeddings == "reuse":
                fresh[: len(old)], fresh[len(old) :] = old[: len(fresh)], old.mean(0)
            moved[old.data_ptr()] = _means(old[: source_vocab.tokenizer.size], spelt) if spelt else fresh
        state[name] = moved[old.data_ptr()]
    if "max_position_embeddings" in source_vocab.settings:
        name = next(name for name in state if name.endswith("position_embeddings.weight"))
        shift = text.max_position_embeddings - source_vocab.settings["max_position_embeddings"]
        state[name] = functional.pad(state[name], (0, 0, shift, 0))
    model = type(model).from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, use_kernels=False
    )
    model.new_tokens = torch.tensor([len(parts) != 1 for parts in spelt], dtype=torch.bool)
    return model


def token_weights(model: PreTrainedModel) -> list[str]:
    """The names of those that have a row for each token; a tied one has several."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = {id(each) for layer in filter(None, (embeddings, head)) for each in layer.parameters()}
    within = {id(each) for weights in weights_by_layer(model) for each in weights}
    return [
        name
        for name, each in model.named_parameters(remove_duplicate=False)
        if id(each) in tables
        # BERT's head keeps a bias of its own beside the output layer's.
        or (head and id(each) not in within and name.endswith(("predictions.bias", "lm_head.bias")))
    ]


def _means(old: Tensor, spelt: Sequence[Sequence[int]]) -> Tensor:
    rows = old.reshape(len(old), -1)
    ids = torch.tensor([token for parts in spelt for token in parts])
    starts = torch.tensor([0, *accumulate(map(len, spelt[:-1]))])
    means = functional.embedding_bag(ids, rows, starts, mode="mean")
    means[[token for token, parts in enumerate(spelt) if not parts]] = rows.mean(0)
    return means.reshape(len(spelt), *old.shape[1:])


class ProbeBatch(NamedTuple):
    shown: Tensor  # a few blocks, as the model is given them
    targets: Tensor  # what each of their positions should predict


@torch.no_grad()
def match_frequencies(
    model: PreTrainedModel, tokens: Tensor, probe: ProbeBatch, show: Callable[[float], None]
) -> None:
    """`tokens` are blocks to count in. Only `model.new_tokens` move, and only while the probe's loss falls.

    A head with no bias gets one all the same: its rows move along the direction in which the hidden
    states are nearly constant. That moves tied embeddings too, and so the states; hence the rounds.
    """
    head = model.get_output_embeddings()
    counts = torch.bincount(tokens.flatten(), minlength=len(head.weight)).to(head.weight) + _SMOOTHING
    wanted, new = (counts / counts.sum()).log(), model.new_tokens.to(counts.device)
    probe = ProbeBatch(*(each[:PROBE_ROWS, :_PROBE_LENGTH].to(model.device) for each in probe))
    moved = head.weight if head.bias is None else head.bias
    best, kept = math.inf, moved.clone()
    for number in range(_ROUNDS + 1):
        show(number / (_ROUNDS + 1))
        hidden, predicted, loss = _look(model, head, probe)
        if not loss < best:
            moved.copy_(kept)
            return
        if number < _ROUNDS:
            best, kept = loss, kept.copy_(moved)
            # Mean log-probabilities, not mean probabilities: a few confident places would rule those.
            error = (wanted - predicted) * new
            error += new * _level(head, hidden, error, new, float(wanted.exp()[new].sum()))
            moved += error if head.bias is not None else torch.outer(error, _constant_direction(hidden))


def _look(model: PreTrainedModel, head: Any, probe: ProbeBatch) -> tuple[Tensor, Tensor, float]:
    """What the head is given, the mean log-probability of each token, and the loss."""
    caught: list[Tensor] = []
    means, loss = [], 0.0
    with head.register_forward_pre_hook(lambda _, given: caught.append(given[0].flatten(0, -2))):
        for shown, targets in zip(*probe, strict=True):
            chances = functional.log_softmax(model(input_ids=shown[None]).logits[0], 1)
            means.append(chances.mean(0))
            loss += float(functional.nll_loss(chances, targets, ignore_index=NO_TARGET, reduction="sum"))
    return torch.cat(caught), torch.stack(means).mean(0), loss


def _level(head: Any, hidden: Tensor, error: Tensor, new: Tensor, share: float) -> float:
    """What to add to the new tokens' logits, for them to get their `share` of the probability."""
    logits = (head(part) + error for part in hidden.split(_PROBE_LENGTH))
    odds = torch.cat([each[:, new].logsumexp(1) - each[:, ~new].logsumexp(1) for each in logits])
    return min(_LEVELS, key=lambda level: abs(float((odds + level).sigmoid().mean()) - share))


def _constant_direction(hidden: Tensor) -> Tensor:
    """A short vector whose product with every hidden state is close to 1."""
    states = hidden.cpu().double()
    moments = states.T @ states / len(states)
    ridge = _RIDGE * moments.diagonal().mean() * torch.eye(len(moments))
    direction: Tensor = torch.linalg.solve(moments + ridge, states.mean(0))
    return direction.to(hidden)
