"""Decides which checkpoint of a finished run becomes its `model/` folder."""

import math
from collections.abc import Sequence

from lmstream.checkpoint.store import best_step
from lmstream.run.records import Record, comparable, evaluation_losses

_CLEARLY = 0.02  # of the best loss, or in nats if that loss is below 1
_TASK_SCORES = ("accuracy", "f1", "pearson")


def step_to_export(
    policy: str, last: int, saved: Sequence[int], evaluations: list[Record], since: int
) -> int:
    """Applies checkpoint.export to the `saved` steps. `auto` goes back to no step before `since`.

    That is when the run last took in other text, which its evaluation set does not represent.
    """
    candidates = [step for step in saved if policy == "best" or step > since]
    best = best_step(candidates, evaluation_losses(evaluations))
    if policy == "last" or best is None:
        return last
    by_step = {record["step"]: record for record in comparable(evaluations)}
    if policy == "best" or (last in by_step and _is_clearly_worse(by_step[last], by_step[best])):
        return best
    return last


def _is_clearly_worse(last: Record, best: Record) -> bool:
    # A classifier's loss often rises as it grows confident, while its answers still improve.
    score = next((name for name in _TASK_SCORES if None not in (last.get(name), best.get(name))), None)
    if score and last[score] > best[score]:
        return False
    rise = math.inf if last["loss"] is None else last["loss"] - best["loss"]
    return bool(rise > _CLEARLY * max(1.0, best["loss"]))
