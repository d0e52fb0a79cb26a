"""Keeps the libraries that load models quiet, and puts their failures into words."""

from collections.abc import Iterator
from contextlib import contextmanager

import huggingface_hub
import transformers

from lmstream import phrases
from lmstream.errors import InputError, LmstreamError


def quieten_libraries(download_bars: bool) -> None:
    """Their warnings are either checked for here or noise, and their bars would spoil a log."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    if download_bars:
        huggingface_hub.utils.enable_progress_bars()  # type: ignore[attr-defined]


@contextmanager
def loading(what: str, *remedies: str, name_is_good: bool = False) -> Iterator[None]:
    """The loaders raise errors of every type for a wrong name or a damaged file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if name_is_good and _is_network_trouble(error):
            raise LmstreamError(
                f"cannot download {what}: {phrases.first_line(error)}", "check the network"
            ) from error
        raise InputError(f"cannot load {what}: {phrases.first_line(error)}", *remedies) from error


def _is_network_trouble(error: BaseException | None) -> bool:
    if error is None:
        return False
    transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # of whichever httpx
    return (
        transport or isinstance(error, ConnectionError | TimeoutError) or _is_network_trouble(error.__cause__)
    )
