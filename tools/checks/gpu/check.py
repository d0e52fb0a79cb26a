"""What a check is, and what it is given to work with."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.checks.gpu.child import CheckFailedError, Child, Value


@dataclass(frozen=True)
class Machine:
    """What the checks run on. It is found once, so that no check has to start CUDA to ask."""

    device: str
    hardware: str
    gigabytes: float  # of the device's memory
    half: str  # its best half precision
    devices: int
    small: bool  # whether the models are tiny ones
    has_targets: bool  # whether the speeds must reach those set for an H100
    start_method: str  # of multiprocessing

    @property
    def is_gpu(self) -> bool:
        return self.device == "cuda"


@dataclass(frozen=True)
class Trial:
    """One check under way. Its folder is deleted afterwards."""

    machine: Machine
    folder: Path
    deadline: float  # by time.monotonic

    def record(self, name: str, value: object) -> None:
        """Puts a figure in the report, even if the check later fails or is killed."""
        with self._figures.open("a") as stream:
            stream.write(json.dumps([name, value]) + "\n")

    def figures(self) -> dict[str, Any]:
        lines = self._figures.read_text().splitlines(keepends=True) if self._figures.exists() else []
        return dict(json.loads(line) for line in lines if line.endswith("\n"))

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.record(f"seconds to {activity}", round(time.monotonic() - started, 1))

    def start(self, function: Callable[[], Value]) -> Child[Value]:
        """A check must start all its children before it computes anything itself."""
        return Child(function, self.folder, self.machine.start_method)

    def in_child(self, function: Callable[[], Value]) -> Value:
        return self.start(function).result()

    @property
    def _figures(self) -> Path:
        return self.folder / "figures.jsonl"


@dataclass(frozen=True)
class Check:
    """`function` returns a summary, or raises CheckFailedError or SkippedError."""

    name: str
    function: Callable[[Trial], str]
    seconds: float = 150  # its time limit
    gigabytes: float = 3  # what it needs of a GPU, at full size
    alone: bool = False  # whether it needs the machine to itself


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailedError(otherwise)
