"""Parses question-answering records, from SQuAD's nested files or from flat records."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lmstream.data.texts.fields import ID_FIELDS, as_number, as_text, id_of, kind_of, value_of
from lmstream.data.texts.records import BadRecordError, Example, Origin, Reason, Record

_SQUAD_LEVELS = ("data", "paragraphs", "qas")


class Answer(NamedTuple):
    """One answer to a question, and where it begins in the context."""

    text: str
    start: int | None  # in characters of the context, as the file claims


@dataclass(frozen=True, slots=True, kw_only=True)
class Question(Example):
    """A question-answering example. Its `content` is the context."""

    question: str
    answers: tuple[Answer, ...]  # empty if the context does not answer the question


@dataclass(frozen=True)
class QuestionParser:
    """Turns a record into Questions. A nested SQuAD record may hold many."""

    answered: bool = True  # False where answers are to be predicted

    @property
    def columns(self) -> dict[str, str]:
        return dict.fromkeys(["question", "context", *["answer"] * self.answered], "")

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.columns, "answers", "answer_start", "is_impossible", *_SQUAD_LEVELS, *ID_FIELDS)

    def examples(self, record: Any, origin: Origin) -> Iterator[Record]:
        found = list(_flattened(record))
        for number, each in enumerate(found, 1):
            name = number if id_of(each) is None else id_of(each)
            place = origin.place if each is record else f"{origin.place}, question {name}"
            try:
                yield Question(
                    origin.file,
                    as_text(value_of(each, "context", ""), "context"),
                    place=place,
                    id=id_of(each),
                    question=as_text(value_of(each, "question", ""), "question").strip(),
                    answers=_answers(each) if self.answered else (),
                )
            except BadRecordError as error:
                yield error.at(place, origin.size // len(found))


def _flattened(record: Any) -> Iterator[Any]:
    """Yields each question of a SQuAD file, article or paragraph as a flat record with its context."""
    fields = record if isinstance(record, dict) else {}
    level = next((name for name in _SQUAD_LEVELS if isinstance(fields.get(name), list)), None)
    if level is None:
        yield record
        return
    context = {"context": fields["context"]} if "context" in fields else {}
    for inner in fields[level]:
        yield from _flattened(context | inner if isinstance(inner, dict) else inner)


def _answers(record: dict[str, Any]) -> tuple[Answer, ...]:
    if str(record.get("is_impossible")).lower() == "true":
        return ()
    if "answer" in record and record.get("answers") is None:
        answer = "" if record["answer"] is None else record["answer"]
        given: Any = {"text": answer, "answer_start": record.get("answer_start")}
    else:
        given = value_of(record, "answers", "")
    if isinstance(given, dict) and isinstance(texts := given.get("text"), list):  # as `datasets` stores them
        starts = given["answer_start"] if isinstance(given.get("answer_start"), list) else []
        pairs = list(zip(texts, [*starts, *[None] * len(texts)], strict=False))
    elif isinstance(given, list | dict):
        pairs = [
            (each.get("text"), each.get("answer_start")) if isinstance(each, dict) else (each, None)
            for each in (given if isinstance(given, list) else [given])
        ]
    else:
        raise BadRecordError(Reason.MALFORMED, f'"answers" holds {kind_of(given)}, not a list')
    return tuple(Answer(text, _offset(start)) for text, start in pairs if as_text(text, "answers").strip())


def _offset(value: Any) -> int | None:
    number = as_number(str(value))
    return None if number is None else int(number)
