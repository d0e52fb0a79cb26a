"""Tells a server's refusal from trouble that passes, whichever library raised the error."""

from collections.abc import Iterator

from lmstream import disk

_DENIED = (401, 403)
_TRY_LATER = (408, 425, 429)
# S3's answer to a HEAD has no body, so there an expired token is a bare 400.
_EXPIRED = ("has expired", "ExpiredToken", "(400) when calling the HeadObject")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then what caused it, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def http_status(error: BaseException) -> int | None:
    for each in causes(error):
        # aiohttp keeps it on the error, and httpx on its response.
        response = getattr(each, "response", None)
        for status in (getattr(each, "status", None), getattr(response, "status_code", None)):
            if isinstance(status, int):
                return status
    return None


def is_denied(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or http_status(error) in _DENIED


def is_expired(error: BaseException) -> bool:
    """Whether credentials that were right have run out. Services say so only in words."""
    return any(words in str(each) for each in causes(error) for words in _EXPIRED)


def is_outage(error: BaseException) -> bool:
    """Whether a server, the network or a mount failed, so that the same request may work later."""
    if status := http_status(error):
        return status >= 500 or status in _TRY_LATER
    kinds = {kind.__name__ for each in causes(error) for kind in type(each).__mro__}
    if "OfflineModeIsEnabled" in kinds:  # a ConnectionError, but the user's own choice
        return False
    # By name, as huggingface_hub's versions use different packages of httpx.
    network = {"ConnectionError", "TimeoutError", "TransportError", "ClientConnectionError"}
    return bool(kinds & network) or any(map(disk.is_unavailable, causes(error)))
