"""Decodes a file's bytes: by its byte-order mark, or else by data.encoding, or else as UTF-8 or UTF-16."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from lmstream.corpus.records import BadRecordError, BadText, ReadOptions, Reason, Record, Text

HEAD_BYTES = 1 << 16  # the start of a file, from which its encoding is chosen
_UNICODE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")  # UTF-32's mark begins with UTF-16's
_TEXT_BYTES = bytes([*range(7, 14), 26, 27, *range(32, 256)])
_CONTROL = re.compile("[\x00-\x06\x0e-\x19]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NON_ASCII = re.compile("[^\x00-\x7f\ud800-\udfff]")
_UTF8_BY_CHANCE = 3  # this many letters of a code page may happen to be valid UTF-8

codecs.register_error("lmstream.mark", lambda error: ("\udcff", error.end))


@dataclass(frozen=True)
class Codec:
    """How one file is decoded. Invalid bytes become lone surrogates, which `validate` finds in each text."""

    name: str
    code_page: str | None  # data.encoding, if it applies to this file and is not a Unicode encoding
    cr_newlines: bool  # lines end in a carriage return alone
    binary: bool
    warning: str = ""  # why the user may have meant another encoding

    @classmethod
    def detect(cls, head: bytes, options: ReadOptions) -> Self:
        head = head[:HEAD_BYTES]
        bom = next((name for name in _UNICODE if head.startswith("\ufeff".encode(name))), None)
        name, code_page, warning = (bom, None, "") if bom else _choose_encoding(head, options)
        text = head.decode("utf-8" if code_page else name, "ignore")
        has_controls = len(head.translate(None, _TEXT_BYTES)) > max(1, len(head) // 50)
        binary = has_controls and not bom and bool(name == "utf-8" or code_page)
        return cls(name, code_page, "\r" in text[:-1] and "\n" not in text, binary, warning)

    def warnings(self, file: str) -> list[BadText]:
        return [BadText(Reason.MAYBE_MISREAD, 0, f"{file}: {self.warning}")] if self.warning else []

    @property
    def unit_bytes(self) -> int:
        return len("a".encode(self.name))

    @property
    def is_multibyte(self) -> bool:
        """Whether this is a code page like GBK, where only a space or line end marks a character's start."""
        return self.code_page is not None and len(b"\xb0\xa1\x88\x9f".decode(self.code_page, "replace")) < 4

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

    def validate(self, text: str) -> str:
        """Returns a decoded text, or raises BadRecordError if some of its bytes were invalid."""
        with suppress(UnicodeEncodeError):
            text.isascii() or text.encode()
            return text
        # Text that is mostly valid UTF-8 is damaged UTF-8: a code page would turn all of it into nonsense.
        if self.name != "utf-8" or len(_SURROGATE.findall(text)) <= len(_NON_ASCII.findall(text)):
            advice = f"some bytes are not {self.name}; repair the file, or check data.encoding"
        else:
            advice = "not UTF-8; set data.encoding to its code page, such as cp1252 or cp1251"
        raise BadRecordError(Reason.UNDECODABLE, advice)


def utf8_warnings(records: Sequence[Record], options: ReadOptions) -> list[BadText]:
    """Warns of UTF-8 that was read in a code page, where a file's head did not show it (all ASCII, say)."""
    if not options.encoding or codecs.lookup(options.encoding).name.startswith("utf"):
        return []
    for record in records:
        if isinstance(record, Text) and not record.content.isascii():
            with suppress(UnicodeError):
                as_utf8 = record.content.encode(options.encoding).decode()
                if len(_NON_ASCII.findall(as_utf8)) > _UTF8_BY_CHANCE:
                    return [BadText(Reason.MAYBE_MISREAD, 0, f"{record.file}: {_may_be_utf8(options)}")]
    return []


def _may_be_utf8(options: ReadOptions) -> str:
    return f"valid UTF-8, but read as {options.encoding}; if it is UTF-8, leave data.encoding unset"


def _choose_encoding(head: bytes, options: ReadOptions) -> tuple[str, str | None, str]:
    """Returns a Codec's name, code page and warning for a file that has no byte-order mark."""
    utf16 = _unmarked_utf16(head)
    if not options.encoding:
        return utf16 or "utf-8", None, ""
    name = codecs.lookup(options.encoding).name
    name = {"utf-16": utf16 or "utf-16-le", "utf-32": "utf-32-le", "utf-8-sig": "utf-8"}.get(name, name)
    code_page = None if name.startswith("utf-") else options.encoding
    as_utf8 = codecs.utf_8_decode(head, "surrogateescape", len(head) < HEAD_BYTES)[0]
    if name.startswith(("utf-16", "utf-32")):
        is_utf8 = "\ufffd" not in head.decode(errors="replace")[:-1]
        ambiguous = is_utf8 and not _CONTROL.search(as_utf8)
    else:
        ambiguous = name != "utf-8" and not as_utf8.isascii() and not _SURROGATE.search(as_utf8)
    return name, code_page, _may_be_utf8(options) if ambiguous else ""


def _unmarked_utf16(head: bytes) -> str | None:
    """Recognises UTF-16 by the zero bytes of its spaces and line ends: all at even offsets, or all at odd."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) <= max(1, len(head) // 100) or min(even, odd) * 10 > max(even, odd):
        return None
    name = "utf-16-le" if odd > even else "utf-16-be"
    text = head[: len(head) // 2 * 2].decode(name, "replace")[:-1]
    return None if _CONTROL.search(text) or "\ufffd" in text else name
