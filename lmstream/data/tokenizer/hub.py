"""Downloads a model's files from the Hub before transformers looks for them.

transformers treats a failed download as a file that the model lacks. It would then report a wrong model
name, or silently build a different tokenizer. huggingface_hub does the retrying.
"""

import errno
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors

from lmstream.base import disk, phrases
from lmstream.base.errors import LmstreamError, mount_unavailable
from lmstream.base.lfs import is_pointer
from lmstream.base.retries import causes, http_status, is_outage
from lmstream.base.threads import in_background

# Weight file names, in the order that transformers prefers them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_LISTING_SECONDS = 3
_USER_ERRORS = (errors.EntryNotFoundError, errors.HFValidationError, PermissionError)


class _Listing(NamedTuple):
    """What the Hub has of a model now."""

    commit: str
    files: list[str]


_listings: dict[str, Future[_Listing | None]] = {}  # by repository, within `listing_ahead`


@contextmanager
def listing_ahead(repository: str) -> Iterator[None]:
    """Asks the Hub once, in the background. If the cache is up to date, nothing here then asks it again."""
    if not os.path.isdir(repository):
        ask = huggingface_hub.model_info  # imported here: two threads may deadlock on one package
        _listings[repository] = in_background(partial(_list, ask, repository), "asking the Hub")
    try:
        yield
    finally:
        _listings.pop(repository, None)


def is_up_to_date(repository: str, *patterns: str) -> bool:
    """Whether the cache is known to have the newest of all such files, so that a load can stay offline."""
    if (files := _files_of_cached_commit(repository)) is None:
        return False
    return all(is_cached(repository, name) for name in files if any(fnmatch(name, x) for x in patterns))


def _files_of_cached_commit(repository: str) -> list[str] | None:
    listing = _listings[repository].result() if repository in _listings else None
    return listing.files if listing and listing.commit == revision_of(repository) else None


def _list(model_info: Callable[..., Any], repository: str) -> _Listing | None:
    try:
        info = model_info(repository, timeout=_LISTING_SECONDS)
    except Exception:  # offline mode, httpx and the Hub each raise their own types
        return None
    return _Listing(info.sha, [each.rfilename for each in info.siblings]) if info.siblings else None


def download(repository: str, name: str) -> Path | None:
    """Fetches one file. Raises only on a temporary failure; a wrong name is left for the loader to report."""
    disk.check_mount(os.path.join(repository, name))
    if os.path.isdir(repository) or huggingface_hub.is_offline_mode():
        return None
    try:  # even if the listing lacks it: the cache notes its absence, for a start that cannot reach the Hub
        if (cached := huggingface_hub.try_to_load_from_cache(repository, name)) is not None:
            return Path(cached) if isinstance(cached, str) else None  # None: known to be absent
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # httpx, hf_xet and the disk each raise their own types
        if not is_outage(error) and (isinstance(error, _USER_ERRORS) or http_status(error)):
            return None
        raise download_error(f"{name} of {repository}", error) from error


def download_side_files(repository: str, *names: str) -> None:
    """Fetches small files that a model may lack. Afterwards each is cached or known to be absent."""
    for name in names:
        download(repository, name)


def download_weights(repository: str) -> None:
    # Prefer cached files, so that a machine without a network need not ask about the others.
    names = [name for name in _WEIGHTS if is_cached(repository, name)] or _WEIGHTS
    if found := next(filter(None, (download(repository, name) for name in names)), None):
        for part in _parts_in_index(found) if found.suffix == ".json" else []:
            download(repository, part)


def folder_of(repository: str) -> Path | None:
    """Returns the model's own folder, or its folder in the cache once its config.json is there."""
    if os.path.isdir(repository):
        return Path(repository)
    if not is_cached(repository, "config.json"):
        return None
    return Path(str(huggingface_hub.try_to_load_from_cache(repository, "config.json"))).parent


def revision_of(repository: str) -> str | None:
    """Returns the commit of a Hub model in the cache, which names its folder there."""
    return None if os.path.isdir(repository) or not (folder := folder_of(repository)) else folder.name


def licence_of(repository: str) -> str | None:
    return str(licence) if (licence := _card_field(repository, "license")) else None


def base_of(repository: str) -> str | None:
    """The model that this one was trained from, if its card names just one."""
    named = _card_field(repository, "base_model")
    only = named[0] if isinstance(named, list) and len(named) == 1 else named
    return only if isinstance(only, str) else None


def _card_field(repository: str, name: str) -> Any:
    """Reads a model's card, in its folder or else on the Hub. Returns None if that fails."""
    try:
        card = (folder := folder_of(repository)) and folder / "README.md"
        if card and card.exists():
            data: Any = huggingface_hub.metadata_load(card)
        else:
            data = huggingface_hub.model_info(repository, timeout=_LISTING_SECONDS).card_data
        return data.get(name) if data else None
    except Exception:  # offline mode, httpx, the Hub and YAML each raise their own types
        return None


def weight_files(repository: str) -> list[Path]:
    """Lists the downloaded weight files that transformers will read. An index comes before its parts."""
    folder = folder_of(repository)
    for path in [folder / name for name in _WEIGHTS] if folder else []:
        if path.is_file():
            parts = _parts_in_index(path) if path.suffix == ".json" and not is_pointer(path) else []
            return [path, *(path.parent / part for part in parts)]
    return []


def _parts_in_index(index: Path) -> list[str]:
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def list_files(repository: str) -> list[str] | None:
    """Lists a model's files, or returns None. Asks the Hub only once: a cached model must start offline."""
    if os.path.isdir(repository):
        return os.listdir(repository)
    if files := _files_of_cached_commit(repository):
        return files
    listing = _list(huggingface_hub.model_info, repository)
    return listing.files if listing else None


def download_error(what: str, error: BaseException) -> LmstreamError:
    for each in filter(disk.is_unavailable, causes(error)):
        # Sockets fail with some of the same error numbers as mounts, but name no file.
        path, number = getattr(each, "filename", None), getattr(each, "errno", None)
        if path or number in (None, errno.ESTALE, errno.EIO):
            return mount_unavailable(path or what, each)
    if any(map(disk.is_full, causes(error))):
        remedy = f"make room in {constants.HF_HUB_CACHE} or set HF_HOME to another disk, and run again"
    else:
        remedy = "check the network and run again; to use only the files in the cache, set HF_HUB_OFFLINE=1"
    status = http_status(error)
    cause = f"the Hub answers {status}" if status else phrases.first_line([*causes(error)][-1])
    return LmstreamError(f"cannot download {what}: {cause}", remedy)


def is_cached(repository: str, name: str) -> bool:
    try:
        return isinstance(huggingface_hub.try_to_load_from_cache(repository, name), str)
    except errors.HFValidationError:  # the name is a folder's path
        return False
