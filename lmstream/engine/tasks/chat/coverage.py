"""Checks that the text of each reply reaches the training targets, and counts what is lost and why.

The check works with any template: it searches for the record's own text in the tokens that carry loss.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from lmstream.data import target_counts
from lmstream.data.counts import Counts
from lmstream.data.texts.conversations import Conversation
from lmstream.data.texts.messages import ASSISTANT, REASONING_FIELDS, ROLES, Message, function_of, weight_of
from lmstream.engine.tasks.chat_template import Rendered, Tokenized

NO_MESSAGE = "with a message that the chat template leaves out"

# Text is compared by whole words, or a lost text would be found again letter by letter in the rest.
_WORD_OR_CHARACTER = re.compile(r"[A-Za-z]+|.", re.DOTALL)
_MAX_LOST_SHARE = 0.1
_SYSTEM_ROLES = ("system", "developer")

Part = tuple[str, str]  # the name of a message's field, and a piece of its text


def decode_replies(
    conversations: Sequence[Tokenized], decode: Callable[[list[list[int]]], list[str]]
) -> list[list[str]]:
    """Decodes the target tokens of each learned turn."""
    runs: list[list[int]] = []
    for ids, turns in conversations:
        for turn in turns:
            runs.append([])
            for span in turn:
                runs[-1] += ids[span.start : span.stop]
    replies = iter(decode(runs))
    return [list(islice(replies, len(each.spans))) for each in conversations]


def has_empty_reply(conversation: Conversation) -> bool:
    replies = (conversation.messages[turn] for turn in conversation.learned)
    return any(not (each["content"].strip() or _parts(each)) for each in replies)


def missing_tool_call(conversation: Conversation, rendered: Rendered) -> str | None:
    """Returns the name of a tool whose call should be learned, but is missing from the rendered turn."""
    for turn, written in zip(conversation.learned, rendered.replies, strict=True):
        if "tool_calls" in (message := conversation.messages[turn]):
            texts = [text for field, text in _parts(message) if field != "tool_calls" and text in written]
            for name, calls in Counter(_function_names(message["tool_calls"])).items():
                mentions = sum(text.count(name) for text in texts)
                if max(map(written.count, _spellings(name))) < calls + mentions:
                    return name
    return None


def missing_message(conversation: Conversation, rendered: Rendered) -> str | None:
    """Returns the role of a message that a learned reply answers, but that the template leaves out."""
    earlier = conversation.messages[: max(conversation.learned, default=0)]
    asked = [each for each in earlier if each["role"] not in (ASSISTANT, *_SYSTEM_ROLES)]
    shares = _shares_not_shown([each["content"] for each in asked], rendered)
    return next(
        (each["role"] for each, share in zip(asked, shares, strict=True) if share > _MAX_LOST_SHARE), None
    )


def count_rejected(counts: Counts, conversation: Conversation, reason: str) -> None:
    texts = (text for turn in conversation.learned for _, text in _parts(conversation.messages[turn]))
    target_counts.count_targets(counts, {reason: sum(map(len, texts))})


def count_kept(
    counts: Counts, conversation: Conversation, rendered: Rendered, replies: Sequence[str]
) -> None:
    remarks, total, lost = set(), 0, dict[str, int]()
    for turn, reply_text, reply in zip(conversation.learned, rendered.replies, replies, strict=True):
        message = conversation.messages[turn]
        parts = _parts(message)
        if weight_of(message) not in (0, 1):
            remarks.add(target_counts.ODD_WEIGHT)
        total += sum(len(text) for _, text in parts)
        if any(missing := _missing(parts, reply)):
            for cause, amount in _causes(parts, missing, reply_text):
                lost[cause] = lost.get(cause, 0) + amount
    if lost:
        remarks.add(target_counts.PART_OF_A_REPLY)
    if any(each["role"] not in ROLES for each in conversation.messages):
        remarks.add(target_counts.ODD_ROLE)
    if _lacks_context(conversation, rendered):
        remarks.add(target_counts.PART_OF_A_PROMPT)
    target_counts.count_targets(counts, {target_counts.LEARNED: total - sum(lost.values()), **lost})
    for remark in sorted(remarks):
        counts.note(remark, 1)


def _causes(parts: list[Part], missing: list[int], text: str) -> Iterator[tuple[str, int]]:
    """Attributes each lost character to the first stage that lacks it: the template or the tokenizer."""
    for (field, _), in_text, in_tokens in zip(parts, _missing(parts, text), missing, strict=True):
        in_text = min(in_text, in_tokens)
        amounts = {target_counts.left_out(field): in_text, target_counts.UNKNOWN: in_tokens - in_text}
        yield from ((cause, amount) for cause, amount in amounts.items() if amount)


def _lacks_context(conversation: Conversation, rendered: Rendered) -> bool:
    """Whether the template drops a system prompt or a tool, as it then does when the model is used."""
    prompts = [each["content"] for each in conversation.messages if each["role"] in _SYSTEM_ROLES]
    texts = [*prompts, *_function_names(conversation.tools)]
    return bool(texts) and max(_shares_not_shown(texts, rendered)) > _MAX_LOST_SHARE


def _shares_not_shown(texts: Sequence[str], rendered: Rendered) -> list[float]:
    """How much of each text the rendered conversation lacks, outside its replies."""
    parts = [("", text.strip()) for text in texts]
    edges = [0, *(edge for turn in rendered.spans for span in turn for edge in (span.start, span.stop)), None]
    shown = "".join(rendered.text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
    missing = _missing(parts, shown)
    return [lost / max(1, len(text)) for (_, text), lost in zip(parts, missing, strict=True)]


def _parts(message: Message) -> list[Part]:
    """Returns the pieces of a reply's text that should carry loss."""
    parts = [("content", message["content"])]
    if len(message) > 2:
        thoughts = {
            text: name for name in REASONING_FIELDS[::-1] if isinstance(text := message.get(name), str)
        }
        parts += [(name, text) for text, name in thoughts.items()]
        parts += [("refusal", text) for text in _leaves(message.get("refusal"))]
        for function in map(function_of, _as_list(message.get("tool_calls"))):
            texts = [function.get("name"), function.get("arguments", function.get("parameters"))]
            parts += [("tool_calls", text) for text in _leaves(texts)]
    return [(field, stripped) for field, text in parts if (stripped := text.strip())]


def _function_names(functions: Any) -> list[str]:
    return [name for each in _as_list(functions) if isinstance(name := function_of(each).get("name"), str)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _leaves(value: Any) -> Iterator[str]:
    """Yields a JSON value's keys, strings and numbers. Not true, false or null, whose spelling varies."""
    left = [value]
    while left:
        match each := left.pop():
            case dict():
                left += [*each, *each.values()]
            case list():
                left += each
            case str() | int() | float() if not isinstance(each, bool):
                yield str(each)


def _missing(parts: Sequence[Part], shown: str) -> list[int]:
    """Counts the characters of each part that `shown` lacks. Text in `shown` can match only one part."""
    if len(parts) == 1 and parts[0][1] in shown:  # nearly every reply
        return [0]
    missing, unmatched = [0] * len(parts), []
    # The longest first, as a short part may also lie within a long one.
    for index in sorted(range(len(parts)), key=lambda each: -len(parts[each][1])):
        for spelling in _spellings(parts[index][1]):
            if spelling in shown:
                shown = shown.replace(spelling, "\0", 1)
                break
        else:
            unmatched.append(index)
    if unmatched:
        units = Counter(_WORD_OR_CHARACTER.findall(shown))
        for index in unmatched:
            needed = Counter(_WORD_OR_CHARACTER.findall(parts[index][1]))
            missing[index] = sum(len(unit) * number for unit, number in (needed - units).items())
            units -= needed
    return missing


def _spellings(text: str) -> Iterator[str]:
    """Yields the text as it is, and escaped as in a JSON string."""
    yield text
    for only_ascii in (False, True):
        yield json.dumps(text, ensure_ascii=only_ascii)[1:-1]
