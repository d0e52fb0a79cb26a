import json
import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

from tests.kit import STEADY, column, same_weights

# The four lines that a contributor would add to the tables, and then some runs.
SCRIPT = """
import json, sys
from lmstream.base.config import registry
registry.TASKS["backwards"] = "tests.config.plugins:BACKWARDS"
registry.OPTIMIZERS["sgd"] = registry.OptimizerEntry("tests.config.plugins:Sgd", is_adam=False)
registry.LOGGERS["lines"] = "tests.config.plugins:Lines"
registry.HOOKS["loss_sum"] = "tests.config.plugins:LossSum"
import lmstream
for settings in json.loads(sys.argv[1]):
    lmstream.train(lmstream.load_config(None, settings))
"""


def test_a_new_task_optimizer_hook_and_logger_take_one_class_and_one_line_each_and_resume_exactly(bench):
    recipe = bench.settings(*STEADY, "task=backwards", "train.optimizer=sgd", "train.steps=4", "log.to=lines")
    runs = [
        [*recipe, "run=whole"],
        [*recipe, "train.steps=2"],
        recipe,
        [*recipe, "run=causal", "task=causal"],
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(runs)], env=environment, check=True)

    assert same_weights(bench.run / "model", Path("whole/model"))
    assert column(bench.run, "loss") != column(Path("causal"), "loss")
    sums = accumulate(column(Path("whole"), "loss"))
    assert column(bench.run, "custom") == [{"loss_sum": each, "peak_lr": 1e-3} for each in sums]
    lines = list(map(json.loads, Path("whole/lines.jsonl").read_text().splitlines()))
    assert [step for kind, step in lines if kind == "train"] == [1, 2, 3, 4]
    assert {kind for kind, _ in lines} == {"train", "eval", "sample"}
