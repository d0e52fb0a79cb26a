"""The errors that lmstream explains to the user, each with its exit code."""

from lmstream.base.redaction import redact_text


class LmstreamError(Exception):
    """An expected failure. Its message gives the cause on the first line, then details and the remedy."""

    exit_code = 1
    reported_elsewhere = False  # true if every process raises it and another one prints it

    def __init__(self, cause: str, *details: str) -> None:
        super().__init__(redact_text("\n  ".join([cause, *details])))


class InputError(LmstreamError):
    """The settings or the input are wrong, so a restart cannot help."""

    exit_code = 2


class DoesNotFitError(InputError):
    """The run needs more memory than its device has, however its steps are split."""


class UnrecoverableError(LmstreamError):
    """Training diverged, and rolling back did not help."""

    exit_code = 3


class RunBusyError(LmstreamError):
    """Another process holds the run."""

    exit_code = 4


class LostProcessError(LmstreamError):
    """One of the run's processes has died or hung."""


class PassFailedError(LmstreamError):
    """A pass through the model failed, and can be skipped or retried in smaller parts."""


class DivergenceError(Exception):
    """Leaves the training loop for a rollback. Its argument is the `Divergence` that was found."""


class StopRequested(BaseException):
    """Abandons the current work on a stop. It is no Exception, so a library's `except` cannot swallow it."""


def mount_unavailable(path: object, error: BaseException) -> LmstreamError:
    reason = getattr(error, "strerror", None) or error
    return LmstreamError(f"cannot use {path}: {reason}", "check the mount, and run again")


def kind_of(error: LmstreamError) -> str:
    """Returns the name of the error's nearest class in this module, to send to another process."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == __name__)


def of_kind(kind: str, message: str) -> LmstreamError:
    """Rebuilds another process's error from its message and the name that `kind_of` gave."""
    error: LmstreamError = globals()[kind](message)
    return error
