"""The `Presenter` interface, which shows a task's work to a person: samples, `peek` and `predict`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lmstream.base.errors import InputError
from lmstream.base.key_scan import mask_keys_in_parts
from lmstream.data.shard import Arrays
from lmstream.data.texts.records import BadRecordError, BadText, Origin, Reason, RecordParser
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks.encoder import Encoder, RecordEncoder
from lmstream.engine.tasks.fim import in_reading_order
from lmstream.engine.tasks.generation import Sampling
from lmstream.engine.tasks.objective import Objective

Prediction = dict[str, Any]
Outputs = Callable[[Arrays], Arrays]  # runs the model on blocks, and returns what `Objective.forward` gives
PROMPT_REMEDY = "give a text, or a whole record in JSON"


@dataclass(frozen=True)
class Presenter(ABC):
    """Turns blocks, and what the model makes of a prompt, into text."""

    encoder: Encoder
    objective: Objective
    sampling: Sampling = field(default=Sampling(), kw_only=True)  # for the tasks that generate text

    @property
    def spec(self) -> ModelSpec:
        return self.encoder.spec

    @abstractmethod
    def prompts(self, blocks: Arrays | None) -> list[str]:
        """Returns the prompts to sample from if the user gives none. `blocks` is the evaluation set."""

    @abstractmethod
    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str: ...

    def describe_block(self, block: Arrays) -> dict[str, Any]:
        """Returns what `lmstream peek` shows of one block, beside its text."""
        return {}

    def text_prompts(self, blocks: Arrays, length: int) -> list[str]:
        """Decodes the first `length` tokens of two blocks, dropping any partial character at either end."""
        rows = in_reading_order(blocks, self.spec.tokenizer)
        decode = partial(self.spec.tokenizer.decode, special=False)
        chosen = (rows[row] for row in evenly_spaced(len(rows), 2))
        halves = ([decode(ids[:length]), decode(ids[length:])] for ids in chosen)
        return [mask_keys_in_parts(each)[0].strip("\ufffd") for each in halves]


class Predictor(Presenter):
    """A presenter that can also `predict` the answers of new records."""

    encoder: RecordEncoder

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The fields of a prediction."""

    @abstractmethod
    def predict(
        self, model: PreTrainedModel, examples: Sequence[Any], outputs: Outputs, tokens: int
    ) -> Iterator[Prediction | BadText]:
        """Yields a prediction or a rejection for each example, in order. `tokens` limits generation."""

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


def evenly_spaced(size: int, limit: int) -> range:
    return range(0, size, max(1, -(-size // limit)))
