"""Commands that score a model take model.context, as `train` does."""

import pytest

from tests.kit import records
from tools import tiny


def test_eval_stretches_a_model_as_a_run_does_before_its_first_step(bench, no_export):
    model = tiny.write_model(bench.folder / "llama", "llama", initializer_range=0.3)
    valid = bench.write("valid.txt", tiny.prose(400, seed=1))
    common = [f"data.eval={valid}", "eval.blocks=2", "train.precision=fp32"]
    longer = [*common, f"model.context={2 * tiny.POSITIONS}", "data.block_size=200"]
    run = bench.train(f"model.name={model}", *longer, "train.steps=1", "sample.every=off")
    for scored, record in zip((model, run), records(run, "eval"), strict=True):
        assert bench.cli("eval", scored, *longer, "--json").json["loss"] == pytest.approx(record["loss"])
    bench.cli("eval", model, *common, "data.block_size=200").refused("data.block_size")
