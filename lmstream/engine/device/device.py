"""Chooses a device and a precision, and hides the differences between CPU, CUDA and MPS."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import psutil
import torch

from lmstream.base import phrases
from lmstream.base.cgroups import usable_cores
from lmstream.base.errors import DoesNotFitError, InputError, LmstreamError, LostProcessError
from lmstream.data.shard import Arrays
from lmstream.engine.device.gpus import datasheet_peak, torch_build_needed
from lmstream.engine.device.host_memory import host_memory_limit, main_memory

Tensors = dict[str, torch.Tensor]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# The most that a process holds on a GPU outside torch's allocator: its context, libraries and NCCL.
_OVERHEAD_SHARE, _OVERHEAD_BYTES = 0.15, 4 * 2**30
# Only torch's GPU allocator raises OutOfMemoryError. Other allocators raise a RuntimeError with these words.
_OUT_OF_MEMORY = re.compile(r"allocate memory|out.of.memory|bad_alloc|ALLOC(ATION)?_FAILED", re.IGNORECASE)
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


class NoDeviceError(InputError):
    """The settings name a device that this machine does not show."""


class SharedGpuError(LmstreamError):
    """Memory has run out on a GPU that another program is using. It may end, so a restart can help."""

    def __init__(self, where: torch.device, held: int) -> None:
        super().__init__(
            f"out of memory on {where}, where other programs hold {phrases.size(held)}",
            "end them (nvidia-smi lists them) or wait for them, and start again",
        )


@dataclass(frozen=True)
class Device:
    """The device that this process computes on, and its precision."""

    torch_device: torch.device
    precision: str
    processes: int = 1  # the world size; each process has a device like this one
    min_memory: int | None = None  # the bytes of memory on the rank that has least
    products: str | None = None  # the product names on all ranks, so that `hardware` is the same on each
    is_auto: bool = field(default=False, compare=False)  # the precision may yet give way to the model

    @classmethod
    def choose(cls, device: str, precision: str) -> Self:
        """Resolves `train.device` and `train.precision` for one process."""
        _check_torch_supports(where := find_device(device))
        is_auto = precision == "auto"
        return cls(where, _best_precision(where) if is_auto else precision, is_auto=is_auto)

    @property
    def product(self) -> str:
        """The name of the card or processor, such as "NVIDIA A10"."""
        return self.products or _product(self.torch_device)

    @property
    def name(self) -> str:
        """The device as a value of `train.device`."""
        return str(self.torch_device) if self.processes == 1 else self.torch_device.type

    @property
    def is_cpu(self) -> bool:
        return self.torch_device.type == "cpu"

    @property
    def hardware(self) -> str:
        """A description that differs between machines on which an `auto` setting may resolve differently."""
        each = f"{self.product} with {self.memory() / 2**30:.1f} GiB"
        return each if self.processes == 1 else f"{self.processes} processes, each on {each}"

    @property
    def native_precision(self) -> str:
        return _best_precision(self.torch_device)

    @property
    def is_ampere_or_later(self) -> bool:
        """Whether this is a GPU with bf16, TF32 and flash attention."""
        return is_ampere_or_later(self.torch_device)

    @property
    def datasheet_peak(self) -> float | None:
        """The card's peak FLOP/s in this precision, if it is known."""
        return datasheet_peak(self.product, self.precision)

    @property
    def width_multiple(self) -> int:
        """Padded blocks are cut to a multiple of this, which suits tensor cores and leaves few shapes."""
        return 64 if self.torch_device.type == "cuda" else 1

    def held_by_others(self) -> int:
        """Returns the GPU bytes that other programs hold, or 0 if they could be this process's overhead."""
        if self.torch_device.type != "cuda":
            return 0
        try:
            free, total = torch.cuda.mem_get_info(self.torch_device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return self.memory()  # the GPU is too full even for this query
        held = total - free - torch.cuda.memory_reserved(self.torch_device)
        return held if held > min(_OVERHEAD_SHARE * total, _OVERHEAD_BYTES) else 0

    def memory(self) -> int:
        """Returns the total memory. Free memory varies, and equal runs must choose equal `auto` settings."""
        if self.min_memory:
            return self.min_memory
        if self.torch_device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.torch_device).total_memory)
        if self.torch_device.type == "mps":
            return torch.mps.recommended_max_memory()
        return main_memory()

    def memory_in_use(self) -> int:
        """Returns the bytes that this process holds on the device, without waiting for a GPU."""
        if self.torch_device.type == "cuda":
            return torch.cuda.memory_reserved(self.torch_device)
        if self.torch_device.type == "mps":
            return torch.mps.driver_allocated_memory()
        return int(psutil.Process().memory_info().rss)

    def raising_on_oom(self) -> AbstractContextManager[None]:
        """Makes running out of memory raise an error on a CPU too, as it does on a GPU."""
        return host_memory_limit() if self.is_cpu else nullcontext()

    @contextmanager
    def detecting_shared_gpu(self) -> Iterator[None]:
        """Turns running out of memory into a SharedGpuError if other programs are using the GPU."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and (held := self.held_by_others()):
                raise SharedGpuError(self.torch_device, held) from error
            raise

    @contextmanager
    def explaining_oom(self, model: str, *remedies: str) -> Iterator[None]:
        """Turns running out of memory into an InputError, for loading that cannot be done in parts."""
        try:
            with self.detecting_shared_gpu():
                yield
        except Exception as error:
            if isinstance(error, SharedGpuError) or not is_out_of_memory(error):
                raise
            raise DoesNotFitError(
                f"out of memory on {self.torch_device} while loading {model}",
                *(remedies or ["use a smaller model, or a device with more memory"]),
            ) from error

    def empty_cache(self) -> None:
        if not self.is_cpu:
            torch.get_device_module(self.torch_device).empty_cache()

    def synchronize(self) -> None:
        torch.get_device_module(self.torch_device).synchronize()

    def autocast(self) -> AbstractContextManager[None]:
        lower = None if self.precision == "fp32" else DTYPES[self.precision]
        return torch.autocast(self.torch_device.type, lower, enabled=lower is not None)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.torch_device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.torch_device.type == "mps":
            torch.mps.manual_seed(seed)

    def to_tensors(self, arrays: Arrays) -> Tensors:
        """Copies arrays to the device. Copies to a GPU use pinned memory, so that the host does not wait."""
        tensors = {
            name: torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "iu" else array.dtype))
            for name, array in arrays.items()
        }
        if is_cuda := self.torch_device.type == "cuda":
            tensors = {name: each.pin_memory() for name, each in tensors.items()}
        return {name: each.to(self.torch_device, non_blocking=is_cuda) for name, each in tensors.items()}

    def set_up(self, deterministic: bool, tf32: bool) -> None:
        if deterministic:
            # cuBLAS reads this when it starts, and is deterministic only with a fixed workspace.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic)
        if not os.environ.get("OMP_NUM_THREADS") and (cores := usable_cores()) < torch.get_num_threads():
            torch.set_num_threads(cores)
        self.make_current()
        if self.torch_device.type == "cuda":
            _set_tf32(tf32)

    def make_current(self) -> None:
        """Call it before the first tensor. Seeds, pinned memory and Triton's kernels use the current GPU."""
        if self.torch_device.type != "cuda":
            return
        if not any(map(os.environ.get, _ALLOCATOR_VARIABLES)):
            # Against fragmentation. A variable would come too late for a caller who has used CUDA already.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        with self.explaining_oom("CUDA"):
            torch.cuda.set_device(self.torch_device.index or 0)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turns TF32 off for a probe of a model, whose differences are far smaller than TF32's rounding."""
    on_gpu = torch.backends.cuda.matmul.fp32_precision
    mkldnn: Any = torch.backends.mkldnn
    on_cpu = mkldnn.matmul.fp32_precision
    _set_tf32(False)
    try:
        yield
    finally:
        _set_tf32(on_gpu == "tf32")
        if on_cpu == "bf16":
            torch.set_float32_matmul_precision("medium")
        torch.backends.cuda.matmul.fp32_precision = on_gpu
        mkldnn.matmul.fp32_precision = on_cpu


def _set_tf32(wanted: bool) -> None:
    """torch has older flags beside `fp32_precision`, and raises on reading one that disagrees with it.

    Libraries still read them, and only these two setters change both kinds.
    """
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_tf32 = wanted


def is_ampere_or_later(where: torch.device) -> bool:
    return where.type == "cuda" and torch.cuda.get_device_capability(where) >= (8, 0)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also recognizes an out-of-memory error that a loader or torch.compile has wrapped in another error."""
    if error is None or isinstance(error, LostProcessError):
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError | OSError) and _OUT_OF_MEMORY.search(str(error)):
        return True
    return is_out_of_memory(getattr(error, "inner_exception", None) or error.__cause__)


def _check_torch_supports(where: torch.device) -> None:
    if where.type != "cuda":
        return
    major, minor = torch.cuda.get_device_capability(where)
    if remedy := torch_build_needed((major, minor), torch.cuda.get_arch_list()):
        raise InputError(
            f"torch {torch.__version__} has no code for the {_product(where)}"
            f" (compute capability {major}.{minor})",
            f"{remedy}; or set train.device=cpu",
        )


def find_device(device: str) -> torch.device:
    # The count comes from the driver, and includes GPUs that this torch cannot use.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto" and torch.cuda.device_count() > gpus:
        raise LmstreamError(  # at boot, the driver may not have loaded yet
            f"there is a GPU, but torch {torch.__version__} cannot use it",
            "update the driver, install a build of torch that suits it, or set train.device=cpu",
        )
    present = {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    where = torch.device(next(kind for kind in present if present[kind]) if device == "auto" else device)
    if (where.index or 0) >= present[where.type]:
        raise NoDeviceError(
            f"train.device is {device}, but torch {torch.__version__} finds no such device",
            "set train.device=auto, or check the driver and that this build of torch supports the device",
        )
    return where


def _product(where: torch.device) -> str:
    if where.type == "cuda":
        return torch.cuda.get_device_name(where)
    return str(torch.cpu.get_capabilities().get("cpu_name") or "CPU")


def _best_precision(where: torch.device) -> str:
    if where.type == "cpu":
        flags = torch.cpu.get_capabilities()
        return "bf16" if any(flags.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")) else "fp32"
    return "bf16" if is_ampere_or_later(where) else "fp16"
