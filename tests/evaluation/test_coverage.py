"""How much text an evaluation stands for: all of a small data.eval, and what is read of a compressed file."""

import gzip
from dataclasses import replace

import pytest
import torch
import transformers

from lmstream.base.run_directory import RunDirectory
from lmstream.run.describe import describe_regression
from lmstream.run.records import evaluation_losses
from lmstream.run.status import read_stored_status
from lmstream.training.evaluation.eval_set import EvaluationSet
from tests.kit import STEADY, column, records, same_weights, stored_status
from tools import tiny
from tools.tiny_tasks import as_lines, reviews

QUICK = [*STEADY, "sample.every=off"]


def test_the_final_score_is_on_all_872_rows_and_is_compared_on_the_sample(bench, task_settings):
    rows = [row | {"text": f"{row['text']} {number}"} for number, row in enumerate(reviews(872, seed=1))]
    dev = bench.write("dev.jsonl", as_lines(rows))
    settings = [
        *task_settings("classify"),
        *QUICK,
        f"data.eval={dev}",
        "eval.every=2",
        "eval.micro_batch=256",
    ]
    run = bench.train(*settings, "train.steps=4")
    first, _, last = evaluations = records(run, "eval")
    assert column(run, "blocks", "eval") == [512, 512, 872]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[str(row["label"])] for row in rows])
    assert last["loss"] == pytest.approx(model(**inputs, labels=labels).loss.item(), abs=1e-5)
    assert bench.cli("eval", run, "--json").json["loss"] == pytest.approx(last["loss"], abs=1e-5)
    card = (run / "model" / "README.md").read_text()
    assert "The last column is on the whole evaluation set of 872 blocks. The others are on the 512" in card
    losses = [first["loss"], last["first_set"]["loss"], last["loss"]]
    assert f"| loss | {' | '.join(f'{loss:.4f}' for loss in losses)} |" in card
    assert bench.cli("export", run, "--to", "half", "--dtype", "bf16").code == 0
    assert "872 blocks" in (bench.folder / "half" / "README.md").read_text()

    sampled = records(bench.train(*settings, "train.steps=4", "run=sampled", "eval.blocks=512"), "eval")
    assert sampled[-1]["blocks"] == 512
    assert last["change"] == pytest.approx(sampled[-1]["loss"] - first["loss"])
    assert evaluation_losses(evaluations) == pytest.approx({each["step"]: each["loss"] for each in sampled})


@pytest.fixture
def two_scripts(bench, small_pieces):
    """Settings for a gzip of four windows: two in Latin, and then two in Cyrillic."""
    texts = [tiny.prose(30, seed, letters) for letters in (tiny.LATIN, tiny.CYRILLIC) for seed in range(40)]
    lines = as_lines({"text": text, "padding": " " * 8000} for text in texts)  # a reader looks 64 kB ahead
    path = bench.write("both.jsonl.gz", gzip.compress(lines.encode(), compresslevel=0))
    small_pieces(path.stat().st_size // 8 + 1, 2)
    return [*QUICK, f"data.train={path}", "train.batch_size=32", "eval.every=1", "eval.blocks=10"]


def test_the_sample_follows_the_reading_of_a_compressed_file(bench, two_scripts):
    run = bench.train(*two_scripts, "train.lr=1e-2")
    evaluations, last = records(run, "eval"), stored_status(run)["step"]
    assert list(dict.fromkeys(round(each["covered"], 2) for each in evaluations)) == [0.25, 0.5, 0.75, 1]
    assert set(column(run, "blocks", "eval")) == {10}
    assert "10 blocks from " in (run / "train.log").read_text()

    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model)
    stored = EvaluationSet.read(run / "evaluation.tar")
    scored = tokenizer.batch_decode(stored.final().arrays["tokens"].tolist())
    latin = sum(text.isascii() for text in scored)
    assert 4 <= latin <= 6
    assert bench.cli("eval", run, "--json").json["loss"] == pytest.approx(evaluations[-1]["loss"], abs=1e-5)

    # A loss on the Latin beginning must not make an early step the best.
    assert evaluation_losses(evaluations).keys() == {x["step"] for x in evaluations if x["covered"] == 1}
    assert evaluations[-1]["change"] == evaluations[-1]["first_set"]["loss"] - evaluations[0]["loss"]
    assert stored_status(run)["model_step"] == last


def test_a_step_from_before_the_sample_moved_is_kept_and_exported_if_it_is_better(bench, small_pieces):
    lines = as_lines({"text": tiny.prose(30, seed), "padding": " " * 8000} for seed in range(80))
    path = bench.write("a.jsonl.gz", gzip.compress(lines.encode(), compresslevel=0))
    small_pieces(path.stat().st_size // 8 + 1, 2)
    settings = [*QUICK, f"data.train={path}", "train.batch_size=8", "eval.every=4", "eval.blocks=10"]
    run = bench.train(*settings, "checkpoint.keep=1", "train.lr=1e-2", "train.steps=12")
    assert bench.cli("resume", run, "train.lr=0.12", "train.steps=16", "eval.every=100").code == 0
    *_, good, bad = records(run, "eval")
    assert good["step"] == 12 and good["covered"] < bad["covered"]
    assert bad["loss"] > good["loss"] + 0.3
    status = stored_status(run)
    assert status["model_step"] == 12 and same_weights(run / "model", run / "checkpoints/step-00000012")
    assert bench.cli("export", run, "--best", "--to", "best").code == 0
    assert same_weights(run / "model", bench.folder / "best")

    ruined = bad | {"first_set": bad["first_set"] | {"loss": records(run, "eval")[0]["loss"] + 1}}
    warning = describe_regression(replace(read_stored_status(RunDirectory.at(run)), evaluation=ruined))
    assert "worse than the one that it began from" in warning and "model/ holds step 12" in warning


@pytest.mark.long
def test_later_blocks_are_never_trained_on_and_survive_a_resume_and_a_new_plan(bench, two_scripts):
    settings = [*two_scripts, "train.batch_size=128", "train.steps=4"]
    whole, run = bench.train(*settings, "run=whole"), bench.train(*settings, "train.steps=2")
    assert bench.cli("resume", run, "train.steps=4").code == 0
    assert same_weights(whole / "model", run / "model")
    assert column(run, "loss", "eval") == column(whole, "loss", "eval")

    stored = EvaluationSet.read(run / "evaluation.tar")
    held = {tuple(block) for block in stored.with_later_draws().arrays["tokens"].tolist()}
    assert len(held) > 10

    def epoch_at(step):
        return {tuple(x["tokens"]) for x in bench.cli("peek", run, "--step", step, "--json").json["blocks"]}

    assert not held & set().union(*map(epoch_at, range(1, 5)))
    assert bench.cli("resume", run, "--replan", "train.steps=5", "train.batch_size=5000").code == 0
    assert len(again := epoch_at(5)) > 150 and not held & again
