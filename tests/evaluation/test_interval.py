import math
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.training.evaluation.eval_set import choose_stretches
from lmstream.training.evaluation.mean_loss import MeanLoss, t_quantile


@pytest.mark.parametrize(
    ("freedom", "tabled"), [(1, 12.706), (4, 2.776), (7, 2.365), (31, 2.040), (120, 1.980)]
)
def test_quantiles_match_the_printed_tables(freedom, tabled):
    assert t_quantile(freedom) == pytest.approx(tabled, abs=0.003)


def test_equal_stretches_give_the_textbook_interval():
    losses, mean = [3.1, 2.7, 3.6, 3.0, 2.9], MeanLoss()
    for loss in losses:
        mean.add(loss * 50, 50)
    assert mean.mean == pytest.approx(statistics.mean(losses))
    assert mean.margin == pytest.approx(2.7764 * statistics.stdev(losses) / math.sqrt(5))


def test_the_interval_covers_the_whole_mean_when_neighbours_are_alike():
    chance = np.random.default_rng(0)
    losses = 3 + chance.normal(0, 0.5, 1000).repeat(20) + chance.normal(0, 0.1, 20_000)
    covered = 0
    for seed in range(300):
        mean = MeanLoss()
        for stretch in choose_stretches(len(losses), 256, seed):
            mean.add(losses[stretch].sum(), len(stretch))
        covered += abs(mean.mean - losses.mean()) <= mean.margin
    assert 0.91 <= covered / 300 <= 0.99


@given(st.integers(0, 600), st.integers(0, 5000), st.integers(0, 100))
def test_stretches_are_short_distinct_and_add_up(wanted, spare, seed):
    stretches = choose_stretches(wanted + spare, wanted, seed)
    blocks = [block for stretch in stretches for block in stretch]
    assert len(set(blocks)) == len(blocks) == wanted
    assert all(0 <= block < wanted + spare for block in blocks)
    assert all(len(stretch) <= 8 for stretch in stretches)
