"""Checks that conversations give the tokens of `apply_chat_template`, in every form and file format.

    python -m tools.checks.chat_forms HuggingFaceTB/SmolLM2-135M-Instruct [MODEL ...]

It downloads each model's config and tokenizer, and no weights.
"""

import csv
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from lmstream.base.errors import InputError
from lmstream.base.progress import no_progress
from lmstream.data.files.listing import list_corpus
from lmstream.data.files.plan import Plan
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.records import BadText, ReadOptions, Text
from lmstream.engine.model.spec import ModelSpec, load_model_spec
from lmstream.engine.tasks.chat.task import chat_task
from lmstream.engine.tasks.task import Task

Record = dict[str, Any]
Encoded = tuple[list[int], list[int]]  # a conversation's tokens, and those of them that carry loss

_BLOCK_SIZE = 2048
_SHAREGPT_ROLES = {"user": "human", "assistant": "gpt", "tool": "observation", "system": "system"}


def say(role: str, content: str, **others: Any) -> Record:
    return {"role": role, "content": content, **others}


def call(name: str, **arguments: Any) -> Record:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name: str, **types: str) -> Record:
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}


# As `apply_chat_template` takes them.
CONVERSATIONS: list[Record] = [
    {"messages": [say("user", "Translate.\n\nGood day"), say("assistant", 'Добрый день, "друг"')]},
    {"messages": [say("system", "Be brief."), say("user", "Count, to 2"), say("assistant", "1\n2")]},
    {"messages": [say("user", "Hi"), say("assistant", "Hello"), say("user", "Bye"), say("assistant", "Ok")]},
    {
        "messages": [
            say("user", "High tide?"),
            say("assistant", "", tool_calls=[call("tide", port="Brest")]),
            say("tool", '{"at": "06:12"}'),
            say("assistant", "At 06:12."),
        ],
        "tools": [tool("tide", port="string")],
    },
    {
        "messages": [
            say("user", "Rain?"),
            say("assistant", "I will look.", tool_calls=[call("weather", city="Köln", days=2)]),
        ],
        "tools": [tool("weather", city="string", days="integer")],
    },
]


def as_openai(conversation: Record) -> Record:
    def written(message: Record) -> Record:
        functions = [each["function"] for each in message.get("tool_calls", ())]
        calls = [
            {"type": "function", "function": each | {"arguments": json.dumps(each["arguments"])}}
            for each in functions
        ]
        return message | {"content": message["content"] or None, "tool_calls": calls} if calls else message

    return conversation | {"messages": list(map(written, conversation["messages"]))}


def as_sharegpt(conversation: Record) -> Record:
    turns = []
    for each in conversation["messages"]:
        turns += [{"from": _SHAREGPT_ROLES[each["role"]], "value": each["content"]}] * bool(each["content"])
        for made in each.get("tool_calls", ()):
            turns.append({"from": "function_call", "value": json.dumps(made["function"])})
    tools = json.dumps([each["function"] for each in conversation.get("tools", ())])
    return {"conversations": turns, "tools": tools}


def as_prompt(conversation: Record) -> Record | None:
    *before, asked, reply = conversation["messages"]
    if "tools" in conversation or any(each["role"] != "system" for each in before):
        return None
    system = {"system": before[0]["content"]} if before else {}
    return {"prompt": asked["content"], "completion": reply["content"], **system}


def as_prompt_messages(conversation: Record) -> Record | None:
    messages = conversation["messages"]
    first = [each["role"] for each in messages].index("assistant")
    return {"prompt": messages[:first], "completion": messages[first:], "tools": conversation.get("tools")}


def as_alpaca(conversation: Record) -> Record | None:
    if not (record := as_prompt(conversation)):
        return None
    instruction, _, given = record.pop("prompt").partition("\n\n")
    return {"instruction": instruction, "input": given, "output": record.pop("completion"), **record}


FORMS: dict[str, Callable[[Record], Record | None]] = {
    "messages": dict,
    "openai": as_openai,
    "sharegpt": as_sharegpt,
    "alpaca": as_alpaca,
    "prompt": as_prompt,
    "prompt-messages": as_prompt_messages,
}
FILES = ("a.json", "a.jsonl", "a.parquet", "text.parquet", "a.csv")


def write(path: Path, records: list[Record]) -> Path:
    """In a CSV file and in `text.parquet`, lists are JSON text."""
    names = list(dict.fromkeys(name for record in records for name in record))
    rows = [{name: record.get(name) for name in names} for record in records]
    flat = [{name: json.dumps(x) if isinstance(x, list) else x for name, x in row.items()} for row in rows]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(flat if path.stem == "text" else rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([names, *(row.values() for row in flat)])
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    else:
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def encoded(task: Task, path: Path) -> list[Encoded | None]:
    """None for a conversation that the task rejects."""
    listing, found = list_corpus("data.train", str(path)), list[Encoded | None]()
    plan = Plan(listing.files)
    reader = PieceReader(
        listing.root, ReadOptions(parser=ConversationParser()), plan.piece_bytes, no_progress
    )
    for record in reader.records(plan.piece(0)):
        if not isinstance(record, Text):
            raise ValueError(record.problem if isinstance(record, BadText) else "not a conversation")
        if not len(shard := task.encoder.encode([record])):
            found.append(None)
            continue
        tokens, learned, length = (shard.arrays[name][0] for name in ("tokens", "learned", "lengths"))
        found.append((tokens[:length].tolist(), tokens[learned].tolist()))
    return found


def reference(pretrained: Any, conversation: Record) -> Encoded | None:
    """By `transformers` alone, for a template that writes a turn the same whatever follows it."""
    messages = conversation["messages"]

    def ids(some: list[Record], prompting: bool = False) -> list[int]:
        found = pretrained.apply_chat_template(
            some, conversation.get("tools"), add_generation_prompt=prompting
        )
        return list(found["input_ids"])

    targets = []
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            turn = ids(messages[: place + 1])[len(ids(messages[:place], prompting=True)) :]
            if any(
                x["function"]["name"] not in pretrained.decode(turn) for x in message.get("tool_calls", ())
            ):
                return None
            while turn[-1] not in pretrained.added_tokens_decoder:  # a line break may follow the end token
                turn.pop()
            targets += turn
    return ids(messages), targets


def differences(spec: ModelSpec, folder: Path) -> Iterator[str]:
    task = chat_task(spec, _BLOCK_SIZE)
    expected = [reference(spec.tokenizer.pretrained, each) for each in CONVERSATIONS]
    for (form, convert), name in product(FORMS.items(), FILES):
        records = {place: record for place, x in enumerate(CONVERSATIONS) if (record := convert(x))}
        found = encoded(task, write(folder / name, list(records.values())))
        for place, own in zip(records, found, strict=True):
            if own != expected[place]:
                yield f"{form} in {name}, conversation {place + 1}"


def main() -> int:
    failed = False
    for name in sys.argv[1:]:
        try:
            spec = load_model_spec(name)
        except InputError as error:
            print(f"{name}: not tried: {error}")
            failed = True
            continue
        with tempfile.TemporaryDirectory() as folder:
            found = list(differences(spec, Path(folder)))
        lost = sum(reference(spec.tokenizer.pretrained, each) is None for each in CONVERSATIONS)
        print(f"{name}: {len(FORMS) * len(FILES)} files, {len(found)} differences", *found, sep="\n  ")
        print(f"  {lost} of {len(CONVERSATIONS)} conversations have calls that its template leaves out")
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
