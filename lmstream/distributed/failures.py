"""An exception as it travels between processes, and which one counts when several come at once."""

import traceback
from collections.abc import Sequence
from typing import NamedTuple

from lmstream import errors, phrases
from lmstream.errors import DivergenceError, LmstreamError, PassFailedError, StopRequested

CRASH, ERROR, STOP, DIVERGENCE, FAILED_PASS = range(5)  # the gravest first


class Failure(NamedTuple):
    gravity: int
    rank: int
    kind: str
    text: str


def describe(error: BaseException, rank: int, stop_reason: str | None) -> Failure:
    kind = type(error).__name__
    if isinstance(error, StopRequested):
        return Failure(STOP, rank, kind, stop_reason or "")
    if isinstance(error, DivergenceError):
        return Failure(DIVERGENCE, rank, kind, "")
    if isinstance(error, LmstreamError):
        return Failure(
            FAILED_PASS if isinstance(error, PassFailedError) else ERROR,
            rank,
            errors.kind_of(error),
            str(error),
        )
    if isinstance(error, OSError):
        return Failure(ERROR, rank, LmstreamError.__name__, phrases.first_line(error))
    return Failure(CRASH, rank, kind, "".join(traceback.format_exception(error)))


def gravest(failures: Sequence[Failure]) -> Failure:
    return min(failures)


def as_exception(failure: Failure) -> BaseException:
    """For the processes that did not raise it themselves."""
    if failure.gravity == STOP:
        return StopRequested()
    if failure.gravity in (CRASH, DIVERGENCE):  # all see the same losses, so one cannot diverge alone
        return RuntimeError(f"process {failure.rank} crashed with a {failure.kind}\n{failure.text}")
    return errors.of_kind(
        failure.kind, f"in process {failure.rank}: {failure.text}" if failure.rank else failure.text
    )
