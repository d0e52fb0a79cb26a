"""Silences the libraries that load models, and turns their exceptions into messages for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

import huggingface_hub
import torch
import transformers

from lmstream.base import phrases
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.retries import is_outage
from lmstream.data.tokenizer.hub import download_error
from lmstream.engine.device.device import is_out_of_memory

WORKING_FAMILY = "set model.name to a model of a family that docs/reference/models.md lists as working"


def silence_libraries(download_bars: bool) -> None:
    """Hides warnings, which are noise or are checked for by lmstream, and bars that would spoil a log."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    if download_bars:
        huggingface_hub.utils.enable_progress_bars()  # type: ignore[attr-defined]


@contextmanager
def loading(what: str, *remedies: str) -> Iterator[None]:
    """Turns any exception that a loader raises into an InputError, unless a network outage caused it."""
    try:
        yield
    except (LmstreamError, MemoryError):
        raise
    except Exception as error:
        if is_outage(error):
            raise download_error(what, error) from error
        raise InputError(f"cannot load {what}: {phrases.first_line(error)}", *remedies) from error


@contextmanager
def explaining_forward_errors(model: torch.nn.Module, name: str) -> Iterator[None]:
    """Explains a failed forward pass. Some families need audio, images or another model's states as input."""
    try:
        yield
    except (LmstreamError, OSError, torch.AcceleratorError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if any(each.dtype == torch.uint8 for each in model.parameters()):
            raise InputError(
                f"{name} fails with its weights in 4 bits: {phrases.first_line(error)}", "set lora.base=auto"
            ) from error
        raise InputError(
            f"{name} is a {type(model).__name__}, which cannot learn from tokens alone:"
            f" {phrases.first_line(error)}",
            WORKING_FAMILY,
        ) from error
