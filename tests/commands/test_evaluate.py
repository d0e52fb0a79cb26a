"""`eval`, `sample`, `export` and `demo`."""

import math
import re

import pytest
import torch
import transformers

from lmstream.cli.commands.demo import python_topics
from tests.kit import records
from tools import tiny

FIGURES = ("step", "loss", "loss_low", "loss_high", "perplexity", "bits_per_byte", "blocks")


def figures(record):
    return [record[name] for name in FIGURES]


def test_all_blocks_score_as_in_plain_transformers(bench):
    text = bench.write("valid.txt", tiny.prose(2000, 5)).read_text()
    settings = ["data.eval=valid.txt", "data.block_size=32", "train.precision=fp32"]
    result = bench.cli("eval", bench.model, *settings, "--all", "--json").json
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model)
    ids = [*tokenizer.encode(text), 0]
    blocks = torch.tensor(ids[: len(ids) // 32 * 32]).view(-1, 32)
    loss = transformers.AutoModelForCausalLM.from_pretrained(bench.model)(blocks, labels=blocks).loss.item()
    text_bytes = sum(len(tokenizer.decode(block[1:], skip_special_tokens=True)) for block in blocks)
    assert (result["blocks"], result["step"]) == (len(blocks), 0)
    assert result["loss_low"] < result["loss"] == pytest.approx(loss, abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert result["bits_per_byte"] == pytest.approx(
        loss * 31 * len(blocks) / math.log(2) / text_bytes, rel=1e-4
    )
    assert bench.cli("eval", bench.model, *settings, "eval.blocks=9", "--json").json["blocks"] == 9


def test_a_run_its_checkpoint_and_its_model_score_as_they_did_in_training(bench):
    run = bench.train("train.steps=4", "eval.every=2", "checkpoint.every=2")
    bench.corpus.rename("gone")
    _, second, last = records(run, "eval")
    for model, expected in [(run, last), (run / "model", last), (run / "checkpoints/step-00000002", second)]:
        assert figures(bench.cli("eval", model, "--json").json) == figures(expected)
    assert bench.cli("eval", run, "data.eval=gone", "--json").json["blocks"] == 32


def test_eval_needs_text(bench):
    bench.cli("eval", bench.model).refused("data.eval")


def test_sample_continues_the_prompt_and_a_seed_repeats_it(bench):
    run = bench.train("train.steps=1")
    first, again, other = (
        bench.cli("sample", run, "--prompt", "ab cd", "--seed", seed).out for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first.startswith("ab cd") and len(first) > len("ab cd\n")
    long_prompt = tiny.prose(400)
    assert bench.cli("sample", bench.model, "--prompt", long_prompt).out.startswith(long_prompt)


def test_export_overwrites_nothing(bench):
    bench.train("train.steps=1")
    bench.cli("export", "--to", "corpus").refused("corpus", "not an empty folder")
    bench.cli("export", "--to", "new", "--dtype", "int4").refused("--dtype", "bf16")
    assert (bench.corpus / "a.txt").exists()


def test_the_demo_learns_and_says_what_to_try_next(bench):
    said = bench.cli("demo", f"model.name={bench.model}", "train.lr=1e-2", "train.precision=fp32").out
    before, after = map(float, re.search(r"held-out loss: (\S+) before, (\S+) after", said).groups())
    assert after < before - 0.2
    assert all(words in said for words in ("sample before", "sample after", "lmstream status", "tensorboard"))
    assert bench.cli(*re.search(r"lmstream (resume .*)", said)[1].split()).code == 0
    assert records(bench.folder / "runs/demo")[-1]["step"] == 120


def test_the_demo_text_repeats_no_paragraph():
    paragraphs = [" ".join(each.split()) for each in python_topics().split("\n\n")]
    assert len(set(paragraphs)) == len(paragraphs) > 1000
