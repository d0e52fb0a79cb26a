"""Fine-tune language models for weeks on corpora far larger than memory."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lmstream.base.errors import InputError, LmstreamError, RunBusyError, UnrecoverableError

if TYPE_CHECKING:
    from lmstream.base.config.load import load_config
    from lmstream.base.config.schema import Config
    from lmstream.cli.commands.resume import resume
    from lmstream.cli.commands.status import status
    from lmstream.cli.commands.train import train
    from lmstream.training.public_loader import DataLoader

__version__ = "0.1.0"

# torch reads this at its first allocation. Without huge pages, a CPU spends a sixth of a step in page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# oneDNN and torch each cache 1,024 CPU kernels, one per shape. Padded blocks come in hundreds of widths, and
# the cached kernels fragment the heap, so that malloc cannot reuse the memory of freed tensors.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

__all__ = [
    "Config",
    "DataLoader",
    "InputError",
    "LmstreamError",
    "RunBusyError",
    "UnrecoverableError",
    "load_config",
    "resume",
    "status",
    "train",
]

# These are imported on first use, so that `--help` and `status` start quickly.
_MODULES = {
    "Config": "lmstream.base.config.schema",
    "DataLoader": "lmstream.training.public_loader",
    "load_config": "lmstream.base.config.load",
    "resume": "lmstream.cli.commands.resume",
    "status": "lmstream.cli.commands.status",
    "train": "lmstream.cli.commands.train",
}

if not TYPE_CHECKING:  # a type checker would take every misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'lmstream' has no attribute {name!r}")
        from lmstream.base.imports import gc_paused

        with gc_paused():
            return getattr(import_module(_MODULES[name]), name)
