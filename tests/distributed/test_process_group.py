"""The parts of distributed training that can be tested without training: ranks, failures and the watchdog."""

import gc
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.base.errors import InputError, PassFailedError, StopRequested
from lmstream.base.signals import Signals
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.distributed.process_group import Failure, ProcessGroup
from lmstream.engine.distributed.rank_info import RankInfo, first_host, rank_info_from_env
from lmstream.engine.distributed.watchdog import RankHeartbeat, RankState, find_lost


@given(st.integers(0, 500), st.integers(1, 40))
def test_shares_cover_a_batch_once_and_evenly(count, size):
    def share_of(rank):
        dist = DistContext()
        dist.rank, dist.world_size = rank, size
        return dist.local_range(count)

    shares = list(map(share_of, range(size)))
    assert [row for share in shares for row in share] == list(range(count))
    assert len(shares[0]) == max(map(len, shares)) <= min(map(len, shares)) + 1


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu7", "gpu7"),
        ("a,b", "a"),
        ("gpu[03-06,09],big1", "gpu03"),
        ("r[1,3]n[08-11].ib,x[1-2]", "r1n08.ib"),
    ],
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert first_host(hosts) == first


def test_only_a_launcher_or_srun_makes_a_process_one_of_several():
    batch = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "RANK": "3"}
    assert rank_info_from_env(batch) is None
    step = batch | {
        "SLURM_STEP_NUM_TASKS": "16",
        "SLURM_PROCID": "9",
        "SLURM_LOCALID": "1",
        "SLURM_STEP_NODELIST": "n[4-5]",
    }
    assert rank_info_from_env(step) == RankInfo(9, 16, 1, "n4", 20112)
    torchrun = step | {"WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "5"}
    assert rank_info_from_env(torchrun) == RankInfo(3, 4, 1, "head", 5)


def test_a_hung_rank_is_named_and_a_long_download_is_not():
    def lost(*states):
        return find_lost(
            [
                RankState(last_seen, last_progress, beat=RankHeartbeat(0, waiting, None))
                for last_seen, last_progress, waiting in states
            ],
            100,
            10,
        )[0]

    assert lost((100, 100, False), (100, 0, False), (100, 0, True)) == []
    assert lost((100, 80, True), (100, 80, False), (100, 85, True)) == [1]
    assert lost((100, 100, False), (80, 80, True)) == [1]
    assert lost((100, 80, True), (100, 80, True)) == [0, 1]


def test_an_error_outranks_a_stop_and_a_stop_a_retry():
    raised = [
        PassFailedError("out of memory"),
        StopRequested(),
        InputError("wrong", "mend it"),
        KeyError("bug"),
    ]
    found = [Failure.from_exception(error, rank, "SIGTERM") for rank, error in enumerate(raised)]
    agreed = [min(found[:count]).to_exception() for count in range(1, 5)]
    assert list(map(type, agreed)) == [PassFailedError, StopRequested, InputError, RuntimeError]
    assert (str(agreed[2]), "KeyError: 'bug'" in str(agreed[3])) == ("in process 2: wrong\n  mend it", True)


def test_an_error_raised_on_all_ranks_is_freed_with_its_frames():
    class Echoed(ProcessGroup):
        def _all_gather_bytes(self, content):
            return [content, content]

    def fail():
        model = threading.Event()
        alive.append(weakref.ref(model))
        raise PassFailedError("out of memory")

    alive, group = [], Echoed(RankInfo(0, 2, 0, "localhost", 0), Signals(), 1, print)
    with suppress(PassFailedError), group.sync_errors():
        fail()
    gc.collect()
    assert alive[0]() is None


ONE_RANK = """
import sys, weakref
import torch
from lmstream.engine.distributed.process_group import ProcessGroup
from lmstream.engine.distributed.rank_info import RankInfo
from lmstream.base.signals import Signals

dist = ProcessGroup(RankInfo(0, 1, 0, "127.0.0.1", int(sys.argv[1])), Signals(), 60, print)
all_gather, collectives = torch.distributed.all_gather, []

def recording(*arguments, **options):
    work = all_gather(*arguments, **options)
    collectives.append(weakref.ref(work))
    return work

torch.distributed.all_gather = recording
with dist.lifetime():
    dist.all_gather(None)
    group = weakref.ref(torch.distributed.group.WORLD)
    import torch.distributed.nn.functional  # as torch._dynamo does, when an optimizer is built
del dist
assert group() is None, "the process group and its threads are still alive"
assert collectives[-1]() is not None, "a gloo thread may be the one to free the last collective"
"""


def test_no_gloo_thread_is_left_to_free_tensors_while_python_exits(monkeypatch):
    """Such a thread aborts the process, with "terminate called without an active exception"."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ended = subprocess.run([sys.executable, "-c", ONE_RANK, str(port)], capture_output=True, timeout=120)
    assert ended.returncode == 0, ended.stderr.decode()
