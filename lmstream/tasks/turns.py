"""A conversation through its chat template, and which of its tokens are the assistant's."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import date
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmstream import phrases
from lmstream.corpus.conversations import ASSISTANT, Conversation, Message
from lmstream.corpus.texts import MALFORMED, BadRecordError
from lmstream.errors import InputError
from lmstream.model.blueprint import Blueprint
from lmstream.tasks.frames import locating_tokenizer

_MARK = "\ue000turn\ue001"  # of private use, so in no text
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = date(2025, 1, 1)


class Marked(NamedTuple):
    text: str
    spans: list[range]  # the characters that carry loss


class Turns:
    def __init__(self, blueprint: Blueprint) -> None:
        self._pretrained = blueprint.tokenizer.pretrained
        self._tokenizer = locating_tokenizer(blueprint, "chat")
        self._eos: str = self._pretrained.convert_ids_to_tokens(blueprint.tokenizer.end_id)
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        names = sorted({self._eos, *filter(str.strip, added)}, key=len, reverse=True)
        self._closing = re.compile(rf"\s*({'|'.join(map(re.escape, names))})")
        try:
            question = [{"role": "user", "content": "Hello"}]
            rendered = self.render([*question, {"role": ASSISTANT, "content": _MARK}])
            closing = self._closing.match(rendered, rendered.index(_MARK) + len(_MARK))
            self._cue = self.render(question, prompting=True).removeprefix(self.render(question))
        except (BadRecordError, ValueError) as error:
            cause = (
                error.advice if isinstance(error, BadRecordError) else "it leaves out the assistant's reply"
            )
            raise InputError(
                f"the chat template of {blueprint.name} does not work: {cause}",
                "set data.chat_template to a file with one that does",
            ) from None
        self._closes_turns = bool(closing)
        self.end_id: int = self._pretrained.convert_tokens_to_ids(closing[1] if closing else self._eos)

    def render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        try:
            template = _without_today(self._pretrained.get_chat_template(tools=tools))
            text: str = self._pretrained.apply_chat_template(
                messages, tools, chat_template=template, tokenize=False, add_generation_prompt=prompting
            )
            text.encode()
        except Exception as error:  # a template raises what it likes
            raise BadRecordError(MALFORMED, f"the chat template says: {phrases.first_line(error)}") from None
        return text

    def ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def mark(self, conversation: Conversation) -> Marked:
        messages = conversation.messages
        text = self.render(messages, conversation.tools)
        turns = [
            each
            for each in range(conversation.first_learned, len(messages))
            if messages[each]["role"] == ASSISTANT
        ]
        spans = [self._span(text, conversation, turn) for turn in turns]
        if turns[-1:] == [len(messages) - 1] and not self._closes_turns:
            # Or the model would never learn to stop.
            text += self._eos
            spans[-1] = range(spans[-1].start, len(text))
        return Marked(text, [span for span in spans if span])

    def encode(
        self, conversations: Sequence[Marked]
    ) -> Iterator[tuple[NDArray[np.int64], NDArray[np.bool_]]]:
        """The ids of each, and which of them carry loss."""
        encodings = self._tokenizer.encode_batch([each.text for each in conversations])
        for (_, spans), encoded in zip(conversations, encodings, strict=True):
            starts, ends = np.array(encoded.offsets, np.int64).reshape(-1, 2).T
            learned = np.zeros(len(starts), bool)
            for span in spans:
                learned |= (ends > span.start) & (starts < span.stop)
            learned[:1] = False  # nothing predicts it
            yield np.array(encoded.ids, np.int64), learned

    def _span(self, text: str, conversation: Conversation, turn: int) -> range:
        """The characters that change when the turn is replaced, with its end token.

        This asks nothing of the template: neither markers, nor that earlier turns look the same later on.
        """
        messages, tools = conversation.messages, conversation.tools
        marked = self.render(
            [*messages[:turn], {"role": ASSISTANT, "content": _MARK}, *messages[turn + 1 :]], tools
        )
        before, found, after = marked.partition(_MARK)
        if not found:
            return range(0)
        start = _shared(text, before)
        stop = len(text) - _shared(text[start:][::-1], after[::-1])
        # Whatever follows the generation prompt is the model's to write, such as an empty <think></think>.
        if turn and not before.endswith(self._cue):
            prompt = self.render(messages[:turn], tools, prompting=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        closing = self._closing.match(text, stop) if self._closes_turns else None
        return range(start, closing.end() if closing else stop)


@cache
def _without_today(template: str) -> str:
    """Some templates write the date, and a block must be the same whenever it is made."""
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)


def _shared(text: str, other: str) -> int:
    """The length of their common beginning."""
    return bisect_left(range(len(other)), True, key=lambda last: not text.startswith(other[: last + 1]))
