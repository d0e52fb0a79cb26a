"""`eval --tasks` against lm-evaluation-harness itself."""

import json

import pytest

from tests.kit import STEADY
from tools import tiny, tiny_tasks

pytestmark = pytest.mark.integration


def test_local_tasks_score_as_in_the_harness_and_are_recorded(bench, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(bench.folder / "datasets"))
    import lm_eval
    from lm_eval.tasks import TaskManager

    docs = [
        {"text": tiny.prose(6, n), "choices": [tiny.prose(2, n + k) for k in (50, 99)], "gold": n % 2}
        for n in range(20)
    ]
    data = {"dataset_path": "json", "test_split": "test"}
    data["dataset_kwargs"] = {
        "data_files": {"test": str(bench.write("docs.jsonl", tiny_tasks.as_lines(docs)))}
    }
    choice = {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    for name, task in {"choose": choice, "read": rolling}.items():
        bench.write(f"tasks/{name}.yaml", json.dumps({"task": name, **data, **task}))

    run = bench.train(*STEADY, "train.steps=5", "lora.rank=2", "train.lr=1e-2")
    ours = bench.cli(
        "eval", run, "--tasks", "choose,tasks/read.yaml", "--include-path", "tasks", "--json"
    ).json
    manager = TaskManager(include_path="tasks", include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        "hf", {"pretrained": str(run / "model")}, ["choose", "read"], device="cpu", task_manager=manager
    )["results"]
    for task, metric in [("choose", "acc"), ("choose", "acc_norm"), ("read", "bits_per_byte")]:
        assert ours["tasks"][task][metric] == pytest.approx(theirs[task][f"{metric},none"], rel=1e-6)
    assert json.loads((run / "benchmarks.jsonl").read_text()) == ours
    assert bench.cli("export", run, "--to", "again").code == 0
    assert (
        f"| choose | acc | {ours['tasks']['choose']['acc']:.4f} |"
        in (bench.folder / "again/README.md").read_text()
    )
    bench.cli("eval", run, "--tasks", "chose").refused("no task chose")
