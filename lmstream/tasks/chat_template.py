"""Renders conversations with a chat template, and finds the tokens that belong to the assistant."""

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
from lmstream.corpus.records import BadRecordError, Reason
from lmstream.errors import InputError
from lmstream.model.spec import ModelSpec
from lmstream.tasks.special_tokens import offsets_tokenizer

_PLACEHOLDER = "\ue000turn\ue001"  # private-use characters, which occur in no real text
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = date(2025, 1, 1)
_QUESTION = {"role": "user", "content": "Hello"}
_ARGUMENTS = {"place": "Brest"}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "look_up", "arguments": _ARGUMENTS}}


class Rendered(NamedTuple):
    """A conversation as its template renders it, with the location of each reply."""

    text: str
    spans: list[range]  # the characters that carry loss, for each turn that is learned
    replies: list[str]  # those characters, without their end token


class Tokenized(NamedTuple):
    """A tokenized conversation, with the location of each reply."""

    ids: list[int]
    spans: list[range]  # the tokens that carry loss, for each turn that is learned

    def mask(self) -> NDArray[np.bool_]:
        learned = np.zeros(len(self.ids), bool)
        for span in self.spans:
            learned[span.start : span.stop] = True
        return learned


class ChatTemplate:
    """A tokenizer's chat template. It is probed with test conversations to learn how it ends a turn."""

    def __init__(self, spec: ModelSpec) -> None:
        self._pretrained = spec.tokenizer.pretrained
        self._tokenizer = offsets_tokenizer(spec, "chat")
        self._eos: str = self._pretrained.convert_ids_to_tokens(spec.tokenizer.end_id)
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        names = sorted({self._eos, *filter(str.strip, added)}, key=len, reverse=True)
        self._closing = re.compile(rf"\s*({'|'.join(map(re.escape, names))})")
        try:
            question = [_QUESTION]
            rendered = self.render([*question, {"role": ASSISTANT, "content": _PLACEHOLDER}])
            closing = self._closing.match(rendered, rendered.index(_PLACEHOLDER) + len(_PLACEHOLDER))
            self._reply_prefix = self.render(question, prompting=True).removeprefix(self.render(question))
        except (BadRecordError, ValueError) as error:
            cause = "it leaves out the assistant's reply"
            if isinstance(error, BadRecordError):
                cause = error.advice
            raise InputError(
                f"the chat template of {spec.name} does not work: {cause}",
                "set data.chat_template to a file with one that does",
            ) from None
        self._closes_turns = bool(closing)
        self._end: str = closing[1] if closing else self._eos
        self.end_id: int = self._pretrained.convert_tokens_to_ids(self._end)

    @cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The token that ends a reply, and the one that ends a tool call if that is different."""
        call = self._rendered_call(json.dumps(_ARGUMENTS) if self._takes_json else _ARGUMENTS)
        _, written, ending = call.rstrip().rpartition(_ARGUMENTS["place"])
        ids = self.ids(ending) if written and self._closes_turns else []
        if ids and self.end_id not in ids and ids[-1] in self._tokenizer.get_added_tokens_decoder():
            return self.end_id, ids[-1]
        return (self.end_id,)

    def added_token_ids(self) -> list[int]:
        """Returns the added tokens that the template writes around a question and its reply."""
        added = self._tokenizer.get_added_tokens_decoder()
        ids = self.ids(self.render([_QUESTION, {"role": ASSISTANT, "content": "Hello"}]))
        return list(dict.fromkeys([*self.end_ids, *(each for each in ids if each in added)]))

    def adapt_tool_calls(self, conversation: Conversation) -> Conversation:
        """Serializes tool-call arguments as JSON, for the few templates that do not do so themselves."""
        if not any("tool_calls" in each for each in conversation.messages) or not self._takes_json:
            return conversation
        messages = [
            each | {"tool_calls": list(map(_with_json, each["tool_calls"]))} if "tool_calls" in each else each
            for each in conversation.messages
        ]
        return replace(conversation, messages=messages)

    def render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        try:
            template = _with_fixed_date(self._pretrained.get_chat_template(tools=tools))
            text: str = self._pretrained.apply_chat_template(
                messages, tools, chat_template=template, tokenize=False, add_generation_prompt=prompting
            )
            text.encode()
        except Exception as error:  # a Jinja template can raise anything
            raise BadRecordError(
                Reason.MALFORMED, f"the chat template says: {phrases.first_line(error)}"
            ) from None
        return text

    def ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def render_conversation(self, conversation: Conversation) -> Rendered:
        conversation = self.adapt_tool_calls(conversation)
        messages = conversation.messages
        text = self.render(messages, conversation.tools)
        turns = conversation.learned
        verbatim = self._verbatim_spans(text, messages)
        spans = [verbatim.get(turn) or self._span(text, conversation, turn) for turn in turns]
        if turns[-1:] == [len(messages) - 1] and not self._closes_turns:
            # Without an end token, the model would never learn to stop.
            text += self._eos
            spans[-1] = range(spans[-1].start, len(text))
        return Rendered(text, spans, [self._without_end(text[span.start : span.stop]) for span in spans])

    def encode(self, conversations: Sequence[Rendered]) -> list[Tokenized]:
        encodings = self._tokenizer.encode_batch([each.text for each in conversations])
        return [
            Tokenized(encoding.ids, [_tokens_over(span, encoding) for span in spans])
            for (_, spans, _), encoding in zip(conversations, encodings, strict=True)
        ]

    def decode(self, runs: list[list[int]]) -> list[str]:
        """Decodes each run of ids, without its end token."""
        return list(map(self._without_end, self._tokenizer.decode_batch(runs, skip_special_tokens=False)))

    def _without_end(self, reply: str) -> str:
        return reply.removesuffix(self._end)

    @cached_property
    def _takes_json(self) -> bool:
        """Whether tool-call arguments must be JSON text: given a dict, it fails or writes Python's repr."""
        text, of_object = json.dumps(_ARGUMENTS), self._rendered_call(_ARGUMENTS)
        return text in self._rendered_call(text) and (not of_object or repr(_ARGUMENTS) in of_object)

    def _rendered_call(self, arguments: Any) -> str:
        """Renders a test tool call. Returns "" if the template refuses it."""
        reply = {"role": ASSISTANT, "content": "", "tool_calls": [with_arguments(_CALL, arguments)]}
        try:
            return self.render([_QUESTION, reply])
        except BadRecordError:
            return ""

    def _verbatim_spans(self, text: str, messages: list[Message]) -> dict[int, range]:
        """Locates the replies that appear verbatim between the generation prompt and an end token.

        Most replies do, and this saves `_span` from rendering the conversation again for each of them.
        """
        turns = [turn for turn, each in enumerate(messages) if each["role"] == ASSISTANT]
        if not (self._closes_turns and self._reply_prefix and text.count(self._reply_prefix) == len(turns)):
            return {}
        spans, start = {}, 0
        for turn in turns:
            start = text.index(self._reply_prefix, start) + len(self._reply_prefix)
            content = messages[turn]["content"]
            is_plain = len(messages[turn]) == 2 and content and text.startswith(content, start)
            if is_plain and (closing := self._closing.match(text, start + len(content))):
                spans[turn] = range(start, closing.end())
        return spans

    def _span(self, text: str, conversation: Conversation, turn: int) -> range:
        """Locates a reply, with its end token, by replacing it with a placeholder and comparing.

        The template needs no generation markers, and may render a turn differently once others follow it.
        """
        messages, tools = conversation.messages, conversation.tools
        replaced = [*messages[:turn], {"role": ASSISTANT, "content": _PLACEHOLDER}, *messages[turn + 1 :]]
        before, found, after = self.render(replaced, tools).partition(_PLACEHOLDER)
        if not found:
            return range(0)
        start = _common_prefix_length(text, before)
        stop = len(text) - _common_prefix_length(text[start:][::-1], after[::-1])
        # Whatever follows the generation prompt is the model's to write, such as an empty <think></think>.
        if turn and not before.endswith(self._reply_prefix):
            prompt = self.render(messages[:turn], tools, prompting=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        closing = self._closing.match(text, stop) if self._closes_turns else None
        return range(start, closing.end() if closing else stop)


@cache
def _with_fixed_date(template: str) -> str:
    """Replaces today's date in a template by a fixed one, so that a block is the same on any day."""
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)


def _with_json(call: Any) -> Any:
    arguments = function_of(call).get("arguments", "")
    if isinstance(arguments, str):
        return call
    return with_arguments(call, json.dumps(arguments, ensure_ascii=False, default=str))


def _tokens_over(span: range, encoding: Any) -> range:
    """Returns the tokens that cover `span`. It bisects, as listing all offsets costs more than tokenizing."""
    if not span:
        return range(0)
    tokens, offsets_of = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(tokens, span.start, key=lambda each: offsets_of(each)[1])
    after = bisect_left(tokens, span.stop, first, key=lambda each: offsets_of(each)[0])
    return range(max(1, first), after)  # the first token cannot be a target


def _common_prefix_length(text: str, other: str) -> int:
    """Returns the length of the common prefix of two strings."""
    return bisect_left(range(len(other)), True, key=lambda last: not text.startswith(other[: last + 1]))
