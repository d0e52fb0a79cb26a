"""The interface through which training code talks to the other processes of its run."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from lmstream.base.errors import LostProcessError

Value = TypeVar("Value")


class DistContext:
    """A process's rank and its collectives. This class serves one process, and `ProcessGroup` several."""

    rank = 0
    world_size = 1
    local_rank = 0

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the only rank that writes to the run directory."""
        return self.rank == 0

    def all_gather(self, value: Value, about: str = "") -> list[Value]:
        """Returns every rank's value, sent as JSON. All ranks must pass the same label in `about`."""
        return [value]

    def broadcast(self, value: Value) -> Value:
        return self.all_gather(value, "a broadcast from rank 0")[0]

    def run_on_main(self, work: Callable[[], Value]) -> Value:
        """Calls `work` on rank 0 only, and returns its result on every rank."""
        return cast(Value, self.broadcast(work() if self.is_main else None))

    def any(self, flag: bool) -> bool:
        return any(self.all_gather(flag, "a vote"))

    def clock(self) -> float:
        """Returns the same time on every rank, so that timed work is due at the same step on all of them."""
        return time.monotonic()

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If any process raises within this block, every process raises."""
        with self.sharing_errors():
            yield
        self.all_gather(None, "the end of shared work")

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Like `sync_errors`, for a caller that ends the block with an `all_gather` of its own."""
        yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a block that waits for other ranks, so that the watchdog does not blame this rank."""
        yield

    @contextmanager
    def tensor_collective(self, what: str = "cannot reach the others") -> Iterator[None]:
        """Wraps a collective on tensors. If it fails, no other can run, so the process must end."""
        yield

    def vote(self, name: str, flag: Callable[[], bool]) -> Callable[[], bool]:
        """Returns a function that says whether `flag()` was true on any rank at the last `all_gather`."""
        return flag

    def raised_on_all_ranks(self, error: BaseException) -> bool:
        """Whether every rank is already raising this error."""
        return False

    @contextmanager
    def lifetime(self) -> Iterator[None]:
        """Wraps all of the process's work, and shuts the process group down after it."""
        yield

    def set_watchdog(
        self, timeout: float, progress: Callable[[], Any], on_lost: Callable[[LostProcessError], None]
    ) -> None:
        """Calls `on_lost` if a rank hangs. `progress()` must keep changing while this rank makes progress."""

    def local_range(self, count: int) -> range:
        """Returns this rank's share of `count` items. Rank 0 gets the most, and others at most one fewer."""
        start, stop = (math.ceil(count * rank / self.world_size) for rank in (self.rank, self.rank + 1))
        return range(start, stop)
