"""The retain set: a little general text, on which every evaluation measures what the model has forgotten."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from lmstream.base import atomic
from lmstream.base.formats import RUN_FORMAT, read_document, to_json
from lmstream.run.records import Record
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.scores import Scores

WARN_FROM_RISE = 0.10
_NOISE = 0.97  # of the loss of a uniform guess; a model that is no better has nothing to forget


@dataclass(frozen=True)
class RetainSet:
    """The passages, and the base model's figures if a new vocabulary or context has changed it."""

    passages: Sequence[str]
    base: Record | None = None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        stored = read_document(path, RUN_FORMAT)
        return cls(stored["passages"], stored["base"])

    def write(self, path: Path) -> None:
        atomic.write_file(path, to_json({"format": RUN_FORMAT, **asdict(self)}, indent=2) + "\n")

    def score(self, evaluator: Evaluator, first_evaluation: Record | None) -> Record:
        """The `retain` field of an evaluation record."""
        now = Scores.on_passages(evaluator, self.passages, "measuring forgetting").figures()
        first = (first_evaluation or {}).get("retain") or now
        base = (self.base or first)["bits_per_byte"]
        return now | {
            "change": None if first["loss"] is None else now["loss"] - first["loss"],
            "base_bits_per_byte": base,
            "rise": now["bits_per_byte"] / base - 1 if base else None,
        }

    def warning(self, evaluation: Record, first_evaluation: Record, vocabulary: int) -> str | None:
        rise, base = evaluation["retain"]["rise"], self.base or first_evaluation.get("retain") or {}
        if (rise or 0) < WARN_FROM_RISE or (base.get("loss") or 0) > _NOISE * math.log(vocabulary):
            return None
        worse = f"bits per byte on general text are {rise:.0%} above the base model's"
        if not evaluation["step"]:
            return (
                f"before any training, {worse}: model.context does that, and so does a new vocabulary,"
                " unless it is from `tokenizer train --extend`"
            )
        return f"the model is forgetting: its {worse}; if that matters, lower train.lr, or see data.replay"
