import gc
import threading
import weakref
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.distributed import failures
from lmstream.distributed.context import rank_range
from lmstream.distributed.process_group import ProcessGroup
from lmstream.distributed.rank_info import RankInfo, first_host, rank_info_from_env
from lmstream.distributed.watchdog import RankHeartbeat, RankState, find_lost
from lmstream.errors import InputError, PassFailedError, StopRequested
from lmstream.run.signals import Signals


@given(st.integers(0, 500), st.integers(1, 40))
def test_shares_cover_a_batch_once_and_evenly(count, size):
    shares = [rank_range(count, rank, size) for rank in range(size)]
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


def test_the_one_that_holds_the_others_up_is_named_and_a_long_download_is_not():
    def lost(*signs):
        return find_lost(
            [
                RankState(heard, moved, beat=RankHeartbeat(0, waiting, None))
                for heard, moved, waiting in signs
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
    found = [failures.describe(error, rank, "SIGTERM") for rank, error in enumerate(raised)]
    told = [failures.as_exception(failures.gravest(found[:count])) for count in range(1, 5)]
    assert list(map(type, told)) == [PassFailedError, StopRequested, InputError, RuntimeError]
    assert (str(told[2]), "KeyError: 'bug'" in str(told[3])) == ("in process 2: wrong\n  mend it", True)


def test_an_error_that_all_have_raised_is_let_go_with_its_frames():
    class Echoed(ProcessGroup):
        def _exchange(self, content):
            return [content, content]

    def fail():
        model = threading.Event()
        alive.append(weakref.ref(model))
        raise PassFailedError("out of memory")

    alive, team = [], Echoed(RankInfo(0, 2, 0, "localhost", 0), Signals(), 1, print)
    with suppress(PassFailedError), team.sync_errors():
        fail()
    gc.collect()
    assert alive[0]() is None
