"""Starts this machine's worker processes through torchrun's launcher, and ends them if the launcher dies."""

import atexit
import logging
import os
import signal
import sys
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import psutil

from lmstream.base.child_process import RUN_SIGNALS
from lmstream.base.signals import Signals
from lmstream.base.threads import repeating

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_SHUTDOWN_SECONDS = 10  # applies only after a failure, when there is nothing to save
_POLL_SECONDS = 0.05


def count_gpus() -> int:
    """Counts the visible GPUs. It skips the slow import of torch on a machine with no GPU driver."""
    if not any(map(os.path.exists, _GPU_DRIVERS)):
        return 0
    import torch

    return torch.cuda.device_count()


class Launcher:
    """Runs worker processes on this machine as torchrun would, and forwards signals to them."""

    def __init__(self, processes: int, logs: Path) -> None:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
        from torch.distributed.launcher.api import LaunchConfig

        # torchrun's report of a failure is a page of traceback that says only which process ended.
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

    def run(self, arguments: Sequence[str], signals: Signals) -> dict[int, int]:
        """Runs Python with `arguments` in each worker. Returns the exit codes of the first ranks to fail.

        The processes begin with their signals blocked, so that none is lost before they can handle it.
        """
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.launcher.api import elastic_launch

        stopped: set[psutil.Process] = set()
        blocking = partial(signal.pthread_sigmask, signal.SIG_BLOCK, RUN_SIGNALS)
        # In the main thread, torchrun would take the signals, and kill processes that are still saving.
        with ThreadPoolExecutor(1, "launcher", blocking) as thread:
            launched = thread.submit(elastic_launch(self._config, sys.executable), *arguments)
            while not wait([launched], _POLL_SECONDS).done:
                with suppress(psutil.Error):
                    _forward_signals(signals, arguments, stopped)
        try:
            launched.result()
        except ChildFailedError as error:
            # Workers that failed later than this were killed by the launcher itself.
            cutoff = min(each.timestamp for each in error.failures.values()) + _SHUTDOWN_SECONDS / 2
            return {rank: each.exitcode for rank, each in error.failures.items() if each.timestamp < cutoff}
        return {}


def _forward_signals(signals: Signals, arguments: Sequence[str], stopped: set[psutil.Process]) -> None:
    if not (signals.stop_reason or signals.save_wanted):
        return
    for each in psutil.Process().children():
        if each not in stopped and each.cmdline()[-len(arguments) :] == list(arguments):
            if signals.stop_reason:
                each.send_signal(signal.Signals.__members__.get(signals.stop_reason, signal.SIGTERM))
                stopped.add(each)
            elif signals.save_wanted:
                each.send_signal(signal.SIGUSR1)
                signals.save_wanted = False


def exit_with_parent(parent: int | None) -> AbstractContextManager[None]:
    """Exits if the process `parent` dies, because an orphaned worker would keep the run locked."""

    def check() -> None:
        if os.getppid() != parent:
            os._exit(1)

    return repeating(check, _POLL_SECONDS, "parent check") if parent else nullcontext()


def exit_before_finalization(code: int) -> NoReturn:
    """Ends a process of a distributed job, after its exit handlers but before Python shuts down.

    torch's threads can outlive the process group. One that takes the GIL during the shutdown aborts the
    process, with "terminate called without an active exception".
    """
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
