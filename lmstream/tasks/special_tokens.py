"""The special tokens and segment ids that a tokenizer puts around one text, or around a pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lmstream.errors import InputError
from lmstream.formats import stored_repr
from lmstream.model.spec import ModelSpec

Ids = Sequence[int] | NDArray[Any]


@stored_repr("Frame")
@dataclass(frozen=True)
class SpecialTokens:
    before: list[int]
    between: list[int]
    after: list[int]
    types: list[int]  # of the framed texts, if each were one token

    @classmethod
    def of(cls, pretrained: Any, pair: bool) -> Self:
        """Learned from the tokenizer itself, so it holds for any kind."""
        probe = pretrained(*["a"] * (1 + pair), return_special_tokens_mask=True, return_token_type_ids=True)
        ids, types = probe["input_ids"], probe["token_type_ids"]
        own = [place for place, special in enumerate(probe["special_tokens_mask"]) if not special]
        split = len(pretrained("a", add_special_tokens=False)["input_ids"])
        first, second = own[:split], own[split:]
        between = slice(first[-1] + 1, second[0] if second else 0)
        before, after = slice(first[0]), slice(own[-1] + 1, None)
        return cls(
            ids[before],
            ids[between],
            ids[after],
            [*types[before], types[first[0]], *types[between], types[own[-1]], *types[after]],
        )

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: Ids, second: Ids) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]

    def places(self, length: int, first: int) -> tuple[slice, slice]:
        """Where each text lies in a row of `length` tokens, `first` of which are the first text's."""
        end = len(self.before) + first
        return slice(len(self.before), end), slice(end + len(self.between), length - len(self.after))

    def type_ids(self, length: int, first: int) -> NDArray[np.int64]:
        once = [[1] * len(part) for part in (self.before, self.between, self.after)]
        return np.repeat(self.types, [*once[0], first, *once[1], length - first - self.size, *once[2]])


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that two texts keep. The longer gives way first, just as in `tokenizers`."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def locating_tokenizer(spec: ModelSpec, task: str) -> tokenizers.Tokenizer:
    """A copy for the background thread, which adds nothing, cuts nothing and says where each token lies."""
    pretrained = spec.tokenizer.pretrained
    if not hasattr(pretrained, "backend_tokenizer"):
        raise InputError(
            f"task={task} needs each token's place, which a {type(pretrained).__name__} cannot give",
            "use a model whose tokenizer has a tokenizer.json",
        )
    backend = tokenizers.Tokenizer.from_str(pretrained.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    backend.post_processor = None  # it would trim spaces off the offsets
    return backend
