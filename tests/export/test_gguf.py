"""GGUF exports, read back by transformers' own GGUF loader, and run in llama.cpp where that is installed."""

import shutil
import sys

import gguf
import pytest
import sentencepiece
import torch
import transformers

from tests.kit import STEADY
from tools import tiny, tiny_tasks
from tools.checks.llama_cpp import compare

QUIET = [*STEADY, "train.steps=1", "eval.blocks=0", "sample.every=off", "sample.tokens=64"]
# Large random weights make each token depend on its context and its position.
SHARP = {"initializer_range": 0.3}
GROUPED = SHARP | {"num_key_value_heads": 1}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
TEXTS = [tiny.prose(5, 1), tiny.prose(3, 2, tiny.CYRILLIC) + "\n  " + tiny.prose(2, 3)]


def exported(bench, *settings, dtype="f16"):
    run = bench.train(*QUIET, *settings)
    outcome = bench.cli("export", run, "--to", "gguf", "--format", "gguf", "--dtype", dtype)
    assert outcome.code == 0, outcome.err
    return bench.folder / f"gguf/model-{dtype}.gguf", run / "model"


@pytest.mark.parametrize(
    ("family", "shape", "dtype", "tolerance"),
    [("llama", GROUPED, "f16", 0.01), ("qwen2", GROUPED, "q8_0", 0.1)],
)
def test_an_independent_reader_gets_the_same_model(bench, family, shape, dtype, tolerance):
    path, folder = exported(
        bench, f"model.name={tiny.write_model(bench.folder / 'base', family, **shape)}", dtype=dtype
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    ids = torch.arange(5, 25)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    assert (theirs(ids).logits - expected).norm() < tolerance * expected.norm()
    assert {each.tensor_type.name for each in gguf.GGUFReader(path).tensors} == {"F32", dtype.upper()}
    assert {each.name for each in path.parent.iterdir()} == {path.name, "Modelfile", "README.md", "loss.png"}


def test_a_chat_model_has_its_template_and_stop_tokens(bench, task_settings):
    path, _ = exported(bench, *task_settings("chat"), "lora.rank=2")
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.chat_template"].contents() == tiny_tasks.CHATML
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 401
    text = (path.parent / "Modelfile").read_text()
    assert text.startswith("FROM ./model-f16.gguf\nTEMPLATE ")
    assert '{{ "<|im_start|>system\\n" }}{{ .System }}{{ "<|im_end|>\\n<|im_start|>user\\n" }}' in text
    assert text.endswith('PARAMETER stop "<|im_end|>"\nPARAMETER stop "<|endoftext|>"\n')


def test_what_llama_cpp_would_compute_otherwise_is_refused(bench, monkeypatch):
    run = bench.train(
        *QUIET, f"model.name={tiny.write_model(bench.folder / 'base', 'llama', hidden_act='gelu')}"
    )
    flags = ["export", run, "--to", "gguf", "--format", "gguf"]
    bench.cli(*flags).refused("hidden_act=gelu", "--format hf")
    bench.cli(*flags, "--dtype", "q4_0").refused("q8_0")
    monkeypatch.setitem(sys.modules, "gguf", None)
    bench.cli(*flags).refused("pip install 'lmstream[gguf]'")
    assert not (bench.folder / "gguf").exists()


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server on PATH")
@pytest.mark.parametrize(
    ("family", "shape", "vocabulary"),
    [
        ("llama", GROUPED | {"rope_parameters": LLAMA3_ROPE}, None),
        ("llama", GROUPED, "bpe"),
        ("llama", GROUPED, "bpe with marks"),
        ("llama", GROUPED, "sentencepiece"),
        ("mistral", GROUPED, "sentencepiece bpe"),
        ("qwen2", GROUPED, None),
        ("qwen3", GROUPED | {"head_dim": 32}, None),
        ("gpt2", SHARP, None),
    ],
)
def test_llama_cpp_gives_the_same_ids_and_greedy_tokens(bench, family, shape, vocabulary):
    settings, texts = [f"model.name={tiny.write_model(bench.folder / 'base', family, **shape)}"], TEXTS
    bench.write("corpus/b.txt", tiny.prose(3000, letters=tiny.CYRILLIC))
    if vocabulary == "bpe with marks":
        bench.write("corpus/c.txt", tiny.prose(3000, letters="कखगिीे"))
        texts = [*TEXTS, tiny.prose(4, letters="कखगिीे")]
    if vocabulary == "sentencepiece bpe":  # as Llama 2 and Mistral have
        options = {
            "model_type": "bpe",
            "vocab_size": 500,
            "byte_fallback": True,
            "remove_extra_whitespaces": False,
        }
        sentencepiece.SentencePieceTrainer.Train(
            input="corpus/a.txt",
            model_prefix="pieces",
            normalization_rule_name="identity",
            minloglevel=2,
            **options,
        )
        settings += ["model.tokenizer=pieces.model", "model.embeddings=reuse"]
    elif vocabulary:
        flags = ["--to", "tokenizer", "--kind", vocabulary.split()[0], "--size", 500]
        assert bench.cli("tokenizer", "train", *bench.settings(*settings), *flags).code == 0
        settings += ["model.tokenizer=tokenizer", "model.embeddings=reuse"]
    found = compare(*exported(bench, *settings), texts, torch.float32)
    assert found.same_ids == found.same_greedy_tokens + found.near_ties == len(texts)
    assert found.same_greedy_tokens
