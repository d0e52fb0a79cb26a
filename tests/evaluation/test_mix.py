"""The overall loss of a mix follows its weights."""

import math

import pytest

from tests.kit import STEADY, records, stored_status
from tools import tiny

SHORT = [*STEADY, "train.steps=4", "eval.every=2", "eval.blocks=4", "sample.every=off", "train.lr=1e-2"]
MIX = "[{path: latin.txt, weight: 9}, {path: cyrillic.txt, weight: 1}]"


@pytest.mark.parametrize(
    "data",
    [
        [f"data.train={MIX}"],
        [f"data.train={MIX}", "data.eval=[{path: latin.txt}, {path: cyrillic.txt}]"],
        [f"data.eval={MIX}"],
    ],
    ids=["held-out", "same-names", "own-weights"],
)
def test_the_best_checkpoint_follows_the_weights(bench, data, no_export):
    bench.write("latin.txt", tiny.prose(2000))
    bench.write("cyrillic.txt", tiny.prose(2000, letters=tiny.CYRILLIC))
    run = bench.train(*SHORT, *data)
    evaluations = records(run, "eval")
    losses = [
        0.9 * each["sets"]["latin"]["loss"] + 0.1 * each["sets"]["cyrillic"]["loss"] for each in evaluations
    ]
    assert [each["loss"] for each in evaluations] == pytest.approx(losses)
    assert stored_status(run)["best_loss"] == pytest.approx(min(losses[1:]))
    assert evaluations[-1]["perplexity"] == pytest.approx(math.exp(losses[-1]))
    assert bench.cli("eval", run, "--json").json["loss"] == pytest.approx(losses[-1])
