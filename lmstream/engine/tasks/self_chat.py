"""Has a chat model write conversations with itself, the user's turns included (arXiv 2406.08464)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Self

import numpy as np
import torch

from lmstream.data.texts.records import BadRecordError
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks.chat_template import ChatTemplate
from lmstream.engine.tasks.generation import Sampling, sample_rows

# The ids of a conversation, cut where each reply begins and ends: a prompt, a reply, a prompt and so on.
Turns = list[list[int]]

# Left alone, a model asks for the same few things. An empty opening leaves it its own topics and languages.
_OPENINGS = (
    *[""] * 6,
    *("What is", "What is the", "What are", "What was the", "What does", "Which", "In which"),
    *("Who", "Who was", "Who is the", "When did", "When was", "Where is", "Why", "Is"),
    *("How do I", "How does", "How many", "How much"),
    *("Name", "Define", "Explain", "Write a", "Translate", "Rewrite", "Calculate"),
)
_REPLY_TEMPERATURE = 0.7
_LONGEST_QUESTION = 96
# Over the last tokens that a turn has room for, the logit of its end rises by up to this much. The model then
# stops after a sentence, where it might have stopped anyway; within a sentence that logit is lower by far.
_HURRY, _HURRIED_TOKENS = 8.0, 128
# A model that learns these also says them about the documents.
_REFUSAL = re.compile(
    r"\b(sorry|apolog\w+|unfortunately|as an? (\w+ ){0,3}(ai|assistant|model)|i('m| am) an? (\w+ ){0,3}ai"
    r"|i (can't|cannot|can not|couldn't|won't|do not|don't)|i('m| am) (not|unable|afraid)"
    r"|извините|к сожалению|я не могу|lo siento|no puedo|désolée?|je ne peux|tut mir leid|leider|desculpe)\b"
    r"|抱歉|对不起|我无法|我不能|申し訳|죄송",
    re.IGNORECASE,
)
_FIRST, _REPLY, _SECOND = (f"\ue000{word}\ue001" for word in ("first", "reply", "second"))


@dataclass(frozen=True)
class _Frame:
    """What a template writes around the turns."""

    head: str  # before the first question
    before_reply: list[int]
    before_follow_up: list[int]  # after the token that ends a reply
    end_id: int

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        def prompt(*contents: str) -> str:
            roles = ("user", "assistant", "user")
            messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
            return template.render(messages, prompting=True, enable_thinking=False)

        def ids_after(before: str, text: str) -> list[int]:  # on its own, a text may gain a leading space
            return template.ids(before + text)[len(template.ids(before)) :]

        head, _, before_reply = prompt(_FIRST).partition(_FIRST)
        between = prompt(_FIRST, _REPLY, _SECOND).partition(_REPLY)[2].partition(_SECOND)[0]
        end = template.tokenizer.decode([template.end_ids[0]], skip_special_tokens=False)
        follow_up = ids_after(end, between.partition(end)[2] if end in between else between)
        return cls(head, ids_after("Hello", before_reply), follow_up, template.end_ids[0])


@dataclass
class _Row:
    """One conversation while it is written."""

    forced: list[int]  # the template's tokens, which come before the model may choose again
    cuts: list[int] = field(default_factory=list)  # where each reply begins and ends
    question_start: int = 0

    @property
    def is_replying(self) -> bool:
        return len(self.cuts) % 2 == 1


@dataclass
class _TurnTaking:
    """A logits processor that writes the template's tokens whenever the model ends a turn."""

    frame: _Frame
    stop_ids: Sequence[int]
    rows: list[_Row]
    start: int  # the length of the prompt
    length: int

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.take_turns(ids[:, -1].tolist(), ids.shape[1])
        ends, hurry = zip(*(self._end_of_turn(row, ids.shape[1]) for row in self.rows), strict=True)
        heat = [_REPLY_TEMPERATURE if row.is_replying else 1.0 for row in self.rows]
        forced = torch.tensor(
            [row.forced.pop(0) if row.forced else -1 for row in self.rows], device=ids.device
        )
        scores = scores.scatter_add(1, ids.new_tensor(ends)[:, None], scores.new_tensor(hurry)[:, None])
        scores /= scores.new_tensor(heat)[:, None]
        others = torch.arange(scores.shape[1], device=ids.device) != forced[:, None]
        return scores.masked_fill_(others & (forced >= 0)[:, None], -torch.inf)

    def take_turns(self, last_ids: list[int], written: int) -> None:
        frame = self.frame
        for row, last in zip(self.rows, last_ids, strict=True):
            if row.is_replying:
                if written > row.cuts[-1] and last in self.stop_ids:
                    row.cuts.append(written)
                    row.forced = list(frame.before_follow_up)
                    row.question_start = written + len(row.forced)
            elif written > row.question_start:
                has_ended = last == frame.before_reply[0]
                if has_ended or written - row.question_start >= self._longest_question:
                    row.forced = frame.before_reply[has_ended:]
                    row.cuts.append(written + len(row.forced))

    @property
    def _longest_question(self) -> int:
        return min(_LONGEST_QUESTION, (self.length - self.start) // 3)

    def _end_of_turn(self, row: _Row, written: int) -> tuple[int, float]:
        """The token that would end the row's turn, and by how much its logit is raised."""
        if row.is_replying:
            return self.frame.end_id, _HURRY * max(0.0, 1 - (self.length - written) / _HURRIED_TOKENS)
        used = (written - row.question_start) / max(1, self._longest_question)
        return self.frame.before_reply[0], _HURRY * max(0.0, used)


@dataclass(frozen=True)
class _Steered(Sampling):
    processor: _TurnTaking = field(kw_only=True)

    def options(self) -> dict[str, Any]:
        options = super().options()
        return options | {"logits_processor": [*options["logits_processor"], self.processor]}


def opening_length(template: ChatTemplate) -> int:
    """The number of tokens before the first question, such as those of a default system prompt."""
    try:
        return len(template.ids(_Frame.of(template).head))
    except BadRecordError:  # `write_conversations` will report it
        return 0


def write_conversations(
    model: PreTrainedModel, template: ChatTemplate, stop_ids: Sequence[int], rows: int, length: int, seed: int
) -> list[Turns]:
    """Writes `rows` conversations of `length` tokens. The last turn of each is unfinished, or empty."""
    frame = _Frame.of(template)
    chosen = np.resize(np.random.default_rng(seed).permutation(_OPENINGS), rows)
    # A template that begins with the question needs some token before it.
    start = [] if template.ids(frame.head) else [frame.end_id]
    openings = [start + template.ids((frame.head + each).rstrip(" ")) for each in chosen]
    columns = zip(*openings, strict=False)
    prompt = [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, columns)]
    if not prompt or max(map(len, openings)) + len(frame.before_reply) >= length:
        return []
    states = [_Row(ids[len(prompt) :], question_start=len(ids)) for ids in openings]
    turn_taking = _TurnTaking(frame, stop_ids, states, len(prompt), length)
    drawn = sample_rows(model, prompt, rows, length, _Steered(temperature=1.0, processor=turn_taking))
    turn_taking.take_turns([ids[-1] for ids in drawn], length)
    return [
        [part.tolist() for part in np.split(ids, row.cuts)] for ids, row in zip(drawn, states, strict=True)
    ]


def worth_learning(conversations: Sequence[Turns], template: ChatTemplate, vocabulary: int) -> list[Turns]:
    """Keeps each conversation up to its first reply that is empty, unfinished or a refusal.

    If the model finishes no reply at all, as when it always reasons at length, unfinished ones have to do.
    """

    def good_part(turns: Turns) -> Turns:
        for index in range(1, len(turns), 2):
            [reply] = template.decode([turns[index]])
            is_known = max(turns[index - 1] + turns[index]) < vocabulary
            is_whole = reply.strip() and not reply.rstrip().endswith(":") and reply.count("```") % 2 == 0
            if not (is_known and is_whole) or _REFUSAL.search(reply.replace("\u2019", "'")):
                return turns[: index - 1]
        return turns[: len(turns) // 2 * 2]

    finished = [kept for turns in conversations if (kept := good_part(turns[:-1]))]
    return finished or [kept for turns in conversations if (kept := good_part(turns))]
