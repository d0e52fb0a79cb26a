"""Gives each process its device, and agrees on one precision and one memory size for all of them."""

import operator
import os
import socket

import torch

from lmstream.engine.device.device import Device, NoDeviceError, find_device
from lmstream.engine.distributed.context import DistContext


def choose_device(name: str, precision: str, dist: DistContext) -> Device:
    """Like `Device.choose`, but every process gets the same description of the hardware."""
    if dist.world_size == 1:
        return Device.choose(name, precision)
    own = Device.choose(str(_device_for_rank(find_device(name), dist)), "auto")
    facts = (socket.gethostname(), own.torch_device.type, own.product, own.memory(), own.precision)
    hosts, kinds, products, memories, precisions = zip(*dist.all_gather(facts, "devices"), strict=True)
    if len(set(kinds)) > 1:
        raise NoDeviceError(
            f"{hosts[kinds.index('cpu')]} has no GPU, and other machines have",
            "set train.device=cpu, or leave it out",
        )
    is_auto = precision == "auto" and len(set(precisions)) == 1
    if precision == "auto":
        precision = precisions[0] if is_auto else "fp32" if own.is_cpu else "fp16"
    ranks_per_device = [hosts.count(host) if own.is_cpu else 1 for host in hosts]
    least = min(map(operator.floordiv, memories, ranks_per_device))
    names = " or ".join(sorted(set(products)))
    return Device(own.torch_device, precision, dist.world_size, least, names, is_auto)


def connect_devices(device: Device, dist: DistContext) -> None:
    """Initializes NCCL now, so that a failure to connect is not mistaken for a failure of the first step."""
    if dist.world_size > 1:
        with device.explaining_oom("CUDA"):
            token = torch.zeros(1, device=device.torch_device)
        dist.all_gather(None, "connecting the devices")
        with dist.tensor_collective(f"cannot set up {'gloo' if device.is_cpu else 'NCCL'}"):
            torch.distributed.all_reduce(token)
            device.synchronize()


def _device_for_rank(where: torch.device, dist: DistContext) -> torch.device:
    if where.type != "cuda":
        return torch.device("cpu")  # there is no way to share an Apple GPU
    gpus = torch.cuda.device_count()
    if gpus == 1 and "SLURM_PROCID" in os.environ:  # SLURM may show each task only its own GPU
        return torch.device("cuda", 0)
    if dist.local_rank >= gpus:
        raise NoDeviceError(
            f"{socket.gethostname()} has more processes than GPUs, of which it has {gpus}",
            f"set train.processes={gpus}, or train.device=cpu",
        )
    return torch.device("cuda", dist.local_rank)
