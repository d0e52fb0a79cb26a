"""The base class of the tasks that learn from records with answers: classify, qa and chat."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lmstream.config.schema import DataSettings
from lmstream.corpus.records import BadRecordError, BadText, Origin, ReadOptions, Reason, RecordParser
from lmstream.data.shard import Arrays
from lmstream.errors import InputError
from lmstream.model.types import PreTrainedModel
from lmstream.tasks.task import Task

Prediction = dict[str, Any]
Outputs = Callable[[Arrays], Arrays]  # runs the model on blocks, and returns what `Task.forward` gives
PROMPT_REMEDY = "give a text, or a whole record in JSON"


@dataclass(frozen=True)
class SupervisedTask(Task):
    """A task that learns from records with known answers, and can `predict` them for new records."""

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The fields of a prediction."""

    @abstractmethod
    def record_parser(self, answered: bool) -> RecordParser:
        """Returns the parser of training records if `answered`, and otherwise of records to predict."""

    @abstractmethod
    def predict(
        self, model: PreTrainedModel, examples: Sequence[Any], outputs: Outputs, tokens: int
    ) -> Iterator[Prediction | BadText]:
        """Yields a prediction or a rejection for each example, in order. `tokens` limits generation."""

    @property
    def cache_key(self) -> str:
        return f"{self.spec.tokenizer.cache_key} {self.shard_settings}"

    def read_options(self, data: DataSettings) -> ReadOptions:
        parser = self.record_parser(answered=True)
        return ReadOptions(encoding=data.encoding, parser=parser)

    def example(self, record: Mapping[str, Any], parser: RecordParser) -> Any:
        """Parses a prompt's record into an example. Raises InputError if it is not valid."""
        try:
            nothing = BadText(Reason.NO_TEXT, 0, "the prompt: it holds no record")
            parsed = next(parser.examples(record, Origin("", "the prompt", 0)), nothing)
        except BadRecordError as error:
            parsed = error.at("the prompt", 0)
        return unless_bad(parsed)


def record_in(prompt: str) -> dict[str, Any] | None:
    """Returns the record if the prompt is a JSON object, and otherwise None."""
    try:
        record = json.loads(prompt)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def unless_bad(parsed: Any) -> Any:
    if isinstance(parsed, BadText):
        raise InputError(parsed.problem, PROMPT_REMEDY)
    return parsed


def side_by_side(**fields: object) -> str:
    return "\n".join(f"{name + ':':<11}{value!s}" for name, value in fields.items() if value is not None)
