"""Choosing a device and a precision, and the few things that differ between devices."""

import operator
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from lmstream.cluster.cluster import Cluster
from lmstream.cluster.memory import failing_before_the_kernel_kills, main_memory
from lmstream.errors import InputError, LmstreamError
from lmstream.stream.shard import Arrays

Tensors = dict[str, torch.Tensor]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Device:
    where: torch.device
    precision: str
    processes: int = 1  # each with a device like this
    allowance: int | None = None  # the memory of the one that has least
    makes: str | None = None  # of them all, so that every process describes the hardware alike

    @classmethod
    def choose(cls, device: str, precision: str, cluster: Cluster | None = None) -> Self:
        where = _find(device)
        if not cluster or cluster.size == 1:
            return cls(where, _best_precision(where) if precision == "auto" else precision)
        where = _own_device(where, cluster)
        own = (
            socket.gethostname(),
            where.type,
            _make(where),
            cls(where, precision).memory(),
            _best_precision(where),
        )
        hosts, kinds, makes, memories, best = zip(*cluster.gather(own, "devices"), strict=True)
        if len(set(kinds)) > 1:
            raise InputError(
                f"{hosts[kinds.index('cpu')]} has no GPU, and other machines have",
                "set train.device=cpu, or leave it out",
            )
        if precision == "auto":
            precision = best[0] if len(set(best)) == 1 else "fp32" if where.type == "cpu" else "fp16"
        sharers = [hosts.count(host) if where.type == "cpu" else 1 for host in hosts]
        least = min(map(operator.floordiv, memories, sharers))
        return cls(where, precision, cluster.size, least, " or ".join(sorted(set(makes))))

    @property
    def name(self) -> str:
        """As `train.device` has it."""
        return str(self.where) if self.processes == 1 else self.where.type

    @property
    def is_cpu(self) -> bool:
        return self.where.type == "cpu"

    @property
    def hardware(self) -> str:
        """Differs between machines on which an `auto` may come out differently."""
        each = f"{self.makes or _make(self.where)} with {self.memory() / 2**30:.1f} GiB"
        return each if self.processes == 1 else f"{self.processes} processes, each on {each}"

    @property
    def native_precision(self) -> str:
        return _best_precision(self.where)

    def memory(self) -> int:
        """All of it, not what is free: that changes by the minute, and two equal runs must settle alike."""
        if self.allowance:
            return self.allowance
        if self.where.type == "cuda":
            return int(torch.cuda.get_device_properties(self.where).total_memory)
        if self.where.type == "mps":
            return torch.mps.recommended_max_memory()
        return main_memory()

    def guarding_memory(self) -> AbstractContextManager[None]:
        """Within this, running out of memory raises an error on every device."""
        return failing_before_the_kernel_kills() if self.is_cpu else nullcontext()

    @contextmanager
    def fitting(self, model: str, *remedies: str) -> Iterator[None]:
        """For loading a model or its optimizer state, which cannot be done in smaller parts."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error.__cause__ or error):
                raise
            raise InputError(
                f"out of memory on {self.where} while loading {model}",
                *(remedies or [f"use a smaller model: under {self.memory() / 16e6:,.0f}M parameters fit"]),
            ) from error

    def release(self) -> None:
        if not self.is_cpu:
            torch.get_device_module(self.where).empty_cache()

    def synchronize(self) -> None:
        torch.get_device_module(self.where).synchronize()

    def autocast(self) -> AbstractContextManager[None]:
        lower = None if self.precision == "fp32" else DTYPES[self.precision]
        return torch.autocast(self.where.type, lower, enabled=lower is not None)

    def loss_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.where.type, enabled=self.precision == "fp16")

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.where.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.where.type == "mps":
            torch.mps.manual_seed(seed)

    def put(self, arrays: Arrays) -> Tensors:
        """To a GPU from pinned memory, so that the copy queues behind the work instead of waiting for it."""
        tensors = {
            name: torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "iu" else array.dtype))
            for name, array in arrays.items()
        }
        if self.where.type == "cuda":
            return {
                name: each.pin_memory().to(self.where, non_blocking=True) for name, each in tensors.items()
            }
        return {name: each.to(self.where) for name, each in tensors.items()}

    def set_up(self, deterministic: bool, tf32: bool) -> None:
        if deterministic:
            # cuBLAS reads this when it starts, and repeats itself only with a fixed workspace.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic)
        if self.where.type == "cuda":
            torch.cuda.set_device(self.where.index or 0)
            torch.backends.cuda.matmul.allow_tf32 = tf32


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The CPU and MPS allocators, C++ and the GPU's libraries raise a plain RuntimeError.
    signs = ("allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def _find(device: str) -> torch.device:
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
        raise InputError(
            f"train.device is {device}, but torch {torch.__version__} finds no such device",
            "set train.device=auto, or check the driver and that this build of torch supports the device",
        )
    return where


def _make(where: torch.device) -> str:
    if where.type == "cuda":
        return torch.cuda.get_device_name(where)
    return str(torch.cpu.get_capabilities().get("cpu_name") or "CPU")


def _own_device(where: torch.device, cluster: Cluster) -> torch.device:
    if where.type != "cuda":
        return torch.device("cpu")  # there is no way to share an Apple GPU
    gpus = torch.cuda.device_count()
    if gpus == 1 and "SLURM_PROCID" in os.environ:  # which may show each task its own alone
        return torch.device("cuda", 0)
    if cluster.local_rank >= gpus:
        raise InputError(
            f"{socket.gethostname()} has more processes than GPUs, of which it has {gpus}",
            f"set train.processes={gpus}, or train.device=cpu",
        )
    return torch.device("cuda", cluster.local_rank)


def _best_precision(where: torch.device) -> str:
    if where.type == "cpu":
        abilities = torch.cpu.get_capabilities()
        return "bf16" if any(abilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")) else "fp32"
    if where.type == "cuda":
        with torch.cuda.device(where):
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "fp16"
