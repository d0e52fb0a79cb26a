"""Pays for the imports once, and forks a process for each request. harness.py is its only client.

It is not multiprocessing's fork server: there is only one of those, and the simulated device would leak
from it into other tests.
"""

import gc
import multiprocessing
import os
import pickle
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from tests import simulated_cuda


class Request(NamedTuple):
    call: bytes  # a function and its arguments, pickled, so that only the new process imports them
    folder: Path
    environment: dict[str, str]
    out: Path
    err: Path
    result: Path
    card: simulated_cuda.Card | None  # None on a real GPU
    other_program: Path


def _work(request: Request) -> None:
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    for descriptor, path in ((1, request.out), (2, request.err)):
        with path.open("ab") as stream:
            os.dup2(stream.fileno(), descriptor)
    if request.card:
        from tests.simulated_cuda.device import OtherProgram, simulated

        simulated.use(request.card)
        simulated.other_program = OtherProgram(request.other_program)
    try:
        request.result.write_bytes(pickle.dumps(pickle.loads(request.call)()))
    except SystemExit:
        raise
    except BaseException:
        traceback.print_exc()
        sys.exit(1)


def _use_the_gpu() -> None:
    import torch

    torch.zeros(1, device="cuda")


def _can_fork() -> bool:
    """A forked process cannot use a GPU if any import has started CUDA."""
    probe = multiprocessing.get_context("fork").Process(target=_use_the_gpu)
    probe.start()
    probe.join()
    return probe.exitcode == 0


def serve(connection: Connection, simulate: bool) -> None:
    gc.disable()  # until tests.preloaded is done
    if simulate:
        simulated_cuda.install()
        import_module("torch._inductor.compile_fx")  # most of the time that bitsandbytes takes to import
    else:
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # `is_available` then does not start CUDA
    import_module("tests.preloaded")
    import_module("tests.gpu.harness")
    if simulate:
        from lmstream.engine.model import flops

        flops._SIZES["cuda"] = (128,)  # this device has no speed to measure, and larger matrices take long
    context = multiprocessing.get_context("fork" if simulate or _can_fork() else "spawn")
    processes = {}
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            message = connection.recv()
            if isinstance(message, int):
                connection.send(processes[message].exitcode)
                continue
            process = context.Process(target=_work, args=(message,))
            process.start()
            processes[process.pid] = process
            connection.send(process.pid)
    for process in processes.values():
        process.kill()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2] == "simulated")
    os._exit(0)  # unloading torch takes a second
