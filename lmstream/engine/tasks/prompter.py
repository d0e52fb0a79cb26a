"""Puts questions to a model that generates text, through its chat template or as plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from lmstream.data.shard import Arrays
from lmstream.data.texts.messages import ASSISTANT, Message
from lmstream.data.texts.records import BadRecordError
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.chat_template import ChatTemplate
from lmstream.engine.tasks.objective import Objective
from lmstream.engine.tasks.packing import lengths_of, padded, tokenizer_dtype

_PLACEHOLDER = "\ue000reply\ue001"  # private-use characters, which occur in no real text
_THINKS, _HAS_THOUGHT = "<think>", "</think>"
_QUESTION_MARKS = "?？؟"


class Reply(NamedTuple):
    """What a model answered."""

    text: str
    ended: bool  # it said something, and then stopped by itself


@dataclass(frozen=True)
class Prompter:
    """Turns messages into the ids that a model continues, and the new ids into its reply."""

    spec: ModelSpec
    template: ChatTemplate | None

    @classmethod
    def of(cls, objective: Objective, chats: bool) -> Self:
        """Uses the template if the objective trains a chat model, or if the model `chats` and has one."""
        spec, template = objective.spec, getattr(objective, "template", None)
        if not template and chats and spec.tokenizer.pretrained.chat_template:
            template = ChatTemplate(spec)
        return cls(spec, template)

    @property
    def stop_ids(self) -> list[int]:
        return [*(self.template.end_ids if self.template else ()), self.spec.tokenizer.end_id]

    def context(self, messages: list[Message]) -> list[int]:
        """Raises BadRecordError if the template refuses the messages."""
        if self.template:
            return self.template.ids(_without_reasoning(self.template, messages)) or self.stop_ids[:1]
        text = "\n".join(message["content"] for message in messages)
        is_question = any(mark in messages[-1]["content"] for mark in _QUESTION_MARKS)
        return self.spec.tokenizer.encode_prompt(f"Question: {text}\nAnswer:" if is_question else text)

    def reply(self, ids: Sequence[int]) -> Reply:
        """Without a template, a reply also ends with its line."""
        ended = ids[-1] in self.stop_ids
        text = self.spec.tokenizer.decode(ids[:-1] if ended else ids, special=False)
        if not self.template:
            text, newline, _ = text.lstrip().partition("\n")
            ended = ended or bool(newline)
        return Reply(text, ended and bool(text.strip()))

    def blocks(self, contexts: Sequence[list[int]], replies: Sequence[Reply]) -> Arrays:
        """One row for each reply, with a loss on its tokens, and on its end token if it ended."""
        assert self.template
        tokenizer, rows, starts = self.spec.tokenizer, [], []
        for context, reply in zip(contexts, replies, strict=True):
            written = self.template.ids(reply.text) + self.stop_ids[: reply.ended]
            row = (context + written)[-(self.spec.positions or 0) :]
            rows.append(np.array(row))
            starts.append(max(1, len(row) - len(written)))
        lengths = lengths_of(rows)
        places = np.arange(lengths.max())
        return {
            "tokens": padded(rows, len(places), tokenizer.end_id, tokenizer_dtype(tokenizer)),
            "lengths": lengths,
            "learned": (np.array(starts)[:, None] <= places) & (places < lengths[:, None]),
            "begins": np.tile(places == 0, (len(rows), 1)),
        }


def without_thought(reply: str) -> str:
    """The part of a reply that follows the reasoning of a model that cannot be told to leave it out."""
    return reply.rpartition(_HAS_THOUGHT)[2].partition(_THINKS)[0]


def _without_reasoning(template: ChatTemplate, messages: list[Message]) -> str:
    """The prompt, up to where the answer itself begins. Reasoning would use up all the tokens of a reply."""
    prompt = template.render(messages, prompting=True, enable_thinking=False)
    try:
        finished = [*messages, {"role": ASSISTANT, "content": _PLACEHOLDER}]
        opening, found, _ = template.render(finished, enable_thinking=False).partition(_PLACEHOLDER)
    except BadRecordError:
        opening, found = "", ""
    if found and opening.startswith(prompt):  # as gpt-oss does, it may name the answer's channel
        prompt += opening[len(prompt) :].rstrip(" ")
    return f"{prompt}\n{_HAS_THOUGHT}\n\n" if prompt.rstrip().endswith(_THINKS) else prompt
