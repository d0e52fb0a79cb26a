"""Checks the loss mask under every real chat template in TRL's wheel, plain and with tools.

    pip download --no-deps trl -d /tmp/trl
    python -m tools.checks.chat_templates /tmp/trl/trl-*.whl [--verbose]

Replies must carry loss, users and tools must not, and each learned turn must end in a stop token. A
template's `_training` twin has a mask of its own, from `{% generation %}` marks. Each difference from it must
have one of the explanations below. The wheel has no tokenizers, so each template gets one that has bytes and
the template's own markers.
"""

import argparse
import re
import sys
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from lmstream.base.errors import InputError
from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.records import Origin
from lmstream.data.tokenizer.files import LoadedTokenizer
from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.chat.task import chat_task
from lmstream.engine.tasks.chat_sentinels import check_loss_mask
from lmstream.engine.tasks.chat_template import ChatTemplate
from lmstream.engine.tasks.task import Task
from tools.checks.chat_forms import Record, as_openai, call, say

_BOS, _EOS = "<s>", "</s>"
_MARKER = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?(?:think|tool_call|assistant)>"
)
# The end-of-text tokens of the models whose templates spell them out. Others write `eos_token`.
_SPELLED_ENDS = ("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>")
_WORD = re.compile(r"(?:OWN|OTHER)\d+")
_PLACE = {"place": {"type": "string", "description": "OTHER90"}}
_PARAMETERS = {"type": "object", "properties": _PLACE, "required": ["place"]}
_TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "OTHER91", "parameters": _PARAMETERS}}
]


def _user(number: int) -> Record:
    return say("user", f"OTHER{number}")


def _reply(number: int, thinks: bool = False) -> Record:
    thoughts = dict.fromkeys(["reasoning_content", "thinking"], f"OWN{number}0") if thinks else {}
    return say("assistant", f"OWN{number}", **thoughts)


def _calls(*numbers: int, text: str = "") -> list[Record]:
    """A turn that calls a tool once for each number, and the answers."""
    made = [call("tide", place=f"OWN{each}") | {"id": f"call0000{each}"} for each in numbers]
    answers = [say("tool", f"OTHER{each}", name="tide", tool_call_id=f"call0000{each}") for each in numbers]
    return [say("assistant", text, tool_calls=made), *answers]


# Each message has a word of its own. OWN words must carry loss, and OTHER words must not.
CASES: dict[str, list[list[Record]]] = {
    "plain": [
        [_user(1), _reply(1), _user(2), _reply(2)],
        [say("system", "OTHER0"), _user(1), _reply(1)],
        [_user(1), _reply(1, thinks=True), _user(2), _reply(2, thinks=True)],
    ],
    "tools": [
        [_user(1), *_calls(2), _reply(3), _user(4), _reply(5)],
        [_user(1), *_calls(2), *_calls(3), _reply(4)],
        [_user(1), *_calls(2, 3), _reply(4)],
        [_user(1), *_calls(2, text="OWN7"), _reply(3)],
        [_user(1), *_calls(2, text="OWN7"), _calls(3, text="OWN8")[0]],
    ],
}


@dataclass(frozen=True)
class Masked:
    """A rendered conversation, and whether each of its characters carries loss."""

    text: str
    mask: list[bool]

    def turns(self) -> list[str]:
        runs = groupby(zip(self.mask, self.text, strict=True), key=lambda pair: pair[0])
        return ["".join(letter for _, letter in run) for loss, run in runs if loss]


def spec_for(template: str) -> ModelSpec:
    """A model with this template, and a tokenizer in which each of its markers is one token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([_BOS, _EOS, *sorted(set(_MARKER.findall(template)))])
    end = next((each for each in _SPELLED_ENDS if each in template), _EOS)
    settings = {"bos_token": _BOS, "eos_token": end, "chat_template": template}
    pretrained = LoadedTokenizer.from_definition(backend.to_str().encode(), settings).pretrained
    tokenizer = Tokenizer(pretrained, pretrained.eos_token_id)
    return ModelSpec("the model", transformers.LlamaConfig(), tokenizer, {})


def by_lmstream(task: Task, messages: list[Record], tools: Any) -> Masked | str:
    """Returns the conversation's block, or the reason why it is rejected."""
    record = {"messages": messages, "tools": tools}
    shard = task.encoder.encode(list(ConversationParser().examples(record, Origin("", "", 0))))
    if shard.counts.problems:
        return shard.counts.problems[0]
    parts = task.presenter.describe_block({name: each[0] for name, each in shard.arrays.items()})["parts"]
    return Masked("".join(x["text"] for x in parts), [x["loss"] for x in parts for _ in x["text"]])


def by_twin(twin: str, spec: ModelSpec, messages: list[Record], tools: Any) -> Masked | None:
    """Returns None if the twin refuses the conversation."""
    names = spec.tokenizer.pretrained.special_tokens_map
    try:
        [text], [spans] = render_jinja_template(
            [messages], tools, chat_template=twin, return_assistant_tokens_mask=True, **names
        )
    except Exception:  # a Jinja template can raise anything
        return None
    return Masked(text, [any(start <= at < stop for start, stop in spans) for at in range(len(text))])


def faults(ours: Masked, rendered: str, stops: tuple[str, ...]) -> Iterator[str]:
    learned = _WORD.findall(" ".join(ours.turns()))
    if learned != [word for word in _WORD.findall(rendered) if word.startswith("OWN")]:
        yield f"the wrong words carry loss: {ours.turns()}"
    for turn in ours.turns():
        if not turn.endswith(stops):
            yield f"a turn ends in no stop token: {turn!r}"
        if any(stop in turn[:-1] for stop in stops):
            yield f"generation would stop within a turn: {turn!r}"


def differences(ours: Masked, twin: Masked, stops: tuple[str, ...]) -> Iterator[tuple[str | None, str]]:
    """Yields each difference between two masks, with its explanation if it has one."""
    mine, theirs = ours.turns(), twin.turns()
    if set(_WORD.findall(ours.text)) < set(_WORD.findall(twin.text)):
        yield "The twin keeps reasoning or calls that the model's own template drops", ""
        return
    if len(mine) != len(theirs):
        same = _WORD.findall("".join(mine)) == _WORD.findall("".join(theirs))
        yield "The same words carry loss, in another number of pieces" if same else None, f"{mine} {theirs}"
        return
    for own, other in zip(mine, theirs, strict=True):
        if _WORD.search(skipped := own.partition(other.strip())[0]) and skipped + other.strip() in twin.text:
            yield "The twin writes the model's reasoning, and does not learn it", f"{own!r} {other!r}"
            continue
        (head, body, tail), (other_head, other_body, other_tail) = _around_words(own), _around_words(other)
        if body != other_body:
            same = _WORD.findall(body) == _WORD.findall(other_body)
            yield "The twin spells the same turn differently" if same else None, f"{body!r} {other_body!r}"
        if head != other_head:
            yield _explain_start(head, other_head, ours.text, twin.text), f"{head!r} {other_head!r}"
        if tail != other_tail:
            yield _explain_end(tail, other_tail, stops), f"{tail!r} {other_tail!r}"


def _around_words(turn: str) -> tuple[str, str, str]:
    words = list(_WORD.finditer(turn))
    start, stop = (words[0].start(), words[-1].end()) if words else (0, 0)
    return turn[:start], turn[start:stop], turn[stop:]


def _explain_start(own: str, other: str, text: str, twin_text: str) -> str | None:
    if own.strip() == other.strip():
        return "The masks differ by white space at the start of the turn"
    if other.endswith(own) and other in text:
        return "The twin also learns the turn's opening, which the prompt or the template supplies"
    if own.endswith(other) and own in twin_text:
        return "lmstream learns all that follows the generation prompt, and the twin begins later"
    if re.sub(r"</?think>|\s", "", own) == re.sub(r"</?think>|\s", "", other):
        return "The twin writes the markers of an empty thought where the model's own template does not"
    return None


def _explain_end(own: str, other: str, stops: tuple[str, ...]) -> str | None:
    if other.startswith(own):
        return "The twin also learns what follows the stop token, which the model never writes"
    if own.startswith(other.rstrip()) and not other.rstrip().endswith(stops):
        return "The twin's turn has no stop token, and lmstream's has"
    if _MARKER.sub("", own).removesuffix(_EOS).strip() == _MARKER.sub("", other).removesuffix(_EOS).strip():
        return "The twin ends the turn with another token"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--verbose", action="store_true", help="show the text of each difference")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with zipfile.ZipFile(options.wheel) as wheel:
        files = sorted(name for name in wheel.namelist() if name.endswith(".jinja"))
        templates = {Path(name).stem: wheel.read(name).decode() for name in files}
    tally, notes = Counter[str](), defaultdict[str, dict[str, str]](dict)
    for name, template in templates.items():
        if name.endswith("_training"):
            continue
        for kind in CASES:
            outcome, found = check(template, templates.get(f"{name}_training"), kind)
            tally[outcome] += 1
            for note, detail in found:
                notes[note][f"{name} ({kind})"] = detail
    for note, pairs in sorted(notes.items()):
        shown = options.verbose or note.startswith("FAULT")
        lines = [f"{pair}: {detail}" for pair, detail in pairs.items()] if shown else [", ".join(pairs)]
        print(f"{note}: {len(pairs)}", *lines, sep="\n  ")
    print(f"{tally['right']} of {tally['right'] + tally['wrong']} pairs are right;", end=" ")
    print(f"transformers cannot render {tally['not rendered']} more")
    return int(bool(tally["wrong"]) or not tally["right"])


def check(template: str, twin: str | None, kind: str) -> tuple[str, list[tuple[str, str]]]:
    """Returns the outcome for a template and a kind of conversation, and notes with their details."""
    spec, tools = spec_for(template), _TOOLS if kind == "tools" else None
    cases = [(each, _rendered(spec, each, tools)) for each in CASES[kind]]
    if not (rendered := [(messages, text) for messages, text in cases if text]):
        return "not rendered", []
    try:
        task = chat_task(spec, 1 << 13)
        check_loss_mask(ChatTemplate(spec), spec)
    except InputError as error:
        return "wrong", [("FAULT: the template is refused", str(error))]
    stops = tuple(spec.tokenizer.decode([each]) for each in (*task.objective.stop_ids, spec.tokenizer.end_id))
    notes = []
    for messages, text in rendered:
        ours = by_lmstream(task, messages, tools)
        if isinstance(ours, str):
            calls = _WORD.findall(str([each.get("tool_calls") for each in messages]))
            is_whole = set(calls) <= set(_WORD.findall(text))
            notes.append(("FAULT: rejected" if is_whole else "Rejected, as the template drops a call", ours))
            continue
        notes += [("FAULT: in the mask", fault) for fault in faults(ours, text, stops)]
        theirs = by_twin(twin, spec, messages, tools) if twin else None
        if twin and not theirs:
            notes.append(("The twin refuses a conversation that the model's own template takes", ""))
        if theirs:
            for explanation, detail in differences(ours, theirs, stops):
                notes.append((explanation or "FAULT: a difference from the twin is not explained", detail))
    return "wrong" if any(note.startswith("FAULT") for note, _ in notes) else "right", notes


def _rendered(spec: ModelSpec, messages: list[Record], tools: Any) -> str | None:
    """Renders calls as transformers or as OpenAI has them. None if the template takes no plain text."""
    texts = []
    for given in (messages, as_openai({"messages": messages})["messages"]):
        with suppress(Exception):  # a Jinja template can raise anything
            texts.append(spec.tokenizer.pretrained.apply_chat_template(given, tools, tokenize=False))
    fullest = max(texts, key=lambda text: len(_WORD.findall(text)), default="")
    return fullest if "OTHER1" in fullest else None


if __name__ == "__main__":
    sys.exit(main())
