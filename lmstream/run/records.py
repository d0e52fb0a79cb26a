"""What a run records, and the files of one JSON object a line that hold it."""

import json
import math
import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from lmstream.formats import to_json

Record = dict[str, Any]

_GLANCE_BYTES = 1 << 13


@dataclass(frozen=True)
class StepRecord:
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
    datasheet_mfu: float | None  # where the card is known
    time_shares: Mapping[str, float]  # of the whole run so far
    epochs: Mapping[str, float] = field(default_factory=dict)  # each source's, in a mix


@dataclass(frozen=True)
class EvalRecord:
    kind: ClassVar = "eval"
    step: int
    figures: Record  # the loss and what follows from it, and the task's own; each is a field of the record
    seconds: float
    time: float
    sets: Mapping[str, Record] = field(default_factory=dict)  # where there are several


@dataclass(frozen=True)
class SampleRecord:
    kind: ClassVar = "sample"
    step: int
    prompts: list[str]
    texts: list[str]
    time: float


def as_record(what: StepRecord | EvalRecord | SampleRecord) -> Record:
    """As it reads back from its file."""
    fields = asdict(what)
    figures = fields.pop("figures", {})
    record: Record = json.loads(to_json({"kind": what.kind, "step": what.step, **figures, **fields}))
    return record


@dataclass(frozen=True)
class RecordFile:
    """Steps never fall from one line to the next. A line that a kill left torn is passed over."""

    path: Path

    def of_kind(self, kind: str) -> list[Record]:
        if not self.path.exists():
            return []
        mark = f'"{kind}"'.encode()  # spares parsing weeks of other records
        with self.path.open("rb") as stream:
            records = (_parse(line) for line in stream if mark in line)
            return [record for record in records if record and record["kind"] == kind]

    def backwards(self) -> Iterator[tuple[Record, int]]:
        """Each record from the last, with the offset at which its line ends."""
        if not self.path.exists() or not self.path.stat().st_size:
            return
        with self.path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            end = len(data)
            while end:
                start = data.rfind(b"\n", 0, end - 1) + 1
                if record := _parse(data[start:end]):
                    yield record, end
                end = start

    def last_step(self, at_most: float = math.inf) -> int:
        """Of any record; -1 if there is none."""
        return next((record["step"] for record, _ in self.backwards() if record["step"] <= at_most), -1)

    def loss_curve(self, points: int) -> list[float]:
        """Mean training losses at evenly spread places, without reading the whole file."""
        size, curve = self.path.stat().st_size if self.path.exists() else 0, []
        if not size:
            return []
        with self.path.open("rb") as stream:
            for point in range(1, points + 1):
                end = size * point // points
                if stream.tell() < end - _GLANCE_BYTES:
                    stream.seek(end - _GLANCE_BYTES)
                lines = stream.readlines(end - stream.tell()) if stream.tell() < end else []
                records = [
                    record for record in map(_parse, lines) if record and record.get("kind") == "train"
                ]
                if losses := [record["loss"] for record in records if record["loss"] is not None]:
                    curve.append(sum(losses) / len(losses))
        return curve

    def cut_after(self, step: int) -> None:
        end = next((end for record, end in self.backwards() if record["step"] <= step), 0)
        if self.path.is_file():
            os.truncate(self.path, end)


def add_changes(evaluation: Record, first: Record) -> None:
    """How far each loss has moved since the run's first evaluation, so that forgetting shows."""
    evaluation["change_since"] = first["step"]
    for now, then in [
        (evaluation, first),
        *((each, first["sets"][name]) for name, each in evaluation["sets"].items()),
    ]:
        now["change"] = None if None in (now["loss"], then["loss"]) else now["loss"] - then["loss"]


def evaluation_losses(evaluations: list[Record]) -> dict[int, float]:
    return {record["step"]: record["loss"] for record in evaluations if record["loss"] is not None}


def _parse(line: bytes) -> Record | None:
    try:
        record = dict(json.loads(line))
    except (ValueError, TypeError):
        return None
    return (
        record if line.endswith(b"\n") and "kind" in record and isinstance(record.get("step"), int) else None
    )
