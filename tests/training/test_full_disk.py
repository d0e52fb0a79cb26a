"""Real file-size limits, and a real disk of a few megabytes."""

import os
import resource
import shutil
from functools import partial
from pathlib import Path

import psutil
import pytest

import lmstream
from lmstream.run.checkpoint_store import find_damage
from lmstream.run.save_retry import SaveRetryPolicy
from tests.forked import command_line
from tests.kit import (
    ENDLESS,
    NOTIFY,
    OWN_MOUNTS,
    STEADY,
    alerts,
    can_run,
    checkpoint_steps,
    column,
    last_step,
    stored_status,
)

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="sets the limits of another process")


def limit_files(process, size):
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def with_files_up_to(size, *arguments):
    limit_files(psutil.Process(), size)
    command_line(*arguments)


def test_failed_saves_and_log_writes_cost_no_training_and_no_record(bench, quick_polls):
    process = bench.fork("train", *bench.settings(ENDLESS, "checkpoint.every=20", NOTIFY), output=os.devnull)
    run = bench.run
    bench.wait_for(lambda: checkpoint_steps(run), process)
    limit_files(process, (run / "metrics.jsonl").stat().st_size + 5000)  # and under a checkpoint's size
    bench.wait_for(
        lambda: len([each for each in stored_status(run)["warnings"] if "cannot write" in each]) == 2, process
    )
    kept, stuck = checkpoint_steps(run), stored_status(run)["step"]
    bench.wait_for(lambda: stored_status(run)["step"] > stuck + 50, process)
    assert checkpoint_steps(run) == kept
    assert not any(find_damage(run / f"checkpoints/step-{step:08d}") for step in kept)
    assert "bytes" in stored_status(run)["save_error"]
    assert bench.cli("save").code == 1

    limit_files(process, resource.RLIM_INFINITY)
    bench.wait_for(
        lambda: not any("cannot write" in each for each in stored_status(run)["warnings"]), process
    )
    assert bench.cli("stop").code == process.wait() == 0
    assert column(run, "step") == list(range(1, checkpoint_steps(run)[-1] + 1))
    assert [alert["event"] for alert in alerts(bench.folder)] == ["failed save"]
    assert not list(run.rglob("*.partial"))


@pytest.mark.long
def test_a_failure_that_lasts_stops_the_run_with_the_path_and_the_bytes(bench, patches):
    run = bench.train(*STEADY, "train.steps=2")
    patches.set("lmstream.run.save_retry._MIN_RETRY_SECONDS", 1.0)
    process = bench.start(partial(with_files_up_to, 100_000, "resume", "train.steps=4"))
    assert process.wait() == 1
    assert all(words in stored_status(run)["error"] for words in ("step-00000004", "File too large", "bytes"))
    assert ("Traceback" not in bench.output(), checkpoint_steps(run)) == (True, [2])
    assert lmstream.resume(run)["state"] == "finished"


@pytest.mark.skipif(not can_run(*OWN_MOUNTS, "true"), reason="needs a mount namespace")
@pytest.mark.parametrize("cache", ["small/cache", "cache"])
@pytest.mark.long
def test_a_disk_that_fills_frees_the_cache_only_if_that_helps(bench, cache):
    (bench.folder / "small").mkdir()
    mounted = [*OWN_MOUNTS, "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs small && exec "$@"', "sh"]
    recipe = [ENDLESS, "run=small/run", f"data.cache={cache}", "checkpoint.every=5", "train.batch_size=1"]
    process = bench.spawn("train", *bench.settings(*recipe, "checkpoint.keep=1"), prefix=mounted)
    inside = Path(f"/proc/{process.pid}/root{bench.folder}")
    run = inside / "small/run"
    bench.wait_for(lambda: checkpoint_steps(run), process)
    unrelated = inside / cache / "shards/ab/mine.tar"
    unrelated.parent.mkdir(exist_ok=True)
    unrelated.touch()
    shard = unrelated.with_name("a" * 40 + ".tar")
    filler = shard if cache == "small/cache" else inside / "small/filler"
    shard.touch()
    with filler.open("wb", buffering=0) as stream, pytest.raises(OSError, match="No space"):
        while True:
            stream.write(bytes(4096))
            if not filler.exists():  # freed already
                raise OSError("No space")
    if filler != shard:
        bench.wait_for(lambda: "are free" in bench.output() or "No space" in bench.output(), process)
        assert shard.exists()
        os.unlink(filler)
    bench.wait_for(lambda: not filler.exists(), process)
    reached = last_step(run)
    bench.wait_for(lambda: max(checkpoint_steps(run), default=0) > reached + 10, process)
    assert unrelated.exists()


def test_a_cache_that_cannot_be_written_costs_only_time(bench):
    expected = column(bench.train("train.steps=2", "run=runs/whole"), "batch")
    for bucket in (bench.folder / "cache/lmstream/shards").glob("??"):
        shutil.rmtree(bucket)
        bucket.touch()
    run = bench.train("train.steps=2")
    assert (column(run, "batch"), "shard cache" in str(stored_status(run)["warnings"])) == (expected, True)


def test_patience_grows_with_the_work_at_stake():
    now = [0.0]
    patience = SaveRetryPolicy(lambda: now[0])
    now[0] = 900
    patience.failed()
    now[0] += 59
    assert not patience.retry_due
    now[0] += 1
    assert patience.retry_due
    now[0] = 900 + 3600
    assert patience.fraction_used == 1
    patience.succeeded()
    assert (patience.fraction_used, patience.retry_due) == (None, False)
