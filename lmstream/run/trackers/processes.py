"""Runs a sender for each tracker beside a live run, so that no tracker can hold up a step."""

import subprocess
import threading
from collections.abc import Sequence

from lmstream.base.child_process import start_child
from lmstream.base.run_directory import RunDirectory
from lmstream.run.reporter import StatusReporter


class SenderProcesses:
    """The senders of one process of a run. Close it after the run's last status is written."""

    def __init__(self, run: RunDirectory, names: Sequence[str], reporter: StatusReporter) -> None:
        self._run, self._reporter = run, reporter
        self._problems: dict[str, str | None] = {}
        self._senders = {name: self._start(name) for name in names}

    def close(self, wait: bool) -> None:
        """Has the senders send what is left. Without `wait`, they may outlive this process a little."""
        for process, _ in self._senders.values():
            assert process.stdin
            process.stdin.close()
        for name, (process, listener) in self._senders.items() if wait else ():
            process.wait()  # a sender limits its own time
            listener.join(1)
            if process.returncode or self._problems.get(name):
                self._reporter.warn(
                    f"{name} may lack some steps; send them with: lmstream sync {self._run.path}"
                )

    def _start(self, name: str) -> tuple[subprocess.Popen[bytes], threading.Thread]:
        self._run.trackers.mkdir(exist_ok=True)
        with (self._run.trackers / f"{name}.log").open("w") as log:
            process = start_child(
                "lmstream.run.trackers.sender", self._run.path, name, stdout=subprocess.PIPE, stderr=log
            )
        listener = threading.Thread(target=self._listen, args=(name, process), name=name, daemon=True)
        listener.start()
        return process, listener

    def _listen(self, name: str, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout and process.stdin
        with process.stdout as reports:
            for line in reports:
                problem = line.decode(errors="replace").strip()
                self._report(name, problem and f"{problem}; it will get these steps when it answers")
        if process.wait() and not process.stdin.closed:
            self._report(name, f"its sender has ended; see {self._run.trackers / name}.log")

    def _report(self, name: str, problem: str) -> None:
        self._problems[name] = problem
        self._reporter.set_warning(name, problem and f"cannot send metrics to {name}: {problem}")
