"""A GGUF file must give the ids that training saw, whether lmstream or llama.cpp's converter writes it."""

import json
import os
import shutil
import unicodedata
from pathlib import Path

import gguf
import pytest
import sentencepiece
import transformers

from tests.kit import STEADY
from tools import tiny, tiny_tasks
from tools.checks.llama_cpp import compare

QUIET = [*STEADY, "train.steps=1", "eval.blocks=0", "sample.every=off"]
TURN = "{% for m in messages %}{{ TURN }}{% endfor %}"
# Neither has special tokens of its own. The first begins with plain text, and the second with `<s>`.
ZEPHYR = TURN.replace("TURN", r"'<|' + m.role + '|>\n' + m.content + eos_token + '\n'")
ZEPHYR += r"{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
MISTRAL = "{{ bos_token }}" + TURN.replace(
    "TURN", "' ' + m.content + eos_token if m.role == 'assistant' else ' [INST] ' + m.content + ' [/INST]'"
)
TOKENIZE = shutil.which("llama-tokenize")
LLAMA_CPP = os.environ.get("LMSTREAM_LLAMA_CPP")
IN_LLAMA_CPP = [pytest.mark.integration, pytest.mark.skipif(not TOKENIZE, reason="needs llama.cpp on PATH")]
# It writes what the real one would for a SentencePiece model: no added tokens, and the folder's template.
CONVERTER = """
import argparse, json, pathlib, gguf, numpy
parser = argparse.ArgumentParser()
for name in ("model", "--outfile", "--outtype", "--model-name"):
    parser.add_argument(name)
given = parser.parse_args()
folder = pathlib.Path(given.model)
model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
names = sorted(model["vocab"], key=model["vocab"].get)
writer = gguf.GGUFWriter(given.outfile, json.loads((folder / "config.json").read_bytes())["model_type"])
writer.add_name(f"{given.model_name} in {given.outtype}")
writer.add_tokenizer_model("llama")
writer.add_token_list([*names, "[PAD0]", "[PAD1]"])
writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (len(names) - 259) + [5, 5])
writer.add_token_scores([-float(token) for token in range(len(names) + 2)])
writer.add_add_bos_token(True)
writer.add_eos_token_id(2)
writer.add_chat_template((folder / "chat_template.jinja").read_text())
writer.add_tensor("weight", numpy.arange(64, dtype="float16").reshape(2, 32))
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
"""


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """The only folder on PATH, so that a test has just the parts of llama.cpp that it puts there."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("LMSTREAM_LLAMA_CPP", raising=False)
    return tmp_path / "bin"


@pytest.fixture(params=["by the vocabulary in the file", pytest.param("llama-tokenize", marks=IN_LLAMA_CPP)])
def means(request, programs):
    """How the export is checked, in the words of its message."""
    if request.param == "llama-tokenize":
        for name in ("llama-tokenize", "llama-server"):
            (programs / name).symlink_to(Path(TOKENIZE).with_name(name))
    return f"in {Path(TOKENIZE).resolve()}" if request.param == "llama-tokenize" else request.param


def write_sentencepiece_model(folder, template=None, family="llama", legacy=False):
    """With a tokenizer as Llama 2 and Mistral have. A `legacy` one puts a space after each special token."""
    tiny.write_model(folder, family, vocab_size=502, bos_token_id=1, eos_token_id=2, num_key_value_heads=1)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter([*tiny.prose(3000).splitlines(), *["user assistant system"] * 50]),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    if template == tiny_tasks.CHATML:
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | {"legacy": legacy}))
    return folder


def export(bench, run, to="gguf"):
    return bench.cli("export", run, "--to", to, "--format", "gguf")


def exported(bench, *settings):
    outcome = export(bench, bench.train(*QUIET, *settings))
    assert outcome.code == 0, outcome.err
    fields = gguf.GGUFReader(bench.folder / "gguf/model-f16.gguf").fields
    values = {name.split(".")[-1]: field.contents() for name, field in fields.items()}
    return values, outcome.out + outcome.err


@pytest.mark.parametrize(
    ("template", "legacy", "bos", "space", "opening"),
    [
        (tiny_tasks.CHATML, False, False, False, ""),
        (tiny_tasks.CHATML, True, False, True, ""),
        (ZEPHYR, False, False, False, "{{ ' ' }}"),
        (MISTRAL, True, True, False, ""),
    ],
    ids=["chatml", "chatml with a space after special tokens", "zephyr", "mistral"],
)
def test_a_sentencepiece_chat_model_gets_the_ids_of_training(
    bench, task_settings, means, template, legacy, bos, space, opening
):
    base = write_sentencepiece_model(bench.folder / "base", template, legacy=legacy)
    values, said = exported(bench, *task_settings("chat"), f"model.name={base}")
    assert (values["add_bos_token"], values["add_space_prefix"]) == (bos, space)
    assert values["chat_template"] == opening + template
    assert ('TEMPLATE """{{ " " }}' in (bench.folder / "gguf/Modelfile").read_text()) == bool(opening)
    assert "ids for a conversation, plain words, the added tokens" in said
    assert f"of the corpus, {means}" in said
    assert "other ids" not in said
    if shutil.which("llama-server"):
        found = compare(bench.folder / "gguf/model-f16.gguf", bench.run / "model")
        assert found.same_ids == found.texts


def test_a_sentencepiece_text_model_gets_its_space_from_llama_cpp_or_from_the_user(bench, means):
    base = f"model.name={write_sentencepiece_model(bench.folder / 'base')}"
    values, said = exported(bench, base)
    assert values["add_bos_token"] and values["add_space_prefix"]
    assert "warning" not in said

    shutil.rmtree(bench.folder / "gguf")
    bench.write("corpus/a.txt", tiny.prose(3000).replace("\n", "<s>"))
    values, said = exported(bench, base, "run=runs/tags")
    assert not values["add_space_prefix"]
    assert "begin a plain prompt with ' '" in said
    assert "other ids" not in said


@pytest.mark.parametrize("chats", [False, True])
def test_a_text_model_has_a_template_only_if_its_base_chats(bench, chats):
    # As with Qwen: both have the template, but only the instruct model stops at its end token.
    base = tiny_tasks.write_chat_model(bench.folder / "base", eos_token_id=[401, 0] if chats else 0)
    values, said = exported(bench, f"model.name={base}")
    assert values.get("chat_template") == (tiny_tasks.CHATML if chats else None)
    assert values["eos_token_id"] == (401 if chats else 0)
    assert ('TEMPLATE """{{ .Prompt }}"""' in (bench.folder / "gguf/Modelfile").read_text()) != chats
    assert ("keeps the chat template" if chats else "has no chat template") in said


def test_planted_faults_are_caught(bench, task_settings, means, monkeypatch):
    base = write_sentencepiece_model(bench.folder / "base", tiny_tasks.CHATML)
    run = bench.train(*QUIET, *task_settings("chat"), f"model.name={base}", "model.add_tokens=[<new>]")
    faults = {
        "add_add_space_prefix": (lambda _: True, "in a conversation, token 2 is '▁user', and was"),
        "add_add_bos_token": (lambda _: True, "in a conversation, token 1 is '<s>'"),
        "add_token_types": (lambda types: [*types[:502], 1], "in the added tokens"),
        "add_token_list": (lambda names: [*names[:300], *names[:299:-1]], "the token"),
        "add_eos_token_id": (lambda _: 1, "would not stop at <|im_end|>"),
        "add_chat_template": (lambda _: ZEPHYR, "in a conversation"),
    }
    for method, (change, cause) in faults.items():
        with monkeypatch.context() as patch:
            plant(patch, method, change)
            export(bench, run).refused("does not read text as the run did", cause)
        assert not (bench.folder / "gguf").exists()


def plant(patch, method, change):
    original = getattr(gguf.GGUFWriter, method)
    patch.setattr(gguf.GGUFWriter, method, lambda writer, value: original(writer, change(value)))


def test_a_fault_that_only_the_corpus_shows_is_caught_without_quoting_it(bench, means, monkeypatch):
    # GPT-2 keeps a number whole, and Qwen splits it into digits.
    bench.write("corpus/a.txt", tiny.prose(3000).replace(" ", " 1234 "))
    flags = ["--to", "tokenizer", "--kind", "bpe", "--size", 500]
    assert bench.cli("tokenizer", "train", *bench.settings(), *flags).code == 0
    run = bench.train(*QUIET, "model.tokenizer=tokenizer", "model.embeddings=reuse")
    assert export(bench, run, "sound").code == 0
    plant(monkeypatch, "add_tokenizer_pre", lambda _: "qwen2")
    outcome = export(bench, run)
    outcome.refused("tokens sampled from the corpus", "in the run's sample")
    assert "1234" not in outcome.err


def test_accents_that_llama_cpp_does_not_compose_give_a_warning(bench, means):
    base = tiny.write_model(bench.folder / "base", "qwen2", num_key_value_heads=1)
    bench.write("corpus/a.txt", unicodedata.normalize("NFD", tiny.prose(3000).replace("a", "é")))
    _, said = exported(bench, f"model.name={base}")
    assert "warning: llama.cpp gives other ids for" in said


def test_a_llama_cpp_that_cannot_read_the_file_stops_the_export(bench, programs):
    (programs / "llama-tokenize").write_text("#!/bin/sh\necho 'unknown model architecture' >&2\nexit 1\n")
    (programs / "llama-tokenize").chmod(0o755)
    export(bench, bench.train(*QUIET)).refused("unknown model architecture", "update llama.cpp")
    assert not (bench.folder / "gguf").exists()


def test_another_family_goes_through_the_converter(bench, task_settings, programs, monkeypatch):
    base = write_sentencepiece_model(bench.folder / "base", tiny_tasks.CHATML, "olmo2")
    (base / "LICENSE").write_text("terms")
    run = bench.train(*QUIET, *task_settings("chat"), f"model.name={base}")
    by_hand = [f"lmstream export {run} --to merged", "convert_hf_to_gguf.py merged --outtype f16"]
    export(bench, run).refused("the family olmo2", "LMSTREAM_LLAMA_CPP=llama.cpp", *by_hand)
    monkeypatch.setenv("LMSTREAM_LLAMA_CPP", "llama.cpp")
    export(bench, run).refused("LMSTREAM_LLAMA_CPP is llama.cpp, which is not a folder")
    converter = bench.write("llama.cpp/convert_hf_to_gguf.py", "raise NotImplementedError('no such family')")
    export(bench, run).refused("NotImplementedError: no such family", *by_hand)
    assert not list(bench.folder.glob("*gguf*"))

    converter.write_text(CONVERTER)
    outcome = export(bench, run)
    assert outcome.code == 0, outcome.err
    assert "ids for a conversation" in outcome.out + outcome.err
    files = {each.name for each in (bench.folder / "gguf").iterdir()}
    assert files == {"model-f16.gguf", "Modelfile", "README.md", "loss.png", "LICENSE"}
    reader = gguf.GGUFReader(bench.folder / "gguf/model-f16.gguf")
    assert reader.fields["general.name"].contents() == "gguf in f16"
    assert reader.fields["tokenizer.ggml.tokens"].contents()[500:] == ["<|im_start|>", "<|im_end|>"]
    assert reader.fields["tokenizer.ggml.eos_token_id"].contents() == 501
    assert reader.tensors[0].data.ravel().tolist() == list(range(64))

    # From PATH this time, and for a run that continues text.
    monkeypatch.delenv("LMSTREAM_LLAMA_CPP")
    (programs / converter.name).symlink_to(converter)
    run = bench.train(*QUIET, f"model.name={base}", "run=runs/text")
    assert export(bench, run, "text").code == 0
    assert "tokenizer.chat_template" not in gguf.GGUFReader(bench.folder / "text/model-f16.gguf").fields
    converter.write_text(CONVERTER.replace("-float(token)", "float(token)"))
    export(bench, run, "faulty").refused("does not read text as the run did")


def test_the_converters_file_splits_words_as_the_run_did(bench, programs):
    """The converter knows SmolLM's vocabulary as one that splits digits. In transformers 5 it does not."""
    lists = """writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(names)
writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
writer.add_token_types([1] * 400)
"""
    script = CONVERTER[: CONVERTER.index("writer.add_tokenizer_model")] + lists
    (programs / "convert_hf_to_gguf.py").write_text(
        script + CONVERTER[CONVERTER.index("writer.add_tensor") :]
    )
    base = tiny.write_model(bench.folder / "base", "olmo2")
    values, _ = exported(bench, f"model.name={base}")
    assert values["pre"] == "gpt-2"


@pytest.mark.integration
@pytest.mark.skipif(not (LLAMA_CPP and TOKENIZE), reason="needs llama.cpp on PATH and in LMSTREAM_LLAMA_CPP")
@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_the_real_converter_gives_the_same_ids_and_greedy_tokens(bench, task_settings, monkeypatch, family):
    monkeypatch.setenv("LMSTREAM_LLAMA_CPP", LLAMA_CPP)
    monkeypatch.setenv("PATH", str(Path(TOKENIZE).parent))
    base = write_sentencepiece_model(bench.folder / "base", tiny_tasks.CHATML, family)
    exported(bench, *task_settings("chat"), f"model.name={base}")
    found = compare(bench.folder / "gguf/model-f16.gguf", bench.run / "model")
    assert found.same_ids == found.same_greedy_tokens + found.near_ties == found.texts
