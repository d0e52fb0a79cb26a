"""Detects a rank that has died or hung, from the heartbeats that all ranks write to the rendezvous store."""

import json
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from lmstream.base import phrases
from lmstream.base.errors import LostProcessError
from lmstream.engine.distributed.rank_info import RankInfo

_HEARTBEAT_SECONDS = 0.25
_RETRY_SECONDS = 10.0  # long, because torch prints a page for each failed store call
_SILENCE_SECONDS = 2.0  # every live rank sends a heartbeat within this time


class RankHeartbeat(NamedTuple):
    """What a rank regularly reports about itself."""

    progress: Any  # changes whenever the rank makes progress
    waiting: bool  # whether it is waiting for the other ranks
    stop_reason: str | None


@dataclass
class RankState:
    """What the watchdog knows about one rank. The times are on the watchdog's own clock."""

    last_seen: float
    last_progress: float
    host: str = "an unknown machine"
    sequence: int = 0  # the number of its latest heartbeat
    beat: RankHeartbeat | None = None


def find_lost(states: Sequence[RankState], now: float, timeout: float) -> tuple[list[int], str]:
    """Returns the ranks that are silent or hung, and why. A rank that waits for a hung one is not blamed."""
    if silent := [rank for rank, state in enumerate(states) if now - state.last_seen > timeout]:
        return silent, "has given no sign of life"
    # While any rank makes progress there is no hang: the others may be waiting for its download.
    if all(now - state.last_progress > timeout for state in states):
        busy = [rank for rank, state in enumerate(states) if not (state.beat and state.beat.waiting)]
        return busy or list(range(len(states))), "has made no progress"
    return [], ""


@dataclass
class Watchdog:
    """Exchanges heartbeats with the other ranks in the background, from its creation until `stop`."""

    store: Any
    info: RankInfo
    heartbeat: Callable[[], RankHeartbeat]
    timeout: Callable[[], float]
    on_stop: Callable[[str], None]  # called when any rank has been asked to stop
    on_lost: Callable[[LostProcessError], None]

    def __post_init__(self) -> None:
        self._states = [RankState(time.monotonic(), time.monotonic()) for _ in range(self.info.world_size)]
        self._stopped = threading.Event()
        # The check has its own thread, because a store call blocks if the store's machine has vanished.
        loops = (self._exchange_loop, self._check_loop)
        self._threads = [threading.Thread(target=loop, name="watchdog", daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(_SILENCE_SECONDS)

    def dead_rank_error(self) -> LostProcessError | None:
        """After a connection has broken, waits to see which ranks fall silent, and names them in an error."""
        time.sleep(_SILENCE_SECONDS + 2 * _HEARTBEAT_SECONDS)
        silent = [rank for rank in range(self.info.world_size) if self._is_silent(rank)]
        return self._error(silent, "has ended") if silent else None

    def _is_silent(self, rank: int) -> bool:
        return time.monotonic() - self._states[rank].last_seen > _SILENCE_SECONDS

    def _exchange_loop(self) -> None:
        for sequence in count(1):
            try:
                self._exchange_heartbeats(sequence)
                pause = _HEARTBEAT_SECONDS
            except (RuntimeError, MemoryError):  # `_check_loop` notices the missing heartbeats
                pause = _RETRY_SECONDS
            if self._stopped.wait(pause):
                return

    def _exchange_heartbeats(self, sequence: int) -> None:
        store, keys = self.store, {rank: f"beat/{rank}" for rank in range(self.info.world_size)}
        store.set(keys[self.info.rank], json.dumps([socket.gethostname(), sequence, self.heartbeat()]))
        if not store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if store.check([key])}
        for rank, stored in zip(keys, store.multi_get(list(keys.values())), strict=True):
            self._record_heartbeat(self._states[rank], *json.loads(stored))

    def _record_heartbeat(self, state: RankState, host: str, sequence: int, fields: list[Any]) -> None:
        beat, now = RankHeartbeat(*fields), time.monotonic()
        if sequence != state.sequence:
            state.last_seen = now
        if not state.beat or beat.progress != state.beat.progress:
            state.last_progress = now
        state.host, state.sequence, state.beat = host, sequence, beat
        if beat.stop_reason:
            self.on_stop(beat.stop_reason)

    def _check_loop(self) -> None:
        while not self._stopped.wait(_HEARTBEAT_SECONDS):
            lost, reason = find_lost(self._states, time.monotonic(), self.timeout())
            if lost:
                limit = f"{phrases.duration(self.timeout())} (train.process_timeout)"
                self.on_lost(self._error(lost, f"{reason} for {limit}"))
                return

    def _error(self, ranks: list[int], reason: str) -> LostProcessError:
        if self._is_silent(self.info.rank):  # its own heartbeats do not come back, so the store is gone
            ranks, reason = [0], f"or its launcher {reason}"
        names = phrases.first_few([f"process {rank} (on {self._states[rank].host})" for rank in ranks])
        return LostProcessError(f"{', '.join(names)} {reason}", "start the job again: it resumes by itself")
