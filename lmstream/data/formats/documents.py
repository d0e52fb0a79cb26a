"""Reads the records of a document, or of a web archive. `lmstream/data/documents/` extracts their text."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from xxhash import xxh3_64_intdigest

from lmstream.base import phrases
from lmstream.data.documents.kinds import BROKEN, MAX_BYTES, TOO_LARGE, UnreadableDocumentError
from lmstream.data.documents.web_encoding import decode_page
from lmstream.data.formats.csv_files import table_records
from lmstream.data.formats.decoding import Codec
from lmstream.data.formats.decompress import CHUNK_BYTES, ChunkStream, ReadMeter
from lmstream.data.formats.plain_text import Section, plain_records
from lmstream.data.texts.records import (
    BadFileError,
    BadRecordError,
    BadText,
    DocumentText,
    ReadOptions,
    Reason,
    Record,
    Text,
)

if TYPE_CHECKING:
    from fastwarc.warc import WarcRecord

_DECODED = Codec("utf-8")
_OVER_THE_SIZE = f"it has over {MAX_BYTES >> 20} MiB; split it"
_WARC_END = b"\r\n\r\n"  # of every record
_WEB_KINDS = {"text/html": "html", "application/xhtml+xml": "html", "application/pdf": "pdf"}


def document_records(
    name: str,
    kind: str,
    chunks: Iterable[bytes],
    options: ReadOptions,
    meter: ReadMeter,
    charset: str | None = None,
) -> Iterator[Record]:
    """`charset` is what a web server said of a page."""
    if options.parser and kind != "xlsx":
        raise BadFileError(Reason.BINARY, "it is a document, and this task needs records with fields")
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > MAX_BYTES:
            yield BadText(TOO_LARGE, len(content), f"{name}: {_OVER_THE_SIZE}")
            return
    if meter.is_skipping:
        yield BadText(Reason.EXCLUDED, 0, name)  # nobody sees it, but it lets the reader show its progress
        return
    try:
        whole = _page_in_utf8(bytes(content), charset, options) if kind == "html" else bytes(content)
        texts, left_out = options.extractor.extract(kind, whole)
    except UnreadableDocumentError as error:
        reason, advice = error.args
        yield BadText(reason, len(content), f"{name}: {advice}")
        return
    if kind == "xlsx":
        yield from _sheet_records(name, texts, options)
        return
    if options.split == "file":
        document = DocumentText(name, texts[0], left_out=left_out, stored_hash=xxh3_64_intdigest(content))
        yield options.templated(document)
        return
    for record in _text_records(name, texts[0], options):
        if left_out and isinstance(record, Text):  # the document's first text carries the count
            yield replace(record, left_out=left_out)
            left_out = 0
        else:
            yield record


def _page_in_utf8(content: bytes, charset: str | None, options: ReadOptions) -> bytes:
    """Only a page that is not UTF-8 and names no encoding is read by data.encoding."""
    if (text := decode_page(content, charset)) is not None:
        return text.encode()
    if (codec := Codec.detect(content, options)).binary:
        raise UnreadableDocumentError(BROKEN, "it is not text")
    try:
        return codec.validate("".join(codec.decode([content]))).encode()
    except BadRecordError as error:
        raise UnreadableDocumentError(BROKEN, error.advice) from None


def _text_records(name: str, text: str, options: ReadOptions) -> Iterator[Record]:
    if options.split == "file" or not text:
        yield options.templated(Text(name, text))
    else:
        yield from plain_records(_section(name, name, text, options))


def _sheet_records(name: str, sheets: list[str], options: ReadOptions) -> Iterator[Record]:
    """A sheet without the wanted columns is bad only if no sheet has them: workbooks often hold notes."""
    failures, has_table = [], False
    earlier_lines = 0
    for number, sheet in enumerate(sheets, 1):
        place = f"{name}, sheet {number}"
        try:
            for each in table_records(_section(name, place, sheet, options), tabs=False):
                if isinstance(each, Text) and len(sheets) > 1:  # each sheet counts its own lines
                    yield _numbered(each, earlier_lines + each.location.line)
                else:
                    yield each
            has_table |= bool(sheet.strip())
        except BadFileError as error:
            failures.append(error.at(place, len(sheet)))
        earlier_lines += sheet.count("\n") + (not sheet.endswith("\n"))
    yield from (replace(each, reason=Reason.OTHER_SHEET) if has_table else each for each in failures)


def _numbered(text: Text, number: int) -> Text:
    return replace(text, location=text.location._replace(record=number))


def _section(name: str, place: str, text: str, options: ReadOptions) -> Section:
    chunks = (text[start : start + CHUNK_BYTES] for start in range(0, len(text), CHUNK_BYTES))
    return Section(name, chunks, _DECODED, options, lambda line: f"{phrases.one_line(place)}, line {line}")


def warc_records(
    name: str, chunks: Iterator[bytes], options: ReadOptions, meter: ReadMeter
) -> Iterator[Record]:
    """Yields the text of each page in a WARC file, or each text in a WET file."""
    from fastwarc.warc import ArchiveIterator, WarcRecordType

    if options.parser:
        raise BadFileError(Reason.BINARY, "it is a web archive, and this task needs records with fields")
    wanted = WarcRecordType.response | WarcRecordType.resource | WarcRecordType.conversion
    source = _WarcSource(chunks)
    try:
        pages = ArchiveIterator(
            ChunkStream(iter(source)), wanted, parse_http=False, stream_detect=False, fsspec_args=False
        )
        for number, page in enumerate(pages, 1):
            for each in _web_records(name, page, options, meter):
                yield _numbered(each, number) if isinstance(each, Text) else each
    except (OSError, ValueError) as error:
        raise source.error or _not_a_whole_warc(phrases.first_line(error)) from None
    if source.error or source.end not in (b"", _WARC_END):
        raise source.error or _not_a_whole_warc("it is cut short")


class _WarcSource:
    """Feeds FastWARC, which reports neither a file that is cut short nor the errors of what it reads from."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self.end = b""
        self.error: BaseException | None = None

    def __iter__(self) -> Iterator[bytes]:
        while True:
            try:
                chunk = next(self._chunks, None)
            except BaseException as error:
                self.error = error
                return
            if chunk is None:
                return
            self.end = (self.end + chunk[-len(_WARC_END) :])[-len(_WARC_END) :]
            yield chunk


def _not_a_whole_warc(cause: str) -> BadFileError:
    return BadFileError(Reason.DAMAGED, f"not a whole WARC file ({cause}); fetch it again")


def _web_records(name: str, record: "WarcRecord", options: ReadOptions, meter: ReadMeter) -> Iterator[Record]:
    address = record.headers.get("WARC-Target-URI")
    place = f"{name}, {phrases.excerpt(address or 'a record', 200)}"
    size = record.content_length
    if size > MAX_BYTES:
        yield BadText(TOO_LARGE, size, f"{place}: it has over {MAX_BYTES >> 20} MiB")
        return
    record.freeze()  # or an answer that cannot be decoded would end the archive
    try:
        record.parse_http(auto_decode="all")
        media = (
            (record.http_content_type or record.headers.get("Content-Type") or "").partition(";")[0].lower()
        )
        if (status := record.http_headers.status_code if record.is_http else 200) != 200:
            yield BadText(Reason.NOT_A_PAGE, size, f"{place}: the server answered {status}")
            return
        if media not in (*_WEB_KINDS, "text/plain"):
            yield BadText(Reason.BINARY, size, f"{place}: it is {media or 'of no type'}")
            return
        content = record.reader.read(MAX_BYTES + 1)
        text = content.decode(record.http_charset or "utf-8", "replace") if media == "text/plain" else None
    except (OSError, LookupError, ValueError) as error:
        yield BadText(BROKEN, size, f"{place}: {phrases.first_line(error)}")
        return
    if text is not None:
        records = _text_records(name, text, options)
    else:
        records = document_records(place, _WEB_KINDS[media], [content], options, meter, record.http_charset)
    for found in records:
        if isinstance(found, Text):
            yield replace(found, file=name, location=found.location._replace(id=address))
        else:
            yield found
