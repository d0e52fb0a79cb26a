import gzip
import json
import os
import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmstream.data.loader import Position
from lmstream.data.source import SourcePosition
from lmstream.engine.tasks.causal import CausalEncoder
from tests.kit import builder_for, stream_of
from tools import tiny

HELD_OUT = {0: [1, 2], 5: [0]}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Every format; many windows; a stretch of pieces with no block."""
    folder = tmp_path_factory.mktemp("corpus")
    lines = "".join(json.dumps({"text": tiny.prose(60, seed)}) + "\n" for seed in range(100, 160))
    (folder / "a.txt").write_text(tiny.prose(4000, 1))
    (folder / "b.txt.gz").write_bytes(gzip.compress(tiny.prose(5000, 2).encode()))
    (folder / "c.jsonl").write_text('{"text": "short"}\n' * 1500 + lines)
    (folder / "d.jsonl.gz").write_bytes(
        gzip.compress(lines.upper().replace('"TEXT"', '"text"').replace("\\N", " ").encode())
    )
    for seed in range(200, 210):
        (folder / f"e{seed}.txt").write_text(tiny.prose(80, seed))
    return folder


@pytest.fixture(scope="module")
def builder(corpus, spec):
    return lambda cache: builder_for(
        corpus, CausalEncoder(spec, 32, "reject"), cache, piece_bytes=2000, window_pieces=3
    )


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def at(*place):
    return Position(places=(SourcePosition(*place),))


def epoch_of(stream, size, epoch=0):
    position = at(epoch)
    batches = [stream.batch_at(position, size)]
    while batches[-1].end.places[0].epoch == epoch:
        batches.append(stream.batch_at(batches[-1].end, size))
    return batches


def blocks_of(batches):
    return [block.tobytes() for batch in batches for block in batch.arrays["tokens"]]


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), size=st.integers(1, 200), epoch=st.integers(0, 3))
def test_an_epoch_shows_each_training_block_once_and_ends_on_a_whole_number(
    builder, warm_cache, seed, size, epoch
):
    with builder(warm_cache) as shards:
        everything = shards.get(range(len(shards.plan)))
        batches = epoch_of(stream_of(shards, seed, HELD_OUT), size, epoch)
    expected = [
        block.tobytes()
        for piece, shard in enumerate(everything)
        for row, block in enumerate(shard.arrays["tokens"])
        if row not in HELD_OUT.get(piece, [])
    ]
    assert Counter(blocks_of(batches)) == Counter(expected)
    assert all(len(batch.blocks) == size for batch in batches[:-1])
    assert all(before < after for before, after in pairwise([epoch] + [batch.epoch for batch in batches]))
    assert batches[-1].epoch == epoch + 1


@settings(max_examples=8)
@given(size=st.integers(5, 50), stops=st.lists(st.floats(0, 0.999), min_size=3, max_size=3))
def test_a_batch_depends_on_its_position_and_not_on_the_cache(
    builder, warm_cache, tmp_path_factory, size, stops
):
    with builder(warm_cache) as shards:
        batches = epoch_of(stream_of(shards, 0, HELD_OUT), size, 2)
    for expected in (batches[int(stop * len(batches))] for stop in stops):
        with builder(tmp_path_factory.mktemp("cold")) as shards:
            batch = stream_of(shards, 0, HELD_OUT).batch_at(expected.start, size)
        assert (batch.digest, batch.end, batch.epoch) == (expected.digest, expected.end, expected.epoch)


def test_a_cache_that_is_deleted_while_its_folder_is_made_changes_nothing(
    builder, warm_cache, tmp_path, monkeypatch
):
    def mkdir(path, *rest, real=os.mkdir):
        if path.parent.name == "shards":
            raise FileExistsError(17, "File exists", str(path))  # and is gone a moment later
        real(path, *rest)

    with builder(warm_cache) as shards:
        expected = epoch_of(stream_of(shards, 0, {}), 64)[0]
    monkeypatch.setattr(os, "mkdir", mkdir)
    with builder(tmp_path / "cache") as shards:
        assert stream_of(shards, 0, {}).batch_at(expected.start, 64).digest == expected.digest


def test_deleting_or_damaging_the_cache_changes_nothing(builder, warm_cache, tmp_path):
    with builder(warm_cache) as shards:
        expected = epoch_of(stream_of(shards, 0, {}), 64)
    with builder(tmp_path / "cache") as shards:
        stream = stream_of(shards, 0, {})
        for batch in expected:
            assert stream.batch_at(batch.start, 64).digest == batch.digest
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    shutil.copytree(warm_cache, tmp_path / "cut")
    for number, path in enumerate((tmp_path / "cut").rglob("*.tar")):
        data, place = bytearray(path.read_bytes()), number * 97 % 3000
        data[place] ^= 0x10
        path.write_bytes(data if number % 2 else data[:place])
    with builder(tmp_path / "cut") as shards:
        assert blocks_of(epoch_of(stream_of(shards, 0, {}), 64)) == blocks_of(expected)


def test_a_late_resume_reads_no_more_than_an_early_one(spec, tmp_path):
    (tmp_path / "a.txt").write_text(tiny.prose(80_000)[:400_000])
    built = []
    for window in (0, 49):
        cache, encoder = tmp_path / f"cache{window}", CausalEncoder(spec, 32, "reject")
        with builder_for(tmp_path / "a.txt", encoder, cache, piece_bytes=2000, window_pieces=4) as shards:
            stream_of(shards, 0, {}).batch_at(at(0, window, 1), 2)
        built.append(len(list(cache.rglob("*.tar"))))
    assert built == [4, 4]


def test_the_cache_never_serves_other_text_or_other_settings(spec, tmp_path):
    def tokens(text, block_size=4, short_texts="pack"):
        (tmp_path / "a.txt").write_text(text)
        with builder_for(
            tmp_path / "a.txt", CausalEncoder(spec, block_size, short_texts), tmp_path / "cache"
        ) as shards:
            return shards.get([0])[0].arrays["tokens"]

    assert not np.array_equal(tokens("~~~"), tokens("^^^"))
    assert [tokens("~~~", 2).shape, tokens("~~~", 4, "reject").shape] == [(2, 2), (0, 4)]
