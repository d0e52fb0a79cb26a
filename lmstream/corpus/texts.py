"""File formats: where a file may be cut, and which texts its bytes hold."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from lmstream import phrases

KNOWN_ENDINGS = ".txt, .jsonl, .txt.gz or .jsonl.gz"

# Tokenizers begin a new token here, so text cut at this place keeps its ids.
WORD_GAP = re.compile(r"(?<=\w) (?=\w)")
_LINE_START = re.compile(rb"(?<=\n)\S")
_CHARACTER_START = re.compile(rb"(?<!\r)[^\x80-\xbf\n]")

DAMAGED = "in a damaged file"
NOT_UTF8 = "not UTF-8"
NOT_JSON = "not JSON"
NO_TEXT = "no text field"


@dataclass(frozen=True, slots=True)
class Text:
    """A text or, where a plain file spans pieces, a part of one."""

    file: str
    content: str
    begins: bool = True
    ends: bool = True


@dataclass(frozen=True, slots=True)
class BadText:
    reason: str
    size: int
    problem: str  # names the file, the place and the cause


@dataclass(frozen=True)
class Excerpt:
    """The bytes of a file that belong to one piece, decompressed."""

    file: str
    data: bytes
    offset: int
    begins: bool
    ends: bool


class Format(Protocol):
    def cut(self, ahead: bytes, at_end: bool) -> int | None:
        """The first place in `ahead` where a piece may begin, or None to see further."""

    def texts(self, excerpt: Excerpt, text_field: str) -> Iterator[Text | BadText]: ...


class PlainText:
    def cut(self, ahead: bytes, at_end: bool) -> int:
        text = ahead.decode(errors="surrogateescape")
        if gap := WORD_GAP.search(text):
            return len(text[: gap.start()].encode(errors="surrogateescape"))
        if at_end:
            return len(ahead)
        fallback = _LINE_START.search(ahead) or _CHARACTER_START.search(ahead)
        return fallback.start() if fallback else 0

    def texts(self, excerpt: Excerpt, text_field: str) -> Iterator[Text | BadText]:
        if not (excerpt.data or excerpt.begins):
            return
        try:
            content = _decode(excerpt.data)
        except UnicodeDecodeError as error:
            place = f"{excerpt.file}, byte {excerpt.offset + error.start:,}"
            yield BadText(NOT_UTF8, len(excerpt.data), f"{place}: not UTF-8; convert the file, as with iconv")
        else:
            content = content.removeprefix("\ufeff") if excerpt.begins else content
            yield Text(excerpt.file, content.replace("\r\n", "\n"), excerpt.begins, excerpt.ends)


class JsonLines:
    def cut(self, ahead: bytes, at_end: bool) -> int | None:
        return ahead.find(b"\n") + 1 or (len(ahead) if at_end else None)

    def texts(self, excerpt: Excerpt, text_field: str) -> Iterator[Text | BadText]:
        offset = excerpt.offset
        for number, line in enumerate(excerpt.data.split(b"\n"), 1):
            if record := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    yield Text(excerpt.file, _field(record, text_field))
                except _BadRecordError as error:
                    reason, advice = error.args
                    # Line numbers further in would cost reading all that comes before.
                    place = f"line {number:,}" if excerpt.begins else f"the line at byte {offset:,}"
                    yield BadText(reason, len(line), f"{excerpt.file}, {place}: {advice}")
            offset += len(line) + 1


_FORMATS: dict[str, Format] = {"txt": PlainText(), "jsonl": JsonLines()}


def format_of(name: str) -> Format | None:
    stem, _, ending = name.lower().removesuffix(".gz").rpartition(".")
    return _FORMATS.get(ending) if stem else None


def is_gzipped(name: str) -> bool:
    return name.lower().endswith(".gz")


class _BadRecordError(Exception):
    """Carries the reason that is counted, and the advice that is shown."""


def _field(line: bytes, text_field: str) -> str:
    try:
        record = json.loads(_decode(line), strict=False)
        text = record.get(text_field) if isinstance(record, dict) else None
        if isinstance(text, str):
            text.encode()  # JSON can spell half a surrogate pair, which is no text
            return text
    except UnicodeError:
        raise _BadRecordError(NOT_UTF8, "not UTF-8; convert the file, as with iconv") from None
    except (ValueError, RecursionError):
        raise _BadRecordError(NOT_JSON, "not JSON; write one whole object a line") from None
    if not isinstance(record, dict):
        raise _BadRecordError(NO_TEXT, f'not an object; write each line as {{"{text_field}": "…"}}')
    if text_field in record:
        raise _BadRecordError(NO_TEXT, f'"{text_field}" holds {json.dumps(text)[:20]}, which is not a string')
    fields = ", ".join(phrases.first_few(list(record), 12)) or "none"
    raise _BadRecordError(
        NO_TEXT, f'no text in "{text_field}"; data.text_field can be one of its fields: {fields}'
    )


def _decode(data: bytes) -> str:
    # UTF-16 without a byte-order mark can pass for UTF-8, but for its zero bytes.
    if data.count(0) > max(1, len(data) // 100):
        raise UnicodeDecodeError("utf-8", data, data.index(0), data.index(0) + 1, "zero bytes")
    return data.decode()
