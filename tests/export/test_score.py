"""The score on an export's card is that of its files, and rounding keeps what the run gained."""

import json
import re
import shutil

import pytest
import torch
import transformers

from lmstream.base.run_directory import RunDirectory
from lmstream.engine.device.device import Device
from lmstream.engine.optimizers.rounding import dither, rounded, rounding_noise
from lmstream.run.checkpoint_store import MANIFEST, STATE, new_checkpoint, read_state
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.export import model_folder
from tests.kit import STEADY, column, edit_weights, same_weights, stored_tensors
from tools import tiny

GENTLE = [
    *STEADY,
    "train.steps=20",
    "eval.every=1000",
    "data.eval=valid.txt",
    "eval.blocks=32",
    "sample.every=off",
]
# Most updates are then smaller than half the gap between two values of bf16.
RECIPES = {"full": ["train.lr=1e-5"], "lora": ["lora.rank=16", "train.lr=1e-4"]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "bf16"
    return tiny.write_model(
        folder, "llama", torch.bfloat16, hidden_size=128, num_hidden_layers=1, initializer_range=0.2
    )


@pytest.fixture(autouse=True)
def valid(bench):
    bench.write("valid.txt", tiny.prose(600, seed=5))


def plain_loss(folder, run):
    """As a user loads it, in the dtype of its config, and then in exact arithmetic."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    ids = torch.tensor(
        EvaluationSet.read(RunDirectory.at(run).evaluation_set).final().arrays["tokens"].astype(int)
    )
    return model(ids, labels=ids).loss.item()


def card_loss(folder):
    card = (folder / "README.md").read_text()
    assert "| these files |" in card
    return float(re.search(r"^\| loss \|.* (\S+) \|$", card, re.MULTILINE)[1])


def share_kept(folder, run):
    before, after = column(run, "loss", "eval")
    return (before - plain_loss(folder, run)) / (before - after)


def round_to_nearest(monkeypatch):
    monkeypatch.setattr(model_folder, "rounded", lambda exact, dtype, seed: exact.to(dtype))


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_export_in_bf16_keeps_the_gain_and_has_its_own_score(bench, base, recipe):
    run = bench.train(*GENTLE, f"model.name={base}", *RECIPES[recipe])
    assert {each.dtype for each in stored_tensors(run / "model").values()} == {torch.bfloat16}
    assert share_kept(run / "model", run) > 0.97
    assert card_loss(run / "model") == pytest.approx(plain_loss(run / "model", run), abs=6e-5)
    assert bench.cli("export", "--to", "again").code == 0
    assert same_weights(bench.folder / "again", run / "model")


def test_bf16_autocast_gains_what_fp32_does_from_a_bf16_base(bench, base):
    def train(*settings):
        return bench.train(*GENTLE, f"model.name={base}", *RECIPES["full"], *settings)

    exact = train("run=exact")
    run = train("train.precision=bf16")
    before, after = column(exact, "loss", "eval")
    assert plain_loss(base, run) == pytest.approx(before, abs=1e-5)
    assert before - plain_loss(run / "model", run) == pytest.approx(before - after, rel=0.1)
    for name, steps in [("whole", 2), ("resumed", 1), ("resumed", 2)]:
        train("train.precision=bf16", "eval.blocks=0", f"run={name}", f"train.steps={steps}")
    assert same_weights(bench.folder / "resumed/model", bench.folder / "whole/model")


def test_dithering_changes_no_weight_that_autocast_sees():
    drawn = torch.randn(300_000, generator=torch.Generator().manual_seed(0))
    stored = torch.cat([drawn, torch.tensor([0.0, -0.0, 1.0, -0.5]).repeat(1000)]).bfloat16()
    weight = stored.float()
    dither(weight, rounding_noise(0, Device.choose("cpu", "bf16")))
    assert torch.equal(weight.bfloat16(), stored)
    seen = (weight * 1.0005).bfloat16().double().abs().sum() / stored.double().abs().sum()
    assert seen - 1 == pytest.approx(0.0005, rel=0.05)


def test_rounding_that_loses_the_gain_is_caught(bench, base, monkeypatch):
    round_to_nearest(monkeypatch)
    outcome = bench.cli("train", *bench.settings(*GENTLE, f"model.name={base}", *RECIPES["lora"]))
    assert "so it is written in float32" in outcome.err
    assert share_kept(bench.run / "model", bench.run) == pytest.approx(1, abs=0.01)

    outcome = bench.cli("export", "--to", "asked", "--dtype", "bf16")
    kept = share_kept(bench.folder / "asked", bench.run)
    assert kept < 0.9
    assert int(re.search(r"loses (\d+)%", outcome.err)[1]) == pytest.approx(100 * (1 - kept), abs=1)
    assert card_loss(bench.folder / "asked") == pytest.approx(plain_loss("asked", bench.run), abs=6e-5)


def test_a_released_checkpoint_whose_rounding_lost_the_gain_is_rounded_anew(bench, base):
    run = bench.train(*GENTLE, f"model.name={base}", *RECIPES["lora"])
    [checkpoint] = (run / "checkpoints").glob("step-*")
    with new_checkpoint(bench.folder / "released") as folder:
        shutil.copytree(checkpoint, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(MANIFEST))
        state = read_state(folder)
        del state["precision"]
        (folder / STATE).write_text(json.dumps(state))
    shutil.rmtree(checkpoint)
    (bench.folder / "released").rename(checkpoint)
    outcome = bench.cli("export", "--to", "out")
    assert outcome.out.count("the export itself has") == 2
    assert same_weights(bench.folder / "out", run / "model")


def test_the_card_has_the_score_of_the_files_even_if_the_logit_check_misses_a_fault(bench, monkeypatch):
    write_model = model_folder.write_model

    def spoil_late_positions(model, spec, folder, dtype):
        write_model(model, spec, folder, dtype)
        edit_weights(folder, lambda weights: weights["transformer.wpe.weight"][20:].fill_(1)[:, ::2].neg_())

    monkeypatch.setattr(model_folder, "write_model", spoil_late_positions)
    outcome = bench.cli("train", *bench.settings(*GENTLE))
    assert "of what the run gained" in outcome.err
    assert share_kept(bench.run / "model", bench.run) < 0.9
    assert card_loss(bench.run / "model") == pytest.approx(
        plain_loss(bench.run / "model", bench.run), abs=6e-5
    )


def test_an_average_has_its_own_score(bench, base):
    run = bench.train(*GENTLE, f"model.name={base}", "checkpoint.every=10", "eval.blocks=auto")
    assert bench.cli("export", "--average", 2, "--to", "mean").code == 0
    assert card_loss(bench.folder / "mean") == pytest.approx(plain_loss("mean", run), abs=6e-5)


def test_an_export_that_cannot_be_scored_is_written_and_says_so(bench, monkeypatch):
    monkeypatch.setattr("lmstream.training.scored_export.usable_memory", lambda device: 1000)
    run = bench.train(*GENTLE, "train.steps=1", "lora.rank=2")
    assert "do not fit on cpu" in (run / "train.log").read_text()
    assert "the exported files were not scored" in (run / "model/README.md").read_text()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_the_mean_of_small_updates_and_every_untouched_weight(dtype):
    weights = torch.randn(1500, 1500, generator=torch.Generator().manual_seed(0)).to(dtype).float()
    assert torch.equal(rounded(weights, dtype, seed=0).float(), weights)
    growth = torch.finfo(dtype).eps / 10
    trained = weights * (1 + growth)
    assert torch.equal(trained.to(dtype).float(), weights)
    found = rounded(trained, dtype, seed=0).double().abs().sum() / weights.double().abs().sum()
    assert found - 1 == pytest.approx(growth, rel=0.03)
