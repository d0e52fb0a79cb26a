"""Reads a record's fields, checks their types, and words the error for a missing field."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from lmstream.base import phrases
from lmstream.data.texts.records import (
    BadRecordError,
    Example,
    Location,
    Origin,
    ReadOptions,
    Reason,
    Record,
    Text,
)

ID_FIELDS = ("id", "idx", "index")
_TASK_BY_FIELD = {
    **dict.fromkeys(["messages", "conversations", "completion", "instruction"], "chat"),
    "answers": "qa",
}


def value_of(record: Any, field: str, setting: str = "data.text_field") -> Any:
    """Returns a field, which may be a dotted path. `setting` is the setting that names it, for errors."""
    if not isinstance(record, dict):
        raise BadRecordError(Reason.NO_TEXT, f'not an object; write each record as {{"{field}": "…"}}')
    if field in record:
        return record[field]
    outer, _, inner = field.partition(".")
    if isinstance(record.get(outer), dict):
        return value_of(record[outer], inner, setting)
    raise BadRecordError(Reason.NO_TEXT, no_such_field(field, list(record), setting))


def text_of(record: Any, field: str, setting: str = "data.text_field") -> str:
    """Returns the record's text field, or the record itself if it is a string."""
    return as_text(record if isinstance(record, str) else value_of(record, field, setting), field)


def parse_record(record: Any, options: ReadOptions, origin: Origin) -> Iterable[Record]:
    """Returns the examples that the task's parser finds in a record or, with no parser, its text."""
    if selection := options.selection:
        selection.check_fields(record)
    if options.parser:
        return located(options.parser.examples(record, origin), origin.location)
    if selection and selection.template:
        content = selection.text_from(record)
    else:
        content = text_of(record, options.text_field)
    return [Text(origin.file, content, location=_with_id(origin.location, id_of(record)))]


def located(records: Iterable[Record], location: Location) -> Iterator[Record]:
    """Gives the examples of one record its location."""
    for each in records:
        yield replace(each, location=_with_id(location, each.id)) if isinstance(each, Example) else each


def _with_id(location: Location, own: str | int | None) -> Location:
    return location if own is None else Location(location.line, location.start, own, record=location.record)


def as_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise BadRecordError(Reason.NO_TEXT, f'"{field}" holds {kind_of(value)}, not text')
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError:
        raise BadRecordError(Reason.UNDECODABLE, "its text holds half of a surrogate pair") from None
    return value


def as_number(text: str) -> float | None:
    """Parses a finite number that has no underscores. Returns None for anything else."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def id_of(record: Any) -> str | int | None:
    found = (record.get(field) for field in ID_FIELDS) if isinstance(record, dict) else ()
    return next((each for each in found if isinstance(each, str | int)), None)


def kind_of(value: Any) -> str:
    return "null" if value is None else type(value).__name__


def no_such_field(field: str, fields: list[str], setting: str = "data.text_field") -> str:
    listed = ", ".join(phrases.excerpt(name) for name in phrases.first_few(fields, 12)) or "none"
    if not setting:
        return f'no field "{field}"; its fields are: {listed}'
    task = next((task for name, task in _TASK_BY_FIELD.items() if name in fields), None)
    hint = f"; or set task={task}" if task else ""
    hint += ", or give conversations a source of their own" * (task == "chat")
    return f'no field "{field}"; {setting} can be one of: {listed}{hint}'
