"""Checks that what a conversation says has reached its tokens, and counts what has not.

It knows no template: it looks for the record's own text in the tokens that carry loss.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from lmstream.corpus.conversations import Conversation
from lmstream.corpus.messages import ASSISTANT, ROLES, Message, function_of, weight_of
from lmstream.data import target_counts
from lmstream.data.counts import Counts
from lmstream.tasks.chat_template import Marked, Tokenized

_REASONING = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
# Whole words, so that a lost text is not found again letter by letter in the rest.
_UNIT = re.compile(r"[A-Za-z]+|.", re.DOTALL)
_MUCH_OF_A_MESSAGE = 0.1

Part = tuple[str, str]  # a message's field, and some text of it


class Taught(NamedTuple):
    """One turn's targets, as text again."""

    whole: str
    within_block: str


def taught_by(
    conversations: Sequence[Tokenized], width: int, decode: Callable[[list[list[int]]], list[str]]
) -> list[list[Taught]]:
    turns = [(ids, span) for ids, spans in conversations for span in spans]
    wholes = decode([ids[span.start : span.stop] for ids, span in turns])
    cut = iter(decode([ids[span.start : width] for ids, span in turns if span.stop > width]))
    taught = (
        Taught(whole, next(cut) if span.stop > width else whole)
        for (_, span), whole in zip(turns, wholes, strict=True)
    )
    return [list(islice(taught, len(each.spans))) for each in conversations]


def unwritten_call(conversation: Conversation, marked: Marked) -> str | None:
    """The name of a tool whose call should be learned, and is not in its turn."""
    for turn, written in zip(conversation.learned, marked.replies, strict=True):
        if "tool_calls" in (message := conversation.messages[turn]):
            said = [text for field, text in _parts(message) if field != "tool_calls" and text in written]
            for name, calls in Counter(_names(message["tool_calls"])).items():
                mentions = sum(text.count(name) for text in said)
                if max(map(written.count, _spellings(name))) < calls + mentions:
                    return name
    return None


def count_rejected(counts: Counts, conversation: Conversation, reason: str) -> None:
    said = (text for turn in conversation.learned for _, text in _parts(conversation.messages[turn]))
    target_counts.count_targets(counts, {reason: sum(map(len, said))})


def count_kept(counts: Counts, conversation: Conversation, marked: Marked, taught: Sequence[Taught]) -> None:
    remarks, total, lost = set(), 0, dict[str, int]()
    for turn, rendered, reply in zip(conversation.learned, marked.replies, taught, strict=True):
        message = conversation.messages[turn]
        if not (parts := _parts(message)):
            remarks.add(target_counts.EMPTY_REPLY)
        if weight_of(message) not in (0, 1):
            remarks.add(target_counts.ODD_WEIGHT)
        total += sum(len(text) for _, text in parts)
        if any(missing := _missing(parts, reply.within_block)):
            for cause, amount in _causes(parts, missing, rendered, reply):
                lost[cause] = lost.get(cause, 0) + amount
    if lost.keys() - {target_counts.CUT_OFF}:  # which is noted as truncation
        remarks.add(target_counts.PART_OF_A_REPLY)
    if any(each["role"] not in ROLES for each in conversation.messages):
        remarks.add(target_counts.ODD_ROLE)
    if _lacks_context(conversation, marked):
        remarks.add(target_counts.PART_OF_A_PROMPT)
    target_counts.count_targets(counts, {target_counts.LEARNED: total - sum(lost.values()), **lost})
    for remark in sorted(remarks):
        counts.note(remark, 1)


def _causes(parts: list[Part], missing: list[int], rendered: str, reply: Taught) -> Iterator[tuple[str, int]]:
    """Each lost character is put down to the first stage that lacks it."""
    unspelt = missing if reply.whole is reply.within_block else _missing(parts, reply.whole)
    stages = zip(parts, _missing(parts, rendered), unspelt, missing, strict=True)
    for (field, _), in_text, in_tokens, in_block in stages:
        in_tokens = min(in_tokens, in_block)
        in_text = min(in_text, in_tokens)
        amounts = {
            target_counts.left_out(field): in_text,
            target_counts.UNKNOWN: in_tokens - in_text,
            target_counts.CUT_OFF: in_block - in_tokens,
        }
        yield from ((cause, amount) for cause, amount in amounts.items() if amount)


def _lacks_context(conversation: Conversation, marked: Marked) -> bool:
    """Earlier replies are not looked for: templates drop their reasoning on purpose."""
    others = [each["content"].strip() for each in conversation.messages if each["role"] != ASSISTANT]
    parts = [("", text) for text in [*others, *_names(conversation.tools)]]
    edges = [0, *(edge for span in marked.spans if span for edge in (span.start, span.stop)), None]
    shown = "".join(marked.text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
    missing = _missing(parts, shown)
    return any(lost > _MUCH_OF_A_MESSAGE * len(text) for (_, text), lost in zip(parts, missing, strict=True))


def _parts(message: Message) -> list[Part]:
    """The text of a reply that should carry loss."""
    parts = [("content", message["content"])]
    if len(message) > 2:
        thoughts = {text: name for name in _REASONING[::-1] if isinstance(text := message.get(name), str)}
        parts += [(name, text) for text, name in thoughts.items()]
        parts += [("refusal", text) for text in _leaves(message.get("refusal"))]
        for function in map(function_of, _listed(message.get("tool_calls"))):
            said = [function.get("name"), function.get("arguments", function.get("parameters"))]
            parts += [("tool_calls", text) for text in _leaves(said)]
    return [(field, stripped) for field, text in parts if (stripped := text.strip())]


def _names(functions: Any) -> list[str]:
    return [name for each in _listed(functions) if isinstance(name := function_of(each).get("name"), str)]


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given] if given else []


def _leaves(value: Any) -> Iterator[str]:
    """Keys, texts and numbers. Templates spell true, false and null in many ways."""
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
    """How many characters of each part are not in `shown`. Nothing there stands for two parts."""
    missing, broken = [0] * len(parts), []
    # The longest first, as a short part may also lie within a long one.
    for place in sorted(range(len(parts)), key=lambda each: -len(parts[each][1])):
        for spelling in _spellings(parts[place][1]):
            if spelling in shown:
                shown = shown.replace(spelling, "\0", 1)
                break
        else:
            broken.append(place)
    if broken:
        units = Counter(_UNIT.findall(shown))
        for place in broken:
            own = Counter(_UNIT.findall(parts[place][1]))
            missing[place] = sum(len(unit) * number for unit, number in (own - units).items())
            units -= own
    return missing


def _spellings(text: str) -> Iterator[str]:
    """As it is, and as within a JSON string."""
    yield text
    for only_ascii in (False, True):
        yield json.dumps(text, ensure_ascii=only_ascii)[1:-1]
