"""Extractive question answering: each block is a question and one window of its context."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
import torch
import transformers
from numpy.typing import NDArray
from torch.nn import functional

from lmstream.config.dotted import Settings
from lmstream.config.schema import DataSettings
from lmstream.corpus.questions import Question, QuestionParser
from lmstream.corpus.records import NO_TEXT, OVER_LIMIT, BadText
from lmstream.data.counts import MISPLACED, REPAIRED, UNCOVERED, Counts
from lmstream.data.portable import ShardSettings
from lmstream.data.shard import Arrays, Shard, records_in
from lmstream.device.device import Tensors
from lmstream.errors import InputError
from lmstream.formats import DATA_VERSION
from lmstream.model.loss import LossFn
from lmstream.model.spec import ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.tasks.head_task import HeadTask, without_spare_segments
from lmstream.tasks.packing import padded, shard_of, width_of
from lmstream.tasks.qa_metrics import SquadMetric
from lmstream.tasks.qa_windows import locate, tokens_over, windows_over
from lmstream.tasks.special_tokens import locating_tokenizer
from lmstream.tasks.supervised import Outputs, Prediction, record_in, side_by_side
from lmstream.tasks.task import Metric, Scan

_LONGEST_QUESTION, _LONGEST_ANSWER = 64, 30  # tokens, as for BERT (Devlin et al. 2019)
_CHARACTERS_A_TOKEN = 64  # a shard gives every window the room of its longest
_NO_ANSWER = 0  # the place that a window without the answer points to
_DEFAULT_OVERLAP = 128
_NO_TARGET = -1  # the same, for each window of a question whose answer cannot be placed


class _Window(NamedTuple):
    row: list[int]
    first: int  # the question's tokens
    offsets: NDArray[Any]  # of the context's tokens, in the window's own text
    span: tuple[int, int]
    continues: bool
    note: bytes


class _Found(NamedTuple):
    text: str
    start: int | None
    score: float


@dataclass(frozen=True)
class QATask(HeadTask):
    overlap: int
    unanswerable: bool  # "no answer" may be predicted
    version: int = DATA_VERSION

    auto_class = transformers.AutoModelForQuestionAnswering
    head_name = "ForQuestionAnswering"
    columns = ("question", "answer", "answer_start", "score", "truncated")
    is_pair = True
    default_block_size = 384
    eval_scale = 4

    @classmethod
    def from_settings(cls, spec: ModelSpec, block_size: int, data: DataSettings) -> Self:
        overlap = min(_DEFAULT_OVERLAP, block_size // 3) if data.overlap is None else data.overlap
        return cls(without_spare_segments(spec), block_size, overlap, data.unanswerable is True, data.version)

    @classmethod
    def resolve_auto(
        cls, spec: ModelSpec, data: DataSettings, seed: int, scan: Scan
    ) -> tuple[Settings, list[str]]:
        if data.unanswerable != "auto":
            return {}, []
        unanswered = any(
            isinstance(question, Question) and not question.answers
            for scanner in scan(QuestionParser(), "data.unanswerable")
            for question in chain(scanner.first_texts(seed), scanner.further_texts())
        )
        return {"data.unanswerable": unanswered}, []

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overlap >= (room := self.room - self._longest_question):
            raise InputError(
                f"data.overlap is {self.overlap}, but a window may hold only {room} tokens of its context",
                f"set data.overlap={room // 2}, or raise data.block_size",
            )

    @property
    def shard_settings(self) -> ShardSettings:
        return {
            "task": "qa",
            "tokenizer": self.spec.tokenizer.fingerprint,
            "special tokens": str([self.frame, self.pad_id]),
            "data.block_size": self.block_size,
            "data.overlap": self.overlap,
        }

    @property
    def remembered(self) -> dict[str, Any]:
        return {"data.overlap": self.overlap, "data.unanswerable": self.unanswerable}

    def record_parser(self, answered: bool) -> QuestionParser:
        return QuestionParser(answered)

    def encode(self, texts: Sequence[Any]) -> Shard:
        counts, windows, files, kept, sizes = Counts(), [], [], [], []
        for question, (asked, context, offsets) in zip(texts, self._tokenized(texts), strict=True):
            found = locate(question.content, question.answers)
            answer = tokens_over(offsets, found[0]) if found else range(0)
            own = self._windows(question, asked, context, offsets, answer)
            if question.answers and not answer and not isinstance(own, BadText):
                why = _why_misplaced(question)
                if self.version >= 2:
                    why += "; it is not trained on, but an evaluation scores it"
                    windows += [each._replace(span=(_NO_TARGET, _NO_TARGET)) for each in own]
                    files += [[question.file]] * len(own)
                own = question.rejected(MISPLACED, why)
            if isinstance(own, BadText):
                counts.reject_bad(own)
                continue
            counts.note(REPAIRED, bool(found and found[1]))
            counts.note(UNCOVERED, bool(answer) and all(each.span == (_NO_ANSWER,) * 2 for each in own))
            windows += own
            files += [[question.file]] * len(own)
            kept.append(question)
            sizes.append((len(asked) + len(context) + self.frame.size, len(asked) - own[0].first))
        counts.keep_whole(kept, *np.array(sizes, np.int64).reshape(-1, 2).T)
        return shard_of(self._blocks(windows), files, counts)

    def eval_only_rows(self, blocks: Arrays) -> list[int]:
        return np.flatnonzero(blocks["spans"][:, 0] == _NO_TARGET).tolist()

    def count_targets(self, blocks: Arrays) -> Any:
        return (blocks["spans"][:, 0] != _NO_TARGET).astype(np.int64)

    def model_config(self, dropout: float | None = None) -> Any:
        config = super().model_config(dropout)
        config.num_labels = 2  # a start and an end, whatever the model classified before
        return config

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        places = np.arange(width := width_of(blocks, multiple))
        first = blocks["firsts"] + len(self.frame.before) + len(self.frame.between)
        context = (places >= first[:, None]) & (places < (blocks["lengths"] - len(self.frame.after))[:, None])
        return {
            **super().collate(blocks, multiple),
            "context": context,
            "spans": np.minimum(blocks["spans"], width - 1),
        }

    def forward(self, model: PreTrainedModel, loss_fn: LossFn, inputs: Tensors) -> Tensors:
        found = self.run(model, inputs)
        # Padding takes no share of the softmax, or the loss would depend on the block's neighbours.
        logits = torch.stack([found.start_logits, found.end_logits], dim=2).float()
        logits = logits.masked_fill(inputs["attention_mask"][..., None] == 0, -torch.inf)
        spans = inputs["spans"]
        loss = -logits.log_softmax(dim=1).gather(1, spans.clamp(min=0)[:, None]).mean(dim=(1, 2))
        loss = loss.masked_fill(spans[:, 0] == _NO_TARGET, 0)
        return {"loss": loss} | ({} if torch.is_grad_enabled() else _best_spans(logits, inputs["context"]))

    def metric(self) -> Metric:
        return SquadMetric(
            lambda blocks, outputs: (
                (self._answer(blocks, outputs, rows).text, json.loads(blocks["notes"][rows[0]])["answers"])
                for rows in records_in(blocks)
            )
        )

    def predict(
        self, model: PreTrainedModel, examples: Sequence[Any], outputs: Outputs, tokens: int
    ) -> Iterator[Prediction | BadText]:
        tokenized = self._tokenized(examples)
        each_own = [self._windows(one, *ids, range(0)) for one, ids in zip(examples, tokenized, strict=True)]
        windows = [window for own in each_own if not isinstance(own, BadText) for window in own]
        blocks = self._blocks(windows)
        found, records = outputs(blocks) if windows else {}, iter(records_in(blocks))
        for question, own, (asked, *_) in zip(examples, each_own, tokenized, strict=True):
            if isinstance(own, BadText):
                yield own
            else:
                values = (
                    question.question,
                    *self._answer(blocks, found, next(records)),
                    len(asked) > own[0].first,
                )
                yield dict(zip(self.columns, values, strict=True))

    def prompts(self, blocks: Arrays | None) -> list[str]:
        """A prompt is a single window, so it must be one that holds the answer, if there is any."""
        if blocks is None:
            return []
        rows = [max(rows, key=lambda row: blocks["spans"][row, 1]) for rows in records_in(blocks)]
        return super().prompts({name: each[rows] for name, each in blocks.items()})

    def record_of(self, block: Arrays) -> dict[str, Any]:
        note = json.loads(block["notes"].item())
        return {"question": note["question"], "context": note["text"], "answers": note["answers"]}

    def describe_block(self, block: Arrays) -> dict[str, Any]:
        start, end = block["spans"].tolist()
        taught = self.spec.tokenizer.decode(block["tokens"][start : end + 1].tolist()).strip()
        return {"span": [start, end], "answer": taught if end > _NO_ANSWER else None}

    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str:
        record = record_in(prompt) or dict(zip(("question", "context"), prompt.split("\n", 1), strict=False))
        known = bool(record.keys() & {"answers", "answer"})
        question = self.example(record, self.record_parser(answered=known))
        truth = " | ".join(dict.fromkeys(answer.text for answer in question.answers)) or "(no answer)"
        return side_by_side(
            context=question.content,
            question=question.question,
            predicted=self.predict_one(model, question)["answer"] or "(no answer)",
            truth=truth if known else None,
        )

    def _tokenized(self, questions: Sequence[Question]) -> list[tuple[list[int], list[int], NDArray[Any]]]:
        """The ids of each question and of its context, and where the latter lie."""
        distinct = list(dict.fromkeys(each.content for each in questions))
        contexts = {
            text: (found.ids, np.array(found.offsets, np.int64).reshape(-1, 2))
            for text, found in zip(distinct, self._tokenizer.encode_batch(distinct), strict=True)
        }
        asked = self._tokenizer.encode_batch([each.question for each in questions])
        return [(found.ids, *contexts[each.content]) for found, each in zip(asked, questions, strict=True)]

    def _windows(
        self, question: Question, asked: list[int], context: list[int], offsets: NDArray[Any], answer: range
    ) -> list[_Window] | BadText:
        if not (asked and context):
            return question.rejected(NO_TEXT, f"its {'context' if asked else 'question'} is empty")
        asked, windows = asked[: self._longest_question], list[_Window]()
        about = {
            "question": question.question,
            "answers": list(dict.fromkeys(each.text for each in question.answers)),
        }
        for part in windows_over(len(context), self.room - len(asked), self.overlap):
            row, own = (
                self.frame.around(asked, context[part.start : part.stop]),
                offsets[part.start : part.stop],
            )
            shift, start = self.frame.places(len(row), len(asked))[1].start - part.start, int(own.min())
            holds = bool(answer) and answer[0] in part and answer[-1] in part
            span = (answer[0] + shift, answer[-1] + shift) if holds else (_NO_ANSWER, _NO_ANSWER)
            note = json.dumps(
                about | {"start": start, "text": question.content[start : own.max()]}, ensure_ascii=False
            )
            if len(note) > _CHARACTERS_A_TOKEN * self.block_size:
                return question.rejected(OVER_LIMIT, f"one window of it has {len(note):,} characters")
            windows.append(_Window(row, len(asked), own - start, span, bool(windows), note.encode()))
        return windows

    def _blocks(self, windows: Sequence[_Window]) -> Arrays:
        starts, ends = ([each.offsets[:, side] for each in windows] for side in (0, 1))
        dtype = "<u2" if _CHARACTERS_A_TOKEN * self.block_size < 2**16 else "<u4"
        return {
            **self.rows([each.row for each in windows], [each.first for each in windows]),
            "spans": np.array([each.span for each in windows], "<i4").reshape(-1, 2),
            "starts": padded(starts, self.block_size, 0, dtype),
            "ends": padded(ends, self.block_size, 0, dtype),
            "continues": np.array([each.continues for each in windows], bool),
            "notes": np.array([each.note for each in windows], bytes),
        }

    def _answer(self, blocks: Arrays, outputs: Arrays, rows: range) -> _Found:
        """The best span of any of a question's windows, unless even the most hopeful sees no answer."""
        row = max(rows, key=lambda each: outputs["best"][each])
        doubt = min(rows, key=lambda each: outputs["none"][each])
        if self.unanswerable and outputs["none"][doubt] > outputs["best"][row]:
            return _Found("", None, _probability(outputs["none"][doubt], outputs["all"][doubt]))
        note = json.loads(blocks["notes"][row])
        shift = self.frame.places(int(blocks["lengths"][row]), int(blocks["firsts"][row]))[1].start
        start, end = (int(blocks[f"{side}s"][row, outputs[side][row] - shift]) for side in ("start", "end"))
        text = note["text"][start:end]
        score = _probability(outputs["best"][row], outputs["all"][row])
        return _Found(text.strip(), note["start"] + start + len(text) - len(text.lstrip()), score)

    @property
    def _longest_question(self) -> int:
        return min(_LONGEST_QUESTION, self.room // 2)

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        return locating_tokenizer(self.spec, "qa")


def _best_spans(logits: torch.Tensor, context: torch.Tensor) -> Tensors:
    """A span's worth is the logit of its start plus that of its end."""
    starts, ends = logits.masked_fill(~context[..., None], -torch.inf).unbind(dim=2)
    following = functional.pad(ends, (0, _LONGEST_ANSWER - 1), value=-torch.inf).unfold(1, _LONGEST_ANSWER, 1)
    best, place = (starts[..., None] + following).flatten(1).max(dim=1)
    return {
        "start": place // _LONGEST_ANSWER,
        "end": place // _LONGEST_ANSWER + place % _LONGEST_ANSWER,
        "best": best,
        "none": logits[:, _NO_ANSWER].sum(dim=1),
        "all": logits.logsumexp(dim=1).sum(dim=1),
    }


def _probability(worth: float, of_all: float) -> float:
    return float(np.exp(min(worth - of_all, 0)))  # rounding may put one span above the sum of all


def _why_misplaced(question: Question) -> str:
    text = question.answers[0].text.strip()
    times = question.content.count(text)
    where = (
        f"occurs {times} times in the context, but not at its answer_start"
        if times
        else "is not in the context"
    )
    return f'its answer "{text[:40]}" {where}'
