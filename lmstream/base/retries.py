"""Paces the attempts of work that may fail, and tells which failures are worth another attempt."""

import time
from collections.abc import Callable, Iterable, Iterator

from lmstream.base import disk

_POLL_SECONDS = 0.05
_DENIED = (401, 403, 407)
_TRY_LATER = (408, 425, 429)
# S3's answer to a HEAD has no body, so there an expired token is a bare 400.
_EXPIRED = ("has expired", "ExpiredToken", "(400) when calling the HeadObject")


def attempts(pauses: Iterable[float], while_waiting: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Yields at once, and again after each of the `pauses`, in seconds. Leave the loop on success.

    `while_waiting` is called often during a pause. It may raise, as it does to stop a run.
    """
    yield
    for pause in pauses:
        until = time.monotonic() + pause
        while (left := until - time.monotonic()) > 0:
            while_waiting()
            time.sleep(min(left, _POLL_SECONDS))
        yield


def backoff(first: float, longest: float) -> Iterator[float]:
    """Yields pauses without end, each twice as long as the one before, up to `longest`."""
    pause = first
    while True:
        yield pause
        pause = min(2 * pause, longest)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, then its cause, then that one's cause, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def http_status(error: BaseException) -> int | None:
    for each in causes(error):
        # aiohttp keeps the status on the error, and httpx on the error's response.
        response = getattr(each, "response", None)
        for status in (getattr(each, "status", None), getattr(response, "status_code", None)):
            if isinstance(status, int):
                return status
    return None


def is_denied(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or http_status(error) in _DENIED


def is_expired(error: BaseException) -> bool:
    """Whether credentials have expired. Services report this only in the text of the message."""
    return any(words in str(each) for each in causes(error) for words in _EXPIRED)


def is_outage(error: BaseException) -> bool:
    """Whether a server, the network or a mount failed, so that the same request may work later."""
    if status := http_status(error):
        return status >= 500 or status in _TRY_LATER
    kinds = {kind.__name__ for each in causes(error) for kind in type(each).__mro__}
    if "OfflineModeIsEnabled" in kinds:  # a ConnectionError, but the user's own choice
        return False
    # Classes are matched by name, because versions of huggingface_hub use different httpx packages.
    network = {"ConnectionError", "TimeoutError", "TransportError", "ClientConnectionError"}
    return bool(kinds & network) or any(map(disk.is_unavailable, causes(error)))
