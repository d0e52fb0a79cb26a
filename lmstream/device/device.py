"""Choosing a device and a precision, and the few things that differ between devices."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from lmstream import phrases
from lmstream.data.shard import Arrays
from lmstream.device.gpus import datasheet_peak, missing_code
from lmstream.device.host_memory import host_memory_limit, main_memory
from lmstream.errors import InputError, LmstreamError, LostProcessError

Tensors = dict[str, torch.Tensor]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# What a process holds on a GPU outside torch's allocator, at most: its context, libraries and NCCL.
_OVERHEAD_SHARE, _OVERHEAD_BYTES = 0.15, 4 * 2**30
# Only torch's allocator for GPUs raises OutOfMemoryError. The rest raise a RuntimeError with such words.
_OUT_OF_MEMORY = re.compile(r"allocate memory|out.of.memory|bad_alloc|ALLOC(ATION)?_FAILED", re.IGNORECASE)


class NoDeviceError(InputError):
    """The settings name a device that this machine does not show."""


class SharedGpuError(LmstreamError):
    """Memory has run out on a GPU that another program is using. That may pass, so a restart can help."""

    def __init__(self, where: torch.device, held: int) -> None:
        super().__init__(
            f"out of memory on {where}, where other programs hold {phrases.size(held)}",
            "end them (nvidia-smi lists them) or wait for them, and start again",
        )


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    precision: str
    processes: int = 1  # each with a device like this
    allowance: int | None = None  # the memory of the one that has least
    makes: str | None = None  # of them all, so that every process describes the hardware alike

    @classmethod
    def choose(cls, device: str, precision: str) -> Self:
        """Resolves `train.device` and `train.precision` for one process."""
        _check_has_code(where := find_device(device))
        return cls(where, _best_precision(where) if precision == "auto" else precision)

    @property
    def make(self) -> str:
        """The name of the card or processor, such as "NVIDIA A10"."""
        return self.makes or _make(self.torch_device)

    @property
    def name(self) -> str:
        """As `train.device` has it."""
        return str(self.torch_device) if self.processes == 1 else self.torch_device.type

    @property
    def is_cpu(self) -> bool:
        return self.torch_device.type == "cpu"

    @property
    def hardware(self) -> str:
        """Differs between machines on which an `auto` may come out differently."""
        each = f"{self.make} with {self.memory() / 2**30:.1f} GiB"
        return each if self.processes == 1 else f"{self.processes} processes, each on {each}"

    @property
    def native_precision(self) -> str:
        return _best_precision(self.torch_device)

    @property
    def is_ampere_or_later(self) -> bool:
        """Such a GPU has bf16, TF32 and flash attention."""
        return is_ampere_or_later(self.torch_device)

    @property
    def datasheet_peak(self) -> float | None:
        """Operations a second, where the card is known."""
        return datasheet_peak(self.make, self.precision)

    @property
    def width_multiple(self) -> int:
        """Padded blocks are cut to a multiple of this: tensor cores like it, and it leaves few shapes."""
        return 64 if self.torch_device.type == "cuda" else 1

    def held_by_others(self) -> int:
        """The bytes of a GPU that other programs hold; 0 if they are too few to tell from this one's own."""
        if self.torch_device.type != "cuda":
            return 0
        try:
            free, total = torch.cuda.mem_get_info(self.torch_device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return self.memory()  # there is not even room to ask
        held = total - free - torch.cuda.memory_reserved(self.torch_device)
        return held if held > min(_OVERHEAD_SHARE * total, _OVERHEAD_BYTES) else 0

    def memory(self) -> int:
        """All of it, not what is free: that changes by the minute, and two equal runs must settle alike."""
        if self.allowance:
            return self.allowance
        if self.torch_device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.torch_device).total_memory)
        if self.torch_device.type == "mps":
            return torch.mps.recommended_max_memory()
        return main_memory()

    def raising_on_oom(self) -> AbstractContextManager[None]:
        """Within this, running out of memory raises an error on every device."""
        return host_memory_limit() if self.is_cpu else nullcontext()

    @contextmanager
    def detecting_shared_gpu(self) -> Iterator[None]:
        """Within this, running out of memory on a GPU that they are using is a CrowdedError."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and (held := self.held_by_others()):
                raise SharedGpuError(self.torch_device, held) from error
            raise

    @contextmanager
    def explaining_oom(self, model: str, *remedies: str) -> Iterator[None]:
        """For loading a model or its optimizer state, which cannot be done in smaller parts."""
        try:
            with self.detecting_shared_gpu():
                yield
        except Exception as error:
            if isinstance(error, SharedGpuError) or not is_out_of_memory(error):
                raise
            raise InputError(
                f"out of memory on {self.torch_device} while loading {model}",
                *(remedies or [f"use a smaller model: under {self.memory() / 16e6:,.0f}M parameters fit"]),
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
        """To a GPU from pinned memory, so that the copy queues behind the work instead of waiting for it."""
        tensors = {
            name: torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "iu" else array.dtype))
            for name, array in arrays.items()
        }
        if self.torch_device.type == "cuda":
            return {
                name: each.pin_memory().to(self.torch_device, non_blocking=True)
                for name, each in tensors.items()
            }
        return {name: each.to(self.torch_device) for name, each in tensors.items()}

    def set_up(self, deterministic: bool, tf32: bool) -> None:
        if deterministic:
            # cuBLAS reads this when it starts, and repeats itself only with a fixed workspace.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic)
        if self.torch_device.type == "cuda":
            with self.explaining_oom("CUDA"):
                torch.cuda.set_device(self.torch_device.index or 0)
            torch.backends.cuda.matmul.allow_tf32 = tf32


@contextmanager
def without_tf32() -> Iterator[None]:
    """For probes of a model: TF32 rounds far more than the differences that they look for."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, False
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def is_ampere_or_later(where: torch.device) -> bool:
    return where.type == "cuda" and torch.cuda.get_device_capability(where) >= (8, 0)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where a loader or torch.compile has wrapped it in an error of its own."""
    if error is None or isinstance(error, LostProcessError):
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError | OSError) and _OUT_OF_MEMORY.search(str(error)):
        return True
    return is_out_of_memory(getattr(error, "inner_exception", None) or error.__cause__)


def _check_has_code(where: torch.device) -> None:
    if where.type != "cuda":
        return
    major, minor = torch.cuda.get_device_capability(where)
    if remedy := missing_code((major, minor), torch.cuda.get_arch_list()):
        raise InputError(
            f"torch {torch.__version__} has no code for the {_make(where)}"
            f" (compute capability {major}.{minor})",
            f"{remedy}; or set train.device=cpu",
        )


def find_device(device: str) -> torch.device:
    # The count comes from the driver, and includes GPUs that this torch cannot use.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto" and torch.cuda.device_count() > gpus:
        raise LmstreamError(  # at boot, the driver may only be late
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


def _make(where: torch.device) -> str:
    if where.type == "cuda":
        return torch.cuda.get_device_name(where)
    return str(torch.cpu.get_capabilities().get("cpu_name") or "CPU")


def _best_precision(where: torch.device) -> str:
    if where.type == "cpu":
        abilities = torch.cpu.get_capabilities()
        return "bf16" if any(abilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")) else "fp32"
    return "bf16" if is_ampere_or_later(where) else "fp16"
