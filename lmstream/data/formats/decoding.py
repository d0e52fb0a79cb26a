"""Decodes a file's bytes: by its byte-order mark, or else by data.encoding, or else as UTF-8."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from lmstream.data.texts.records import (
    BadFileError,
    BadRecordError,
    BadText,
    ReadOptions,
    Reason,
    Record,
    Text,
)

HEAD_BYTES = 1 << 16  # the start of a file, from which its line endings are told
_UNICODE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")  # UTF-32's mark begins with UTF-16's
_WITHOUT_MARK = {"utf-16": "utf-16-le", "utf-32": "utf-32-le", "utf-8-sig": "utf-8"}
_TEXT_BYTES = bytes([*range(7, 14), 26, 27, *range(32, 256)])
_NON_ASCII = re.compile("[^\x00-\x7f]")
_UTF8_BY_CHANCE = 3  # this many letters of a code page may happen to be valid UTF-8
_UTF16_REMEDY = "set data.encoding to utf-16-le or utf-16-be, or save it as UTF-8"

codecs.register_error("lmstream.mark", lambda error: ("\udcff", error.end))


@dataclass(frozen=True)
class Codec:
    """How one file is decoded. Invalid bytes become lone surrogates, which `validate` finds in each text."""

    name: str
    cr_newlines: bool = False  # lines end in a carriage return alone
    binary: bool = False
    lacks_mark: bool = False  # it is binary, but would be text as UTF-16

    @classmethod
    def detect(cls, head: bytes, options: ReadOptions) -> Self:
        head = head[:HEAD_BYTES]
        marked = next((name for name in _UNICODE if head.startswith("\ufeff".encode(name))), None)
        name = marked or codecs.lookup(options.encoding or "utf-8").name
        name = _WITHOUT_MARK.get(name, name)
        text = head.decode(name, "ignore")
        has_controls = len(head.translate(None, _TEXT_BYTES)) > max(1, len(head) // 50)
        binary = has_controls and not marked and cls(name).unit_bytes == 1
        return cls(name, "\r" in text[:-1] and "\n" not in text, binary, binary and _reads_as_utf16(head))

    @property
    def unit_bytes(self) -> int:
        return len("a".encode(self.name))

    @property
    def is_multibyte(self) -> bool:
        """Whether this is a code page like GBK, where only a space or line end marks a character's start."""
        return self.name not in _UNICODE and len(b"\xb0\xa1\x88\x9f".decode(self.name, "replace")) < 4

    def view(self, data: bytes) -> str:
        """Decodes just well enough to find a cut. `byte_length` maps a prefix of the result back to bytes."""
        if self.unit_bytes == 1:
            text = data.decode("utf-8", "surrogateescape")
        else:
            text = data[: len(data) - len(data) % self.unit_bytes].decode(self.name, "lmstream.mark")
        return text.replace("\r", "\n") if self.cr_newlines else text

    def byte_length(self, viewed: str) -> int:
        if self.unit_bytes == 1:
            return len(viewed.encode("utf-8", "surrogateescape"))
        return len(viewed.encode(self.name, "surrogatepass"))

    def decode(self, chunks: Iterable[bytes], begins: bool = True) -> Iterator[str]:
        """Yields the text, with line feeds for all line endings and without the byte-order mark."""
        errors = "surrogateescape" if self.name == "utf-8" else "lmstream.mark"
        lone_cr, pending = "\n" if self.cr_newlines else "\r", ""
        for decoded in codecs.iterdecode(chunks, self.name, errors):
            text, begins = decoded.removeprefix("\ufeff") if begins else pending + decoded, False
            pending = "\r" if text.endswith("\r") else ""  # the next chunk may begin with its line feed
            yield text.removesuffix("\r").replace("\r\n", "\n").replace("\r", lone_cr)
        yield lone_cr if pending else ""

    def ends_in_character(self, chunks: Iterable[bytes]) -> bool:
        """Whether the last character lacks some of its bytes."""
        decoder = codecs.getincrementaldecoder(self.name)("ignore")
        for chunk in chunks:
            decoder.decode(chunk)
        return bool(decoder.getstate()[0])

    def check_is_text(self, kind: str) -> None:
        """A `kind` of file that has records goes on past stray binary bytes, with the next record."""
        if self.lacks_mark:
            raise BadFileError(Reason.UNDECODABLE, f"it is UTF-16 without a byte-order mark; {_UTF16_REMEDY}")
        if self.binary and kind == "plain":
            raise BadFileError(Reason.BINARY, f"it is not text; if it is UTF-16, {_UTF16_REMEDY}")

    def validate(self, text: str) -> str:
        """Returns a decoded text, or raises BadRecordError if some of its bytes were invalid."""
        with suppress(UnicodeEncodeError):
            text.isascii() or text.encode()
            return text
        remedy = "repair the file, or set data.encoding to its encoding, such as cp1252, cp1251 or utf-16-le"
        raise BadRecordError(Reason.UNDECODABLE, f"some bytes are not {self.name}; {remedy}")


def utf8_warnings(records: Sequence[Record], options: ReadOptions) -> list[BadText]:
    """A code page decodes any bytes, so only this shows that a file among its files is in UTF-8."""
    if not options.encoding or codecs.lookup(options.encoding).name.startswith("utf"):
        return []
    advice = f"valid UTF-8, but read as {options.encoding}; if it is UTF-8, leave data.encoding unset"
    for record in records:
        if isinstance(record, Text) and not record.content.isascii():
            with suppress(UnicodeError):
                as_utf8 = record.content.encode(options.encoding).decode()
                if len(_NON_ASCII.findall(as_utf8)) > _UTF8_BY_CHANCE:
                    return [BadText(Reason.MAYBE_MISREAD, 0, f"{record.file}: {advice}")]
    return []


def _reads_as_utf16(head: bytes) -> bool:
    texts = (head[:512].decode(name, "ignore") for name in ("utf-16-le", "utf-16-be"))
    return any(" " in text and "".join(text.split()).isprintable() for text in texts)
