"""Downloads a model's files from the Hub before transformers looks for them.

transformers takes a file that it could not download for one that the model lacks. It would then report
a wrong name, or build another tokenizer in silence. huggingface_hub does the retrying.
"""

import errno
import json
import os
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from lmstream import disk, phrases
from lmstream.corpus.lfs import is_pointer
from lmstream.corpus.remote_errors import causes, http_status, is_outage
from lmstream.disk import check_mount
from lmstream.errors import LmstreamError, mount_unavailable

# In the order in which transformers prefers them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_LISTING_SECONDS = 3
_MISTAKES = (errors.EntryNotFoundError, errors.HFValidationError, PermissionError)


def download(repository: str, name: str) -> Path | None:
    """Raises only for trouble that may pass. A wrong name gives None, and is left for the loader to tell."""
    check_mount(os.path.join(repository, name))
    if os.path.isdir(repository) or huggingface_hub.is_offline_mode():
        return None
    try:
        if (cached := huggingface_hub.try_to_load_from_cache(repository, name)) is not None:
            return Path(cached) if isinstance(cached, str) else None  # or it is known to be absent
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # httpx, hf_xet and the disk each have their own
        if not is_outage(error) and (isinstance(error, _MISTAKES) or http_status(error)):
            return None
        raise download_failed(f"{name} of {repository}", error) from error


def download_side_files(repository: str, *names: str) -> None:
    """For the small files that a model may lack. Each must be cached, fetched or known to be absent."""
    for name in names:
        download(repository, name)


def download_weights(repository: str) -> None:
    # The cached ones if there are any, so that a machine without a network need not ask about the others.
    names = [name for name in _WEIGHTS if is_cached(repository, name)] or _WEIGHTS
    if found := next(filter(None, (download(repository, name) for name in names)), None):
        parts = json.loads(found.read_bytes())["weight_map"].values() if found.suffix == ".json" else []
        for part in sorted(set(parts)):
            download(repository, part)


def folder_of(repository: str) -> Path | None:
    """Where its files lie: the folder itself, or the cache's once its config.json is there."""
    if os.path.isdir(repository):
        return Path(repository)
    if not is_cached(repository, "config.json"):
        return None
    return Path(str(huggingface_hub.try_to_load_from_cache(repository, "config.json"))).parent


def weight_files(repository: str) -> list[Path]:
    """Those that transformers will read, once they are downloaded. An index comes before its parts."""
    folder = folder_of(repository)
    for path in [folder / name for name in _WEIGHTS] if folder else []:
        if path.is_file():
            is_index = path.suffix == ".json" and not is_pointer(path)
            parts = json.loads(path.read_bytes())["weight_map"].values() if is_index else []
            return [path, *(path.parent / part for part in sorted(set(parts)))]
    return []


def list_files(repository: str) -> list[str] | None:
    """None if the Hub does not say. It is asked once: a model in the cache must start without it."""
    if os.path.isdir(repository):
        return os.listdir(repository)
    try:
        info = huggingface_hub.model_info(repository, timeout=_LISTING_SECONDS)
    except Exception:  # offline mode, httpx and the Hub each have their own
        return None
    return [each.rfilename for each in info.siblings or []] or None


def download_failed(what: str, error: BaseException) -> LmstreamError:
    for each in filter(disk.is_unavailable, causes(error)):
        # A socket fails with some of the same numbers, but names no file.
        if (path := getattr(each, "filename", None)) or getattr(each, "errno", None) in (
            None,
            errno.ESTALE,
            errno.EIO,
        ):
            return mount_unavailable(path or what, each)
    remedy = (
        f"make room in {constants.HF_HUB_CACHE} or set HF_HOME to another disk, and run again"
        if any(map(disk.is_full, causes(error)))
        else "check the network and run again; to use only the files in the cache, set HF_HUB_OFFLINE=1"
    )
    status = http_status(error)
    cause = f"the Hub answers {status}" if status else phrases.first_line([*causes(error)][-1])
    return LmstreamError(f"cannot download {what}: {cause}", remedy)


def is_cached(repository: str, name: str) -> bool:
    try:
        return isinstance(huggingface_hub.try_to_load_from_cache(repository, name), str)
    except errors.HFValidationError:  # a folder
        return False
