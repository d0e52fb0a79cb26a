"""Finds keys and tokens in text with Kingfisher's rules, and masks them. It never uses the network."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from lmstream.base.redaction import REDACTED

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

_SHORTEST = 16  # characters; a shorter text is not worth loading the rules
# The rules are made for code, where a key ends at a quote or a space. In prose it ends at punctuation too.
_ENDS_A_KEY = b",)]}<>&*|!?#"
_PUNCTUATION_AS_SPACES = bytes.maketrans(_ENDS_A_KEY, b" " * len(_ENDS_A_KEY))
_FULL_STOP = re.compile(rb"\.(?!\S)")
_COLON_AFTER_A_KEY = re.compile(rb":(?<=[\w-]{32}:)")
_PLACEHOLDER = re.compile(r"[a-z_]{,16}")  # as in postgres://me:password@host
# Kingfisher needs the last line of a private key, which a piece or a block may have cut off.
PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----[^-]{0,40}?[A-Za-z0-9+/]{40}[A-Za-z0-9+/=\s\\]{0,16384}"
)
# What such a cut leaves of its end is matched backwards, so that the search need not try all base64.
_END_OF_A_PRIVATE_KEY = re.compile(r"-----END [A-Z ]*PRIVATE KEY")
_BODY_BACKWARDS = re.compile(r"\s*[A-Za-z0-9+/=]+(?:\s+[A-Za-z0-9+/]{64,})+")
_LONGEST_BODY = 16384
# With data.split=line, or in a block, such a line may be all that there is to see of it. The scraps of its
# neighbours, at the edges of the text, go with it.
_LINE_OF_A_PRIVATE_KEY = re.compile(
    r"(?:\A[ \t]*[A-Za-z0-9+/]{1,63}\r?\n)?"
    r"^(?=.*[G-Z])(?=.*[g-z])[ \t]*[A-Za-z0-9+/]{64}(?:[A-Za-z0-9+/]{6})?(?=\r?$)"
    r"(?:\r?\n[ \t]*[A-Za-z0-9+/=]{1,63}\Z)?",
    re.MULTILINE,
)


class FoundKey(NamedTuple):
    """The range of characters that holds a key, and the name of the rule that found it."""

    start: int
    stop: int
    kind: str
    is_certain: bool  # otherwise it may be a placeholder, or only go with a key, as an account's name does


def find_keys(text: str) -> list[FoundKey]:
    """Returns the keys in order. Findings that overlap are joined."""
    return _joined(_findings(text)) if len(text) >= _SHORTEST else []


def mask_keys(text: str) -> str:
    """Replaces each key by the word REDACTED. Mask a text before cutting it: half a key is not recognised."""
    return mask_keys_in_parts([text])[0]


def mask_keys_in_parts(parts: Sequence[str]) -> list[str]:
    """Masks a text that comes in parts, of which a key may span several."""
    whole, masked = "".join(parts), []
    lines = (FoundKey(*each.span(), "private-key", False) for each in _LINE_OF_A_PRIVATE_KEY.finditer(whole))
    keys = _joined([*find_keys(whole), *lines])
    for part, stop in zip(parts, accumulate(map(len, parts)), strict=True):
        kept, done = [], stop - len(part)
        for key in keys:
            if key.start < stop and key.stop > done:
                kept += [whole[done : key.start], REDACTED]
                done = key.stop
        masked.append("".join([*kept, whole[done:stop]]))
    return masked


def _joined(keys: Iterable[FoundKey]) -> list[FoundKey]:
    found: list[FoundKey] = []
    for key in sorted(keys):
        if found and key.start < found[-1].stop:
            last = found.pop()
            key = (last if last.is_certain else key)._replace(start=last.start, stop=max(last.stop, key.stop))
        found.append(key)
    return found


def _findings(text: str) -> Iterator[FoundKey]:
    # One byte for each character keeps the offsets, and with zeros the text could be taken for UTF-16.
    as_code = text.encode("ascii", "replace").replace(b"\0", b" ")
    as_prose = _COLON_AFTER_A_KEY.sub(b" ", _FULL_STOP.sub(b" ", as_code.translate(_PUNCTUATION_AS_SPACES)))
    for finding in [*_scanner().scan(as_code), *_scanner().scan(as_prose)]:
        kind = re.sub(r"^\w+\.(secrets/)?|\.\d+$", "", finding.rule_id)
        # Kingfisher hides one half of a pair, and AWS's secret is of use without its id beside it.
        is_secret = finding.visible or kind == "aws-secret-access-key"
        is_certain = is_secret and finding.confidence != "low" and not _PLACEHOLDER.fullmatch(finding.secret)
        yield FoundKey(finding.location["start_offset"], finding.location["end_offset"], kind, is_certain)
    for match in PRIVATE_KEY.finditer(text):
        yield FoundKey(*match.span(), "private-key", True)
    for match in _END_OF_A_PRIVATE_KEY.finditer(text):
        end = match.start()
        if body := _BODY_BACKWARDS.match(text[max(0, end - _LONGEST_BODY) : end][::-1]):
            yield FoundKey(end - body.end(), end, "private-key", True)


@cache
def _scanner() -> "Scanner":
    """Compiling the rules takes a few seconds, so Kingfisher keeps them in the user's cache folder."""
    from kingfisher_sdk import Scanner

    return Scanner()
