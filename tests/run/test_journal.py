"""The journal's file, and its answers, which are compared with a plain scan of all its events."""

import errno
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmstream.base.errors import InputError
from lmstream.base.run_directory import RunDirectory
from lmstream.run.events import Cooldown, OutOfMemory, SettingsChanged, Start
from lmstream.run.journal import Journal
from tests.journals import SETTINGS, arrival, journal_of

STEPS = st.integers(0, 12)
EVENTS = st.one_of(
    st.builds(
        SettingsChanged,
        step=STEPS,
        settings=st.dictionaries(st.sampled_from(["train.steps", "train.micro_batch"]), st.integers(1, 99)),
    ),
    st.builds(
        OutOfMemory, step=STEPS, settings=st.fixed_dictionaries({"train.micro_batch": st.integers(1, 9)})
    ),
    STEPS.map(lambda step: Cooldown(step=step, settings={"train.steps": step + 3}, steps=3, lr_share=1.0)),
)


@pytest.fixture
def run(tmp_path):
    directory = RunDirectory.at(tmp_path)
    Journal(directory).append(Start(step=0, settings=SETTINGS))
    return directory


def rate_change(step, rate):
    return SettingsChanged(step=step, settings={"train.lr": rate})


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(EVENTS, max_size=8), st.lists(STEPS, min_size=1, max_size=4))
def test_any_steps_settings_are_those_of_the_events_up_to_it_in_the_order_written(events, steps):
    journal = Journal.in_memory()
    for event in [Start(step=0, settings=SETTINGS), *events]:
        journal.append(event)
        journal.config_after(steps[0])  # an answer from before an event must not outlive it
    for step in steps:
        in_force = [event for event in events if event.step <= step]
        expected = SETTINGS | {key: value for event in in_force for key, value in event.settings.items()}
        lengths = [event for event in in_force if "train.steps" in event.settings]
        cooldown = lengths[-1] if lengths and isinstance(lengths[-1], Cooldown) else None
        for each in (journal, journal_of(*events)):
            train = each.config_after(step).train
            assert (train.steps, train.micro_batch) == (
                expected["train.steps"],
                expected["train.micro_batch"],
            )
            assert each.cooldown_after(step) == cooldown


def test_an_event_is_appended_to_the_same_file(run):
    before = run.journal.read_bytes()
    with run.journal.open("rb") as opened_before:
        Journal(run).append(rate_change(3, 0.25))
        assert opened_before.read() == run.journal.read_bytes() != before
    assert run.journal.read_bytes().startswith(before)


def test_a_torn_last_line_is_dropped_at_any_length_and_the_next_event_takes_its_place(run):
    start = run.journal.read_bytes()
    Journal(run).append(rate_change(3, 0.25))
    line = run.journal.read_bytes()[len(start) :]
    for torn in [*(line[:length] for length in range(1, len(line) - 1, 7)), bytes(50)]:
        run.journal.write_bytes(start + torn)
        journal = Journal(run)
        assert journal.config.train.lr == 0.5
        journal.append(rate_change(4, 0.125))
        assert [json.loads(each)["step"] for each in run.journal.read_text().splitlines()] == [0, 4]


def test_a_whole_last_line_counts_without_its_line_end(run):
    Journal(run).append(rate_change(3, 0.25))
    run.journal.write_bytes(run.journal.read_bytes().rstrip())
    Journal(run).append(rate_change(5, 0.125))
    assert [Journal(run).config_after(step).train.lr for step in (2, 3, 5)] == [0.5, 0.25, 0.125]


def test_file_changes_are_those_of_the_last_start_and_the_plan_whatever_their_names(run):
    journal = Journal(run)
    journal.append(arrival("before the start"))
    journal.begin_again()
    journal.append(Start(step=0, settings=SETTINGS))
    kept = [arrival(os.fsdecode(b"\xff.txt")), arrival('"files"\n\u2028')]
    for event in [*kept, arrival("later", plan=1), SettingsChanged(step=1, settings={}, reason="files")]:
        journal.append(event)
    assert list(journal.file_changes(0)) == list(Journal(run).file_changes(0)) == kept


def test_a_damaged_change_of_files_is_named_by_its_line(run):
    Journal(run).append(arrival("a"))
    run.journal.write_text(run.journal.read_text().replace('"source": 0', '"source": "x"'))
    with pytest.raises(InputError, match="line 2 is not an entry"):
        list(Journal(run).file_changes(0))


def test_an_append_that_is_tried_again_after_an_outage_writes_its_event_once(run, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "the mount is away")

    def try_twice(write):
        with monkeypatch.context() as patch, pytest.raises(OSError):
            patch.setattr(os, "fsync", fail)
            patch.setattr(os, "truncate", fail)
            write()
        write()

    journal = Journal(run)
    journal.persist = try_twice
    journal.append(event := arrival())
    assert list(Journal(run).file_changes(0)) == [event]


def test_a_journal_that_is_deleted_under_a_live_run_is_not_begun_again(run):
    journal = Journal(run)
    run.journal.unlink()
    with pytest.raises(FileNotFoundError):
        journal.append(arrival())
    assert not run.journal.exists()


def test_the_corpus_changed_after_the_latest_step_even_if_a_resume_went_back(run):
    journal = Journal(run)
    for step in (100, 50):
        journal.append(arrival(step=step))
    assert [(each.corpus_changed_after, each.last_step) for each in (journal, Journal(run))] == [
        (100, 50)
    ] * 2
