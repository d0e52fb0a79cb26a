"""Parses classification records: a text or a pair of texts, and a label."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from lmstream.data.texts.fields import ID_FIELDS, as_text, id_of, kind_of, value_of
from lmstream.data.texts.records import BadRecordError, Example, Origin, Reason

# If a setting gives a column number but the file names its fields, these names are read instead.
USUAL_FIELDS = {"data.text_field": "text", "data.pair_field": "text_pair", "data.label_field": "label"}
# What programs and spreadsheets write into a cell that has no value.
MISSING = re.compile(r"|(?i:nan|null|#?n/a|-?inf(inity)?)|#[A-Z/0]+[!?]")
_DECIMAL = re.compile(r"-?\d+(\.\d*|(\.\d*)?[eE][-+]\d\d?)")


@dataclass(frozen=True, slots=True, kw_only=True)
class LabelledExample(Example):
    """A classification example: a text, perhaps a second text, and the label if it is known."""

    pair: str | None
    label: str | None


@dataclass(frozen=True)
class LabelledParser:
    """Turns a record into a Labelled example, taking each field by name or by column number."""

    text_field: str
    pair_field: str | None
    label_field: str | None  # None where labels are to be predicted

    @property
    def columns(self) -> dict[str, str]:
        named = zip((self.text_field, self.pair_field, self.label_field), USUAL_FIELDS, strict=True)
        return {field: setting for field, setting in named if field is not None}

    @property
    def fields(self) -> tuple[str, ...]:
        usual = [USUAL_FIELDS[setting] for field, setting in self.columns.items() if field.isdecimal()]
        return (*self.columns, *usual, *ID_FIELDS)

    def examples(self, record: Any, origin: Origin) -> Iterator[LabelledExample]:
        if isinstance(record, str):
            record = {self.text_field: record}
        elif isinstance(record, list):
            record = {str(number): value for number, value in enumerate(record)}
        values = {field: _value(record, field, setting) for field, setting in self.columns.items()}
        yield LabelledExample(
            origin.file,
            as_text(values[self.text_field], self.text_field),
            place=origin.place,
            id=id_of(record),
            pair=self.pair_field and as_text(values[self.pair_field], self.pair_field),
            label=self.label_field and as_label(values[self.label_field], self.label_field),
        )


def as_label(value: Any, field: str) -> str:
    if not isinstance(value, str | int | float | Decimal):
        raise BadRecordError(Reason.MALFORMED, f'"{field}" holds {kind_of(value)}, not one label')
    if MISSING.fullmatch(label := as_text(str(value), field).strip()):
        raise BadRecordError(Reason.MALFORMED, f'"{field}" is {label or "empty"}; give it a label')
    return normalise_label(label)


def normalise_label(label: str) -> str:
    """Normalises a label, so that 1, 1.0 and "1" are the same label in every file format."""
    if label.lower() in ("true", "false"):
        return label.lower()
    return str(int(float(label))) if _DECIMAL.fullmatch(label) and float(label).is_integer() else label


def _value(record: Any, field: str, setting: str) -> Any:
    by_number = field.isdecimal() and isinstance(record, dict) and field not in record
    return value_of(record, USUAL_FIELDS[setting] if by_number else field, setting)
