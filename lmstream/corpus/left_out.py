"""Why a file of a folder is left out, and what to tell the user of it."""

from collections.abc import Collection, Mapping

from lmstream import phrases
from lmstream.corpus import lfs
from lmstream.corpus.file_types import known_format

UNKNOWN = "of no known format"
HIDDEN = "hidden"
OUTPUT = "lmstream's own output"
POINTER = "git-lfs pointers"
OTHER_SPLIT = "of another split"
DOCUMENTATION = "documentation"
METADATA = "a saved dataset's metadata or cache"

_MEANT_AS_TEXT = (UNKNOWN, HIDDEN, POINTER)  # or may be, so their bytes count as lost
_MOST = 0.5
_HOW_TO_READ = "name a file or a glob to read it"

Names = Mapping[str, Collection[str]]  # by reason


def describe_left_out(left_out: Names, in_full: bool = False) -> list[str]:
    return [
        f"{len(names):,} left out as {reason}: {_listed(names, in_full)}"
        for reason, names in left_out.items()
    ]


def lost_bytes(sizes: Mapping[str, int]) -> int:
    return sum(sizes.get(reason, 0) for reason in _MEANT_AS_TEXT)


def left_out_warnings(
    setting: str, place: str, left_out: Names, sizes: Mapping[str, int], bytes_kept: int
) -> list[str]:
    """`sizes` are the bytes left out for each reason."""

    def lines(*reasons: str) -> list[str]:
        return describe_left_out({reason: left_out[reason] for reason in reasons if reason in left_out})

    found, lost = [], lost_bytes(sizes)
    share = lost / (lost + bytes_kept)
    if UNKNOWN in left_out or POINTER in left_out or share > _MOST:
        remedies = [lfs.REMEDY] * (POINTER in left_out)
        found.append(
            [
                f"{phrases.share(share)} of the bytes in {place} are left out ({phrases.size(lost)})",
                *lines(*_MEANT_AS_TEXT),
                "; ".join([*(remedies or [_HOW_TO_READ]), "`lmstream prepare` lists them all"]),
            ]
        )
    if OTHER_SPLIT in left_out:
        split = "train split" if setting == "data.train" else "validation split, or else its test split,"
        evaluate = ["as data.eval, the same folder gives its validation or test split"]
        found.append(
            [
                f"{place} holds a dataset's splits, and only its {split} is read",
                *lines(OTHER_SPLIT, DOCUMENTATION),
                "; ".join([_HOW_TO_READ, *evaluate * (setting == "data.train")]),
            ]
        )
    elif DOCUMENTATION in left_out:
        found.append([f"{lines(DOCUMENTATION)[0]}; {_HOW_TO_READ}"])
    return ["\n  ".join(each) for each in found]


def included_warning(place: str, included: Names, remedy: str) -> list[str]:
    """For files that are read, though they seem to be no part of the corpus."""
    kinds = [
        f"{len(names):,} that look like {_kind(reason)}: {_listed(names)}"
        for reason, names in included.items()
    ]
    return ["\n  ".join([f"these files in {place} are read as its text:", *kinds, remedy])] if kinds else []


def numbered_warning(left_out: Names) -> list[str]:
    """For data.version 1, which takes the `03` of `2001.03` for an ending."""
    names = [name for name in left_out.get(UNKNOWN, ()) if known_format(name)]
    cause = "data.version=1 leaves out files whose names end in a number, and a new run reads them"
    return [f"{cause}: {_listed(names)}"] if names else []


def _kind(reason: str) -> str:
    return "another split" if reason == OTHER_SPLIT else reason


def _listed(names: Collection[str], in_full: bool = False) -> str:
    ordered = sorted(names)
    return phrases.one_line(", ".join(ordered if in_full else phrases.first_few(ordered)))
