"""Runs an action in the background, once or for the duration of a `with` block."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")


def in_background(action: Callable[[], Result], name: str) -> Future[Result]:
    """Calls `action` on a daemon thread. Unlike an executor's, it does not delay the end of the process."""
    future = Future[Result]()

    def call() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name=name, daemon=True).start()
    return future


@contextmanager
def repeating(
    action: Callable[[], object],
    seconds: float,
    name: str,
    at_end: Callable[[], object] = lambda: None,
    join_timeout: float | None = None,
) -> Iterator[None]:
    """Calls `action` every `seconds` on a daemon thread, which calls `at_end` when the block ends.

    An exception ends the thread, so `action` must catch those that it expects.
    """
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            action()
        at_end()

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(join_timeout)
