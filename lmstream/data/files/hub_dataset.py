"""Finds the files of `hf://datasets/owner/name:configuration:split`, from the dataset's card."""

import re
from typing import Any

import yaml

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.data.files.search import EntryMatch, FileSearch, NoCorpusError

_DATASET = re.compile(r"(hf://datasets/[\w.-]+/[\w.-]+(?:@[^:/]+)?)/?(?::([^:]*)(?::([^:]*))?)?")
_HEADER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_USUAL_SPLITS = {"data.eval": ("validation", "valid", "dev", "test")}
_FOLDER = ""  # stands for the splits of a configuration that names only its folder
_Splits = dict[str, list[str]]  # each split's globs


def find_dataset(entry: str, search: FileSearch) -> EntryMatch | None:
    """Returns None unless the entry is a whole dataset whose card, or the entry itself, names its parts."""
    if not (asked := _DATASET.fullmatch(entry)):
        return None
    repository, name, split = asked.groups()
    configurations = _configurations(search.read_pinned(repository, "README.md"), repository)
    if not configurations:
        if not (name or split):
            return None
        return _by_names(f"{repository}/{name}" if name and name != "default" else repository, split, search)
    defaults = [None, "default", *(configurations if len(configurations) == 1 else ())]
    if not (splits := next(filter(None, map(configurations.get, [name] if name else defaults)), None)):
        raise _unknown(
            search, repository, "configuration", name, [each for each in configurations if each], ":NAME"
        )
    if _FOLDER in splits:
        return _by_names(f"{repository}/{splits[_FOLDER][0]}".rstrip("/"), split, search)
    chosen = split or next(
        (each for each in _USUAL_SPLITS.get(search.setting, ("train",)) if each in splits), None
    )
    if chosen not in splits:
        raise _unknown(search, repository, "split", split, list(splits), f":{name or ''}:NAME")
    globs = splits[chosen or ""]
    return EntryMatch(
        "file", repository, [found for glob in globs for found in search.remote(f"{repository}/{glob}").files]
    )


def _by_names(folder: str, split: str | None, search: FileSearch) -> EntryMatch:
    """As in `datasets`, where a card lists no files, their names give their splits."""
    match = search.remote(folder)
    if not split:
        return match
    word = re.compile(rf"(?<![^\W\d_]){re.escape(split)}(?![^\W\d_])")
    if files := [found for found in match.files if word.search(found.location, len(folder))]:
        return EntryMatch("file", folder, files)
    raise NoCorpusError(
        f"{search.setting}: no file of {folder} has the split {split} in its name", "check the name"
    )


def _configurations(card: bytes | None, repository: str) -> dict[str | None, _Splits]:
    """Each configuration's splits, by its name. The one that is marked as the default is also under None."""
    found: dict[str | None, _Splits] = {}
    try:
        header = _HEADER.match((card or b"").decode("utf-8-sig", "replace"))
        for each in ((yaml.safe_load(header[1]) if header else None) or {}).get("configs") or ():
            folder = f"{each['data_dir'].strip('/')}/" if each.get("data_dir") else ""
            splits = {
                split: [folder + glob for glob in globs]
                for split, globs in _splits(each.get("data_files")).items()
            }
            found |= dict.fromkeys(
                [str(each["config_name"]), *([None] if each.get("default") else [])], splits
            )
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise InputError(
            f"the card of {repository} has configurations that cannot be read",
            f"name its files instead, as in {repository}/data/train-*",
        ) from None
    return found


def _splits(files: Any) -> _Splits:
    def listed(globs: Any) -> list[str]:
        return [globs] if isinstance(globs, str) else list(globs)

    if not files:
        return {_FOLDER: [""]}
    if isinstance(files, list) and all(isinstance(each, dict) for each in files):
        return {str(each["split"]): listed(each["path"]) for each in files}
    return (
        {str(split): listed(globs) for split, globs in files.items()}
        if isinstance(files, dict)
        else {"train": listed(files)}
    )


def _unknown(
    search: FileSearch, repository: str, what: str, name: str | None, known: list[str], form: str
) -> InputError:
    cause = f"has no {what} {name}" if name else f"has no default {what}"
    return InputError(
        f"{search.setting}: {repository} {cause}",
        f"write {repository}{form}, with one of {phrases.listing(known, 30)}",
    )
