"""`eval`: scores a model on the evaluation set, on every block, or with lm-evaluation-harness."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

from transformers import GenerationConfig

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.resolved import SizedConfig
from lmstream.base.config.schema import Config
from lmstream.base.config.traits import Trait
from lmstream.base.errors import InputError
from lmstream.base.formats import to_json
from lmstream.base.imports import require_extra
from lmstream.data.corpora import Corpus
from lmstream.data.counts import Counts
from lmstream.data.report import warnings_for
from lmstream.data.scan import every_shard
from lmstream.engine.device.device import Device
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.model.side_files import with_stop_ids
from lmstream.engine.model.vocabulary import read_generation_settings
from lmstream.engine.sizing import device_settings
from lmstream.engine.tasks.build import build_task, resolve_task
from lmstream.engine.tasks.task import Task
from lmstream.run.console import Console
from lmstream.run.describe import describe_evaluation, table
from lmstream.run.describe_quiz import describe_answers, describe_quiz
from lmstream.run.journal import Journal
from lmstream.run.records import EvalRecord, Record, as_record
from lmstream.training.checkpoint.model_source import ModelSource, started_journal
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.mix import set_weights, weighted
from lmstream.training.evaluation.run_questions import RunQuestions, prompter_for
from lmstream.training.evaluation.standalone import (
    build_evaluator,
    config_for,
    config_to_score,
    load_engine,
    spec_for,
    without_discarded_eval,
)
from lmstream.training.start.data_pipeline import draw_evaluation_set, open_builder


def evaluate(model: str, settings: dotted.Settings, every_block: bool, console: Console) -> Record:
    """A model that has a quiz but no text to score gets a record without a loss."""
    source = ModelSource.find(model, console.warn)
    corpus = settings.get("data.train") or settings.get("data.eval")
    if not (source.run or corpus or settings.get("eval.quiz")):
        raise InputError(
            "data.eval is not set", "name the text to score, as in data.eval=valid.txt, or set eval.quiz"
        )
    if corpus and not source.run:
        settings = settings | {"data.train": corpus}
    silence_libraries(download_bars=console.is_terminal)
    spec = spec_for(source, settings, None if source.run else settings.get("model.tokenizer"))
    config = config_to_score(source, spec, settings, console)
    questions = RunQuestions.of(config, source.run, console)
    device = Device.choose(config.train.device, config.train.precision)
    is_auto = config.eval.blocks == "auto" or (
        source.run is not None
        and "eval.blocks" in Journal(source.run).automatic
        and settings.get("eval.blocks", "auto") == "auto"
    )
    config = dotted.with_changes(config, device_settings(config, device))
    setting = "data.eval" if config.data.eval else "data.train"
    sources = config.data.eval or config.data.train
    get_corpora = cache(partial(Corpus.find_all, setting, sources, console.progress, data=config.data))
    if not (source.run or corpus):
        evaluator = build_evaluator(build_task(config, spec), device, config, console)
        return {"kind": "eval", "step": source.step} | _replies(evaluator, questions, config, console)
    task, resolved = resolve_task(config, spec, [] if source.run else get_corpora(), console.progress)
    config = SizedConfig.of(config, resolved)
    get_evaluator = cache(partial(build_evaluator, task, device, config, console))
    result = _score(source, config, task, get_corpora, get_evaluator, every_block, is_auto, console)
    if not (result or questions.quiz):
        raise InputError("there is no block to score", "set data.eval to some text, and eval.blocks above 0")
    record = as_record(result) if result else {"kind": "eval", "step": source.step}
    return record | _replies(get_evaluator(), questions, config, console)


def describe_result(record: Record) -> str:
    figures = describe_evaluation(record) if "loss" in record else "\n".join(describe_quiz(record["quiz"]))
    return "\n\n".join(filter(None, [figures, describe_answers(record.get("answers", []))]))


def _replies(evaluator: Evaluator, questions: RunQuestions, config: Config, console: Console) -> Record:
    """The fields of an evaluation that are not about the evaluation set."""
    prompter = prompter_for(evaluator.engine.objective, config, console)
    record: Record = {"retain": questions.forgetting(evaluator, prompter)}
    if exam := questions.examine(evaluator.engine, prompter, console):
        record |= {"quiz": questions.figures(exam), "answers": exam.answers()}
    return record


def _score(
    source: ModelSource,
    config: SizedConfig,
    task: Task,
    get_corpora: Callable[[], list[Corpus]],
    evaluator: Callable[[], Evaluator],
    every_block: bool,
    is_auto: bool,
    console: Console,
) -> EvalRecord | None:
    """Returns None if there is no block to score."""
    weights = set_weights(Journal(source.run)) if source.run else {}
    if every_block and config.data.eval:
        corpora, counts = get_corpora(), []
        with ExitStack() as stack:
            sets = {}
            for corpus in corpora:
                builder = stack.enter_context(
                    open_builder(corpus, task.encoder, config.data, console.progress)
                )
                counts.append(Counts())
                arrays = (shard.arrays for shard in every_shard(builder, counts[-1]))
                sets[corpus.source.name] = (arrays, len(corpus.plan))
            result = weighted(evaluator().evaluate(sets, source.step), weights)
        for corpus, counted in zip(corpora, counts, strict=True):
            for warning in [*corpus.warnings(), *warnings_for(counted).values()]:
                console.warn(warning)
        return result
    if every_block:
        console.info(
            "the run uses no data.eval, so --all scores all the blocks that are held out of data.train"
        )
    if not (eval_set := _evaluation_set(source, config, task, get_corpora, is_auto, console).final()):
        return None
    result = weighted(evaluator().evaluate(eval_set.named(), source.step), weights)
    return replace(result, covered=eval_set.covered)


def evaluate_tasks(
    model: str, settings: dotted.Settings, tasks: str, options: dict[str, Any], console: Console
) -> Record:
    """`options` are the other fields of `Harness`."""
    require_extra("lm_eval", "harness", "--tasks")
    from lmstream.training.evaluation.harness import Harness

    if not (names := [name.strip() for name in tasks.split(",") if name.strip()]):
        raise InputError("--tasks is empty", "name some, as in --tasks hellaswag,arc_easy")
    harness, source = Harness(names, **options), ModelSource.find(model, console.warn)
    manager = harness.find_tasks()
    silence_libraries(download_bars=console.is_terminal)
    spec = spec_for(source, settings)
    config = config_for(source, spec, settings)
    if not (task := build_task(config, spec)).objective.stop_ids:
        raise InputError(f"--tasks is for models that generate text, not task={config.task}", "leave it out")
    engine = load_engine(task, Device.choose(config.train.device, "fp32"), config, console.warn)
    engine.model.generation_config = _generation_config(task)
    scores = harness.score(engine, manager, config.eval.micro_batch or 1)
    used = {name: options[name] for name in ("limit", "fewshot", "chat_template")}
    record = {"kind": "tasks", "step": source.step, "tasks": scores, **used, "time": time.time()}
    if source.run:
        try:
            with source.run.benchmarks.open("a") as stream:
                stream.write(f"{to_json(record)}\n")
        except OSError as error:
            console.warn(f"the scores were not recorded in {source.run.benchmarks}: {error.strerror}")
    return record


def _generation_config(task: Task) -> GenerationConfig:
    """The settings that the model's export has. The harness relies on them to end each row of a batch."""
    files = with_stop_ids(task.spec.side_files, task.spec.config, task.objective.stop_ids)
    if settings := read_generation_settings(files):
        return GenerationConfig.from_dict(settings)
    return GenerationConfig.from_model_config(task.spec.config)


def describe_scores(record: Record) -> str:
    rows = (
        (task, "  ".join(f"{name} {phrases.decimal(value)}" for name, value in figures.items()))
        for task, figures in record["tasks"].items()
    )
    return table(*rows)


def _evaluation_set(
    source: ModelSource,
    config: SizedConfig,
    task: Task,
    get_corpora: Callable[[], list[Corpus]],
    is_auto: bool,
    console: Console,
) -> EvaluationSet:
    """Reads the run's stored evaluation set, or draws one if there is no run or the settings differ."""
    keys = {*dotted.keys_with(Trait.EVAL_SET), *([] if config.data.eval else ["data.train"])}
    own = source.run and without_discarded_eval(source, started_journal(source.run).config)
    changed = own and keys & dotted.differences(own, config).keys()
    if source.run and not changed:
        blocks = EvaluationSet.read(source.run.evaluation_set)
    else:
        blocks = draw_evaluation_set(get_corpora(), task.encoder, config, console.progress, is_auto)
        warnings = list(blocks.warnings)
        if not config.data.eval:  # a set drawn from data.eval already has the corpus's warnings
            warnings += [warning for corpus in get_corpora() for warning in corpus.warnings()]
        if changed and not config.data.eval:
            names = ", ".join(sorted(changed))
            warnings.append(f"with another {names}, these blocks may have been trained on")
        for warning in warnings:
            console.warn(warning)
    return blocks
