"""Reads the records of a file from its start, decompressing and decoding on the way."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from lmstream.base import lfs, phrases
from lmstream.data.files.file_types import Format
from lmstream.data.formats.csv_files import table_records
from lmstream.data.formats.decoding import HEAD_BYTES, Codec
from lmstream.data.formats.decompress import ReadMeter, decompressed
from lmstream.data.formats.documents import document_records, warc_records
from lmstream.data.formats.json_files import json_records
from lmstream.data.formats.plain_text import Section, plain_records
from lmstream.data.formats.source_code import check_source_file, forgiving_encoding
from lmstream.data.texts.records import BadFileError, ReadOptions, Reason, Record


def stream_records(
    name: str, fmt: Format, stored: Iterable[bytes], options: ReadOptions, meter: ReadMeter
) -> Iterator[Record]:
    chunks, head = decompressed(stored, fmt.compression, meter), b""
    try:
        while len(head) < HEAD_BYTES and (chunk := next(chunks, None)) is not None:
            head += chunk
    except BadFileError as error:
        if error.discard:
            raise
        chunks = _raise_when_read(error)  # the text before the damage is still good
    if lfs.size_pointed_to(head) is not None:
        raise BadFileError(Reason.DAMAGED, f"it is only a git-lfs pointer; {lfs.REMEDY}")
    if fmt.kind == "warc":
        yield from warc_records(name, chain([head], chunks), options, meter)
        return
    if fmt.is_document:
        yield from document_records(name, fmt.kind, chain([head], chunks), options, meter)
        return
    codec = Codec.detect(head, options)
    codec.check_is_text(fmt.kind)
    if is_screened := options.is_screened(name):
        check_source_file(name, head, codec, options)
    if fmt.kind == "plain" and options.parser and "\t" in codec.view(head).lstrip().partition("\n")[0]:
        fmt = fmt._replace(kind="tsv")  # MRPC, for one, ships its tables as .txt
    if fmt.kind in ("csv", "tsv") and re.match("[^\n]*?\r[^\n]", codec.view(head[:HEAD_BYTES])):
        codec = replace(codec, cr_newlines=True)  # its cells may still hold line feeds
    shown = phrases.one_line(name)
    decoded = codec.decode(chain([head], chunks))
    section = Section(name, decoded, codec, options, lambda line: f"{shown}, line {line}")
    if fmt.kind == "plain":
        records = plain_records(section)
        yield from map(forgiving_encoding, records) if is_screened else records
    elif fmt.kind in ("csv", "tsv"):
        yield from table_records(section, tabs=fmt.kind == "tsv")
    else:
        yield from json_records(section, next(codec.decode([head[:HEAD_BYTES]])))


def _raise_when_read(error: BadFileError) -> Iterator[bytes]:
    yield b""
    raise error
