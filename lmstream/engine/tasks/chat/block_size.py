"""Chooses the block size of a chat run from the lengths of a sample of its conversations."""

from collections.abc import Sequence
from contextlib import suppress

from lmstream.data.portable import prepared_with
from lmstream.data.scan import TextScanner
from lmstream.data.texts.conversations import Conversation
from lmstream.data.texts.records import BadRecordError, PortableSample
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.chat_template import ChatTemplate
from lmstream.engine.tasks.isolation import next_power_of_two

_MEASURED = 16  # conversations that are tokenized, among the longest
_OUTLIERS_ONE_IN = 100
_ROOM_FOR_OUTLIERS = 4  # times the size that holds the others


def choose_block_size(spec: ModelSpec, scanners: Sequence[TextScanner], least: int) -> int:
    """Returns the size that every corpus needs. Portable shards have theirs already."""
    template, size = ChatTemplate(spec), least
    for scanner in scanners:
        conversations = []
        for record in scanner.sample():
            if isinstance(record, Conversation):
                conversations.append(record)
            elif isinstance(record, PortableSample) and (
                prepared := prepared_with(record, "data.block_size")
            ):
                return int(prepared)
        if conversations:
            size = max(size, _size_for(conversations, template, spec, least))
    return size


def size_to_hold(longest: Sequence[int], usual: int, least: int, limit: int | None) -> int:
    """Returns a power of two that holds `usual`, and those of the `longest` that are not far beyond it.

    One huge conversation must not set the memory and the tokens of every step.
    """
    most = _ROOM_FOR_OUTLIERS * next_power_of_two(max(usual, least))
    most = min(most, limit or most)
    needed = max((length for length in longest if length <= most), default=most)
    return min(most, next_power_of_two(max(needed, least)))


def _size_for(conversations: list[Conversation], template: ChatTemplate, spec: ModelSpec, least: int) -> int:
    ranked = sorted(conversations, key=_rough_size, reverse=True)
    outliers = len(ranked) // _OUTLIERS_ONE_IN
    spread = {outliers * each // _MEASURED for each in range(_MEASURED)}
    ranks = sorted(spread | set(range(outliers, min(len(ranked), outliers + _MEASURED))))
    lengths = {}
    for rank in ranks:
        with suppress(BadRecordError):  # it is counted when the run reads it
            text = template.render_conversation(ranked[rank]).text
            lengths[rank] = len(
                spec.tokenizer.pretrained.encode(text, add_special_tokens=False, verbose=False)
            )
    usual = max((length for rank, length in lengths.items() if rank >= outliers), default=least)
    return size_to_hold(list(lengths.values()) or [least], usual, least, spec.positions)


def _rough_size(conversation: Conversation) -> int:
    """In bytes, which follow tokens more closely than characters do across scripts."""
    return len(repr((conversation.messages, conversation.tools)).encode())
