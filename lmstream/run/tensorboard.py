"""Writes records as TensorBoard events."""

import io
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData, SessionStartInfo
from tensorboard.summary.writer.record_writer import RecordWriter

from lmstream.base.config import dotted
from lmstream.base.config.shareable import shareable_settings
from lmstream.base.run_directory import RunDirectory
from lmstream.run.dashboard import Dashboard, text_value
from lmstream.run.describe_quiz import describe_answers
from lmstream.run.journal import Journal
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.records import Record, scalars_of

_EVENT_FILES = "events.out.tfevents.*"
_SAMPLES = "samples"
_WRITER = (
    "lmstream with dashboard"  # in a file's first event, if the files up to it have the dashboard's tags
)
_FIRST_EVENT_BYTES = 128
_MOST_ANSWERS = 200  # a browser shows them at once; sample.txt has them all
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4  # a frame holds an event's length and the event, each with a checksum


class TensorBoardLogger:
    """The MetricsLogger that writes event files into the run's tensorboard/ folder."""

    def __init__(self, run: RunDirectory, from_step: int, log_writer: BufferedLogWriter) -> None:
        """Opens a new event file, and tells TensorBoard to forget what it has from `from_step` on."""
        self._log_writer, folder = log_writer, run.tensorboard
        log_writer.allow_creating(folder)
        # TensorBoard reads files in name order, so they are numbered: a timestamp could go backwards.
        files = sorted(folder.glob(_EVENT_FILES))
        suffixes = (path.suffix[1:] for path in files)
        numbers = [int(suffix) for suffix in suffixes if suffix.isdigit()]
        self.path = _event_file(folder, max(numbers, default=0) + 1)
        self._lock = threading.Lock()
        self._dashboard = Dashboard(run, from_step)
        first = _first_event()
        first.source_metadata.writer = _WRITER
        restart = Event(
            wall_time=time.time(), step=from_step, session_log=SessionLog(status=SessionLog.START)
        )
        self._write(first, restart, *self._dashboard.opening(with_past=not any(map(_has_dashboard, files))))
        if (journal := Journal(run)).started:
            settings = Summary(value=[_hparams(shareable_settings(journal.config))])
            self._write(Event(wall_time=time.time(), step=from_step, summary=settings))

    def add(self, record: Record) -> None:
        with self._lock:
            self._write(_event_of(record), *self._dashboard.add(record))

    def sync(self) -> None:
        with self._lock:
            self._write(*self._dashboard.catch_up(draw=True))
        self._log_writer.sync(self.path)

    def _write(self, *events: Event) -> None:
        if events:
            self._log_writer.append(self.path, b"".join(map(_frame, events)))


def write_past_events(folder: Path, records: Iterable[Record], like: Path) -> None:
    """Makes a TensorBoard folder with the events of `records`. The next logger there adds the dashboard's.

    An event's checksum is slow to compute, so any event that the folder `like` has is copied from there.
    """
    stored = {
        (event.summary.value[0].tag.partition("/")[0], event.step, event.wall_time): frame
        for path in like.glob(_EVENT_FILES)
        for (event, frame), _ in pairwise(_frames(path.read_bytes()))  # a crash may have torn the last one
        if event.summary.value
    }
    folder.mkdir()
    with _event_file(folder, 1).open("wb") as stream:
        stream.write(_frame(_first_event()))
        for record in records:
            group = _SAMPLES if record["kind"] == "sample" else record["kind"]
            stream.write(stored.get((group, record["step"], record["time"])) or _frame(_event_of(record)))


def _event_file(folder: Path, number: int) -> Path:
    return folder / f"events.out.tfevents.{number:010d}"


def _has_dashboard(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as stream:
        return _WRITER.encode() in stream.read(_FIRST_EVENT_BYTES)
    return False


def _first_event() -> Event:
    return Event(wall_time=time.time(), file_version="brain.Event:2")


def _event_of(record: Record) -> Event:
    if record["kind"] == "sample":
        values = [text_value(f"{_SAMPLES}/{number}", text) for number, text in enumerate(record["texts"], 1)]
    elif record["kind"] == "answers":
        values = [text_value("answers", describe_answers(record["answers"][:_MOST_ANSWERS]))]
    else:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars_of(record).items()]
    return Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values))


def _frame(event: Event) -> bytes:
    framed = io.BytesIO()
    RecordWriter(framed).write(event.SerializeToString())
    return framed.getvalue()


def _frames(data: bytes) -> Iterator[tuple[Event, bytes]]:
    """Yields each event of a file, with its stored bytes, up to any that is cut short or unreadable."""
    start = 0
    with suppress(DecodeError):
        while length := int.from_bytes(data[start : start + _LENGTH_BYTES], "little"):
            body = start + _LENGTH_BYTES + _CHECKSUM_BYTES
            if (end := body + length + _CHECKSUM_BYTES) > len(data):
                return
            yield Event.FromString(data[body : body + length]), data[start:end]
            start = end


def _hparams(settings: Mapping[str, Any]) -> Summary.Value:
    """The settings, for the HParams tab."""
    start = SessionStartInfo()
    for key, value in settings.items():
        if type(value) in (int, float):
            start.hparams[key].number_value = value
        else:
            start.hparams[key].string_value = dotted.shown(value)
    metadata = hparams.create_summary_metadata(HParamsPluginData(session_start_info=start))
    return Summary.Value(tag=hparams.SESSION_START_INFO_TAG, metadata=metadata, tensor=hparams.NULL_TENSOR)
