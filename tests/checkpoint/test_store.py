import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream import InputError
from lmstream.run.checkpoint_store import CheckpointStore, Retention, best_step, checkpoints_to_keep


def save(store, *steps):
    for step in steps:
        with store.writing(step) as folder:
            (folder / "weights").write_bytes(b"0123456789")
            (folder / "state.json").write_text("{}")


@given(st.sets(st.integers(1, 10**9), min_size=1), st.integers(1, 5), st.data())
def test_the_newest_the_best_the_milestones_and_the_last_healthy_are_kept(steps, keep, data):
    some = st.sampled_from(sorted(steps))
    losses, milestones = (
        data.draw(st.dictionaries(some, st.floats(0, 9))),
        data.draw(st.lists(some, max_size=3)),
    )
    healthy = data.draw(some)
    kept = checkpoints_to_keep(
        list(steps), best_step(list(steps), losses), healthy, Retention(keep, milestones)
    )
    assert {*sorted(steps)[-keep:], *milestones, healthy} <= kept <= steps
    assert len(kept - {*milestones, healthy}) <= keep + bool(losses)
    assert not losses or min(losses.values()) in [losses.get(step) for step in kept]


def test_rotation_goes_by_step_number(tmp_path):
    save(store := CheckpointStore(tmp_path), 100_000_000, 99_999_999, 5, 7)
    store.rotate(Retention(1), {5: 1.0, 7: 2.0}, healthy_through=10**9)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-00000005", "step-100000000"]


def test_a_checkpoint_is_invisible_until_whole(tmp_path):
    store = CheckpointStore(tmp_path)
    with pytest.raises(OSError, match="full"), store.writing(1) as folder:
        (folder / "weights").write_bytes(b"half")
        assert store.steps() == []
        raise OSError("full")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "content"),
    [("weights", b"0123456788"), ("weights", b"01"), ("weights", None), ("manifest.json", b"{")],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(tmp_path, name, content):
    save(store := CheckpointStore(tmp_path), 1, 2)
    path, warnings = store.path(2) / name, []
    path.write_bytes(content) if content else path.unlink()
    assert store.newest_good(warnings.append) == 1
    assert f"step-00000002: {name}" in warnings[0]
    (store.path(1) / "weights").unlink()
    with pytest.raises(InputError, match="every checkpoint is damaged"):
        store.newest_good(warnings.append)
