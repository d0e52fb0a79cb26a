"""Parses the questions of a quiz, each with the answers that count as correct."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from lmstream.data.texts.conversations import Conversation, ConversationParser
from lmstream.data.texts.fields import ID_FIELDS, as_text, id_of, kind_of, no_such_field
from lmstream.data.texts.messages import ASSISTANT, Message
from lmstream.data.texts.records import BadRecordError, Origin, Reason

_QUESTION_FIELDS = ("question", "prompt", "instruction", "query", "q", "input")
_ANSWER_FIELDS = (
    *("answers", "answer", "references", "reference"),
    *("completion", "output", "response", "target", "expected", "a"),
)
_FURTHER_ANSWERS = ("aliases", *(f"answer{gap}{number}" for number in range(1, 10) for gap in ("", "_", " ")))
_MESSAGE_FIELDS = ("messages", "conversations")
_ALTERNATIVE = "|"  # separates the accepted answers in one cell


@dataclass(frozen=True, slots=True, kw_only=True)
class QuizExample(Conversation):
    """A question. Its `messages` end with the user's turn."""

    references: list[str]
    is_chat_record: bool  # task=chat could read it too


@dataclass(frozen=True)
class QuizParser(ConversationParser):
    """Reads a question and its answers from two fields, or from a conversation and its last reply."""

    @property
    def columns(self) -> dict[str, str]:
        return {"question": "", "answer": ""}

    @property
    def forms(self) -> list[dict[str, str]]:
        pairs = product(
            _QUESTION_FIELDS, (*_ANSWER_FIELDS[1::-1], *_ANSWER_FIELDS[2:], *_FURTHER_ANSWERS[1:4])
        )
        return [*(dict.fromkeys(pair, "") for pair in pairs), *({name: ""} for name in _MESSAGE_FIELDS)]

    @property
    def fields(self) -> tuple[str, ...]:
        names = (*_QUESTION_FIELDS, *_ANSWER_FIELDS, *_FURTHER_ANSWERS, *_MESSAGE_FIELDS, "context", "system")
        return (*names, *map(str.capitalize, names), *ID_FIELDS)

    def examples(self, record: Any, origin: Origin) -> Iterator[QuizExample]:
        record = record if isinstance(record, dict) else {"messages": record}
        fields = {str(name).strip().lower(): value for name, value in record.items() if _is_filled(value)}
        messages = _messages(fields, list(record), origin)
        given = [fields[name] for name in _ANSWER_FIELDS if name in fields][:1]
        given += [fields[name] for name in _FURTHER_ANSWERS if name in fields]
        references = _references(given)
        if messages[-1]["role"] == ASSISTANT:
            reply = messages.pop()["content"]
            references = references or _references(reply)
        if not (messages and messages[-1]["content"].strip()):
            raise BadRecordError(Reason.MALFORMED, "it has no question")
        if not references:
            raise BadRecordError(Reason.MALFORMED, 'it has no answer; write one in the field "answer"')
        yield QuizExample(
            origin.file,
            messages[-1]["content"],
            place=origin.place,
            id=id_of(record),
            messages=messages,
            learned=[],
            references=list(dict.fromkeys(references)),
            is_chat_record=not fields.keys().isdisjoint([*_MESSAGE_FIELDS, "prompt", "instruction"]),
        )


def _messages(fields: dict[str, Any], names: list[str], origin: Origin) -> list[Message]:
    asked = next((name for name in (*_MESSAGE_FIELDS, *_QUESTION_FIELDS) if name in fields), None)
    if asked is None:
        is_empty = any(str(name).strip().lower() in _QUESTION_FIELDS for name in names)
        raise BadRecordError(
            Reason.NO_TEXT, "it has no question" if is_empty else no_such_field("question", names, "")
        )
    if asked in _MESSAGE_FIELDS or isinstance(fields[asked], list):
        record = {"messages": fields[asked]}
    else:
        parts = ("context", asked, "input") if asked == "instruction" else ("context", asked)
        text = "\n\n".join(as_text(fields[name], name).strip() for name in parts if name in fields)
        record = {"messages": [{"role": "user", "content": text}]}
    conversation = ConversationParser(answered=False).examples(
        record | {"system": fields.get("system")}, origin
    )
    return next(conversation).messages


def _references(given: Any) -> list[str]:
    """Flattens an answer, a list of answers, or an object that holds them, as SQuAD and TriviaQA write it."""
    if isinstance(given, str) and given.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if isinstance(given, bool):
        return ["true", "yes"] if given else ["false", "no"]
    if isinstance(given, int | float):
        return [str(given)]
    if isinstance(given, str):
        parts = as_text(given, "answer").split(_ALTERNATIVE)
        return [part.strip() for part in parts if part.strip()]
    if isinstance(given, dict):
        given = [given.get(name) for name in ("text", "content", "value", "aliases")]
    if not isinstance(given, list):
        raise BadRecordError(Reason.MALFORMED, f"its answer is a {kind_of(given)}; write it as text")
    return [text for each in given if _is_filled(each) for text in _references(each)]


def _is_filled(value: Any) -> bool:
    """A table leaves a cell empty, and pandas writes NaN for it."""
    return bool(value.strip()) if isinstance(value, str) else value not in (None, []) and value == value
