"""The example notebook in a real kernel, and a script with a `datasets` dataset that is killed."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit import checkpoint_steps, column, last_step, records

pytestmark = pytest.mark.integration

SCRIPT = """
import sys, datasets, lmstream, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
dataset = datasets.Dataset.from_dict({"text": [f"text number {n}. " * 20 for n in range(2000)]})
settings = {"run": "runs/one", "data.block_size": 32, "train.steps": 200, "checkpoint.every": 20}
lmstream.train(settings, model=model, data=dataset, callbacks=[lambda record: {"twice": 2 * record["step"]}])
"""


def test_the_example_runs_and_shows_one_progress_display(bench):
    import nbclient
    import nbformat

    notebook = nbformat.read(Path(__file__).parents[2] / "examples/fine-tune.ipynb", 4)
    notebook.cells[1].source = f"MODEL, STEPS = {str(bench.model)!r}, 12"
    nbclient.NotebookClient(notebook).execute()
    [shown] = (
        each.data["text/html"] for each in notebook.cells[6].outputs if "<progress" in str(each.get("data"))
    )
    assert "<progress value=1.0000>" in shown
    assert "\x1b" not in str(notebook.cells[6].outputs)
    before, after = column(bench.folder / "runs/notebook", "custom", "eval")
    assert before["probe_loss"] != after["probe_loss"]


def test_a_killed_script_resumes_from_the_command_line(bench):
    bench.write("output.txt", "")
    with subprocess.Popen([sys.executable, "-c", SCRIPT, bench.model]) as process:
        bench.wait_for(lambda: checkpoint_steps(bench.run), process)
        process.kill()
    assert last_step(bench.run) < 200
    assert bench.spawn("resume").wait() == 0
    assert column(bench.run, "step") == list(range(10, 201, 10))
    assert records(bench.run)[0]["custom"] == {"twice": 20}
