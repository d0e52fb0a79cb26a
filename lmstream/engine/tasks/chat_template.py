"""Renders conversations with a chat template, and finds the tokens that belong to the assistant."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cache, cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.data.texts.conversations import Conversation
from lmstream.data.texts.messages import (
    ASSISTANT,
    REASONING_FIELDS,
    TOOL,
    Message,
    function_of,
    with_arguments,
)
from lmstream.data.texts.records import BadRecordError, Reason
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.special_tokens import offsets_tokenizer

_PLACEHOLDER = "\ue000turn\ue001"  # private-use characters, which occur in no real text
_THOUGHT = "\ue000idea\ue001"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = date(2025, 1, 1)
_QUESTION = {"role": "user", "content": "Hello"}
_REPLY = {"role": ASSISTANT, "content": _PLACEHOLDER}
_ARGUMENTS = {"place": "Brest"}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "look_up", "arguments": _ARGUMENTS}}
_CALLING = {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]}
_ANSWER = {"role": TOOL, "name": "look_up", "tool_call_id": _CALL["id"], "content": "Rain"}


class Rendered(NamedTuple):
    """A conversation as its template renders it, with the location of each reply."""

    text: str
    spans: list[list[range]]  # the characters that carry loss, for each turn that is learned
    replies: list[str]  # those characters, without their end token


class Tokenized(NamedTuple):
    """A tokenized conversation, with the location of each reply."""

    ids: list[int]
    spans: list[list[range]]  # the tokens that carry loss, for each turn that is learned

    def mask(self) -> NDArray[np.bool_]:
        learned = np.zeros(len(self.ids), bool)
        for turn in self.spans:
            for span in turn:
                learned[span.start : span.stop] = True
        return learned


class ChatTemplate:
    """A tokenizer's chat template. It is probed with test conversations to learn how it ends a turn."""

    def __init__(self, spec: ModelSpec) -> None:
        if not spec.tokenizer.pretrained.chat_template:
            raise InputError(
                f"the tokenizer of {spec.name} has no chat template",
                "set model.name to an instruction-tuned model, or data.chat_template to a Jinja file",
            )
        self._spec = spec
        self._pretrained = spec.tokenizer.pretrained
        self._eos: str = self._pretrained.convert_ids_to_tokens(spec.tokenizer.end_id)
        added = _any_of([self._eos, *filter(str.strip, self._pretrained.get_added_vocab())])
        self._added = re.compile(added)
        self._added_in_a_row = re.compile(rf"(?:\s*{added})*")
        try:
            rendered = self.render([_QUESTION, _REPLY])
            after_last = self._tokens_at(rendered, rendered.index(_PLACEHOLDER) + len(_PLACEHOLDER))
            prompt = self.render([_QUESTION], prompting=True)
            self._reply_prefix = prompt.removeprefix(self.render([_QUESTION]))
            self._opens_with_space = rendered.startswith(f"{prompt} {_PLACEHOLDER}")
        except (BadRecordError, ValueError) as error:
            cause = "it leaves out the assistant's reply"
            if isinstance(error, BadRecordError):
                cause = error.advice
            raise InputError(
                f"the chat template of {spec.name} does not work: {cause}",
                "set data.chat_template to a file with one that does",
            ) from None
        after_earlier = self._tokens_at(self._probe(_REPLY, _QUESTION).partition(_PLACEHOLDER)[2], 0)
        reply_ends = self._find_reply_ends(after_last, after_earlier)
        self._end = reply_ends[0]
        self._call_end = self._find_call_end(reply_ends, closes_last=bool(after_last))
        # gpt-oss ends earlier replies with the token that also ends a thought, so that one cannot stop.
        self._false_end = "".join(after_earlier[:1]) if after_last else ""
        ends = dict.fromkeys([*reply_ends, self._call_end])
        self.end_ids: tuple[int, ...] = tuple(map(self._pretrained.convert_tokens_to_ids, ends))
        self._stops = (*ends, self._eos)
        self._stop = re.compile(_any_of(self._stops))
        self._closing = re.compile(rf"(?:\s*{added})*?\s*{self._stop.pattern}")

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        """A copy for background threads. Copying is slow, and rendering alone does not need it."""
        return offsets_tokenizer(self._spec, "chat")

    def added_token_ids(self) -> list[int]:
        """Returns the added tokens that the template writes around a question and its reply."""
        added = self.tokenizer.get_added_tokens_decoder()
        ids = self.ids(self.render([_QUESTION, {"role": ASSISTANT, "content": "Hello"}]))
        return list(dict.fromkeys([*self.end_ids, *(each for each in ids if each in added)]))

    def adapt_tool_calls(self, conversation: Conversation) -> Conversation:
        """Serializes tool-call arguments as JSON, for the few templates that do not do so themselves."""
        if not any("tool_calls" in each for each in conversation.messages) or not self._takes_json:
            return conversation
        return replace(conversation, messages=list(map(_with_json_calls, conversation.messages)))

    def render(
        self, messages: list[Message], tools: Any = None, prompting: bool = False, **variables: Any
    ) -> str:
        """The template may read `variables`, such as `enable_thinking`."""
        try:
            template = _with_fixed_date(self._pretrained.get_chat_template(tools=tools))
            text: str = self._pretrained.apply_chat_template(
                messages,
                tools,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=prompting,
                **variables,
            )
            text.encode()
        except Exception as error:  # a Jinja template can raise anything
            raise BadRecordError(
                Reason.MALFORMED, f"the chat template says: {phrases.first_line(error)}"
            ) from None
        return text

    def ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text).ids)

    def render_conversation(self, conversation: Conversation) -> Rendered:
        conversation = self.adapt_tool_calls(conversation)
        if conversation.messages[0]["role"] == "system" and self._writes_system_only_in_prompts:
            conversation = _with_system_in_first_question(conversation)
        text = self.render(conversation.messages, conversation.tools)
        verbatim = self._verbatim_spans(text, conversation.messages)
        spans = [verbatim.get(turn) or self._spans(text, conversation, turn) for turn in conversation.learned]
        if not all(text.endswith(self._stops, 0, span.stop) for turn in spans for span in turn):
            text, spans = self._with_stop_tokens(text, spans, conversation)
        replies = ["".join(text[span.start : span.stop] for span in turn) for turn in spans]
        return Rendered(text, spans, list(map(self._without_end, replies)))

    def encode(self, conversations: Sequence[Rendered]) -> list[Tokenized]:
        encodings = self.tokenizer.encode_batch([each.text for each in conversations])
        return [
            Tokenized(encoding.ids, [[_tokens_over(span, encoding) for span in turn] for turn in spans])
            for (_, spans, _), encoding in zip(conversations, encodings, strict=True)
        ]

    def decode(self, runs: list[list[int]]) -> list[str]:
        """Decodes each run of ids, without its end token."""
        return list(map(self._without_end, self.tokenizer.decode_batch(runs, skip_special_tokens=False)))

    def _without_end(self, reply: str) -> str:
        return reply.removesuffix(self._end)

    # How the template ends a turn.

    def _find_reply_ends(self, after_last: list[str], after_earlier: list[str]) -> list[str]:
        """Chooses the stop tokens among the added tokens that follow the last reply, and an earlier one."""
        if self._eos in after_last and self._eos in after_earlier:
            return [self._eos]
        thinking = self._probe(_REPLY | dict.fromkeys(REASONING_FIELDS, _THOUGHT))
        within_turn = self._added.findall(thinking.partition(_PLACEHOLDER)[0].partition(_THOUGHT)[2])
        ends = [token for token in after_last if token not in within_turn][:1]
        if not set(ends) & set(after_earlier):
            # Where nothing closes a reply, as in GLM, the next role's token does.
            ends += [token for token in after_earlier[:1] if token not in within_turn]
        return ends or [self._eos]

    def _find_call_end(self, reply_ends: list[str], closes_last: bool) -> str:
        call = _with_json_calls(_CALLING) if self._takes_json else _CALLING
        _, written, ending = self._probe(call).rstrip().rpartition(_ARGUMENTS["place"])
        tokens: list[str] = self._added.findall(ending)
        if not written or set(tokens) & set(reply_ends):
            return self._end
        if closes_last:
            return tokens[-1] if tokens and ending.endswith(tokens[-1]) else self._end
        answered = self._probe(call, _ANSWER).rpartition(_ARGUMENTS["place"])[2]
        return next(iter(self._tokens_at(answered, len(ending))), self._end)

    def _tokens_at(self, text: str, start: int) -> list[str]:
        """Returns the added tokens that stand in a row from `start` on."""
        row = self._added_in_a_row.match(text, start)
        return self._added.findall(row[0]) if row else []

    @cached_property
    def _takes_json(self) -> bool:
        """Whether tool-call arguments must be JSON text: given a dict, it fails or writes Python's repr."""
        of_object = self._probe(_CALLING)
        of_text = self._probe(_with_json_calls(_CALLING))
        return json.dumps(_ARGUMENTS) in of_text and (not of_object or repr(_ARGUMENTS) in of_object)

    @cached_property
    def _writes_system_only_in_prompts(self) -> bool:
        """Mistral's write the system prompt into the last message, and only if that is the user's."""
        asked = [{"role": "system", "content": _THOUGHT}, _QUESTION]
        try:
            return _THOUGHT in self.render(asked, prompting=True) and _THOUGHT not in self.render(
                [*asked, _REPLY]
            )
        except BadRecordError:
            return False

    def _probe(self, *messages: Message) -> str:
        """Renders a test question and these messages. Returns "" if the template refuses them."""
        try:
            return self.render([_QUESTION, *messages])
        except BadRecordError:
            return ""

    # Where a conversation's replies are.

    def _verbatim_spans(self, text: str, messages: list[Message]) -> dict[int, list[range]]:
        """Locates the replies that appear verbatim between the generation prompt and an end token.

        Most replies do, and this saves `_spans` from rendering the conversation again for each of them.
        """
        turns = [turn for turn, each in enumerate(messages) if each["role"] == ASSISTANT]
        if not (self._reply_prefix and text.count(self._reply_prefix) == len(turns)):
            return {}
        spans, start = {}, 0
        for turn in turns:
            start = text.index(self._reply_prefix, start) + len(self._reply_prefix)
            content = messages[turn]["content"]
            is_plain = len(messages[turn]) == 2 and content and text.startswith(content, start)
            if is_plain and (closing := self._closing_at(text, start + len(content))):
                spans[turn] = [range(start, closing.end())]
        return spans

    def _spans(self, text: str, conversation: Conversation, turn: int) -> list[range]:
        """Locates a reply, with its end token, by replacing it with a placeholder and comparing.

        The template needs no generation markers, and may render a turn differently once others follow it.
        """
        messages, tools = conversation.messages, conversation.tools
        before, found, after = self._render_without(conversation, turn).partition(_PLACEHOLDER)
        if not found:
            return []
        start = _common_prefix_length(text, before)
        # Whatever follows the generation prompt is the model's to write, such as an empty <think></think>.
        if turn and not before.endswith(self._reply_prefix):
            prompt = self.render(messages[:turn], tools, prompting=True)
            start = len(prompt) if text.startswith(prompt) else start
        elif self._opens_with_space and text.endswith(" ", 0, start):
            start -= 1
        span = self._span_before(after, text, start)
        if "tool_calls" in messages[turn]:
            return self._spans_of_call(text, conversation, turn, span)
        return [span] if span else []

    def _render_without(self, conversation: Conversation, turn: int) -> str:
        """Renders the conversation with a placeholder for a turn."""
        messages, tools = conversation.messages, conversation.tools
        later = messages[turn + 1 :]
        with suppress(BadRecordError):
            return self.render([*messages[:turn], _REPLY, *later], tools)
        # Some templates refuse a tool's answer without its call, so all up to the next question must go.
        asked = next((place for place, each in enumerate(later) if each["role"] == "user"), len(later))
        return self.render([*messages[:turn], _REPLY, *later[asked:]], tools)

    def _spans_of_call(self, text: str, conversation: Conversation, turn: int, span: range) -> list[range]:
        """Ends a call where generation would stop, as what follows may be the tool's answer."""
        messages, message = conversation.messages, conversation.messages[turn]
        quoted = len(self._stop.findall(str(message)))
        stop = next(islice(self._stop.finditer(text, span.start), quoted, None), None)
        if stop and stop.start() < span.stop:
            span = range(span.start, stop.end())
        if message["content"].strip() not in text[span.start : span.stop]:
            # Gemma 4 writes the turn's text after the tool's answer.
            replaced = [*messages[:turn], message | _REPLY, *messages[turn + 1 :]]
            before, found, after = self.render(replaced, conversation.tools).partition(_PLACEHOLDER)
            if found and len(before) >= span.stop and text.startswith(before):
                return [each for each in (span, self._span_before(after, text, len(before))) if each]
        return [span] if span else []

    def _span_before(self, rest: str, text: str, start: int) -> range:
        """Returns the span from `start` to where `text` ends as `rest` does, and the end token there."""
        stop = len(text) - _common_prefix_length(text[start:][::-1], rest[::-1])
        closing = self._closing_at(text, stop)
        return range(start, closing.end() if closing else stop)

    def _closing_at(self, text: str, start: int) -> re.Match[str] | None:
        return self._stop.match(text, start) or self._closing.match(text, start)

    def _with_stop_tokens(
        self, text: str, spans: list[list[range]], conversation: Conversation
    ) -> tuple[str, list[list[range]]]:
        """Ends each learned turn with a stop token. Without one, the model would never learn to stop."""
        starts = [span.start for turn in spans for span in turn]
        written, done, moved = "", 0, []
        for turn, own in zip(conversation.learned, spans, strict=True):
            moved.append(list[range]())
            for span in own:
                written += text[done : span.start]
                start, done = len(written), span.stop
                written += text[span.start : done]
                goes_on = any(done <= other and not text[done:other].strip() for other in starts)
                if not (goes_on or written.endswith(self._stops)):
                    is_call = "tool_calls" in conversation.messages[turn] and span is own[0]
                    written += self._call_end if is_call else self._end
                    done += len(self._false_end) if text.startswith(self._false_end, done) else 0
                moved[-1].append(range(start, len(written)))
        return written + text[done:], moved


def _any_of(tokens: Sequence[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(set(tokens), key=len, reverse=True)))})"


@cache
def _with_fixed_date(template: str) -> str:
    """Replaces today's date in a template by a fixed one, so that a block is the same on any day."""
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)


def _with_system_in_first_question(conversation: Conversation) -> Conversation:
    system, *others = conversation.messages
    if not (others and others[0]["role"] == "user" and system["content"]):
        return conversation
    question = others[0] | {"content": f"{system['content']}\n\n{others[0]['content']}"}
    learned = [turn - 1 for turn in conversation.learned]
    return replace(conversation, messages=[question, *others[1:]], learned=learned)


def _with_json_calls(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": list(map(_with_json, message["tool_calls"]))}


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
