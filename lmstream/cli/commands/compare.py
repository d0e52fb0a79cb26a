"""`compare`: scores several models on the same text, and gives each one's difference from the first."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from typing import Any

import rich.console
import rich.text
from rich.cells import set_cell_size

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.resolved import SizedConfig
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import DOCUMENTS, kinds_in
from lmstream.base.errors import InputError
from lmstream.base.key_scan import mask_keys
from lmstream.data.corpora import Corpus, describe_corpora
from lmstream.data.documents.scripts import find_words
from lmstream.data.passages import sample_each
from lmstream.data.shard import blocks_in
from lmstream.engine.device.device import Device
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.sizing import device_settings
from lmstream.engine.tasks.build import build_task, resolve_task
from lmstream.engine.tasks.causal import causal_task
from lmstream.engine.tasks.fim import in_reading_order
from lmstream.engine.tasks.presenter import evenly_spaced
from lmstream.engine.tasks.task import Task
from lmstream.run.console import Console
from lmstream.run.describe import aligned, without_empty_columns
from lmstream.run.describe_quiz import describe_verdict, labelled, out_of
from lmstream.run.differences import config_of, differing_settings, shown_differences
from lmstream.run.records import Record
from lmstream.training.checkpoint.model_source import ModelSource, started_journal
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.quiz.examiner import Exam, chance_of_difference
from lmstream.training.evaluation.run_questions import RunQuestions, prompter_for
from lmstream.training.evaluation.scores import Scores, describe_interval
from lmstream.training.evaluation.standalone import (
    build_evaluator,
    config_for,
    config_to_score,
    spec_for,
)
from lmstream.training.start.data_pipeline import draw_evaluation_set

_BYTES_A_TOKEN, _LEAST_BYTES = 4, 32_000
_PROMPTS, _PROMPT_WORDS, _PROMPT_LETTERS = 2, 8, 80
_NARROWEST_COLUMN = 24
_SIGNIFICANT = 0.05  # as for the 95% intervals


class _NoSharedTextError(InputError):
    """No text is known to be new to all the models."""


@dataclass(frozen=True)
class _Model:
    name: str  # as the user gave it
    source: ModelSource
    spec: ModelSpec


@dataclass(frozen=True)
class _Text:
    """What all models are scored on."""

    described: str | None  # None if they only take a quiz
    task_for: Callable[[_Model], Task]
    score: Callable[[Evaluator, str], dict[str, Scores]] | None  # by source
    prompts: list[str]


def compare(names: Sequence[str], settings: dotted.Settings, console: Console) -> dict[str, Any]:
    if len(names) < 2:
        raise InputError(
            "compare needs two models or more", "name them, as in lmstream compare runs/a runs/b"
        )
    silence_libraries(download_bars=console.is_terminal)
    sources = [ModelSource.find(name, console.warn) for name in names]
    models = [_Model(name, each, spec_for(each, settings)) for name, each in zip(names, sources, strict=True)]
    if "data.eval" not in settings and "data.train" in settings and not any(each.run for each in sources):
        settings = settings | {"data.eval": settings["data.train"]}
    elif "data.eval" not in settings and "data.train" in settings:
        console.warn("data.train does not choose the text that a run is scored on: name that with data.eval")
    # The first run among the models supplies the task, and the text unless the settings name one.
    leader = next((each for each in models if each.source.run), models[0])
    config = config_to_score(leader.source, leader.spec, settings, console)
    questions = RunQuestions.of(config, leader.source.run, console)
    if not (leader.source.run or config.data.eval or questions.quiz):
        raise InputError(
            "data.eval is not set", "name the text to score, as in data.eval=valid.txt, or set eval.quiz"
        )
    device = Device.choose(config.train.device, config.train.precision)
    config = SizedConfig.of(config, device_settings(config, device))
    text = _choose_text(models, leader, config, bool(questions.quiz), console)
    tasks, prompts = list(map(text.task_for, models)), config.sample.prompts or text.prompts
    prompts = [] if settings.get("sample.every") in ("off", False) else prompts
    results = []
    scores: list[dict[str, Scores]] = []
    differing = differing_settings([config_of(each.run, each.step) if each.run else None for each in sources])
    exams: list[Exam | None] = []
    for model, task, its_own in zip(models, tasks, differing, strict=True):
        own = config_for(
            model.source,
            model.spec,
            {key: value for key, value in settings.items() if key in ("eval.micro_batch", "model.chats")},
        )
        own = dotted.with_changes(own, device_settings(own, device))
        evaluator = build_evaluator(task, device, own, console)
        result: Record = {"name": model.name, "step": model.source.step, "settings": its_own}
        if text.score:
            scores.append(text.score(evaluator, f"scoring {model.name}"))
            result |= _figures(scores[-1], scores[0])
        show = partial(console.progress, f"sampling from {model.name}")
        samples = evaluator.engine.generate(prompts, config.sample.tokens, config.seed, show)
        result["samples"] = [*map(mask_keys, samples)]
        is_base = not model.source.run and model.source.name == config.model.name  # the run has probed it
        prompter = prompter_for(task.objective, config if is_base else own, console)
        result["retain"] = questions.forgetting(evaluator, prompter)
        exams.append(exam := questions.examine(evaluator.engine, prompter, console))
        result["quiz"] = exam and questions.figures(exam) | _against_first(exam, exams[0])
        results.append(result | {"answers": exam.answers() if exam else []})
        del evaluator
        gc.collect()
        device.empty_cache()
    return {
        "text": text.described,
        "bytes": sum(int(each.text_bytes.sum()) for each in scores[0].values()) if scores else 0,
        "observations": sum(len(each.nats) for each in scores[0].values()) if scores else 0,
        "prompts": [*map(mask_keys, prompts)],
        "models": results,
    }


def _figures(scores: dict[str, Scores], first: dict[str, Scores]) -> Record:
    """A model's score and its difference from the first model's: on all the text, and on each source."""

    def on(*sources: str) -> Record:
        own = Scores.join([scores[name] for name in sources])
        return own.figures() | own.difference_from(Scores.join([first[name] for name in sources]))

    return on(*scores) | {"sets": {name: on(name) for name in scores if len(scores) > 1}}


def _against_first(exam: Exam, first: Exam | None) -> Record:
    """How likely each difference from the first model is by chance alone."""
    if not first:
        return {"correct_p_value": None, "ended_p_value": None}
    pairs = list(zip(first.quiz or first.everyday, exam.quiz or exam.everyday, strict=True))
    correct = [(bool(one.correct), bool(other.correct)) for one, other in pairs]
    return {
        "correct_p_value": chance_of_difference(correct) if exam.quiz else None,
        "ended_p_value": chance_of_difference([(one.ended, other.ended) for one, other in pairs]),
    }


def _choose_text(
    models: Sequence[_Model], leader: _Model, config: SizedConfig, has_quiz: bool, console: Console
) -> _Text:
    try:
        if leader.source.run or config.data.eval:
            scored = kinds_in(config.task, config.data.eval or config.data.train)
            is_text = config.task == "causal" and scored == {DOCUMENTS}
            return (_passages if is_text else _blocks)(models, leader, config, console)
    except _NoSharedTextError as error:
        if not has_quiz:
            raise
        console.warn(f"only the quiz is scored: {phrases.first_line(error)}")
    return _Text(None, lambda model: causal_task(model.spec, model.spec.block_size(None), "pack"), None, [])


def _passages(models: Sequence[_Model], leader: _Model, config: SizedConfig, console: Console) -> _Text:
    """Running text is scored as passages, so the models may have different tokenizers."""
    wanted = leader.spec.block_size(config.data.block_size)
    block_size = min(wanted, *(each.spec.positions or wanted for each in models))
    if config.data.eval:
        corpora, warnings = _evaluation_corpora(config, console), list[str]()
        size = max(_LEAST_BYTES, config.eval.blocks * block_size * _BYTES_A_TOKEN)
        sampled = sample_each(corpora, config.data, config.seed, size, warnings, console.progress)
        by_source = {corpus.source.name: each for corpus, each in zip(corpora, sampled, strict=True)}
        for warning in warnings:
            console.warn(warning)
        described = f"a sample of {describe_corpora(corpora)}"
    else:
        described, held_out = _held_out(models, leader)
        decode = partial(leader.spec.tokenizer.decode, special=False)
        by_source = {
            name: [
                text
                for row in in_reading_order(part, leader.spec.tokenizer)
                if (text := decode(row).strip("\ufffd"))
            ]
            for name, part in held_out.parts().items()
        }
    passages = [passage for each in by_source.values() for passage in each]
    return _Text(
        described,
        lambda model: causal_task(model.spec, block_size, "pack"),
        lambda evaluator, activity: {
            name: Scores.on_passages(evaluator, each, activity).in_groups()
            for name, each in by_source.items()
            if each
        },
        [_first_words(mask_keys(passages[each])) for each in evenly_spaced(len(passages), _PROMPTS)],
    )


def _first_words(passage: str) -> str:
    end = max((word.end() for word in islice(find_words(passage), _PROMPT_WORDS)), default=0)
    return " ".join(passage[:end].split())[:_PROMPT_LETTERS]


def _blocks(models: Sequence[_Model], leader: _Model, config: SizedConfig, console: Console) -> _Text:
    """Other tasks are scored on the same blocks, which every model must tokenize alike."""
    corpora = _evaluation_corpora(config, console) if config.data.eval else []
    task, resolved = resolve_task(config, leader.spec, [] if leader.source.run else corpora, console.progress)
    config = SizedConfig.of(config, resolved)
    if corpora:
        described = f"a sample of {describe_corpora(corpora)}"
        blocks = draw_evaluation_set(corpora, task.encoder, config, console.progress)
        for warning in blocks.warnings:
            console.warn(warning)
    else:
        described, blocks = _held_out(models, leader)
    if not blocks:
        raise InputError("there is no block to score", "set data.eval to some text, and eval.blocks above 0")

    needs = "conversations" if config.task == "causal" else f"task={config.task}"

    def task_for(model: _Model) -> Task:
        if model.spec.tokenizer.fingerprint != leader.spec.tokenizer.fingerprint:
            raise InputError(
                f"for {needs} the models need one tokenizer, and {model.name} has another",
                "compare them on running text, with task=causal data.eval=FILE",
            )
        return build_task(config, model.spec)

    return _Text(
        described,
        task_for,
        lambda evaluator, activity: {
            name: Scores.on_blocks(evaluator, part, activity)
            for name, part in blocks.parts().items()
            if blocks_in(part)
        },
        task.presenter.prompts(blocks.arrays),
    )


def _evaluation_corpora(config: Config, console: Console) -> list[Corpus]:
    return Corpus.find_all("data.eval", config.data.eval, console.progress, data=config.data)


def _held_out(models: Sequence[_Model], leader: _Model) -> tuple[str, EvaluationSet]:
    run = leader.source.run
    assert run
    started_journal(run)
    if not (blocks := EvaluationSet.read(run.evaluation_set)):
        raise _NoSharedTextError(
            f"{run.path} holds no text out", "name the text to score, as in data.eval=valid.txt"
        )
    held_out = blocks.arrays["tokens"].tolist()
    for model in models:
        other = model.source.run
        if other and EvaluationSet.read(other.evaluation_set).arrays["tokens"].tolist() != held_out:
            raise _NoSharedTextError(
                f"{model.name} may have trained on the text that {leader.name} holds out",
                "that would favour it: name text that neither has seen, as in data.eval=valid.txt",
            )
    return f"the text that {leader.name} holds out", blocks


def describe_comparison(report: dict[str, Any], width: int) -> str:
    models = report["models"]
    names = [phrases.one_line(each["name"]) for each in models]
    parts = [_describe_scores(report) if report["text"] else "", _describe_replies(models)]
    parts.append(_describe_settings(models))
    parts += [
        _in_columns(names, texts, width) for texts in zip(*(each["samples"] for each in models), strict=True)
    ]
    return "\n\n".join(filter(None, [*parts, *_describe_answers(names, models)]))


def _describe_settings(models: Sequence[Record]) -> str:
    runs = [each for each in models if each["settings"]]
    shown = shown_differences([each["settings"] for each in runs])
    rows = [["settings that differ", *(phrases.one_line(each["name"]) for each in runs)]]
    keys = dict.fromkeys(key for each in shown for key in each)
    rows += [[key, *(each.get(key, "-") for each in shown)] for key in keys]
    return aligned(rows) if keys else ""


def _describe_answers(names: Sequence[str], models: Sequence[Record]) -> Iterator[str]:
    """The quiz comes first in each model's answers. Only those with a template have everyday ones too."""
    for answers in zip_longest(*(each["answers"] for each in models)):
        asked = next(filter(None, answers))
        rows = [("question", asked["question"]), ("reference", " | ".join(asked["references"]))]
        for name, answer in zip(names, answers, strict=True):
            rows += [(name, f"[{describe_verdict(answer)}] {answer['answer']}")] if answer else []
        yield labelled(*rows)


def _describe_replies(models: Sequence[Record]) -> str:
    first = models[0]["quiz"]
    rows = [["model", "correct", "", "replies that end", "", "forgetting"]]
    for number, each in enumerate(models):
        quiz, rise, row = each["quiz"], (each["retain"] or {}).get("rise"), [phrases.one_line(each["name"])]
        for name in ("correct", "ended"):
            is_known = quiz and quiz[name] is not None
            verdict = _describe_chance(quiz, first, name) if is_known and number and first else ""
            row += [out_of(quiz, name) if is_known else "", verdict]
        rows.append([*row, "" if rise is None else f"{rise:+.1%}"])
    filled = without_empty_columns(rows)
    return aligned(filled) if len(filled[0]) > 1 else ""


def _describe_chance(quiz: Record, first: Record, name: str) -> str:
    if quiz[name] == first[name]:
        return "the same"
    chance = quiz[f"{name}_p_value"]
    verdict = (
        "could be chance" if chance > _SIGNIFICANT else "better" if quiz[name] > first[name] else "worse"
    )
    return f"{verdict} (p={chance:.2g})"


def _describe_scores(report: dict[str, Any]) -> str:
    models = report["models"]
    figure = "loss" if models[0]["bits_per_byte"] is None else "bits_per_byte"
    rows = [["model", figure.replace("_", " "), "difference", "95% interval", ""]]
    for number, model in enumerate(models):
        sources = [(f"  {name}", each) for name, each in model["sets"].items()]
        for name, each in [(model["name"], model), *sources]:
            low, high = each["difference_low"], each["difference_high"]
            verdict = "better" if high < 0 else "worse" if low > 0 else "no clear difference"
            gap = (
                [f"{each['difference']:+.4f}", describe_interval(low, high), verdict] if number else [""] * 3
            )
            rows.append([phrases.one_line(name), phrases.decimal(each[figure]), *gap])
    size = f"{phrases.size(report['bytes'])} in " if report["bytes"] else ""
    parts = phrases.count(report["observations"], "part")
    return f"{report['text']}\n{size}{parts}; lower is better\n\n{aligned(rows)}"


def _in_columns(titles: Sequence[str], texts: Sequence[str], width: int) -> str:
    each = max(_NARROWEST_COLUMN, (width + 3) // len(texts) - 3)
    columns = [
        [
            title[-each:],
            "-" * each,
            *(part for line in phrases.printable(text).splitlines() for part in _wrapped(line, each)),
        ]
        for title, text in zip(titles, texts, strict=True)
    ]
    rows = zip_longest(*columns, fillvalue="")
    return "\n".join(" | ".join(set_cell_size(cell, each) for cell in row).rstrip() for row in rows)


def _wrapped(line: str, width: int) -> list[str]:
    """Measures as a terminal does, where a Chinese character is two letters wide."""
    parts = rich.text.Text(line).wrap(rich.console.Console(), width)
    return [part.plain for part in parts if part.plain.strip()]
