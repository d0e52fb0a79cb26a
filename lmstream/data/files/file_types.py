"""Tells a file's format and compression from its name."""

import re
from functools import lru_cache
from typing import NamedTuple

from lmstream.data.documents.kinds import EXTRACTORS
from lmstream.data.files.source_names import JSON_SETTINGS

COMPRESSIONS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd", "xz": "xz", "bz2": "bzip2"}
_KINDS = {
    **dict.fromkeys(["", "txt", "text", "md", "markdown", "rst", "raw", "tex", "org", "tokens"], "plain"),
    **dict.fromkeys(["jsonl", "ndjson", "jsonlines"], "jsonl"),
    **dict.fromkeys(["tsv", "tab"], "tsv"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "feather"], "arrow"),
    **{ending: ending for ending in ("json", "csv", "tar", "zip")},
    **{ending: ending for ending in EXTRACTORS},
    **dict.fromkeys(["htm", "xhtml"], "html"),
    **dict.fromkeys(["warc", "wet"], "warc"),
}
# Endings that alone show a file to be known: a shortcut for listing many. A `.json` may be metadata.
KNOWN_ENDINGS = tuple(f".{ending}" for ending in _KINDS if ending not in ("", "json"))
_INDEXED = ("parquet", "arrow", "zip")
# The metadata files that `datasets` and `transformers` save beside their data.
DATASET_DICT, DATASET_STATE = "dataset_dict.json", "state.json"
METADATA_NAMES = ("dataset_info.json", "dataset_infos.json", DATASET_DICT, DATASET_STATE)
# Text after a dot that is not a file ending, as in `2001.03`, `2001.03456v2` and `Mr. Smith`.
_NO_ENDING = re.compile(r"\d[\d_-]*(v\d+)?| .*")
_ROTATION_DATE = re.compile(r"(?<=[a-z])-\d{4}[\d-]{4,}$")  # as in logrotate's `log.jsonl-20270102`
PORTABLE_ENDING = ".tokens.tar"


class Format(NamedTuple):
    """A file's kind, such as "plain", "jsonl" or "parquet", and its compression."""

    kind: str
    compression: str | None = None

    @property
    def is_sequential(self) -> bool:
        """Whether the pieces of a large file are best read in order."""
        return bool(self.compression) or self.kind in ("json", "csv", "tsv", "tar", "zip", "warc")

    @property
    def is_document(self) -> bool:
        """Whether such a file can only be read whole, by a library."""
        return self.kind in EXTRACTORS

    @property
    def may_hold_documents(self) -> bool:
        return self.is_document or self.kind in ("tar", "zip", "warc")

    @property
    def is_appendable(self) -> bool:
        """Whether what is appended to such a file can be read without the rest of it."""
        return self.kind in ("plain", "jsonl") or (self.kind in ("csv", "tsv") and not self.compression)


def known_format(name: str) -> Format | None:
    base = name.rpartition("/")[2].lower()
    stem, _, ending = base.replace(".tgz", ".tar.gz").rpartition(".")
    compression = COMPRESSIONS.get(ending) if stem else None
    if compression:
        stem, _, ending = stem.rpartition(".")
    ending = _ROTATION_DATE.sub("", ending)
    kind = "portable" if base.endswith(PORTABLE_ENDING) else _KINDS.get(ending if stem else "")
    if kind is None and "?" in base:  # a signed URL
        return known_format(base.partition("?")[0])
    if kind is None and _NO_ENDING.fullmatch(ending):
        # `a.zip.001` and `a.csv.2` are parts of a file, which cannot be read alone.
        inner = known_format(stem)
        kind = inner.kind if inner and not inner.is_sequential and inner.kind in ("plain", "jsonl") else None
    if kind is None or base in METADATA_NAMES or (compression and kind in _INDEXED):
        return None
    return None if kind == "json" and JSON_SETTINGS.fullmatch(base) else Format(kind, compression)


@lru_cache(1 << 11)  # a piece's reader asks several times about each of its files
def format_of(name: str) -> Format:
    """Returns the format of a file that the user named. An unknown ending means plain text."""
    plain = name.partition("?")[0] if "://" in name else name
    if plain.rpartition("/")[2].lower() in METADATA_NAMES:
        return Format("json")
    return known_format(plain) or Format("plain", COMPRESSIONS.get(plain.rpartition(".")[2].lower()))
