"""Locks that linger, file systems without locks or fsync, and a full disk under the journal."""

import builtins
import errno
import fcntl
import io
import os
import resource
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import lmstream
from lmstream.base import atomic
from lmstream.base.errors import RunBusyError
from lmstream.base.run_directory import RunDirectory
from lmstream.run import lock, save_retry
from tests.kit import ENDLESS, NOTIFY, STEADY, alerts, checkpoint_steps, journal, stored_status

QUICK = [*STEADY, "eval.every=off", "sample.every=off"]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(lock, "_SILENCE_SECONDS", 0.6)
    monkeypatch.setattr(lock, "_TOUCH_SECONDS", 0.05)


def failing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


@contextmanager
def locked_by(run, holder):
    """A lock whose holder does nothing, as a server keeps it for a client that has died."""
    with (run / "run.lock").open("w") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        print(holder, file=stream, flush=True)
        yield


def test_a_lock_gives_exit_4_only_while_its_holder_shows_signs_of_life(bench, monkeypatch):
    run, here = bench.train(*QUICK, "train.steps=1"), socket.gethostname()
    (dead := subprocess.Popen([sys.executable, "-S", "-c", ""])).wait()
    before = stored_status(run)
    for holder in (
        "process 7 on elsewhere",
        f"process {dead.pid} on {here}",
        f"process {os.getpid()} on {here}",
    ):
        with locked_by(run, holder):
            outcome = bench.cli("resume", "train.steps=2")
        assert (outcome.code, f"{holder}, which shows no sign of life" in outcome.err) == (1, True)
    with locked_by(run, f"process {os.getppid()} on {here}"):
        assert bench.cli("resume", "train.steps=2").code == 4
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "elsewhere")
        with lock.lock_run(RunDirectory.at(run), print):
            patch.undo()
            assert bench.cli("resume", "train.steps=2").code == 4
    assert stored_status(run) == before


def test_a_start_goes_on_once_a_lingering_lock_is_freed(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_SILENCE_SECONDS", 60)
    with ExitStack() as server:
        server.enter_context(locked_by(tmp_path, "process 7 on elsewhere"))
        threading.Timer(0.6, server.close).start()
        with lock.lock_run(RunDirectory.at(tmp_path), print):
            assert f"process {os.getpid()} " in (tmp_path / "run.lock").read_text()


def test_a_lingering_lock_in_the_shard_cache_stalls_nothing(bench):
    with bench.write("cache/lmstream/shards/size", "").open() as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        (freeing := threading.Timer(60, fcntl.flock, [stream, fcntl.LOCK_UN])).start()
        bench.train(*QUICK, "train.steps=1")
        assert freeing.is_alive()
        freeing.cancel()


def test_without_flock_a_run_trains_says_so_once_and_keeps_others_out(bench, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    monkeypatch.setattr(fcntl, "lockf", failing(errno.ENOSYS))
    outcome, run = bench.cli("train", *bench.settings(*QUICK, "train.steps=1")), RunDirectory.at(bench.run)
    assert (outcome.code, outcome.err.count("no flock"), "shard cache" in outcome.err) == (0, 1, False)
    assert (lmstream.status()["state"], lock.is_locked(run)) == ("finished", False)
    with lock.lock_run(run, print):
        assert lock.is_locked(run)
        left_by_a_kill = run.lock.read_text()
        with pytest.raises(RunBusyError):
            lmstream.resume(run.path, ["train.steps=2"])
    run.lock.write_text(left_by_a_kill)
    assert "already finished" in bench.cli("resume").out


ELSEWHERE_WITHOUT_FLOCK = """
import fcntl, socket
from lmstream.cli.app import main

def flock(*_):
    raise OSError("no locks here")

fcntl.flock, socket.gethostname = flock, lambda: "elsewhere"
main()
"""


@pytest.mark.parametrize("successor_has_ended", [False, True])
def test_without_flock_a_holder_that_was_replaced_exits_1(bench, monkeypatch, successor_has_ended):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    run = RunDirectory.at(bench.run)
    command = [sys.executable, "-c", ELSEWHERE_WITHOUT_FLOCK, "train", *bench.settings(*QUICK, ENDLESS)]
    with (bench.folder / "output.txt").open("w") as output:
        bench.processes.append(paused := subprocess.Popen(command, stdout=output, stderr=output))
    bench.wait_for(run.status.exists, paused)
    paused.send_signal(signal.SIGSTOP)
    with ExitStack() as successor:
        successor.enter_context(lock.lock_run(run, print))
        if successor_has_ended:
            successor.close()
        record = run.lock.read_text()
        paused.send_signal(signal.SIGCONT)
        assert (paused.wait(20), "has taken over" in bench.output()) == (1, True)
        assert (run.lock.read_text(), checkpoint_steps(run.path)) == (record, [])


def test_without_flock_a_holder_syncs_its_record_and_clears_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    run, synced = RunDirectory.at(tmp_path), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.pread(descriptor, 200, 0)))
    with lock.lock_run(run, print):
        assert synced == [run.lock.read_bytes()]
        run.lock.write_text(successor := "process 7 on elsewhere (without flock)\n")
    assert run.lock.read_text() == successor


def test_without_fsync_on_folders_a_run_trains_and_says_so_once(bench, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    outcome = bench.cli("train", *bench.settings(*QUICK, "train.steps=1", "checkpoint.remote=mirror"))
    assert (outcome.code, outcome.err.count("cannot fsync")) == (0, 1)
    assert checkpoint_steps(bench.run) == checkpoint_steps(bench.folder / "mirror") == [1]
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(OSError):
        atomic.write_file(bench.folder / "lost", "a failing disk is still an error")


def test_a_corpus_on_a_disconnected_mount_is_no_mistake(bench, monkeypatch):
    real = os.stat

    def disconnected(path, **options):
        return failing(errno.ENOTCONN)() if path == str(bench.corpus) else real(path, **options)

    monkeypatch.setattr(os, "stat", disconnected)
    outcome = bench.cli("train", *bench.settings())
    assert (outcome.code, "check the mount" in outcome.err) == (1, True)


@contextmanager
def stale(place):
    """Every path at or below the place fails, as on an NFS mount whose server has lost it."""

    def failing_there(real):
        def call(path, *arguments, **options):
            if not isinstance(path, int) and Path(os.path.abspath(os.fsdecode(path))).is_relative_to(place):
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), os.fspath(path))
            return real(path, *arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in [(os, "stat"), (os, "mkdir"), (os, "scandir"), (io, "open"), (builtins, "open")]:
            patch.setattr(module, name, failing_there(getattr(module, name)))
        yield


def test_a_stale_mount_exits_1_wherever_it_is(bench):
    run, model = bench.train(*QUICK, "train.steps=1"), shutil.copytree(bench.model, bench.folder / "a/tiny")
    settings, resume = bench.write("settings.yaml", ""), ["resume", run, "train.steps=2"]
    new = ["train", *bench.settings(*QUICK, "train.steps=1", "run=new")]
    cases = [
        (settings, ["train", settings, *new[1:]]),
        (run, ["train", *bench.settings()]),
        *((run, [command, *named]) for command in ("resume", "status") for named in ([run], [])),
        (run.parent, ["resume"]),
        *((run / name, resume) for name in ("config.yaml", "journal.jsonl", "plan.json", "evaluation.tar")),
        *((run / name, ["status", run]) for name in ("status.json", "run.lock")),
        (run / "journal.jsonl", ["eval", run]),
        (model, [*new, f"model.name={model}"]),
        (model, [*new, "model.name=a/tiny"]),
        (model / "model.safetensors", [*new, f"model.name={model}"]),
        (model, [*new, f"model.tokenizer={model}/tokenizer.json"]),
    ]
    for place, command in cases:
        with stale(place):
            outcome = bench.cli(*command)
        assert (outcome.code, "check the mount" in outcome.err) == (1, True), (place, command, outcome.err)


def fill_disk_for_the_journal(monkeypatch, times):
    open_path, left = Path.open, [times]

    def open_unless_full(path, mode="r", *arguments, **options):
        if "journal.jsonl" in path.name and "r" not in mode and left[0]:
            left[0] -= 1
            failing(errno.ENOSPC)()
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_unless_full)


def test_the_journal_waits_for_room_and_gives_up_as_a_checkpoint_does(bench, monkeypatch):
    monkeypatch.setattr(save_retry, "_MAX_PAUSE_SECONDS", 0)
    fill_disk_for_the_journal(monkeypatch, times=2)
    outcome = bench.cli("train", *bench.settings(*QUICK, "train.steps=1", NOTIFY))
    assert (outcome.code, len(journal(bench.run))) == (0, 1), outcome.err
    assert ("shard cache" in outcome.err, alerts(bench.folder)[0]["event"]) == (True, "failed save")

    with monkeypatch.context() as patch:
        patch.setattr(save_retry, "_MAX_RETRY_SECONDS", 0.1)
        fill_disk_for_the_journal(patch, times=-1)
        outcome = bench.cli("resume", "train.steps=2")
    assert (outcome.code, "journal.jsonl: No space" in outcome.err) == (1, True)
    assert (len(journal(bench.run)), lmstream.resume(bench.run)["step"]) == (1, 2)


def test_a_full_disk_at_a_start_exits_1_in_words(bench, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        outcome = bench.cli("train", *bench.settings())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (outcome.code, "check the space" in outcome.err) == (1, True)
    monkeypatch.setattr(os, "mkdir", failing(errno.ENOSPC))
    assert bench.cli("train", *bench.settings("run=new")).code == 1
