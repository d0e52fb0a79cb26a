"""Scores a run's model on the widest evaluation set at hand, and on the one that step 0 was scored on."""

from collections.abc import Mapping
from dataclasses import replace

from lmstream.run.records import EvalRecord
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.mix import weighted


def score_sets(
    evaluator: Evaluator, widest: EvaluationSet, first: EvaluationSet, step: int, weights: Mapping[str, float]
) -> EvalRecord:
    """`widest` is `first` itself, or comes from its `at` or `final`."""
    result = weighted(evaluator.evaluate(widest.named(), step), weights)
    result = replace(result, covered=widest.covered)
    if widest is first:
        return result
    on_first = weighted(evaluator.evaluate(first.named(), step), weights)
    first_set = on_first.figures | {"sets": on_first.sets}
    return replace(result, all_of_data_eval=first.scores_whole, first_set=first_set)
