"""Tiny real models and generated records for the supervised tasks. Downloads nothing."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from tools import tiny

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_WORDS = ["good", "bad", "where", "is", "the", "key", "gold", "silver", "iron"]
_FILLERS = tiny.prose(300).replace(".", "").split()
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def write_bert(folder: Path, **shape: Any) -> Path:
    """As pretraining leaves one: with a head for masked words only."""
    letters = [chr(code) for code in range(ord("!"), ord("~") + 1) if not chr(code).isupper()]
    pieces = [*_SPECIAL, *letters, *(f"##{each}" for each in letters), *_WORDS, *_FILLERS]
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    sizes = {"vocab_size": len(vocabulary), "max_position_embeddings": tiny.POSITIONS, **_SHAPE}
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes | shape)).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def write_chat_model(
    folder: Path, family: str = "llama", template: str | None = CHATML, **shape: Any
) -> Path:
    tiny.write_model(folder, family, vocab_size=tiny.VOCABULARY + 2, **shape)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def reviews(number: int, seed: int = 0) -> list[dict[str, Any]]:
    """One word of each text gives its label away."""
    chance, records = random.Random(seed), []
    for _ in range(number):
        label = chance.choice(["good", "bad"])
        text = f"{_words(chance, 0, 4)} {label} {_words(chance, 0, 4)}".strip()
        records.append({"text": text, "text_pair": _words(chance, 1, 6), "label": label})
    return records


def questions(number: int, seed: int = 0, words: int = 25) -> list[dict[str, Any]]:
    """The answer is the only metal in its context."""
    chance, records = random.Random(seed), []
    for each in range(number):
        before, answer = f"{_words(chance, 1, words)} ", chance.choice(["Gold", "Silver", "Iron"])
        context = f"{before}{answer} {_words(chance, 1, words)}"
        answers = {"text": [answer], "answer_start": [len(before)]}
        records.append(
            {"id": f"q{each}", "question": "Where is the key?", "context": context, "answers": answers}
        )
    return records


def conversations(number: int, seed: int = 0) -> list[dict[str, Any]]:
    chance = random.Random(seed)
    turns = [["user", "assistant"] * chance.randint(1, 2) for _ in range(number)]
    return [
        {"messages": [{"role": role, "content": _words(chance, 1, 2)} for role in roles]} for roles in turns
    ]


def as_lines(records: Iterable[Any]) -> str:
    return "".join(f"{json.dumps(record)}\n" for record in records)


def _words(chance: random.Random, least: int, most: int) -> str:
    return " ".join(chance.choices(_FILLERS, k=chance.randint(least, most)))
