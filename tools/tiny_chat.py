"""A tiny model that really chats: it answers in a few words, sometimes refuses, and ends its turn."""

import random
from pathlib import Path

import torch
import transformers

from tools import tiny, tiny_tasks

REFUSAL = "Sorry."
_STEPS, _ROWS = 100, 8


def write_chatting_model(folder: Path) -> Path:
    tiny_tasks.write_chat_model(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token=tiny.END)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    optimizer, chance = torch.optim.AdamW(model.parameters(), lr=1e-2), random.Random(0)
    words = tiny.prose(24).replace(".", "").split()

    def phrase() -> str:
        return " ".join(chance.choices(words, k=chance.randint(1, 3)))

    def exchange() -> list[dict[str, str]]:
        reply = REFUSAL if chance.random() < 0.25 else f"{phrase()}."
        return [{"role": "user", "content": f"{phrase()}?"}, {"role": "assistant", "content": reply}]

    for _ in range(_STEPS):
        conversations = [exchange() + exchange() for _ in range(_ROWS)]
        batch = tokenizer.apply_chat_template(
            conversations, padding=True, return_tensors="pt", return_dict=True
        )
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model(input_ids=batch["input_ids"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder
