"""What the tasks that learn from examples share: they predict, and show predictions beside the truth."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lmstream.config.schema import DataSettings
from lmstream.corpus.records import NO_TEXT, BadRecordError, BadText, Origin, ReadOptions, RecordParser
from lmstream.data.shard import Arrays
from lmstream.errors import InputError
from lmstream.model.spec import ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.tasks.task import Task

Prediction = dict[str, Any]
Outputs = Callable[[Arrays], Arrays]  # the model's, for each of some blocks

_SAMPLES = 4


@dataclass(frozen=True)
class SupervisedTask(Task):
    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The fields of a prediction."""

    @abstractmethod
    def record_parser(self, answered: bool) -> RecordParser:
        """Of the records to learn from, or of those to answer."""

    @abstractmethod
    def predict(
        self, model: PreTrainedModel, examples: Sequence[Any], outputs: Outputs, tokens: int
    ) -> Iterator[Prediction | BadText]:
        """One for each example, in their order. `tokens` limits what is generated."""

    @property
    def cache_key(self) -> str:
        return f"{self.spec.tokenizer.cache_key} {self.shard_settings}"

    def read_options(self, data: DataSettings) -> ReadOptions:
        return ReadOptions(
            encoding=data.encoding, parser=self.record_parser(answered=True), version=data.version
        )

    def example(self, record: Mapping[str, Any], parser: RecordParser) -> Any:
        """From a prompt."""
        try:
            nothing = BadText(NO_TEXT, 0, "the prompt: it holds no record")
            found = next(parser.examples(record, Origin("", "the prompt", 0)), nothing)
        except BadRecordError as error:
            found = error.at("the prompt", 0)
        return unless_bad(found)


def with_file_settings(spec: ModelSpec, name: str, **settings: Any) -> ModelSpec:
    """With these entries in one of the JSON files that lie beside the weights."""
    document = json.loads(spec.side_files.get(name, b"{}"))
    if document | settings == document:
        return spec
    content = json.dumps(document | settings, indent=2, ensure_ascii=False).encode()
    return replace(spec, side_files=spec.side_files | {name: content})


def record_in(prompt: str) -> dict[str, Any] | None:
    """A prompt may be a whole record, in JSON."""
    try:
        record = json.loads(prompt)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def unless_bad(found: Any) -> Any:
    if isinstance(found, BadText):
        raise InputError(found.problem, "give a text, or a whole record in JSON")
    return found


def spaced(size: int, most: int = _SAMPLES) -> range:
    return range(0, size, max(1, -(-size // most)))


def side_by_side(**parts: object) -> str:
    shown = {name: str(part) for name, part in parts.items() if part is not None}
    return "\n".join(f"{name + ':':<11}{part}" for name, part in shown.items())
