import gzip
import random

import numpy as np
import pytest

from lmstream.base.progress import no_progress
from lmstream.data.files.plan import Plan
from lmstream.data.files.storage import CorpusFile
from lmstream.data.formats.reader import PieceReader
from lmstream.data.shard import as_shard, merge, shard_bytes, unpack_bytes
from lmstream.data.text_index import text_keys
from lmstream.data.texts.records import Location, ReadOptions, Text
from lmstream.engine.tasks.causal import causal_task, whole_texts_task
from tools import samples


def random_texts(seed):
    chance = random.Random(seed)
    lengths = chance.choices([0, 1, 3, 9, 20, 150], k=60)
    return [
        Text(f"{n % 3}.txt", "".join(chance.choices("~^|@", k=length)), location=Location(n + 1, 7, f"id{n}"))
        for n, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("width", [8, 64])
@pytest.mark.parametrize("packing", ["cut", "whole"])
def test_the_parts_of_a_text_spell_it_after_merging_and_storing(spec, packing, width):
    task = causal_task(spec, width, "pack") if packing == "cut" else whole_texts_task(spec, width)
    texts = random_texts(width)
    merged = merge([task.encoder.encode(each) for each in (texts[:25], [], texts[25:])])
    shard = as_shard(*unpack_bytes(shard_bytes("key", merged)))
    parts, tokens = shard.index.parts(), shard.arrays["tokens"]
    kept = [text for text in texts if text.content]
    assert [each[:2] for each in shard.index.texts()] == [(text.file, text.location) for text in kept]
    for number, (text, key) in enumerate(zip(kept, text_keys(kept), strict=True)):
        own = np.sort(parts[parts["text"] == number], order="offset")
        held = [each for row, at, length, *_ in own.tolist() for each in tokens[row, at : at + length]]
        assert held == [*spec.tokenizer.pretrained.encode(text.content), 0][: len(held)]
        assert shard.index.rows_holding([key]).tolist() == sorted(set(own["row"].tolist()))
    assert parts["length"].sum() == shard.counts.tokens - shard.counts.leftover_tokens


def test_equal_texts_in_other_places_have_other_keys():
    places = [("a", 1, 0), ("b", 1, 0), ("a", 2, 0), ("a", 1, 99)]
    keys = text_keys(Text(file, "same", location=Location(line, start)) for file, line, start in places)
    assert len(set(keys.tolist())) == len(places)


def lines_of_texts(folder, file, **reading):
    """The line that the reader gives each text, in pieces of 200 bytes."""
    plan = Plan([file], 200)
    reader = PieceReader(str(folder), ReadOptions(**reading), 200, no_progress)
    texts = [text for index in range(len(plan)) for text in reader.records(plan.piece(index))]
    return [
        (text.location.line + reader.lines_before(file, text.location.start), text.content) for text in texts
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.arrow", "a.csv"])
def test_a_record_knows_its_line_or_row_in_any_piece(tmp_path, name):
    texts = [f"record {number}" for number in range(1, 200)]
    size = (tmp_path / name).write_bytes(samples.write(name, texts))
    first = 2 if name == "a.csv" else 1
    assert lines_of_texts(tmp_path, CorpusFile(name, size)) == list(enumerate(texts, first))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("split", ["file", "paragraph", "line"])
def test_plain_text_knows_its_line_in_any_piece(tmp_path, split, encoding):
    lines = [f"{number} is my line" if number % 4 else "" for number in range(1, 200)]
    size = (tmp_path / "a.txt").write_bytes("\r\n".join(lines).encode(encoding))
    found = lines_of_texts(tmp_path, CorpusFile("a.txt", size), split=split)
    assert len(found) > 10
    for line, content in found:
        assert lines[line - 1].endswith(content.partition("\n")[0])
        assert lines[line : line + content.count("\n") - 1] == content.split("\n")[1:-1]


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.csv"])
def test_an_appended_text_knows_its_line_in_the_whole_file(tmp_path, name):
    old, new = b"text\n" + b"old\n" * 99, b"".join(b"%d\n" % line for line in range(101, 300))
    if name.endswith(".gz"):
        old, new = gzip.compress(old), gzip.compress(new)
    (tmp_path / name).write_bytes(old + new)
    head = len("text\nold\n") if name == "a.csv" else 0
    part = CorpusFile(name, head + len(new), followed=True, head=head, skipped=len(old) - head)
    assert lines_of_texts(tmp_path, part, split="line") == [(line, str(line)) for line in range(101, 300)]
