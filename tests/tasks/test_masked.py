import math

import numpy as np
import pytest

from lmstream.data.texts.records import Text
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.masked import masked_task
from tests.kit import column, records
from tools import tiny


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.write_encoder(tmp_path_factory.mktemp("encoder"))


def test_blocks_have_special_tokens_and_masks_as_in_bert(encoder):
    task = masked_task(load_model_spec(str(encoder)), 102, "pack", 0.15)
    tokenizer, blocks = (
        task.spec.tokenizer.pretrained,
        task.encoder.encode([Text("a", tiny.prose(9000))]).arrays,
    )
    tokens, augmented = blocks["tokens"], task.objective.augment(blocks, lambda row: row)
    assert (set(tokens[:, 0]), set(tokens[:, -1]), tokens.shape[1]) == (
        {tokenizer.cls_token_id},
        {tokenizer.sep_token_id},
        102,
    )
    chosen, shown = augmented["chosen"], augmented["shown"]
    assert (set(chosen.sum(axis=1)), chosen[:, [0, -1]].any()) == ({15}, False)
    assert np.array_equal(shown[~chosen], tokens[~chosen])
    assert (shown[chosen] == tokenizer.mask_token_id).mean() == pytest.approx(0.8, abs=0.03)
    assert (shown[chosen] == tokens[chosen]).mean() == pytest.approx(0.1, abs=0.03)


def test_masks_are_fresh_each_epoch_and_fixed_for_evaluation(bench, encoder):
    bench.write("one/a.txt", tiny.prose(14, seed=1))
    recipe = [f"model.name={encoder}", "task=masked", "model.dropout=0", "train.lr=0", "eval.every=1"]
    run = bench.train(*recipe, "data.train=one", "data.eval=corpus", "train.epochs=4", "data.block_size=24")
    assert (len(set(column(run, "batch"))), len(set(column(run, "loss")))) == (1, 4)
    assert (len(records(run, "eval")), len(set(column(run, "loss", "eval")))) == (5, 1)


def test_the_tiniest_batch_still_has_something_to_learn(bench, encoder):
    tiniest = ["data.block_size=3", "train.batch_size=1", "data.mask_rate=0.01", "train.steps=3"]
    run = bench.train(f"model.name={encoder}", "task=masked", *tiniest)
    assert all(0 < value < math.inf for value in column(run, "loss") + column(run, "grad_norm"))


def test_samples_fill_in_masks(bench, encoder):
    run = bench.train(f"model.name={encoder}", "task=masked", "train.steps=1")
    assert "≠" in (run / "sample.txt").read_text()
    filled = bench.cli("sample", run, "--prompt", "abc<mask> def").out
    assert (filled.startswith("abc ["), filled.strip().endswith("] def"), "<mask>" in filled) == (
        True,
        True,
        False,
    )


def test_a_model_with_no_mask_token_is_refused(bench):
    bench.cli("train", *bench.settings("task=masked")).refused("no mask token", "task=causal")
