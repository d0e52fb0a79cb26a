"""What a file's name says about its format."""

from typing import NamedTuple

COMPRESSIONS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd", "xz": "xz", "bz2": "bzip2"}
_KINDS = {
    **dict.fromkeys(["", "txt", "text", "md", "markdown", "rst", "raw", "tex", "org", "tokens"], "plain"),
    **dict.fromkeys(["jsonl", "ndjson", "jsonlines"], "jsonl"),
    **dict.fromkeys(["tsv", "tab"], "tsv"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "feather"], "arrow"),
    **{ending: ending for ending in ("json", "csv", "tar", "zip")},
}
_INDEXED = ("parquet", "arrow", "zip")
# What `datasets` and `transformers` put beside their data.
_NOT_CORPUS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
PORTABLE_ENDING = ".tokens.tar"


class Format(NamedTuple):
    kind: str
    compression: str | None = None

    @property
    def is_sequential(self) -> bool:
        """Whether the pieces of a large file are best read in order."""
        return bool(self.compression) or self.kind in ("json", "csv", "tsv", "tar", "zip")


def known_format(name: str) -> Format | None:
    base = name.rpartition("/")[2].lower()
    stem, _, ending = base.replace(".tgz", ".tar.gz").rpartition(".")
    compression = COMPRESSIONS.get(ending) if stem else None
    if compression:
        stem, _, ending = stem.rpartition(".")
    kind = "portable" if base.endswith(PORTABLE_ENDING) else _KINDS.get(ending if stem else "")
    if kind is None and "?" in base:  # a signed URL
        return known_format(base.partition("?")[0])
    if kind is None or base in _NOT_CORPUS or (compression and kind in _INDEXED):
        return None
    return Format(kind, compression)


def format_of(name: str) -> Format:
    """A file that the user names outright is plain text, if its name says nothing else."""
    plain = name.partition("?")[0] if "://" in name else name
    if plain.rpartition("/")[2].lower() in _NOT_CORPUS:
        return Format("json")
    return known_format(plain) or Format("plain", COMPRESSIONS.get(plain.rpartition(".")[2].lower()))
