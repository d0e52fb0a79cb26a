"""Starts one process for each device of this machine, through torchrun's launcher."""

import logging
import os
import sys
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import fields
from pathlib import Path
from typing import Any

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_POLL_SECONDS = 0.05
_SHUTDOWN_SECONDS = 10  # only after a failure, when there is nothing to save


def count_gpus() -> int:
    """Imports torch only where there is a driver."""
    if not any(map(os.path.exists, _GPU_DRIVERS)):
        return 0
    import torch

    return torch.cuda.device_count()


class Launcher:
    def __init__(self, processes: int, logs: Path) -> None:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
        from torch.distributed.launcher.api import LaunchConfig

        # Its report of a failure is a page of traceback that says only which process ended.
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        for name in [each for each in logging.root.manager.loggerDict if ".distributed.elastic." in each]:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        optional: dict[str, Any] = {"shutdown_timeout": _SHUTDOWN_SECONDS}  # older versions lack it
        self._config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=processes,
            logs_specs=DefaultLogsSpecs(str(logs)),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="localhost:0",
            local_addr="localhost",
            max_restarts=0,
            **{each.name: optional[each.name] for each in fields(LaunchConfig) if each.name in optional},
        )

    def run(self, arguments: Sequence[str], meanwhile: Callable[[], None]) -> dict[int, int]:
        """Runs Python with these arguments. Returns, by rank, the exit codes of the first to fail."""
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.launcher.api import elastic_launch

        # In the main thread, torchrun would take the signals, and kill processes that are still saving.
        with ThreadPoolExecutor(1, "launcher") as thread:
            launched = thread.submit(elastic_launch(self._config, sys.executable), *arguments)
            while not wait([launched], _POLL_SECONDS).done:
                meanwhile()
        try:
            launched.result()
        except ChildFailedError as error:
            return {rank: failure.exitcode for rank, failure in error.failures.items()}
        return {}
