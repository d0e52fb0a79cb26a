"""A function in a real process of its own, forked from one that has paid for the imports already."""

import multiprocessing
import os
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from lmstream.cli.app import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])
_PYTHON_PATH = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))


def command_line(*arguments):
    """Always ends in SystemExit. A function may call it after it has patched something."""
    sys.argv = ["lmstream", *map(str, arguments)]
    main()


def _run(function, environment, output, cwd, start_new_session):
    if start_new_session:
        os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "ab") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)
    os.chdir(cwd)
    function()


class Forked:
    """As much of a Popen as the tests use."""

    def __init__(self, function, output, env=None, cwd=".", start_new_session=False):
        with patch.dict(os.environ, PYTHONPATH=_PYTHON_PATH):  # the server does not take over sys.path
            forkserver.ensure_running()
        arguments = function, dict(env or os.environ), output, cwd, start_new_session
        self._process = _CONTEXT.Process(target=_run, args=arguments)
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()
