"""data.packing=whole: no text that fits a block is cut, and none attends to another."""

import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

from lmstream.data.shard import gather
from lmstream.data.texts.records import Text
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import whole_texts_task
from lmstream.engine.tasks.packing import best_fit, wasted_share
from lmstream.training.evaluation.eval_set import EvaluationSet
from tests.kit import column
from tools import tiny


def samples_by_block(arrays):
    found = []
    for tokens, length, begins in zip(arrays["tokens"], arrays["lengths"], arrays["begins"], strict=True):
        edges = [*np.flatnonzero(begins).tolist(), length]
        found.append([tokens[first:after].tolist() for first, after in pairwise(edges)])
    return found


def samples_of(arrays):
    return [sample for block in samples_by_block(arrays) for sample in block]


def texts_of(sizes):
    return [Text(f"{number}.txt", tiny.prose(words, number)) for number, words in enumerate(sizes)]


def test_best_fit_takes_the_tightest_block_for_each_record():
    chance = random.Random(0)
    for lengths in (
        [chance.randint(1, 9) for _ in range(300)],
        sorted(chance.choices(range(1, 21), k=300))[::-1],
    ):
        expected = []
        for record, length in enumerate(lengths):
            rooms = [(20 - sum(lengths[each] for each in block), row) for row, block in enumerate(expected)]
            _, row = min((each for each in rooms if each[0] >= length), default=(0, len(expected)))
            expected += [[]] * (row == len(expected))
            expected[row].append(record)
        assert best_fit(lengths, 20) == expected


@pytest.mark.parametrize("width", [16, 64, 128])
def test_a_text_that_fits_stays_whole_and_every_token_is_in_a_block_or_counted(spec, width):
    texts = [*texts_of(random.Random(width).choices([1, 3, 9, 20, 33, 150], k=200)), Text("empty", "")]
    shard = whole_texts_task(spec, width).encoder.encode(texts)
    ids = {text.file: [*spec.tokenizer.pretrained.encode(text.content), 0] for text in texts[:-1]}
    blocks = samples_by_block(shard.arrays)
    for file, own in ids.items():
        if len(own) <= width:
            assert any(own in block and file in shard.sources_of(row) for row, block in enumerate(blocks))
    lone_ends = sum(len(own) % width == 1 for own in ids.values())
    held = Counter(token for sample in samples_of(shard.arrays) for token in sample)
    assert held + Counter({0: lone_ends}) == Counter(token for own in ids.values() for token in own)
    counts = shard.counts
    assert (counts.texts, counts.rejected) == (200, {"empty": 1})
    assert (counts.tokens, counts.leftover_tokens) == (sum(map(len, ids.values())), lone_ends)
    assert wasted_share(counts, width) == pytest.approx(1 - held.total() / (len(shard) * width + lone_ends))
    real = np.arange(width) < shard.arrays["lengths"][:, None]
    assert np.array_equal(shard.arrays["learned"], real & ~shard.arrays["begins"])


@pytest.mark.parametrize("fim", [0, 1])
def test_a_piece_without_text_gives_no_block(fim_spec, fim):
    shard = whole_texts_task(fim_spec, 32, fim).encoder.encode([Text("a", "")])
    assert shard.arrays["tokens"].shape == (0, 32)


def test_long_texts_fill_the_gaps_that_best_fit_leaves(spec):
    # Each text takes a block and 60% of another, so best fit alone would leave a fifth of all room empty.
    texts = [Text(str(number), "~" * 204) for number in range(60)]
    shard = whole_texts_task(spec, 128).encoder.encode(texts)
    assert shard.arrays["lengths"].sum() == 60 * 205
    assert wasted_share(shard.counts, 128) < 0.02


def rows_with_copies(spec, texts, fim=0.0):
    """Holds out the blocks of the first text, and searches a shard of the others."""
    encoder = whole_texts_task(spec, 128, fim).encoder
    held, shard = encoder.encode(texts[:1]), encoder.encode(texts[1:])
    find = encoder.copy_finder(gather([(held, row) for row in range(len(held))]))
    copies = [copy for copy in find(shard.arrays) if not copy.is_boilerplate]
    return shard, {row for copy in copies for place in copy.places for row in place}


@pytest.mark.parametrize("fim", [0, 1])
def test_a_copy_is_found_though_a_header_moves_its_cuts(fim_spec, fim):
    original, *others = texts_of([600] * 5)
    copy = Text("copy", f"{tiny.prose(17, 99)}{original.content}")
    shard, found = rows_with_copies(fim_spec, [original, *others, copy], fim)
    holding = {row for row in range(len(shard)) if "copy" in shard.sources_of(row)}
    assert found <= holding
    assert len(holding - found) <= 1  # its rest, which may be too short to tell


def test_a_licence_that_all_files_share_is_trained_on(spec):
    licence = tiny.prose(40, 99)
    _, found = rows_with_copies(
        spec, [Text(each.file, licence + each.content) for each in texts_of([100] * 20)]
    )
    assert not found


def test_each_packed_text_is_scored_as_transformers_scores_it_alone(bench, no_export):
    for text in texts_of([2, 5, 9, 40] * 40):
        bench.write(f"corpus/{text.file}", text.content)
    run = bench.train("data.packing=whole", "train.steps=1", "train.lr=0", "eval.blocks=8")
    held = EvaluationSet.read(run / "evaluation.tar").arrays
    samples = samples_of(held)
    assert len(samples) > len(held["tokens"])
    model = transformers.AutoModelForCausalLM.from_pretrained(bench.model)
    with torch.no_grad():
        losses = [model(ids := torch.tensor([each]), labels=ids).loss * (len(each) - 1) for each in samples]
    expected = float(sum(losses)) / sum(len(each) - 1 for each in samples)
    assert column(run, "loss", "eval")[-1] == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def fim_spec(model):
    return load_model_spec(str(model), fim=True)


def test_prepare_reports_the_waste_and_its_shards_need_the_same_packing(bench, no_export):
    bench.write("corpus/a.txt", "~" * 19)
    bench.write("corpus/b.txt", "~" * 27)
    report = bench.cli("prepare", *bench.settings("data.packing=whole"), "--to", "shards", "--json").json
    assert report["wasted_share"] == 1 - (20 + 28) / 64
    bench.cli("train", *bench.settings("data.train=shards")).refused("another data.packing")
    assert column(bench.train("data.train=shards", "data.packing=whole", "run=runs/two"), "step") == [1]
