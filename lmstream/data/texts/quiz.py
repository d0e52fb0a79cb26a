"""Parses the questions of a quiz, each with the answers that count as correct."""

import ast
import json
import re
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
    *("answer", "answers", "reference", "references", "expected", "expected_answer", "correct_answer"),
    *("ground_truth", "target", "completion", "output", "response", "a"),
)
_CHOICE_FIELDS = ("choices", "options", "b")  # a table has a column for each letter
_NAME_OF_A_CHOICE = re.compile(r"\(?[A-Ja-j\d][.)]?")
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
        pairs = product(_QUESTION_FIELDS, (*_ANSWER_FIELDS, *_FURTHER_ANSWERS[1:4]))
        return [*(dict.fromkeys(pair, "") for pair in pairs), *({name: ""} for name in _MESSAGE_FIELDS)]

    @property
    def fields(self) -> tuple[str, ...]:
        asking = (*_QUESTION_FIELDS, *_MESSAGE_FIELDS, "context", "system")
        names = (*asking, *_ANSWER_FIELDS, *_FURTHER_ANSWERS, *_CHOICE_FIELDS)
        return (*names, *map(str.capitalize, names), *ID_FIELDS)

    def examples(self, record: Any, origin: Origin) -> Iterator[QuizExample]:
        record = record if isinstance(record, dict) else {"messages": record}
        fields = {str(name).strip().lower(): value for name, value in record.items() if _is_filled(value)}
        messages = _messages(fields, list(record), origin)
        references = _main_references(fields)
        references += [
            text for name in _FURTHER_ANSWERS if name in fields for text in _in_field(fields[name])
        ]
        if messages[-1]["role"] == ASSISTANT:
            reply = messages.pop()["content"]
            references = references or _in_field(reply)
        if not (messages and messages[-1]["role"] != "system" and messages[-1]["content"].strip()):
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
        parts = dict.fromkeys(["context", asked, "input"])
        text = "\n\n".join(as_text(fields[name], name).strip() for name in parts if name in fields)
        record = {"messages": [{"role": "user", "content": text}]}
    conversation = ConversationParser(answered=False).examples(
        record | {"system": fields.get("system")}, origin
    )
    return next(conversation).messages


def _main_references(fields: dict[str, Any]) -> list[str]:
    """Refuses to guess: a second answer field may hold a model's reply, and a column "A" a wrong choice."""
    has_choices = not fields.keys().isdisjoint(_CHOICE_FIELDS)
    names = [name for name in _ANSWER_FIELDS if name in fields and not (has_choices and name == "a")]
    references = _in_field(fields[names[0]]) if names else []
    if other := next((name for name in names[1:] if _in_field(fields[name]) != references), None):
        advice = f'"{names[0]}" and "{other}" differ; rename the one that is not the right answer'
        raise BadRecordError(Reason.MALFORMED, advice)
    if has_choices and all(map(_NAME_OF_A_CHOICE.fullmatch, references)):
        advice = (
            'its choices would not be shown; leave them out, and write the right one\'s words in "answer"'
        )
        raise BadRecordError(Reason.MALFORMED, advice)
    return references


def _in_field(given: Any) -> list[str]:
    """Text is split into alternatives, unless it is a list's item: an answer may be `int | None`."""
    if isinstance(given, str):
        given = _written_list(given.strip()) or as_text(given, "answer").split(_ALTERNATIVE)
    return _references(given)


def _written_list(text: str) -> list[Any] | None:
    """A cell may hold a list as JSON or as pandas writes it. One of numbers, as `[0, 1]`, is one answer."""
    for parse in (json.loads, ast.literal_eval) if text.startswith("[") else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            items = parse(text)
            return items if all(isinstance(each, str | dict) for each in items) else None
    return None


def _references(given: Any) -> list[str]:
    """Flattens an answer, a list of answers, or an object that holds them, as SQuAD and TriviaQA write it."""
    if isinstance(given, bool):
        return ["true", "yes"] if given else ["false", "no"]
    if isinstance(given, int | float):
        return [str(given)]
    if isinstance(given, str):
        return [as_text(given, "answer").strip()]
    if isinstance(given, dict):
        given = [given.get(name) for name in ("text", "content", "value", "aliases")]
    if not isinstance(given, list):
        raise BadRecordError(Reason.MALFORMED, f"its answer is a {kind_of(given)}; write it as text")
    return [text for each in given if _is_filled(each) for text in _references(each)]


def _is_filled(value: Any) -> bool:
    """A table leaves a cell empty, and pandas writes NaN for it."""
    return bool(value.strip()) if isinstance(value, str) else value not in (None, []) and value == value
