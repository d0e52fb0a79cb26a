"""Writes an export's model card. It holds no path, credential or text of the corpus."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import yaml

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.shareable import shareable_settings
from lmstream.base.formats import RUN_FORMAT, read_document
from lmstream.base.run_directory import RunDirectory
from lmstream.engine.model.dequantize import DEQUANTIZED_FROM
from lmstream.run.describe_quiz import out_of
from lmstream.run.journal import Journal
from lmstream.run.records import Record, RecordFile, on_first_set
from lmstream.run.status import Status
from lmstream.training.export.adapter import loading_advice
from lmstream.training.export.base_model import BaseModel
from lmstream.training.export.loss_picture import draw_losses

_PICTURE = "loss.png"
_PIPELINES = {"masked": "fill-mask", "classify": "text-classification", "qa": "question-answering"}
_FIGURES = ("loss", "perplexity", "bits_per_byte", "accuracy", "f1", "exact_match", "pearson")
_REPLY_FIGURES = {"correct": "correct answers", "ended": "replies that end"}
_ALWAYS_SHOWN = ("task", "train.lr", "train.batch_size", "train.schedule", "train.optimizer")
_LIBRARIES = {"hf": "transformers", "adapter": "peft", "gguf": "gguf"}


@dataclass(frozen=True)
class ModelCard:
    """The README.md of the model that a run had at `step`."""

    run: RunDirectory
    status: Status
    step: int
    name: str
    form: str = "hf"
    base: BaseModel | None = None  # left out: the run's own
    averaged: Sequence[int] = ()  # the steps whose weights it is the mean of
    score: Record | None = None  # the evaluation of the exported files themselves

    def write(self, folder: Path) -> None:
        journal = Journal(self.run)
        base, metrics = self.base or BaseModel.of(journal), RecordFile(self.run.metrics)
        evaluations = [each for each in metrics.of_kind("eval") if each["step"] <= self.step]
        steps = [each for each in metrics.spread(self.step) if each["kind"] == "train"]
        licence, task = base.licence(), journal.config.task
        header = {
            "library_name": _LIBRARIES[self.form],
            "pipeline_tag": _PIPELINES.get(task, "text-generation"),
        }
        header |= {"license": licence} if licence else {}
        header |= {} if base.is_local else {"base_model": base.name}
        sections = [
            f"---\n{yaml.safe_dump(header | {'tags': ['lmstream']})}---",
            f"# {_literal(self.name)}",
            self._introduction(journal, base, licence),
            *_dequantizing(folder),
            *_stretching(journal.config.model.context, folder),
            *self._earlier_step(),
            *self._averaging(),
            *self._corpus(journal),
            *_evaluation(evaluations, self.score),
            *_replies(evaluations),
            *self._benchmarks(),
            *(
                [f"## Loss\n\n![Loss by step]({_PICTURE})"]
                if draw_losses(steps, evaluations, folder / _PICTURE)
                else []
            ),
            *self._settings(journal),
        ]
        (folder / "README.md").write_text("\n\n".join(sections) + "\n", "utf-8")

    def _introduction(self, journal: Journal, base: BaseModel, licence: str | None) -> str:
        origin = (
            "a local model"
            if base.is_local
            else f"[{_literal(base.name)}](https://huggingface.co/{base.name})"
        )
        origin += f", at revision `{base.revision}`" if base.revision else ""
        kind = "A LoRA adapter for" if self.form == "adapter" else "A fine-tune of"
        kind = (
            "A model trained from scratch, with the architecture of"
            if journal.config.model.from_scratch
            else kind
        )
        terms = (
            f"The base model's licence is {_literal(licence)}"
            if licence
            else "The base model's licence is not known here"
        )
        return f"{kind} {origin}, made in {phrases.count(self.step, 'step')} with lmstream. {terms}."

    def _earlier_step(self) -> list[str]:
        if self.averaged or self.step >= self.status.step:
            return []
        return [f"These are the weights of step {self.step:,}. The run went on to step {self.status.step:,}."]

    def _averaging(self) -> list[str]:
        steps = "; ".join(f"{step:,}" for step in self.averaged)
        note = "A score at a step is that of a single checkpoint, not of the average."
        return [f"Its weights are the average of those at these steps: {steps}. {note}"] if steps else []

    def _corpus(self, journal: Journal) -> list[str]:
        sources, status = read_document(self.run.plan, RUN_FORMAT)["data.train"], self.status
        sizes = {(number, name): size for number, each in enumerate(sources) for name, size in each["files"]}
        for event in journal.file_changes(journal.plan):
            sizes |= {(event.source, name): size + skipped for name, size, *_, skipped in event.added}
        records = (record for record, _ in RecordFile(self.run.metrics).backwards())
        last = next((each for each in records if each["kind"] == "train" and each["step"] <= self.step), None)
        rows = [("files", f"{len(sizes):,}"), ("size", phrases.size(sum(sizes.values())))]
        if status.kept_texts is not None:
            rows += [
                ("texts read and kept", f"{status.kept_texts:,}"),
                ("texts rejected", f"{status.rejected_texts:,}"),
            ]
        if last:
            rows += [("tokens trained on", f"{last['tokens']:,}"), ("epochs", f"{last['epoch']:.3g}")]
        return ["## Training data", _table(["", "count"], rows)]

    def _benchmarks(self) -> list[str]:
        records = (
            each for each in RecordFile(self.run.benchmarks).of_kind("tasks") if each["step"] == self.step
        )
        scores = {
            f"{task}{_options(each)}": figures for each in records for task, figures in each["tasks"].items()
        }
        rows = [
            (_literal(task), _literal(name), phrases.decimal(value))
            for task, figures in scores.items()
            for name, value in figures.items()
        ]
        return ["## lm-evaluation-harness", _table(["task", "metric", "score"], rows)] if rows else []

    def _settings(self, journal: Journal) -> list[str]:
        config = journal.config_after(max(0, self.step - 1))
        defaults = dotted.settings_of(dotted.build(dotted.PLACEHOLDERS))
        rows = [
            (f"`{key}`", f"`{dotted.shown(value)}`")
            for key, value in shareable_settings(config).items()
            if key in _ALWAYS_SHOWN or value != defaults[key]
        ]
        note = "Other settings had their defaults. Paths and texts are left out."
        return ["## Settings", _table(["setting", "value"], rows), note]


def _dequantizing(folder: Path) -> list[str]:
    config = folder / "config.json"
    published_in = config.exists() and json.loads(config.read_bytes()).get(DEQUANTIZED_FROM)
    if not published_in:
        return []
    return [f"The base model was dequantized from {_literal(published_in)}. These weights are not quantized."]


def _stretching(context: int | None, folder: Path) -> list[str]:
    notes = [f"Its positions were stretched to {context:,} tokens."] if context else []
    return [*notes, f"**Note:** {advice}."] if (advice := loading_advice(folder)) else notes


def _options(record: Record) -> str:
    """What makes a score differ from the task's usual one."""
    options = [
        record["limit"] and f"only {phrases.count(record['limit'], 'example')}",
        record["fewshot"] is not None and f"{record['fewshot']}-shot",
        record["chat_template"] and "with the chat template",
    ]
    return "".join(f", {each}" for each in options if each)


def _evaluation(evaluations: Sequence[Record], score: Record | None) -> list[str]:
    shown = list({each["step"]: each for each in (*evaluations[:1], *evaluations[-1:])}.values())
    titles = [f"at step {each['step']:,}" if each["step"] else "before training" for each in shown]
    widest = score or next((each for each in shown[-1:] if each.get("first_set")), None)
    shown = list(map(on_first_set, shown))
    if widest:
        shown.append(widest)
        titles.append("these files" if score else titles[-1])
    if not shown:
        return []
    rows = [
        [name.replace("_", " "), *(phrases.decimal(each.get(name)) for each in shown)]
        for name in _FIGURES
        if shown[-1].get(name) is not None
    ]
    size = _describe_blocks(shown[-1])
    size += "" if score else " These figures are from training: the exported files were not scored."
    return ["## Evaluation", size, _table(["", *titles], rows)]


def _replies(evaluations: Sequence[Record]) -> list[str]:
    """Only the counts: the questions of a quiz are the user's text."""
    last = next((each for each in reversed(evaluations) if each.get("quiz")), None)
    if not last:
        return []
    quiz, rows = last["quiz"], []
    parts = {
        "everyday questions": quiz["everyday"],
        "quiz": quiz["total"] and quiz,
        "its sample": quiz["sample"],
    }
    for (title, part), (name, words) in product(parts.items(), _REPLY_FIGURES.items()):
        if part and part[name] is not None:
            before = "-" if part[f"base_{name}"] is None else out_of(part, f"base_{name}")
            rows.append([f"{title}: {words}", before, out_of(part, name)])
    return ["## Replies", _table(["", "before training", f"at step {last['step']:,}"], rows)]


def _describe_blocks(evaluation: Record) -> str:
    blocks = phrases.count(evaluation["blocks"], "block")
    if (covered := evaluation.get("covered") or 1) < 1:
        blocks += f", sampled from {min(covered, 0.99):.0%} of the data"
    if not evaluation.get("first_set"):
        return f"On the run's evaluation set of {blocks}."
    which = "the whole evaluation set" if evaluation["all_of_data_eval"] else "the run's last evaluation set"
    first = phrases.count(evaluation["first_set"]["blocks"], "block")
    return (
        f"The last column is on {which} of {blocks}. The others are on the {first} that the run began with."
    )


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows])


def _literal(text: str) -> str:
    """Escapes a name, so that it cannot become a link, an image or HTML."""
    return re.sub(r"[^\w ,./-]", lambda match: f"&#{ord(match[0])};", phrases.printable(text))
