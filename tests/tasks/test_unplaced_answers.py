"""A question whose answer is not where the file says, and cannot be found for sure."""

import json

import pytest

from lmstream.engine.tasks.qa.metrics import squad_scores
from tests.kit import records
from tools.tiny_tasks import as_lines, questions

QUICK = ["train.steps=1", "sample.every=off"]


def unplaced(row):
    return row | {"answers": {"text": ["Copper"], "answer_start": [0]}}


def test_it_is_scored_as_by_the_official_script_and_adds_no_loss(bench, task_settings):
    # A context of one word leaves even an untrained model no other answer.
    right = {"question": "Where?", "context": "gold", "answers": {"text": ["gold"], "answer_start": [0]}}
    rows = [right, unplaced(right), right | {"answers": ["Gold!"]}, unplaced(questions(1, words=60)[0])]
    dev = bench.write("dev.jsonl", as_lines(rows))
    run = bench.train(*task_settings("qa"), *QUICK, f"data.eval={dev}")
    predicted = [json.loads(line)["answer"] for line in bench.cli("predict", run, dev).out.splitlines()]
    assert [squad_scores(*each)[0] for each in zip(predicted, [["gold"], ["Copper"]] * 2, strict=True)] == [
        1,
        0,
        1,
        0,
    ]
    whole = bench.cli("eval", run, "--all", "--json").json
    for scored in (records(run, "eval")[-1], whole):
        assert (scored["questions"], scored["exact_match"], scored["f1"]) == (4, 0.5, 0.5)

    def alone(row):
        return bench.cli("eval", run, f"data.eval={bench.write('one.jsonl', as_lines([row]))}", "--json").json

    assert whole["loss"] == pytest.approx(alone(right)["loss"], abs=1e-5)
    assert [alone(rows[2])[name] for name in ("loss", "loss_low", "exact_match")] == [None, None, 1]


def test_it_is_held_out_like_any_other_but_never_trained_on(bench, task_settings):
    rows = [unplaced(row) if number % 2 else row for number, row in enumerate(questions(160, words=6))]
    settings = [*task_settings("qa", rows), *QUICK, "train.batch_size=200"]
    run = bench.train(*settings)
    blocks, scored = bench.cli("peek", run, "--step", 1, "--json").json["blocks"], records(run, "eval")[-1]
    assert all(block["answer"] for block in blocks)
    assert scored["questions"] == 8
    assert 72 < len(blocks) < 80


def test_a_corpus_with_no_other_question_is_refused(bench, task_settings):
    settings = task_settings("qa", list(map(unplaced, questions(5))))
    bench.cli("train", *bench.settings(*settings)).refused('its answer "Copper" is not in the context')
