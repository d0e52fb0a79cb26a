"""Reads this process's rank from the environment variables that torchrun or SLURM sets."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

_FIRST_HOST = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_HOST_RANGE = re.compile(r"\[(\d+)[^\]]*\]")
_PORTS = range(20_000, 30_000)  # below the kernel's ephemeral ports


@dataclass(frozen=True)
class RankInfo:
    """A process's place in a distributed job, and the address at which the ranks find each other."""

    rank: int
    world_size: int
    local_rank: int
    address: str  # of the first machine
    port: int


def rank_info_from_env(environment: Mapping[str, str] = os.environ) -> RankInfo | None:
    get = environment.get
    if all(get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        rank, size, local_rank = (int(get(name, 0)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        return RankInfo(rank, size, local_rank, environment["MASTER_ADDR"], int(environment["MASTER_PORT"]))
    # Counts the step's tasks, not the job's: a batch script that has not called srun is a single process.
    if (size := int(get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        port = _PORTS[(int(get("SLURM_JOB_ID", 0)) * 16 + int(get("SLURM_STEP_ID", 0))) % len(_PORTS)]
        rank, local_rank = int(get("SLURM_PROCID", 0)), int(get("SLURM_LOCALID", 0))
        address = get("MASTER_ADDR") or first_host(get("SLURM_STEP_NODELIST", "localhost"))
        return RankInfo(rank, size, local_rank, address, int(get("MASTER_PORT", port)))
    return None


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def first_host(hosts: str) -> str:
    """Returns the first host of a SLURM node list such as gpu[03-06,09],big1."""
    first = _FIRST_HOST.match(hosts)
    return _HOST_RANGE.sub(r"\1", first[0]) if first else hosts
