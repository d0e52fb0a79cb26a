"""The shapes of the checks' models, and how they are written. The weights are random."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file

from tools import tiny, tiny_tasks
from tools.checks.gpu.check import Machine
from tools.tiny_published import write_published

_POSITIONS = 8192
_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 512,
    "layer_types": ["linear_attention", "full_attention"],
}


@dataclass(frozen=True)
class Shape:
    """A family of `transformers`, and the settings of its config."""

    family: str
    settings: Mapping[str, Any]

    def changed(self, **settings: Any) -> Self:
        return replace(self, settings={**self.settings, **settings})

    def small(self) -> Self:
        return self.changed(**{name: size for name, size in _SMALL.items() if name in self.settings})

    def sized_for(self, machine: Machine) -> Self:
        return self.small() if machine.small else self

    def write(self, folder: Path, device: str = "cpu") -> Path:
        """In bf16, with a chat template. The `device` draws the weights, which takes a CPU long."""
        settings = {"max_position_embeddings": _POSITIONS, **self.settings}
        if self.family == "llama":
            tiny.write_large_llama(folder, torch.device(device), **settings)
        else:
            tiny.write_model(folder, self.family, torch.bfloat16, **settings)
        tokenizer = tiny.byte_level_tokenizer()
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
        tokenizer.chat_template = tiny_tasks.CHATML
        tokenizer.save_pretrained(folder)
        return folder


def write_family(folder: Path, family: str) -> Path:
    """A tiny model in its published form, whose gradient in bf16 is close to that in fp32."""
    write_published(folder, family)
    if family == "gemma4":  # it leaves the scaling of its scores to these weights, which start at 1
        path = folder / "model.safetensors"
        tensors = {
            name: each / 8 if name.endswith("q_norm.weight") else each.clone()
            for name, each in load_file(path).items()
        }
        save_file(tensors, path, metadata={"format": "pt"})
    return folder


LLAMA_1B = Shape(  # Llama 3.2's
    "llama",
    {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "tie_word_embeddings": True,
    },
)
LLAMA_8B = LLAMA_1B.changed(  # Llama 3's
    hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, tie_word_embeddings=False
)
TINY_LLAMA = LLAMA_8B.small().changed(hidden_size=128, intermediate_size=256)

# These have few layers, so that the Trainer compiles them in time, and a vocabulary that is cut to match.
LLAMA_8B_SLICE = LLAMA_8B.changed(num_hidden_layers=2, vocab_size=8192)
HYBRID = Shape(
    "qwen3_5_text",
    {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "vocab_size": 8192,
    },
)
EXPERTS = Shape(
    "qwen3_moe",
    {
        "hidden_size": 1024,
        "moe_intermediate_size": 512,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": 8192,
    },
)
