"""Reads tar and zip archives one member at a time, without unpacking them to disk."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from lmstream.base import phrases
from lmstream.base.config.conditions import is_excluded
from lmstream.base.progress import ProgressCallback
from lmstream.data.documents.kinds import EXTRACTORS
from lmstream.data.files.file_types import format_of, known_format
from lmstream.data.files.left_out import NOT_SOURCE
from lmstream.data.files.source_names import (
    PROGRAM_ENDINGS,
    PROJECT_SIGNS,
    RULE_FILES,
    WEB_ENDINGS,
    ending_of,
    is_source_file,
)
from lmstream.data.files.source_trees import MAX_RULE_BYTES, SourceTrees
from lmstream.data.files.splits import find_extra_files, may_be_other_split, splits_named_in
from lmstream.data.files.storage import StoredFile
from lmstream.data.formats.decompress import (
    CHUNK_BYTES,
    ChunkStream,
    ReadMeter,
    unpacked_chunks,
)
from lmstream.data.formats.streams import stream_records
from lmstream.data.texts.records import (
    BadFileError,
    BadText,
    ReadOptions,
    Reason,
    Record,
    Text,
    expands_too_much,
)

_MEMBER_KINDS = ("plain", "jsonl", "json", "csv", "tsv", "warc", *EXTRACTORS)
_SIDECAR_BYTES = 1 << 20
_MAX_OUTSIDE_SPLITS = 1000  # a tar with so many members that name no split is listed no further
# Whether a tar holds source code is told from its first members and bytes.
_MEMBERS_SURVEYED, _BYTES_SURVEYED = 100_000, 1 << 29
_TAR_ERRORS = (tarfile.TarError, ValueError, RecursionError)
_DECOMPRESSION_ERRORS = (zlib.error, lzma.LZMAError, OSError, EOFError)
_ZIP_ERRORS = (zipfile.BadZipFile, *_DECOMPRESSION_ERRORS, RuntimeError, ValueError, OverflowError)


def tar_records(
    name: str,
    chunks: Iterator[bytes],
    names: Iterator[str],
    find_trees: Callable[[], SourceTrees],
    options: ReadOptions,
    meter: ReadMeter,
) -> Iterator[Record]:
    """Yields each member's records. A WebDataset sample's JSON is skipped if the sample has plain text.

    `names` takes a second pass, so it is drawn on only once a member may be of another split. So does
    `find_trees`, which waits for the first member that hints at code.
    """
    trees: SourceTrees | None = None
    sample, has_text, sidecar = "", False, list[Record]()
    other_splits = cache(partial(_other_splits, names, options))
    try:
        with tarfile.open(fileobj=ChunkStream(chunks), mode="r|") as tar:
            for member in _files(tar):
                if trees is None and options.finds_code and _hints_at_code(member.name):
                    trees = find_trees()
                if _is_hidden(member.name):
                    continue
                if member.issparse():
                    yield BadText(Reason.BINARY, member.size, f"{name}/{member.name}: it is a sparse file")
                    continue
                if trees and _path_of(member.name) in trees:
                    content = _content_of(tar, member)
                    yield from _member_records(name, member.name, member.size, content, options, meter, trees)
                    continue
                if may_be_other_split(member.name, options.setting) and member.name in other_splits():
                    yield _in_another_split(name, member.name, member.size)
                    continue
                folder, _, base = member.name.rpartition("/")
                if sample != (key := f"{folder}/{base.partition('.')[0]}"):
                    yield from () if has_text else sidecar
                    sample, has_text, sidecar = key, False, []
                content, fmt = _content_of(tar, member), known_format(base)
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
            # tarfile also stops silently at a truncated or bad header. A real end is blocks of zeros.
            rest = tar.fileobj.read(tarfile.BLOCKSIZE)
            if len(rest) < tarfile.BLOCKSIZE or any(rest):
                raise tarfile.ReadError("it has no proper end")
    except _TAR_ERRORS as error:
        raise BadFileError(Reason.DAMAGED, f"not a whole tar file ({error}); fetch it again") from None
    for _ in chunks:  # read to the end, where a compressed file has its checksum
        pass


def tar_names(stored: StoredFile, on_progress: ProgressCallback) -> Iterator[str]:
    """Yields the members' names, up to any damage, which `tar_records` reports."""
    activity = f"looking for splits in {phrases.one_line(stored.file.name)}"
    outside_splits = 0
    stream = ChunkStream(unpacked_chunks(stored, partial(on_progress, activity)))
    with suppress(BadFileError, *_TAR_ERRORS), tarfile.open(fileobj=stream, mode="r|") as tar:
        for name in (member.name for member in _files(tar) if not _is_hidden(member.name)):
            yield name
            outside_splits += not splits_named_in(name)
            if outside_splits == _MAX_OUTSIDE_SPLITS:
                return


def tar_trees(stored: StoredFile, on_progress: ProgressCallback) -> SourceTrees:
    """Finds the source code among the members, up to any damage, which `tar_records` reports."""
    activity = f"looking for source code in {phrases.one_line(stored.file.name)}"
    sizes: dict[str, int] = {}
    rules: dict[str, bytes] = {}
    stream = ChunkStream(unpacked_chunks(stored, partial(on_progress, activity)))
    with suppress(BadFileError, *_TAR_ERRORS), tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in _files(tar):
            sizes[member.name] = member.size
            if len(sizes) == _MEMBERS_SURVEYED or member.offset_data + member.size > _BYTES_SURVEYED:
                break
            if member.name.rpartition("/")[2] in RULE_FILES and (file := tar.extractfile(member)):
                rules[member.name] = file.read(MAX_RULE_BYTES)
    return _source_trees(sizes, lambda member: rules.get(member, b""))


def _zip_trees(archive: zipfile.ZipFile) -> SourceTrees:
    def read(member: str) -> bytes:
        with suppress(*_ZIP_ERRORS), archive.open(member) as file:
            if archive.getinfo(member).compress_type <= zipfile.ZIP_DEFLATED:  # see `_unzipped`
                return file.read(MAX_RULE_BYTES)
        return b""

    files = (member for member in archive.infolist() if not member.filename.endswith("/"))
    return _source_trees({member.filename: member.file_size for member in files}, read)


def _source_trees(sizes: dict[str, int], read: Callable[[str], bytes]) -> SourceTrees:
    visible = {_path_of(member): size for member, size in sizes.items() if not _is_hidden(member)}
    hidden = {_path_of(member): member for member in sizes if _is_hidden(member)}
    return SourceTrees(visible, hidden, lambda path: read(hidden[path]))


def _hints_at_code(member: str) -> bool:
    """Not every source file does: a WebDataset's samples may each have one in XML or YAML."""
    name = member.rpartition("/")[2]
    is_program = ending_of(name) in PROGRAM_ENDINGS or ending_of(name) in WEB_ENDINGS
    return is_program or name in PROJECT_SIGNS or "/.git" in f"/{member}"


def _path_of(member: str) -> str:
    return member.removeprefix("./").lstrip("/")


def _content_of(tar: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    stream = tar.extractfile(member)
    assert stream
    return iter(partial(stream.read, CHUNK_BYTES), b"")


def _files(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # or tarfile keeps every header
        if member.isreg():
            yield member


def zip_records(stored: StoredFile, start: int, options: ReadOptions, meter: ReadMeter) -> Iterator[Record]:
    """Yields each member's records, beginning with the member that holds byte `start` of the archive."""
    name = stored.file.name
    try:
        archive = zipfile.ZipFile(stored)
    except _ZIP_ERRORS as error:
        raise BadFileError(Reason.DAMAGED, f"not a whole zip file ({error}); fetch it again") from None
    members = sorted(archive.infolist(), key=lambda member: member.header_offset)
    visible = {each for each in archive.namelist() if not (each.endswith("/") or _is_hidden(each))}
    trees = _zip_trees(archive) if options.finds_code and any(map(is_source_file, visible)) else None
    of_code = {each for each in visible if _path_of(each) in trees} if trees else set()
    other_splits = _other_splits(visible - of_code, options)
    offsets = [min(max(0, member.header_offset), stored.file.size - 1) for member in members]
    for member, first, after in zip(members, offsets, [*offsets[1:], stored.file.size], strict=False):
        if after >= start and member.filename in visible:
            meter.move_to(first)
            if member.filename in other_splits:
                yield _in_another_split(name, member.filename, member.file_size)
                continue
            chunks = _unzipped(archive, member, first, min(member.compress_size, after - first - 1), meter)
            within = trees if member.filename in of_code else None
            yield from _member_records(
                name, member.filename, member.file_size, chunks, options, meter, within
            )


def _other_splits(members: Iterable[str], options: ReadOptions) -> set[str]:
    """The members that would be left out as another split if the archive were a folder."""
    by_path = {member.removeprefix("./"): member for member in members}
    return {by_path[path] for path in find_extra_files(list(by_path), (), options.setting).other_splits}


def _in_another_split(archive: str, member: str, size: int) -> BadText:
    return BadText(Reason.OTHER_SPLIT, size, f"{archive}/{member}: unpack the archive to read this split")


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
    archive: str,
    member: str,
    size: int,
    chunks: Iterable[bytes],
    options: ReadOptions,
    meter: ReadMeter,
    trees: SourceTrees | None = None,
) -> Iterator[Record]:
    """`trees` are given for a member that lies in one of them."""
    name, patterns = f"{archive}/{member}", options.selection.exclude if options.selection else ()
    fmt, counted = known_format(name), 0
    if is_excluded(name, patterns) or is_excluded(member.removeprefix("./"), patterns):
        yield BadText(Reason.EXCLUDED, size, f"{name}: its name matches")
        return
    if trees and (reason := trees.reason_for(_path_of(member))) in NOT_SOURCE:
        yield BadText(str(reason), size, f"{name}: it is {reason}; unpack the archive to name it")
        return
    if trees and is_source_file(member):
        fmt = format_of(name)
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
