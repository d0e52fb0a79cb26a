"""Writes eval_results.txt, which run_lm_finetuning.py rewrites at each evaluation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from lmstream.base import atomic
from lmstream.base.run_directory import RunDirectory
from lmstream.base.threads import repeating
from lmstream.run.status import read_stored_status

_NAME = "eval_results.txt"
_POLL_SECONDS = 0.5


def write_results(run: RunDirectory, results: Mapping[str, float | None]) -> None:
    """Writes one line for each figure. None stands for a figure that is not finite."""
    lines = (f"{name} = {'nan' if value is None else value}\n" for name, value in results.items())
    atomic.update_file(run.path / _NAME, "".join(lines))


@contextmanager
def updating_results(run: RunDirectory) -> Iterator[None]:
    """Keeps the file up to date by polling the status, so that no training process needs to know of it."""
    written = read_stored_status(run).evaluation

    def update() -> None:
        nonlocal written
        with suppress(OSError):  # the run itself reports a full disk
            if (evaluation := read_stored_status(run).evaluation) and evaluation != written:
                write_results(run, {"perplexity": evaluation["perplexity"]})
                written = evaluation

    with repeating(update, _POLL_SECONDS, "results", at_end=update):
        yield
