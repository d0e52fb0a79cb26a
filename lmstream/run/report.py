"""A run's figures, in words."""

import shlex
import time
from pathlib import Path

from lmstream import phrases
from lmstream.run.records import Record
from lmstream.run.status import LIVE_STATES, Status


def describe_pace(status: Status) -> str:
    speed = phrases.decimal(status.tokens_per_second, 0)
    loss = phrases.decimal(status.loss)
    return f"step {status.step:,}  epoch {status.epoch:.4f}  loss {loss}  {speed} tokens/s"


def describe_left(status: Status) -> str:
    return (
        "time left unknown" if status.eta_seconds is None else f"{phrases.duration(status.eta_seconds)} left"
    )


def describe_checkpoint(status: Status) -> str:
    return f"saved {Path(status.checkpoint).name}" if status.checkpoint else "no checkpoint yet"


def describe_step(status: Status) -> str:
    return f"{describe_pace(status)}  lr {status.lr:.2e}  {status.progress:.1%}  {describe_left(status)}"


def describe_evaluation(record: Record) -> str:
    low, high = phrases.decimal(record["loss_low"]), phrases.decimal(record["loss_high"])
    interval = "" if record["loss_low"] is None else f" (95%: {low} to {high})"
    return (
        f"loss {phrases.decimal(record['loss'])}{interval}"
        f"  perplexity {phrases.decimal(record['perplexity'], 2)}"
        f"  {phrases.decimal(record['bits_per_byte'])} bits/byte"
        f"  {phrases.count(record['blocks'], 'block')} in {record['seconds']:.1f}s"
    )


def describe_status(status: Status) -> str:
    state = status.state
    if status.activity:
        along = "" if status.activity_progress is None else f", {status.activity_progress:.0%}"
        state += f" ({status.activity}{along})"
    if status.state == "dead":
        state += ": the process vanished without a word"
    updated = status.time and f"{phrases.duration(max(0, time.time() - status.time))} ago"
    evaluation = (
        status.evaluation and f"step {status.evaluation['step']:,}: {describe_evaluation(status.evaluation)}"
    )
    resumable = status.state not in (*LIVE_STATES, "finished")
    return table(
        ("run", status.run),
        ("state", state),
        ("updated", updated or None),
        ("progress", f"{status.progress:.1%}, {describe_left(status)}"),
        ("at", describe_pace(status)),
        ("skipped", phrases.count(status.skipped_steps, "step") if status.skipped_steps else None),
        ("evaluation", evaluation or None),
        ("checkpoint", status.checkpoint or "none yet"),
        ("read so far", status.texts),
        *(("warning", warning) for warning in status.warnings),
        ("error", status.error),
        ("to go on", resume_command(status.run) if resumable else None),
    )


def resume_command(run: str | Path) -> str:
    return f"lmstream resume {shlex.quote(str(run))}"


def table(*rows: tuple[str, str | None]) -> str:
    width = max(len(label) for label, _ in rows) + 2
    indent = "\n" + " " * width
    return "\n".join(label.ljust(width) + text.replace("\n", indent) for label, text in rows if text)
