"""The list of texts that `lmstream dedup` writes and data.drop applies.

It is a line of JSON, and then a sorted line for each text: its id in 16 hexadecimal digits, and a letter
for the reason. Those lines have one length, so a run can search the file without reading it.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmstream.base import atomic, migrations
from lmstream.base.disk import mount_errors_explained
from lmstream.base.errors import InputError
from lmstream.base.formats import DROP_LIST_FORMAT, to_json
from lmstream.data.documents.kinds import library_versions
from lmstream.data.files.storage import CorpusFile
from lmstream.data.texts.records import DocumentText, Example, Reason, Text

LETTERS = {"e": Reason.EXACT_COPY, "n": Reason.NEAR_COPY, "v": Reason.IN_EVAL}
_LINE = np.dtype("S19")
_LONGEST_HEADER = 1 << 20
_REMEDY = "make it with `lmstream dedup`, from the same settings"

Hashes = NDArray[np.uint64]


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


@dataclass(frozen=True)
class DropList:
    """An open list. Its `settings` decided what a text is, and `sources` has a digest of each listing."""

    path: Path
    digest: str
    settings: Mapping[str, Any]
    sources: Mapping[str, str]
    lines: NDArray[Any]
    extraction: Mapping[str, str] | None  # the versions of what read the documents, if the list says
    documents_by_bytes: bool  # format 1 knew a document by its text

    @classmethod
    def open(cls, name: str) -> Self:
        try:
            with mount_errors_explained(name), Path(name).open("rb") as file:
                header = json.loads(first := file.readline(_LONGEST_HEADER))
                if header["format"] > DROP_LIST_FORMAT:
                    raise InputError(f"data.drop: {name} comes from a later lmstream", "upgrade lmstream")
                if os.path.getsize(name) != len(first) + _LINE.itemsize * header["texts"]:
                    raise ValueError
                lines = np.memmap(file, _LINE, "r", len(first)) if header["texts"] else np.zeros(0, _LINE)
            settings = migrations.without_retired(dict(header["settings"]))
            sources = dict(header["sources"])
            extraction = header.get("extraction")
            return cls(
                Path(name), header["digest"], settings, sources, lines, extraction, header["format"] > 1
            )
        except OSError as error:
            raise InputError(f"data.drop: cannot read {name}: {error.strerror}", _REMEDY) from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"data.drop: {name} is not a whole list of texts to drop", _REMEDY) from None

    @property
    def may_miss_documents(self) -> bool:
        """Whether it knows documents, or their paragraphs or lines, by a text that may have changed since."""
        has_lasting_ids = self.documents_by_bytes and self.settings["data.split"] == "file"
        return not has_lasting_ids and self.extraction != library_versions()

    def check_fits(self, settings: Mapping[str, Any], source: str) -> None:
        differing = [key for key, value in self.settings.items() if settings.get(key) != value]
        if differing or source not in self.sources:
            cause = f"another {differing[0]}" if differing else f"no source named {source}"
            raise InputError(
                f"data.drop: {self.path} was made with {cause}, so it would drop the wrong texts", _REMEDY
            )

    def reasons(self, source: str, span_start: int, texts: Sequence[Text]) -> list[str | None]:
        """Why each text of one span is dropped, or None."""
        ids, _ = text_ids(source, span_start, texts, self.documents_by_bytes)
        if not (ids and len(self.lines)):
            return [None] * len(ids)
        keys = [b"%016x" % each for each in ids]
        places = np.searchsorted(self.lines, np.array(keys, _LINE)).clip(max=len(self.lines) - 1)
        found = self.lines[places].tolist()
        return [
            LETTERS[chr(line[17])] if line[:16] == key else None
            for key, line in zip(keys, found, strict=True)
        ]


def write_drop_list(
    path: Path, header: Mapping[str, Any], batches: Iterable[tuple[Hashes, NDArray[np.uint8]]]
) -> None:
    """`batches` has ids in ascending order, with the code of each one's letter."""
    digest = hashlib.sha256()
    with (
        tempfile.TemporaryFile(dir=path.parent) as body,
        atomic.new_file(path) as temporary,
        temporary.open("wb") as file,
    ):
        for ids, letters in batches:
            lines = b"".join(
                b"%016x %c\n" % pair for pair in zip(ids.tolist(), letters.tolist(), strict=True)
            )
            digest.update(lines)
            body.write(lines)
        own = {
            "format": DROP_LIST_FORMAT,
            "texts": body.tell() // _LINE.itemsize,
            "digest": digest.hexdigest()[:16],
        }
        file.write(f"{to_json(own | dict(header))}\n".encode())
        body.seek(0)
        shutil.copyfileobj(body, file)
