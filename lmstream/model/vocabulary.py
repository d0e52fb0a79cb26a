"""What else must change in a model's settings when its tokenizer does."""

# MERGED: """Finds a chat template's tokens that the base model never learned, and that the run leaves frozen."""
import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from lmstream.formats import to_json
from lmstream.model.types import PreTrainedModel
from lmstream.tokenizer.files import LoadedTokenizer
from lmstream.tokenizer.special import with_special_tokens
from lmstream.tokenizer.tokenizer import Tokenizer

GENERATION = "generation_config.json"
# Their first position is one past the pad id, so 514 in the config means 512.
COUNTING_FROM_THE_PAD_ID = (
    "roberta",
    "xlm-roberta",
    "camembert",
    "data2vec-text",
    "xmod",
    "longformer",
    "ibert",
    "luke",
)
_ENCODER_ROLES = {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}

_ID_SETTINGS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "sep_token_id",
    "cls_token_id",
    "mask_token_id",
)
_ID_LISTS = ("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")
# In SmolLM2-135M, the untrained <|im_end|> lies 1.4% of its length from a spare row. The added tokens that
# it was trained on lie 21% or more from any other.
_ALIKE = 0.05
_NEARLY_ZERO = 1e-3  # of a usual row's length
_ROWS_MEASURED = 1024


@dataclass(frozen=True)
class SourceVocab:
    tokenizer: Tokenizer
    settings: Mapping[str, Any]  # those of the model's config that the new tokenizer has changed
    embeddings: str  # transfer, reuse or random


def completed_like(given: LoadedTokenizer, own: LoadedTokenizer | None, config: Any) -> LoadedTokenizer:
    """With the special tokens that the model works with, where the new tokenizer lacks them."""
    old, new = own and own.pretrained, given.pretrained
    roles = {} if new.sep_token else {"eos_token": (old and old.eos_token) or "<|endoftext|>"}
    encoder = (
        bool(old.mask_token and old.sep_token)
        if old
        else type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    if encoder:
        roles = {role: getattr(old, role, usual) for role, usual in _ENCODER_ROLES.items()}
        if config.model_type.startswith(COUNTING_FROM_THE_PAD_ID) and new.unk_token:
            roles["pad_token"] = new.unk_token  # a new id at the end would need as many unused positions
    return with_special_tokens(given, {role: str(name) for role, name in roles.items() if name}, encoder)


def settings_for(config: Any, pretrained: Any) -> dict[str, Any]:
    text = config.get_text_config()
    settings = {key: getattr(pretrained, key) for key in _ID_SETTINGS if hasattr(text, key)}
    if config.model_type.startswith(COUNTING_FROM_THE_PAD_ID):
        settings["pad_token_id"] = settings["pad_token_id"] or 0
        moved = settings["pad_token_id"] - text.pad_token_id
        settings["max_position_embeddings"] = text.max_position_embeddings + moved
    return settings | {"vocab_size": max(pretrained.get_vocab().values()) + 1}


def with_settings(config: Any, settings: Mapping[str, Any]) -> Any:
    config = copy.deepcopy(config)
    for key, value in settings.items():
        setattr(config.get_text_config(), key, value)
    return config


def generation_settings_for(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, bytes]:
    """Keeps the way of sampling, and no id of the old vocabulary."""
    try:
        stored = dict(json.loads(files[GENERATION]))
    except (KeyError, ValueError, TypeError):
        return {}  # transformers then takes the ids from the model's config
    kept = {
        key: value for key, value in stored.items() if not key.endswith("_token_id") and key not in _ID_LISTS
    }
    ids = {key: settings[key] for key in _ID_SETTINGS[:3] if settings.get(key) is not None}
    return {GENERATION: f"{to_json(kept | ids, indent=2)}\n".encode()}


@torch.no_grad()
def frozen_untrained_tokens(model: PreTrainedModel, tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """The tokens among `ids` that the base model never learned, and whose embeddings stay frozen."""
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    frozen = {id(each.weight): each.weight for each in layers if not each.weight.requires_grad}
    if not (frozen and ids):
        return []
    untrained = {each for table in frozen.values() for each in _untrained_rows(table, ids)}
    return [tokenizer.pretrained.convert_ids_to_tokens(each) for each in ids if each in untrained]


def _untrained_rows(table: Tensor, ids: list[int]) -> list[int]:
    """Those that are all zeros, or that the model cannot tell from another."""
    rows = table[ids]
    lengths, usual = rows.norm(dim=1), table[:: -(-len(table) // _ROWS_MEASURED)].norm(dim=1).median()
    squares = table.norm(dim=1).square() + lengths.square()[:, None] - 2 * rows @ table.T
    nearest = squares.topk(2, largest=False).values[:, 1]  # the nearest of all is the row itself
    untrained = (lengths <= _NEARLY_ZERO * usual) | (nearest <= (_ALIKE * lengths).square())
    return [each for each, found in zip(ids, untrained.tolist(), strict=True) if found]
