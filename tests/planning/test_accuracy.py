"""Two cases of tools/benchmarks/plan_accuracy.py."""

import pytest
import torch

from lmstream import load_config
from tools import tiny
from tools.benchmarks import plan_accuracy


def test_the_forecast_is_near_the_peak_that_the_allocator_records(tmp_path):
    model = tiny.write_model(tmp_path, "llama", hidden_size=64, num_hidden_layers=5)
    settings = [f"model.name={model}", "data.train=.", "data.block_size=128", "train.batch_size=2"]
    config = load_config(None, [*settings, "train.precision=fp32"])
    peak = plan_accuracy.measure(config, "cpu")
    assert plan_accuracy.forecast(config) == pytest.approx(peak, rel=plan_accuracy.MOST_ERROR)


@pytest.mark.long
def test_the_forecast_for_experts_in_4_bits_is_near_the_recorded_peak(tmp_path):
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 64}
    shape = {"hidden_size": 128, "num_hidden_layers": 4, "num_key_value_heads": 1, **experts}
    model = tiny.write_model(tmp_path, "qwen3_moe", torch.bfloat16, max_position_embeddings=768, **shape)
    # With shorter blocks the peak is that of quantizing, which takes a CPU far more memory than a GPU.
    settings = [f"model.name={model}", "data.train=.", "data.block_size=768", "train.batch_size=2"]
    config = load_config(None, [*settings, "train.precision=bf16", "lora.rank=8", "lora.base=nf4"])
    peak = plan_accuracy.measure(config, "cpu")
    assert plan_accuracy.forecast(config) == pytest.approx(peak, rel=plan_accuracy.MOST_ERROR)
