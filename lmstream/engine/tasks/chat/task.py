"""Chat: conversations packed into blocks, with a loss on the assistant's turns alone."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from lmstream.base import phrases
from lmstream.base.config.dotted import Settings
from lmstream.base.config.schema import DataSettings
from lmstream.base.errors import InputError
from lmstream.data.counts import TOO_LONG, Counts
from lmstream.data.portable import ShardSettings
from lmstream.data.shard import Arrays, Shard, block_at
from lmstream.data.target_counts import EMPTY_REPLY, NO_CALLS, NO_TURN
from lmstream.data.texts.conversations import Conversation, ConversationParser
from lmstream.data.texts.fields import as_text
from lmstream.data.texts.messages import ASSISTANT, Message, weight_of
from lmstream.data.texts.records import BadRecordError, BadText, Reason
from lmstream.engine.model.side_files import with_stop_ids
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks import presenter
from lmstream.engine.tasks.chat import coverage as chat_coverage
from lmstream.engine.tasks.chat.block_size import choose_block_size
from lmstream.engine.tasks.chat_template import ChatTemplate, Rendered
from lmstream.engine.tasks.encoder import RecordEncoder
from lmstream.engine.tasks.generation import PrefixCache, generate, generate_greedily, max_context
from lmstream.engine.tasks.next_token import NextTokenObjective
from lmstream.engine.tasks.packing import (
    pack_records,
    packed_parts,
    shard_of,
)
from lmstream.engine.tasks.presenter import (
    Outputs,
    Prediction,
    Predictor,
    evenly_spaced,
    record_in,
    side_by_side,
)
from lmstream.engine.tasks.task import Scan, Task

_PROMPTS = 2
_GREETING = "Hello"
_ABOUT_A_DOCUMENT = "Tell me more about this: {}"
_QUOTED_TOKENS = 24


@dataclass(frozen=True)
class ChatEncoder(RecordEncoder):
    """Renders conversations with the chat template, packs them whole, and marks the assistant's tokens."""

    template: ChatTemplate
    list_field: str | None  # the field that holds a record's messages, if it has an unusual name

    @property
    def shard_settings(self) -> ShardSettings:
        return {
            "task": "chat",
            "tokenizer": self.spec.tokenizer.fingerprint,
            "chat template": str(self.spec.tokenizer.pretrained.chat_template),
            "data.block_size": self.block_size,
        }

    def record_parser(self, answered: bool) -> ConversationParser:
        return ConversationParser(answered, self.list_field)

    def encode(self, texts: Sequence[Any]) -> Shard:
        counts, kept, encoded, width = Counts(), [], [], self.block_size
        rendered: list[tuple[Conversation, Rendered]] = []
        for conversation in texts:
            try:
                rendered.append((conversation, self._render(conversation)))
            except BadRecordError as error:
                chat_coverage.count_rejected(counts, conversation, error.reason)
                counts.reject_bad(conversation.rejected(error.reason, error.advice))
        tokenized = self.template.encode([each for _, each in rendered])
        decoded = chat_coverage.decode_replies(tokenized, self.template.decode)
        for (conversation, text), tokens, replies in zip(rendered, tokenized, decoded, strict=True):
            mask = tokens.mask()
            if mask[width:].any():
                chat_coverage.count_rejected(counts, conversation, TOO_LONG)
                counts.reject_bad(conversation.rejected(TOO_LONG, self._too_long(len(mask))))
            else:  # what follows the last reply's end token teaches nothing, and may be cut
                kept.append(conversation)
                encoded.append((tokens.ids[:width], mask[:width]))
                chat_coverage.count_kept(counts, conversation, text, replies)
        lengths = np.array([len(ids) for ids, _ in encoded], np.int64)
        counts.count_records(kept, lengths, np.zeros_like(lengths))
        arrays, blocks = pack_records(encoded, self.spec.tokenizer, width)
        return shard_of(
            arrays, kept, packed_parts(arrays, [each for block in blocks for each in block]), counts
        )

    def _render(self, conversation: Conversation) -> Rendered:
        """Renders a conversation and locates its replies. Raises BadRecordError if it cannot be learned."""
        if chat_coverage.has_empty_reply(conversation):
            raise BadRecordError(
                EMPTY_REPLY, 'one of its replies is empty; fill it in, or give it "weight": 0'
            )
        rendered = self.template.render_conversation(conversation)
        if name := chat_coverage.missing_tool_call(conversation, rendered):
            name = phrases.excerpt(name)
            advice = f"the chat template leaves out its call to {name}; set data.chat_template to one"
            raise BadRecordError(NO_CALLS, f'{advice} that writes "tool_calls"')
        if role := chat_coverage.missing_message(conversation, rendered):
            role = phrases.excerpt(role)
            advice = f'the chat template leaves out its "{role}" message; set data.chat_template to one'
            raise BadRecordError(chat_coverage.NO_MESSAGE, f"{advice} that writes it, or change the role")
        if any(rendered.spans):
            return rendered
        if conversation.learned:
            raise BadRecordError(Reason.MALFORMED, "the chat template leaves out all of its replies")
        if any(each["role"] == ASSISTANT and weight_of(each) == 0 for each in conversation.messages):
            raise BadRecordError(NO_TURN, "each of its replies has the weight 0")
        raise BadRecordError(Reason.MALFORMED, 'it has no turn with the role "assistant" to learn from')

    def _too_long(self, length: int) -> str:
        if self.spec.positions and length > self.spec.positions:
            return f"it has {length:,} tokens, and the model takes {self.spec.positions:,}; split it"
        return f"it has {length:,} tokens, and a block {self.block_size:,}; raise data.block_size"


@dataclass(frozen=True)
class ChatPresenter(Predictor):
    """Has the model reply to messages."""

    encoder: ChatEncoder
    objective: NextTokenObjective
    system: str | None = None  # the system prompt

    columns = ("prompt", "completion", "truncated")

    def describe_block(self, block: Arrays) -> dict[str, Any]:
        blocks, decode = {name: each[None] for name, each in block.items()}, self.spec.tokenizer.decode
        block = {**block, "learned": self.objective.learned(blocks)[0]}
        return {
            "loss_mask": block["learned"][: block.get("lengths")].astype(int).tolist(),
            "starts": np.flatnonzero(self.objective.begins(blocks)).tolist(),
            "parts": [{"text": decode(ids), "loss": loss} for loss, ids in _loss_runs(block)],
        }

    def prompts(self, blocks: Arrays | None) -> list[str]:
        if blocks is None:
            return [_GREETING]
        if not (rows := _conversation_rows(blocks)):
            quoted = self.text_prompts(blocks, min(_QUOTED_TOKENS, self.encoder.block_size // 2))
            return [_GREETING, *map(_ABOUT_A_DOCUMENT.format, quoted[:1])]
        decode, prompts = self.spec.tokenizer.decode, []
        for row in (rows[each] for each in evenly_spaced(len(rows), _PROMPTS)):
            (_, question), (_, reply), *_ = _loss_runs(block_at(blocks, row))
            record = {"rendered": decode(question), "completion": decode(reply, special=False)}
            prompts.append(json.dumps(record, ensure_ascii=False))
        return prompts

    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str:
        record = record_in(prompt) or {"prompt": prompt}
        try:
            if not (rendered := as_text(record.get("rendered", ""), "rendered")):
                _, rendered = self._prompt(self.example(record, ConversationParser(answered=False)))
        except BadRecordError as error:
            raise InputError(f"the prompt: {error.advice}", presenter.PROMPT_REMEDY) from None
        reply, _ = self._generate(model, rendered, tokens)
        shown = rendered if "rendered" in record else record.get("prompt", rendered)
        return side_by_side(prompt=shown, predicted=reply, truth=record.get("completion"))

    def predict(
        self, model: PreTrainedModel, examples: Sequence[Any], outputs: Outputs, tokens: int
    ) -> Iterator[Prediction | BadText]:
        asked: list[tuple[str, list[int]] | BadText] = []
        for conversation in examples:
            try:
                question, rendered = self._prompt(conversation)
            except BadRecordError as error:
                asked.append(conversation.rejected(error.reason, error.advice))
            else:
                asked.append((question, self._ids(rendered)))
        contexts = [each[1] for each in asked if not isinstance(each, BadText)]
        replies = generate_greedily(model, contexts, tokens, self.spec.positions, self._stop_ids)
        for each in asked:
            if isinstance(each, BadText):
                yield each
            else:
                question, ids = each
                reply = self._decode(ids, next(replies), tokens)
                yield dict(zip(self.columns, (question, *reply), strict=True))

    def render_prompt(self, messages: list[Message], tools: Any = None) -> str:
        """Raises BadRecordError if the template refuses the messages."""
        system = [{"role": "system", "content": self.system}] if self.system is not None else []
        return self.encoder.template.render([*system, *messages], tools, prompting=True)

    def fits(self, messages: list[Message], tokens: int) -> bool:
        """Whether the model can see all of `messages` while it writes a reply of so many tokens."""
        positions = self.spec.positions
        length = len(self.encoder.template.ids(self.render_prompt(messages)))
        return not positions or length <= max_context(tokens, positions)

    def reply(
        self, model: PreTrainedModel, messages: list[Message], tokens: int, streamer: Any, cache: PrefixCache
    ) -> tuple[str, bool]:
        """Returns the assistant's next turn, and whether it or the prompt was truncated."""
        return self._generate(model, self.render_prompt(messages), tokens, streamer, cache)

    def _prompt(self, conversation: Conversation) -> tuple[str, str]:
        """Returns the message to reply to, and the rendered prompt. A final assistant turn is dropped."""
        messages = self.encoder.template.adapt_tool_calls(conversation).messages
        messages = messages[: -1 if messages[-1]["role"] == ASSISTANT else None]
        if not messages:
            raise BadRecordError(Reason.MALFORMED, "it has no message to reply to")
        return messages[-1]["content"], self.render_prompt(messages, conversation.tools)

    @property
    def _stop_ids(self) -> list[int]:
        return [*self.objective.stop_ids, self.spec.tokenizer.end_id]

    def _ids(self, prompt: str) -> list[int]:
        return self.encoder.template.ids(prompt) or self._stop_ids[:1]

    def _generate(
        self,
        model: PreTrainedModel,
        prompt: str,
        tokens: int,
        streamer: Any = None,
        cache: PrefixCache | None = None,
    ) -> tuple[str, bool]:
        ids = self._ids(prompt)
        reply = generate(
            model, ids, tokens, self.spec.positions, self._stop_ids, self.sampling, streamer, cache
        )
        return self._decode(ids, reply, tokens)

    def _decode(self, prompt: list[int], reply: list[int], tokens: int) -> tuple[str, bool]:
        """Returns the reply's text, and whether it or the prompt was truncated."""
        positions = self.spec.positions
        ended = reply[-1] in self._stop_ids
        fits = not positions or len(prompt) <= max_context(tokens, positions)
        return self.spec.tokenizer.decode(reply[:-1] if ended else reply, special=False), not (ended and fits)


def chat_task(spec: ModelSpec, block_size: int, list_field: str | None = None) -> Task:
    objective = NextTokenObjective(spec, block_size, isolated=True, joins_running_text=True)
    chat = _chat_presenter(objective, list_field)
    return Task(chat.encoder, chat.objective, chat)


def as_chat_model(task: Task) -> Task:
    """Returns a causal task whose result is a chat model. Its blocks and its loss stay as they are."""
    if isinstance(task.presenter, ChatPresenter):
        return task
    assert isinstance(task.objective, NextTokenObjective)
    chat = _chat_presenter(task.objective)
    return replace(task, objective=chat.objective, presenter=chat)


def _chat_presenter(objective: NextTokenObjective, list_field: str | None = None) -> ChatPresenter:
    spec = objective.spec
    template = ChatTemplate(spec)
    template.added_token_ids()  # validates the template and the tokenizer, before a thread needs them
    spec = replace(spec, side_files=with_stop_ids(spec.side_files, spec.config, template.end_ids))
    encoder = ChatEncoder(spec, objective.block_size, template, list_field)
    return ChatPresenter(encoder, replace(objective, spec=spec, template=template))


def resolve_block_size(spec: ModelSpec, data: DataSettings, list_field: str | None, scan: Scan) -> Settings:
    least = spec.block_size(None)
    if data.block_size or least == spec.positions:
        return {}
    scanners = scan(ConversationParser(list_field=list_field), "data.block_size")
    return {"data.block_size": choose_block_size(spec, scanners, least)}


def with_template(spec: ModelSpec, template: str) -> ModelSpec:
    """Sets the tokenizer's chat template, and adds it to the side files that are saved with the model."""
    spec.tokenizer.pretrained.chat_template = template
    return replace(spec, side_files=spec.side_files | {"chat_template.jinja": template.encode()})


def with_given_template(spec: ModelSpec, data: DataSettings) -> ModelSpec:
    return with_template(spec, data.chat_template) if data.chat_template else spec


def _conversation_rows(blocks: Arrays) -> list[int]:
    """Only a conversation has a prompt: tokens, other than its first, that carry no loss."""
    if "learned" not in blocks:
        return []
    prompted = (blocks["learned"] | blocks["begins"]).sum(axis=1) < blocks["lengths"]
    return list(np.flatnonzero(prompted).tolist())


def _loss_runs(block: Arrays) -> list[tuple[bool, list[int]]]:
    """Splits a block's tokens into runs that do or do not carry loss."""
    pairs = zip(block["learned"].tolist(), block["tokens"][: block.get("lengths")].tolist(), strict=False)
    return [(loss, [token for _, token in run]) for loss, run in groupby(pairs, lambda pair: pair[0])]
