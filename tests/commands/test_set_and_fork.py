"""`lmstream set`, `lmstream fork` and `lmstream status --all`."""

import shutil

from lmstream.run.charts import chart
from lmstream.run.records import RecordFile
from tests.kit import (
    OPEN_ENDED,
    STEADY,
    checkpoint_steps,
    column,
    journal,
    last_step,
    same_weights,
    stored_status,
)


def test_a_live_run_takes_a_change_at_the_step_that_is_reported(bench, quick_polls):
    process, run = bench.fork("train", *bench.settings(*OPEN_ENDED, "eval.blocks=2")), bench.run
    bench.wait_for(lambda: last_step(run) > 2, process)
    bench.cli("set", run, "train.lr=5e-4", "train.batch_size=2").refused("train.batch_size needs a restart")
    bench.cli("set", run, "seed=1").refused("seed")
    bench.cli("set", run, "train.schedule=cosine").refused("train.schedule=wsd")
    bench.cli("set", run).refused("no setting")

    changes = ["train.lr=5e-4", "checkpoint.every=2", "checkpoint.keep=1", "sample.every=2"]
    told = bench.cli("set", run, *changes, "sample.prompts=[abc]")
    [step] = (entry["step"] for entry in journal(run) if entry["kind"] == "change")
    assert f"after step {step:,}, train.lr changes from 0.001 to 0.0005" in told.out
    bench.wait_for(lambda: last_step(run) > step + 10, process)
    bench.cli("set", run, "train.steps=3").refused("without cooling down", "lmstream finish")
    assert bench.cli("finish", run, "--steps", 1).code == process.wait() == 0

    assert column(run, "lr")[step - 1 : step + 1] == [1e-3, 5e-4]
    assert RecordFile(run / "samples.jsonl").of_kind("sample")[-1]["prompts"] == ["abc"]
    assert len(checkpoint_steps(run)) <= 3  # the newest, the best, and the last healthy one
    assert "lr: 0.0005" in (run / "config.yaml").read_text()
    assert not any((run / "requests").iterdir())
    assert stored_status(run)["model_step"] == last_step(run)


def test_a_stopped_run_keeps_a_change_for_its_next_start(bench):
    run = bench.train(*STEADY, "train.steps=2")
    assert "at the next start" in bench.cli("set", run, "train.steps=4", "train.batch_size=2").out
    bench.cli("set", run, "data.block_size=16").refused("data.block_size")
    bench.train(*STEADY, "train.steps=2")
    assert column(run, "tokens") == [256, 512, 576, 640]


def test_a_fork_shares_files_goes_its_own_way_and_outlives_its_trunk(bench):
    trunk = bench.train(*STEADY, "lora.rank=2", "train.steps=6", "checkpoint.milestones=[3]")
    before = {path: path.read_bytes() for path in trunk.rglob("*") if path.is_file()}
    same, other = bench.folder / "runs/same", bench.folder / "runs/more/other"
    assert "share its files" in bench.cli("fork", trunk, "--to", same, "--step", 3).out
    assert bench.cli("fork", trunk, "--to", other, "--step", 3, "train.lr=1e-4").code == 0
    for name in ("base/model.safetensors", "checkpoints/step-00000003/adapter_model.safetensors"):
        assert (same / name).samefile(trunk / name)

    listed = bench.cli("status", "--all", "--json").json
    assert [(each["state"], each["step"]) for each in listed] == [
        ("stopped", 3),
        ("finished", 6),
        ("stopped", 3),
    ]
    names = [line.split()[0] for line in bench.cli("status", "--all", "runs").out.splitlines()]
    assert names == ["run", "runs/more/other", "runs/one", "runs/same"]

    bench.cli("fork", trunk, "--to", same).refused("same")
    bench.cli("fork", trunk, "--to", "new", "--step", 4).refused("no checkpoint of step 4", "3")
    bench.cli("fork", trunk, "--to", "new", "seed=1").refused("seed")
    assert not (bench.folder / "new").exists()

    assert bench.cli("resume", other).code == 0
    assert column(other, "lr") == [1e-3] * 3 + [1e-4] * 3
    assert before == {path: path.read_bytes() for path in trunk.rglob("*") if path.is_file()}
    shutil.move(trunk / "model", "trunk-model")
    shutil.rmtree(trunk)
    assert bench.cli("resume", same).code == 0
    assert same_weights(same / "model", bench.folder / "trunk-model")


def test_the_curve_is_drawn_to_scale():
    assert chart([4.0, 3.0, 2.0], 30).splitlines() == [
        "4.000 │█",
        "      │█",
        "      │█▁",
        "      │██",
        "      │██",
        "2.000 │██▁",
        "      0 step 30",
    ]
