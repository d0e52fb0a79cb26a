"""The same texts in every format that lmstream reads, written by each format's own library."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import zstandard

Texts = Sequence[str]


def json_lines(texts: Texts) -> str:
    return "".join(
        json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(texts)
    )


def json_array(texts: Texts) -> str:
    return json.dumps([{"id": n, "text": text} for n, text in enumerate(texts)], ensure_ascii=False, indent=1)


def table(texts: Texts, delimiter: str = ",") -> str:
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    return stream.getvalue()


def parquet(texts: Texts) -> bytes:
    stream = io.BytesIO()
    pyarrow.parquet.write_table(_columns(texts), stream, row_group_size=3)
    return stream.getvalue()


def arrow(texts: Texts, indexed: bool = True) -> bytes:
    stream, columns = io.BytesIO(), _columns(texts)
    with (pyarrow.ipc.new_file if indexed else pyarrow.ipc.new_stream)(stream, columns.schema) as writer:
        writer.write_table(columns, max_chunksize=3)
    return stream.getvalue()


def tar_of(members: Mapping[str, bytes]) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return stream.getvalue()


def zip_of(members: Mapping[str, bytes]) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return stream.getvalue()


def webdataset(texts: Texts) -> bytes:
    members: dict[str, bytes] = {}
    for number, text in enumerate(texts):
        members |= {f"{number:04d}.json": b'{"url": "metadata"}', f"{number:04d}.txt": text.encode()}
    return tar_of(members)


def _columns(texts: Texts) -> pyarrow.Table:
    return pyarrow.table({"id": list(range(len(texts))), "text": pyarrow.array(texts, pyarrow.string())})


TEXT_FORMATS: dict[str, Callable[[Texts], str]] = {
    "a.jsonl": json_lines,
    "lines.json": json_lines,
    "a.json": json_array,
    "array.jsonl": json_array,
    "a.csv": table,
    "semicolons.CSV": partial(table, delimiter=";"),
    "a.tsv": partial(table, delimiter="\t"),
}
BINARY_FORMATS: dict[str, Callable[[Texts], bytes]] = {
    "a.parquet": parquet,
    "a.arrow": arrow,
    "stream.arrow": partial(arrow, indexed=False),
    "a.tar": webdataset,
    "files.zip": lambda texts: zip_of({f"in/{n:04d}.txt": text.encode() for n, text in enumerate(texts)}),
    "lines.zip": lambda texts: zip_of({"a.jsonl": json_lines(texts).encode()}),
}
COMPRESSIONS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": partial(gzip.compress, mtime=0),
    ".zst": zstandard.compress,
    ".xz": partial(lzma.compress, preset=0),
    ".bz2": bz2.compress,
}
NAMES = [
    *TEXT_FORMATS,
    *BINARY_FORMATS,
    *(name + ending for name in ("a.jsonl", "a.json", "a.csv", "a.tar") for ending in COMPRESSIONS),
]


def write(name: str, texts: Texts) -> bytes:
    stem, dot, ending = name.rpartition(".")
    if compress := COMPRESSIONS.get(dot + ending):
        return compress(write(stem, texts))
    return TEXT_FORMATS[name](texts).encode() if name in TEXT_FORMATS else BINARY_FORMATS[name](texts)
