"""Moves a model's weights to a new vocabulary, and calibrates its head to the new tokens' frequencies."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.data.tokenizer.transfer import map_to_old_ids
from lmstream.engine.model.layers import weights_by_layer
from lmstream.engine.model.loss import NO_TARGET
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.vocabulary import SourceVocab

_DEFAULT_INIT_STD = 0.02
PROBE_ROWS = 8
_PROBE_LENGTH = 128
_SMOOTHING = 0.5  # added to each token's count
_ROUNDS = 3
_RIDGE = 1e-3
_OFFSETS = sorted((tenths / 10 for tenths in range(-200, 201)), key=abs)


def with_vocabulary(
    model: PreTrainedModel, config: PreTrainedConfig, source: SourceVocab, tokenizer: Tokenizer
) -> PreTrainedModel:
    """Rebuilds the model for the vocabulary of `tokenizer`, with `config`. Tied weights stay tied."""
    text, state = config.get_text_config(), model.state_dict()
    text.update(dict.fromkeys(_vocabulary_sizes(text), text.vocab_size))
    spellings = map_to_old_ids(source.tokenizer, tokenizer) if source.embeddings == "transfer" else []
    std, old_size = getattr(text, "initializer_range", _DEFAULT_INIT_STD), source.tokenizer.size
    moved: dict[int, Tensor] = {}
    for name in _token_buffers(model):
        parts = spellings or [[token] if token < len(state[name]) else [] for token in range(text.vocab_size)]
        state[name] = state[name][[each[0] if each else 0 for each in parts]]
    for name in token_weights(model):
        key, old = state[name].data_ptr(), state[name].float()
        if key not in moved:
            # A transfer discards these rows, but not drawing them would change later seeded values.
            fresh = old.new_empty(text.vocab_size, *old.shape[1:]).normal_(0, std * (old.ndim > 1))
            if source.embeddings == "reuse":
                fresh[: len(old)], fresh[len(old) :] = old[: len(fresh)], old.mean(0)
            moved[key] = _mean_rows(old[:old_size], spellings) if spellings else fresh
        state[name] = moved[key]
    if "max_position_embeddings" in source.settings:
        name = next(name for name in state if name.endswith("position_embeddings.weight"))
        shift = text.max_position_embeddings - source.settings["max_position_embeddings"]
        state[name] = functional.pad(state[name], (0, 0, shift, 0))
    dtypes = {each.dtype for weights in weights_by_layer(model) for each in weights}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    model = type(model).from_pretrained(None, config=config, state_dict=state, dtype=dtype, use_kernels=False)
    for name in token_weights(model):  # the new rows stay in fp32, whatever the rest is stored in
        model.get_parameter(name).data = state[name]
    model.new_tokens = torch.tensor([len(parts) != 1 for parts in spellings], dtype=torch.bool)
    return model


@torch.no_grad()
def add_token_rows(model: PreTrainedModel, spellings: Mapping[int, Sequence[int]]) -> None:
    """Gives each new token the mean of the rows that spelled it. It takes a spare row if there is one."""
    buffers = _token_buffers(model)
    if max(spellings) >= len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(max(spellings) + 1, mean_resizing=False)
    for weight in {id(each): each for each in map(model.get_parameter, token_weights(model))}.values():
        weight.data = _with_room(weight.data, max(spellings))
        for token, parts in spellings.items():
            weight[token] = weight[list(parts or range(min(spellings)))].float().mean(0)
    for buffer in map(model.get_buffer, buffers):
        buffer.data = _with_room(buffer.data, max(spellings))
        for token, parts in spellings.items():
            buffer[token] = buffer[parts[0] if parts else 0]


def _with_room(table: Tensor, token: int) -> Tensor:
    """Returns a copy, as the table may be mapped from a file. transformers does not resize every table."""
    return torch.cat([table, table.new_zeros(max(0, token + 1 - len(table)), *table.shape[1:])])


def token_weights(model: PreTrainedModel) -> list[str]:
    """Returns the names of the weights that have a row for each token. A tied weight has several names."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = {id(each) for layer in filter(None, (embeddings, head)) for each in layer.parameters()}
    others = _sized_by_vocabulary(model)
    weights = model.named_parameters(remove_duplicate=False)
    return [name for name, each in weights if id(each) in tables or name in others]


def _token_buffers(model: PreTrainedModel) -> list[str]:
    """Names the stored tables that never train, such as DeepSeek V4's of the experts for each token."""
    return sorted(_sized_by_vocabulary(model) & dict(model.named_buffers()).keys())


def _sized_by_vocabulary(model: PreTrainedModel) -> set[str]:
    """Names the tensors that get one more row if the vocabulary gets one more token."""

    def count_rows(more: int) -> dict[str, int]:
        config = copy.deepcopy(model.config)
        text = config.get_text_config()
        text.update({name: getattr(text, name) + more for name in _vocabulary_sizes(text)})
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("meta"),
            warnings.catch_warnings(action="ignore"),
        ):
            return {name: len(each) for name, each in type(model)(config).state_dict().items() if each.ndim}

    if not hasattr(model, "sized_by_vocabulary"):  # it builds the model twice
        before, after = count_rows(0), count_rows(1)
        model.sized_by_vocabulary = {name for name, rows in before.items() if after[name] == rows + 1}
    return set(model.sized_by_vocabulary)


def _vocabulary_sizes(text: PreTrainedConfig) -> list[str]:
    """Names the settings that count tokens. Gemma 4 has a second one, for its per-layer embeddings."""
    others = [name for name, value in vars(text).items() if name.startswith("vocab_size_") and value]
    return ["vocab_size", *others]


def _mean_rows(old: Tensor, spellings: Sequence[Sequence[int]]) -> Tensor:
    """Returns for each new token the mean of the old rows that spell it, or of all rows if none do."""
    rows = old.reshape(len(old), -1)
    ids = torch.tensor([token for parts in spellings for token in parts])
    starts = torch.tensor([0, *accumulate(map(len, spellings[:-1]))])
    means = functional.embedding_bag(ids, rows, starts, mode="mean")
    means[[token for token, parts in enumerate(spellings) if not parts]] = rows.mean(0)
    return means.reshape(len(spellings), *old.shape[1:])


class ProbeBatch(NamedTuple):
    """A few blocks on which `match_frequencies` measures the model's predictions."""

    input_ids: Tensor
    targets: Tensor  # the token that each position should predict


@torch.no_grad()
def match_frequencies(
    model: PreTrainedModel, tokens: Tensor, probe: ProbeBatch, on_progress: Callable[[float], None]
) -> None:
    """Shifts the logits of `model.new_tokens` so that each is predicted as often as it occurs in `tokens`.

    A head without a bias has its rows moved along the direction in which the hidden states are nearly
    constant. That also moves tied embeddings, and so the states, which is why it takes several rounds.
    A round that does not lower the loss on `probe` is undone.
    """
    head = model.get_output_embeddings()
    counts = torch.bincount(tokens.flatten(), minlength=len(head.weight)).to(head.weight) + _SMOOTHING
    wanted, new = (counts / counts.sum()).log(), model.new_tokens.to(counts.device)
    probe = ProbeBatch(*(each[:PROBE_ROWS, :_PROBE_LENGTH].to(model.device) for each in probe))
    parameter = head.weight if head.bias is None else head.bias
    best, kept = math.inf, parameter.clone()
    for attempt in range(_ROUNDS + 1):
        on_progress(attempt / (_ROUNDS + 1))
        hidden, predicted, loss = _run_probe(model, head, probe)
        if not loss < best:
            parameter.copy_(kept)
            return
        if attempt < _ROUNDS:
            best, kept = loss, kept.copy_(parameter)
            # Compare mean log-probabilities: a few confident positions would dominate mean probabilities.
            error = (wanted - predicted) * new
            error += new * _best_offset(head, hidden, error, new, float(wanted.exp()[new].sum()))
            parameter += error if head.bias is not None else torch.outer(error, _constant_direction(hidden))


def _run_probe(model: PreTrainedModel, head: nn.Module, probe: ProbeBatch) -> tuple[Tensor, Tensor, float]:
    """Returns the head's inputs, the mean log-probability of each token, and the loss."""
    captured: list[Tensor] = []
    means, loss = [], 0.0
    with head.register_forward_pre_hook(lambda _, args: captured.append(args[0].flatten(0, -2))):
        for input_ids, targets in zip(*probe, strict=True):
            log_probs = functional.log_softmax(model(input_ids=input_ids[None]).logits[0], 1)
            means.append(log_probs.mean(0))
            loss += float(functional.nll_loss(log_probs, targets, ignore_index=NO_TARGET, reduction="sum"))
    return torch.cat(captured), torch.stack(means).mean(0), loss


def _best_offset(head: nn.Module, hidden: Tensor, error: Tensor, new: Tensor, share: float) -> float:
    """Returns the offset to the new tokens' logits that gives them a total probability of `share`."""
    logits = (head(part) + error for part in hidden.split(_PROBE_LENGTH))
    odds = torch.cat([each[:, new].logsumexp(1) - each[:, ~new].logsumexp(1) for each in logits])
    return min(_OFFSETS, key=lambda offset: abs(float((odds + offset).sigmoid().mean()) - share))


def _constant_direction(hidden: Tensor) -> Tensor:
    """Returns a short vector whose dot product with every hidden state is close to 1 (ridge regression)."""
    states = hidden.cpu().double()
    moments = states.T @ states / len(states)
    ridge = _RIDGE * moments.diagonal().mean() * torch.eye(len(moments))
    direction: Tensor = torch.linalg.solve(moments + ridge, states.mean(0))
    return direction.to(hidden)
