"""Side files are a model's files other than weights, such as its licence. Decides which an export keeps."""

import json
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from lmstream.base.lfs import check_no_lfs_pointers, is_pointer
from lmstream.data.tokenizer import hub
from lmstream.engine.model.vocabulary import GENERATION, generation_file, read_generation_settings

LEFT_OUT = "left_out.json"  # in a checkpoint, lists the base model's files that were not kept

# These files still apply after training. A model card does not, nor do weights in another format.
_LICENCES = ("licen[cs]e*", "notice*", "use_policy*")
_KEPT = (*_LICENCES, "*processor_config.json")
_REWRITTEN = ("config.json", "model*.safetensors*", "pytorch_model*.bin*")
_MAX_KEPT_BYTES = 10**7
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def read_side_files(name: str, config: PreTrainedConfig) -> tuple[dict[str, bytes], list[str]]:
    """Returns the contents of the files to keep, and the names of the model's other files."""
    hub.download_side_files(name, GENERATION)
    if not (folder := hub.folder_of(name)):
        return {}, []
    listed = hub.list_files(name)
    names = sorted({each.split("/")[0] for each in listed or [path.name for path in folder.iterdir()]})
    wanted = [each for each in names if _matches(each, _KEPT)]
    hub.download_side_files(name, *wanted)
    kept = {each: (folder / each).read_bytes() for each in wanted if _can_be_kept(folder / each)}
    if (folder / LEFT_OUT).is_file():
        others = list(json.loads((folder / LEFT_OUT).read_bytes()))
    elif is_checkpoint(folder):  # its other files are the run's
        others = []
    else:
        others = [each for each in names if not each.startswith(".") and not _matches(each, _REWRITTEN)]
        others += [f"any files of {name} that were not in the cache"] if listed is None else []
    return kept | _base_generation_file(folder, config), others


def with_stop_ids(
    files: Mapping[str, bytes], config: PreTrainedConfig, stop_ids: Sequence[int]
) -> dict[str, bytes]:
    """Returns the side files with generation settings that also stop at each of `stop_ids`."""
    if (settings := read_generation_settings(files)) is None:
        settings = _token_ids(config)  # as transformers does
    ends = as_ids(settings.get("eos_token_id"))
    if set(stop_ids) <= set(ends):
        return dict(files)
    settings["eos_token_id"] = list(dict.fromkeys([*stop_ids, *ends]))
    return {**files, **generation_file(settings)}


def is_checkpoint(folder: Path) -> bool:
    return (folder / "manifest.json").exists() and (folder / "state.json").exists()


def is_licence(name: str) -> bool:
    return _matches(name, _LICENCES)


def as_ids(setting: int | Sequence[int] | None) -> list[int]:
    return [setting] if isinstance(setting, int) else list(setting or ())


def _base_generation_file(folder: Path, config: PreTrainedConfig) -> dict[str, bytes]:
    if (path := folder / GENERATION).is_file():
        check_no_lfs_pointers([path])
        return {GENERATION: path.read_bytes()}
    # Older models have these settings in config.json. transformers obeys them there, but never writes them.
    stored, known = json.loads((folder / "config.json").read_bytes()), vars(GenerationConfig())
    settings = {
        key: value
        for key, value in stored.items()
        if key in known and value is not None and not hasattr(config, key) and not key.startswith("_")
    }
    return generation_file(_token_ids(config) | settings) if settings else {}


def _token_ids(config: PreTrainedConfig) -> dict[str, Any]:
    # As in transformers, the top-level config takes precedence over its text config.
    parts = (config.get_text_config(), config)
    return {key: ids for part in parts for key in _TOKEN_IDS if (ids := getattr(part, key, None)) is not None}


def _can_be_kept(path: Path) -> bool:
    return path.is_file() and path.stat().st_size <= _MAX_KEPT_BYTES and not is_pointer(path)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)
