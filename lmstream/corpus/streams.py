"""The records of a stream of bytes, read from its start."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from lmstream import phrases
from lmstream.corpus import lfs
from lmstream.corpus.csv_files import table_records
from lmstream.corpus.decoding import HEAD_BYTES, Codec
from lmstream.corpus.decompress import ReadMeter, decompressed
from lmstream.corpus.file_types import Format
from lmstream.corpus.json_files import json_records
from lmstream.corpus.plain_text import Stretch, line_examples, plain_records
from lmstream.corpus.records import BINARY, DAMAGED, BadFileError, ReadOptions, Record


def binary() -> BadFileError:
    return BadFileError(BINARY, "it is not text; if it is UTF-16, set data.encoding")


def stream_records(
    name: str, form: Format, stored: Iterable[bytes], reading: ReadOptions, meter: ReadMeter
) -> Iterator[Record]:
    chunks, head = decompressed(stored, form.compression, meter), b""
    try:
        while len(head) < HEAD_BYTES and (chunk := next(chunks, None)) is not None:
            head += chunk
    except BadFileError as error:
        if error.taints:
            raise
        chunks = _failing(error)  # what came before the break is still good
    if reading.version >= 2 and lfs.size_pointed_to(head) is not None:
        raise BadFileError(DAMAGED, f"it is only a git-lfs pointer; {lfs.REMEDY}")
    codec = Codec.detect(head, reading)
    if form.kind == "plain" and codec.binary:
        raise binary()
    yield from codec.doubts(name)
    if form.kind == "plain" and reading.parser and "\t" in codec.view(head).lstrip().partition("\n")[0]:
        form = form._replace(kind="tsv")  # as MRPC comes
    if form.kind in ("csv", "tsv") and re.match("[^\n]*?\r[^\n]", codec.view(head[:HEAD_BYTES])):
        codec = replace(codec, bare_returns=True)  # its cells may still hold line feeds
    shown = phrases.one_line(name)
    stretch = Stretch(
        name, codec.decode(chain([head], chunks)), codec, reading, lambda line: f"{shown}, line {line}"
    )
    if form.kind == "plain":
        yield from line_examples(stretch, reading.parser) if reading.parser else plain_records(stretch)
    elif form.kind in ("csv", "tsv"):
        yield from table_records(stretch, tabs=form.kind == "tsv")
    else:
        yield from json_records(stretch, next(codec.decode([head[:HEAD_BYTES]])))


def _failing(error: BadFileError) -> Iterator[bytes]:
    yield b""
    raise error
