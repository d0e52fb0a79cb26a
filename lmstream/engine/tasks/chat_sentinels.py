"""Checks a run's loss mask before training, on conversations in which each speaker has a word of its own."""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any

from lmstream.base.errors import InputError
from lmstream.data.texts.conversations import Conversation, ConversationParser
from lmstream.data.texts.messages import ASSISTANT, TOOL, Message
from lmstream.data.texts.records import BadRecordError, Origin
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.chat_template import ChatTemplate, Tokenized

_OTHERS = {
    "qsystem": "the system prompt",
    "quser": "the user's words",
    "qanswer": "a tool's answer",
    "qabout": "a tool's description",
    "qskipped": "a reply with the weight 0",
}
_OWN = {"qreply": "a reply", "qargument": "a tool call"}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "qabout"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "look_up", "description": "qabout", "parameters": _PARAMETERS},
}


def check_loss_mask(template: ChatTemplate, spec: ModelSpec) -> None:
    """Raises InputError unless only the model's own words carry loss, and each turn ends in a stop token."""
    stop_ids = {*template.end_ids, spec.tokenizer.end_id}
    for conversation in _conversations():
        try:
            [tokens] = template.encode([template.render_conversation(conversation)])
        except BadRecordError:  # the run would reject and count such a conversation
            continue
        if fault := next(_faults(tokens, template, stop_ids), None):
            raise InputError(
                f"under the chat template of {spec.name}, {fault}",
                "set data.chat_template to one that writes each message once, in a turn of its own",
            )


def _faults(tokens: Tokenized, template: ChatTemplate, stop_ids: Collection[int]) -> Iterator[str]:
    pairs = zip(tokens.mask().tolist(), tokens.ids, strict=True)
    runs = [[token for _, token in run] for loss, run in groupby(pairs, key=lambda pair: pair[0]) if loss]
    whole, *turns = template.decode([tokens.ids, *runs])
    learned = " ".join(turns)
    yield from (f"{what} would carry loss" for word, what in _OTHERS.items() if word in learned)
    for word, what in _OWN.items():
        if learned.count(word) < whole.count(word):
            yield f"{what} would carry no loss"
    if any(run[-1] not in stop_ids for run in runs):
        yield "a reply would not end in a token that stops generation"


def _conversations() -> Iterator[Conversation]:
    """Several, as a template may refuse a system prompt, tools, or a second call."""
    asked, reply = _say("user", "quser"), _say(ASSISTANT, "qreply")
    skipped = _say(ASSISTANT, "qskipped") | {"weight": 0}
    records: list[dict[str, Any]] = [
        {"messages": [asked, reply, asked, skipped, asked, reply]},
        {"messages": [_say("system", "qsystem"), asked, reply]},
        {"messages": [asked, *_call("call00001"), reply, asked, reply], "tools": [_TOOL]},
        {"messages": [asked, *_call("call00001"), *_call("call00002")[:1]], "tools": [_TOOL]},
    ]
    for record in records:
        yield from ConversationParser().examples(record, Origin("", "a test conversation", 0))


def _say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _call(name: str) -> list[Message]:
    """Returns a tool call with this id, and its answer."""
    function = {"name": "look_up", "arguments": {"place": "qargument"}}
    return [
        _say(ASSISTANT, "") | {"tool_calls": [{"id": name, "type": "function", "function": function}]},
        _say(TOOL, "qanswer") | {"name": "look_up", "tool_call_id": name},
    ]
