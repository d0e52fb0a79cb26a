"""Notices a process that has died or hung, from beats that each leaves in the rendezvous store."""

import json
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from lmstream import phrases
from lmstream.errors import LostProcessError

_BEAT_SECONDS = 0.25
_RETRY_SECONDS = 10.0  # torch prints a page for each failure
_NAMING_SECONDS = 2.0  # by when the living have all beaten again


class RankHeartbeat(NamedTuple):
    work: Any  # changes whenever the process gets on
    waiting: bool  # for the others
    stop_reason: str | None


@dataclass
class RankState:
    heard: float
    moved: float
    host: str = "an unknown machine"
    number: int = 0
    beat: RankHeartbeat | None = None


def find_lost(signs: Sequence[RankState], now: float, timeout: float) -> tuple[list[int], str]:
    """One that only waits is not to blame, and nobody is while anyone gets on: that may be a download."""
    if silent := [rank for rank, sign in enumerate(signs) if now - sign.heard > timeout]:
        return silent, "has given no sign of life"
    if all(now - sign.moved > timeout for sign in signs):
        busy = [rank for rank, sign in enumerate(signs) if not (sign.beat and sign.beat.waiting)]
        return busy or list(range(len(signs))), "has made no progress"
    return [], ""


class Watchdog:
    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        beat: Callable[[], RankHeartbeat],
        timeout: Callable[[], float],
        on_stop: Callable[[str], None],
        on_lost: Callable[[LostProcessError], None],
    ) -> None:
        self._store, self._rank, self._beat, self._timeout = store, rank, beat, timeout
        self._on_stop, self._on_lost = on_stop, on_lost
        self._signs = [RankState(time.monotonic(), time.monotonic()) for _ in range(size)]
        self._ended = threading.Event()
        # Two threads: a store whose machine has vanished keeps the first one waiting.
        self._threads = [
            threading.Thread(target=work, name="watchdog", daemon=True) for work in (self._talk, self._judge)
        ]
        for thread in self._threads:
            thread.start()

    def end(self) -> None:
        self._ended.set()
        for thread in self._threads:
            thread.join(_NAMING_SECONDS)

    def name_the_dead(self) -> LostProcessError | None:
        """After a connection has broken."""
        time.sleep(_NAMING_SECONDS + 2 * _BEAT_SECONDS)
        now = time.monotonic()
        silent = [rank for rank, sign in enumerate(self._signs) if now - sign.heard > _NAMING_SECONDS]
        return self._error(silent, "has ended") if silent else None

    def _talk(self) -> None:
        for number in count(1):
            try:
                self._exchange(number)
                pause = _BEAT_SECONDS
            except (RuntimeError, MemoryError):  # the silence that follows is judged like any other
                pause = _RETRY_SECONDS
            if self._ended.wait(pause):
                return

    def _exchange(self, number: int) -> None:
        store, keys = self._store, {rank: f"beat/{rank}" for rank in range(len(self._signs))}
        store.set(keys[self._rank], json.dumps([socket.gethostname(), number, self._beat()]))
        if not store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if store.check([key])}
        for rank, stored in zip(keys, store.multi_get(list(keys.values())), strict=True):
            self._hear(self._signs[rank], *json.loads(stored))

    def _hear(self, sign: RankState, host: str, number: int, fields: list[Any]) -> None:
        beat, now = RankHeartbeat(*fields), time.monotonic()
        sign.heard = sign.heard if number == sign.number else now
        sign.moved = sign.moved if sign.beat and beat.work == sign.beat.work else now
        sign.host, sign.number, sign.beat = host, number, beat
        if beat.stop_reason:
            self._on_stop(beat.stop_reason)

    def _judge(self) -> None:
        while not self._ended.wait(_BEAT_SECONDS):
            lost, how = find_lost(self._signs, time.monotonic(), self._timeout())
            if lost:
                limit = f"{phrases.duration(self._timeout())} (train.process_timeout)"
                return self._on_lost(self._error(lost, f"{how} for {limit}"))
        return None

    def _error(self, ranks: list[int], how: str) -> LostProcessError:
        if time.monotonic() - self._signs[self._rank].heard > _NAMING_SECONDS:
            # Its own beats no longer come back, so it is the store that has gone.
            ranks, how = [0], f"or its launcher {how}"
        names = [f"process {rank} (on {self._signs[rank].host})" for rank in ranks]
        return LostProcessError(
            f"{', '.join(phrases.first_few(names))} {how}", "start the job again: it resumes by itself"
        )
