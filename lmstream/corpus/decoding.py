"""From bytes to characters. A byte-order mark decides, then data.encoding; with neither, it is Unicode."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from lmstream.corpus.records import DOUBTFUL, UNDECODABLE, BadRecordError, BadText, ReadOptions, Record, Text
from lmstream.formats import stored_repr

HEAD_BYTES = 1 << 16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_CONTROLS = bytes([*range(7, 14), 26, 27, *range(32, 256)])
_CONTROL = re.compile("[\x00-\x06\x0e-\x19]")
_ESCAPED = re.compile("[\ud800-\udfff]")
_BEYOND_ASCII = re.compile("[^\x00-\x7f\ud800-\udfff]")
_SOME_LETTERS = 2000
_BY_CHANCE = 3  # letters; so few in a code page may happen to be valid UTF-8

codecs.register_error("lmstream.mark", lambda error: ("\udcff", error.end))


@stored_repr("Codec")
@dataclass(frozen=True)
class Codec:
    """Bytes that do not decode become lone surrogates, which `finish` deals with text by text."""

    name: str
    legacy: str | None
    bare_returns: bool  # lines end in a carriage return alone
    binary: bool
    doubt: str = ""  # why the user may have meant another encoding

    @classmethod
    def detect(cls, head: bytes, reading: ReadOptions) -> Self:
        head, given = head[:HEAD_BYTES], codecs.lookup(reading.encoding).name if reading.encoding else ""
        marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
        controls = len(head.translate(None, _NOT_CONTROLS))
        name = marked or _named(given, head) or _unmarked_utf16(head) or "utf-8"
        legacy, doubt = None if name.startswith("utf-") else reading.encoding, ""
        passes_for_utf8 = bool(given and not marked and name != "utf-8") and _passes_for_utf8(head, name)
        if reading.version < 2 and given and not marked:
            name, legacy = _unicode_first(head, name, controls), None if _unmarked_utf16(head) else legacy
            if passes_for_utf8 and name == "utf-8":
                doubt = (
                    f"read as UTF-8 under data.version=1; a new run obeys data.encoding={reading.encoding}"
                )
        elif passes_for_utf8:
            doubt = _may_be_utf8(reading)
        text = head.decode("utf-8" if legacy else name, "ignore")
        binary = bool(name == "utf-8" or legacy) and not marked and controls > max(1, len(head) // 50)
        return cls(name, legacy, "\r" in text[:-1] and "\n" not in text, binary, doubt)

    def doubts(self, file: str) -> list[BadText]:
        return [BadText(DOUBTFUL, 0, f"{file}: {self.doubt}")] if self.doubt else []

    @property
    def unit(self) -> int:
        return len("a".encode(self.name))

    @property
    def is_multibyte(self) -> bool:
        """In such a code page, only a space or a line end shows where a character begins."""
        return self.legacy is not None and len(b"\xb0\xa1\x88\x9f".decode(self.legacy, "replace")) < 4

    def view(self, data: bytes) -> str:
        """Characters for finding a cut; `size` turns any beginning of them back into a number of bytes."""
        text = data[: len(data) - len(data) % self.unit].decode(self._viewed_as, self._errors)
        return text.replace("\r", "\n") if self.bare_returns else text

    def size(self, viewed: str) -> int:
        return len(viewed.encode(self._viewed_as, "surrogateescape" if self.unit == 1 else "surrogatepass"))

    def decode(self, chunks: Iterable[bytes], begins: bool = True) -> Iterator[str]:
        """With every kind of line ending as a line feed, and without the byte-order mark."""
        errors = "surrogateescape" if self.name == "utf-8" else "lmstream.mark"
        decoder, held = codecs.getincrementaldecoder(self.name)(errors), ""
        for chunk in chunks:
            text = held + decoder.decode(chunk)
            if begins and text:
                text, begins = text.removeprefix("\ufeff"), False
            text, held = (text[:-1], "\r") if text.endswith("\r") else (text, "")
            yield self._with_line_feeds(text)
        yield self._with_line_feeds(held + decoder.decode(b"", final=True))

    def finish(self, text: str) -> str:
        """The text as it was meant. Raises BadRecordError rather than guess."""
        try:
            text.isascii() or text.encode()
        except UnicodeEncodeError:
            return self._recode(text)
        return text

    @property
    def _viewed_as(self) -> str:
        return "utf-8" if self.unit == 1 else self.name

    @property
    def _errors(self) -> str:
        return "surrogateescape" if self.unit == 1 else "lmstream.mark"

    def _with_line_feeds(self, text: str) -> str:
        if "\r" not in text:
            return text
        return (
            text.replace("\r\n", "\n").replace("\r", "\n")
            if self.bare_returns
            else text.replace("\r\n", "\n")
        )

    def _recode(self, text: str) -> str:
        # Mostly good UTF-8 is damaged UTF-8: a code page would turn all of it into nonsense.
        if self.name != "utf-8" or len(_ESCAPED.findall(text)) <= len(_BEYOND_ASCII.findall(text)):
            raise BadRecordError(
                UNDECODABLE, f"some bytes are not {self.name}; repair the file, or check data.encoding"
            )
        data = text.encode(errors="surrogateescape")
        if not self.legacy:
            raise BadRecordError(
                UNDECODABLE, f"not UTF-8; set data.encoding to its code page{_guess(text, data)}"
            )
        try:
            return data.decode(self.legacy)
        except UnicodeDecodeError:
            raise BadRecordError(
                UNDECODABLE, f"neither UTF-8 nor {self.legacy}; correct data.encoding"
            ) from None


def later_doubts(records: Sequence[Record], reading: ReadOptions) -> list[BadText]:
    """For UTF-8 that a file's head did not show, as after a long English preface or among other lines."""
    if reading.version < 2 or not reading.encoding or codecs.lookup(reading.encoding).name.startswith("utf"):
        return []
    for record in records:
        if isinstance(record, Text) and not record.content.isascii():
            with suppress(UnicodeError):
                if len(_BEYOND_ASCII.findall(record.content.encode(reading.encoding).decode())) > _BY_CHANCE:
                    return [BadText(DOUBTFUL, 0, f"{record.file}: {_may_be_utf8(reading)}")]
    return []


def _may_be_utf8(reading: ReadOptions) -> str:
    return f"valid UTF-8, but read as {reading.encoding}; if it is UTF-8, leave data.encoding unset"


def _named(given: str, head: bytes) -> str:
    """The codec for a file that has no byte-order mark."""
    if given == "utf-16":
        return _unmarked_utf16(head) or "utf-16-le"
    return {"utf-32": "utf-32-le", "utf-8-sig": "utf-8"}.get(given, given)


def _unicode_first(head: bytes, named: str, controls: int) -> str:
    """Under data.version 1, a named encoding applies only to what does not pass for Unicode."""
    is_wide = named.startswith(("utf-16", "utf-32"))
    applies = controls or not _is_utf8(head) if is_wide else _is_mostly_not_utf8(head)
    return _unmarked_utf16(head) or (named if applies else "utf-8")


def _passes_for_utf8(head: bytes, name: str) -> bool:
    """And would then be another text."""
    if name.startswith(("utf-16", "utf-32")):
        return _is_utf8(head) and not _CONTROL.search(head.decode("latin-1"))
    try:
        return not codecs.utf_8_decode(head, None, len(head) < HEAD_BYTES)[0].isascii()
    except UnicodeDecodeError:
        return False


def _unmarked_utf16(head: bytes) -> str | None:
    """Spaces and line ends leave their zero bytes all on one side."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) <= max(1, len(head) // 100) or min(even, odd) * 10 > max(even, odd):
        return None
    name = "utf-16-le" if odd > even else "utf-16-be"
    text = head[: len(head) // 2 * 2].decode(name, "replace")[:-1]
    return None if _CONTROL.search(text) or "\ufffd" in text else name


def _is_mostly_not_utf8(head: bytes) -> bool:
    text = head.decode(errors="surrogateescape")
    return len(_ESCAPED.findall(text)) > max(3, len(_BEYOND_ASCII.findall(text)) // 4)


def _is_utf8(head: bytes) -> bool:
    return "\ufffd" not in head.decode(errors="replace")[:-1]


def _guess(text: str, data: bytes) -> str:
    """Only a hint, and only where there is enough to go on; it costs milliseconds."""
    if len(data) < _SOME_LETTERS or len(_ESCAPED.findall(text, 0, 4 * _SOME_LETTERS)) < _SOME_LETTERS // 4:
        return ", such as cp1252 or cp1251"
    from charset_normalizer import from_bytes

    best = from_bytes(data[: 4 * _SOME_LETTERS]).best()
    return f", perhaps {best.encoding}" if best else ""
