"""Tiny real models and generated text, for the tests and the benchmarks. Downloads nothing."""

import json
import random
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

LATIN = "abcdefghijklmnop"
CYRILLIC = "абвгдежзиклмнопр"
END = "<|endoftext|>"
VOCABULARY = 400
POSITIONS = 128

_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_ZIPF = list(accumulate(1 / rank for rank in range(1, 301)))  # the cumulative weight of each word


@cache
def _lexicon(letters: str) -> list[str]:
    chance = random.Random(letters)
    return ["".join(chance.choices(letters, k=chance.randint(2, 7))) for _ in _ZIPF]


def prose(words: int, seed: int = 0, letters: str = LATIN) -> str:
    """Lines of made-up words with Zipf's frequencies, so that there is something to learn."""
    drawn = random.Random(seed).choices(_lexicon(letters), cum_weights=_ZIPF, k=words)
    return ".\n".join(" ".join(drawn[start : start + 12]) for start in range(0, words, 12)) + ".\n"


def byte_level_tokenizer() -> Any:
    backend = Tokenizer.from_str(_trained_tokenizer())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, bos_token=END)


@cache
def _trained_tokenizer() -> str:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([prose(3000), prose(3000, letters=CYRILLIC)], trainer)
    return str(backend.to_str())


def write_encoder(folder: Path, family: str = "bert", **shape: Any) -> Path:
    """A masked model with random weights, and a tokenizer that frames a text as RoBERTa's does."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({f"{role}_token": f"<{role}>" for role in ("cls", "sep", "pad", "mask")})
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(
        ("<sep>", tokenizer.sep_token_id), ("<cls>", tokenizer.cls_token_id), add_prefix_space=False
    )
    sizes = {"vocab_size": len(tokenizer), "intermediate_size": 64, "pad_token_id": tokenizer.pad_token_id}
    positions = {"max_position_embeddings": POSITIONS + len(tokenizer) * (family == "roberta")}
    config = transformers.AutoConfig.for_model(family, **_SHAPE | sizes | positions | shape)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_model(folder: Path, family: str = "gpt2", dtype: torch.dtype = torch.float32, **shape: Any) -> Path:
    """A model of a real architecture with random weights, and its tokenizer."""
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS, **_SHAPE}
    if family != "gpt2":
        sizes["intermediate_size"] = 64
    config = transformers.AutoConfig.for_model(
        family, **sizes | {"bos_token_id": 0, "eos_token_id": 0} | shape
    )
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def write_coarse_model(folder: Path, dtype: torch.dtype = torch.float32, offset: float = 1000) -> Path:
    """As in the small Pythias, its keys share an offset, beside which bf16 loses their differences."""
    model = transformers.AutoModelForCausalLM.from_pretrained(write_model(folder, initializer_range=0.3))
    width = model.config.hidden_size
    for layer in model.transformer.h:
        layer.attn.c_attn.bias.data[width : 2 * width] = offset
    model.to(dtype).save_pretrained(folder)
    return folder


def write_large_llama(folder: Path, device: torch.device, **shape: Any) -> Path:
    """A Llama in bf16, written a tensor at a time, so that it need not fit on the `device` that draws it."""
    config = transformers.LlamaConfig(bos_token_id=0, eos_token_id=0, dtype="bfloat16", **shape)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = dict(transformers.LlamaForCausalLM(config).named_parameters())
    files = {name: f"model-{number:05d}.safetensors" for number, name in enumerate(weights)}
    torch.manual_seed(0)
    for name, each in weights.items():
        values = torch.ones(each.shape, dtype=torch.bfloat16, device=device)
        save_file({name: (values.normal_(0, 0.02) if each.ndim > 1 else values).cpu()}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    byte_level_tokenizer().save_pretrained(folder)
    return folder
