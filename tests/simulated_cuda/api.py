"""`torch.cuda`, answered by the simulated device."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tests.simulated_cuda import compiler
from tests.simulated_cuda.device import simulated
from tests.simulated_cuda.tensor import DEVICE, SimulatedTensor, run

_libraries: list[torch.library.Library] = []  # their kernels last only as long as they do
_thread = threading.local()


class Event:
    """All work is done at once, so only the host's waits leave a trace."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._timed, self._time = enable_timing, None

    def record(self, stream: "Stream | None" = None) -> None:
        simulated.check()
        self._time = time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        simulated.check()

    def query(self) -> bool:
        simulated.check()
        return True

    def synchronize(self) -> None:
        simulated.wait("Event.synchronize")

    def elapsed_time(self, end: "Event") -> float:
        if not all(each._timed and each._time for each in (self, end)):
            raise ValueError("Both events must be created with argument 'enable_timing=True', and recorded.")
        return 1000 * (end._time - self._time)


class Stream:
    device, device_index = DEVICE, 0

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        simulated.check()

    def __enter__(self) -> "Stream":
        self._before = _current_stream()
        _thread.stream = self
        return self

    def __exit__(self, *_: object) -> None:
        _thread.stream = self._before

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        simulated.wait("Stream.synchronize")


_DEFAULT_STREAM = Stream()


def _current_stream(device: Any = None) -> Stream:
    return getattr(_thread, "stream", _DEFAULT_STREAM)


@contextmanager
def _using(stream: Stream | None) -> Iterator[None]:
    before = _current_stream()
    _thread.stream = stream or before
    try:
        yield
    finally:
        _thread.stream = before


def _properties() -> SimpleNamespace:
    card, (major, minor) = simulated.card, simulated.card.capability
    return SimpleNamespace(
        name=card.name,
        total_memory=card.memory,
        major=major,
        minor=minor,
        multi_processor_count=108,
        memory_clock_rate=1_215_000,
        memory_bus_width=5120,
    )


def _set_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    simulated.fraction = fraction


def _runtime(guard: ctypes.CDLL) -> SimpleNamespace:
    guard.simulated_host_register.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    guard.simulated_host_unregister.argtypes = [ctypes.c_void_p]
    return SimpleNamespace(
        cudaError=SimpleNamespace(success=0),
        cudaGetErrorString=lambda code: f"error {code}",
        cudaHostRegister=lambda start, size, flags: guard.simulated_host_register(start, size),
        cudaHostUnregister=guard.simulated_host_unregister,
    )


def _asking_the_driver(answer: Callable[[], Any]) -> Callable[..., Any]:
    def ask(*_: Any, **__: Any) -> Any:
        if not simulated.card.driver:
            simulated.check()
        return answer()

    return ask


def install(guard: ctypes.CDLL) -> None:
    """Makes the device appear, in every thread. `guard` is the library built from guard.cpp."""
    # Factories and `.to("cuda")` have no simulated tensor to dispatch on, and arrive here.
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(run, "CUDA")
    aten.impl("copy_", lambda *args: run(torch.ops.aten.copy_.default, *args), "CUDA")
    _libraries.extend((everything, aten))
    # `Module.to` must change a parameter's class in place, or tied weights would come apart.
    torch.__future__.set_swap_module_params_on_conversion(True)
    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(SimulatedTensor)

    runtime = _runtime(guard)
    answers = {
        "current_device": lambda: 0,
        "set_device": lambda: None,
        "get_device_properties": _properties,  # the name and the capability are read from this
        "mem_get_info": lambda: (simulated.free, simulated.card.memory),
        "cudart": lambda: runtime,
    }
    vars(torch.cuda).update({name: _asking_the_driver(answer) for name, answer in answers.items()})
    vars(torch.cuda).update(
        is_available=lambda: simulated.card.driver,
        device_count=lambda: int(simulated.card.driver),
        get_arch_list=lambda: list(simulated.card.arch_list) if simulated.card.driver else [],
        is_bf16_supported=lambda including_emulation=True: (
            simulated.card.driver and (including_emulation or simulated.card.capability >= (8, 0))
        ),
        is_current_stream_capturing=lambda: False,
        _exchange_device=lambda index: 0,
        _maybe_exchange_device=lambda index: 0,
        synchronize=lambda device=None: simulated.wait("synchronize"),
        _cudart=runtime,
        Event=Event,
        Stream=Stream,
        stream=_using,
        current_stream=_current_stream,
        default_stream=lambda device=None: _DEFAULT_STREAM,
        set_stream=lambda stream: setattr(_thread, "stream", stream),
        # torch's own functions seed, save and restore the generator.
        _initialized=True,
        default_generators=(simulated.generator,),
    )
    memory = {
        "memory_allocated": lambda device=None: simulated.allocated,
        "max_memory_allocated": lambda device=None: simulated.peak,
        "memory_reserved": lambda device=None: simulated.reserved,
        "max_memory_reserved": lambda device=None: simulated.peak_reserved,
        "reset_peak_memory_stats": lambda device=None: simulated.reset_peaks(),
        "empty_cache": simulated.empty_cache,
        "set_per_process_memory_fraction": _set_fraction,
        "get_per_process_memory_fraction": lambda device=None: simulated.fraction,
    }
    for module in (torch.cuda, torch.cuda.memory):
        vars(module).update(memory)
    vars(torch.cuda.random).update(device_count=lambda: 1, current_device=lambda: 0)
    torch.version.cuda = "13.0"
    torch.compile = compiler.imitate
    torch.empty(1).pin_memory()  # until CUDA has started, torch says that nothing is pinned
