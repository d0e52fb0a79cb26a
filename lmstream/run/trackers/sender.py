"""Reads metrics.jsonl as it grows, and sends a tracker the steps that it lacks.

As `python -m lmstream.run.trackers.sender RUN NAME`, it works until its standard input closes, which also
happens if the run is killed. It reports each problem as a line on standard output, and recovery as an empty
line.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import groupby, islice
from typing import TextIO

from lmstream.base import phrases
from lmstream.base.child_process import ignore_run_signals, wait_for_parent
from lmstream.base.locks import LockResult, locked
from lmstream.base.run_directory import RunDirectory
from lmstream.run.records import Record, parse_record, scalars_of
from lmstream.run.status import LIVE_STATES, read_status
from lmstream.run.trackers.tracker import Row, Tracker, tracker_class

LAST_SECONDS = 20.0  # how long a sender may go on after its run has ended
_PAUSE_SECONDS, _RETRY_SECONDS = 2.0, 10.0
_ROWS_AT_ONCE = 500


class Sender:
    """Sends each step once, in order. The file is the queue, so an outage of any length loses nothing."""

    def __init__(self, run: RunDirectory, name: str) -> None:
        self._run, self._name = run, name
        self._tracker: Tracker | None = None
        self.sent_step = -1
        self._last_line = (0, b"")  # the last line that was dealt with, and where it starts

    def send(self, everything: bool) -> None:
        """Without `everything`, it keeps back the newest step, which may still get an evaluation."""
        try:
            if not self._tracker and next(self._rows(everything), None):
                tracker = tracker_class(self._name)(self._run)
                self.sent_step, self._tracker = tracker.open(), tracker
            rows = self._rows(everything)
            while self._tracker and (batch := list(islice(rows, _ROWS_AT_ONCE))):
                if new := [row for row, _ in batch if row.step > self.sent_step]:
                    self._tracker.log(new)
                    self.sent_step = new[-1].step
                self._last_line = batch[-1][1]
        except Exception:
            self._tracker = None  # a request may have arrived though it failed, so ask again what is there
            raise

    def close(self, state: str) -> None:
        if self._tracker:
            self._tracker.close(state)

    def _rows(self, everything: bool) -> Iterator[tuple[Row, tuple[int, bytes]]]:
        previous = None
        for step, group in groupby(self._records(), lambda each: each[0]["step"]):
            if previous:
                yield previous
            records, lines = zip(*group, strict=True)
            figures = {tag: value for record in records for tag, value in scalars_of(record).items()}
            previous = Row(step, records[-1]["time"], figures), lines[-1]
        if previous and everything:
            yield previous

    def _records(self) -> Iterator[tuple[Record, tuple[int, bytes]]]:
        with suppress(FileNotFoundError), self._run.metrics.open("rb") as stream:
            start, line = self._last_line
            stream.seek(start)
            # If that line is gone, a restart or a rollback has cut the file.
            start = stream.seek(start + len(line) if stream.read(len(line)) == line else 0)
            for line in stream:
                if record := parse_record(line):
                    yield record, (start, line)
                start += len(line)


def _serve(run: RunDirectory, name: str, report: TextIO) -> None:
    ended = threading.Event()

    def await_end() -> None:
        wait_for_parent()
        ended.set()
        time.sleep(LAST_SECONDS)
        os._exit(1)

    def say(text: str) -> None:
        with suppress(OSError):  # the run may be dead
            print(text, file=report, flush=True)

    threading.Thread(target=await_end, daemon=True).start()
    with sender_lock(run, name):
        sender, pause = Sender(run, name), 0.0
        while True:
            is_last = ended.wait(pause)
            try:
                state = read_status(run).state if is_last else "training"
                sender.send(everything=state == "finished")
                if is_last:
                    sender.close("dead" if state in LIVE_STATES else state)
                say("")
                pause = _PAUSE_SECONDS
            except Exception as error:  # each library has its own types
                say(phrases.first_line(error)[:300])
                pause = _RETRY_SECONDS
            if is_last:
                return


def sender_lock(run: RunDirectory, name: str) -> AbstractContextManager[LockResult]:
    """Waits for an earlier sender, such as that of a run which was killed a moment ago."""
    run.trackers.mkdir(exist_ok=True)
    return locked(run.trackers / f"{name}.lock", create=True)


if __name__ == "__main__":
    ignore_run_signals()
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints is no report
    _serve(RunDirectory.at(sys.argv[1]), sys.argv[2], reports)
