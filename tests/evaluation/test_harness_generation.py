"""Generative benchmarks in batches: a row that has ended must stay ended while the others go on."""

import json
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from tests.kit import STEADY
from tools import tiny_tasks

REPLIES = {"?": "xy", "!": "012345"}


@pytest.fixture
def run(bench):
    """A model that has learned one short reply and one long one."""
    records = [{"text": prompt + reply} for prompt, reply in REPLIES.items()] * 400
    corpus = bench.write("replies.jsonl", tiny_tasks.as_lines(records))
    settings = [f"data.train={corpus}", "data.short_texts=pack", "eval.blocks=0"]
    return bench.train(*STEADY, *settings, "train.steps=40", "train.lr=1e-2", "sample.every=off")


def test_the_model_that_the_harness_gets_stops_by_itself(bench, run, monkeypatch):
    """The stand-in calls `generate` as the harness does: it names no end token."""

    def simple_evaluate(given, **_):
        model, tokenizer = given
        inputs = tokenizer(list(REPLIES), return_tensors="pt")
        rows = model.generate(**inputs, max_length=20, pad_token_id=tokenizer.eos_token_id)
        texts = tokenizer.batch_decode(rows, skip_special_tokens=True)
        right = [text == "".join(pair) for text, pair in zip(texts, REPLIES.items(), strict=True)]
        return {"results": {"reply": {"exact_match,none": sum(right) / len(right)}}}

    stand_in = SimpleNamespace(
        __spec__=ModuleSpec("lm_eval", None),
        simple_evaluate=simple_evaluate,
        HFLM=lambda model, tokenizer, batch_size: (model, tokenizer),
        TaskManager=lambda **_: SimpleNamespace(all_tasks=["reply"]),
    )
    for name in ("lm_eval", "lm_eval.models.huggingface", "lm_eval.tasks"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    # Import the module anew, and leave no copy that knows the stand-in.
    monkeypatch.setitem(sys.modules, "lmstream.training.evaluation.harness", None)
    del sys.modules["lmstream.training.evaluation.harness"]
    scores = bench.cli("eval", run, "--tasks", "reply", "eval.micro_batch=2", "--json").json["tasks"]
    assert scores == {"reply": {"exact_match": 1.0}}


@pytest.mark.integration
def test_a_generative_task_scores_as_in_the_harness(bench, run, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(bench.folder / "datasets"))
    import lm_eval
    from lm_eval.tasks import TaskManager

    docs = [{"prompt": prompt, "reply": reply} for prompt, reply in REPLIES.items()]
    task = {
        "task": "reply",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(bench.write("docs.jsonl", tiny_tasks.as_lines(docs)))}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "reply",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 18},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    bench.write("tasks/reply.yaml", json.dumps(task))
    ours = bench.cli("eval", run, "--tasks", "tasks/reply.yaml", "eval.micro_batch=2", "--json").json
    manager = TaskManager(include_path="tasks", include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        "hf", {"pretrained": str(run / "model")}, ["reply"], batch_size=2, device="cpu", task_manager=manager
    )["results"]
    assert ours["tasks"]["reply"]["exact_match"] == theirs["reply"]["exact_match,none"] == 1
