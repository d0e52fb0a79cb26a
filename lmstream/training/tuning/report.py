"""What `tune` has found, as fields and as a table."""

import math
from collections.abc import Sequence
from typing import Any

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.run.describe import aligned, without_empty_columns
from lmstream.run.records import Record
from lmstream.training.tuning.search import Search
from lmstream.training.tuning.trial import RATE, Candidate, Entry, Result


def trial_records(search: Search) -> list[Record]:
    """A record for each trial. Its difference is from the best of its round, which comes first."""
    return [
        {"round": number, **_record(entry, entries[0].result)}
        for number, entries in enumerate(search.rounds, 1)
        for entry in entries
    ]


def _record(entry: Entry, best: Result) -> Record:
    trial, result = entry
    difference = margin = math.nan
    if not (verdict := result.failure):
        difference = result.loss - best.loss
        margin = result.margin_against(best)
        verdict = "best" if result is best else "worse" if difference > margin else "no clear difference"
    return {
        "name": trial.name,
        "settings": dict(trial.candidate),
        "steps": trial.steps,
        "loss": result.loss,
        "difference": difference,
        "difference_low": difference - margin,
        "difference_high": difference + margin,
        "verdict": verdict,
        "seconds": result.seconds,
    }


def describe_candidate(candidate: Candidate) -> str:
    return " ".join(f"{key}={_shown(value)}" for key, value in candidate.items())


def describe_trials(records: Sequence[Record], figure: str) -> str:
    rows = [["round", "steps", *records[0]["settings"], figure, "difference", "95% interval", ""]]
    for each in records:
        is_scored = math.isfinite(each["loss"])
        is_compared = is_scored and each["verdict"] != "best"
        low, high = each["difference_low"], each["difference_high"]
        rows.append(
            [
                str(each["round"]),
                f"{each['steps']:,}",
                *map(_shown, each["settings"].values()),
                phrases.decimal(each["loss"]) if is_scored else "",
                f"{each['difference']:+.4f}" if is_compared else "",
                f"{low:+.4f} to {high:+.4f}" if is_compared and math.isfinite(low) else "",
                each["verdict"],
            ]
        )
    return aligned(without_empty_columns(rows))


def describe_ceilings(search: Search) -> list[str]:
    return [
        f"with {describe_candidate(others)}, "
        + (f"every trial has failed: {failure}" if failure else f"{RATE} keeps to --forget up to {rate:g}")
        for others, rate, _, failure in search.ceilings
    ]


def describe_doubts(search: Search, records: Sequence[Record]) -> list[str]:
    last = [each for each in records if each["round"] == len(search.rounds)]
    ties = [describe_candidate(each["settings"]) for each in last if each["verdict"] == "no clear difference"]
    doubts = [f"the best cannot be told apart from {'; '.join(ties)}"] if ties else []
    if search.untried_neighbours():
        doubts.append(f"the best {RATE} is at the edge of those tried: give tune a larger --budget")
    if any(
        not each.is_reached and search.choice == {**each.others, RATE: each.rate} for each in search.ceilings
    ):
        doubts.append(
            f"no trial came near the limit, so a higher {RATE} may keep to it: try a larger --budget"
        )
    return doubts


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else phrases.one_line(dotted.shown(value))
