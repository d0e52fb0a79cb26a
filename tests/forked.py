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
# A server does not take over sys.path. With huge pages, its processes spend less time in page faults.
SERVER_VARIABLES = {"PYTHONPATH": _PYTHON_PATH, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def command_line(*arguments):
    """Always ends in SystemExit. A function may call it after it has patched something."""
    sys.argv = ["lmstream", *map(str, arguments)]
    main()


def with_patches(patches, function):
    for target, value in patches.items():
        patch(target, value).start()
    return function()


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
        with patch.dict(os.environ, SERVER_VARIABLES):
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


class Job:
    """The processes of one distributed run, as if they were one. This process holds their store."""

    def __init__(self, ranks, store):
        self._ranks, self._store = ranks, store

    def kill(self):
        for each in self._ranks:
            each.kill()

    def poll(self):
        return self.wait(0)

    def wait(self, timeout=None):
        """The first exit code that is not 0. A process that still runs has None."""
        codes = [each.wait(timeout) for each in self._ranks]
        return next((code for code in codes if code != 0), 0)
