"""Several processes. They meet often, and whatever one raises, all raise at the next meeting."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from lmstream import phrases
from lmstream.distributed import failures
from lmstream.distributed.context import DistContext, Value
from lmstream.distributed.failures import CRASH, STOP, Failure
from lmstream.distributed.rank_info import RankInfo
from lmstream.distributed.watchdog import RankHeartbeat, Watchdog
from lmstream.errors import LostProcessError, StopRequested
from lmstream.run.signals import Signals

_FIRST_BYTES = 256  # most messages fit, and then take one exchange
_INTERFACES = (
    "if a machine's name does not lead to the interface that they share, name that interface"
    " in GLOO_SOCKET_IFNAME, and for GPUs in NCCL_SOCKET_IFNAME"
)
_LEAVING, _AGREED = "leaving", "raised_in_every_process"
_LONGEST_WAIT = timedelta(days=7)  # the watchdog judges waits, as only it can tell a long one from a hang


class ProcessGroup(DistContext):
    def __init__(
        self,
        rank_info: RankInfo,
        signals: Signals,
        timeout: float,
        on_lost: Callable[[LostProcessError], None],
    ) -> None:
        """`on_lost` is called from another thread, and must end the process: the main one is stuck."""
        self.rank, self.world_size, self.local_rank = (
            rank_info.rank,
            rank_info.world_size,
            rank_info.local_rank,
        )
        self._rank_info, self._signals = rank_info, signals
        self._on_lost = [on_lost]
        self._timeout = timeout
        # Until there is a run to tell, anything but waiting for the others counts as progress.
        self._progress: Callable[[], Any] = lambda: None if self._waiting else time.time()
        self._watchdog: Watchdog | None = None
        self._meetings, self._waiting, self._clock = 0, False, time.monotonic()
        self._fatal: BaseException | None = None  # after which there is no other meeting
        self._ballot: Callable[[], bool] = lambda: False
        self._voted = False

    def set_watchdog(
        self, timeout: float, progress: Callable[[], Any], on_lost: Callable[[LostProcessError], None]
    ) -> None:
        self._timeout, self._progress = timeout, progress
        self._on_lost.insert(0, on_lost)

    def all_gather(self, value: Value, about: str = "") -> list[Value]:
        messages, raised = self._meet(about, value, None)
        if raised:
            raise raised
        if len(topics := {message["about"] for message in messages}) > 1:
            self._fatal = RuntimeError(f"the processes are out of step, at: {', '.join(sorted(topics))}")
            raise self._fatal
        return [message["value"] for message in messages]

    def clock(self) -> float:
        """The leader's, at the last meeting."""
        return self._clock

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting = True
        try:
            yield
        finally:
            self._waiting = False

    @contextmanager
    def tensor_collective(self, what: str = "cannot reach the others") -> Iterator[None]:
        if self._fatal:
            raise self._fatal
        with self.waiting():
            try:
                yield
            except (RuntimeError, MemoryError) as broken:
                self._fatal = self._explain(broken, what)
                raise self._fatal from None

    def vote(self, ballot: Callable[[], bool]) -> Callable[[], bool]:
        self._ballot = ballot
        return lambda: self._voted

    def raised_on_all_ranks(self, error: BaseException) -> bool:
        return hasattr(error, _AGREED) or error is self._fatal

    @contextmanager
    def lifetime(self) -> Iterator[None]:
        """No process leaves before all are done, as torchrun would then end the others."""
        own: BaseException | None = None
        try:
            yield
        except BaseException as error:
            own = error
        try:
            untold = None if own and self.raised_on_all_ranks(own) else own
            while not self._fatal:
                messages, raised = self._meet(_LEAVING, None, untold)
                own, untold = own or raised, None
                if all(message["about"] == _LEAVING for message in messages):
                    break
        finally:
            self._disband()
        if own:
            raise own

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.raised_on_all_ranks(error):
                raise
            raised = self._meet("a failure", None, error)[1]
            if raised is error or raised is None:
                raise
            raise raised from None

    def _meet(
        self, about: str, value: Any, error: BaseException | None
    ) -> tuple[list[dict[str, Any]], BaseException | None]:
        """Everyone's message, and what this process must raise."""
        own = None if error is None else failures.describe(error, self.rank, self._signals.stop_reason)
        message = {"about": about, "value": value, "failure": own, "clock": time.monotonic()}
        try:
            with self.tensor_collective():
                content = json.dumps(message | {"vote": self._ballot()}).encode()
                messages = list(map(json.loads, self._exchange(content)))
        except (LostProcessError, StopRequested) as broken:
            self._fatal = broken
            raise
        finally:
            self._meetings += 1
        self._clock, self._voted = messages[0]["clock"], any(each["vote"] for each in messages)
        if not (found := [Failure(*each["failure"]) for each in messages if each["failure"]]):
            return messages, None
        worst = failures.gravest(found)
        agreed = error if error and own and own.gravity == worst.gravity else failures.as_exception(worst)
        # A mark on it, as a reference to it would keep its frames alive, and a model with them.
        setattr(agreed, _AGREED, True)
        if worst.gravity == STOP:
            self._signals.stop_reason = worst.text
        self._fatal = agreed if worst.gravity == CRASH and about != _LEAVING else None
        return messages, agreed

    def _exchange(self, content: bytes) -> list[bytes]:
        if not self._watchdog:
            self._join()
        framed = len(content).to_bytes(8) + content
        parts = self._all_gather(framed, _FIRST_BYTES)
        lengths = [8 + int.from_bytes(part[:8]) for part in parts]
        if max(lengths) > _FIRST_BYTES:
            parts = self._all_gather(framed, max(lengths))
        return [part[8:length] for part, length in zip(parts, lengths, strict=True)]

    def _all_gather(self, content: bytes, length: int) -> list[bytes]:
        import torch

        own = torch.frombuffer(bytearray(content[:length].ljust(length)), dtype=torch.uint8)
        everyone = own.new_empty(self.world_size, length)
        torch.distributed.all_gather(list(everyone), own)
        return [row.tobytes() for row in everyone.numpy()]

    def _join(self) -> None:
        """At the first meeting, so that the run has spoken before torch is imported."""
        import torch
        from torch import distributed

        from lmstream.distributed.rendezvous import open_store

        store = open_store(self._rank_info, self._timeout, self._signals)
        self._watchdog = Watchdog(
            store.clone(),
            self.rank,
            self.world_size,
            lambda: RankHeartbeat(
                (self._meetings, self._progress()), self._waiting, self._signals.stop_reason
            ),
            lambda: self._timeout,
            self._hear_of_stop,
            self._lose,
        )
        # Meetings go through gloo even beside GPUs, so that none of them waits for a device.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.world_size, timeout=_LONGEST_WAIT
        )

    def _hear_of_stop(self, reason: str) -> None:
        if not self._signals.stop_reason:
            self._signals.request_stop(reason)

    def _lose(self, error: LostProcessError) -> None:
        if not self._meetings:  # they have found the store, but not each other
            error = LostProcessError(str(error), _INTERFACES)
        for listener in self._on_lost:
            with suppress(Exception):
                listener(error)

    def _explain(self, broken: Exception, what: str) -> LostProcessError:
        place = f"{self._rank_info.address}:{self._rank_info.port}"
        return (self._watchdog and self._watchdog.name_the_dead()) or LostProcessError(
            f"process {self.rank} {what}: {phrases.first_line(broken)}",
            f"check that all {self.world_size} have started and can reach {place}, and start the job again",
            _INTERFACES,
        )

    def _disband(self) -> None:
        if self._watchdog:
            from torch import distributed

            self._watchdog.end()
            if distributed.is_initialized() and not self._fatal:
                distributed.destroy_process_group()
