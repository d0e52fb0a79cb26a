"""Writes rows as JSON Lines or CSV, escaping text that a terminal or a spreadsheet would act on."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from lmstream.base import atomic, disk, phrases
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.formats import to_json

Write = Callable[[Mapping[str, Any]], None]

_FORMATS = ("jsonl", "csv")
# Characters that JSON does not escape, but that a terminal or a line-based reader would act on.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_FORMULA = re.compile(r"(?![-+]?[\d.]+\Z)\s*[-+=@]|[\t\r]")
# A spreadsheet may split a cell at any of these, and the csv module would not quote them all.
_NEEDS_QUOTES = re.compile('[,;|\t\n"]')


def choose_format(to: Path | None, named: str | None) -> str:
    form = named or (to.suffix[1:].lower() if to else _FORMATS[0])
    if form not in _FORMATS:
        cause = f"--format cannot be {named}" if named else f"{to} ends in neither .jsonl nor .csv"
        raise InputError(cause, "give --format jsonl or --format csv")
    if to and (to.expanduser().is_dir() or not disk.can_write(to.expanduser().resolve().parent)):
        raise InputError(
            f"cannot write to {to}", "give --to the name of a file in a folder where you may write"
        )
    return form


@contextmanager
def writing_rows(to: Path | None, form: str, columns: Sequence[str]) -> Iterator[Write]:
    """Yields a function that writes one row to `to`, or to stdout. The file appears only when complete."""
    if to is None:
        yield _writer(sys.stdout, form, columns)
        return
    path = to.expanduser().resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.new_file(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as stream:
            yield _writer(stream, form, columns)
    except OSError as error:
        raise LmstreamError(
            f"cannot write {to}: {error.strerror}", "make room there, and run again"
        ) from None


def _writer(stream: TextIO, form: str, columns: Sequence[str]) -> Write:
    is_unicode = stream.encoding.lower().startswith("utf")

    def write_json(row: Mapping[str, Any]) -> None:
        line = json.dumps(json.loads(to_json(row)), ensure_ascii=not is_unicode)
        phrases.write(stream, _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line) + "\n")

    def write_csv(row: Mapping[str, Any]) -> None:
        phrases.write(stream, ",".join(_cell(row.get(name)) for name in columns) + "\r\n")

    if form == "jsonl":
        return write_json
    write_csv({name: name for name in columns})
    return write_csv


def _cell(value: Any) -> str:
    """Formats a CSV cell. Text that looks like a formula gets an apostrophe, so no spreadsheet runs it."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = "'" * bool(_FORMULA.match(value)) + phrases.printable(value)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
