"""Runs a module of lmstream in a child process, which ignores the run's signals and ends with its parent.

The child's standard input is a pipe that carries nothing. It closes when the parent ends, even by a kill.
"""

import fcntl
import os
import signal
import subprocess
import sys
from typing import Any

RUN_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)  # they stop or save a run


def start_child(module: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Runs `python -m module`. The `options` are those of Popen."""
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    # In a session of its own, it gets no Ctrl-C before it ignores that, and no kill of the parent's group.
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options)


def ignore_run_signals() -> None:
    """For the child. systemd sends a signal to every process of a service."""
    for number in RUN_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def die_with_parent() -> None:
    """For a child with nothing to finish. The kernel sends it SIGIO, which kills even a busy library."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


def wait_for_parent() -> None:
    """For a child with work to finish. Returns when the parent has ended, or has closed the pipe."""
    sys.stdin.buffer.read()
