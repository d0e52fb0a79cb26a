"""The one place that knows the tasks by name."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from lmstream.config import dotted
from lmstream.config.schema import Config, DataSettings
from lmstream.corpus.labelled import LabelledShape
from lmstream.corpus.questions import Question, QuestionShape
from lmstream.corpus.records import Reading, Shape
from lmstream.data.copies import CopyFinder, RecordCopies, TextCopies
from lmstream.data.corpora import Corpus
from lmstream.data.scan import TextSurvey
from lmstream.data.shard import Arrays
from lmstream.errors import InputError
from lmstream.model.spec import Blueprint
from lmstream.progress import Watch
from lmstream.tasks.causal import Causal
from lmstream.tasks.chat import Chat, with_template
from lmstream.tasks.classify import Classify
from lmstream.tasks.classify_auto_labels import released_label_warnings, survey_labels
from lmstream.tasks.classify_labels import labels_of_head
from lmstream.tasks.head_task import REMEMBERED, Headed, has_head, without_spare_segments
from lmstream.tasks.masked import Masked
from lmstream.tasks.qa import QuestionAnswering
from lmstream.tasks.task import Task

_WITH_A_HEAD: dict[str, type[Headed]] = {"classify": Classify, "qa": QuestionAnswering}
_ONLY_FOR = {
    "text_field": ("causal", "masked", "classify", "chat"),
    "pair_field": ("classify",),
    "label_field": ("classify",),
    "labels": ("classify",),
    "overlap": ("qa",),
    "unanswerable": ("qa",),
    "chat_template": ("chat",),
    "isolate_texts": ("causal", "chat"),
}
_USUAL_BLOCK_SIZES = {"classify": 512, "qa": 384}
_USUAL_OVERLAP = 128
_EVALUATION_SCALES = {"classify": 16, "qa": 4}


def make_task(config: Config, blueprint: Blueprint) -> Task:
    _refuse_other_tasks_settings(config)
    data, block_size = config.data, blueprint.block_size(config.data.block_size)
    if not data.block_size:
        block_size = min(block_size, _USUAL_BLOCK_SIZES.get(config.task, block_size))
    match config.task:
        case "masked":
            return Masked(blueprint, block_size, data.short_texts, data.mask_rate)
        case "chat":
            blueprint = with_template(blueprint, data.chat_template) if data.chat_template else blueprint
            list_field = None if data.text_field == "text" else data.text_field
            return Chat(blueprint, block_size, list_field, data.version)
        case "classify":
            labels = labels_of_head(blueprint.config) if data.labels == "auto" else data.labels
            return Classify(
                without_spare_segments(blueprint), block_size, _labelled(data), labels, data.version
            )
        case "qa":
            overlap = min(_USUAL_OVERLAP, block_size // 3) if data.overlap is None else data.overlap
            return QuestionAnswering(
                without_spare_segments(blueprint),
                block_size,
                overlap,
                data.unanswerable is True,
                data.version,
            )
    return Causal(blueprint, block_size, data.short_texts, data.isolate_texts)


def settle_task(
    config: Config, blueprint: Blueprint, corpora: Sequence[Corpus], watch: Watch
) -> tuple[Config, Task]:
    """Gives their values to the task's settings that were left open."""
    data = config.data

    def surveys(shape: Shape, setting: str) -> list[TextSurvey]:
        reading = Reading(encoding=data.encoding, shape=shape, version=data.version)
        return [TextSurvey(each.place, each.plan, each.root, reading, setting, watch) for each in corpora]

    warnings: list[str] = []
    if config.task == "classify" and data.labels == "auto":
        head = labels_of_head(blueprint.config) if has_head(blueprint, Classify) else None
        found = surveys(_labelled(data), "data.labels")
        labels, warnings = survey_labels(found, config.seed, head, data.version)
        config = dotted.changed(config, {"data.labels": labels})
    if config.task == "qa" and data.unanswerable == "auto":
        unanswered = any(
            isinstance(question, Question) and not question.answers
            for survey in surveys(QuestionShape(), "data.unanswerable")
            for question in chain(survey.first_texts(config.seed), survey.further_texts())
        )
        config = dotted.changed(config, {"data.unanswerable": unanswered})
    task = make_task(config, blueprint)
    if isinstance(task, Classify):
        task = replace(task, label_warnings=warnings or released_label_warnings(task.labels, data.version))
    return dotted.changed(config, {"data.block_size": task.block_size}), task


def settings_of_model(blueprint: Blueprint, task: str | None = None) -> dotted.Settings:
    """What a model that belongs to no run says of itself: its task, and how it was trained for that."""
    own = next((name for name, kind in _WITH_A_HEAD.items() if has_head(blueprint, kind)), None)
    if task in _WITH_A_HEAD and task != own:
        raise InputError(
            f"{blueprint.name} has no head for task={task}", "train one first, or name a model that has one"
        )
    if not own or task not in (own, None):
        return {}
    remembered = getattr(blueprint.config, REMEMBERED, None) or {}
    known = {
        key: value for key, value in remembered.items() if key in dotted.KEYS and key.startswith("data.")
    }
    labels = {"data.labels": labels_of_head(blueprint.config)} if own == "classify" else {}
    return {"task": own, **known, **labels}


def copy_finder(task: Task, evaluated: Arrays) -> CopyFinder:
    if "lengths" in evaluated:
        return RecordCopies(evaluated)
    tokenizer, columns = task.blueprint.tokenizer, slice(None)
    pretrained = tokenizer.pretrained
    special = set(pretrained.all_special_ids) - {pretrained.unk_token_id}
    if isinstance(task, Masked):  # each block is framed by special tokens, as a text is
        frame = [each for each in pretrained(pretrained.mask_token)["input_ids"] if each in special]
        before = frame.index(pretrained.mask_token_id)
        columns = slice(before, task.block_size - len(frame[before + 1 :]))
    return TextCopies(evaluated, columns, {*special, tokenizer.end_id})


def label_warnings(task: Task) -> Sequence[str]:
    return task.label_warnings if isinstance(task, Classify) else ()


def evaluation_scale(config: Config) -> int:
    """How many of the task's blocks tell as much about a model as one block of running text."""
    return _EVALUATION_SCALES.get(config.task, 1)


def _refuse_other_tasks_settings(config: Config) -> None:
    """The usual cause is a forgotten `task`, and the run would learn something else without a word."""
    for name, tasks in _ONLY_FOR.items():
        if config.task not in tasks and getattr(config.data, name) != DataSettings.model_fields[name].default:
            raise InputError(
                f"data.{name} has no effect on task={config.task}",
                f"leave it out, or set task to {' or '.join(tasks)}",
            )


def _labelled(data: DataSettings) -> LabelledShape:
    fields = [field for field in (data.text_field, data.pair_field, data.label_field) if field is not None]
    if len(set(fields)) < len(fields):
        raise InputError(
            f"one field is named twice: {', '.join(fields)}",
            "give data.text_field, data.pair_field and data.label_field each a field of its own",
        )
    return LabelledShape(data.text_field, data.pair_field, data.label_field)
