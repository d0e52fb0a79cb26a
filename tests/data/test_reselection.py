"""A source whose selection changes within a pass, and a mix whose weights do."""

import json
import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from lmstream.base.errors import InputError
from lmstream.data.files.plan import Plan
from lmstream.data.files.storage import CorpusFile
from lmstream.data.loader import DataLoader, Position
from lmstream.data.order import windows_of
from lmstream.data.reselection import removed_rows
from lmstream.data.source import SourceStream
from lmstream.data.texts.records import Location, Reason, Text
from lmstream.data.texts.selection import Selection
from lmstream.engine.tasks.causal import causal_task, whole_texts_task
from tests.kit import builder_for, stream_of
from tools import tiny

FILES, RECORDS = 6, 8


def is_wanted(number, selection):
    excluded = selection and f"{number // RECORDS}.jsonl" in selection.exclude
    return not (excluded or (selection and selection.where and number % 3 == 0))


@pytest.mark.parametrize("seed", range(12))
def test_changes_at_any_place_repeat_no_text_and_replay_the_same(tmp_path, spec, seed):
    chance, encoder = random.Random(seed), whole_texts_task(spec, 32).encoder
    (corpus := tmp_path / "corpus").mkdir()
    for file in range(FILES):
        numbers = range(file * RECORDS, (file + 1) * RECORDS)
        lines = (json.dumps({"text": f"<{each:016}>", "rest": each % 3}) + "\n" for each in numbers)
        (corpus / f"{file}.jsonl").write_text("".join(lines))

    def open_loader():
        builders = (
            builder_for(corpus, encoder, tmp_path / "cache", piece_bytes=400, window_pieces=2) for _ in "ab"
        )
        sources = [SourceStream(stack.enter_context(each), seed, lambda *_: (), 0) for each in builders]
        return DataLoader(dict(zip("ab"[: 1 + seed % 2], sources, strict=False)), [1, 1][: 1 + seed % 2])

    def take_in(loader, position, selection, skips, weights):
        source, place = loader.source_at(0, position)
        source.reselect(place, selection, skips)
        loader.reweigh(position, weights)

    with ExitStack() as stack:
        live, replay, other_size = open_loader(), open_loader(), open_loader()
        position, selection, batches, epochs = Position(), None, [], Counter()
        while (place := live.source_at(0, position)[1]).epoch < 2:
            source = live.source_at(0, position)[0]
            while chance.random() < 0.3:
                exclude = [f"{each}.jsonl" for each in chance.sample(range(FILES), chance.randrange(4))]
                selection = Selection(chance.choice([{}, {"rest": ">0"}]), exclude=exclude)
                trial = source.try_selection(place, selection)
                weights = [chance.uniform(0.2, 2) for _ in live.source_names]
                for loader in (live, replay, other_size):
                    take_in(loader, position, selection, trial.skips, weights)
            batches.append((position, size := chance.randint(1, 5), batch := live.batch_at(position, size)))
            for _ in range(batch.sources.count(0)):
                [(shard, row)], end, _ = source.take(place, 1)
                number = int(spec.tokenizer.decode(shard.arrays["tokens"][row].tolist()).split("<0")[1][:15])
                assert is_wanted(number, selection)
                epochs[end.epoch - (end[1:3] == (0, 0)), number] += 1
                place = end
            position = batch.end
        assert max(epochs.values()) == 1
        for start, size, batch in batches:
            again = replay.batch_at(start, size)
            assert (again.digest, again.end, again.epoch) == (batch.digest, batch.end, batch.epoch)
        blocks, position = np.concatenate([batch.arrays["tokens"] for *_, batch in batches]), Position()
        for block in blocks:
            position = (batch := other_size.batch_at(position, 1)).end
            assert np.array_equal(batch.arrays["tokens"][0], block)


def test_a_source_that_stopped_for_a_bad_file_goes_on_without_it(tmp_path, spec):
    (corpus := tmp_path / "corpus").mkdir()
    encoder = causal_task(spec, 32, "pack").encoder
    for number, [piece] in enumerate(windows_of(Plan([CorpusFile("", 9)] * 3, 9, 1), 0, 0)):
        content = json.dumps({"text": tiny.prose(300, number)}) if number < 2 else "cut short"
        (corpus / f"{piece}.jsonl").write_text(content.ljust(3000))
    with builder_for(corpus, encoder, tmp_path / "cache", piece_bytes=4000, window_pieces=1) as builder:
        loader, position = stream_of(builder), Position()
        with pytest.raises(InputError, match="is bad"):
            while True:
                position = loader.batch_at(position, 1).end
        source, place = loader.source_at(0, position)
        selection = Selection(exclude=[f"{piece}.jsonl"])
        source.reselect(place, selection, source.try_selection(place, selection).skips)
        assert loader.batch_at(position, 100).epoch == 1
        assert source.counts.rejected == {Reason.EXCLUDED: 1}


@pytest.mark.parametrize("packing", ["cut", "whole"])
def test_a_text_that_loses_its_header_loses_only_the_blocks_with_that(spec, packing):
    task = causal_task(spec, 32, "pack") if packing == "cut" else whole_texts_task(spec, 32)
    header = "XYZ " * 20 + "\n\n"
    texts = [Text(f"{each}.txt", tiny.prose(400, each), location=Location(1)) for each in range(4)]
    old = task.encoder.encode([replace(each, content=header + each.content) for each in texts])
    removed = removed_rows(old, task.encoder.encode(texts))
    has_header = np.array(
        [len(set(spec.tokenizer.decode(x.tolist())) & set("XYZ")) > 0 for x in old.arrays["tokens"]]
    )
    assert removed[has_header].all()
    assert removed[~has_header].sum() <= len(texts) + 1 < len(old) / 10  # blank lines, and the tail
