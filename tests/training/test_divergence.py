import json
import random
import shutil
import string

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import lmstream
from lmstream.data import corpora
from lmstream.data.files.plan import Plan
from lmstream.data.loader import Position
from lmstream.data.source import SourcePosition
from lmstream.engine import fp16_overflow
from lmstream.run.events import Rollback
from lmstream.training.loop import rollback
from lmstream.training.loop.loss_health import NOT_FINITE, SPIKE, LossHealth
from tests.kit import (
    NOTIFY,
    STEADY,
    alerts,
    checkpoint_steps,
    column,
    edit_weights,
    journal,
    records,
    same_weights,
    stored_status,
)
from tools import samples, tiny
from tools.checks import healthy_runs


def rollbacks_of(run):
    return [entry for entry in journal(run) if entry["kind"] == "rollback"]


@pytest.fixture
def poisoned(bench, spec):
    """A model with finite weights, whose loss is NaN for any block with a tilde."""
    [tilde] = spec.tokenizer.encode_prompt("~")
    base = tiny.write_model(bench.folder / "base", tie_word_embeddings=False)
    edit_weights(base, lambda weights: weights["transformer.wte.weight"][tilde, ::2].fill_(3e38))
    bench.write("valid.txt", tiny.prose(300, 9))
    return [f"model.name={base}", "data.eval=valid.txt", "sample.every=off", *STEADY]


@pytest.fixture
def in_order(bench, monkeypatch):
    """Writes a corpus that trains in the order written, as one large archive does."""
    monkeypatch.setattr(corpora, "new_plan", lambda files: Plan(files, 1500, 1))
    (bench.corpus / "a.txt").unlink()

    def write(*texts):
        text = "".join(texts).encode()
        members = {f"{start:06d}.txt": text[start : start + 2000] for start in range(0, len(text), 2000)}
        bench.write("corpus/a.zip", samples.zip_of(members))

    return write


@pytest.mark.parametrize(("lr", "symptom"), [("1e30", "non-finite"), ("30", "jumped")])
def test_a_rate_that_diverges_exits_three_with_the_good_checkpoints_whole(bench, lr, symptom):
    run = bench.train(*STEADY, "train.steps=10", "checkpoint.every=2", "checkpoint.keep=1", NOTIFY)
    shutil.copytree(run / "checkpoints/step-00000010", "healthy")
    failed = bench.cli("resume", "train.steps=60", f"train.lr={lr}")
    assert (failed.code, symptom in failed.err, "train.lr=" in failed.err) == (3, True, True)
    assert [entry["gave_up"] for entry in rollbacks_of(run)] == [False, False, False, True]
    assert [alert["event"] for alert in alerts(bench.folder)] == ["finish", *["rollback"] * 3, "failure"]
    assert (stored_status(run)["state"], stored_status(run)["rollbacks"]) == ("failed", 3)
    assert checkpoint_steps(run) == [10]
    assert same_weights(run / "checkpoints/step-00000010", bench.folder / "healthy")
    for path in run.rglob("model.safetensors"):
        assert all(each.isfinite().all() for each in load_file(path).values())

    lmstream.resume(run, ["train.steps=30", "train.lr=1e-3"])
    whole = bench.train(*STEADY, "train.steps=30", "run=runs/whole")
    assert column(run, "batch") == column(whole, "batch")
    assert same_weights(run / "model", whole / "model")


@pytest.mark.parametrize("length", ["train.steps=1", "train.steps=5", "train.epochs=1"])
def test_a_run_too_short_for_the_alarm_still_does_not_finish_broken(bench, length):
    assert bench.cli("train", *bench.settings(*STEADY, length, "train.lr=1e30")).code == 3
    assert not (bench.run / "model").exists()


def test_weights_that_are_not_finite_are_never_saved(bench):
    failed = bench.cli("train", *bench.settings(*STEADY, "train.lr=1e39", "checkpoint.every=1"))
    assert (failed.code, "weights are not finite" in failed.err) == (3, True)
    assert not list(bench.run.rglob("*.safetensors"))


def test_a_nan_step_is_shown_and_counted_and_changes_no_weight_or_moment(bench, poisoned, no_export):
    bench.write("corpus/a.txt", tiny.prose(1500) + "~" + tiny.prose(1500, 1))
    run = bench.train(
        *poisoned, "train.epochs=2", "log.every=1000", "checkpoint.every=1", "checkpoint.keep=99"
    )
    skipped = [record for record in records(run) if record["skipped"]]
    assert [record["loss"] for record in skipped] == [None, None]
    assert (stored_status(run)["skipped_steps"], rollbacks_of(run)) == (2, [])
    step = skipped[1]["step"]
    assert f"step {step} was skipped" in bench.cli("status").out
    for name in ("model.safetensors", "optimizer-00001.safetensors"):
        before, after = (run / f"checkpoints/step-{each:08d}" / name for each in (step - 1, step))
        assert before.read_bytes() == after.read_bytes()


def test_a_stretch_of_bad_batches_is_passed_over_and_a_restart_obeys_the_journal(bench, poisoned, in_order):
    in_order(
        tiny.prose(6000), tiny.prose(1500, 1).replace("\n", "~\n").replace(" a", " ~"), tiny.prose(6000, 2)
    )
    run = bench.train(*poisoned, "checkpoint.every=4", "checkpoint.keep=99")
    [first, *_] = rollbacks_of(run)
    assert stored_status(run)["state"] == "finished"
    assert first["step"] == first["well_through"] // 4 * 4
    assert column(run, "step") == list(range(1, len(records(run)) + 1))
    assert list((run / "checkpoints").glob("rolled-back-*"))
    digests, after = column(run, "batch"), first["well_through"] + 1
    assert bench.cli("peek", "--step", after, "--json").json["batch"] == digests[after - 1]

    # As if killed just after the journal was written: void checkpoints are still in their places.
    (run / "model").rename("first")
    last = rollbacks_of(run)[-1]
    for step in checkpoint_steps(run):
        if step > last["step"]:
            shutil.rmtree(run / f"checkpoints/step-{step:08d}")
    void = max((run / "checkpoints").glob("rolled-back-*"), key=lambda folder: folder.name[-8:])
    void.rename(void.with_name(void.name[-13:]))
    lmstream.resume(run)
    assert column(run, "batch") == digests
    assert same_weights(run / "model", bench.folder / "first")


def test_harder_text_is_not_taken_for_a_spike(bench, in_order):
    chance = random.Random(0)
    easy = " ".join(chance.choices(["ab", "cd", "ef"], k=20_000))
    in_order(easy, "".join(chance.choices(string.ascii_uppercase + string.digits + " ", k=14_000)))
    run = bench.train(*STEADY, "eval.blocks=0", "train.lr=3e-4", "train.epochs=1")
    losses = column(run, "loss")
    assert health_after(losses).alarm == SPIKE, "by the losses alone, this is a spike"
    assert (stored_status(run)["state"], rollbacks_of(run)) == ("finished", [])


def test_a_regression_with_noisy_losses_is_not_rolled_back_unless_it_breaks(bench):
    recipe = healthy_runs.write_recipe(bench.folder, "regression", seed=12)
    assert healthy_runs.rollbacks_in(bench.run, [*recipe, "train.steps=60"]) == 0
    assert stored_status(bench.run)["state"] == "finished"
    assert healthy_runs.rollbacks_in(
        bench.folder / "broken", [*recipe, *STEADY, "train.steps=3", "train.lr=30"]
    )


@pytest.mark.parametrize(("task", "rate"), [("qa", 30), ("classify", 30), ("regression", 3)])
def test_a_loss_in_the_hundreds_is_not_excused_as_harder_text_or_as_noise(bench, task, rate):
    recipe = healthy_runs.write_recipe(bench.folder, task, seed=1)
    assert healthy_runs.rollbacks_in(
        bench.run, [*recipe, "train.steps=25", "train.schedule=constant", f"train.lr={rate}"]
    )


def test_with_rollback_off_a_divergence_is_only_warned_of(bench):
    run = bench.train(*STEADY, "train.rollback=false", "train.lr=30", "train.steps=25", NOTIFY)
    assert (stored_status(run)["state"], rollbacks_of(run)) == ("finished", [])
    assert "the loss has jumped and stays high" in str(stored_status(run)["warnings"])
    assert [alert["event"] for alert in alerts(bench.folder)].count("divergence") == 1


def test_with_rollback_off_weights_that_are_not_finite_end_the_run(bench):
    failed = bench.cli(
        "train", *bench.settings(*STEADY, "train.rollback=false", "train.lr=1e39", "train.steps=2")
    )
    assert (failed.code, "weights are not finite" in failed.err, rollbacks_of(bench.run)) == (3, True, [])
    assert not list(bench.run.rglob("*.safetensors"))


def test_a_loss_scale_that_sinks_under_a_normal_loss_is_a_divergence(bench):
    def shrink(weights):
        for name, each in weights.items():
            each.mul_(0 if "c_proj" in name else 1e-9 if ".wte." in name or ".wpe." in name else 1)

    base = tiny.write_model(bench.folder / "base", tie_word_embeddings=False, layer_norm_epsilon=1e-30)
    edit_weights(base, shrink)
    recipe = [f"model.name={base}", "train.precision=fp16", "train.steps=50", "train.batch_size=2"]
    failed = bench.cli("train", *bench.settings(*recipe))
    assert (failed.code, "loss scale has collapsed" in failed.err, "train.precision=bf16" in failed.err) == (
        3,
        True,
        True,
    )
    assert all(5 < loss < 7 for loss in column(bench.run, "loss"))


def health_after(losses):
    health = LossHealth()
    for step, loss in enumerate(losses, 1):
        health = health.after(
            step, Position(places=(SourcePosition(taken=step),)), 1, loss, loss is None, None
        )
        if health.alarm:
            break
    return health


@given(st.lists(st.floats(2.5, 3.5), min_size=1, max_size=200), st.integers(0, 9))
def test_noise_and_a_short_upset_raise_no_alarm(losses, upset):
    health = health_after([*losses, *[None] * upset, *[3.0] * 30])
    assert (health.alarm, health.healthy_through) == (None, len(losses) + upset + 29)


@pytest.mark.parametrize(
    ("trouble", "symptom"),
    [
        ([None] * 10, NOT_FINITE),
        ([None, 3.0] * 30, NOT_FINITE),
        ([9.0] * 20, SPIKE),
        ([9.0] * 18 + [None], SPIKE),
    ],
)
def test_lasting_trouble_is_traced_to_the_update_before_it(trouble, symptom):
    health = health_after([3.0] * 50 + trouble)
    assert (health.alarm, health.healthy_through, health.reference.start.blocks) == (symptom, 49, 50)


def test_a_slow_climb_is_a_spike_too():
    assert health_after([3.0] * 50 + torch.linspace(3, 8, 200).tolist()).alarm == SPIKE


def test_rollbacks_count_as_futile_only_without_progress_between_them():
    def entry(from_step):
        return Rollback(
            step=0, from_step=from_step, passed_over=((), ()), gave_up=False, well_through=from_step - 20
        )

    assert rollback.failed_rollbacks([entry(100), entry(110), entry(150)], 160) == 3
    assert rollback.failed_rollbacks([entry(100), entry(5000), entry(5010)], 5000) == 2
    assert rollback.failed_rollbacks([entry(100), entry(110), entry(150)], 9000) == 0


def test_futile_rollbacks_never_eat_into_the_good_checkpoints(bench, monkeypatch):
    monkeypatch.setattr(fp16_overflow.Fp32Modules, "_with_large_values", lambda _: [])  # the start misses it
    base = tiny.write_model(bench.folder / "base")
    edit_weights(
        base, lambda weights: weights["transformer.h.0.mlp.c_fc.bias"][:1].fill_(-1e5)
    )  # only fp16 minds
    run = bench.train(
        f"model.name={base}", *STEADY, "train.steps=8", "checkpoint.every=2", "checkpoint.keep=3"
    )
    stopped = json.loads((run / "checkpoints/step-00000006/state.json").read_text())
    assert stopped["learner"]["health"]["well_through"] == 5, "no later step has proved it"
    shutil.rmtree(run / "checkpoints/step-00000008")
    assert bench.cli("resume", "train.precision=fp16", "train.steps=99").code == 3
    assert (checkpoint_steps(run), [entry["step"] for entry in rollbacks_of(run)]) == ([4], [4] * 4)


def test_damage_after_a_rollback_is_still_damage(bench):
    assert bench.cli("train", *bench.settings(*STEADY, "train.lr=1e30", "train.steps=4")).code == 3
    lmstream.resume(bench.run, ["train.lr=1e-3"])
    (bench.run / "checkpoints/step-00000004/state.json").write_text("{")
    bench.cli("resume", "train.steps=5").refused("every checkpoint is damaged", "state.json")


def test_an_evaluation_far_worse_than_the_best_is_warned_of(bench):
    bench.write("valid.txt", tiny.prose(500, letters=tiny.CYRILLIC))
    run = bench.train(*STEADY, "data.eval=valid.txt", "train.lr=1e-2", "train.steps=60", NOTIFY)
    assert "evaluation loss has risen" in str(stored_status(run)["warnings"])
    assert [alert["event"] for alert in alerts(bench.folder)] == ["worse evaluation", "finish"]
