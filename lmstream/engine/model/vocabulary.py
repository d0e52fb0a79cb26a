"""Adapts a model's settings to a new tokenizer, and finds tokens whose embeddings were never trained."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lmstream.base.formats import to_json
from lmstream.data.tokenizer.files import LoadedTokenizer
from lmstream.data.tokenizer.special import with_special_tokens
from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.engine.model.types import PreTrainedModel

GENERATION = "generation_config.json"
# In these families position ids start at the pad id plus 1, so 514 positions in the config mean 512.
POSITIONS_AFTER_PAD_ID = (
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
_GENERATION_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_ID_SETTINGS = (*_GENERATION_IDS, "sep_token_id", "cls_token_id", "mask_token_id")
_ID_LISTS = ("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")
# An embedding this close to another, relative to its norm, is untrained. In SmolLM2-135M, the untrained
# <|im_end|> is 1.4% from a spare row, and the trained added tokens are 21% or more from any other.
_MAX_DISTANCE = 0.05
_NEARLY_ZERO = 1e-3  # of the median norm of an embedding
_ROWS_MEASURED = 1024


@dataclass(frozen=True)
class SourceVocab:
    """The vocabulary that a model's stored weights belong to, when the run uses another tokenizer."""

    tokenizer: Tokenizer
    settings: Mapping[str, Any]  # the old values of the config entries that the new tokenizer changes
    embeddings: str  # transfer, reuse or random


def complete_tokenizer(
    given: LoadedTokenizer, own: LoadedTokenizer | None, config: PreTrainedConfig
) -> LoadedTokenizer:
    """Adds to the new tokenizer `given` any special tokens that the model needs and it lacks."""
    old, new = own and own.pretrained, given.pretrained
    roles = {} if new.sep_token else {"eos_token": (old and old.eos_token) or "<|endoftext|>"}
    if old:
        encoder = bool(old.mask_token and old.sep_token)
    else:
        encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if encoder:
        roles = {role: getattr(old, role, default) for role, default in _ENCODER_ROLES.items()}
        if config.model_type.startswith(POSITIONS_AFTER_PAD_ID) and new.unk_token:
            roles["pad_token"] = new.unk_token  # a large new pad id would waste as many positions
    return with_special_tokens(given, {role: str(name) for role, name in roles.items() if name}, encoder)


def spell_added_tokens(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> dict[int, list[int]]:
    """Returns the ids that the `old` tokenizer gives for each token that only the `new` one has."""
    known = old.get_vocab()
    added = ((token, name) for name, token in new.get_added_vocab().items() if name not in known)
    return {token: old.encode(name, add_special_tokens=False) for token, name in sorted(added)}


def settings_for(config: PreTrainedConfig, pretrained: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Returns the config entries that must change for the model to use this tokenizer."""
    text = config.get_text_config()
    settings = {key: getattr(pretrained, key) for key in _ID_SETTINGS if hasattr(text, key)}
    if text is not config and getattr(text, "pad_token_id", None) is not None and not pretrained.pad_token:
        settings["pad_token_id"] = pretrained.eos_token_id  # Gemma 4 puts it in place of an image's tokens
    if config.model_type.startswith(POSITIONS_AFTER_PAD_ID):
        settings["pad_token_id"] = settings["pad_token_id"] or 0
        shift = settings["pad_token_id"] - text.pad_token_id
        settings["max_position_embeddings"] = text.max_position_embeddings + shift
    return settings | {"vocab_size": max(pretrained.get_vocab().values()) + 1}


def with_settings(config: PreTrainedConfig, settings: Mapping[str, Any]) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for key, value in settings.items():
        setattr(config.get_text_config(), key, value)
    return config


def read_generation_settings(files: Mapping[str, bytes]) -> dict[str, Any] | None:
    """Returns None if the file is missing or invalid. transformers then takes the ids from config.json."""
    try:
        return dict(json.loads(files[GENERATION]))
    except (KeyError, ValueError, TypeError):
        return None


def generation_file(settings: Mapping[str, Any]) -> dict[str, bytes]:
    return {GENERATION: f"{to_json(settings, indent=2)}\n".encode()}


def generation_settings_for(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, bytes]:
    """Rewrites generation_config.json for a new vocabulary: sampling settings stay, and old ids go."""
    if (stored := read_generation_settings(files)) is None:
        return {}
    kept = {key: stored[key] for key in stored if not key.endswith("_token_id") and key not in _ID_LISTS}
    ids = {key: settings[key] for key in _GENERATION_IDS if settings.get(key) is not None}
    return generation_file(kept | ids)


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, ids: list[int]) -> list[int]:
    """Returns those of `ids` that the model never learned."""
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings())) if ids else ()
    tables = {each.weight.data_ptr(): each.weight for each in layers}
    return sorted({each for table in tables.values() for each in _untrained_rows(table, ids)})


def _untrained_rows(table: Tensor, ids: list[int]) -> list[int]:
    """Returns the ids whose embedding is nearly zero, or nearly equal to another token's."""
    rows, sample = table[ids].float(), table[:: -(-len(table) // _ROWS_MEASURED)].float()
    norms, median = rows.norm(dim=1), sample.norm(dim=1).median()
    # Half precision is too coarse for these distances, and the whole table in fp32 may be gigabytes.
    parts = (each.float() for each in table.split(_ROWS_MEASURED))
    squares = torch.cat([each.norm(dim=1).square() - 2 * rows @ each.T for each in parts], dim=1)
    squares += norms.square()[:, None]
    nearest = squares.topk(2, largest=False).values[:, 1]  # the nearest of all is the row itself
    untrained = (norms <= _NEARLY_ZERO * median) | (nearest <= (_MAX_DISTANCE * norms).square())
    return [each for each, found in zip(ids, untrained.tolist(), strict=True) if found]
