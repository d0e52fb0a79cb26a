"""`train.lr=auto`."""

import json

import pytest

import lmstream
from lmstream.base.config import dotted
from lmstream.training.start.default_rate import rate_settings
from tests.kit import STEADY, column, journal
from tools import tiny

pytestmark = pytest.mark.usefixtures("no_export")

SHORT = [*STEADY, "eval.blocks=0", "sample.every=off"]


def without_rate(bench, *overrides):
    return [each for each in bench.settings(*SHORT, *overrides) if each != "train.lr=1e-3"]


def as_if_begun_by_a_release(run):
    start, *later = journal(run)
    del start["rules"]
    (run / "journal.jsonl").write_text("".join(f"{json.dumps(entry)}\n" for entry in [start, *later]))


@pytest.mark.parametrize(("recipe", "rate"), [([], 1e-4), (["model.from_scratch=true"], 6e-4)])
def test_each_recipe_trains_at_its_own_rate_also_when_its_command_is_repeated(bench, recipe, rate):
    for steps in (1, 2):
        assert bench.cli("train", *without_rate(bench, *recipe, f"train.steps={steps}")).code == 0
    assert column(bench.run, "lr") == [rate, rate]


@pytest.mark.parametrize(("size", "rate"), [(0.02, 1.1e-3), (0.18, 3.3e-3)])
def test_adapters_on_nine_times_larger_weights_get_three_times_the_rate(bench, size, rate):
    base = tiny.write_model(bench.folder / "base", "llama", initializer_range=size)
    for steps in (1, 2):
        settings = without_rate(bench, f"model.name={base}", "lora.rank=2", f"train.steps={steps}")
        assert bench.cli("train", *settings).code == 0
    first, resumed = column(bench.run, "lr")
    assert first == resumed == pytest.approx(rate, rel=0.05)


@pytest.mark.parametrize(
    ("recipe", "parameters", "published"),
    [
        ({"lora.rank": 64}, 7e9, 2e-4),  # QLoRA
        ({"lora.rank": 64}, 65e9, 1e-4),
        ({"model.from_scratch": True}, 125e6, 6e-4),  # GPT-3
        ({"model.from_scratch": True}, 6.7e9, 1.2e-4),
        ({}, 7e9, 2e-5),  # Alpaca
        ({"task": "qa"}, 340e6, 3e-5),  # BERT large on SQuAD
    ],
)
def test_the_rate_is_near_the_published_one_for_a_model_of_that_size(recipe, parameters, published):
    picked = rate_settings(dotted.build(dotted.PLACEHOLDERS | recipe), int(parameters))
    assert picked["train.lr"] == pytest.approx(published, rel=0.3)


def test_a_final_rate_above_the_automatic_one_is_refused(bench):
    bench.cli("train", *without_rate(bench, "train.min_lr=0.1")).refused(
        "train.min_lr=0.1", "train.lr=0.0001"
    )


def test_a_run_with_the_earlier_default_keeps_its_rate_when_its_command_is_repeated(bench):
    run = bench.train(*SHORT, "lora.rank=2", "train.lr=5e-5", "train.steps=1")
    as_if_begun_by_a_release(run)
    lmstream.resume(run, ["train.lr=2e-5", "train.steps=2"])
    assert bench.cli("train", *without_rate(bench, "lora.rank=2", "train.steps=3")).code == 0
    assert column(run, "lr") == [5e-5, 2e-5, 2e-5]


def test_so_does_a_run_that_came_to_the_earlier_default_later(bench):
    run = bench.train(*SHORT, "lora.rank=2", "train.steps=1")
    bench.train(*SHORT, "lora.rank=2", "train.lr=5e-5", "train.steps=2")
    as_if_begun_by_a_release(run)
    assert bench.cli("train", *without_rate(bench, "lora.rank=2", "train.steps=3")).code == 0
    assert column(run, "lr") == [1e-3, 5e-5, 5e-5]
