"""Runs the command line or a function in a new process that has a GPU, real or simulated."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from tests.forked import SERVER_VARIABLES, command_line
from tests.gpu.server import Request
from tests.kit import Outcome
from tests.simulated_cuda import A100
from tests.simulated_cuda.device import OtherProgram

_PATIENCE = 300


class Server:
    def __init__(self, simulated):
        self.simulated = simulated
        self._connection, theirs = multiprocessing.Pipe()
        kind = "simulated" if simulated else "real"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.gpu.server", str(theirs.fileno()), kind],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | SERVER_VARIABLES,
            )

    def ask(self, message):
        """A request is answered with a process id, and a process id with its exit code or None."""
        self._connection.send(message)
        assert self._connection.poll(_PATIENCE), "the fork server does not answer"
        return self._connection.recv()

    def close(self):
        self._connection.close()
        self._process.wait(_PATIENCE)


class Process:
    """As much of a Popen as the tests use, and the result of its function."""

    def __init__(self, server, request):
        self._server, self._request = server, request
        self.pid = server.ask(request)

    def poll(self):
        return self._server.ask(self.pid)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def wait(self, timeout=_PATIENCE):
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            assert time.monotonic() < deadline, f"still running:\n{self._said()}"
            time.sleep(0.025)
        return code

    def result(self):
        """Fails with the process's traceback if its function raised."""
        code = self.wait()
        assert code == 0 and self._request.result.exists(), f"exit code {code}:\n{self._said()}"
        return pickle.loads(self._request.result.read_bytes())

    def _said(self):
        return self._request.err.read_text(errors="replace")[-8000:]


class Gpu:
    """Its processes start in the test's folder and environment, and end with the test."""

    def __init__(self, server, bench):
        self._server, self._bench = server, bench
        self._folder = bench.folder / "gpu"
        self._folder.mkdir()
        self.simulated = server.simulated
        self.card = A100 if server.simulated else None

    def settings(self, *overrides):
        """The bench's, on one GPU. A sample has one token from the prompt's pass, and one from the cache."""
        return self._bench.settings("train.device=cuda", "train.processes=1", "sample.tokens=2", *overrides)

    def start(self, function, /, *arguments, **options):
        """The function must be at the top of a module. What it prints goes to `bench.output()`."""
        output = self._bench.folder / "output.txt"
        output.touch()
        return self._start(partial(function, *arguments, **options), output, output)

    def call(self, function, /, *arguments, **options):
        return self.start(function, *arguments, **options).result()

    def fork(self, *arguments):
        """The command line, as `bench.fork` runs it."""
        return self.start(command_line, *arguments)

    def cli(self, *arguments):
        """The command line, to its end."""
        out, err = (self._folder / f"{len(self._bench.processes)}.{kind}" for kind in ("out", "err"))
        code = self._start(partial(command_line, *arguments), out, err).wait()
        return Outcome(code, out.read_text(), err.read_text())

    def _start(self, call, out, err):
        result, other = self._folder / f"{len(self._bench.processes)}.result", self._folder / "other-program"
        pickled = pickle.dumps(self._bench.patches.around(call))
        request = Request(pickled, Path.cwd(), dict(os.environ), out, err, result, self.card, other)
        self._bench.processes.append(Process(self._server, request))
        return self._bench.processes[-1]


class SimulatedGpu(Gpu):
    def use(self, card=None, **changes):
        """Chooses the card of the processes that start from now on: `use(T4)`, `use(driver=False)`."""
        self.card = replace(card or self.card, **changes)

    def hold(self, size):
        """Another program holds so many bytes from now on. Running processes feel it at once."""
        OtherProgram(self._folder / "other-program").hold(size)
