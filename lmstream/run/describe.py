"""Describes a run's status and evaluations in words, for the console and `lmstream status`."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from lmstream.base import phrases
from lmstream.base.run_directory import resume_command
from lmstream.base.signals import CTRL_C
from lmstream.run.charts import chart, sparkline
from lmstream.run.describe_quiz import describe_quiz
from lmstream.run.events import Cooldown
from lmstream.run.records import Record, on_first_set
from lmstream.run.status import LIVE_STATES, Status, has_other_blocks

_FIGURES = {
    "perplexity": ("perplexity {}", 2),
    "bits_per_byte": ("{} bits/byte", 4),
    "accuracy": ("accuracy {}", 4),
    "exact_match": ("exact match {}", 4),
    "f1": ("F1 {}", 4),
    "matthews": ("Matthews {}", 4),
    "pearson": ("Pearson {}", 4),
    "spearman": ("Spearman {}", 4),
    "questions": ("{} questions", 0),
}
_MAX_CLASSES, _MAX_LABEL_CHARS = 10, 14
_MOST_SETTINGS = 6


def describe_pace(status: Status) -> str:
    speed = phrases.decimal(status.tokens_per_second, 0)
    loss = phrases.decimal(status.loss)
    return f"step {status.step:,}  epoch {status.epoch:.4f}  loss {loss}  {speed} tokens/s"


def describe_eta(status: Status) -> str:
    eta = status.eta_seconds
    return "time left unknown" if eta is None else f"{phrases.duration(eta)} left"


def describe_progress(status: Status, separator: str = "  ") -> str:
    if status.progress is None:
        return "no fixed end"
    return f"{status.progress:.1%}{separator}{describe_eta(status)}"


def describe_cooldown(cooldown: Cooldown) -> str:
    length = phrases.count(cooldown.steps, "step")
    end = cooldown.step + cooldown.steps
    return (
        f"after step {cooldown.step:,}, the run cools down for {length}, to step {end:,} ({cooldown.reason})"
    )


def describe_checkpoint(status: Status) -> str:
    return f"saved {Path(status.checkpoint).name}" if status.checkpoint else "no checkpoint yet"


def describe_step(status: Status) -> str:
    mix = f"  epochs: {_describe_epochs(status)}" if status.epochs else ""
    return f"{describe_pace(status)}  lr {status.lr:.2e}  {describe_progress(status)}{mix}"


def describe_evaluation(record: Record) -> str:
    since = f"step {record['change_since']:,}" if record.get("change_since") else "the start"
    named = record.get("sets", {}).items()
    sets = "".join(f"\n  {name}: {_describe_figures(each, since)}" for name, each in named)
    if (retain := record.get("retain")) and retain["rise"] is not None:
        bits = phrases.decimal(retain["bits_per_byte"])
        what = "the base model's replies" if retain.get("replies") else "general text"
        sets += f"\n  {what}: {bits} bits/byte, {retain['rise']:+.1%} against the base model"
    sets += "".join(f"\n  {line}" for line in describe_quiz(record.get("quiz")))
    return f"{_describe_figures(record, since)} in {record['seconds']:.1f}s{sets}{_describe_classes(record)}"


def describe_regression(status: Status) -> str | None:
    """Returns a warning if the latest evaluation is worse than the base model's, and otherwise None."""
    last, base = status.evaluation and on_first_set(status.evaluation), _base_loss(status)
    if not last or base is None or not _is_worse(last["loss"], base):
        return None
    if has_other_blocks(status):  # the best loss is on other blocks than these two
        is_earlier = status.model_step not in (0, last["step"])
        how = f"model/ holds step {status.model_step:,}" if is_earlier else "see `lmstream export --best`"
        remedy = f"that is on the blocks from the beginning of the corpus; {how}"
    elif status.best_checkpoint and not _is_worse(status.best_loss, base):
        is_exported = status.model_step == status.best_step
        how = "model/ holds it" if is_exported else "`lmstream export --best` writes it"
        remedy = f"{Path(status.best_checkpoint).name} is not, and {how}"
    else:
        remedy = "no checkpoint was found better: try a lower train.lr, and check the evaluation text"
    loss = "not finite" if last["loss"] is None else phrases.decimal(last["loss"])
    return (
        f"the model is worse than the one that it began from: its evaluation loss is {loss}"
        f" at step {last['step']:,}, and was {phrases.decimal(base)}\n  {remedy}"
    )


def describe_stopping(status: Status) -> str:
    """Announces a stop. Quitting at once takes two Ctrl-Cs, even if something else requested the stop."""
    keys = "a second Ctrl-C" if status.stop_reason == CTRL_C else "Ctrl-C twice"
    cost = "and loses the steps that are not saved yet" if status.steps_since_start else "and loses no step"
    return f"stopping for {_describe_reason(status)}; {keys} leaves at once, {cost}"


def describe_stop(status: Status) -> str:
    if status.steps_since_start:
        return f"stopped at step {status.step:,}"
    return f"stopped at step {status.step:,} during start-up, so nothing was lost"


def describe_death(status: Status) -> str:
    if status.stop_reason:
        by = "by a second Ctrl-C or a kill" if status.stop_reason == CTRL_C else "by force"
        return f"was ended {by} while it was stopping for {_describe_reason(status)}"
    return "vanished while it could not write its status" if status.write_error else "vanished without a word"


def _describe_reason(status: Status) -> str | None:
    return "Ctrl-C" if status.stop_reason == CTRL_C else status.stop_reason


def _describe_best(status: Status) -> str | None:
    base = None if has_other_blocks(status) else _base_loss(status)
    if base is None or status.best_loss is None or not _is_worse(status.best_loss, base):
        return status.best_checkpoint
    losses = f"loss {phrases.decimal(base)}, against {phrases.decimal(status.best_loss)}"
    return f"the model that the run began from ({losses} for {status.best_checkpoint})"


def _base_loss(status: Status) -> float | None:
    first = status.first_evaluation
    return first["loss"] if first and not first["step"] else None


def _is_worse(loss: float | None, base: float) -> bool:
    """Whether `loss` exceeds `base` at the four decimals shown. None stands for a loss that is not finite."""
    return loss is None or round(loss, 4) > round(base, 4)


def _describe_figures(record: Record, since: str) -> str:
    low, high = phrases.decimal(record["loss_low"]), phrases.decimal(record["loss_high"])
    interval = "" if record["loss_low"] is None else f" (95%: {low} to {high})"
    interval += f", {record['change']:+.4f} since {since}" if record.get("change") else ""
    figures = [
        words.format(phrases.decimal(record[name], places))
        for name, (words, places) in _FIGURES.items()
        if record.get(name) is not None
    ]
    blocks = phrases.count(record["blocks"], "block")
    if (covered := record.get("covered") or 1) < 1:
        blocks += f" from the {min(covered, 0.99):.0%} read so far"
    return "  ".join([f"loss {phrases.decimal(record['loss'])}{interval}", *figures, blocks])


def _describe_classes(record: Record) -> str:
    """Formats the confusion matrix with each class's F1, if it is small enough to read."""
    if not record.get("confusion") or len(record["labels"]) > _MAX_CLASSES:
        return ""
    names = [" ".join(label.split())[:_MAX_LABEL_CHARS] for label in record["labels"]]
    rows = [["truth \\ predicted", *names, "F1"]] + [
        [name, *(f"{number:,}" for number in numbers), phrases.decimal(record["f1_per_class"].get(label))]
        for name, label, numbers in zip(names, record["labels"], record["confusion"], strict=True)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("\n  " + "  ".join(map(str.rjust, row, widths)) for row in rows)


def describe_briefly(status: Status) -> str:
    if status.state == "starting":
        return f"starting: {phrases.printable(status.activity or '')}"
    state = "stalled" if status.stalled else status.state
    left = describe_progress(status) if status.progress is None else describe_eta(status)
    return f"{state}: {describe_pace(status)}  {left}"


def describe_status(status: Status, losses: Sequence[float]) -> str:
    latest, pending = status.evaluation, status.pending_files
    counted = {"restart": status.restarts, "rollback": status.rollbacks, "skipped step": status.skipped_steps}
    counted |= {"skipped block": status.skipped_blocks} if status.skipped_blocks else {}
    earlier = [each for each in status.recent_warnings if each["text"] not in status.warnings]
    return table(
        ("run", status.run),
        ("state", _describe_state(status)),
        ("updated", _ago(status.time) if status.time else None),
        ("progress", describe_progress(status, ", ")),
        ("cool-down", f"began after step {status.cooldown_from:,}" if status.cooldown_from else None),
        ("arriving", f"{phrases.count(pending, 'file')} not ready yet" if pending else None),
        ("at", describe_pace(status)),
        ("epochs", _describe_epochs(status)),
        ("loss", f"{losses[0]:.3f} {sparkline(losses)} {losses[-1]:.3f}" if losses else None),
        ("curve", chart(losses, status.step) if len(losses) > 1 else None),
        ("evaluation", f"step {latest['step']:,}: {describe_evaluation(latest)}" if latest else None),
        ("checkpoint", status.checkpoint or "none yet"),
        ("best", _describe_best(status)),
        ("mirrored", f"step {status.mirrored_step:,}" if status.mirrored_step else None),
        ("time spent", _describe_shares(status.seconds)),
        ("so far", ", ".join(phrases.count(number, noun) for noun, number in counted.items())),
        ("text read", status.texts),
        *(("warning", warning) for warning in status.warnings),
        *(("earlier", f"{_ago(each['time'])}: {each['text']}") for each in earlier),
        ("error", status.error),
        ("to go on", None if status.state in (*LIVE_STATES, "finished") else resume_command(status.run)),
    )


def describe_runs(
    runs: Sequence[tuple[str, Status, Sequence[float]]], differences: Sequence[Mapping[str, str]]
) -> str:
    """One line for each run, from its name, its status, its loss curve and the settings that differ."""
    settings_title = "settings that differ" if any(differences) else ""
    rows = [["run", "state", "step", "progress", "loss", "", "evaluation", "updated", settings_title]]
    for (name, status, losses), settings in zip(runs, differences, strict=True):
        rows.append(
            [
                phrases.one_line(name),
                "stalled" if status.stalled else status.state,
                f"{status.step:,}",
                "-" if status.progress is None else f"{status.progress:.1%}",
                phrases.decimal(status.loss),
                sparkline(losses) if losses else "",
                phrases.decimal(status.evaluation["loss"] if status.evaluation else None),
                _ago(status.time) if status.time else "-",
                phrases.listing([f"{key}={value}" for key, value in settings.items()], _MOST_SETTINGS),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def table(*rows: tuple[str, str | None]) -> str:
    width = max(len(label) for label, _ in rows) + 2
    indent = "\n" + " " * width
    return "\n".join(label.ljust(width) + text.replace("\n", indent) for label, text in rows if text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def without_empty_columns(rows: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Leaves out each column that has only its heading."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))


def _describe_state(status: Status) -> str:
    if status.state == "dead":
        return f"dead: the process {describe_death(status)}"
    percentage = "" if status.activity_progress is None else f", {status.activity_progress:.0%}"
    doing = f"{status.state} ({status.activity}{percentage})" if status.activity else status.state
    if status.stalled and status.progress_time:
        return f"stalled while {doing}: process {status.pid} last made progress {_ago(status.progress_time)}"
    return doing


def _describe_shares(seconds: Mapping[str, float]) -> str | None:
    if not (total := sum(seconds.values())):
        return None
    shares = ", ".join(f"{part / total:.0%} {kind}" for kind, part in seconds.items())
    return f"{phrases.duration(total)}: {shares}"


def _ago(moment: float) -> str:
    return f"{phrases.duration(max(0, time.time() - moment))} ago"


def _describe_epochs(status: Status) -> str:
    return ", ".join(f"{source} {epoch:.4f}" for source, epoch in status.epochs.items())
