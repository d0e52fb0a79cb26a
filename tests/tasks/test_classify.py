import json
import statistics

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lmstream.base.config.schema import DataSettings
from lmstream.base.errors import InputError
from lmstream.data.texts.labelled import LabelledExample
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.classify.labels import choose_labels
from lmstream.engine.tasks.classify.metrics import ClassificationMetric, RegressionMetric
from lmstream.engine.tasks.classify.task import CLASSIFY
from tests.kit import column, edit_weights, records
from tools import tiny, tiny_tasks
from tools.tiny_tasks import as_lines, reviews

LEARNING = ["train.steps=40", "train.batch_size=16", "train.lr=5e-3", "sample.every=1000"]


def plain_logits(folder, rows, pair=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    texts = [(row["text"], row["text_pair"] if pair else None) for row in rows]
    with torch.no_grad():
        return torch.cat(
            [model(**tokenizer(*each, return_tensors="pt")).logits for each in texts]
        ), model.config


def computed(metric, truth, guesses):
    for part in (slice(2), slice(2, None)):
        metric.update({"labels": np.array(truth[part])}, {"prediction": np.array(guesses[part])})
    return metric.compute()


@pytest.fixture(scope="module")
def pairs(bert):
    fields = {"text_field": "a", "pair_field": "b", "label_field": "c"}
    return CLASSIFY.build(
        load_model_spec(str(bert)), 12, DataSettings(train="f", labels=["no", "yes"], **fields)
    )


@given(st.integers(1, 14), st.integers(1, 14))
def test_a_pair_gets_its_tokenizers_special_tokens_and_truncation(pairs, first, second):
    texts = "good " * first, "bad " * second
    shard = pairs.encoder.encode([LabelledExample("f", texts[0], place="", pair=texts[1], label="yes")])
    plain = pairs.spec.tokenizer.pretrained(*texts, truncation=True, max_length=12)
    inputs = pairs.objective.collate(shard.arrays)
    assert {name: inputs[name][0].tolist() for name in plain} == dict(plain)
    assert shard.counts.truncated_tokens == max(0, first + second + 3 - 12)


def test_label_figures_follow_their_definitions():
    truth, guesses = [0, 0, 0, 1, 1, 2], [0, 0, 1, 1, 2, 2]
    figures = computed(ClassificationMetric(["a", "b", "c", "unseen"]), truth, guesses)
    assert figures["confusion"] == [[2, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]]
    assert figures["f1_per_class"] == pytest.approx({"a": 4 / 5, "b": 1 / 2, "c": 2 / 3})
    assert (figures["accuracy"], figures["f1"]) == pytest.approx((4 / 6, (4 / 5 + 1 / 2 + 2 / 3) / 3))
    # Matthews's coefficient is the correlation of the two tables of indicators.
    one, other = (np.eye(3)[each] - np.eye(3)[each].mean(axis=0) for each in (truth, guesses))
    assert figures["matthews"] == pytest.approx(
        (one * other).sum() / np.linalg.norm(one) / np.linalg.norm(other)
    )


def test_correlations_follow_their_definitions():
    truth, guesses = [1.0, 2.0, 2.0, 9.0], [0.3, 0.1, 0.7, 0.8]
    assert computed(RegressionMetric(), truth, guesses) == pytest.approx(
        {
            "pearson": statistics.correlation(truth, guesses),
            "spearman": statistics.correlation([1, 2.5, 2.5, 4], [2, 1, 3, 4]),
        }
    )


@pytest.mark.parametrize(
    ("seen", "head", "labels"),
    [
        (["10", "9", "-1"], None, ["-1", "9", "10"]),
        (["1", "0"], ["NEGATIVE", "POSITIVE"], ["NEGATIVE", "POSITIVE"]),
        (["positive"], ["NEGATIVE", "POSITIVE"], ["NEGATIVE", "POSITIVE"]),
        (["0", "1", "2"], ["NEGATIVE", "POSITIVE"], ["0", "1", "2"]),
        (["0", "1"], ["1", "2"], ["0", "1"]),
        (["0", "1"], ["negative", "neutral", "positive"], ["0", "1"]),
        (["1", "2"], ["negative", "neutral", "positive"], ["1", "2"]),
        (["0", "2"], ["negative", "neutral", "positive"], ["negative", "neutral", "positive"]),
        (["Good", "good", "good", "bad"], None, ["bad", "good"]),
        (["0", "1"] * 20 + ["about 1"], None, ["0", "1"]),
        (["3", "4.25"], None, "regression"),
    ],
)
def test_labels_are_the_heads_own_where_those_cover_the_records(seen, head, labels):
    assert choose_labels(seen, head, "a.csv") == labels


@pytest.mark.parametrize("seen", [["a"] * 50, [f"text {number}" for number in range(50)]])
def test_a_column_that_cannot_be_the_labels_is_refused(seen):
    with pytest.raises(InputError, match=r"check data\.label_field"):
        choose_labels(seen, None, "a.csv")


@pytest.mark.parametrize("kind", ["two token types", "one token type", "decoder", "lora"])
def test_a_classifier_learns_pairs_and_plain_transformers_agrees(bench, task_settings, kind):
    # A decoder would learn a few reviews by heart.
    rows, training = reviews(20, seed=1), reviews(1000 if kind == "decoder" else 120)
    settings = [*task_settings("classify", training), *LEARNING, "data.pair_field=text_pair"]
    if kind == "one token type":
        settings.append(f"model.name={tiny_tasks.write_bert(bench.folder / 'one', type_vocab_size=1)}")
    if kind == "decoder":
        settings += [f"model.name={bench.model}", "data.block_size=64", "train.steps=60"]
    if kind == "lora":
        settings.append("lora.rank=4")
    path = bench.write("dev.jsonl", as_lines(rows))
    run = bench.train(*settings, f"data.eval={path}")
    logits, config = plain_logits(run / "model", rows, pair=True)
    expected = [config.id2label[each] for each in logits.argmax(1).tolist()]
    folder = (run / "model").rename(bench.folder / "moved")  # it must know its pair's field by itself
    predicted = [json.loads(line) for line in bench.cli("predict", folder, path).out.splitlines()]
    assert config.id2label == {0: "bad", 1: "good"}
    assert [each["label"] for each in predicted] == expected
    assert [each["score"] for each in predicted] == pytest.approx(
        logits.softmax(1).amax(1).tolist(), abs=1e-5
    )
    truth, last = torch.tensor([config.label2id[row["label"]] for row in rows]), records(run, "eval")[-1]
    assert last["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, truth).item(), abs=1e-5)
    assert last["accuracy"] == pytest.approx((logits.argmax(1) == truth).float().mean().item())
    assert last["accuracy"] > 0.9
    assert f"truth:     {rows[0]['label']}" in (run / "sample.txt").read_text()


def test_a_model_that_classifies_by_its_end_token_trains(bench, task_settings):
    shape = {"eos_token_id": tiny.VOCABULARY + 1, "decoder_layers": 1, "decoder_attention_heads": 2}
    bart = tiny.write_encoder(bench.folder / "bart", "bart", **shape)
    assert records(bench.train(*task_settings("classify"), f"model.name={bart}", "train.steps=1"))


def test_regression_learns_and_plain_transformers_agrees(bench, task_settings):
    rows = [each | {"label": {"good": 1.5, "bad": -0.5}[each["label"]]} for each in reviews(120)]
    settings = task_settings("classify", rows)
    rows = [each | {"label": {"good": 1.5, "bad": -0.5}[each["label"]]} for each in reviews(60, seed=1)]
    run = bench.train(*settings, *LEARNING, f"data.eval={bench.write('dev.jsonl', as_lines(rows))}")
    guesses = plain_logits(run / "model", rows)[0][:, 0].tolist()
    expected = statistics.correlation([row["label"] for row in rows], guesses)
    assert column(run, "pearson", "eval")[-1] == pytest.approx(expected, abs=1e-4)
    assert expected > 0.9


def test_tokens_and_truncation_are_counted_without_padding(bench, task_settings):
    rows = [{"text": "good " * length, "label": length % 2} for length in (1, 2, 40)]
    run = bench.train(*task_settings("classify", rows), "train.steps=1")
    assert column(run, "tokens") == [3 + 4 + 32]
    assert "1 of 3 texts truncated, losing 10 tokens" in (run / "train.log").read_text()
    blocks = bench.cli("peek", run, "--step", 1, "--json").json["blocks"]
    assert {(len(each["tokens"]), each["label"]) for each in blocks} == {(3, "1"), (4, "0"), (32, "0")}


def test_the_real_cause_is_told_before_the_first_step(bench, task_settings, bert):
    def train(*more):
        return bench.cli("train", *bench.settings(*task_settings("classify"), *more))

    stray = bench.write("dev.csv", "text,label\ngood,good\nso so,neutral\n")
    train(f"data.eval={stray}").refused("dev.csv, line 3", '"neutral" is none of bad, good', "data.labels")
    train("data.labels=[good,awful]").refused("classify.jsonl, line", '"bad" is none of good, awful')
    train("data.label_field=stars").refused('no field "stars"', "text, text_pair, label")
    train("task=causal", "data.label_field=stars").refused("no effect on task=causal", "task to classify")
    train("data.block_size=129").refused("at most 128 tokens")
    small = tiny_tasks.write_bert(bench.folder / "small", vocab_size=100)
    train(f"model.name={small}").refused("only 100 embeddings")
    broken = tiny_tasks.write_bert(bench.folder / "broken")
    edit_weights(broken, lambda weights: weights.pop("bert.encoder.layer.1.output.dense.weight"))
    train(f"model.name={broken}").refused("bert.encoder.layer.1.output.dense.weight")
    bench.cli("eval", bert, "task=classify", f"data.eval={stray}").refused("has no head for task=classify")
    assert not records(bench.run)


def test_a_head_is_kept_for_its_own_labels_and_made_anew_for_others(bench, task_settings):
    def head_after(rows, name):
        settings = [*task_settings("classify", rows), f"model.name={first}", "train.lr=0", "train.steps=1"]
        run = bench.train(*settings, f"run={name}")
        model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
        return model.classifier.weight, (run / "train.log").read_text().count("a new head")

    first = bench.train(*task_settings("classify"), "train.steps=1") / "model"
    weight = transformers.AutoModelForSequenceClassification.from_pretrained(first).classifier.weight
    kept, told = head_after([{"text": "a", "label": number % 2} for number in range(4)], "kept")
    assert (torch.equal(kept, weight), told) == (True, 0)
    anew, told = head_after([{"text": "a", "label": label} for label in ("ham", "spam")], "anew")
    assert (torch.equal(anew, weight), told) == (False, 1)
    numbered = [{"text": "a", "label": label} for label in (1, 2)]
    first = bench.train(*task_settings("classify", numbered), "train.steps=1", "run=numbered") / "model"
    assert head_after([{"text": "a", "label": label} for label in (0, 1)], "shifted")[1] == 1
