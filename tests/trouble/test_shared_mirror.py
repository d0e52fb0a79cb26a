"""Two runs and one mirror."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from lmstream.base.errors import LmstreamError
from lmstream.base.run_directory import RunDirectory
from lmstream.run.mirror import lease
from lmstream.run.mirror.layout import RemoteRun
from lmstream.run.mirror.storage import RemoteFolder
from tests.kit import ENDLESS, STEADY, checkpoint_steps, column, last_step
from tools import tiny

QUICK = [*STEADY, "eval.every=off", "sample.every=off", "checkpoint.remote=mirror"]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.2)


def train(bench, *overrides):
    return bench.cli("train", *bench.settings(*QUICK, *overrides))


def lease_of_another_machine(bench):
    writer = {"pid": 7, "host": "elsewhere", "run": "/runs/one", "pid_namespace": "", "token": "theirs"}
    writer["time"] = time.time()
    bench.write("mirror/.writer", json.dumps(writer)).replace("mirror/writer.json")


@contextmanager
def another_machine_writing(bench):
    ended = threading.Event()

    def renew():
        while not ended.wait(0.02):
            lease_of_another_machine(bench)

    lease_of_another_machine(bench)
    (thread := threading.Thread(target=renew)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def test_a_second_run_is_refused_while_the_first_lives_and_not_once_it_is_killed(bench):
    first = bench.fork("train", *bench.settings(*QUICK, ENDLESS))
    bench.wait_for(lambda: last_step(bench.run) and (bench.folder / "mirror/journal.jsonl").exists(), first)
    train(bench, "train.steps=2", "run=runs/two").refused(str(bench.run), f"process {first.pid}")
    assert not (bench.folder / "runs/two/journal.jsonl").exists()
    assert train(bench, "train.steps=2", "run=elsewhere/one").code == 4
    first.kill()
    first.wait()
    outcome = train(bench, "train.steps=2", "run=elsewhere/one")
    assert (outcome.code, "waiting" in outcome.out) == (0, False)


def test_a_writer_on_another_machine_counts_only_while_it_renews_its_lease(bench):
    with another_machine_writing(bench):
        assert train(bench, "train.steps=1").code == 4
    outcome = train(bench, "train.steps=1")
    assert (outcome.code, "waiting to see whether process 7 on elsewhere" in outcome.out) == (0, True)
    assert not (bench.folder / "mirror/writer.json").exists()


def test_a_writer_that_has_been_replaced_sends_nothing_more(bench, monkeypatch):
    with ThreadPoolExecutor() as pool:
        ended = threading.Event()

        def take_over():
            while not (bench.folder / "mirror/journal.jsonl").exists() and not ended.wait(0.005):
                pass
            with another_machine_writing(bench):
                (bench.run / "stop.request").touch()
                ended.wait()

        pool.submit(take_over)
        try:
            outcome = train(bench, ENDLESS)
        finally:
            ended.set()
    assert (outcome.code, "process 7 on elsewhere" in outcome.err) == (1, True)
    assert (len(checkpoint_steps(bench.run)), checkpoint_steps(bench.folder / "mirror")) == (1, [])


def test_a_writer_that_has_been_replaced_does_not_keep_its_successor_from_restarting(bench):
    def lease_for(name):
        return lease.Lease(RemoteRun(RemoteFolder(str(bench.folder / "mirror")), RunDirectory.at(name)))

    replaced = lease_for("old/one")
    replaced.take(print)
    (bench.folder / "mirror/writer.json").unlink()  # as a successor leaves it when it stops
    with replaced.renewing():
        time.sleep(2.5 * lease._RENEW_SECONDS)
        lease_for("new/one").take(print)


def test_another_experiment_does_not_take_over_a_finished_runs_mirror(bench):
    assert train(bench, "train.steps=1").code == 0
    train(bench, "train.steps=2", "run=runs/two", "train.lr=1e-4").refused("train.lr", str(bench.run))
    other_corpus = f"data.train={bench.write('other.txt', tiny.prose(2000))}"
    train(bench, "train.steps=2", "run=runs/two", other_corpus).refused("data.train", str(bench.run))
    same_last_name = train(bench, "train.steps=2", "run=exp2/one", "train.lr=1e-4")
    same_last_name.refused("train.lr", f"run={bench.run}")
    look_alike = bench.write("look-alike/a.txt", (bench.corpus / "a.txt").read_text()[::-1])
    train(bench, "train.steps=2", "run=exp2/one", f"data.train={look_alike.parent}").refused("data.train")
    for name in ("journal.jsonl", "config.yaml", "status.json"):
        assert (bench.folder / "mirror" / name).read_text() == (bench.run / name).read_text()
    shutil.rmtree(bench.run)
    assert "restoring" in train(bench, "train.steps=2", "train.lr=1e-4").out


def test_a_moved_corpus_and_a_new_run_name_still_restore_the_run(bench):
    assert train(bench, "train.steps=1").code == 0
    assert bench.cli("resume", "train.steps=2", "train.lr=1e-4").code == 0
    moved = bench.corpus.rename("moved")
    outcome = train(bench, "train.steps=3", "run=runs/two", f"data.train={moved}", "train.lr=1e-4")
    assert (outcome.code, "restoring" in outcome.out) == (0, True), outcome.err
    assert column(bench.folder / "runs/two", "step") == [1, 2, 3]


def test_the_same_run_setting_in_another_working_directory_may_change_settings(bench, monkeypatch):
    assert train(bench, "train.steps=1").code == 0
    shutil.rmtree(bench.run)
    monkeypatch.chdir(bench.write("home/empty", "").parent)
    mirror = f"checkpoint.remote={bench.folder / 'mirror'}"
    outcome = train(bench, "train.steps=2", "run=runs/one", "train.lr=1e-4", mirror)
    assert (outcome.code, "restoring" in outcome.out) == (0, True), outcome.err


def test_of_starts_at_the_same_moment_only_one_gets_the_mirror(bench, monkeypatch):
    monkeypatch.setattr(lease, "_SETTLE_SECONDS", 0.3)

    def takes(name):
        remote = RemoteRun(RemoteFolder(str(bench.folder / "mirror")), RunDirectory.at(name))
        try:
            lease.Lease(remote).take(print)
        except LmstreamError:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(takes, "abcd")) == 1


def test_an_expired_token_for_the_mirror_is_no_mistake(bench, s3):
    s3.expired = lambda request: True
    assert train(bench, "checkpoint.remote=s3://bucket/one").code == 1
    s3.expired, s3.denied = s3.denied, s3.expired
    train(bench, "checkpoint.remote=s3://bucket/one", "run=runs/two").refused("may list")
