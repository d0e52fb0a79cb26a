"""The reasons for leaving a file out of a corpus, and the warnings that report them."""

import re
from collections.abc import Collection, Mapping

from lmstream.base import lfs, phrases
from lmstream.data.files.source_names import GENERATED_FOLDER, VENDORED_FOLDER

UNKNOWN = "of no known format"
HIDDEN = "hidden"
EXCLUDED = "matched by data.exclude"
OUTPUT = "lmstream's own output"
MODEL = "a model's files"
SITE_DATA = "data for a web site's scripts"
POINTER = "git-lfs pointers"
OTHER_SPLIT = "of another split"
DOCUMENTATION = "documentation"
METADATA = "a saved dataset's metadata or cache"
STRAY_CODE = "source code in a folder of other text"
# In a folder that is read as source code:
VENDORED = "vendored"
GENERATED = "generated"
MINIFIED = "minified"
IGNORED = "git-ignored"
SECRETS = "likely to hold secrets"
BESIDE_CODE = "data or web pages among source code"
NOT_SOURCE = (VENDORED, GENERATED, MINIFIED, IGNORED, SECRETS, BESIDE_CODE)

_MAY_BE_TEXT = (UNKNOWN, STRAY_CODE, HIDDEN, POINTER)  # these may hold text, so their bytes count as lost
_WHOLE_FOLDERS = {
    reason: re.compile(f"(?:[^/]+/)*?(?:{folder.pattern})/", folder.flags)
    for reason, folder in [(VENDORED, VENDORED_FOLDER), (GENERATED, GENERATED_FOLDER)]
}
_MAX_SILENT_SHARE = 0.5  # of the bytes; a greater loss is always warned of
_HOW_TO_READ = "name a file or a glob to read it"

Names = Mapping[str, Collection[str]]  # file names, by the reason for leaving them out


def describe_left_out(left_out: Names, in_full: bool = False) -> list[str]:
    return [
        f"{len(names):,} left out as {reason}: {_join_names(_shown(reason, names), in_full)}"
        for reason, names in left_out.items()
    ]


def lost_bytes(sizes: Mapping[str, int]) -> int:
    return sum(sizes.get(reason, 0) for reason in _MAY_BE_TEXT)


def left_out_warnings(
    setting: str, place: str, left_out: Names, sizes: Mapping[str, int], bytes_kept: int
) -> list[str]:
    """Returns the warnings about the files left out. `sizes` gives their bytes, by reason."""

    def lines(*reasons: str) -> list[str]:
        return describe_left_out({reason: left_out[reason] for reason in reasons if reason in left_out})

    warnings, lost = [], lost_bytes(sizes)
    share = lost / max(1, lost + bytes_kept)
    if left_out.keys() & {UNKNOWN, STRAY_CODE, POINTER} or (bytes_kept and share > _MAX_SILENT_SHARE):
        headline = f"{phrases.share(share)} of the bytes in {place} are left out ({phrases.size(lost)})"
        remedy = lfs.REMEDY if POINTER in left_out else _HOW_TO_READ
        if STRAY_CODE in left_out:
            remedy += "; to read a folder as source code, put its data in data.exclude"
        warnings.append([headline, *lines(*_MAY_BE_TEXT), f"{remedy}; `lmstream prepare` lists them all"])
    if not_source := lines(*NOT_SOURCE):
        remedy = "to read one of them, name the file or its folder, or a glob with its ending"
        warnings.append([f"the source code in {place} is read without these files:", *not_source, remedy])
    if OTHER_SPLIT in left_out:
        split, remedy = "validation split, or else its test split,", _HOW_TO_READ
        if setting == "data.train":
            split = "train split"
            remedy += "; as data.eval, the same folder gives its validation or test split"
        headline = f"{place} holds a dataset's splits, and only its {split} is read"
        warnings.append([headline, *lines(OTHER_SPLIT, DOCUMENTATION), remedy])
    elif DOCUMENTATION in left_out:
        warnings.append([f"{lines(DOCUMENTATION)[0]}; {_HOW_TO_READ}"])
    return ["\n  ".join(each) for each in warnings]


def included_warning(place: str, included: Names) -> list[str]:
    """Warns of files that are read although they do not seem to belong to the corpus."""
    lines = [f"these files in {place} are read as its text:"]
    for reason, names in included.items():
        kind = "another split" if reason == OTHER_SPLIT else reason
        lines.append(f"{len(names):,} that look like {kind}: {_join_names(names)}")
    remedy = "if that is not meant, name the files that are, as with a narrower glob"
    return ["\n  ".join([*lines, remedy])] if included else []


def _shown(reason: str, names: Collection[str]) -> Collection[str]:
    """A folder such as node_modules stands for its thousands of files."""
    if not (folder := _WHOLE_FOLDERS.get(reason)):
        return names
    return {match[0] if (match := folder.match(name)) else name for name in names}


def _join_names(names: Collection[str], in_full: bool = False) -> str:
    ordered = sorted(names)
    return phrases.one_line(", ".join(ordered if in_full else phrases.first_few(ordered)))
