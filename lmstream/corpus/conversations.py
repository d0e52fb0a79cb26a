"""Conversations: lists of messages, or a prompt and its completion."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lmstream.corpus.fields import ID_FIELDS, as_text, id_of, kind_of, no_such_field, value_of
from lmstream.corpus.texts import MALFORMED, NO_TEXT, BadRecordError, Example, Origin

Message = dict[str, Any]

ASSISTANT = "assistant"
_LISTS = ("messages", "conversations")
_ALSO_CALLED = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT}


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation(Example):
    """Its content is that of all its messages, and only measures it."""

    messages: list[Message]
    first_learned: int = 0  # an assistant's turn before this one is part of a prompt
    tools: list[Any] | None = None


@dataclass(frozen=True)
class ConversationShape:
    answered: bool = True  # False where replies are to be predicted
    list_field: str | None = None  # of the messages, if it is not a usual one

    @property
    def columns(self) -> dict[str, str]:
        return dict.fromkeys(["prompt", *["completion"] * self.answered], "")

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.columns, *_LISTS, *filter(None, [self.list_field]), "system", "tools", *ID_FIELDS)

    def examples(self, record: Any, origin: Origin) -> Iterator[Conversation]:
        record = record if isinstance(record, dict) else {"messages": record}
        listed = self.list_field or next((name for name in _LISTS if record.get(name) is not None), None)
        if not self.answered and list(record) == ["prompt"]:
            listed = None  # as a line of plain text is, whatever the run's messages were called
        if not listed and "prompt" not in record:
            advice = no_such_field("messages", list(record), "").replace(";", ' or "prompt";', 1)
            raise BadRecordError(NO_TEXT, advice)
        messages = _messages(record, listed or "prompt", "user")
        if record.get("system") and messages[0]["role"] != "system":
            messages = _messages(record, "system", "system") + messages
        first_learned = 0 if listed else len(messages)
        if self.answered and not listed:
            messages += _messages(record, "completion", ASSISTANT)
        yield Conversation(
            origin.file,
            "\n".join(message["content"] for message in messages),
            place=origin.place,
            id=id_of(record),
            messages=messages,
            first_learned=first_learned,
            tools=_tools(record.get("tools")),
        )


def _messages(record: dict[str, Any], field: str, role: str) -> list[Message]:
    given = value_of(record, field, "")
    if isinstance(given, str) and field in ("system", "prompt", "completion"):
        return [{"role": role, "content": as_text(given, field)}]
    if not isinstance(given, list) or not given:
        raise BadRecordError(MALFORMED, f'"{field}" holds {kind_of(given)} with no message in it')
    return [_message(each) for each in given]


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise BadRecordError(MALFORMED, 'write each message as {"role": "user", "content": "…"}')
    # Parquet gives every message the fields of all the others, as nulls.
    message = {name: value for name, value in given.items() if value is not None}
    role = as_text(message.pop("role", None) or message.pop("from", None), "role").strip().lower()
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if isinstance(content, list):
        content = "".join(as_text(value_of(part, "text", ""), "text") for part in content)
    return {"role": _ALSO_CALLED.get(role, role), "content": as_text(content, "content"), **message}


def _tools(given: Any) -> list[Any] | None:
    try:
        tools = json.loads(given) if given and isinstance(given, str) else given
    except (ValueError, RecursionError):
        tools = given
    if tools and not isinstance(tools, list):
        raise BadRecordError(MALFORMED, f'"tools" holds {kind_of(tools)}, not a list')
    return tools or None
