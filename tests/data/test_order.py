import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmstream.corpus.plan import Plan
from lmstream.corpus.reader import OPEN_SEQUENTIAL_FILES
from lmstream.corpus.storage import CorpusFile
from lmstream.data.order import block_order, windows_of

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
