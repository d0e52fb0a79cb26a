"""Writes records as TensorBoard events."""

import io
import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from lmstream import phrases
from lmstream.run.directory import RunDirectory
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.records import Record

_STEP_FIGURES = ("loss", "lr", "epoch", "tokens_per_second", "grad_norm", "loss_scale", "skipped_steps")
_LOSS_FIGURES = ("loss", "loss_low", "loss_high", "perplexity", "bits_per_byte", "change")
_CLASSIFY_FIGURES = ("accuracy", "f1", "matthews", "pearson", "spearman")
_QA_FIGURES = ("exact_match", "f1_answerable", "f1_unanswerable")
_SCALARS = {
    "train": (*_STEP_FIGURES, "mfu", "datasheet_mfu"),
    "eval": (*_LOSS_FIGURES, *_CLASSIFY_FIGURES, *_QA_FIGURES),
}


class TensorBoardLogger:
    """The MetricsLogger that writes event files into the run's tensorboard/ folder."""

    def __init__(self, run: RunDirectory, from_step: int, log_writer: BufferedLogWriter) -> None:
        """Opens a new event file, and tells TensorBoard to forget what it has from `from_step` on."""
        self._log_writer, folder = log_writer, run.tensorboard
        log_writer.allow_creating(folder)
        # TensorBoard reads files in name order, so they are numbered: a timestamp could go backwards.
        suffixes = (path.suffix[1:] for path in folder.glob("events.out.tfevents.*"))
        numbers = [int(suffix) for suffix in suffixes if suffix.isdigit()]
        self.path = folder / f"events.out.tfevents.{max(numbers, default=0) + 1:010d}"
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        restart = SessionLog(status=SessionLog.START)
        self._write(Event(wall_time=time.time(), step=from_step, session_log=restart))

    def add(self, record: Record) -> None:
        kind = record["kind"]
        if kind == "sample":
            values = [_text(f"samples/{number}", text) for number, text in enumerate(record["texts"], 1)]
        else:
            scalars = [(tag, value) for tag, value in _scalars(record) if value is not None]
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars]
        self._write(Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values)))

    def sync(self) -> None:
        self._log_writer.sync(self.path)

    def _write(self, event: Event) -> None:
        framed = io.BytesIO()
        RecordWriter(framed).write(event.SerializeToString())
        self._log_writer.append(self.path, framed.getvalue())


def _scalars(record: Record) -> list[tuple[str, float | None]]:
    kind = record["kind"]
    return [
        *((f"{kind}/{name}", record.get(name)) for name in _SCALARS[kind]),
        *((f"time/{kind}", share) for kind, share in record.get("time_shares", {}).items()),
        *((f"epochs/{source}", epoch) for source, epoch in record.get("epochs", {}).items()),
        *(
            (f"eval-{label}/{name}", each.get(name))
            for label, each in record.get("sets", {}).items()
            for name in _SCALARS[kind]
        ),
    ]


def _text(tag: str, text: str) -> Summary.Value:
    # TensorBoard renders Markdown, images and links included; indented text stays literal.
    literal = "\n".join(f"    {line}" for line in phrases.printable(text).split("\n"))
    metadata = create_summary_metadata("", "")
    return Summary.Value(tag=tag, metadata=metadata, tensor=make_tensor_proto([literal]))
