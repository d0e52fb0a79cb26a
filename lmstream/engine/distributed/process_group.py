"""Coordinates several processes over gloo, and raises an exception from one rank on all ranks."""

import json
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, Self

from lmstream.base import errors, phrases
from lmstream.base.errors import (
    DivergenceError,
    LmstreamError,
    LostProcessError,
    PassFailedError,
    StopRequested,
)
from lmstream.base.imports import gc_paused
from lmstream.base.signals import Signals
from lmstream.engine.distributed.context import DistContext, Value
from lmstream.engine.distributed.rank_info import RankInfo
from lmstream.engine.distributed.watchdog import RankHeartbeat, Watchdog

CRASH, ERROR, STOP, DIVERGENCE, FAILED_PASS = range(5)  # the priorities of failures, the most serious first

_SHORT_MESSAGE_BYTES = 2048  # a longer message needs a second all-gather; a step's fit, up to 60 sources
_INTERFACE_REMEDY = (
    "if a machine's name does not lead to the interface that they share, name that interface"
    " in GLOO_SOCKET_IFNAME, and for GPUs in NCCL_SOCKET_IFNAME"
)
_LEAVING, _RAISED_ON_ALL_RANKS = "leaving", "raised_in_every_process"
_TORCH_TIMEOUT = timedelta(days=7)  # in effect none: only the watchdog can tell a long wait from a hang

# A gloo thread that frees a collective's tensors takes the GIL, which aborts a process that is exiting. The
# threads outlive `destroy_process_group` under FSDP, so this stops them from freeing the last collective.
_last_collective: deque[Any] = deque(maxlen=1)


class Failure(NamedTuple):
    """An exception as it is sent to the other ranks. The `min` of several is the one that all ranks raise."""

    priority: int
    rank: int
    kind: str
    text: str

    @classmethod
    def from_exception(cls, error: BaseException, rank: int, stop_reason: str | None) -> Self:
        kind = type(error).__name__
        if isinstance(error, StopRequested):
            return cls(STOP, rank, kind, stop_reason or "")
        if isinstance(error, DivergenceError):
            return cls(DIVERGENCE, rank, kind, "")
        if isinstance(error, LmstreamError):
            priority = FAILED_PASS if isinstance(error, PassFailedError) else ERROR
            return cls(priority, rank, errors.kind_of(error), str(error))
        if isinstance(error, OSError):
            return cls(ERROR, rank, LmstreamError.__name__, phrases.first_line(error))
        return cls(CRASH, rank, kind, "".join(traceback.format_exception(error)))

    def to_exception(self) -> BaseException:
        """Builds the exception for the ranks that did not fail this way themselves."""
        if self.priority == STOP:
            return StopRequested()
        if self.priority in (CRASH, DIVERGENCE):  # all ranks see the same losses, so none can diverge alone
            return RuntimeError(f"process {self.rank} crashed with a {self.kind}\n{self.text}")
        return errors.of_kind(self.kind, f"in process {self.rank}: {self.text}" if self.rank else self.text)


class ProcessGroup(DistContext):
    """The `DistContext` of several processes. Each `all_gather` also carries exceptions and rank 0's clock.

    The watchdog's thread calls `on_lost`, which must end the process, because the main thread is stuck.
    """

    def __init__(
        self, info: RankInfo, signals: Signals, timeout: float, on_lost: Callable[[LostProcessError], None]
    ) -> None:
        self.rank, self.world_size, self.local_rank = info.rank, info.world_size, info.local_rank
        self._info, self._signals, self._timeout = info, signals, timeout
        self._on_lost = [on_lost]
        # Until `set_watchdog` is called, anything but waiting for the other ranks counts as progress.
        self._progress: Callable[[], Any] = lambda: None if self._waiting else time.time()
        self._watchdog: Watchdog | None = None
        self._collectives_done, self._waiting, self._clock = 0, False, time.monotonic()
        self._fatal: BaseException | None = None  # an error after which no collective can run
        self._flags: dict[str, Callable[[], bool]] = {}
        self._raised_flags: set[str] = set()  # on any rank

    def set_watchdog(
        self, timeout: float, progress: Callable[[], Any], on_lost: Callable[[LostProcessError], None]
    ) -> None:
        self._timeout, self._progress = timeout, progress
        self._on_lost.insert(0, on_lost)

    def all_gather(self, value: Value, about: str = "") -> list[Value]:
        messages, raised = self._gather_messages(about, value, None)
        if raised:
            raise raised
        if len(labels := {message["about"] for message in messages}) > 1:
            self._fatal = RuntimeError(f"the processes are out of step, at: {', '.join(sorted(labels))}")
            raise self._fatal
        return [message["value"] for message in messages]

    def clock(self) -> float:
        """Returns rank 0's clock as of the last `all_gather`."""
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
            except (RuntimeError, MemoryError) as error:
                self._fatal = self._explain_failed_collective(error, what)
                raise self._fatal from None

    def vote(self, name: str, flag: Callable[[], bool]) -> Callable[[], bool]:
        self._flags[name] = flag
        return lambda: name in self._raised_flags

    def raised_on_all_ranks(self, error: BaseException) -> bool:
        return hasattr(error, _RAISED_ON_ALL_RANKS) or error is self._fatal

    @contextmanager
    def lifetime(self) -> Iterator[None]:
        """Waits for all ranks at the end of the block, because torchrun ends the others when one fails."""
        own: BaseException | None = None
        try:
            yield
        except BaseException as error:
            own = error
        try:
            unsent = None if own and self.raised_on_all_ranks(own) else own
            while not self._fatal:
                messages, raised = self._gather_messages(_LEAVING, None, unsent)
                own, unsent = own or raised, None
                if all(message["about"] == _LEAVING for message in messages):
                    break
        finally:
            self._destroy_process_group()
        if own:
            raise own

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.raised_on_all_ranks(error):
                raise
            raised = self._gather_messages("a failure", None, error)[1]
            if raised is error or raised is None:
                raise
            raise raised from None

    def _gather_messages(
        self, about: str, value: Any, error: BaseException | None
    ) -> tuple[list[dict[str, Any]], BaseException | None]:
        """Returns every rank's message, and the exception to raise here if any rank has failed."""
        own = None if error is None else Failure.from_exception(error, self.rank, self._signals.stop_reason)
        message = {"about": about, "value": value, "failure": own, "clock": time.monotonic()}
        try:
            with self.tensor_collective():
                votes = [name for name, flag in self._flags.items() if flag()]
                content = json.dumps(message | {"votes": votes}).encode()
                messages = list(map(json.loads, self._all_gather_bytes(content)))
        except (LostProcessError, StopRequested) as fatal:
            self._fatal = fatal
            raise
        finally:
            self._collectives_done += 1
        self._clock = messages[0]["clock"]
        self._raised_flags = {name for each in messages for name in each["votes"]}
        if not (failures := [Failure(*each["failure"]) for each in messages if each["failure"]]):
            return messages, None
        worst = min(failures)
        raised = error if error and own and own.priority == worst.priority else worst.to_exception()
        # Marks the exception instead of storing it, which would keep its frames alive, and a model with them.
        setattr(raised, _RAISED_ON_ALL_RANKS, True)
        if worst.priority == STOP:
            self._signals.stop_reason = worst.text
        self._fatal = raised if worst.priority == CRASH and about != _LEAVING else None
        return messages, raised

    def _all_gather_bytes(self, content: bytes) -> list[bytes]:
        if not self._watchdog:
            self._init_process_group()
        framed = len(content).to_bytes(8) + content
        parts = self._all_gather_padded(framed, _SHORT_MESSAGE_BYTES)
        lengths = [8 + int.from_bytes(part[:8]) for part in parts]
        if max(lengths) > _SHORT_MESSAGE_BYTES:
            parts = self._all_gather_padded(framed, max(lengths))
        return [part[8:length] for part, length in zip(parts, lengths, strict=True)]

    def _all_gather_padded(self, content: bytes, length: int) -> list[bytes]:
        import torch

        own = torch.frombuffer(bytearray(content[:length].ljust(length)), dtype=torch.uint8)
        gathered = own.new_empty(self.world_size, length)
        _last_collective.append(work := torch.distributed.all_gather(list(gathered), own, async_op=True))
        work.wait()
        return [row.tobytes() for row in gathered.numpy()]

    def _init_process_group(self) -> None:
        """Runs at the first collective, so that the run reports its start before the slow import of torch."""
        # If imported later, this module would keep the group and its threads alive in its default arguments.
        with gc_paused():
            import torch.distributed.nn.functional

        from lmstream.engine.distributed.rendezvous import open_store

        store = open_store(self._info, self._timeout, self._signals)
        self._watchdog = Watchdog(
            store.clone(), self._info, self._heartbeat, lambda: self._timeout, self._on_stop, self._abort
        )
        # `all_gather` uses gloo even when there are GPUs, so that it never waits for a device.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        torch.distributed.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.world_size, timeout=_TORCH_TIMEOUT
        )

    def _destroy_process_group(self) -> None:
        if self._watchdog:
            from torch import distributed

            self._watchdog.stop()
            if distributed.is_initialized() and not self._fatal:
                distributed.destroy_process_group()

    def _heartbeat(self) -> RankHeartbeat:
        progress = (self._collectives_done, self._progress())
        return RankHeartbeat(progress, self._waiting, self._signals.stop_reason)

    def _on_stop(self, reason: str) -> None:
        if not self._signals.stop_reason:
            self._signals.request_stop(reason)

    def _abort(self, error: LostProcessError) -> None:
        if not self._collectives_done:  # the ranks have reached the store, but not each other
            error = LostProcessError(str(error), _INTERFACE_REMEDY)
        for callback in self._on_lost:
            with suppress(Exception):
                callback(error)

    def _explain_failed_collective(self, error: Exception, what: str) -> LostProcessError:
        master = f"{self._info.address}:{self._info.port}"
        return (self._watchdog and self._watchdog.dead_rank_error()) or LostProcessError(
            f"process {self.rank} {what}: {phrases.first_line(error)}",
            f"check that all {self.world_size} have started and can reach {master}, and start the job again",
            _INTERFACE_REMEDY,
        )
