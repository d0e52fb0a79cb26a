"""Weighs the evaluation sets of a mix as training weighs their sources."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lmstream.base import migrations
from lmstream.base.config.schema import DataSettings
from lmstream.base.config.sources import sources_of
from lmstream.run.journal import Journal
from lmstream.run.records import EvalRecord
from lmstream.training.evaluation.evaluator import perplexity_of


def set_weights(journal: Journal) -> dict[str, float]:
    """The weights that the run began with, so that all of its evaluations can be compared."""
    if migrations.began_in_earlier_release(journal.start.rules):
        return {}
    return weights_of(journal.config_after(0).data)


def weights_of(data: DataSettings) -> dict[str, float]:
    own = {source.name: source.weight for source in sources_of(data.eval)}
    if len(set(own.values())) > 1:
        return own
    return {source.name: source.weight for source in sources_of(data.train)}


def weighted(record: EvalRecord, weights: Mapping[str, float]) -> EvalRecord:
    """Makes the overall loss the weighted mean of the sets' losses, if every set has a weight."""
    if not record.sets or not record.sets.keys() <= weights.keys():
        return record
    total = sum(weights[name] for name in record.sets)
    sets = [(weights[name] / total, figures) for name, figures in record.sets.items()]
    loss = sum(share * figures["loss"] for share, figures in sets)
    margin = math.hypot(*(share * (figures["loss_high"] - figures["loss"]) for share, figures in sets))
    bits_per_byte = sum(share * figures["bits_per_byte"] for share, figures in sets)
    overall = {
        "loss": loss,
        "loss_low": 0.0 if loss < margin else loss - margin,
        "loss_high": loss + margin,
        "perplexity": math.nan if math.isnan(bits_per_byte) else perplexity_of(loss),
        "bits_per_byte": bits_per_byte,
    }
    return replace(record, figures=record.figures | overall)
