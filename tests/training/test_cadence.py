import pytest

from lmstream.training.loop.cadence import Cadence


def simulate(every, step_seconds, work_seconds, steps, last_step=0):
    """The steps at which the work was done, and its share of the time."""
    now, done = [0.0], []

    def work(_):
        now[0] += work_seconds

    cadence = Cadence(every, lambda: now[0], last_step)
    for step in range(steps + 1):
        if cadence.due(step, final=step == steps):
            cadence.run(step, work)
            done.append(step)
        now[0] += step_seconds
    return done, len(done) * work_seconds / now[0]


@pytest.mark.parametrize(
    ("every", "last_step", "expected"),
    [(4, 0, [4, 8, 10]), (5, None, [0, 5, 10]), ("3m", 0, [3, 6, 9, 10]), ("off", None, [])],
)
def test_work_is_due_on_schedule_and_at_the_end(every, last_step, expected):
    assert simulate(every, 60, 500, 10, last_step)[0] == expected


@pytest.mark.parametrize("work_seconds", [0.01, 3, 600])
def test_automatic_evaluation_takes_under_a_twentieth_of_the_time(work_seconds):
    done, share = simulate("auto", 10, work_seconds, 50_000, last_step=None)
    assert share < 0.05
    assert len(done) > 30
