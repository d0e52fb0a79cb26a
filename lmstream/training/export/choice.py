"""Decides which checkpoint of a finished run becomes its `model/` folder."""

import math
from collections.abc import Callable, Sequence

from lmstream.run.checkpoint_store import best_step
from lmstream.run.records import Record, comparable, evaluation_losses, first_set_losses, on_first_set

_CLEARLY = 0.02  # of the best loss, or in nats if that loss is below 1
_TASK_SCORES = ("accuracy", "f1", "pearson")


def step_to_export(
    policy: str,
    last: int,
    saved: Sequence[int],
    evaluations: list[Record],
    since: int,
    score: Callable[[int], Record | None],
) -> int:
    """Applies checkpoint.export to the `saved` steps. `auto` goes back to no step before `since`.

    That is when the run last took in other text, which its evaluation set does not represent.
    `score` evaluates a checkpoint on the run's widest set. It is called only if the sample has moved.
    """
    if policy == "last":
        return last
    candidates = [step for step in saved if policy == "best" or step > since]
    chosen, best = last, best_step(candidates, evaluation_losses(evaluations))
    current = {record["step"]: record for record in comparable(evaluations)}
    if best and (policy == "best" or (last in current and _is_clearly_worse(current[last], current[best]))):
        chosen = best
    return better_of_earlier(chosen, candidates, evaluations, score)


def better_of_earlier(
    chosen: int, saved: Sequence[int], evaluations: list[Record], score: Callable[[int], Record | None]
) -> int:
    """Returns a step from before the sample last moved, if that is clearly better than `chosen`.

    The two share only the first blocks, which favour the earlier step. So both are scored again.
    """
    earlier = best_step(saved, first_set_losses(evaluations))
    on_first = {record["step"]: on_first_set(record) for record in evaluations}
    if not earlier or chosen not in on_first or earlier in evaluation_losses(evaluations):
        return chosen
    if not _is_clearly_worse(on_first[chosen], on_first[earlier]):
        return chosen
    if not (then := score(earlier)) or then["loss"] is None or not (now := score(chosen)):
        return chosen
    return earlier if _is_clearly_worse(now, then) else chosen


def _is_clearly_worse(last: Record, best: Record) -> bool:
    # A classifier's loss often rises as it grows confident, while its answers still improve.
    score = next((name for name in _TASK_SCORES if None not in (last.get(name), best.get(name))), None)
    if score and last[score] > best[score]:
        return False
    rise = math.inf if last["loss"] is None else last["loss"] - best["loss"]
    return bool(rise > _CLEARLY * max(1.0, best["loss"]))
