"""A model's limit on the length of its input, and how `model.context` stretches its rotary positions."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig

from lmstream.base.errors import InputError
from lmstream.base.formats import to_json
from lmstream.data.tokenizer.files import SETTINGS
from lmstream.engine.model.load_errors import loading
from lmstream.engine.model.vocabulary import GENERATION, POSITIONS_AFTER_PAD_ID, with_settings

# In an exported adapter, the folder with its base's stretched config.json. If that file lay beside the
# adapter, transformers would look there for a whole model.
BASE_CONFIG = "base_config"

_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_ORIGINAL = "original_max_position_embeddings"
_WINDOWED_LAYERS = re.compile("sliding|chunked")  # their tokens get no further apart
_LIMITS_IN_FILES = {SETTINGS: "model_max_length", GENERATION: "max_length"}


def position_limit(config: PreTrainedConfig) -> int | None:
    """The longest input that the model takes, if it has a limit."""
    if not (setting := _limit_setting(config)):
        return None
    limit: int = getattr(config.get_text_config(), setting)
    if config.model_type.startswith(POSITIONS_AFTER_PAD_ID):
        return int(limit - config.pad_token_id - 1)
    return limit - 2 if config.model_type == "mpnet" else limit  # MPNet's positions start at 2


def is_rotary(config: PreTrainedConfig) -> bool:
    """Some families have the settings of rotary positions, and a switch that turns those off."""
    text = config.get_text_config()
    is_off = getattr(text, "alibi", False) or not getattr(text, "use_mem_rope", True)
    kind = getattr(text, "position_embedding_type", "rope")
    return bool(getattr(text, "rope_parameters", None)) and not is_off and kind in ("rope", "rotary")


def stretched(config: PreTrainedConfig, name: str, context: int, from_scratch: bool) -> PreTrainedConfig:
    """The config for `context` positions. Random weights have learned none, so only their limit is raised."""
    setting, limit, text = _limit_setting(config), position_limit(config), config.get_text_config()
    if not (setting and limit and context > limit):
        takes = f"already takes {limit:,} tokens" if limit else "has no limit on its positions"
        raise InputError(
            f"model.context is {context:,}, but {name} {takes}",
            f"leave model.context out, and set data.block_size={context}",
        )
    changes: dict[str, Any] = {setting: getattr(text, setting) + context - limit}
    if from_scratch:
        return with_settings(config, changes)
    if not is_rotary(config):
        raise _cannot_stretch(name, "it has no rotary positions that transformers can scale")
    changes |= _head_size(config)
    try:
        changes["rope_parameters"] = _scaled_layers(text.rope_parameters, limit, context)
    except ValueError as error:
        raise _cannot_stretch(name, str(error)) from None
    try:
        # Read back as from an export: some families refuse a kind of scaling, or replace its figures.
        loaded = type(text).from_dict(with_settings(text, changes).to_dict())
    except Exception:  # the checks of a config raise several types
        loaded = text
    if loaded is text or loaded.rope_parameters != changes["rope_parameters"]:
        raise _cannot_stretch(name, f"transformers has no such scaling for the family {text.model_type}")
    return with_settings(config, changes)


def with_positions_of(config: PreTrainedConfig, other: PreTrainedConfig) -> PreTrainedConfig | None:
    """Returns `config` stretched as `other` is, or None if that is no longer."""
    setting, text = _limit_setting(other), other.get_text_config()
    if not (setting and is_rotary(other) and (position_limit(other) or 0) > (position_limit(config) or 0)):
        return None
    changes = {key: getattr(text, key) for key in (setting, "rope_parameters")}
    return with_settings(config, changes | _head_size(config))


def as_adapter_needs(config: PreTrainedConfig, adapter: str | None) -> PreTrainedConfig:
    """Stretches the config of an exported adapter's base, if the adapter was trained so."""
    if not (adapter and (folder := Path(adapter, BASE_CONFIG)).is_dir()):
        return config
    with loading(str(folder), "restore it, or export the adapter again"):
        stored = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return with_positions_of(config, stored) or config


def with_longer_limits(files: Mapping[str, bytes], before: int, context: int) -> dict[str, bytes]:
    """Raises the limit in the side files too, or the tokenizer would cut a long text at the old one."""
    changed = {}
    for name in files.keys() & _LIMITS_IN_FILES.keys():
        try:
            settings = dict(json.loads(files[name]))
        except (ValueError, TypeError):
            continue  # transformers ignores invalid generation settings too
        limit = settings.get(key := _LIMITS_IN_FILES[name])
        # A shorter `max_length` is a choice of how much to generate.
        if isinstance(limit, int) and (before if name == GENERATION else 0) <= limit < context:
            changed[name] = f"{to_json(settings | {key: context}, indent=2)}\n".encode()
    return {**files, **changed}


def _limit_setting(config: PreTrainedConfig) -> str | None:
    limits = {name: getattr(config.get_text_config(), name, None) for name in _LIMITS}
    return next((name for name, limit in limits.items() if isinstance(limit, int) and limit > 0), None)


def _head_size(config: PreTrainedConfig) -> dict[str, int]:
    """Mixtral's config leaves it null, for its layers to work out. transformers' YaRN needs the number."""
    text = config.get_text_config()
    is_null = vars(text).get("head_dim", 0) is None
    return {"head_dim": text.hidden_size // text.num_attention_heads} if is_null else {}


def _scaled_layers(rope: Mapping[str, Any], limit: int, context: int) -> dict[str, Any]:
    """`rope` is one set of parameters, or one for each type of layer."""
    if not (layers := {kind: each for kind, each in rope.items() if isinstance(each, dict)}):
        return _scaled(rope, limit, context)
    spanning = [kind for kind in layers if not _WINDOWED_LAYERS.search(kind)]
    return {**rope, **{kind: _scaled(layers[kind], limit, context) for kind in spanning}}


def _scaled(rope: Mapping[str, Any], limit: int, context: int) -> dict[str, Any]:
    """Plain positions get YaRN (arXiv 2309.00071). Those that are scaled already get a larger factor."""
    kind = rope.get("rope_type", "default")
    if kind in ("default", "dynamic"):  # within the limit, dynamic scaling changes nothing
        plain = {key: value for key, value in rope.items() if key != "type"}
        return plain | {"rope_type": "yarn", "factor": context / limit, _ORIGINAL: limit}
    if kind == "yarn":  # whose factor may be for more positions than the config's limit says
        return {**rope, "factor": max(rope.get("factor") or 1.0, context / rope[_ORIGINAL])}
    if kind in ("linear", "llama3", "proportional"):
        return {**rope, "factor": rope.get("factor", 1.0) * context / limit}
    raise ValueError(f"its rope_type={kind} is fitted to one length")


def _cannot_stretch(name: str, cause: str) -> InputError:
    return InputError(
        f"model.context cannot stretch {name}: {cause}",
        "leave model.context out, or choose a model such as a Llama, a Qwen or a Pythia",
    )
