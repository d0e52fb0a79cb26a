"""Labels as spreadsheets write them, and labels that the first window lacks."""

import json
from dataclasses import replace

import pytest

import lmstream
from lmstream.base.config import dotted
from lmstream.base.progress import no_progress
from lmstream.data import scan
from lmstream.data.corpora import Corpora
from lmstream.data.files.plan import Plan
from lmstream.data.shard import read_shard
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.build import resolve_task

SCORES = ["4.25", "3.5", "1", "2.125", "-0.5", "4.0", "3.5", "1.75"]
LATE = [*["bad", "good"] * 1000, "late", "late"]
QUICK = ["train.steps=1", "eval.every=off", "sample.every=off"]


@pytest.fixture
def table(bench, bert):
    def settings(labels, name="scores.csv", filler=0):
        rows = [f"text {number};{label};{'x' * filler}\n" for number, label in enumerate(labels)]
        path = bench.write(name, "".join(["text;label;note\n", *rows]))
        return ["task=classify", f"model.name={bert}", f"data.train={path}"]

    return settings


def settled_task(bench, *settings):
    """With windows of 200 kB."""
    config = lmstream.load_config(None, bench.settings(*settings))
    corpora = [
        replace(each, plan=Plan(each.plan.files, 50_000, 4)) for each in Corpora.find(config.data).train
    ]
    task, resolved = resolve_task(config, load_model_spec(config.model.name), corpora, no_progress)
    return dotted.with_changes(config, resolved), task


def resolved_int(bench, *settings):
    config, task = settled_task(bench, *settings)
    return config.data.labels, "\n".join(task.encoder.warnings)


def targets(bench, *settings):
    [shard] = bench.cli("prepare", *bench.settings(*settings), "--json").json["shards"]
    return read_shard(bench.folder / shard).arrays["labels"].tolist()


@pytest.mark.parametrize("labels", ["auto", "regression"])
def test_decimal_commas_give_the_same_regression_as_points(bench, table, labels):
    settings = table([score.replace(".", ",") for score in SCORES])
    assert targets(bench, *settings, f"data.labels={labels}") == list(map(float, SCORES))


def test_whole_numbers_with_decimal_commas_are_the_classes_that_points_give(bench, table):
    settings = table(["1,0", "0,0", "1", "2,00"])
    assert (resolved_int(bench, *settings)[0], targets(bench, *settings)) == (["0", "1", "2"], [1, 0, 1, 2])


def test_commas_that_may_be_something_else_are_not_taken_for_decimals(bench, table):
    lists = ["1", "1,2", "1,2,5", "2"] * 3
    assert resolved_int(bench, *table(lists))[0] == ["1", "2", "1,2", "1,2,5"]
    assert targets(bench, *table(["1,5", "2,5"]), "data.labels=['2,5','1,5']") == [1, 0]
    prices = table(["950", "1,250", "12,000"] * 3)
    assert 'scores.csv, line 3: the label "1,250" has become a class' in resolved_int(bench, *prices)[1]
    bench.cli("prepare", *bench.settings(*prices, "data.labels=regression")).refused("1.250 or 1250")


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["-", *SCORES], 'scores.csv, line 2: its label "-" is not a number'),
        ([*SCORES, "Total"], 'scores.csv, line 10: its label "Total" is not a number'),
        (["kg", "1,5", "2,25", "3,5", "4"], 'scores.csv, line 2: its label "kg" is not a number'),
    ],
)
def test_a_word_among_measurements_is_named(bench, table, labels, words):
    bench.cli("train", *bench.settings(*table(labels), *QUICK)).refused(words)


def test_a_misspelt_label_is_named_before_training(bench, table):
    settings = table(["positive", "negative"] * 6 + ["positive."])
    outcome = bench.cli("train", *bench.settings(*settings, *QUICK))
    assert outcome.code == 0
    assert 'scores.csv, line 14: "positive." is the label of 1 record, and "positive" of 6' in outcome.err


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([*"01" * 6, "6"], 'scores.csv, line 14: "6" is the label of 1 record'),
        (["-", *"12" * 6], 'scores.csv, line 2: "-" is the label of 1 record'),
    ],
)
def test_a_class_of_one_is_named(bench, table, labels, words):
    assert words in "\n".join(
        bench.cli("prepare", *bench.settings(*table(labels)), "--json").json["warnings"]
    )
    assert words in resolved_int(bench, *table(labels))[1]


@pytest.mark.parametrize("labels", [SCORES, ["C", "C++", "C#"] * 9, ["a", "b", "c"], ["1", "-1"] * 9])
def test_sound_labels_give_no_warning(bench, table, labels):
    assert resolved_int(bench, *table(labels))[1] == ""


def test_a_label_that_first_occurs_after_the_first_window_is_a_class(bench, table):
    settings = table(LATE, filler=200)
    assert resolved_int(bench, *settings) == (["bad", "good", "late"], "")


def test_a_large_corpus_is_read_whole_only_if_it_is_sorted_by_label(bench, table, monkeypatch):
    monkeypatch.setattr(scan, "_READ_WHOLE_UP_TO", 100_000)
    labels, said = resolved_int(bench, *table(LATE, filler=200))
    assert labels == ["bad", "good"] and "`lmstream prepare` checks them all" in said
    assert resolved_int(bench, *table(sorted(["a", "b", "c"] * 250), filler=200)) == (["a", "b", "c"], "")


def test_a_sorted_table_that_cannot_be_mixed_is_refused(bench, table):
    with pytest.raises(lmstream.InputError, match="csv is sorted by label"):
        resolved_int(bench, *table(sorted(["a", "b", "c"] * 700), filler=200))


def test_a_total_is_not_trained_on_as_a_label(bench, table):
    settings = table([*SCORES, "19.625"])
    outcome = bench.cli("train", *bench.settings(*settings, *QUICK))
    outcome.refused('scores.csv, line 10: "19.625" is the sum of the labels above it')
    assert 19.625 in targets(bench, *settings, "data.labels=regression")


def test_a_question_without_an_answer_is_found_after_the_first_window(bench, bert):
    rows = [{"question": "Where?", "context": "gold", "answer": "gold", "note": "x" * 200}] * 2000
    path = bench.write("qa.json", json.dumps([*rows, rows[0] | {"answer": None}]))
    config, _ = settled_task(bench, "task=qa", f"model.name={bert}", f"data.train={path}")
    assert config.data.unanswerable is True


def test_codes_with_a_point_and_a_class_of_words_are_classes_with_a_warning(bench, table):
    codes = [f"{major}.{minor}" for major in range(1, 6) for minor in range(1, 6)]
    labels, said = resolved_int(bench, *table([*codes, *["other"] * 8] * 6))
    assert labels == [*codes, "other"]
    assert "learned as classes" in said and 'line 27: "other"' in said
