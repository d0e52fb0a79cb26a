"""Calls a function in a child process, and brings back its result or its failure."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

Value = TypeVar("Value")

SHOW_STACK = signal.SIGUSR2  # a child answers it by printing where each of its threads is


class CheckFailedError(Exception):
    """Says in a line what went wrong. `details` is a traceback, if there is one."""

    def __init__(self, summary: str, details: str = "") -> None:
        super().__init__(summary, details)
        self.summary = summary
        self.details = details


class SkippedError(Exception):
    """The machine lacks something that the check needs."""


class Child(Generic[Value]):
    """A fork spares the child its imports. The parent must not have started CUDA or a pool of threads."""

    def __init__(self, function: Callable[[], Value], folder: Path, start_method: str) -> None:
        self._answer = Path(tempfile.mkdtemp(prefix="child-", dir=folder), "answer")
        context = multiprocessing.get_context(start_method)
        self.process = context.Process(target=_answer, args=(function, self._answer))  # type: ignore[attr-defined]
        self.process.start()

    def result(self) -> Value:
        """Waits for the child. Raises CheckFailedError or SkippedError if it did not return."""
        self.process.join()
        if not self._answer.exists():
            code = self.process.exitcode
            cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            raise CheckFailedError(f"the process ended with {cause}")
        answer: Value = pickle.loads(self._answer.read_bytes())
        if isinstance(answer, Exception):
            raise answer
        return answer


def _answer(function: Callable[[], object], path: Path) -> None:
    faulthandler.enable(2)
    faulthandler.register(SHOW_STACK, 2)
    try:
        answer = function()
    except (CheckFailedError, SkippedError) as error:
        answer = error
    except Exception as error:
        answer = CheckFailedError(f"{type(error).__name__}: {error}", _whole_traceback(error))
    path.write_bytes(pickle.dumps(answer))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # unloading torch takes a second, and a broken CUDA context may hang in it


def _whole_traceback(error: BaseException) -> str:
    """lmstream hides a library's error behind its own message, and the report needs both."""
    link: BaseException | None = error
    while link:
        link.__suppress_context__ = False
        link = link.__context__
    return "".join(traceback.format_exception(error))
