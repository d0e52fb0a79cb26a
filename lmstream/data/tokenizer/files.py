"""A loaded tokenizer, together with the files that reproduce it."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import transformers

DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
EXTENSION = "lmstream_extension"  # a setting with a digest of the merges of an extended tokenizer
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# This class uses tokenizer.json as it is. Others keep only its vocabulary and build their own pipeline.
_GENERIC_CLASS = "PreTrainedTokenizerFast"


@dataclass(frozen=True)
class LoadedTokenizer:
    """A transformers tokenizer and the files to save it as."""

    pretrained: Any
    files: dict[str, bytes]  # in a model folder, these make AutoTokenizer load exactly this tokenizer
    # The files as they were found, if a tokenizer class had to be written into `files`.
    originals: dict[str, bytes] | None = field(default=None, repr=False)

    @classmethod
    def from_definition(cls, definition: bytes, settings: Mapping[str, Any]) -> Self:
        """Builds a tokenizer from the content of tokenizer.json and the settings of tokenizer_config.json."""
        files = {DEFINITION: definition, SETTINGS: _to_json({**settings, "tokenizer_class": _GENERIC_CLASS})}
        return cls(_load(files), files)

    @classmethod
    def from_found(cls, pretrained: Any, found: dict[str, bytes]) -> Self:
        """Writes the tokenizer's class into files that lack it, or the model beside them would decide it."""
        name = type(pretrained).__name__
        stored_class = str(_settings_in(found).get("tokenizer_class")).removesuffix("Fast")
        if stored_class == name or (stored_class == "PreTrainedTokenizer" and is_generic(pretrained)):
            return cls(pretrained, found)
        return cls(pretrained, _with_settings(found, tokenizer_class=name), found)

    def beside(self, model_type: str) -> Self:
        """Returns the tokenizer that the files, as they were found, load as beside a model of this type."""
        found = self.originals or self.files
        return self.from_found(_load(found | _config_file(model_type)), found)

    def files_for_model_type(self, model_type: str) -> dict[str, bytes]:
        """Returns the least changed files that load as this tokenizer beside a config.json of this type.

        For a few model types, such as qwen2, AutoTokenizer overrides the class that `files` name.
        """
        config = _config_file(model_type)
        for files in filter(None, (self.originals, self.files)):
            try:
                if type(_load(files | config)) is type(self.pretrained):
                    return files
            except Exception:  # the wrong class can fail with any exception
                continue
        # AutoTokenizer keeps the class of files that declare custom code, and never looks for that code.
        return _with_settings(self.files, auto_map={"AutoTokenizer": [f"none.{_GENERIC_CLASS}", None]})


def is_generic(pretrained: Any) -> bool:
    return type(pretrained) is getattr(transformers, _GENERIC_CLASS)


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _load(files: Mapping[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        write_files(files, Path(folder))
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _config_file(model_type: str) -> dict[str, bytes]:
    return {"config.json": _to_json({"model_type": model_type})}


def _settings_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    return dict(json.loads(files.get(SETTINGS, b"{}")))


def _with_settings(files: dict[str, bytes], **settings: Any) -> dict[str, bytes]:
    return files | {SETTINGS: _to_json(_settings_in(files) | settings)}


def _to_json(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False) + "\n").encode()
