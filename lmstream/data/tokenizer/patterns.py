"""Builds regular expressions for `tokenizers`, which uses the Oniguruma dialect."""

from collections.abc import Iterable

from tokenizers import Regex, normalizers

SPACE_MARK = "▁"


def literal(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def any_of(texts: Iterable[str]) -> str:
    """Returns a pattern that matches any of these texts, preferring the longest."""
    return "|".join(map(literal, sorted(texts, key=lambda text: (-len(text), text))))


def replacing(pattern: str, content: str) -> normalizers.Normalizer:
    return normalizers.Replace(Regex(pattern), content)
