"""`predict`: writes a label, an answer or a reply for each record of a file, in the file's order."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from lmstream.base import phrases
from lmstream.base.config import dotted, values
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.data.corpora import Corpus
from lmstream.data.counts import Counts
from lmstream.data.files.not_text import mark_as_output
from lmstream.data.formats.reader import PieceReader
from lmstream.data.report import check_bad_share, problems_of, warnings_for
from lmstream.data.texts.records import BadText, Example, ReadOptions, Reason
from lmstream.engine.device.device import Device
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.tasks.build import build_task, settings_of_model
from lmstream.engine.tasks.presenter import Prediction, Predictor
from lmstream.engine.tasks.task import Task
from lmstream.run.console import Console
from lmstream.run.describe_quiz import describe_quiz
from lmstream.run.records import Record
from lmstream.run.rows import choose_format, writing_rows
from lmstream.training.checkpoint.model_source import ModelSource
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.quiz.questions import is_only_a_quiz, read_quiz
from lmstream.training.evaluation.run_questions import RunQuestions, prompter_for
from lmstream.training.evaluation.standalone import build_evaluator, config_for, load_engine, spec_for

_BATCH_RECORDS = 256
_QUIZ_COLUMNS = ("id", "question", "answer", "references", "correct", "mentioned", "ended")


def predict(
    model: str,
    file: str,
    settings: dotted.Settings,
    to: Path | None,
    form: str | None,
    tokens: int,
    console: Console,
    as_json: bool = False,
) -> Record | None:
    """Returns the score and the answers if the file is a quiz. With `as_json` it prints no rows."""
    form, [corpus] = choose_format(to, form), Corpus.find_all("FILE", _location(file), console.progress)
    if to and str(to.expanduser().resolve()) in corpus.real_paths:
        raise InputError(f"{to} is a file that is being read", "give --to another name")
    if to and to.expanduser().exists():
        raise InputError(f"{to} exists already", "give --to a new name, or remove the file first")
    source = ModelSource.find(model, console.warn)
    silence_libraries(download_bars=console.is_terminal)
    spec = spec_for(source, settings)
    is_chat = spec.tokenizer.pretrained.chat_template and not (source.run or settings_of_model(spec))
    # Default to fp32, so that the predictions equal those of plain `transformers`.
    defaults = {"train.precision": "fp32"} | ({"task": "chat"} if is_chat else {})
    config = config_for(source, spec, defaults | settings)
    task = build_task(config, spec)
    if task.objective.stop_ids and (as_json or _is_quiz(file, corpus, config, "eval.quiz" in settings)):
        report = _answer_quiz(corpus, source, task, config, console)
        if to or not as_json:
            _write_answers(report["answers"], to, form)
        console.info("\n".join(describe_quiz(report["quiz"])))
        return report
    if as_json:
        raise InputError(f"--json scores a quiz, which task={config.task} cannot take", "leave it out")
    if not isinstance(presenter := task.presenter, Predictor):
        raise InputError(
            f"{model} is a {config.task} language model, which has nothing to predict",
            "name a model for task=classify, qa or chat; `lmstream sample` continues a text",
            "or, if the file is a quiz, name it as eval.quiz=FILE",
        )
    device = Device.choose(config.train.device, config.train.precision)
    predictor = _RowPredictor(presenter, build_evaluator(task, device, config, console), tokens, console)
    parser = presenter.encoder.record_parser(answered=False)
    options = replace(task.encoder.read_options(config.data), parser=parser)
    with writing_rows(to, form, ["id", *presenter.columns, "error"]) as write:
        for row in predictor.rows(corpus, options):
            write(row)
        predictor.check(corpus, config.data.max_bad_fraction)
    if to:
        mark_as_output(to.expanduser().resolve())
    for warning in [*corpus.warnings(), *warnings_for(predictor.counts).values()]:
        console.warn(warning)
    predictions = phrases.count(predictor.counts.texts, "prediction")
    truncated = f", {predictor.truncated:,} of them truncated" if predictor.truncated else ""
    console.info(f"{predictions}{f' in {to}' if to else ''}{truncated}")
    return None


def _is_quiz(file: str, corpus: Corpus, config: Config, is_quiz_given: bool) -> bool:
    """A file that task=chat can read gets plain replies, unless the user names it as eval.quiz."""
    if is_quiz_given and config.eval.quiz == os.path.abspath(os.path.expanduser(file)):
        return True
    return (config.task != "chat" or config.data.text_field == "text") and is_only_a_quiz(corpus)


def _write_answers(answers: list[Record], to: Path | None, form: str) -> None:
    with writing_rows(to, form, _QUIZ_COLUMNS) as write:
        for answer in answers:
            write(answer | {"references": " | ".join(answer["references"])} if form == "csv" else answer)
    if to:
        mark_as_output(to.expanduser().resolve())


def _answer_quiz(corpus: Corpus, source: ModelSource, task: Task, config: Config, console: Console) -> Record:
    without_quiz = dotted.with_changes(config, {"eval.quiz": None})
    questions = replace(
        RunQuestions.of(without_quiz, source.run, console), quiz=read_quiz(corpus, console.warn)
    )
    device = Device.choose(config.train.device, config.train.precision)
    engine = load_engine(task, device, config, console.warn)
    exam = questions.examine(engine, prompter_for(task.objective, config, console), console)
    assert exam
    ids = ({} if each.id is None else {"id": each.id} for each in questions.quiz)
    answers = [known | asdict(answer) for known, answer in zip(ids, exam.quiz, strict=True)]
    return {"quiz": questions.figures(exam), "answers": answers}


@dataclass
class _RowPredictor:
    """Predicts for a corpus's records in batches, and counts the records that it could not read."""

    presenter: Predictor
    evaluator: Evaluator
    tokens: int
    console: Console
    counts: Counts = field(default_factory=Counts)
    truncated: int = 0

    def rows(self, corpus: Corpus, options: ReadOptions) -> Iterator[Prediction]:
        """Yields a row for each record. An unreadable record gets an error row, so that the two line up."""
        plan = corpus.plan
        reader = PieceReader(corpus.root, options, plan.piece_bytes, self.console.progress)
        for index in range(len(plan)):
            records = reader.records(plan.piece(index))
            if not self.counts.texts and not any(isinstance(each, Example) for each in records):
                self._fail_early(corpus, [each for each in records if isinstance(each, BadText)])
            remaining, done = iter(records), 0
            while batch := list(islice(remaining, _BATCH_RECORDS)):
                for row in self._rows_of(batch):
                    self.console.progress("predicting", (index + done / len(records)) / len(plan))
                    done += 1
                    yield row

    def check(self, corpus: Corpus, max_bad_fraction: float) -> None:
        if not self.counts.texts:
            problems = problems_of(self.counts) or ["add some"]
            raise InputError(f"{corpus.place} has no record to predict for", *problems)
        self.counts = self.counts.trimmed()
        check_bad_share(corpus.place, self.counts, max_bad_fraction)

    def _rows_of(self, records: list[Any]) -> Iterator[Prediction]:
        examples = [each for each in records if isinstance(each, Example)]
        predictions = self.presenter.predict(
            self.evaluator.engine.model,
            examples,
            lambda blocks: self.evaluator.outputs(blocks, lambda _: None),
            self.tokens,
        )
        for record in records:
            result = next(predictions) if isinstance(record, Example) else record
            id_column = {"id": record.id} if isinstance(record, Example) and record.id is not None else {}
            if isinstance(result, dict):
                self.counts.texts += 1
                self.counts.text_bytes += len(record.content)
                self.truncated += result["truncated"]
                yield id_column | result
            elif isinstance(result, BadText):
                self.counts.reject_bad(result)
                if result.reason not in Reason.NOT_RECORDS:
                    yield id_column | {"error": result.problem}

    def _fail_early(self, corpus: Corpus, bad: list[BadText]) -> None:
        """Raises with the records' problems, so a wrong field costs no full pass and no flood of rows."""
        counts = Counts()
        for each in bad:
            counts.reject_bad(each)
        if problems := problems_of(counts) or counts.binaries[:5]:
            raise InputError(f"{corpus.place} begins with no readable record", *problems)


def _location(file: str) -> str:
    """Reads FILE like a corpus setting, so that a password in its URL is kept secret too."""
    try:
        return str(dotted.build(dotted.PLACEHOLDERS | {"data.train": values.location(file)}).data.train)
    except ValueError as error:
        raise InputError(f"FILE cannot be {dotted.shown(file)}", f"give {error}") from None
