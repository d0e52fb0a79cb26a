"""A run's helper processes leave its signals to it, and end when it does."""

import queue
import signal
from types import SimpleNamespace

import psutil

from lmstream.base.run_directory import RunDirectory
from lmstream.run.trackers.processes import SenderProcesses
from tests.kit import STEADY


def test_a_sender_outlives_the_signals_that_a_service_gets_and_ends_with_its_run(bench):
    run = RunDirectory.at(bench.train(*STEADY, "train.steps=1", "eval.every=off", "sample.every=off"))
    run.metrics.unlink()  # with nothing to send, it needs no tracker's library
    reports, warnings = queue.SimpleQueue(), []
    reporter = SimpleNamespace(set_warning=lambda _, text: reports.put(text), warn=warnings.append)
    before = set(psutil.Process().children())
    senders = SenderProcesses(run, ["mlflow"], reporter)
    assert reports.get(timeout=60) == ""
    (sender,) = set(psutil.Process().children()) - before
    for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        sender.send_signal(number)
    senders.close(wait=True)
    assert (warnings, sender.is_running()) == ([], False)
