"""Finds a dataset's splits and documentation by file name, in the layouts of the Hub and `datasets`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

TRAIN, VALIDATION, TEST, OTHER = "train", "validation", "test", "other"
_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], VALIDATION),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], TEST),
}
_SPLITS |= {word + ending: split for word, split in _SPLITS.items() for ending in ("set", "data")}
_SPLITS["trainval"] = TRAIN
_LETTERS = re.compile(r"[^\W\d_]+")
_HINTS = ("train", "val", "dev", "test")  # a cheap filter, as a folder may have a million names
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_DOCUMENTS = ("readme", "license", "licence", "copying", "changelog", "citation")
_DOCUMENTATION = re.compile(rf"({'|'.join(_DOCUMENTS)})(\.(md|markdown|rst|txt))?", re.IGNORECASE)

# For each folder that holds splits, maps the files and folders in it to their split.
_Layout = Mapping[str, Mapping[str, str]]


@dataclass
class ExtraFiles:
    """The files of a folder that data.train or data.eval should not read."""

    other_splits: set[str] = field(default_factory=set)
    documentation: set[str] = field(default_factory=set)


def find_extra_files(names: Sequence[str], dataset_dicts: Collection[str], setting: str) -> ExtraFiles:
    """Finds what `setting` should not read. `dataset_dicts` are the folders of saved DatasetDicts.

    Both those and `names` are relative to the same folder.
    """
    layout = _find_layout(names, dataset_dicts)
    above_splits = {"", *(path for folder in layout for path in _paths_to(folder))} if layout else set()
    surplus = ExtraFiles(documentation=_documentation(names, above_splits))
    if setting == "data.train":
        held_out = {
            f"{folder}/{entry}".lstrip("/")
            for folder, splits in layout.items()
            for entry, split in splits.items()
            if split != TRAIN
        }
        surplus.other_splits = _files_under(names, held_out)
    elif setting == "data.eval" and layout:
        surplus.other_splits = _not_for_evaluation(names, layout, above_splits)
    surplus.other_splits -= surplus.documentation
    return surplus


def splits_named_in(name: str) -> set[str]:
    """The splits that the words of a path may give it. Only its neighbours can tell whether they do."""
    return {_SPLITS[word] for word in _LETTERS.findall(name.lower()) if word in _SPLITS}


def may_be_other_split(name: str, setting: str) -> bool:
    if setting == "data.train":
        return bool(splits_named_in(name) - {TRAIN})
    return setting == "data.eval"


def _find_layout(names: Sequence[str], dataset_dicts: Collection[str]) -> _Layout:
    """Where most entries of a folder name no split, only pairs such as `train.txt` and `test.txt` count."""
    layout = {}
    everything = "/".join(names).lower()
    if not any(hint in everything for hint in _HINTS):
        return {}
    for folder, entries in _entries_by_folder(names).items():
        is_dict = folder in dataset_dicts
        hinted = entries if is_dict else _containing(entries, (*_HINTS, "-of-"))
        splits = {entry: split for entry in hinted if (split := _split_of(entry, is_dict))}
        if TRAIN not in splits.values():
            splits = {entry: TRAIN if split == OTHER else split for entry, split in splits.items()}
        if TRAIN not in splits.values():
            continue
        if 2 * len(splits) >= len(entries) - len(_named_as_documentation(entries)):
            layout[folder] = splits
            continue
        train_stems = {_without_split(entry) for entry, split in splits.items() if split == TRAIN}
        paired = {entry: split for entry, split in splits.items() if _without_split(entry) in train_stems}
        if set(paired.values()) != {TRAIN}:
            layout[folder] = paired
    return layout


def _entries_by_folder(names: Sequence[str]) -> dict[str, set[str]]:
    entries = defaultdict[str, set[str]](set)
    for name in names:
        folder, _, entry = name.rpartition("/")
        while entry and entry not in entries[folder]:
            entries[folder].add(entry)
            folder, _, entry = folder.rpartition("/")
    return entries


def _split_of(entry: str, in_dataset_dict: bool) -> str | None:
    """Returns the split that a name gives. The last split word counts, as in `sem_eval-train.arrow`."""
    if words := [word for word in _LETTERS.findall(entry.lower()) if word in _SPLITS]:
        last = [_SPLITS[word] for word in words[-2:]]
        return TRAIN if last == [TRAIN, VALIDATION] else last[-1]  # `train_val` is both
    is_split = "." not in entry if in_dataset_dict else _SHARD.search(entry)
    return OTHER if is_split and not _DOCUMENTATION.fullmatch(entry) else None


def _without_split(entry: str) -> tuple[str, ...]:
    return tuple(word for word in _LETTERS.findall(entry.lower()) if word not in _SPLITS)


def _paths_to(name: str) -> Iterator[str]:
    """Yields a path and its parents: `a/b/c`, `a/b` and `a`."""
    while name:
        yield name
        name = name.rpartition("/")[0]


def _splits_of(name: str, layout: _Layout) -> Iterator[tuple[str, str]]:
    """Yields each parent folder that assigns the file to a split, with that split."""
    for path in _paths_to(name):
        folder, _, entry = path.rpartition("/")
        if split := layout.get(folder, {}).get(entry):
            yield folder, split


def _files_under(names: Sequence[str], paths: set[str]) -> set[str]:
    return {name for name in names if not paths.isdisjoint(_paths_to(name))} if paths else set()


def _not_for_evaluation(names: Sequence[str], layout: _Layout, above_splits: set[str]) -> set[str]:
    """Returns the files outside the validation split, or else the test split. Empty if there is neither."""
    wanted = {
        folder: VALIDATION if VALIDATION in entries.values() else TEST for folder, entries in layout.items()
    }
    chosen, others = False, set()
    for name in names:
        splits = list(_splits_of(name, layout))
        if any(split == wanted[folder] for folder, split in splits):
            chosen = True
        elif splits or name.rpartition("/")[0] in above_splits:
            others.add(name)
    return others if chosen else set()


def _documentation(names: Sequence[str], above_splits: set[str]) -> set[str]:
    """Returns the READMEs and the like that lie beside or above splits, or whose ending no other file has."""
    found = _named_as_documentation(names)
    if len(found) in (0, len(names)):
        return set()
    endings = {_ending(name) for name in names if name not in found}
    return {name for name in found if name.rpartition("/")[0] in above_splits or _ending(name) not in endings}


def _named_as_documentation(names: Collection[str]) -> set[str]:
    hinted = _containing(names, _DOCUMENTS)
    return {name for name in hinted if _DOCUMENTATION.fullmatch(name, name.rfind("/") + 1)}


def _containing(names: Collection[str], words: Sequence[str]) -> set[str]:
    everything = "/".join(names).lower()
    return {name for word in words if word in everything for name in names if word in name.lower()}


def _ending(name: str) -> str:
    stem, _, ending = name.rpartition("/")[2].lower().rpartition(".")
    return ending if stem else ""
