"""The records of steps, evaluations and samples, and the JSON Lines files that hold them."""

import json
import math
import mmap
import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from lmstream.base.formats import to_json

Record = dict[str, Any]

_COPY_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 21  # about the most that `spread` parses
_CURVE_WINDOW_BYTES = 1 << 13  # how much of the file is read for each point of a loss curve
_STEP_FIGURES = (
    "loss",
    "loss_mean",
    "loss_max",
    "lr",
    "epoch",
    "tokens_per_second",
    "grad_norm",
    "loss_scale",
    "skipped_steps",
    "progress",
    "eta_seconds",
    "memory_bytes",
)
_LOSS_FIGURES = ("loss", "loss_low", "loss_high", "perplexity", "bits_per_byte", "change")
_CLASSIFY_FIGURES = ("accuracy", "f1", "matthews", "pearson", "spearman")
_QA_FIGURES = ("exact_match", "f1_answerable", "f1_unanswerable")
_RETAIN_FIGURES = ("loss", "bits_per_byte", "rise")
_QUIZ_FIGURES = ("correct", "ended", "base_correct", "base_ended")
_SCALARS = {
    "train": (*_STEP_FIGURES, "mfu", "datasheet_mfu"),
    "eval": (*_LOSS_FIGURES, *_CLASSIFY_FIGURES, *_QA_FIGURES),
}


@dataclass(frozen=True)
class StepRecord:
    """A logged training step in metrics.jsonl. docs/reference/run-directory.md describes the fields."""

    kind: ClassVar = "train"
    step: int
    loss: float | None
    lr: float
    epoch: float
    tokens: int
    tokens_per_second: float
    time: float
    batch: str
    grad_norm: float | None
    loss_scale: float | None
    skipped: bool
    skipped_steps: int
    position: Sequence[Any]
    mfu: float
    datasheet_mfu: float | None  # None if the GPU model is unknown
    time_shares: Mapping[str, float]  # how the whole run's time has been spent so far
    epochs: Mapping[str, float] = field(default_factory=dict)  # the epoch of each source, in a mix
    progress: float | None = None  # the share that is done; None in a run with no fixed end
    eta_seconds: float | None = None
    memory_bytes: int | None = None  # what rank 0 holds on its device


@dataclass(frozen=True)
class EvalRecord:
    """An evaluation in metrics.jsonl."""

    kind: ClassVar = "eval"
    step: int
    figures: Record  # the loss, figures derived from it, and the task's metrics; stored as top-level fields
    seconds: float
    time: float
    sets: Mapping[str, Record] = field(default_factory=dict)  # each set's figures, if there are several
    retain: Record | None = None  # the figures on general text, which show forgetting
    covered: float | None = None  # the share of the corpus that the blocks were sampled from, if it is known
    all_of_data_eval: bool = False
    first_set: Record | None = None  # `figures` and `sets` on the run's first blocks, if these are others
    quiz: Record | None = None  # the shares of the model's answers that are correct, and that end


@dataclass(frozen=True)
class SampleRecord:
    """The texts generated at one step, in samples.jsonl."""

    kind: ClassVar = "sample"
    step: int
    prompts: list[str]
    texts: list[str]
    time: float


@dataclass(frozen=True)
class AnswersRecord:
    """A model's answers to eval.quiz at one step, in samples.jsonl."""

    kind: ClassVar = "answers"
    step: int
    answers: list[Record]
    time: float


def as_record(what: StepRecord | EvalRecord | SampleRecord | AnswersRecord) -> Record:
    """Converts a record to the dict that reading it back from its file would give."""
    fields = asdict(what)
    figures = fields.pop("figures", {})
    record: Record = json.loads(to_json({"kind": what.kind, "step": what.step, **figures, **fields}))
    return record


@dataclass(frozen=True)
class RecordFile:
    """A JSON Lines file of records in step order. Reading skips a line that a kill left incomplete."""

    path: Path

    def of_kind(self, kind: str) -> list[Record]:
        if not self.path.exists():
            return []
        mark = f'"{kind}"'.encode()  # searching for this avoids parsing every line of a long run
        with self.path.open("rb") as stream:
            records = (parse_record(line) for line in stream if mark in line)
            return [record for record in records if record and record["kind"] == kind]

    def up_to(self, step: int) -> Iterator[Record]:
        if self.path.exists():
            with self.path.open("rb") as stream:
                yield from takewhile(
                    lambda record: record["step"] <= step, filter(None, map(parse_record, stream))
                )

    def after(self, step: int) -> Iterator[Record]:
        if self.path.exists():
            with self.path.open("rb") as stream:
                stream.seek(self.end_of(step))
                yield from filter(None, map(parse_record, stream))

    def end_of(self, step: int) -> int:
        """The offset at which the records up to `step` end. It is found by bisection."""

        def next_step(offset: int) -> float:
            _seek_line(stream, offset)
            return next((record["step"] for record in map(parse_record, stream) if record), math.inf)

        if not self.path.exists():
            return 0
        with self.path.open("rb") as stream:
            return _seek_line(
                stream, bisect_right(range(self.path.stat().st_size), float(step), key=next_step)
            )

    def copy_up_to(self, step: int, to: Path) -> None:
        if end := self.end_of(step):
            with self.path.open("rb") as source, to.open("wb") as target:
                while chunk := source.read(min(_COPY_BYTES, end - source.tell())):
                    target.write(chunk)

    def last_logged(self, at_most: int) -> Record | None:
        """The record of the last training step that was logged, up to the step `at_most`."""
        records = (record for record, _ in self.backwards(self.end_of(at_most)))
        return next((record for record in records if record["kind"] == "train"), None)

    def backwards(self, end: int | None = None) -> Iterator[tuple[Record, int]]:
        """Yields the records before the offset `end`, from last to first, each with the offset of its end."""
        if not self.path.exists() or not self.path.stat().st_size:
            return
        with self.path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            end = len(data) if end is None else end
            while end:
                start = data.rfind(b"\n", 0, end - 1) + 1
                if record := parse_record(data[start:end]):
                    yield record, end
                end = start

    def last_step(self, at_most: float = math.inf) -> int:
        """Returns the highest recorded step up to `at_most`, or -1 if there is none."""
        return next((record["step"] for record, _ in self.backwards() if record["step"] <= at_most), -1)

    def spread(self, last_step: int) -> Iterator[Record]:
        """Yields records up to `last_step`: all of a short run, and an even sample of a long one."""
        stride = 1 + self.path.stat().st_size // _SAMPLE_BYTES if self.path.exists() else 0
        if stride:
            with self.path.open("rb") as stream:
                records = filter(None, map(parse_record, islice(stream, 0, None, stride)))
                yield from takewhile(lambda record: record["step"] <= last_step, records)

    def loss_curve(self, points: int) -> list[float]:
        """Returns the mean training loss at evenly spaced points, without reading the whole file."""
        size, curve = self.path.stat().st_size if self.path.exists() else 0, []
        if not size:
            return []
        with self.path.open("rb") as stream:
            for point in range(1, points + 1):
                end = size * point // points
                if stream.tell() < end - _CURVE_WINDOW_BYTES:
                    stream.seek(end - _CURVE_WINDOW_BYTES)
                lines = stream.readlines(end - stream.tell()) if stream.tell() < end else []
                records = [each for each in map(parse_record, lines) if each and each["kind"] == "train"]
                if losses := [record["loss"] for record in records if record["loss"] is not None]:
                    curve.append(sum(losses) / len(losses))
        return curve

    def cut_after(self, step: int) -> None:
        end = next((end for record, end in self.backwards() if record["step"] <= step), 0)
        if self.path.is_file():
            os.truncate(self.path, end)


def add_changes(evaluation: Record, first: Record) -> None:
    """Adds to `evaluation` each loss's change since the `first` evaluation, which shows any forgetting."""
    evaluation["change_since"] = first["step"]
    after, before = on_first_set(evaluation), on_first_set(first)
    sets = [(each, after["sets"][name], before["sets"][name]) for name, each in evaluation["sets"].items()]
    for figures, now, then in [(evaluation, after, before), *sets]:
        figures["change"] = None if None in (now["loss"], then["loss"]) else now["loss"] - then["loss"]


def on_first_set(evaluation: Record) -> Record:
    """The evaluation with the figures that can be compared with those of the run's first evaluation."""
    return evaluation | (evaluation.get("first_set") or {})


def comparable(evaluations: Sequence[Record]) -> list[Record]:
    """The evaluations since the sample last moved on with the reading, all on the same blocks."""
    current = (each for each in evaluations if each.get("covered") == evaluations[-1].get("covered"))
    return [on_first_set(each) if each.get("all_of_data_eval") else each for each in current]


def scalars_of(record: Record) -> dict[str, float]:
    """The figures of a step or an evaluation, by the names that TensorBoard and the trackers show."""
    kind, quiz = record["kind"], record.get("quiz") or {}
    curve = quiz.get("sample") or quiz  # on the same questions at every step
    scalars = [
        *((f"{kind}/{name}", value) for name, value in record.get("custom", {}).items()),
        *((f"{kind}/{name}", record.get(name)) for name in _SCALARS[kind]),
        *((f"retain/{name}", (record.get("retain") or {}).get(name)) for name in _RETAIN_FIGURES),
        *((f"quiz/{name}", curve.get(name)) for name in _QUIZ_FIGURES),
        *((f"quiz/everyday_{name}", (quiz.get("everyday") or {}).get(name)) for name in _QUIZ_FIGURES),
        *((f"time/{kind}", share) for kind, share in record.get("time_shares", {}).items()),
        *((f"epochs/{source}", epoch) for source, epoch in record.get("epochs", {}).items()),
        *((f"source_losses/{source}", loss) for source, loss in record.get("source_losses", {}).items()),
        *(
            (f"eval-{label}/{name}", each.get(name))
            for label, each in record.get("sets", {}).items()
            for name in _SCALARS[kind]
        ),
    ]
    return {tag: value for tag, value in scalars if value is not None}


def evaluation_losses(evaluations: list[Record]) -> dict[int, float]:
    return {each["step"]: each["loss"] for each in comparable(evaluations) if each["loss"] is not None}


def first_set_losses(evaluations: list[Record]) -> dict[int, float]:
    """The losses on the run's first blocks. Only they compare across a move of the sample."""
    return {each["step"]: each["loss"] for each in map(on_first_set, evaluations) if each["loss"] is not None}


def _seek_line(stream: BinaryIO, offset: int) -> int:
    """Moves to the first line that begins at or after `offset`, and returns where that is."""
    stream.seek(max(0, offset - 1))
    if offset:
        stream.readline()
    return stream.tell()


def parse_record(line: bytes) -> Record | None:
    try:
        record = dict(json.loads(line))
    except (ValueError, TypeError):
        return None
    is_complete = line.endswith(b"\n") and "kind" in record and isinstance(record.get("step"), int)
    return record if is_complete else None
