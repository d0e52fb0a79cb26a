"""Regular expressions in the dialect of `tokenizers`, which is Oniguruma's."""

from collections.abc import Iterable

from tokenizers import Regex, normalizers

SPACE_MARK = "▁"


def literal(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def any_of(texts: Iterable[str]) -> str:
    """Matches the longest that fits."""
    return "|".join(map(literal, sorted(texts, key=lambda text: (-len(text), text))))


def replacing(pattern: str, content: str) -> normalizers.Normalizer:
    return normalizers.Replace(Regex(pattern), content)
