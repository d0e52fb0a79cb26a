"""Parses conversations from lists of messages, prompt and completion pairs, or Alpaca records."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lmstream.data.texts.fields import ID_FIELDS, as_text, id_of, kind_of, no_such_field, value_of
from lmstream.data.texts.messages import (
    ASSISTANT,
    MEDIA_FIELDS,
    UNWANTED,
    Message,
    from_json,
    is_unwanted,
    read_messages,
    read_tools,
    refuse_media,
    weight_of,
)
from lmstream.data.texts.records import BadRecordError, Example, Origin, Reason

_MESSAGE_FIELDS = ("messages", "conversations")
_ALPACA_INPUTS = ("instruction", "input", "context")
_ALPACA_FIELDS = (*_ALPACA_INPUTS, "output", "history")
_PREFERENCE_FIELDS = ("chosen", "rejected")
_MESSAGES_IN_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"\s*:')

_Parsed = tuple[list[Message], list[int], list[Any] | None]  # the messages, `learned` and the tools


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation(Example):
    """A chat example. Its `content` joins all the messages, and is used only to measure its size."""

    messages: list[Message]
    learned: list[int]  # the indices of the messages that carry loss
    tools: list[Any] | None = None


@dataclass(frozen=True)
class ConversationParser:
    """Turns a record in any of the supported chat forms into a Conversation."""

    answered: bool = True  # False where replies are to be predicted
    list_field: str | None = None  # the field that holds the messages, if it has an unusual name

    @property
    def columns(self) -> dict[str, str]:
        return dict.fromkeys(["prompt", *["completion"] * self.answered], "")

    @property
    def forms(self) -> list[dict[str, str]]:
        """The sets of columns that a chat table may have. The first set that a table has is read."""
        alpaca = dict.fromkeys(["instruction", *["output"] * self.answered], "")
        pairs = [dict.fromkeys(_PREFERENCE_FIELDS, "")] * self.answered  # read only to name the form
        return [*({name: ""} for name in self._message_fields), self.columns, alpaca, *pairs]

    @property
    def fields(self) -> tuple[str, ...]:
        named = filter(None, [self.list_field])
        return (
            *self.columns,
            *_MESSAGE_FIELDS,
            *named,
            "system",
            "tools",
            *_ALPACA_FIELDS,
            "functions",
            "label",
            *_PREFERENCE_FIELDS,
            *MEDIA_FIELDS,
            *ID_FIELDS,
        )

    def examples(self, record: Any, origin: Origin) -> Iterator[Conversation]:
        record = record if isinstance(record, dict) else {"messages": record}
        if not record.keys().isdisjoint(MEDIA_FIELDS):
            refuse_media(record)
        if self.answered:
            self._refuse_preferences(record)
        messages, learned, tools = self._read(record)
        yield Conversation(
            origin.file,
            "\n".join(message["content"] for message in messages),
            place=origin.place,
            id=id_of(record),
            messages=messages,
            learned=learned,
            tools=tools,
        )

    @property
    def _message_fields(self) -> tuple[str, ...]:
        return (self.list_field,) if self.list_field else _MESSAGE_FIELDS

    def _refuse_preferences(self, record: dict[str, Any]) -> None:
        if is_unwanted(record):
            raise BadRecordError(UNWANTED, 'its "label" is false, which marks its reply as a bad one')
        is_pair = all(map(record.get, _PREFERENCE_FIELDS))
        if is_pair and not (self.list_field or any(map(record.get, ("messages", "completion", "output")))):
            chosen = _parse_if_messages(record["chosen"])
            way = 'write it as "completion", beside a "prompt"'
            if isinstance(chosen, list) and len(chosen) > 1 and not isinstance(record.get("prompt"), list):
                way = "set data.text_field=chosen"
            advice = f'it is a preference pair, as for DPO; to learn its "chosen" reply alone, {way}'
            raise BadRecordError(Reason.NO_TEXT, advice)

    def _read(self, record: dict[str, Any]) -> _Parsed:
        prompt: list[Any] = []
        # In a table that mixes forms, each row also has the columns of the other forms, left empty.
        if listed := self._message_field(
            record, next((name for name in _MESSAGE_FIELDS if record.get(name)), None)
        ):
            rest = _require_list(from_json(value_of(record, listed, ""), listed), listed)
        elif self._is_alpaca(record):
            rest = self._alpaca(record)
        elif "prompt" in record:
            prompt, rest = self._prompt_and_completion(record)
        elif empty := next((name for name in (*_MESSAGE_FIELDS, "instruction") if name in record), None):
            raise BadRecordError(Reason.MALFORMED, f'"{empty}" is empty')
        else:
            advice = no_such_field("messages", list(record), "")
            raise BadRecordError(Reason.NO_TEXT, advice.replace(";", ' or "prompt" or "instruction";', 1))
        before, after = read_messages(prompt), read_messages(rest)
        if record.get("system") and (before or after)[0]["role"] != "system":
            before = read_messages(_field_as_messages(record, "system", "system")) + before
        learned = [
            place
            for place, each in enumerate(after, len(before))
            if each["role"] == ASSISTANT and weight_of(each) != 0
        ]
        is_sharegpt = any(isinstance(each, dict) and each.get("from") for each in rest[:1])
        tools = read_tools(record.get("tools"), "tools", bare=is_sharegpt)
        return before + after, learned, tools or read_tools(record.get("functions"), "functions", bare=True)

    def _message_field(self, record: dict[str, Any], usual: str | None) -> str | None:
        """Returns the field that holds the messages. A line of plain text has none: it is a prompt."""
        return None if not self.answered and list(record) == ["prompt"] else self.list_field or usual

    def _prompt_and_completion(self, record: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        # The completion is parsed as JSON only if the prompt is. Otherwise JSON is the reply's own text.
        if isinstance(_parse_if_messages(record["prompt"]), list):
            record = record | {
                name: _parse_if_messages(record[name]) for name in self.columns if name in record
            }
        request = _field_as_messages(record, "prompt", "user")
        return request, _field_as_messages(record, "completion", ASSISTANT) if self.answered else []

    def _is_alpaca(self, record: dict[str, Any]) -> bool:
        """Whether to read the record as Alpaca's. A `prompt` that repeats the exchange takes priority."""
        prompted = record.get("prompt") and (record.get("completion") or not self.answered)
        return "instruction" in record and bool(record["instruction"] or record.get("input")) and not prompted

    def _alpaca(self, record: dict[str, Any]) -> list[Any]:
        history = from_json(record.get("history") or [], "history")
        if not isinstance(history, list) or any(not isinstance(x, list) or len(x) != 2 for x in history):
            raise BadRecordError(Reason.MALFORMED, 'write "history" as a list of [instruction, output] pairs')
        request = "\n\n".join(as_text(record[name], name) for name in _ALPACA_INPUTS if record.get(name))
        reply = [as_text(value_of(record, "output", ""), "output")] if self.answered else []
        texts = [*(text for pair in history for text in pair), request, *reply]
        return [{"role": ASSISTANT if turn % 2 else "user", "content": x} for turn, x in enumerate(texts)]


def _field_as_messages(record: dict[str, Any], field: str, role: str) -> list[Any]:
    given = value_of(record, field, "")
    if isinstance(given, str) and field in ("system", "prompt", "completion"):
        return [{"role": role, "content": as_text(given, field)}]
    return _require_list(given, field)


def _require_list(given: Any, field: str) -> list[Any]:
    if not isinstance(given, list) or not given:
        raise BadRecordError(Reason.MALFORMED, f'"{field}" holds {kind_of(given)} with no message in it')
    return given


def _parse_if_messages(given: Any) -> Any:
    """Parses a text that is a list of messages in JSON. Returns anything else unchanged."""
    if isinstance(given, str) and _MESSAGES_IN_JSON.match(given):
        with suppress(ValueError, RecursionError):
            listed = json.loads(given)
            if all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in listed):
                return listed
    return given
