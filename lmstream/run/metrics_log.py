"""Keeps metrics.jsonl, sample.txt and TensorBoard consistent with each other across restarts."""

from collections.abc import Callable, Collection
from itertools import product, takewhile
from pkgutil import resolve_name
from typing import Protocol

from lmstream.base import phrases
from lmstream.base.config.registry import LOGGERS
from lmstream.base.formats import to_json
from lmstream.base.run_directory import NULL_RUN, RunDirectory
from lmstream.run.describe_quiz import describe_answers
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.records import Record, RecordFile, evaluation_losses, first_set_losses
from lmstream.run.status import Status, losses_in


class MetricsLogger(Protocol):
    """A destination for metrics, such as TensorBoard. `LOGGERS` in the settings' registry lists them."""

    def __init__(self, run: RunDirectory, from_step: int, log_writer: BufferedLogWriter) -> None:
        """Called on rank 0 at each start and rollback. It should drop its records from `from_step` on."""

    def add(self, record: Record) -> None:
        """Takes a record of the kind "train", "eval", "sample" or "answers". It must not block or raise."""

    def sync(self) -> None:
        """Writes all out durably: on a resume, and before each checkpoint, perhaps from a thread."""


class MetricsLog:
    """Writes each record to metrics.jsonl or samples.jsonl, and to every logger, with each step once."""

    def __init__(
        self,
        run: RunDirectory,
        step: int,
        log_writer: BufferedLogWriter,
        to: Collection[str] = ("tensorboard",),
    ) -> None:
        """Opens the run's history at `step`, dropping what a killed process recorded after it.

        `to` names the loggers, as log.to does.
        """
        self.on_record: Callable[[Record], None] = lambda record: None  # it may add to the record
        self._run, self._logger_paths = run, [LOGGERS[name] for name in to if name in LOGGERS]
        self._log_writer = log_writer
        log_writer.retry()
        log_writer.discard_unwritten(run.metrics, run.samples, run.sample_text)
        self._metrics, self._samples = RecordFile(run.metrics), RecordFile(run.samples)
        # Open the loggers first: once the files are truncated, nothing shows which steps they must forget.
        self._loggers = [] if run is NULL_RUN else self._open_loggers(step)
        self._metrics.cut_after(step)
        self._samples.cut_after(step)
        evaluations, samples = self._metrics.of_kind("eval"), list(self._samples.up_to(step))
        log_writer.rewrite(run.sample_text, "".join(map(_as_text, samples)))
        self.losses = evaluation_losses(evaluations)
        self.first_set_losses = first_set_losses(evaluations)
        self._covered = evaluations[-1].get("covered") if evaluations else None
        self.first_evaluation = evaluations[0] if evaluations else None
        self.last = {record["kind"]: record for record in evaluations + samples}
        self.logged_step = self._metrics.last_step()
        self._opened_at = step

    def recover_from_status(self, status: Status) -> None:
        """Recovers the first and the best evaluation from the status, in case metrics.jsonl lost them."""
        firsts = filter(None, (self.first_evaluation, status.first_evaluation))
        first = min(firsts, key=lambda record: record["step"], default=None)
        self.first_evaluation = first if first and first["step"] <= self._opened_at else None
        recalled = {step: loss for step, loss in losses_in(status).items() if step <= self._opened_at}
        self.losses = recalled | self.losses
        self.first_set_losses = recalled | self.first_set_losses  # none is recalled once the sample has moved

    def add(self, record: Record) -> None:
        try:
            self.on_record(record)
        finally:
            self._write(record)

    def _write(self, record: Record) -> None:
        is_sample = record["kind"] in ("sample", "answers")
        file = self._samples if is_sample else self._metrics
        self._log_writer.append(file.path, f"{to_json(record)}\n".encode())
        if is_sample:
            self._log_writer.append(self._run.sample_text, _as_text(record).encode())
        else:
            self.logged_step = record["step"]
        if record["kind"] == "eval":
            self.first_evaluation = self.first_evaluation or record
            if None not in (self._covered, record.get("covered")) and self._covered != record["covered"]:
                self.losses = {}  # they are on other blocks
            self._covered = record.get("covered")
            self.losses |= evaluation_losses([record])
            self.first_set_losses |= first_set_losses([record])
        for logger in self._loggers:
            logger.add(record)

    def sync(self) -> None:
        self._log_writer.sync(self._metrics.path, self._samples.path)
        for logger in self._loggers:
            logger.sync()

    def _open_loggers(self, step: int) -> list[MetricsLogger]:
        """Opens each logger a little before `step`, and sends it the records from there to `step` again.

        TensorBoard's default loader drops a tag's later points only when it receives an earlier one. So
        the replay starts at the last kept record of each kind that has records after `step`.
        """
        files, from_step = (self._metrics, self._samples), step
        for file in files:
            abandoned = set()
            for record, _ in file.backwards():
                if record["step"] > step:
                    abandoned.add(record["kind"])
                elif not abandoned:
                    break
                elif record["kind"] in abandoned:
                    abandoned.remove(record["kind"])
                    from_step = min(from_step, record["step"])
        loggers = [resolve_name(path)(self._run, from_step, self._log_writer) for path in self._logger_paths]
        recent = [
            record
            for file in files
            for record, _ in takewhile(lambda each: each[0]["step"] >= from_step, file.backwards())
            if record["step"] <= step
        ]
        for record, logger in product(sorted(recent, key=lambda record: record["step"]), loggers):
            logger.add(record)
        for logger in loggers if step else []:
            logger.sync()
        return loggers


def _as_text(samples: Record) -> str:
    if samples["kind"] == "answers":
        return f"===== step {samples['step']}: quiz =====\n\n{describe_answers(samples['answers'])}\n\n"
    body = "\n\n-----\n\n".join(map(phrases.printable, samples["texts"]))
    return f"===== step {samples['step']} =====\n\n{body}\n\n"
