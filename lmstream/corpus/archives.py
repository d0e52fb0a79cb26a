"""Tar and zip archives, member by member, without unpacking anything."""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from lmstream.corpus.decompress import CHUNK_BYTES, ReadMeter
from lmstream.corpus.file_types import known_format
from lmstream.corpus.records import (
    BINARY,
    DAMAGED,
    DOUBTFUL,
    BadFileError,
    BadText,
    ReadOptions,
    Record,
    Text,
    too_expansive,
)
from lmstream.corpus.splits import find_surplus
from lmstream.corpus.storage import StoredFile
from lmstream.corpus.streams import stream_records

_MEMBER_KINDS = ("plain", "jsonl", "json", "csv", "tsv")
_SIDECAR_BYTES = 1 << 20
_NAMES_JUDGED = 1000  # members whose names are searched for splits
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    OverflowError,
)


def tar_records(
    name: str, chunks: Iterable[bytes], reading: ReadOptions, meter: ReadMeter
) -> Iterator[Record]:
    """In a WebDataset sample that has a plain text, the JSON beside it is only its metadata."""
    source = _ChunkStream(chunks)
    sample, has_text, sidecar, names = "", False, list[Record](), list[str]()
    try:
        with tarfile.open(fileobj=source, mode="r|") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                if not member.isreg() or _is_hidden(member.name):
                    continue
                if member.issparse():
                    yield BadText(BINARY, member.size, f"{name}/{member.name}: it is a sparse file")
                    continue
                if len(names) < _NAMES_JUDGED:
                    names.append(member.name)
                folder, _, base = member.name.rpartition("/")
                if sample != (key := f"{folder}/{base.partition('.')[0]}"):
                    yield from () if has_text else sidecar
                    sample, has_text, sidecar = key, False, []
                stream, form = tar.extractfile(member), known_format(base, reading.version)
                assert stream
                content = iter(partial(stream.read, CHUNK_BYTES), b"")
                records = _member_records(f"{name}/{member.name}", member.size, content, reading, meter)
                if form and form.kind == "json" and member.size <= _SIDECAR_BYTES:
                    held: list[Record] = []
                    for record in records:
                        if isinstance(record, BadText) and record.reason == DOUBTFUL:
                            yield record
                        else:
                            held.append(record)
                    yield from held if len(held) > 1 else ()  # metadata is a single object
                    sidecar += held if len(held) == 1 else ()
                else:
                    has_text |= bool(form and form.kind == "plain")
                    yield from records
            yield from () if has_text else sidecar
            yield from _held_out_splits(name, names)
            # tarfile takes a break or a bad header between members for the end, which is zero blocks.
            rest = tar.fileobj.read(tarfile.BLOCKSIZE)
            if len(rest) < tarfile.BLOCKSIZE or any(rest):
                raise tarfile.ReadError("it has no proper end")
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise BadFileError(DAMAGED, f"not a whole tar file ({error}); fetch it again") from None
    source.drain()  # a compressed file's checksum comes last


def zip_records(stored: StoredFile, start: int, reading: ReadOptions, meter: ReadMeter) -> Iterator[Record]:
    """Begins at the member that holds the stored byte `start`."""
    name = stored.file.name
    try:
        archive = zipfile.ZipFile(stored)
    except _ZIP_ERRORS as error:
        raise BadFileError(DAMAGED, f"not a whole zip file ({error}); fetch it again") from None
    members = sorted(archive.infolist(), key=lambda member: member.header_offset)
    if not start:
        yield from _held_out_splits(name, [member.filename for member in members[:_NAMES_JUDGED]])
    edges = [min(max(0, member.header_offset), stored.file.size - 1) for member in members]
    for member, first, after in zip(members, edges, [*edges[1:], stored.file.size], strict=False):
        if after >= start and not member.filename.endswith("/") and not _is_hidden(member.filename):
            meter.move_to(first)
            chunks = _unzipped(archive, member, first, min(member.compress_size, after - first - 1), meter)
            yield from _member_records(f"{name}/{member.filename}", member.file_size, chunks, reading, meter)


def _held_out_splits(archive: str, members: list[str]) -> Iterator[BadText]:
    names = [name.removeprefix("./") for name in members if not (name.endswith("/") or _is_hidden(name))]
    surplus = find_surplus(names, (), "data.train")
    if others := sorted(surplus.other_splits | surplus.doubtful):
        advice = f"all of its splits are read, {others[0]} too; unpack it to read only one"
        yield BadText(DOUBTFUL, 0, f"{archive}: {advice}")


def _unzipped(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, first: int, extent: int, meter: ReadMeter
) -> Iterator[bytes]:
    try:
        # zipfile bounds the output of deflate alone.
        if member.compress_type > zipfile.ZIP_DEFLATED and member.file_size > 1000 * member.compress_size + (
            1 << 20
        ):
            raise too_expansive()
        with archive.open(member) as stream:
            done = 0
            while chunk := stream.read(CHUNK_BYTES):
                meter.move_to(first + extent * done // member.file_size)
                meter.expand(len(chunk))
                done += len(chunk)
                yield chunk
    except _ZIP_ERRORS as error:
        raise BadFileError(DAMAGED, f"cannot be unzipped ({error})") from None


def _member_records(
    name: str, size: int, chunks: Iterable[bytes], reading: ReadOptions, meter: ReadMeter
) -> Iterator[Record]:
    form, counted = known_format(name, reading.version), 0
    if not form or form.kind not in _MEMBER_KINDS:
        yield BadText(BINARY, size, f"{name}: of no format that is read within an archive")
        return
    try:
        for record in stream_records(name, form, chunks, reading, meter):
            counted += len(record.content) if isinstance(record, Text) else 0
            yield record
    except BadFileError as error:
        if error.reason != BINARY and reading.version < 2:
            yield error.at(name, 0)
        else:
            is_lost = form.compression and error.taints and not counted
            yield replace(error.at(name, max(0, size - counted)), stored=size if is_lost else 0)


def _is_hidden(member: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) and part not in (".", "..") for part in member.split("/"))


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._held = memoryview(b"")

    def read(self, size: int = -1) -> bytes:
        while not self._held and (chunk := next(self._chunks, None)) is not None:
            self._held = memoryview(chunk)
        data, self._held = self._held[:size], self._held[size:]
        return bytes(data)

    def drain(self) -> None:
        for _ in self._chunks:
            pass
