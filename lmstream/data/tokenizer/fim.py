"""The marker tokens for filling in the middle, and the prompts that are built from them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Markers(NamedTuple):
    """How a family of models spells its markers."""

    prefix: str
    suffix: str
    middle: str
    end: str | None = None  # ends the middle, if the vocabulary has it; otherwise the end of a text does
    suffix_first: bool = False
    announces_middle: bool = True  # if not, the middle follows the prefix without a marker

    @property
    def names(self) -> tuple[str, str, str]:
        return self.prefix, self.suffix, self.middle


# The first is added to a vocabulary that has none.
FAMILIES = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_separator|>"),  # Qwen, CodeGemma
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    Markers("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    Markers("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),  # Code Llama
    Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    Markers("[PREFIX]", "[SUFFIX]", "[MIDDLE]", suffix_first=True, announces_middle=False),  # Codestral
)
# llama.cpp finds these tokens by name, and then opens each prompt with them and these placeholders.
_LLAMA_CPP_HEADINGS = (
    (("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"), "myproject\n"),
    (("<|file_sep|>",), "filename\n"),
)


def markers_in(vocabulary: Collection[str]) -> Markers | None:
    for family in FAMILIES:
        if all(name in vocabulary for name in family.names):
            return family if family.end in vocabulary else family._replace(end=None)
    return None


def missing_markers(pretrained: Any) -> Sequence[str]:
    """The tokens that a vocabulary must gain for data.fim."""
    return () if markers_in(pretrained.get_vocab()) else FAMILIES[0].names


def llama_cpp_headings(vocabulary: Collection[str]) -> list[tuple[str, str]]:
    """Each token that `/infill` puts before its prompt, with the text that follows the token."""
    found = ((next((n for n in names if n in vocabulary), ""), text) for names, text in _LLAMA_CPP_HEADINGS)
    return [(name, text) for name, text in found if name]


@dataclass(frozen=True)
class Layout:
    """One way to ask for a middle: the ids around the prefix and the suffix."""

    before: tuple[int, ...]
    between: tuple[int, ...]
    after: tuple[int, ...]
    suffix_first: bool
    spaced: bool  # the prefix and the suffix each get the space that the tokenizer puts before a text

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def prompt(self, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
        first, second = (suffix, prefix) if self.suffix_first else (prefix, suffix)
        return [*self.before, *first, *self.between, *second, *self.after]
