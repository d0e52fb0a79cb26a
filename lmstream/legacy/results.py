"""eval_results.txt, which the script writes anew at each evaluation."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from lmstream import atomic
from lmstream.run.directory import RunDirectory
from lmstream.run.status import read_stored_status

_NAME = "eval_results.txt"
_LOOK_SECONDS = 0.5


def write_results(run: RunDirectory, results: Mapping[str, float | None]) -> None:
    """A figure that is not finite comes as None."""
    lines = (f"{name} = {'nan' if value is None else value}\n" for name, value in results.items())
    atomic.update_file(run.path / _NAME, "".join(lines))


@contextmanager
def results_kept_up(run: RunDirectory) -> Iterator[None]:
    """From the status, so that training need not know of the file, in however many processes it runs."""
    ended, written = threading.Event(), read_stored_status(run).evaluation

    def follow() -> None:
        nonlocal written
        is_last = False
        while not is_last:
            is_last = ended.wait(_LOOK_SECONDS)
            with suppress(OSError):  # the run itself says that the disk is full
                if (evaluation := read_stored_status(run).evaluation) and evaluation != written:
                    write_results(run, {"perplexity": evaluation["perplexity"]})
                    written = evaluation

    thread = threading.Thread(target=follow, name="results", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
