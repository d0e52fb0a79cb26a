"""The processes of a run, as one of them sees them. This class is a cluster of one; `Team` is of several."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from lmstream.errors import LostProcessError

Value = TypeVar("Value")


class DistContext:
    rank = 0
    world_size = 1
    local_rank = 0

    @property
    def is_main(self) -> bool:
        """The leader alone writes to the run."""
        return self.rank == 0

    def all_gather(self, value: Value, about: str = "") -> list[Value]:
        """Meets the others, and returns everyone's value, by rank. Values travel as JSON."""
        return [value]

    def broadcast(self, value: Value) -> Value:
        return self.all_gather(value, "the leader's word")[0]

    def run_on_main(self, work: Callable[[], Value]) -> Value:
        """Only the leader does it, and all get the result."""
        return cast(Value, self.broadcast(work() if self.is_main else None))

    def any(self, flag: bool) -> bool:
        return any(self.all_gather(flag, "a vote"))

    def clock(self) -> float:
        """Reads the same in every process, so that all find the same things due."""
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
        """Around work that cannot end before the others get on, so a hang is not blamed on this process."""
        yield

    @contextmanager
    def tensor_collective(self, what: str = "cannot reach the others") -> Iterator[None]:
        """Around a collective on tensors. If that fails, no meeting can follow, so the process must end."""
        yield

    def vote(self, ballot: Callable[[], bool]) -> Callable[[], bool]:
        """Returns a function that says whether `ballot` was true in any process, at the last meeting."""
        return ballot

    def raised_on_all_ranks(self, error: BaseException) -> bool:
        """Whether all are raising it already."""
        return False

    @contextmanager
    def lifetime(self) -> Iterator[None]:
        """Around all that the process does."""
        yield

    def set_watchdog(
        self, timeout: float, progress: Callable[[], Any], on_lost: Callable[[LostProcessError], None]
    ) -> None:
        """`progress` changes while this process gets on; `on_lost` hears if another has hung."""

    def local_range(self, count: int) -> range:
        """This process's part of so many things."""
        return rank_range(count, self.rank, self.world_size)


def rank_range(count: int, rank: int, size: int) -> range:
    """Shares differ by one at most, and the first is never the smaller."""
    return range(-(-count * rank // size), -(-count * (rank + 1) // size))
