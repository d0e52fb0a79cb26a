import hashlib
import random
import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmstream.data.files.plan import Plan
from lmstream.data.files.storage import CorpusFile
from lmstream.data.following.known_files import Changes
from lmstream.data.formats.reader import OPEN_SEQUENTIAL_FILES
from lmstream.data.history import SourceHistory
from lmstream.data.order import EpochOrder, block_order, windows_of
from lmstream.data.texts.records import FilePlace

SEEDS = st.integers(0, 2**32)


def plan_of(*files):
    return Plan([CorpusFile(f"{index}.{ending}", size) for index, (ending, size) in enumerate(files)], 1)


@given(
    st.lists(st.tuples(st.sampled_from(["txt", "txt.gz"]), st.integers(1, 40)), min_size=1, max_size=60),
    SEEDS,
)
def test_windows_hold_every_piece_once_and_few_sequential_files_are_open_each_in_order(files, seed):
    plan = plan_of(*files)
    windows = windows_of(plan, seed, 0)
    assert sorted(piece for window in windows for piece in window) == list(range(len(plan)))
    assert max(map(len, windows)) <= min(32, min(map(len, windows)) + 1)
    window_of = {piece: index for index, window in enumerate(windows) for piece in window}
    visits = [[window_of[piece] for piece in file] for file in plan.sequential_files()]
    assert all(visit == sorted(visit) for visit in visits)
    for edge in range(len(windows)):
        assert sum(visit[0] <= edge < visit[-1] for visit in visits) <= OPEN_SEQUENTIAL_FILES


@given(st.integers(17, 3000), st.sampled_from(["txt", "txt.gz"]), SEEDS)
def test_every_window_draws_evenly_from_both_halves(half, ending, seed):
    for window in windows_of(plan_of((ending, half), (ending, half)), seed, 0):
        assert abs(sum(piece < half for piece in window) - len(window) / 2) <= 1.5


@given(st.integers(0, 5000), SEEDS)
def test_blocks_are_a_permutation_that_mixes_the_window(count, seed):
    order = block_order(count, seed, 0, 0)
    assert sorted(order) == list(range(count))
    if count >= 1500:
        assert all(abs(np.mean(tenth < count / 2) - 0.5) < 0.1 for tenth in np.array_split(order, 10))


def test_the_order_differs_by_seed_and_epoch():
    plan = plan_of(("txt", 200))
    assert windows_of(plan, 0, 0) != windows_of(plan, 0, 1) != windows_of(plan, 1, 1)
    assert (
        len({tuple(block_order(50, *place)) for place in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]}) == 4
    )


def test_the_order_of_stored_runs_never_changes():
    assert block_order(10, 0, 0, 0).tolist() == [0, 2, 7, 5, 3, 8, 1, 4, 6, 9]
    assert windows_of(Plan([CorpusFile("a.txt", 5), CorpusFile("b.txt.gz", 4)], 1, 3), 0, 0) == [
        [2, 3, 5],
        [1, 6, 7],
        [0, 4, 8],
    ]


def test_arrivals_give_the_windows_that_earlier_releases_gave():
    chance, plan = random.Random(0), plan_of(("txt", 40), ("txt.gz", 9))
    order = EpochOrder(plan, 0, 0, range(len(plan)))
    window = first = 0
    for number in range(200):
        if (later := chance.randint(window, len(order))) > window or not number:
            window, first = later, len(plan)
        plan.extend([CorpusFile(f"new-{number}.{chance.choice(['txt', 'txt.gz'])}", chance.randint(1, 20))])
        order.join(window, range(first, len(plan)))
    windows = [order.window(index) for index in range(len(order))]
    assert order.size == sum(map(len, windows)) == len(plan)
    assert hashlib.sha256(repr(windows).encode()).hexdigest()[:16] == "49970ba4591d91cb"


def test_a_file_that_has_come_and_gone_costs_under_500_bytes():
    def bytes_for(number):
        tracemalloc.start()
        history, plan = SourceHistory(), Plan([CorpusFile("first.txt", 9)])
        for each in range(number):
            name, version = f"text-{each:08d}.txt", str(10**18 + each)
            place = FilePlace(name, 5000, version, hashlib.md5(name.encode()).hexdigest())
            history.apply(
                Changes([CorpusFile(name, 5000, version)], places={name: place}), (0, each + 1, True), plan
            )
            history.apply(Changes(gone={name: "has vanished"}), (0, each + 2, True), plan)
        order, watched = EpochOrder(history.plan, 0, 0, range(1)), history.known.copy()
        for arrival in history.arrivals(0):
            order.join(*arrival)
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert (len(order), watched.lost_with(place.fingerprint)) == (number + 1, [name])
        return used

    assert bytes_for(8000) - bytes_for(4000) < 4000 * 500
