"""Which tokens of an old vocabulary spell each token of a new one."""

from collections.abc import Mapping

from lmstream.corpus.records import Text
from lmstream.tokenizer.files import ROLES
from lmstream.tokenizer.tokenizer import Tokenizer


def old_spellings(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """By new id: one old id for a shared token, several for a new one, none where nothing spells it."""
    old_bytes, new_bytes = old.spellings(), new.spellings()
    # Where a byte token and a whole token spell the same, the later is the one that text is encoded with.
    known = {spelling: token for token, spelling in enumerate(old_bytes) if spelling}
    found = [[known[each]] if each in known else [] for each in new_bytes]
    names = old.pretrained.get_vocab()
    for name, token in new.pretrained.get_vocab().items():  # of two that spell alike, its namesake
        if name in names and old_bytes[names[name]] == new_bytes[token]:
            found[token] = [names[name]]
    missing = {token: each for token, each in enumerate(new_bytes) if each and each not in known}
    ids, lengths = old.encode(
        [Text("", each.decode(errors="ignore"), True, True) for each in missing.values()]
    )
    start, longest = 0, max(map(len, known))
    for (token, spelling), length in zip(missing.items(), lengths.tolist(), strict=True):
        encoded, start = ids[start : start + length].tolist(), start + length
        if b"".join(old_bytes[each] or b"" for each in encoded) == spelling:
            found[token] = encoded
        else:  # half a character, the middle of a word, or a tokenizer that changes its text
            tries = [_longest_first(each, known, longest) for each in (spelling, _lowered(spelling))]
            found[token] = max(tries, key=lambda each: sum(len(old_bytes[part] or b"") for part in each))
    for token, former in _special_pairs(old, new).items():
        found[token] = [former]
    return found


def _longest_first(spelling: bytes, known: Mapping[bytes, int], longest: int) -> list[int]:
    parts, start = [], 0
    while start < len(spelling):
        ends = range(min(len(spelling), start + longest), start, -1)
        end = next((end for end in ends if spelling[start:end] in known), None)
        parts += [known[spelling[start:end]]] if end else []
        start = end or start + 1
    return parts


def _lowered(spelling: bytes) -> bytes:
    return spelling.decode(errors="surrogateescape").lower().encode(errors="surrogateescape")


def _special_pairs(old: Tokenizer, new: Tokenizer) -> dict[int, int]:
    """New id to old id: by name, and above all by role."""
    names = old.pretrained.get_vocab()
    pairs = {token: names[name] for name, token in new.pretrained.get_added_vocab().items() if name in names}
    for role in reversed(ROLES):
        token, former = (getattr(each.pretrained, f"{role}_id") for each in (new, old))
        if token is not None and former is not None:
            pairs[token] = former
    return pairs | {new.end_id: old.end_id}
