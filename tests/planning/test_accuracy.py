"""One case of tools/benchmarks/plan_accuracy.py."""

import pytest

from lmstream import load_config
from tools import tiny
from tools.benchmarks import plan_accuracy


def test_the_forecast_is_near_the_peak_that_the_allocator_records(tmp_path):
    model = tiny.write_model(tmp_path, "llama", hidden_size=64, num_hidden_layers=5)
    settings = [f"model.name={model}", "data.train=.", "data.block_size=128", "train.batch_size=2"]
    config = load_config(None, [*settings, "train.precision=fp32"])
    peak = plan_accuracy.measure(config, "cpu")
    assert plan_accuracy.forecast(config) == pytest.approx(peak, rel=plan_accuracy.MOST_ERROR)
