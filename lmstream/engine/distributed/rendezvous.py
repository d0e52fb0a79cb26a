"""Connects the ranks to their shared store, under a key prefix that no earlier attempt has used."""

import os
import threading
import time
import uuid
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from lmstream.base import phrases
from lmstream.base.errors import LostProcessError, StopRequested
from lmstream.base.signals import Signals
from lmstream.engine.distributed.rank_info import RankInfo

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 10


def open_store(rank_info: RankInfo, timeout: float, signals: Signals) -> Any:
    """Waits for all ranks. After a stop request it waits only briefly, so that late ranks can learn of it."""
    opened: Future[Any] = Future()

    def connect() -> None:
        try:
            opened.set_result(_open(rank_info, timeout))
        except Exception as error:
            opened.set_exception(error)

    threading.Thread(target=connect, name="rendezvous", daemon=True).start()
    while not wait([opened], _GRACE_SECONDS).done:
        if signals.stop_reason and not wait([opened], _GRACE_SECONDS).done:
            raise StopRequested
    return opened.result()


def _open(rank_info: RankInfo, timeout: float) -> Any:
    """Agrees on a new prefix, because torchrun's store keeps dead processes' addresses over restarts."""
    os.environ.update(MASTER_ADDR=rank_info.address, MASTER_PORT=str(rank_info.port))
    rank, world_size = rank_info.rank, rank_info.world_size
    shared, _, _ = next(rendezvous("env://", rank, world_size, timeout=timedelta(seconds=timeout)))
    store, token = PrefixStore("lmstream", shared), uuid.uuid4().hex
    if rank:
        store.set(f"hello/{rank}", token)
        attempt = store.get(f"reply/{token}").decode()
        store.set(f"{attempt}/came/{rank}", "")
        return PrefixStore(attempt, store)
    deadline = time.monotonic() + timeout
    while missing := [peer for peer in range(1, world_size) if not store.check([f"{token}/came/{peer}"])]:
        if time.monotonic() > deadline:
            raise LostProcessError(
                f"process {phrases.listing(list(map(str, missing)))} did not come within"
                f" {phrases.duration(timeout)} (train.process_timeout)",
                "see that all have started, and start the job again",
            )
        for peer in missing:
            if store.check([f"hello/{peer}"]):
                store.set(f"reply/{store.get(f'hello/{peer}').decode()}", token)
        time.sleep(_POLL_SECONDS)
    return PrefixStore(token, store)
