"""Classification and regression: one label or one number for a text, or for a pair of texts."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch.nn import functional

from lmstream.base import phrases
from lmstream.base.config.dotted import Settings
from lmstream.base.config.schema import DataSettings
from lmstream.base.errors import InputError
from lmstream.data.counts import EMPTY, Counts
from lmstream.data.portable import ShardSettings
from lmstream.data.shard import Arrays, Shard
from lmstream.data.texts.fields import as_number
from lmstream.data.texts.labelled import LabelledExample, LabelledParser
from lmstream.data.texts.records import BadText, Reason, Text
from lmstream.engine.device.device import Tensors
from lmstream.engine.model.loss import TokenLosses
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks.classify import labels as classify_labels
from lmstream.engine.tasks.classify.auto_labels import infer_labels
from lmstream.engine.tasks.classify.labels import REGRESSION, LabelIds, Labels, decimal_commas, labels_of_head
from lmstream.engine.tasks.classify.metrics import ClassificationMetric, RegressionMetric
from lmstream.engine.tasks.encoder import RecordEncoder
from lmstream.engine.tasks.heads import HeadObjective, HeadPresenter, RowLayout, without_unused_token_types
from lmstream.engine.tasks.objective import Metric
from lmstream.engine.tasks.packing import shard_of, whole_blocks
from lmstream.engine.tasks.presenter import Outputs, Prediction, record_in, side_by_side
from lmstream.engine.tasks.special_tokens import longest_first
from lmstream.engine.tasks.task import AutoValues, Scan, Task, TaskKind


@dataclass(frozen=True)
class ClassifyEncoder(RecordEncoder):
    """Gives each text or pair a block, with the id of its label or with its number."""

    layout: RowLayout
    parser: LabelledParser
    labels: Labels

    final_eval_scale = 16

    @property
    def shard_settings(self) -> ShardSettings:
        name = "classify pairs" if self.layout.is_pair else "classify"
        return {"task": name, **self.layout.shard_settings, "data.labels": json.dumps(self.labels)}

    def record_parser(self, answered: bool) -> LabelledParser:
        unlabelled = LabelledParser(self.parser.text_field, self.parser.pair_field, None)
        return self.parser if answered else unlabelled

    def encode(self, texts: Sequence[Any]) -> Shard:
        counts, kept, targets = Counts(), [], []
        respelt = decimal_commas({example.label for example in texts})
        for example in texts:
            if _is_empty(example):
                counts.reject(EMPTY, 1, len(example.content))
            elif (target := self._target(example.label, respelt.get(example.label))) is None:
                counts.reject_bad(example.rejected(Reason.UNKNOWN_LABEL, self._why_unknown(example.label)))
            else:
                kept.append(example)
                targets.append(target)
        blocks, lost = self.blocks_of(kept, targets)
        counts.count_records(kept, blocks["lengths"] + lost, lost)
        return shard_of(blocks, kept, whole_blocks(blocks, np.arange(len(kept))), counts)

    def blocks_of(
        self, examples: Sequence[LabelledExample], targets: Sequence[float]
    ) -> tuple[Arrays, NDArray[Any]]:
        """Returns a block for each example, and the number of tokens that each lost to truncation."""
        parts = [Text("", part) for each in examples for part in (each.content, each.pair or "")]
        ids, lengths = self.spec.tokenizer.encode(parts)
        split = np.split(ids, np.cumsum(lengths)[:-1]) if parts else []
        rows, firsts, lost = [], [], []
        for first, second in zip(split[::2], split[1::2], strict=True):
            one, other = longest_first(len(first), len(second), self.layout.room)
            row = self.layout.special.wrap(first[:one].tolist(), second[:other].tolist())
            rows.append(row or [self.layout.pad_id])
            firsts.append(one)
            lost.append(len(first) + len(second) - one - other)
        labels = np.array(targets, "<f4" if self.labels == REGRESSION else "<i4")
        return {**self.layout.pad_rows(rows, firsts), "labels": labels}, np.array(lost, np.int64)

    def _target(self, label: str, with_point: str | None = None) -> float | None:
        target = as_number(label) if self.labels == REGRESSION else self._id_of(label)
        return self._target(with_point) if target is None and with_point else target

    def _why_unknown(self, label: str) -> str:
        if self.labels == REGRESSION and classify_labels.may_be_thousands(label):
            readings = f"{label.replace(',', '.')} or {label.replace(',', '')}"
            return f'its label "{label}" may be {readings}; write it as one of those'
        if self.labels == REGRESSION:
            return f'its label "{phrases.excerpt(label)}" is not a number'
        return f'its label "{phrases.excerpt(label)}" is none of {phrases.listing(self.labels, 12)}'

    @cached_property
    def _id_of(self) -> LabelIds:
        return LabelIds(_output_names(self.labels))


@dataclass(frozen=True)
class ClassifyObjective(HeadObjective):
    """Trains a sequence classifier, or a regression head if `labels` is "regression"."""

    labels: Labels

    auto_class = transformers.AutoModelForSequenceClassification
    head_name = "ForSequenceClassification"
    eval_scale = 16

    @classmethod
    def settings_from_head(cls, spec: ModelSpec) -> Settings:
        return super().settings_from_head(spec) | {"data.labels": labels_of_head(spec.config)}

    def model_config(self, dropout: float | None = None) -> transformers.PreTrainedConfig:
        config = super().model_config(dropout)
        config.id2label = dict(enumerate(_output_names(self.labels)))
        config.label2id = {name: number for number, name in config.id2label.items()}
        config.problem_type = REGRESSION if self.labels == REGRESSION else "single_label_classification"
        return config

    def load(
        self, dropout: float | None = None, new_head: bool = False, merge: bool = True
    ) -> PreTrainedModel:
        model = super().load(dropout, new_head, merge)
        stored = [name for _, name in sorted(self.spec.config.id2label.items())]
        names = _output_names(self.labels)
        indices = [str(index) for index in range(len(stored))]
        by_index = names == indices and all(as_number(name) is None for name in stored)
        unnamed = stored[0] == "LABEL_0" or by_index
        if new_head and self.has_head(self.spec) and stored != names and not unnamed:
            _reset_last_layer(model)  # its shape may fit by chance, but it was trained on other labels
        return model

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        return {**super().collate(blocks, multiple), "labels": blocks["labels"]}

    def forward(self, model: PreTrainedModel, token_losses: TokenLosses, inputs: Tensors) -> Tensors:
        logits = self.call_model(model, inputs).logits.float()
        if self.labels == REGRESSION:
            return {"loss": (logits[:, 0] - inputs["labels"]).square(), "prediction": logits[:, 0]}
        score, prediction = logits.detach().softmax(dim=1).max(dim=1)
        loss = functional.cross_entropy(logits, inputs["labels"], reduction="none")
        return {"loss": loss, "prediction": prediction, "score": score}

    def metric(self) -> Metric:
        return RegressionMetric() if self.labels == REGRESSION else ClassificationMetric(self.labels)

    def typical_loss(self, blocks: Arrays) -> float:
        """For a regression, the loss of a new head, which predicts about 0."""
        return float(np.square(blocks["labels"], dtype=float).mean()) if self.labels == REGRESSION else 0.0


class ClassifyPresenter(HeadPresenter):
    """Shows labels by their names."""

    encoder: ClassifyEncoder

    @property
    def columns(self) -> tuple[str, ...]:
        pair, score = ["text_pair"] * self._is_pair, ["score"] * (self.encoder.labels != REGRESSION)
        return ("text", *pair, "label", *score, "truncated")

    def predict(
        self, model: PreTrainedModel, examples: Sequence[Any], outputs: Outputs, tokens: int
    ) -> Iterator[Prediction | BadText]:
        kept = [example for example in examples if not _is_empty(example)]
        blocks, lost = self.encoder.blocks_of(kept, [0] * len(kept))
        result, rows = outputs(blocks) if kept else {}, iter(range(len(kept)))
        for example in examples:
            if _is_empty(example):
                yield example.rejected(EMPTY, "its text is empty")
                continue
            row = next(rows)
            yield {
                "text": example.content,
                **({"text_pair": example.pair} if self._is_pair else {}),
                "label": self._label_of(result["prediction"][row]),
                **({"score": float(result["score"][row])} if "score" in result else {}),
                "truncated": bool(lost[row]),
            }

    def record_of(self, block: Arrays) -> dict[str, Any]:
        text, pair = self.encoder.layout.texts_of(block)
        return {"text": text, **({"text_pair": pair} if self._is_pair else {}), **self.describe_block(block)}

    def describe_block(self, block: Arrays) -> dict[str, Any]:
        return {"label": self._label_of(block["labels"])}

    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str:
        parts = prompt.split("\t", self._is_pair)
        record = record_in(prompt) or dict(zip(("text", "text_pair"), parts, strict=False))
        example = self.example(record, LabelledParser("text", "text_pair" if self._is_pair else None, None))
        result = self.predict_one(model, example)
        predicted = f"{result['label']} ({result['score']:.1%})" if "score" in result else result["label"]
        truth = record.get("label")
        return side_by_side(text=example.content, pair=example.pair, predicted=predicted, truth=truth)

    def _label_of(self, target: Any) -> str | float:
        labels = self.encoder.labels
        return float(f"{target:.7g}") if labels == REGRESSION else labels[int(target)]

    @property
    def _is_pair(self) -> bool:
        return self.encoder.layout.is_pair


def _build(spec: ModelSpec, block_size: int, data: DataSettings) -> Task:
    labels = labels_of_head(spec.config) if data.labels == "auto" else data.labels
    spec = without_unused_token_types(spec)
    parser = _parser_for(data)
    layout = RowLayout(spec, block_size, is_pair=parser.pair_field is not None)
    encoder = ClassifyEncoder(spec, block_size, layout, parser, labels)
    saved: Settings = {setting: field for field, setting in parser.columns.items()}
    objective = ClassifyObjective(spec, block_size, layout, saved, labels)
    return Task(encoder, objective, ClassifyPresenter(encoder, objective))


def _resolve_auto(spec: ModelSpec, data: DataSettings, seed: int, scan: Scan) -> AutoValues:
    if data.labels != "auto":
        return {}, []
    head = labels_of_head(spec.config) if ClassifyObjective.has_head(spec) else None
    labels, warnings = infer_labels(scan(_parser_for(data), "data.labels"), seed, head)
    return {"data.labels": labels}, warnings


CLASSIFY = TaskKind(_build, ClassifyObjective, _resolve_auto, default_block_size=512)


def _output_names(labels: Labels) -> list[str]:
    return ["LABEL_0"] if labels == REGRESSION else labels


def _is_empty(example: LabelledExample) -> bool:
    return not (example.content + (example.pair or "")).strip()


def _reset_last_layer(model: PreTrainedModel) -> None:
    name, layer = [each for each in model.named_modules() if isinstance(each[1], torch.nn.Linear)][-1]
    layer.reset_parameters()
    renewed = (f"{name}.{each}" for each, _ in layer.named_parameters())
    model.new_weights = sorted({*model.new_weights, *renewed})


def _parser_for(data: DataSettings) -> LabelledParser:
    fields = [field for field in (data.text_field, data.pair_field, data.label_field) if field is not None]
    if len(set(fields)) < len(fields):
        raise InputError(
            f"one field is named twice: {', '.join(fields)}",
            "give data.text_field, data.pair_field and data.label_field each a field of its own",
        )
    return LabelledParser(data.text_field, data.pair_field, data.label_field)
