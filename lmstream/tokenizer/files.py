"""A tokenizer together with the files that give it again."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import transformers

DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# The other classes keep the vocabulary of tokenizer.json and build their own pipeline around it.
_LITERAL_CLASS = "PreTrainedTokenizerFast"


@dataclass(frozen=True)
class LoadedTokenizer:
    pretrained: Any
    files: dict[str, bytes]  # in a model folder, they make AutoTokenizer give this very tokenizer
    # The files as they were found, where `files` had to be told their class.
    originals: dict[str, bytes] | None = field(default=None, repr=False)

    @classmethod
    def from_definition(cls, definition: bytes, settings: Mapping[str, Any]) -> Self:
        """From the content of a tokenizer.json, and what tokenizer_config.json is to say."""
        files = {DEFINITION: definition, SETTINGS: _to_json({**settings, "tokenizer_class": _LITERAL_CLASS})}
        return cls(_load(files), files)

    @classmethod
    def from_found(cls, pretrained: Any, found: dict[str, bytes]) -> Self:
        """Files that name no class would get the class of whichever model they are put beside."""
        name = type(pretrained).__name__
        if str(_settings_in(found).get("tokenizer_class")).removesuffix("Fast") in (
            name,
            "PreTrainedTokenizer",
        ):
            return cls(pretrained, found)
        return cls(pretrained, _with_settings(found, tokenizer_class=name), found)

    def files_beside(self, model_type: str) -> dict[str, bytes]:
        """The least changed files that give this tokenizer beside a config.json of that type.

        For a few types, qwen2 among them, AutoTokenizer overrules the class that `files` name.
        """
        # It does not overrule files that claim code of their own; nor does it look for that code.
        insistent = _with_settings(self.files, auto_map={"AutoTokenizer": [f"none.{_LITERAL_CLASS}", None]})
        config = {"config.json": _to_json({"model_type": model_type})}
        for files in filter(None, (self.originals, self.files)):
            try:
                if type(_load(files | config)) is type(self.pretrained):
                    return files
            except Exception:  # the wrong class fails in any way it likes
                continue
        return insistent


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _load(files: Mapping[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        write_files(files, Path(folder))
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _settings_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    return dict(json.loads(files.get(SETTINGS, b"{}")))


def _with_settings(files: dict[str, bytes], **settings: Any) -> dict[str, bytes]:
    return files | {SETTINGS: _to_json(_settings_in(files) | settings)}


def _to_json(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False) + "\n").encode()
