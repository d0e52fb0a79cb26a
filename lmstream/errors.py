"""Errors that are told to the user in words, each with its exit code."""


class LmstreamError(Exception):
    """A cause on the first line, then details and the remedy."""

    exit_code = 1
    reported_elsewhere = False  # every process raises it, and the first one prints it

    def __init__(self, cause: str, *details: str) -> None:
        super().__init__("\n  ".join([cause, *details]))


class InputError(LmstreamError):
    """Wrong settings or input: a restart cannot help."""

    exit_code = 2


class UnrecoverableError(LmstreamError):
    """Training diverged, and rolling back did not help."""

    exit_code = 3


class RunBusyError(LmstreamError):
    """Another process holds the run."""

    exit_code = 4


class LostProcessError(LmstreamError):
    """One of the run's processes has died or hung."""


class PassFailedError(LmstreamError):
    """Work failed that can be left out, or done again in smaller parts."""


class DivergenceError(Exception):
    """Unwinds training, to be rolled back."""


class StopRequested(BaseException):
    """Unwinds the work in hand. Not an Exception, so that no library's `except` swallows it."""


def mount_unavailable(path: object, error: BaseException) -> LmstreamError:
    reason = getattr(error, "strerror", None) or error
    return LmstreamError(f"cannot use {path}: {reason}", "check the mount, and run again")


def kind_of(error: LmstreamError) -> str:
    """The nearest of this module's classes, by name, so that another process can raise its like."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == __name__)


def of_kind(kind: str, message: str) -> LmstreamError:
    error: LmstreamError = globals()[kind](message)
    return error
