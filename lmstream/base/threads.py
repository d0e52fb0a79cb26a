"""Repeats an action in the background for the duration of a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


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
