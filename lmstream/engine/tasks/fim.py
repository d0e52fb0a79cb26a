"""Filling in the middle (arXiv 2207.14255): rearranges chunks of text as prefix, suffix and middle."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import transformers
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmstream.base.errors import InputError
from lmstream.base.formats import SeedTag
from lmstream.data.order import random_keys
from lmstream.data.shard import Arrays
from lmstream.data.texts.records import Text
from lmstream.data.tokenizer.fim import Layout, Markers, llama_cpp_headings
from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.engine.tasks.packing import Joined

_SLACK = 4  # tokens that a chunk leaves free, as cutting through words makes more of them
_TRIES = 8  # draws of the two cuts; a chunk that outgrows its block with each is left as it is
_LEAST_ROOM = 8  # tokens of text
_ANCHOR = "\ue000"  # takes the space that a tokenizer puts before a text; no token joins this character
_INVALID = b"\xff"  # spells an unknown token, so that its chunk does not decode


class Gap(NamedTuple):
    """A text with its middle marked."""

    prefix: str
    middle: str
    suffix: str


class _Drawn(NamedTuple):
    """A chunk that is to be rearranged."""

    text: str
    header: int  # the characters that must stay in the prefix
    layout: Layout
    keys: list[int]  # two for each try

    def gap(self, attempt: int) -> Gap:
        places = len(self.text) - self.header + 1
        first, after = sorted(self.header + key % places for key in self.keys[2 * attempt : 2 * attempt + 2])
        return Gap(self.text[:first], self.text[first:after], self.text[after:])


@dataclass(frozen=True)
class FimFormat:
    """Encodes gaps for one tokenizer, which must have markers."""

    tokenizer: Tokenizer
    template: str = ""  # data.template, whose own special tokens stay tokens

    @cached_property
    def markers(self) -> Markers:
        if found := self.tokenizer.markers:
            return found
        raise InputError("data.fim needs marker tokens, which this model lacks", "leave data.fim out")

    @cached_property
    def end_id(self) -> int:
        """The token after the middle."""
        return self._vocabulary[self.markers.end] if self.markers.end else self.tokenizer.end_id

    @cached_property
    def literal(self) -> Tokenizer:
        """The tokenizer for a file's content, in which a special token's name is text, as in `/infill`."""
        pretrained = self.tokenizer.pretrained
        definition = json.loads(pretrained.backend_tokenizer.to_str())
        control = {*self.markers.names, self.markers.end, *dict(llama_cpp_headings(self._vocabulary))}
        for token in definition["added_tokens"]:
            is_special = token["special"] or token["content"] in control
            token["special"] = is_special and token["content"] not in self.template
        backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
        copy = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, split_special_tokens=True, unk_token=pretrained.unk_token
        )
        return Tokenizer(copy, self.tokenizer.end_id)

    @cached_property
    def own_layout(self) -> Layout:
        """The family's prompt, as transformers and Ollama encode it from its text."""
        markers, ids = self.markers, self._vocabulary
        first, second = (markers.suffix, markers.prefix) if markers.suffix_first else markers.names[:2]
        after = (ids[markers.middle],) if markers.announces_middle else ()
        spaced = self.adds_space and self.tokenizer.plain_ids(f"{first}a")[1:] == self.tokenizer.plain_ids(
            "a"
        )
        return Layout(
            (*self.tokenizer.opening, ids[first]), (ids[second],), after, markers.suffix_first, spaced
        )

    @cached_property
    def served_layout(self) -> Layout:
        """The prompt that llama.cpp's `/infill` builds. For many a vocabulary, it is the family's own."""
        own, after = self.own_layout, (self._vocabulary[self.markers.middle],)
        return Layout(
            (*self.served_headings, *own.before), own.between, after, own.suffix_first, self.adds_space
        )

    @cached_property
    def served_headings(self) -> list[int]:
        """What `/infill` puts before even the beginning token, unless its context is too short for that."""
        ids: list[int] = []
        for name, text in llama_cpp_headings(self._vocabulary):
            ids += [self._vocabulary[name], *self.literal.encode([Text("", text)]).ids.tolist()]
        return ids

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, as those of SentencePiece do."""
        anchor = self.tokenizer.plain_ids("a")
        return self.tokenizer.decode(anchor * 2) != "aa"

    def encode(self, gaps: Sequence[tuple[Gap, Layout]]) -> Iterator[tuple[list[int], list[int]]]:
        """Yields each gap's prompt, and the ids of its middle without the end token."""
        parts = []
        for gap, layout in gaps:
            space = " " * layout.spaced
            parts += [gap.prefix and space + gap.prefix, gap.middle, gap.suffix and space + gap.suffix]
        anchor = _ANCHOR * self.adds_space
        ids, lengths = self.literal.encode([Text("", anchor + part) for part in parts])
        skipped = len(self.tokenizer.plain_ids(anchor))
        encoded = (each[skipped:].tolist() for each in np.split(ids, np.cumsum(lengths)[:-1]))
        for _, layout in gaps:
            prefix, middle, suffix = next(encoded), next(encoded), next(encoded)
            yield layout.prompt(prefix, suffix), middle

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.pretrained.get_vocab())


@dataclass(frozen=True)
class Rearranger:
    """Cuts texts into chunks that fit a block with their markers, and rearranges a `share` of them.

    Each draw depends on the chunk's place in its text, on that text, and on the text's place in its file.
    """

    format: FimFormat
    share: float
    width: int

    def check(self) -> None:
        tokenizer = self.format.tokenizer
        if not hasattr(tokenizer.pretrained, "backend_tokenizer"):
            lost: str | None = "has no tokenizer.json"
        elif tokenizer.pads_line_breaks:
            lost = "adds spaces around line breaks"
        else:
            lost = (whitespace := tokenizer.round_trip_loss()) and f"loses {whitespace}"
        if lost:
            raise InputError(
                f"data.fim needs the exact text around a gap, and this tokenizer {lost}",
                "use another model or model.tokenizer, or leave data.fim out",
            )
        if (lacking := _LEAST_ROOM - self._room(self.format.served_layout)) > 0:
            raise InputError(
                f"a block of {self.width} tokens has no room for text beside the markers of data.fim",
                f"set data.block_size={self.width + lacking} or more",
            )

    def cut(self, joined: Joined) -> tuple[NDArray[np.int64], dict[int, list[int]]]:
        """Returns where each chunk begins in `joined.ids`, and the new ids of some chunks, by their index."""
        starts: list[int] = []
        drawn: dict[int, _Drawn] = {}
        earlier = Counter[str]()
        for text, stop, length in zip(
            joined.texts, np.cumsum(joined.lengths).tolist(), joined.lengths.tolist(), strict=True
        ):
            seed = (earlier[text.file], xxh3_64_intdigest(text.content.encode()))
            earlier[text.file] += 1
            for start, chunk in self._chunks(text, joined.ids[stop - length : stop], seed):
                if chunk:
                    drawn[len(starts)] = chunk
                starts.append(stop - length + start)
        return np.array(starts, np.int64), self._rearranged(drawn)

    def _chunks(
        self, text: Text, ids: NDArray[Any], seed: tuple[int, int]
    ) -> Iterator[tuple[int, _Drawn | None]]:
        """Yields the start of each chunk, and what was drawn for it if it is to be rearranged."""
        content = range(len(self.format.tokenizer.opening) * text.begins, len(ids) - text.ends)
        start = 0
        while start < len(ids):
            chance, form, *keys = random_keys(2 + 2 * _TRIES, SeedTag.FIM, *seed, start).tolist()
            layout = self.format.served_layout if form % 2 else self.format.own_layout
            first = max(start, content.start)
            fits = content.stop - first <= self._room(layout)
            # A text that fits a block only without markers stays whole, and as it is.
            if chance < self.share * 2**64 and first < content.stop and (fits or len(ids) > self.width):
                stop = len(ids) if fits else self._character_edge(ids, first, first + self._room(layout))
                spelled = self._spell(ids[first : min(stop, content.stop)])
                header = 0
                if text.begins and not start:
                    spelled = _without_added_space(spelled, text.content)
                    header = self._header_length(spelled)
                yield start, _Drawn(spelled, header, layout, keys) if header < len(spelled) else None
            else:
                stop = self._character_edge(ids, start, start + self.width)
                yield start, None
            start = stop

    def _rearranged(self, drawn: dict[int, _Drawn]) -> dict[int, list[int]]:
        done: dict[int, list[int]] = {}
        for attempt in range(_TRIES):
            if not (left := {index: each for index, each in drawn.items() if index not in done}):
                break
            encoded = self.format.encode([(each.gap(attempt), each.layout) for each in left.values()])
            for index, (prompt, middle) in zip(left, encoded, strict=True):
                if len(prompt) + len(middle) < self.width:
                    done[index] = [*prompt, *middle, self.format.end_id]
        return done

    def _room(self, layout: Layout) -> int:
        return self.width - layout.size - 2 * layout.spaced - 1 - _SLACK

    def _header_length(self, text: str) -> int:
        """The lines that data.template puts before `{text}`, or else its last field, are never a gap."""
        template = self.format.template
        lines = template.rpartition("{text}" if "{text}" in template else "{")[0].count("\n")
        return sum(len(line) + 1 for line in text.split("\n", lines)[:lines])

    def _character_edge(self, ids: NDArray[Any], start: int, stop: int) -> int:
        """The last place up to `stop` at which no character is cut in two."""
        if stop >= len(ids):
            return len(ids)
        return next((at for at in range(stop, start, -1) if self._spellings[ids[at]][0] >> 6 != 0b10), stop)

    def _spell(self, ids: NDArray[Any]) -> str:
        """Returns the text of these tokens, or nothing if they have no exact text."""
        try:
            return b"".join(map(self._spellings.__getitem__, ids.tolist())).decode()
        except UnicodeDecodeError:
            return ""

    @cached_property
    def _spellings(self) -> list[bytes]:
        return [each or _INVALID for each in self.format.literal.spellings()]


def in_reading_order(blocks: Arrays, tokenizer: Tokenizer) -> list[list[int]]:
    """Returns the ids of each block, with each rearranged sample put back as the text that it was."""
    rows: list[list[int]] = blocks["tokens"].tolist()
    if "begins" in blocks:
        for row in np.flatnonzero(np.isin(blocks["tokens"], tokenizer.marker_ids).any(axis=1)).tolist():
            edges = [*np.flatnonzero(blocks["begins"][row, 1:]) + 1, blocks["lengths"][row]]
            samples = (rows[row][first:after] for first, after in pairwise([0, *edges]))
            rows[row] = [token for each in samples for token in _restored(each, tokenizer)]
    return rows


def _restored(sample: list[int], tokenizer: Tokenizer) -> list[int]:
    prefix, suffix, middle = tokenizer.marker_ids
    if prefix not in sample or suffix not in sample:
        return sample
    parts: dict[int, list[int]] = {prefix: [], middle: [], suffix: []}
    part: list[int] = []  # what precedes the first marker is not of the text
    for token in sample[:-1]:
        if token in parts:
            part = parts[token]
        else:
            part.append(token)
    return [*parts[prefix], *parts[middle], *parts[suffix], tokenizer.end_id]


def _without_added_space(spelled: str, content: str) -> str:
    spaces, own = (len(each) - len(each.lstrip(" ")) for each in (spelled, content))
    return spelled[1:] if spaces > own else spelled
