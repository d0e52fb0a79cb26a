"""A few kB of a run's own text with its ids, by which a resume or an export tests a tokenizer."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

from lmstream.base import atomic
from lmstream.base.errors import InputError
from lmstream.base.formats import RUN_FORMAT, read_document, to_json
from lmstream.data.texts.messages import Message

Encode = Callable[[str], Sequence[int]]


class DamagedSampleError(InputError):
    """The stored sample is not as it was written."""


@dataclass(frozen=True)
class SampledConversation:
    """A conversation, and a digest of the tokens and the loss mask that the run made of it."""

    messages: list[Message]
    learned: list[int]
    tools: list[Any] | None
    digest: str = ""


@dataclass(frozen=True)
class TokenSample:
    """Texts of a run's corpus. They are private: they must not reach an export, a tracker or a message.

    `ids` has, for each text, what the run's tokenizer gave without adding special tokens:
    `pretrained(text, add_special_tokens=False)["input_ids"]`.
    """

    texts: Sequence[str]
    ids: Sequence[list[int]]
    conversations: Sequence[SampledConversation] = ()  # only in a chat run
    tokenizer_class: str = ""  # the run's checkpoints load as this class, whatever their config.json says
    pipeline: str = ""  # as in `Fingerprint`
    rules: str = ""  # the reading rules that made the conversations' digests

    @classmethod
    def of(cls, texts: Sequence[str], encode: Encode) -> Self:
        return cls(list(texts), [list(encode(text)) for text in texts])

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Returns None if there is no such file, as in a run that an earlier release began."""
        if not path.exists():
            return None
        remedy = "delete it, or resume the run, which takes a new sample"
        damaged = DamagedSampleError(f"{path} is damaged", remedy)
        try:
            stored = read_document(path, RUN_FORMAT)
        except InputError as error:
            if isinstance(error.__cause__, ValueError | KeyError | TypeError):
                raise damaged from error
            raise
        sample = stored.get("sample", {})
        if stored.get("crc32") != _checksum(sample):
            raise damaged
        conversations = [SampledConversation(**each) for each in sample["conversations"]]
        return cls(**sample | {"conversations": conversations})

    def write(self, path: Path) -> None:
        sample = asdict(self)
        document = {"format": RUN_FORMAT, "crc32": _checksum(sample), "sample": sample}
        atomic.write_file(path, to_json(document) + "\n")

    def first_difference(self, encode: Encode) -> str | None:
        """Says where `encode` first gives other ids than the run's, without quoting text. None if nowhere."""
        for number, (text, ids) in enumerate(zip(self.texts, self.ids, strict=True), 1):
            pairs = zip_longest(encode(text), ids, fillvalue="missing")
            for place, (now, before) in enumerate(pairs, 1):
                if now != before:
                    return f"token {place} of text {number} in the run's sample is {now}, and was {before}"
        return None


def _checksum(sample: object) -> int:
    return zlib.crc32(to_json(sample).encode())
