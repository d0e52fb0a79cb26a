"""Chat: conversations packed into blocks, with a loss on the assistant's turns alone."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import numpy as np
import transformers
from numpy.typing import NDArray

from lmstream.config.schema import DataSettings
from lmstream.corpus.conversations import Conversation, ConversationParser
from lmstream.corpus.fields import as_text
from lmstream.corpus.messages import ASSISTANT, weight_of
from lmstream.corpus.records import MALFORMED, BadRecordError, BadText
from lmstream.data.counts import NO_REPLY, Counts
from lmstream.data.portable import ShardSettings
from lmstream.data.shard import Arrays, Shard, block_at
from lmstream.data.target_counts import NO_CALLS, NO_TURN
from lmstream.device.device import Tensors
from lmstream.errors import InputError
from lmstream.formats import DATA_VERSION
from lmstream.model.loss import LossFn, choose_loss_fn
from lmstream.model.side_files import stopping_at
from lmstream.model.spec import ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.tasks import chat_coverage
from lmstream.tasks.causal import CONTINUES_TEXT, check_causal
from lmstream.tasks.chat_template import ChatTemplate, Marked
from lmstream.tasks.generation import generate, room_for_context
from lmstream.tasks.isolation import isolating, positions_from
from lmstream.tasks.packing import best_fit, lengths_of, padded, shard_of, tokenizer_dtype, width_of
from lmstream.tasks.supervised import (
    Outputs,
    Prediction,
    SupervisedTask,
    record_in,
    side_by_side,
    spaced,
)

_PROMPTS = 2


@dataclass(frozen=True)
class ChatTask(SupervisedTask):
    list_field: str | None = None  # of a record's messages, if it is not a usual one
    version: int = DATA_VERSION

    auto_class = transformers.AutoModelForCausalLM
    may_train_new_head = False
    columns = ("prompt", "completion", "truncated")

    @classmethod
    def from_settings(cls, spec: ModelSpec, block_size: int, data: DataSettings) -> Self:
        spec = with_template(spec, data.chat_template) if data.chat_template else spec
        return cls(spec, block_size, None if data.text_field == "text" else data.text_field, data.version)

    def __post_init__(self) -> None:
        if not self.spec.tokenizer.pretrained.chat_template:
            raise InputError(
                f"the tokenizer of {self.spec.name} has no chat template",
                "set model.name to an instruction-tuned model, or data.chat_template to a Jinja file",
            )
        # This also tries the template, before any thread needs it.
        side_files = stopping_at(self.spec.side_files, self.spec.config, self.stop_ids)
        object.__setattr__(self, "blueprint", replace(self.spec, side_files=side_files))

    @property
    def shard_settings(self) -> ShardSettings:
        return {
            "task": "chat",
            "tokenizer": self.spec.tokenizer.fingerprint,
            "chat template": str(self.spec.tokenizer.pretrained.chat_template),
            "data.block_size": self.block_size,
        }

    def record_parser(self, answered: bool) -> ConversationParser:
        return ConversationParser(answered, self.list_field, self.version if answered else DATA_VERSION)

    def encode(self, texts: Sequence[Any]) -> Shard:
        counts, kept, encoded, width = Counts(), [], [], self.block_size
        marked = list(self._marked(texts, counts))
        tokenized = self._template.encode([each for _, each in marked])
        taught = chat_coverage.taught_by(tokenized, width, self._template.decode)
        for (conversation, text), tokens, replies in zip(marked, tokenized, taught, strict=True):
            if (mask := tokens.mask())[:width].any():
                kept.append(conversation)
                encoded.append((np.array(tokens.ids, np.int64), mask))
                chat_coverage.count_kept(counts, conversation, text, replies)
            else:
                chat_coverage.count_rejected(counts, conversation, NO_REPLY)
                advice = f"its first reply begins at token {mask.argmax() + 1:,}; raise data.block_size"
                counts.reject_bad(conversation.rejected(NO_REPLY, advice))
        lengths = np.array([len(ids) for ids, _ in encoded], np.int64)
        counts.keep_whole(kept, lengths, np.maximum(0, lengths - width))
        blocks = best_fit(np.minimum(lengths, width).tolist(), width)
        parts = [(ids[:width], learned[:width], np.arange(len(ids))[:width] == 0) for ids, learned in encoded]
        rows, learned, begins = (
            [np.concatenate([parts[each][kind] for each in block]) for block in blocks] for kind in range(3)
        )
        tokenizer = self.spec.tokenizer
        arrays = {
            "tokens": padded(rows, width, tokenizer.end_id, tokenizer_dtype(tokenizer)),
            "lengths": lengths_of(rows),
            "learned": padded(learned, width, False, bool),
            "begins": padded(begins, width, False, bool),
        }
        return shard_of(arrays, ([kept[each].file for each in block] for block in blocks), counts)

    def model_config(self, dropout: float | None = None) -> Any:
        config = super().model_config(dropout)
        vars(config).pop(CONTINUES_TEXT, None)
        return config

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self._template.end_ids

    @property
    def template_ids(self) -> list[int]:
        """The added tokens that mark out its turns."""
        return self._template.own_ids()

    def check(self, model: PreTrainedModel) -> None:
        check_causal(model, self.spec.name)

    def build_loss_fn(self, model: PreTrainedModel, fast: bool) -> LossFn:
        return isolating(choose_loss_fn(model, fast, shifted=True))

    def longest(self, blocks: Arrays) -> Arrays:
        lengths = np.full_like(blocks["lengths"], self.block_size)
        return {**blocks, "lengths": lengths, "learned": ~blocks["begins"]}

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        tokens, learned, begins = (
            blocks[name][:, : width_of(blocks, multiple)] for name in ("tokens", "learned", "begins")
        )
        targets = np.flatnonzero(learned)
        return {
            "tokens": tokens,
            "positions": positions_from(begins),
            "places": targets - 1,
            "targets": tokens[learned],
        }

    def forward(self, model: PreTrainedModel, loss_fn: LossFn, inputs: Tensors) -> Tensors:
        given = {"input_ids": inputs["tokens"], "position_ids": inputs["positions"], "use_cache": False}
        return {"loss": loss_fn.losses(inputs["places"], inputs["targets"], **given)}

    def count_targets(self, blocks: Arrays) -> NDArray[np.int64]:
        return np.asarray(blocks["learned"].sum(axis=1))

    def target_bytes(self, blocks: Arrays) -> int:
        return self.spec.tokenizer.count_bytes(blocks["tokens"][blocks["learned"]].tolist())

    def describe_block(self, block: Arrays) -> dict[str, Any]:
        learned = block["learned"][: block["lengths"]]
        return {
            "loss_mask": learned.astype(int).tolist(),
            "starts": np.flatnonzero(block["begins"]).tolist(),
            "parts": [{"text": self.spec.tokenizer.decode(ids), "loss": loss} for loss, ids in _runs(block)],
        }

    def prompts(self, blocks: Arrays | None) -> list[str]:
        if blocks is None:
            return ["Hello"]
        decode, prompts = self.spec.tokenizer.decode, []
        for row in spaced(len(blocks["tokens"]), _PROMPTS):
            (_, asked), (_, reply), *_ = _runs(block_at(blocks, row))
            record = {"rendered": decode(asked), "completion": decode(reply, special=False)}
            prompts.append(json.dumps(record, ensure_ascii=False))
        return prompts

    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str:
        record = record_in(prompt) or {"prompt": prompt}
        try:
            rendered = (
                as_text(record.get("rendered", ""), "rendered")
                or self._prompt(self.example(record, ConversationParser(answered=False)))[1]
            )
        except BadRecordError as error:
            raise InputError(
                f"the prompt: {error.advice}", "give a text, or a whole record in JSON"
            ) from None
        reply = self._reply(model, self._template.ids(rendered), tokens, drawn=True)[0]
        shown = rendered if "rendered" in record else record.get("prompt", rendered)
        return side_by_side(prompt=shown, predicted=reply, truth=record.get("completion"))

    def predict(
        self, model: PreTrainedModel, examples: Sequence[Any], outputs: Outputs, tokens: int
    ) -> Iterator[Prediction | BadText]:
        for conversation in examples:
            try:
                asked, rendered = self._prompt(conversation)
            except BadRecordError as error:
                yield conversation.rejected(error.reason, error.advice)
            else:
                reply = self._reply(model, self._template.ids(rendered), tokens, drawn=False)
                yield dict(zip(self.columns, (asked, *reply), strict=True))

    def _marked(
        self, conversations: Sequence[Conversation], counts: Counts
    ) -> Iterator[tuple[Conversation, Marked]]:
        for conversation in conversations:
            try:
                yield conversation, self._mark(conversation)
            except BadRecordError as error:
                chat_coverage.count_rejected(counts, conversation, error.reason)
                counts.reject_bad(conversation.rejected(error.reason, error.advice))

    def _mark(self, conversation: Conversation) -> Marked:
        marked = self._template.mark(conversation, self.version)
        if self.version >= 2 and (name := chat_coverage.unwritten_call(conversation, marked)):
            advice = f"the chat template leaves out its call to {name[:40]}; set data.chat_template to one"
            raise BadRecordError(NO_CALLS, f'{advice} that writes "tool_calls"')
        if any(marked.spans):
            return marked
        if conversation.learned:
            raise BadRecordError(MALFORMED, "the chat template leaves out all of its replies")
        if any(each["role"] == ASSISTANT and weight_of(each) == 0 for each in conversation.messages):
            raise BadRecordError(NO_TURN, "each of its replies has the weight 0")
        raise BadRecordError(MALFORMED, 'it has no turn with the role "assistant" to learn from')

    def _prompt(self, conversation: Conversation) -> tuple[str, str]:
        """The message to reply to, and all that the model is shown. A reply that is there is left off."""
        messages = self._template.fitted(conversation).messages
        messages = messages[: -1 if messages[-1]["role"] == ASSISTANT else None]
        if not messages:
            raise BadRecordError(MALFORMED, "it has no message to reply to")
        return messages[-1]["content"], self._template.render(messages, conversation.tools, prompting=True)

    def _reply(self, model: PreTrainedModel, ids: list[int], tokens: int, drawn: bool) -> tuple[str, bool]:
        """Also whether it, or the prompt, was cut."""
        tokenizer, ends = self.spec.tokenizer, [*self.stop_ids, self.spec.tokenizer.end_id]
        reply = generate(model, ids or ends[:1], tokens, self.spec.positions, ends, drawn)
        ended, positions = reply[-1] in ends, self.spec.positions
        fits = not positions or len(ids) <= room_for_context(tokens, positions)
        return tokenizer.decode(reply[:-1] if ended else reply, special=False), not (ended and fits)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.spec)


def with_template(spec: ModelSpec, template: str) -> ModelSpec:
    """The trained model takes the template along."""
    spec.tokenizer.pretrained.chat_template = template
    return replace(spec, side_files=spec.side_files | {"chat_template.jinja": template.encode()})


def _runs(block: Arrays) -> list[tuple[bool, list[int]]]:
    """The block's tokens, cut where the loss begins or ends."""
    pairs = zip(block["learned"].tolist(), block["tokens"][: block["lengths"]].tolist(), strict=False)
    return [(loss, [token for _, token in run]) for loss, run in groupby(pairs, lambda pair: pair[0])]
