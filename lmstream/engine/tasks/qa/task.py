"""Extractive question answering: each block is a question and one excerpt of its context."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from numpy.typing import NDArray
from torch.nn import functional

from lmstream.base import phrases
from lmstream.base.config.schema import DataSettings
from lmstream.base.errors import InputError
from lmstream.data.copies import GroupKeys
from lmstream.data.counts import MISPLACED, REPAIRED, UNCOVERED, Counts
from lmstream.data.portable import ShardSettings
from lmstream.data.shard import Arrays, Shard, all_tokens, record_ranges
from lmstream.data.texts.questions import Question, QuestionParser
from lmstream.data.texts.records import BadText, Reason
from lmstream.engine.device.device import Tensors
from lmstream.engine.model.loss import TokenLosses
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks.encoder import RecordEncoder
from lmstream.engine.tasks.heads import HeadObjective, HeadPresenter, RowLayout, without_unused_token_types
from lmstream.engine.tasks.objective import Metric
from lmstream.engine.tasks.packing import padded, shard_of, whole_blocks, width_of
from lmstream.engine.tasks.presenter import Outputs, Prediction, record_in, side_by_side
from lmstream.engine.tasks.qa.excerpts import excerpts_over, locate, tokens_over
from lmstream.engine.tasks.qa.metrics import SquadMetric
from lmstream.engine.tasks.special_tokens import offsets_tokenizer
from lmstream.engine.tasks.task import AutoValues, Scan, Task, TaskKind

_MAX_QUESTION, _MAX_ANSWER = 64, 30  # tokens, as for BERT (Devlin et al. 2019)
_CHARS_PER_TOKEN = 64  # limits an excerpt's note, as a shard pads all notes to the longest
_NO_ANSWER = 0  # the target position of an excerpt that does not hold the answer
_DEFAULT_OVERLAP = 128
_NO_TARGET = -1  # the target of every excerpt of a question whose answer cannot be located

_Tokens = tuple[list[int], list[int], NDArray[Any]]  # a question's ids, and its context's ids and offsets


class _Excerpt(NamedTuple):
    """One block before padding: a question and one excerpt of its context."""

    row: list[int]
    first: int  # the number of question tokens
    offsets: NDArray[Any]  # character offsets of the context tokens, within the excerpt's text
    span: tuple[int, int]
    continues: bool  # this is not the question's first excerpt
    note: bytes  # JSON with the question, its answers and the excerpt's text


class _Answer(NamedTuple):
    text: str
    start: int | None
    score: float


@dataclass(frozen=True)
class QAEncoder(RecordEncoder):
    """Gives a question a block for each excerpt of its context, with the answer's place in it."""

    layout: RowLayout
    overlap: int

    final_eval_scale = 16

    def __post_init__(self) -> None:
        if self.overlap >= (room := self.layout.room - self._max_question):
            raise InputError(
                f"data.overlap is {self.overlap}, but an excerpt may hold only {room} tokens of its context",
                f"set data.overlap={room // 2}, or raise data.block_size",
            )

    @property
    def shard_settings(self) -> ShardSettings:
        return {"task": "qa", **self.layout.shard_settings, "data.overlap": self.overlap}

    def record_parser(self, answered: bool) -> QuestionParser:
        return QuestionParser(answered)

    def encode(self, texts: Sequence[Any]) -> Shard:
        counts, excerpts, owners, kept, sizes = Counts(), [], [], [], []
        for number, (query, context, offsets) in enumerate(self.tokenized(texts)):
            question = texts[number]
            characters, repaired = locate(question.content, question.answers) or (None, False)
            answer = range(0) if characters is None else tokens_over(offsets, characters)
            group = self.excerpts_of(question, (query, context, offsets), answer)
            if question.answers and not answer and not isinstance(group, BadText):
                why = f"{_why_misplaced(question)}; it is not trained on, but an evaluation scores it"
                excerpts += [each._replace(span=(_NO_TARGET, _NO_TARGET)) for each in group]
                owners += [number] * len(group)
                group = question.rejected(MISPLACED, why)
            if isinstance(group, BadText):
                counts.reject_bad(group)
                continue
            counts.note(REPAIRED, repaired)
            counts.note(UNCOVERED, bool(answer) and all(each.span == (_NO_ANSWER,) * 2 for each in group))
            excerpts += group
            owners += [number] * len(group)
            kept.append(question)
            sizes.append((len(query) + len(context) + self.layout.special.size, len(query) - group[0].first))
        counts.count_records(kept, *np.array(sizes, np.int64).reshape(-1, 2).T)
        blocks = self.blocks_of(excerpts)
        return shard_of(blocks, texts, whole_blocks(blocks, owners), counts)

    def eval_only_rows(self, blocks: Arrays) -> list[int]:
        return np.flatnonzero(blocks["spans"][:, 0] == _NO_TARGET).tolist()

    @property
    def group_keys(self) -> GroupKeys:
        return self._passage_keys

    def _passage_keys(self, blocks: Arrays) -> list[bytes]:
        """As much of each question's passage as its first excerpt holds, however long the question is."""
        tokens, ends = all_tokens(blocks), np.cumsum(blocks["lengths"])
        starts = ends - blocks["lengths"] + self.layout.second_offset + blocks["firsts"]
        longest = self.layout.room - self._max_question
        stops = np.minimum(starts + longest, ends - len(self.layout.special.after))
        return [tokens[starts[row] : stops[row]].tobytes() for row in np.flatnonzero(~blocks["continues"])]

    def tokenized(self, questions: Sequence[Question]) -> list[_Tokens]:
        distinct = list(dict.fromkeys(each.content for each in questions))
        contexts = {
            text: (encoded.ids, np.array(encoded.offsets, np.int64).reshape(-1, 2))
            for text, encoded in zip(distinct, self._tokenizer.encode_batch(distinct), strict=True)
        }
        queries = self._tokenizer.encode_batch([each.question for each in questions])
        return [(query.ids, *contexts[each.content]) for query, each in zip(queries, questions, strict=True)]

    def excerpts_of(
        self, question: Question, tokens: _Tokens, answer: range = range(0)
    ) -> list[_Excerpt] | BadText:
        query, context, offsets = tokens
        if not (query and context):
            return question.rejected(Reason.NO_TEXT, f"its {'context' if query else 'question'} is empty")
        query, excerpts = query[: self._max_question], list[_Excerpt]()
        answers = list(dict.fromkeys(each.text for each in question.answers))
        about = {"question": question.question, "answers": answers}
        for part in excerpts_over(len(context), self.layout.room - len(query), self.overlap):
            row = self.layout.special.wrap(query, context[part.start : part.stop])
            part_offsets = offsets[part.start : part.stop]
            shift = self.layout.second_offset + len(query) - part.start
            holds = bool(answer) and answer[0] in part and answer[-1] in part
            span = (answer[0] + shift, answer[-1] + shift) if holds else (_NO_ANSWER, _NO_ANSWER)
            start = int(part_offsets.min())
            text = question.content[start : part_offsets.max()]
            note = json.dumps(about | {"start": start, "text": text}, ensure_ascii=False)
            if len(note) > _CHARS_PER_TOKEN * self.block_size:
                return question.rejected(Reason.OVER_LIMIT, f"one window of it has {len(note):,} characters")
            continues = bool(excerpts)
            excerpts.append(_Excerpt(row, len(query), part_offsets - start, span, continues, note.encode()))
        return excerpts

    def blocks_of(self, excerpts: Sequence[_Excerpt]) -> Arrays:
        starts, ends = ([each.offsets[:, side] for each in excerpts] for side in (0, 1))
        dtype = "<u2" if _CHARS_PER_TOKEN * self.block_size < 2**16 else "<u4"
        return {
            **self.layout.pad_rows([each.row for each in excerpts], [each.first for each in excerpts]),
            "spans": np.array([each.span for each in excerpts], "<i4").reshape(-1, 2),
            "starts": padded(starts, self.block_size, 0, dtype),
            "ends": padded(ends, self.block_size, 0, dtype),
            "continues": np.array([each.continues for each in excerpts], bool),
            "notes": np.array([each.note for each in excerpts], bytes),
        }

    @property
    def _max_question(self) -> int:
        return min(_MAX_QUESTION, self.layout.room // 2)

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        return offsets_tokenizer(self.spec, "qa")


@dataclass(frozen=True)
class QAObjective(HeadObjective):
    """Trains a model to find the start and end of an answer, as in SQuAD."""

    unanswerable: bool  # "no answer" may be predicted

    auto_class = transformers.AutoModelForQuestionAnswering
    head_name = "ForQuestionAnswering"
    eval_scale = 4

    def model_config(self, dropout: float | None = None) -> transformers.PreTrainedConfig:
        config = super().model_config(dropout)
        config.num_labels = 2  # a start and an end, whatever the model classified before
        return config

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        columns = np.arange(width := width_of(blocks, multiple))
        start = blocks["firsts"] + self.layout.second_offset
        stop = blocks["lengths"] - len(self.layout.special.after)
        context = (columns >= start[:, None]) & (columns < stop[:, None])
        spans = np.minimum(blocks["spans"], width - 1)
        return {**super().collate(blocks, multiple), "context": context, "spans": spans}

    def forward(self, model: PreTrainedModel, token_losses: TokenLosses, inputs: Tensors) -> Tensors:
        output = self.call_model(model, inputs)
        # Mask padding out of the softmax, or a block's loss would depend on the others in its batch.
        logits = torch.stack([output.start_logits, output.end_logits], dim=2).float()
        logits = logits.masked_fill(inputs["attention_mask"][..., None] == 0, -torch.inf)
        spans = inputs["spans"]
        loss = -logits.log_softmax(dim=1).gather(1, spans.clamp(min=0)[:, None]).mean(dim=(1, 2))
        loss = loss.masked_fill(spans[:, 0] == _NO_TARGET, 0)
        return {"loss": loss} | ({} if torch.is_grad_enabled() else _best_spans(logits, inputs["context"]))

    def count_targets(self, blocks: Arrays) -> NDArray[np.int64]:
        return np.asarray(blocks["spans"][:, 0] != _NO_TARGET, np.int64)

    def metric(self) -> Metric:
        return SquadMetric(lambda blocks, outputs, rows: self.answer(blocks, outputs, rows).text)

    def model_inputs(self, blocks: Arrays) -> Arrays:
        inputs = dict(self.collate(blocks))
        # transformers leaves a position past the end out of the loss.
        spans, width = inputs.pop("spans"), inputs.pop("context").shape[1]
        spans = np.where(spans == _NO_TARGET, width, spans)
        return inputs | {"start_positions": spans[:, 0], "end_positions": spans[:, 1]}

    def answer(self, blocks: Arrays, outputs: Arrays, rows: range) -> _Answer:
        """Returns the best span in a question's excerpts, or no answer if that scores higher in every one."""
        row = max(rows, key=lambda each: outputs["best"][each])
        null_row = min(rows, key=lambda each: outputs["none"][each])
        if self.unanswerable and outputs["none"][null_row] > outputs["best"][row]:
            return _Answer("", None, _probability(outputs["none"][null_row], outputs["all"][null_row]))
        note = json.loads(blocks["notes"][row])
        shift = self.layout.second_offset + int(blocks["firsts"][row])
        start, end = (int(blocks[f"{side}s"][row, outputs[side][row] - shift]) for side in ("start", "end"))
        text = note["text"][start:end]
        score = _probability(outputs["best"][row], outputs["all"][row])
        return _Answer(text.strip(), note["start"] + start + len(text) - len(text.lstrip()), score)


class QAPresenter(HeadPresenter):
    """Shows answers as the text of their context."""

    encoder: QAEncoder
    objective: QAObjective

    columns = ("question", "answer", "answer_start", "score", "truncated")

    def predict(
        self, model: PreTrainedModel, examples: Sequence[Any], outputs: Outputs, tokens: int
    ) -> Iterator[Prediction | BadText]:
        tokenized = self.encoder.tokenized(examples)
        grouped = [self.encoder.excerpts_of(*each) for each in zip(examples, tokenized, strict=True)]
        excerpts = [excerpt for group in grouped if not isinstance(group, BadText) for excerpt in group]
        blocks = self.encoder.blocks_of(excerpts)
        results, records = outputs(blocks) if excerpts else {}, iter(record_ranges(blocks))
        for question, group, (query, *_) in zip(examples, grouped, tokenized, strict=True):
            if isinstance(group, BadText):
                yield group
            else:
                answer = self.objective.answer(blocks, results, next(records))
                values = (question.question, *answer, len(query) > group[0].first)
                yield dict(zip(self.columns, values, strict=True))

    def prompts(self, blocks: Arrays | None) -> list[str]:
        """Picks from each question the excerpt that holds its answer, as a prompt is a single excerpt."""
        if blocks is None:
            return []
        rows = [max(rows, key=lambda row: blocks["spans"][row, 1]) for rows in record_ranges(blocks)]
        return super().prompts({name: each[rows] for name, each in blocks.items()})

    def record_of(self, block: Arrays) -> dict[str, Any]:
        note = json.loads(block["notes"].item())
        return {"question": note["question"], "context": note["text"], "answers": note["answers"]}

    def describe_block(self, block: Arrays) -> dict[str, Any]:
        start, end = block["spans"].tolist()
        answer = self.spec.tokenizer.decode(block["tokens"][start : end + 1].tolist()).strip()
        return {"span": [start, end], "answer": answer if end > _NO_ANSWER else None}

    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str:
        record = record_in(prompt) or dict(zip(("question", "context"), prompt.split("\n", 1), strict=False))
        known = bool(record.keys() & {"answers", "answer"})
        question = self.example(record, self.encoder.record_parser(answered=known))
        truth = " | ".join(dict.fromkeys(answer.text for answer in question.answers)) or "(no answer)"
        return side_by_side(
            context=question.content,
            question=question.question,
            predicted=self.predict_one(model, question)["answer"] or "(no answer)",
            truth=truth if known else None,
        )


def _build(spec: ModelSpec, block_size: int, data: DataSettings) -> Task:
    overlap = min(_DEFAULT_OVERLAP, block_size // 3) if data.overlap is None else data.overlap
    spec = without_unused_token_types(spec)
    layout = RowLayout(spec, block_size, is_pair=True)
    encoder = QAEncoder(spec, block_size, layout, overlap)
    saved = {"data.overlap": overlap, "data.unanswerable": data.unanswerable is True}
    objective = QAObjective(spec, block_size, layout, saved, unanswerable=data.unanswerable is True)
    return Task(encoder, objective, QAPresenter(encoder, objective))


def _resolve_auto(spec: ModelSpec, data: DataSettings, seed: int, scan: Scan) -> AutoValues:
    if data.unanswerable != "auto":
        return {}, []
    unanswered = any(
        isinstance(question, Question) and not question.answers
        for scanner in scan(QuestionParser(), "data.unanswerable")
        for question in chain(scanner.first_texts(seed), scanner.remaining_texts())
    )
    return {"data.unanswerable": unanswered}, []


QA = TaskKind(_build, QAObjective, _resolve_auto, default_block_size=384)


def _best_spans(logits: torch.Tensor, context: torch.Tensor) -> Tensors:
    """Finds each block's best answer span. A span's score is its start logit plus its end logit."""
    starts, ends = logits.masked_fill(~context[..., None], -torch.inf).unbind(dim=2)
    following = functional.pad(ends, (0, _MAX_ANSWER - 1), value=-torch.inf).unfold(1, _MAX_ANSWER, 1)
    best, index = (starts[..., None] + following).flatten(1).max(dim=1)
    return {
        "start": index // _MAX_ANSWER,
        "end": index // _MAX_ANSWER + index % _MAX_ANSWER,
        "best": best,
        "none": logits[:, _NO_ANSWER].sum(dim=1),
        "all": logits.logsumexp(dim=1).sum(dim=1),
    }


def _probability(score: float, log_total: float) -> float:
    return float(np.exp(min(score - log_total, 0)))  # rounding may put one span above the sum of all


def _why_misplaced(question: Question) -> str:
    text = question.answers[0].text.strip()
    times = question.content.count(text)
    shown = phrases.excerpt(text)
    if not times:
        return f'its answer "{shown}" is not in the context'
    return f'its answer "{shown}" occurs {times} times in the context, but not at its answer_start'
