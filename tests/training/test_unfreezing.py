import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import lmstream
from lmstream.base.config.schema import UnfreezeSettings
from lmstream.engine.model.freezing import layers_by_stage
from tests.kit import STEADY, column, same_weights, stored_status
from tools import tiny


def layers_in(names):
    return sorted(
        {int(found[1]) for name in names if (found := re.search(r"\.(?:h|layers?)\.(\d+)\.", name))}
    )


def with_state(checkpoint):
    return [name for path in checkpoint.glob("optimizer-*") for name in load_file(path)]


def unfreezings(run):
    return sorted(
        {int(step) for step in re.findall(r"after step (\d+), .* unfrozen", (run / "train.log").read_text())}
    )


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "bert"])
def test_layers_thaw_from_both_ends_and_a_resume_across_a_stage_is_exact(bench, family):
    masked = family == "bert"
    base = (tiny.write_encoder if masked else tiny.write_model)(
        bench.folder / "base", family, num_hidden_layers=5
    )
    recipe = [
        f"model.name={base}",
        "unfreeze.at=2",
        "checkpoint.milestones=2",
        *STEADY,
        *(["task=masked"] * masked),
    ]
    whole = bench.train(*recipe, "train.steps=8", "run=runs/whole")
    for steps in (2, 5, 8):
        run = bench.train(*recipe, f"train.steps={steps}")
    assert same_weights(run / "model", whole / "model")
    before = load_file(base / "model.safetensors")
    for step, expected in {2: [], 4: [0, 4], 6: [0, 1, 3, 4], 8: [0, 1, 2, 3, 4]}.items():
        checkpoint = whole / f"checkpoints/step-{step:08d}"
        after = load_file(checkpoint / "model.safetensors")
        changed = [
            name for name in before.keys() & after.keys() if not torch.equal(before[name], after[name])
        ]
        assert layers_in(changed) == layers_in(with_state(checkpoint)) == expected
        assert changed


def test_a_plateau_thaws_the_next_layers_whenever_the_run_is_resumed(bench):
    base = tiny.write_model(bench.folder / "base", num_hidden_layers=4)
    recipe = [
        f"model.name={base}",
        "unfreeze.at=plateau",
        "unfreeze.min_gain=0.04",
        "eval.every=4",
        "train.lr=1e-2",
        *STEADY,
    ]
    whole = bench.train(*recipe, "train.steps=29", "run=runs/whole")
    steps, losses = (column(whole, name, "eval")[:-1] for name in ("step", "loss"))
    level = [
        step for step, before, now in zip(steps[1:], losses, losses[1:], strict=False) if now > 0.96 * before
    ]
    assert level[0] > 4
    assert unfreezings(whole) == [0, *level[:2]]
    for steps in (level[0] - 1, level[0], level[0] + 1, 29):
        run = bench.train(*recipe, f"train.steps={steps}")
    assert same_weights(run / "model", whole / "model")


def test_a_level_may_be_raised_or_lowered_on_resume(bench, no_export):
    base = tiny.write_model(bench.folder / "base", num_hidden_layers=4)
    run = bench.train(f"model.name={base}", "unfreeze.level=0", "train.steps=1")
    for step, (level, expected) in enumerate({"1": [0, 3], "null": [0, 1, 2, 3], "0": [0]}.items(), 2):
        lmstream.resume(run, [f"unfreeze.level={level}", f"train.steps={step}"])
        assert layers_in(with_state(run / f"checkpoints/step-{step:08d}")) == expected


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["unfreeze.at=plateau", "eval.every=10m"], ["eval.every"]),
        (["unfreeze.at=[5,9]", "unfreeze.layers=[1]"], ["different lengths"]),
        (["unfreeze.layers=[1]"], ["no effect"]),
        (["unfreeze.at=5", "unfreeze.level=1"], ["unfreeze.level"]),
    ],
)
def test_settings_that_contradict_each_other_are_refused(bench, settings, words):
    bench.cli("train", *bench.settings(*settings)).refused(*words)


@given(
    st.integers(1, 200), st.integers(1, 9) | st.lists(st.integers(1, 99), min_size=1, unique=True).map(sorted)
)
def test_the_usual_stages_rise_from_no_layer_to_all_within_the_steps_given(layers, at):
    stages = layers_by_stage(UnfreezeSettings(at=at), layers)
    assert (stages, stages[0], 2 * stages[-1] >= layers) == (sorted(set(stages)), 0, True)
    assert isinstance(at, int) or len(stages) <= len(at) + 1


def test_a_run_too_short_for_its_stages_says_so_at_both_ends(bench, no_export):
    short = str(stored_status(bench.train("unfreeze.at=5", "train.steps=5"))["warnings"])
    assert ("will never be trained" in short, "still frozen" in short) == (True, True)
    assert "frozen" not in str(lmstream.resume(bench.run, ["train.steps=6"])["warnings"])
