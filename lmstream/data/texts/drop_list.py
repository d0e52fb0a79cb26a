"""The list of texts and paragraphs that `lmstream dedup` writes and data.drop applies.

It is a line of JSON, and then lines for a person, which `drop_file.py` parses. A run works from a *table* of
it, with a sorted line for each id: 16 hexadecimal digits, and a letter for the reason. Those lines have one
length, so a run can search them without reading them. A long list's table is kept in an index beside it. In
formats 1 and 2, the list itself was the table.
"""

import hashlib
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmstream.base import atomic, migrations, phrases
from lmstream.base.disk import mount_errors_explained
from lmstream.base.errors import InputError
from lmstream.base.formats import DROP_LIST_FORMAT, to_json
from lmstream.data.documents.kinds import library_versions
from lmstream.data.files.storage import CorpusFile
from lmstream.data.texts import drop_file
from lmstream.data.texts.drop_file import Copy, Place, Repeat, as_listed, leading_folders, with_archives
from lmstream.data.texts.file_places import FilePlaces
from lmstream.data.texts.paragraphs import Paragraphs
from lmstream.data.texts.records import DocumentText, Example, Reason, Text

INDEXED_FROM = 4 << 20  # bytes; a shorter list is parsed in a fraction of a second
_REASONS = {ord("e"): Reason.EXACT_COPY, ord("n"): Reason.NEAR_COPY, ord("v"): Reason.IN_EVAL}
_LETTERS = {drop_file.EXACT: "e", drop_file.NEAR: "n", drop_file.OVERLAP: "v"}
_REPEATED = "p"
_KEPT_COPY = "k"  # its id is the exclusive or of a paragraph's key and the id of the text that keeps it
_LINE = np.dtype("S19")
_TABLE_LINE = re.compile("[0-9a-f]{16} [env]")
_HEADER = re.compile(r'\{\s*"format"')
_LAST_TABLE_FORMAT = 2
_LONGEST_HEADER = 1 << 20
_FILES_REMEMBERED = 64  # the sources of a mix are read side by side
_IDS_COMPARED = 1000
_REMEDY = "make it with `lmstream dedup`, from the same settings"

Hashes = NDArray[np.uint64]
_Header = dict[str, Any]


def text_ids(
    source: str, span_start: int, texts: Sequence[Text], documents_by_bytes: bool = True
) -> tuple[list[int], list[int]]:
    """Returns the id of each text of one span, and the hash of its content.

    An id stands for a content in a place. It does not depend on the span's other texts.
    A whole document's content is its stored bytes, so its id outlasts a change in what is extracted.
    """
    ids, hashes, seen = [], [], dict[tuple[str, int], int]()
    for text in texts:
        hashes.append(content := xxh3_64_intdigest(_identity(text).encode(errors="surrogatepass")))
        if documents_by_bytes and isinstance(text, DocumentText):
            content = text.stored_hash
        number = seen[text.file, content] = seen.get((text.file, content), 0) + 1
        place = f"{source}\0{text.file}\0{span_start}\0{number}"
        ids.append(xxh3_64_intdigest(place.encode(errors="surrogatepass"), content))
    return ids, hashes


def _identity(text: Text) -> str:
    """Two examples are copies only if their labels, questions or roles are equal too."""
    if not isinstance(text, Example):
        return text.content
    names = (each.name for each in fields(text) if each.compare)
    values = [getattr(text, name) for name in names if name not in ("file", "place", "id")]
    return json.dumps(values, default=str, ensure_ascii=False)


def listing_digest(files: Iterable[CorpusFile]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(f"{file.name}\0{file.size}\0"))
    return digest.hexdigest()[:16]


class Verdict(NamedTuple):
    """Why a text is dropped, or else the lines of its repeated paragraphs, from 0."""

    reason: str | None
    paragraphs: list[range]


@dataclass(frozen=True)
class DropList:
    """An open list. Its `settings` decided what a text is, and `sources` has a digest of each listing.

    A list that is written by hand has neither.
    """

    path: Path
    digest: str  # of what it drops
    settings: Mapping[str, Any]
    sources: Mapping[str, str]
    lines: NDArray[Any]
    extraction: Mapping[str, str] | None  # the versions of what read the documents, if the list says
    documents_by_bytes: bool  # format 1 knew a document by its text
    has_paragraphs: bool
    places: Mapping[str, Sequence[Place]]  # by the name of the file, as it is written
    _last_places: dict[tuple[str, str], FilePlaces] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def open(cls, name: str) -> Self:
        try:
            with mount_errors_explained(name), Path(name).open("rb") as file:
                header, lines = _stored_table(file) or _indexed_table(file, Path(name))
            if header["format"] > DROP_LIST_FORMAT:
                raise _too_new(name)
            places = defaultdict(list)
            for each in header.get("places", ()):
                places[each[0]].append(Place(*each))
            return cls(
                Path(name),
                header["digest"],
                migrations.without_retired(dict(header["settings"])),
                dict(header["sources"]),
                lines,
                header.get("extraction"),
                header["format"] > 1,
                header.get("has_paragraphs", False),
                dict(places),
            )
        except OSError as error:
            raise InputError(f"data.drop: cannot read {name}: {error.strerror}", _REMEDY) from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise InputError(f"data.drop: {name} is not a whole list of texts to drop", _REMEDY) from None

    @property
    def may_miss_documents(self) -> bool:
        """Whether it knows documents, or their paragraphs or lines, by a text that may have changed since."""
        has_lasting_ids = self.documents_by_bytes and self.settings.get("data.split") == "file"
        return bool(self.sources) and not has_lasting_ids and self.extraction != library_versions()

    def check_fits(self, settings: Mapping[str, Any], source: str) -> None:
        differing = [key for key, value in self.settings.items() if settings.get(key) != value]
        if differing or (self.sources and source not in self.sources):
            cause = f"another {differing[0]}" if differing else f"no source named {source}"
            raise InputError(
                f"data.drop: {self.path} was made with {cause}, so it would drop the wrong texts", _REMEDY
            )

    def check_places(self, listings: Sequence[tuple[str, Iterable[str]]]) -> list[str]:
        """Takes the root and the names of each source. Returns a warning if the list names other files."""
        if not self.places:
            return []
        known = {(root, as_listed(name)) for root, names in listings for name in names}
        roots = {root for root, _ in listings}
        unknown = []
        for written in self.places:
            found = sorted(f"{root}/{name}" for root in roots for name in _meanings(written, root, known))
            if len(found) > 1:
                raise InputError(
                    f"data.drop: {written} in {self.path} may be {' or '.join(found)}",
                    "write more of its folders before it",
                )
            unknown += [] if found else [written]
        warning = f"{self.path} names files that data.train does not have: {phrases.listing(unknown)}"
        return [warning] if unknown else []

    def places_in(self, root: str, file: str) -> FilePlaces:
        if (found := self._last_places.get((root, file))) is None:
            shown = as_listed(file)
            places = [
                place
                for folders in leading_folders(root)
                for name in with_archives(shown)
                for place in self.places.get(folders + name, ())
                if name == shown or place == Place(place.file)
            ]
            if len(self._last_places) >= _FILES_REMEMBERED:
                self._last_places.clear()
            self._last_places[root, file] = found = FilePlaces(places)
        return found

    def parts_by_file(self, root: str) -> dict[str, set[Place]]:
        """The places that name less than a whole file, by each name that this file may have in the root."""
        found = defaultdict[str, set[Place]](set)
        for written, places in self.places.items():
            for name in _names_within(root, written):
                for file in with_archives(name):
                    found[file].update(each for each in places if file != name or each != Place(written))
        return dict(found)

    def lacks_all_of(self, other: "DropList") -> bool:
        """Whether the other has entries, and this has none of its places or of a sample of its ids."""
        if any(not set(own).isdisjoint(other.places.get(name, ())) for name, own in self.places.items()):
            return False
        if not (len(self.lines) and len(other.lines)):
            return bool(other.places or len(other.lines))
        sample = np.array([int(line[:16], 16) for line in other.lines[:_IDS_COMPARED]], np.uint64)
        return not self._letters(sample).any()

    def verdicts(self, source: str, span_start: int, texts: Sequence[Text]) -> list[Verdict]:
        """For each text of one span."""
        if not (texts and len(self.lines)):
            return [Verdict(None, []) for _ in texts]
        ids = np.array(text_ids(source, span_start, texts, self.documents_by_bytes)[0], np.uint64)
        found = [Verdict(_REASONS.get(letter), []) for letter in self._letters(ids).tolist()]
        if self.has_paragraphs and not isinstance(texts[0], Example):
            keys, owners, firsts, stops, _ = Paragraphs.of([text.content for text in texts])
            rows = np.flatnonzero(self._letters(keys) == ord(_REPEATED))
            for row in rows[self._letters(keys[rows] ^ ids[owners[rows]]) != ord(_KEPT_COPY)]:
                found[owners[row]].paragraphs.append(range(firsts[row], stops[row]))
        return found

    def _letters(self, ids: Hashes) -> NDArray[np.uint8]:
        """The code of each id's letter in the table, or 0."""
        keys = np.frombuffer(ids.astype(">u8").tobytes().hex().encode(), "S16")
        rows = np.searchsorted(self.lines, keys.astype(_LINE)).clip(max=len(self.lines) - 1)
        found = np.asarray(self.lines[rows])
        return np.where(found.astype("S16") == keys, found.view(np.uint8)[17 :: _LINE.itemsize], 0)


def write_drop_list(path: Path, header: Mapping[str, Any], entries: Iterable[str]) -> None:
    """Keeps what a person has added to an earlier list at `path`. See `is_edited` for other changes."""

    def first_line(checksum: int) -> str:
        return f"{to_json({'format': DROP_LIST_FORMAT, **header, 'checksum': f'{checksum:016x}'})}\n"

    with (
        atomic.new_file(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as file,
    ):
        file.write(first_line(0) + drop_file.HELP)
        if path.exists():
            with path.open("rb") as earlier:
                file.writelines(f"{line}\n" for _, line in _lines_of(earlier) if _is_by_hand(line))
        checksum = 0
        for entry in entries:
            file.write(entry)
            checksum = _with_entry(checksum, entry.strip())
        file.seek(0)
        file.write(first_line(checksum))
    _index_of(path).unlink(missing_ok=True)
    DropList.open(str(path))  # writes the index, which a run would otherwise wait for


def is_edited(path: Path) -> bool:
    """Whether a person has deleted, changed or added any line of the kind that `dedup` writes."""
    header: _Header = {}
    checksum = 0
    table_lines = 0
    with path.open("rb") as file:
        for _, line in _lines_of(file):
            if _HEADER.match(line):
                header = json.loads(line)
            elif drop_file.is_from_dedup(line):
                checksum = _with_entry(checksum, line)
            elif _TABLE_LINE.fullmatch(line):
                table_lines += 1
    return (f"{checksum:016x}", table_lines) != (header.get("checksum", "0" * 16), header.get("texts", 0))


def _with_entry(checksum: int, line: str) -> int:
    """The order of the lines does not count, so a list may be sorted."""
    return (checksum + xxh3_64_intdigest(line.encode(errors="surrogateescape"))) % (1 << 64)


def _is_by_hand(line: str) -> bool:
    is_entry = drop_file.is_from_dedup(line) or _TABLE_LINE.fullmatch(line)
    return not (is_entry or _HEADER.match(line) or line in drop_file.HELP.split("\n"))


def _meanings(written: str, root: str, known: Collection[tuple[str, str]]) -> Iterator[str]:
    """The files of one source that a name may stand for. It may be that of an archive's member."""
    for name in _names_within(root, written):
        if any((root, each) in known for each in with_archives(name)):
            yield name


def _names_within(root: str, written: str) -> list[str]:
    return [written.removeprefix(each) for each in leading_folders(root) if written.startswith(each)]


def _too_new(name: str) -> InputError:
    return InputError(f"data.drop: {name} comes from a later lmstream", "upgrade lmstream")


def _index_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.index")


def _stored_table(file: BinaryIO, longest: int = _LONGEST_HEADER) -> tuple[_Header, NDArray[Any]] | None:
    """None unless the file is a header and a whole table."""
    with suppress(ValueError, KeyError, TypeError):
        header = json.loads(first := file.readline(longest))
        if os.fstat(file.fileno()).st_size == len(first) + _LINE.itemsize * header["texts"]:
            return header, np.memmap(file, _LINE, "r", len(first)) if header["texts"] else np.zeros(0, _LINE)
    return None


def _indexed_table(file: BinaryIO, path: Path) -> tuple[_Header, NDArray[Any]]:
    status = os.fstat(file.fileno())
    if status.st_size < INDEXED_FROM:
        return _parsed_table(file, path)
    version = [status.st_size, status.st_mtime_ns]
    with suppress(OSError), _index_of(path).open("rb") as index:
        if (stored := _stored_table(index, -1)) and stored[0].get("index_of") == version:
            return stored
    header, lines = _parsed_table(file, path)
    # Where the folder is read-only, each start parses the list.
    with suppress(OSError), atomic.new_file(_index_of(path)) as temporary, temporary.open("wb") as new:
        new.write(f"{to_json(header | {'index_of': version})}\n".encode())
        new.write(lines.data)
    return header, lines


def _parsed_table(file: BinaryIO, path: Path) -> tuple[_Header, NDArray[Any]]:
    header: _Header = {"format": DROP_LIST_FORMAT, "settings": {}, "sources": {}}
    table = bytearray()
    places: set[Place] = set()
    number = 0
    for number, line in _lines_of(file):
        if _HEADER.match(line):
            header = json.loads(line)
            if header["format"] > DROP_LIST_FORMAT:
                raise _too_new(str(path))
        elif _TABLE_LINE.fullmatch(line):
            table += f"{line}\n".encode()
        elif not line.startswith("#"):
            try:
                entry = drop_file.parse_line(line)
            except ValueError as error:
                cause = f"data.drop: {path} is not a whole list of texts to drop: line {number:,} is no entry"
                raise InputError(cause, str(error)) from None
            if isinstance(entry, Place):
                places.add(entry)
            else:
                table += _table_lines(entry).encode()
    if not number:
        raise InputError(f"data.drop: {path} is empty", f"{_REMEDY}, or leave data.drop out")
    lines = np.frombuffer(table, _LINE)
    if header["format"] <= _LAST_TABLE_FORMAT and len(lines) < header["texts"]:
        raise ValueError
    lines.sort()
    digest = hashlib.sha256(table)
    digest.update(ascii(sorted(places)).encode() if places else b"")
    own = {"texts": len(lines), "digest": digest.hexdigest()[:16], "places": sorted(places)}
    return header | own | {"has_paragraphs": _REPEATED.encode() in table}, lines


def _table_lines(entry: Copy | Repeat) -> str:
    if isinstance(entry, Copy):
        return f"{entry.id} {_LETTERS[entry.reason]}\n"
    lines = [f"{key} {_REPEATED}\n" for key in entry.keys]
    if entry.kept_in:
        lines += [f"{int(key, 16) ^ int(entry.kept_in, 16):016x} {_KEPT_COPY}\n" for key in entry.keys]
    return "".join(lines)


def _lines_of(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not empty, stripped, with their numbers. It closes the file."""
    file.seek(0)
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:
        yield from ((number, line) for number, line in enumerate(map(str.strip, text), 1) if line)
