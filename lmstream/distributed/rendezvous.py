"""Finds the other processes, and a corner of their store that no earlier attempt has used."""

import os
import threading
import time
import uuid
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from lmstream import phrases
from lmstream.distributed.rank_info import RankInfo
from lmstream.errors import LostProcessError, StopRequested
from lmstream.run.signals import Signals

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 10


def open_store(rank_info: RankInfo, timeout: float, signals: Signals) -> Any:
    """A stop gives the others a moment to come, so that they hear of it, and then gives up on them."""
    opened: Future[Any] = Future()

    def work() -> None:
        try:
            opened.set_result(_open(rank_info, timeout))
        except Exception as error:
            opened.set_exception(error)

    threading.Thread(target=work, name="rendezvous", daemon=True).start()
    while not wait([opened], _GRACE_SECONDS).done:
        if signals.stop_reason and not wait([opened], _GRACE_SECONDS).done:
            raise StopRequested
    return opened.result()


def _open(rank_info: RankInfo, timeout: float) -> Any:
    """torchrun keeps its store over restarts, and with it the addresses of processes that are gone."""
    os.environ.update(MASTER_ADDR=rank_info.address, MASTER_PORT=str(rank_info.port))
    shared, _, _ = next(
        rendezvous("env://", rank_info.rank, rank_info.world_size, timeout=timedelta(seconds=timeout))
    )
    store, own = PrefixStore("lmstream", shared), uuid.uuid4().hex
    if rank_info.rank:
        store.set(f"hello/{rank_info.rank}", own)
        attempt = store.get(f"reply/{own}").decode()
        store.set(f"{attempt}/came/{rank_info.rank}", "")
        return PrefixStore(attempt, store)
    deadline = time.monotonic() + timeout
    while missing := [
        rank for rank in range(1, rank_info.world_size) if not store.check([f"{own}/came/{rank}"])
    ]:
        if time.monotonic() > deadline:
            raise LostProcessError(
                f"process {', '.join(phrases.first_few(list(map(str, missing))))} did not come within"
                f" {phrases.duration(timeout)} (train.process_timeout)",
                "see that all have started, and start the job again",
            )
        for rank in missing:
            if store.check([f"hello/{rank}"]):
                store.set(f"reply/{store.get(f'hello/{rank}').decode()}", own)
        time.sleep(_POLL_SECONDS)
    return PrefixStore(own, store)
