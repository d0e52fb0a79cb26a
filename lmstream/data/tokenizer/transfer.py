"""Maps each token of a new vocabulary to the tokens of an old one that spell the same text."""

from collections.abc import Mapping

from lmstream.data.texts.records import Text
from lmstream.data.tokenizer.files import ROLES
from lmstream.data.tokenizer.tokenizer import Tokenizer


def map_to_old_ids(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """Returns the old ids for each new id: one if shared, several if new, none if nothing spells it."""
    old_bytes, new_bytes = old.spellings(), new.spellings()
    # If a byte token and an ordinary token spell the same bytes, encoding uses the later one.
    known = {spelling: token for token, spelling in enumerate(old_bytes) if spelling}
    found = [[known[each]] if each in known else [] for each in new_bytes]
    names = old.pretrained.get_vocab()
    for name, token in new.pretrained.get_vocab().items():  # among equal spellings, prefer the same name
        if name in names and old_bytes[names[name]] == new_bytes[token]:
            found[token] = [names[name]]
    missing = {token: each for token, each in enumerate(new_bytes) if each and each not in known}
    texts = [Text("", each.decode(errors="ignore"), True, True) for each in missing.values()]
    ids, lengths = old.encode(texts)
    start, longest = 0, max(map(len, known))
    for (token, spelling), length in zip(missing.items(), lengths.tolist(), strict=True):
        encoded, start = ids[start : start + length].tolist(), start + length
        if b"".join(old_bytes[each] or b"" for each in encoded) == spelling:
            found[token] = encoded
        else:  # half a character, the middle of a word, or a tokenizer that changes its text
            candidates = [_greedy_split(each, known, longest) for each in (spelling, _lowered(spelling))]
            found[token] = max(candidates, key=lambda each: sum(len(old_bytes[part] or b"") for part in each))
    for token, old_id in _special_pairs(old, new).items():
        found[token] = [old_id]
    return found


def _greedy_split(spelling: bytes, known: Mapping[bytes, int], longest: int) -> list[int]:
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
    """Maps new special ids to old ones by name and by role. The role wins where the two disagree."""
    names = old.pretrained.get_vocab()
    pairs = {token: names[name] for name, token in new.pretrained.get_added_vocab().items() if name in names}
    for role in reversed(ROLES):
        token, old_id = (getattr(each.pretrained, f"{role}_id") for each in (new, old))
        if token is not None and old_id is not None:
            pairs[token] = old_id
    return pairs | {new.end_id: old.end_id}
