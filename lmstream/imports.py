"""Imports of large or optional libraries."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lmstream.errors import InputError


@contextmanager
def gc_paused() -> Iterator[None]:
    """For importing torch and transformers, where garbage collection would take a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def import_bitsandbytes(setting: str) -> Any:
    """Raises InputError, naming the `setting` that needs it, if it is not installed."""
    try:
        with _without_hub_kernels():
            return import_module("bitsandbytes")
    except ImportError:
        raise InputError(
            f"{setting} needs bitsandbytes, which is not installed",
            "install it: pip install 'lmstream[quantized]'",
        ) from None


def import_peft() -> Any:
    """peft imports bitsandbytes wherever that is installed, so this imports it first, in the safe way."""
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        import_bitsandbytes("peft")
    return import_module("peft")


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Importing bitsandbytes would fetch code from the Hub, for a CPU kernel that lmstream does not use."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
