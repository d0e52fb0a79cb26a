"""A conversation through its chat template, and which of its tokens are the assistant's."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmstream import phrases
from lmstream.corpus.conversations import Conversation
from lmstream.corpus.messages import ASSISTANT, Message, function_of, with_arguments
from lmstream.corpus.records import MALFORMED, BadRecordError
from lmstream.errors import InputError
from lmstream.model.spec import ModelSpec
from lmstream.tasks.special_tokens import locating_tokenizer

_MARK = "\ue000turn\ue001"  # of private use, so in no text
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = date(2025, 1, 1)
_QUESTION = {"role": "user", "content": "Hello"}
_ARGUMENTS = {"place": "Brest"}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "look_up", "arguments": _ARGUMENTS}}


class Marked(NamedTuple):
    text: str
    spans: list[range]  # the characters that carry loss, for each turn that is learned
    replies: list[str]  # those characters, without their end token


class Tokenized(NamedTuple):
    ids: list[int]
    spans: list[range]  # the tokens that carry loss, for each turn that is learned

    def mask(self) -> NDArray[np.bool_]:
        learned = np.zeros(len(self.ids), bool)
        for span in self.spans:
            learned[span.start : span.stop] = True
        return learned


class ChatTemplate:
    def __init__(self, spec: ModelSpec) -> None:
        self._pretrained = spec.tokenizer.pretrained
        self._tokenizer = locating_tokenizer(spec, "chat")
        self._eos: str = self._pretrained.convert_ids_to_tokens(spec.tokenizer.end_id)
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        names = sorted({self._eos, *filter(str.strip, added)}, key=len, reverse=True)
        self._closing = re.compile(rf"\s*({'|'.join(map(re.escape, names))})")
        try:
            question = [_QUESTION]
            rendered = self.render([*question, {"role": ASSISTANT, "content": _MARK}])
            closing = self._closing.match(rendered, rendered.index(_MARK) + len(_MARK))
            self._cue = self.render(question, prompting=True).removeprefix(self.render(question))
        except (BadRecordError, ValueError) as error:
            cause = (
                error.advice if isinstance(error, BadRecordError) else "it leaves out the assistant's reply"
            )
            raise InputError(
                f"the chat template of {spec.name} does not work: {cause}",
                "set data.chat_template to a file with one that does",
            ) from None
        self._closes_turns = bool(closing)
        self._end: str = closing[1] if closing else self._eos
        self.end_id: int = self._pretrained.convert_tokens_to_ids(self._end)

    @cached_property
    def end_ids(self) -> tuple[int, ...]:
        """That of a reply, and that of a tool call where the template ends one with another token."""
        call = self._rendered_call(json.dumps(_ARGUMENTS) if self._takes_json else _ARGUMENTS)
        _, written, ending = call.rstrip().rpartition(_ARGUMENTS["place"])
        ids = self.ids(ending) if written and self._closes_turns else []
        if ids and self.end_id not in ids and ids[-1] in self._tokenizer.get_added_tokens_decoder():
            return self.end_id, ids[-1]
        return (self.end_id,)

    def own_ids(self) -> list[int]:
        """The added tokens that the template writes around a question and its reply."""
        added = self._tokenizer.get_added_tokens_decoder()
        ids = self.ids(self.render([_QUESTION, {"role": ASSISTANT, "content": "Hello"}]))
        return list(dict.fromkeys([*self.end_ids, *(each for each in ids if each in added)]))

    def fitted(self, conversation: Conversation) -> Conversation:
        """Most templates write a call's arguments as JSON themselves. The others must be given that text."""
        if not any("tool_calls" in each for each in conversation.messages) or not self._takes_json:
            return conversation
        messages = [
            each | {"tool_calls": list(map(_with_json, each["tool_calls"]))} if "tool_calls" in each else each
            for each in conversation.messages
        ]
        return replace(conversation, messages=messages)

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

    def mark(self, conversation: Conversation, version: int) -> Marked:
        conversation = self.fitted(conversation) if version >= 2 else conversation
        messages = conversation.messages
        text = self.render(messages, conversation.tools)
        turns = conversation.learned
        verbatim = self._verbatim_spans(text, messages) if version >= 2 else {}
        spans = [verbatim.get(turn) or self._span(text, conversation, turn) for turn in turns]
        if turns[-1:] == [len(messages) - 1] and not self._closes_turns:
            # Or the model would never learn to stop.
            text += self._eos
            spans[-1] = range(spans[-1].start, len(text))
        return Marked(text, spans, [self._without_end(text[span.start : span.stop]) for span in spans])

    def encode(self, conversations: Sequence[Marked]) -> list[Tokenized]:
        encodings = self._tokenizer.encode_batch([each.text for each in conversations])
        return [
            Tokenized(encoding.ids, [_tokens_over(span, encoding) for span in spans])
            for (_, spans, _), encoding in zip(conversations, encodings, strict=True)
        ]

    def decode(self, runs: list[list[int]]) -> list[str]:
        """Each without its end token."""
        return list(map(self._without_end, self._tokenizer.decode_batch(runs, skip_special_tokens=False)))

    def _without_end(self, reply: str) -> str:
        return reply.removesuffix(self._end)

    @cached_property
    def _takes_json(self) -> bool:
        """Given an object, such a template fails, or writes it as Python does."""
        text, of_object = json.dumps(_ARGUMENTS), self._rendered_call(_ARGUMENTS)
        return text in self._rendered_call(text) and (not of_object or repr(_ARGUMENTS) in of_object)

    def _rendered_call(self, arguments: Any) -> str:
        """Empty if the template refuses it."""
        reply = {"role": ASSISTANT, "content": "", "tool_calls": [with_arguments(_CALL, arguments)]}
        try:
            return self.render([_QUESTION, reply])
        except BadRecordError:
            return ""

    def _verbatim_spans(self, text: str, messages: list[Message]) -> dict[int, range]:
        """Of the replies that stand as written between the generation prompt and an end token.

        Most do, and finding them so saves rendering the conversation again for each.
        """
        turns = [turn for turn, each in enumerate(messages) if each["role"] == ASSISTANT]
        if not (self._closes_turns and self._cue and text.count(self._cue) == len(turns)):
            return {}
        spans, start = {}, 0
        for turn in turns:
            start, content = text.index(self._cue, start) + len(self._cue), messages[turn]["content"]
            is_plain = len(messages[turn]) == 2 and content and text.startswith(content, start)
            if is_plain and (closing := self._closing.match(text, start + len(content))):
                spans[turn] = range(start, closing.end())
        return spans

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


def _with_json(call: Any) -> Any:
    arguments = function_of(call).get("arguments", "")
    if isinstance(arguments, str):
        return call
    return with_arguments(call, json.dumps(arguments, ensure_ascii=False, default=str))


def _tokens_over(span: range, encoding: Any) -> range:
    """By bisection: a list of all the offsets would cost more than the tokenizing."""
    if not span:
        return range(0)
    tokens, place = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(tokens, span.start, key=lambda each: place(each)[1])
    after = bisect_left(tokens, span.stop, first, key=lambda each: place(each)[0])
    return range(max(1, first), after)  # nothing predicts the very first


def _shared(text: str, other: str) -> int:
    """The length of their common beginning."""
    return bisect_left(range(len(other)), True, key=lambda last: not text.startswith(other[: last + 1]))
