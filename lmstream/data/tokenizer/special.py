"""Special tokens: guesses their roles, adds missing ones, and wraps texts as `cls A sep`."""

import copy
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, processors

from lmstream.base.errors import InputError
from lmstream.data.tokenizer.files import EXTENSION, ROLES, LoadedTokenizer

_USUAL_NAMES = {
    "bos_token": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"),
    "eos_token": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "unk_token": ("<unk>", "[UNK]", "<|unk|>"),
    "sep_token": ("[SEP]", "<sep>"),
    "pad_token": ("<pad>", "[PAD]", "<|pad|>", "<|padding|>"),
    "cls_token": ("[CLS]", "<cls>"),
    "mask_token": ("<mask>", "[MASK]"),
}
_TEMPLATE_TOKEN = re.compile(r"<\|\w+\|>|<(?:start|end)_of_\w+>")  # as in ChatML, Llama 3 and Gemma
_KEPT_SETTINGS = (
    "chat_template",
    "clean_up_tokenization_spaces",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "split_special_tokens",
    "truncation_side",
)


def guess_roles(special_tokens: Collection[str]) -> dict[str, str]:
    found = {token.lower(): token for token in special_tokens}
    roles = {
        role: found[name.lower()]
        for role, names in _USUAL_NAMES.items()
        for name in reversed(names)
        if name.lower() in found
    }
    if roles.keys() >= {"mask_token", "bos_token", "eos_token"}:  # as in RoBERTa
        return {"cls_token": roles["bos_token"], "sep_token": roles["eos_token"]} | roles
    return roles


def settings_of(pretrained: Any) -> dict[str, Any]:
    """Returns the tokenizer_config.json settings that make a tokenizer.json behave like this tokenizer."""
    roles = {role: str(token) for role in ROLES if (token := getattr(pretrained, role))}
    kept = {name: value for name in _KEPT_SETTINGS if (value := getattr(pretrained, name, None))}
    kept |= {EXTENSION: mark} if (mark := pretrained.init_kwargs.get(EXTENSION)) else {}
    extra = [token for token in pretrained.all_special_tokens if token not in roles.values()]
    return roles | kept | ({"extra_special_tokens": extra} if extra else {})


def with_special_tokens(
    loaded: LoadedTokenizer, roles: Mapping[str, str], framed: bool = False
) -> LoadedTokenizer:
    """Adds tokens for the `roles` that are unset; `framed` wraps texts as `cls A sep`. No id changes."""
    pretrained = loaded.pretrained
    missing = {role: token for role, token in roles.items() if getattr(pretrained, role) is None}
    needs_frame = framed and not pretrained.num_special_tokens_to_add()
    if not (missing or needs_frame):
        return loaded
    if not hasattr(pretrained, "backend_tokenizer"):
        return _add_to_slow_tokenizer(pretrained, missing, needs_frame)
    backend = tokenizers.Tokenizer.from_str(pretrained.backend_tokenizer.to_str())
    known = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    for role, token in missing.items():
        if token not in known:
            lstrip = role == "mask_token"  # a mask stands for a word and the space before it
            backend.add_special_tokens([AddedToken(token, lstrip=lstrip, normalized=False, special=True)])
    settings = settings_of(pretrained) | missing
    if "mask_token" in missing:
        settings.pop("split_special_tokens", None)  # people write the mask into their text
    if needs_frame:
        backend.post_processor = _post_processor(backend, settings)
    return LoadedTokenizer.from_definition(backend.to_str().encode(), settings)


def with_added_tokens(
    loaded: LoadedTokenizer, plain: Sequence[str], special: Sequence[str]
) -> LoadedTokenizer:
    """Makes each of these texts one token. No id changes."""
    pretrained = loaded.pretrained
    wanted = dict.fromkeys(plain, False) | dict.fromkeys(special, True)
    if not (names := [name for name in wanted if name not in pretrained.get_added_vocab()]):
        return loaded
    if not hasattr(pretrained, "backend_tokenizer"):
        raise InputError(
            f"a {type(pretrained).__name__} cannot take the new token {names[0]}",
            "use a tokenizer that has a tokenizer.json",
        )
    backend = tokenizers.Tokenizer.from_str(pretrained.backend_tokenizer.to_str())
    backend.add_tokens([AddedToken(name, normalized=False, special=wanted[name]) for name in names])
    return LoadedTokenizer.from_definition(backend.to_str().encode(), settings_of(pretrained))


def template_tokens(template: str | None, pretrained: Any) -> list[str]:
    """Finds a chat template's special tokens. Those that the model's own template spells out stay text."""
    own = str(pretrained.chat_template or "")
    return [name for name in dict.fromkeys(_TEMPLATE_TOKEN.findall(template or "")) if name not in own]


def _post_processor(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> processors.PostProcessor:
    first = settings.get("cls_token") or settings.get("bos_token")
    last = settings.get("sep_token") or settings.get("eos_token")
    if not (first and last):
        raise InputError(
            "the tokenizer has no tokens to put around a text",
            "name a cls_token and a sep_token in its tokenizer_config.json",
        )
    ids: dict[str, int] = backend.get_vocab()
    return processors.BertProcessing((last, ids[last]), (first, ids[first]))


def _add_to_slow_tokenizer(pretrained: Any, missing: Mapping[str, str], needs_frame: bool) -> LoadedTokenizer:
    if needs_frame:
        raise InputError(
            f"{type(pretrained).__name__} cannot be made to put special tokens around a text",
            "use a tokenizer that has a tokenizer.json",
        )
    pretrained = copy.deepcopy(pretrained)
    pretrained.add_special_tokens(dict(missing))
    with tempfile.TemporaryDirectory() as folder:
        pretrained.save_pretrained(folder)
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    return LoadedTokenizer(pretrained, files)
