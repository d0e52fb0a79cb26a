"""Documents and conversations in one run: `causal` and `chat` each take sources of the other's kind too."""

from dataclasses import replace
from functools import partial

from lmstream.base.config.schema import DataSettings
from lmstream.base.config.sources import CONVERSATIONS, DOCUMENTS, KIND_OF_TASK, kinds_in
from lmstream.base.errors import InputError
from lmstream.data.kinds import messages_field
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.causal import documents_task
from lmstream.engine.tasks.chat.task import chat_task, resolve_block_size, with_given_template
from lmstream.engine.tasks.mixed_encoder import MixedEncoder
from lmstream.engine.tasks.next_token import NextTokenObjective
from lmstream.engine.tasks.task import AutoValues, Scan, Task, TaskKind


def _build(task: str, spec: ModelSpec, block_size: int, data: DataSettings) -> Task:
    kinds = kinds_in(task, data.train, data.eval)
    if task == "causal" and kinds == {DOCUMENTS}:
        return documents_task(spec, block_size, data)
    spec, field = _with_template(task, spec, data), messages_field(task, data)
    if kinds == {CONVERSATIONS}:
        return chat_task(spec, block_size, field)
    causal = documents_task(spec, block_size, data)
    chat = chat_task(causal.spec, block_size, field)
    assert isinstance(chat.objective, NextTokenObjective)
    assert isinstance(causal.objective, NextTokenObjective)
    by_kind = {DOCUMENTS: causal.encoder, CONVERSATIONS: chat.encoder}
    encoder = MixedEncoder(chat.spec, block_size, by_kind, KIND_OF_TASK[task])
    objective = replace(chat.objective, joins_running_text=not causal.objective.isolated)
    return Task(encoder, objective, replace(chat.presenter, objective=objective))


def _resolve_auto(task: str, spec: ModelSpec, data: DataSettings, seed: int, scan: Scan) -> AutoValues:
    kinds = kinds_in(task, data.train, data.eval)
    if CONVERSATIONS not in kinds or (DOCUMENTS in kinds and spec.stretched_from):
        return {}, []
    return resolve_block_size(_with_template(task, spec, data), data, messages_field(task, data), scan), []


def _with_template(task: str, spec: ModelSpec, data: DataSettings) -> ModelSpec:
    spec = with_given_template(spec, data)
    if task != "chat" and not spec.tokenizer.pretrained.chat_template:
        raise InputError(
            f"the data hold conversations, and the tokenizer of {spec.name} has no chat template",
            "set model.name to an instruction-tuned model, or data.chat_template to a Jinja file",
            "or train on their fields as plain text, with data.text_field or data.template",
        )
    return spec


MIXED_CAUSAL, MIXED_CHAT = (
    TaskKind(partial(_build, task), NextTokenObjective, partial(_resolve_auto, task)) for task in KIND_OF_TASK
)
