"""Tells a text's language, through py3langid."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from lmstream.base.errors import InputError

_SLICES, _SLICE_LETTERS = 4, 400  # spread over the text, so that a heading or a licence does not decide


def language_of(text: str) -> str | None:
    """Returns a code such as "ru", or None for a blank text."""
    step = max(_SLICE_LETTERS, len(text) // _SLICES + 1)
    sample = "".join(text[start : start + _SLICE_LETTERS] for start in range(0, len(text), step))
    return str(_identifier().classify(sample)[0]) if sample.strip() else None


def check_languages(codes: Iterable[str]) -> None:
    for code in codes:
        if code not in (known := sorted(set(_identifier().nb_classes))):
            raise InputError(f"data.language cannot be {code}", f"choose among {' '.join(known)}")


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)
