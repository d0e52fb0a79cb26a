"""Takes a run's `TokenSample`: excerpts of its corpus, and for chat some of its conversations."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lmstream.data.excerpts import choose_excerpts, excerpts_of_blocks, excerpts_of_texts
from lmstream.data.loader import DataLoader, Position
from lmstream.data.shard import Arrays, without_padding
from lmstream.data.texts.conversations import Conversation, ConversationParser
from lmstream.data.tokenizer.sample import SampledConversation, TokenSample
from lmstream.engine.tasks.encoder import Encoder

_OWN_CONVERSATIONS = 3
_MESSAGES = 6
_STRING_CHARACTERS = 40
_CONVERSATION_CHARACTERS = 1200  # as JSON
# Every chat run has this one, as portable shards hold no conversations.
_STANDARD_CONVERSATION = SampledConversation(
    [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "<think>So</think> Yes "},
        {"role": "user", "content": " And?\n"},
        {"role": "assistant", "content": "No"},
    ],
    learned=[1, 3],
    tools=None,
)


def take_token_sample(
    encoder: Encoder, loader: DataLoader, position: Position, eval_blocks: Arrays
) -> TokenSample:
    """Searches the window that each source is in at `position`, and reads one piece of it again as text."""
    tokenizer = encoder.spec.tokenizer
    read: list[str] = []
    blocks: list[Arrays] = []
    conversations: list[Conversation] = []
    is_chat = False
    for source, place in loader.sources_at(position):
        blocks += [shard.arrays for shard in source.shards_at(place)]
        texts = source.some_texts_at(place)
        read += excerpts_of_texts([each.content for each in texts])
        conversations += [each for each in texts if isinstance(each, Conversation)]
        is_chat |= isinstance(source.builder.options.parser, ConversationParser)
    excerpts = choose_excerpts(read, excerpts_of_blocks([*blocks, eval_blocks], tokenizer))
    chats = [_STANDARD_CONVERSATION, *_one_of_each_form(conversations)] if is_chat else []
    return replace(
        TokenSample.of(excerpts, tokenizer.plain_ids),
        conversations=[replace(each, digest=conversation_digest(each, encoder)) for each in chats],
        tokenizer_class=type(tokenizer.pretrained).__name__,
        pipeline=tokenizer.fingerprint.pipeline,
    )


def conversation_digest(sampled: SampledConversation, encoder: Encoder) -> str:
    """A digest of the tokens and the loss mask that training would make of the conversation."""
    conversation = Conversation(
        "", "", place="the sample", messages=sampled.messages, learned=sampled.learned, tools=sampled.tools
    )
    blocks = encoder.encode([conversation]).arrays
    made = [without_padding(blocks, name).tolist() for name in ("tokens", "learned")]
    return hashlib.sha256(repr(made).encode()).hexdigest()[:16]


def _one_of_each_form(conversations: Iterable[Conversation]) -> list[SampledConversation]:
    """Prefers the forms with the most roles and fields, as those reach the most branches of a template."""
    by_form: dict[frozenset[tuple[str, ...]], SampledConversation] = {}
    for each in conversations:
        messages = each.messages[:_MESSAGES]
        learned = [turn for turn in each.learned if turn < _MESSAGES]
        form = frozenset((message["role"], *message) for message in messages)
        if learned and form not in by_form:
            text = json.dumps(_shortened([messages, (each.tools or [])[:1]]), default=str, ensure_ascii=False)
            if len(text) <= _CONVERSATION_CHARACTERS:
                messages, tools = json.loads(text, parse_constant=str)  # as it will be read back
                by_form[form] = SampledConversation(messages, learned, tools or None)
    return [by_form[form] for form in sorted(by_form, key=len, reverse=True)[:_OWN_CONVERSATIONS]]


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _shortened(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    return value[:_STRING_CHARACTERS] if isinstance(value, str) else value
