"""Keeps metrics.jsonl, sample.txt and TensorBoard saying the same, with each step once."""

from itertools import takewhile

from lmstream import phrases
from lmstream.formats import to_json
from lmstream.run.directory import RunDirectory
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.records import Record, RecordFile, evaluation_losses
from lmstream.run.status import Status, losses_in
from lmstream.run.tensorboard import TensorBoardLogger


class MetricsLog:
    def __init__(self, run: RunDirectory, step: int, log_writer: BufferedLogWriter) -> None:
        """Opens the run's history at `step`, dropping what a killed process recorded after it."""
        self._run = run
        self._log_writer = log_writer
        log_writer.retry()
        log_writer.forget(run.metrics, run.samples, run.sample_text)
        self._metrics, self._samples = RecordFile(run.metrics), RecordFile(run.samples)
        # The board first: once the files are cut, nothing tells what it must forget.
        self._board = self._rewind_board(step)
        self._metrics.cut_after(step)
        self._samples.cut_after(step)
        evaluations, samples = self._metrics.of_kind("eval"), self._samples.of_kind("sample")
        log_writer.rewrite(run.sample_text, "".join(map(_as_text, samples)))
        self.losses = evaluation_losses(evaluations)
        self.first_evaluation = evaluations[0] if evaluations else None
        self.last = {record["kind"]: record for record in evaluations + samples}
        self.logged_step = self._metrics.last_step()
        self._opened_at = step

    def recall(self, status: Status) -> None:
        """Takes back what the status knows of earlier evaluations, in case metrics.jsonl has lost it."""
        firsts = filter(None, (self.first_evaluation, status.first_evaluation))
        first = min(firsts, key=lambda record: record["step"], default=None)
        self.first_evaluation = first if first and first["step"] <= self._opened_at else None
        recalled = {step: loss for step, loss in losses_in(status).items() if step <= self._opened_at}
        self.losses = recalled | self.losses

    def add(self, record: Record) -> None:
        is_sample = record["kind"] == "sample"
        self._log_writer.append(
            self._run.samples if is_sample else self._run.metrics, f"{to_json(record)}\n".encode()
        )
        if is_sample:
            self._log_writer.append(self._run.sample_text, _as_text(record).encode())
        else:
            self.logged_step = record["step"]
        if record["kind"] == "eval":
            self.first_evaluation = self.first_evaluation or record
            self.losses |= evaluation_losses([record])
        self._board.add(record)

    def sync(self) -> None:
        self._log_writer.sync(self._metrics.path, self._samples.path, self._board.path)

    def _rewind_board(self, step: int) -> TensorBoardLogger:
        """TensorBoard's default loader forgets a tag's later points only when an earlier one comes again.

        So the last kept record of each abandoned kind is sent again, and all that followed it.
        """
        files = (self._metrics, self._samples)
        from_step = step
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
        board = TensorBoardLogger(self._run.tensorboard, from_step, self._log_writer)
        recent = [
            record
            for file in files
            for record, _ in takewhile(lambda each: each[0]["step"] >= from_step, file.backwards())
        ]
        for record in sorted(recent, key=lambda record: record["step"]):
            if record["step"] <= step:
                board.add(record)
        return board


def _as_text(samples: Record) -> str:
    body = "\n\n-----\n\n".join(map(phrases.printable, samples["texts"]))
    return f"===== step {samples['step']} =====\n\n{body}\n\n"
