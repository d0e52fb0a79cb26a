"""Reads tar and zip archives one member at a time, without unpacking them to disk."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from lmstream.config.conditions import is_excluded
from lmstream.corpus.decompress import CHUNK_BYTES, ChunkStream, ReadMeter
from lmstream.corpus.file_types import known_format
from lmstream.corpus.records import BadFileError, BadText, ReadOptions, Reason, Record, Text, expands_too_much
from lmstream.corpus.splits import find_extra_files
from lmstream.corpus.storage import StoredFile
from lmstream.corpus.streams import stream_records
from lmstream.documents.kinds import EXTRACTORS

_MEMBER_KINDS = ("plain", "jsonl", "json", "csv", "tsv", "warc", *EXTRACTORS)
_SIDECAR_BYTES = 1 << 20
_MAX_NAMES_CHECKED = 1000  # how many members' names are checked for splits
_DECOMPRESSION_ERRORS = (zlib.error, lzma.LZMAError, OSError, EOFError)
_ZIP_ERRORS = (zipfile.BadZipFile, *_DECOMPRESSION_ERRORS, RuntimeError, ValueError, OverflowError)


def tar_records(
    name: str, chunks: Iterator[bytes], options: ReadOptions, meter: ReadMeter
) -> Iterator[Record]:
    """Yields each member's records. A WebDataset sample's JSON is skipped if the sample has plain text."""
    sample, has_text, sidecar, names = "", False, list[Record](), list[str]()
    try:
        with tarfile.open(fileobj=ChunkStream(chunks), mode="r|") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # or tarfile keeps every header
                if not member.isreg() or _is_hidden(member.name):
                    continue
                if member.issparse():
                    yield BadText(Reason.BINARY, member.size, f"{name}/{member.name}: it is a sparse file")
                    continue
                if len(names) < _MAX_NAMES_CHECKED:
                    names.append(member.name)
                folder, _, base = member.name.rpartition("/")
                if sample != (key := f"{folder}/{base.partition('.')[0]}"):
                    yield from () if has_text else sidecar
                    sample, has_text, sidecar = key, False, []
                stream, fmt = tar.extractfile(member), known_format(base)
                assert stream
                content = iter(partial(stream.read, CHUNK_BYTES), b"")
                records = _member_records(name, member.name, member.size, content, options, meter)
                if fmt and fmt.kind == "json" and member.size <= _SIDECAR_BYTES:
                    parsed: list[Record] = []
                    for record in records:
                        if isinstance(record, BadText) and record.reason == Reason.MAYBE_MISREAD:
                            yield record
                        else:
                            parsed.append(record)
                    yield from parsed if len(parsed) > 1 else ()  # metadata is a single object
                    sidecar += parsed if len(parsed) == 1 else ()
                else:
                    has_text |= bool(fmt and (fmt.kind == "plain" or fmt.is_document))
                    yield from records
            yield from () if has_text else sidecar
            yield from _split_warnings(name, names)
            # tarfile also stops silently at a truncated or bad header. A real end is blocks of zeros.
            rest = tar.fileobj.read(tarfile.BLOCKSIZE)
            if len(rest) < tarfile.BLOCKSIZE or any(rest):
                raise tarfile.ReadError("it has no proper end")
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise BadFileError(Reason.DAMAGED, f"not a whole tar file ({error}); fetch it again") from None
    for _ in chunks:  # read to the end, where a compressed file has its checksum
        pass


def zip_records(stored: StoredFile, start: int, options: ReadOptions, meter: ReadMeter) -> Iterator[Record]:
    """Yields each member's records, beginning with the member that holds byte `start` of the archive."""
    name = stored.file.name
    try:
        archive = zipfile.ZipFile(stored)
    except _ZIP_ERRORS as error:
        raise BadFileError(Reason.DAMAGED, f"not a whole zip file ({error}); fetch it again") from None
    members = sorted(archive.infolist(), key=lambda member: member.header_offset)
    if not start:
        yield from _split_warnings(name, [member.filename for member in members[:_MAX_NAMES_CHECKED]])
    offsets = [min(max(0, member.header_offset), stored.file.size - 1) for member in members]
    for member, first, after in zip(members, offsets, [*offsets[1:], stored.file.size], strict=False):
        if after >= start and not member.filename.endswith("/") and not _is_hidden(member.filename):
            meter.move_to(first)
            chunks = _unzipped(archive, member, first, min(member.compress_size, after - first - 1), meter)
            yield from _member_records(name, member.filename, member.file_size, chunks, options, meter)


def _split_warnings(archive: str, members: list[str]) -> Iterator[BadText]:
    names = [name.removeprefix("./") for name in members if not (name.endswith("/") or _is_hidden(name))]
    surplus = find_extra_files(names, (), "data.train")
    if others := sorted(surplus.other_splits | surplus.doubtful):
        advice = f"all of its splits are read, {others[0]} too; unpack it to read only one"
        yield BadText(Reason.MAYBE_MISREAD, 0, f"{archive}: {advice}")


def _unzipped(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, first: int, extent: int, meter: ReadMeter
) -> Iterator[bytes]:
    try:
        # zipfile limits the size of a read only for deflate, so the other methods are checked beforehand.
        is_bomb = member.file_size > 1000 * member.compress_size + (1 << 20)
        if member.compress_type > zipfile.ZIP_DEFLATED and is_bomb:
            raise expands_too_much()
        with archive.open(member) as stream:
            done = 0
            while chunk := stream.read(CHUNK_BYTES):
                meter.move_to(first + extent * done // member.file_size)
                meter.expand(len(chunk))
                done += len(chunk)
                yield chunk
    except _ZIP_ERRORS as error:
        raise BadFileError(Reason.DAMAGED, f"cannot be unzipped ({error})") from None


def _member_records(
    archive: str, member: str, size: int, chunks: Iterable[bytes], options: ReadOptions, meter: ReadMeter
) -> Iterator[Record]:
    name, patterns = f"{archive}/{member}", options.selection.exclude if options.selection else ()
    fmt, counted = known_format(name), 0
    if is_excluded(name, patterns) or is_excluded(member.removeprefix("./"), patterns):
        yield BadText(Reason.EXCLUDED, size, f"{name}: its name matches")
        return
    if not fmt or fmt.kind not in _MEMBER_KINDS:
        yield BadText(Reason.BINARY, size, f"{name}: of no format that is read within an archive")
        return
    try:
        for record in stream_records(name, fmt, chunks, options, meter):
            counted += len(record.content) if isinstance(record, Text) else 0
            yield record
    except BadFileError as error:
        is_lost = fmt.compression and error.discard and not counted
        yield replace(error.at(name, max(0, size - counted)), stored=size if is_lost else 0)


def _is_hidden(member: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) and part not in (".", "..") for part in member.split("/"))
