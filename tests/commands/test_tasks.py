import csv
import json

import pytest

import lmstream
from lmstream.training.evaluation.eval_set import EvaluationSet
from tests.kit import STEADY, column, records, same_weights
from tools.tiny_tasks import as_lines, reviews

TASKS = ["classify", "qa", "chat"]


@pytest.mark.parametrize("task", TASKS)
def test_a_task_resumes_bit_for_bit(bench, task_settings, task):
    settings = [*task_settings(task), *STEADY, "train.micro_batch=3", "model.dropout=0.1", "sample.every=off"]
    whole = bench.train(*settings, "train.steps=6", "run=whole")
    run = bench.train(*settings, "train.steps=3")
    lmstream.resume(run, ["train.steps=6"])
    assert same_weights(run / "model", whole / "model")
    assert column(run, "loss") == column(whole, "loss")
    assert records(run, "eval")[-1]["loss"] == bench.cli("eval", whole, "--json").json["loss"]
    assert bench.cli("export", run, "--to", "exported").code == 0
    assert same_weights(bench.folder / "exported", whole / "model")


@pytest.mark.long
def test_each_task_on_two_processes_learns_and_scores_as_on_one(bench, task_settings):
    short = ["train.steps=3", "train.batch_size=5", "model.dropout=0", "eval.blocks=3"]
    settings = {task: [*task_settings(task), *short] for task in TASKS}
    spread = [
        [*settings[task], f"train.parallel={parallel}", f"run={task}"]
        for task, parallel in zip(TASKS, ["ddp", "fsdp", "ddp"], strict=True)
    ]
    assert bench.on_processes(2, *spread) == [0] * len(TASKS), bench.output()
    for task in TASKS:
        one, two = (
            bench.train(*settings[task], "train.micro_batch=1", f"run={task}-alone"),
            bench.folder / task,
        )
        assert "processes: 2" in (two / "config.yaml").read_text()
        assert column(two, "batch") == column(one, "batch")
        assert column(two, "loss") == pytest.approx(column(one, "loss"), abs=1e-5)
        for ours, theirs in zip(records(two, "eval"), records(one, "eval"), strict=True):
            for name in ("loss", "blocks", "questions", "accuracy", "f1"):
                assert ours.get(name) == pytest.approx(theirs.get(name), abs=1e-4)
        assert "predicted:" in (two / "sample.txt").read_text()


def test_held_out_records_stay_out_after_a_new_plan(bench, task_settings):
    rows = [each | {"text": f"{number} good"} for number, each in enumerate(reviews(100))]
    run = bench.train(*task_settings("classify", rows), "train.steps=1", "train.batch_size=200")
    task_settings("classify", [{"text": "new", "label": "bad"}, *rows])
    lmstream.resume(run, ["train.steps=2"], replan=True)
    held = EvaluationSet.read(run / "evaluation.tar").arrays
    held = {tuple(ids[:length]) for ids, length in zip(held["tokens"], held["lengths"], strict=True)}
    trained = {tuple(each["tokens"]) for each in bench.cli("peek", run, "--step", 2, "--json").json["blocks"]}
    assert (len(held), len(trained), held & trained) == (5, 96, set())


def test_questions_train_from_portable_shards(bench, task_settings):
    settings = [*task_settings("qa"), "train.steps=2", "sample.every=off"]
    assert bench.cli("prepare", *bench.settings(*settings), "--to", "shards", "--json").json["texts"] == 120
    bench.cli("train", *bench.settings(*settings, "data.train=shards")).refused("data.unanswerable")
    portable = bench.train(*settings, "data.train=shards", "data.unanswerable=false")
    assert column(portable, "batch") == column(bench.train(*settings, "run=plain"), "batch")


def test_predict_gives_a_row_for_each_record_and_keeps_text_as_text(bench, task_settings):
    run = bench.train(*task_settings("classify"), "train.steps=1")
    texts = ["=SUM(A1)", "-1", "\x1b[2J\x9b two\nlines", "Да", "good " * 50]
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    path = bench.write("new.jsonl", as_lines([*rows[:2], {"text": None}, *rows[2:]]))
    bench.cli("predict", run, path, "--to", "out.csv").refused('new.jsonl, line 3: "text" holds null')
    assert not (bench.folder / "out.csv").exists()
    shown = bench.cli("predict", run, path, "data.max_bad_fraction=0.5").out
    found = [json.loads(line) for line in shown.splitlines()]
    assert [each.get("text") for each in found] == [*texts[:2], None, *texts[2:]]
    assert [each.get("truncated") for each in found] == [False, False, None, False, False, True]
    assert ("line 3" in found[2]["error"], "Да" in shown, {"\x1b", "\x9b"} & set(shown)) == (
        True,
        True,
        set(),
    )
    assert bench.cli("predict", run, path, "data.max_bad_fraction=0.5", "--to", "out.csv").code == 0
    with (bench.folder / "out.csv").open(newline="") as stream:
        table = list(csv.DictReader(stream))
    assert [each["text"] for each in table][:4] == ["'=SUM(A1)", "-1", "", "\\x1b[2J\\x9b two\nlines"]
    assert [each["label"] for each in table] == [each.get("label", "") for each in found]
    lines = bench.cli("predict", run, bench.write("lines.txt", "Да\n\n-1\n")).out.splitlines()
    assert [json.loads(line)["score"] for line in lines] == pytest.approx(
        [found[4]["score"], found[1]["score"]]
    )
    assert bench.cli("sample", run, "--prompt", "Да").out.startswith(
        f"text:      Да\npredicted: {found[4]['label']}"
    )

    bench.cli("predict", run, bench.write("other.csv", "a,b\nc,d\n")).refused(
        "data.text_field can be one of: a, b"
    )
    bench.cli("predict", run, "missing.csv").refused("missing.csv does not exist")
    bench.cli("predict", run, path, "--to", path).refused("being read")
    bench.cli("predict", run, path, "--to", "out.xlsx").refused("--format")
    bench.cli("predict", bench.model, path).refused("nothing to predict")


@pytest.mark.parametrize(("task", "prompt"), [("qa", '{"qas": []}'), ("chat", '{"rendered": 5}')])
def test_a_prompt_that_is_no_record_is_refused(bench, task_settings, task, prompt):
    run = bench.train(*task_settings(task), "train.steps=1", "sample.every=off")
    bench.cli("sample", run, "--prompt", prompt).refused("the prompt")
