"""`compare` and `export --average`."""

import math
import socket

import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from lmstream.training.evaluation.scores import Scores
from tests.kit import STEADY, records
from tools import tiny, tiny_tasks

SHORT = [*STEADY, "train.steps=6", "eval.blocks=8", "sample.every=off", "train.lr=1e-2"]


def test_bits_per_byte_agree_with_transformers_whatever_the_tokenizer(bench):
    assert bench.cli("tokenizer", "train", *bench.settings(), "--size", 300, "--to", "new").code == 0
    run = bench.train(*SHORT, "model.tokenizer=./new")
    text = bench.write("valid.txt", tiny.prose(12, seed=3))
    report = bench.cli("compare", bench.model, run, f"data.eval={text}", "--json").json
    assert report["models"][1]["step"] == 6
    given = bench.cli(
        "compare", bench.model, run / "model", f"data.eval={text}", "data.block_size=128", "--json"
    )
    for folder, found in zip([bench.model, run / "model"], given.json["models"], strict=True):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer(text.read_text())["input_ids"]]])
        loss = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item()
        bits = loss * (ids.shape[1] - 1) / math.log(2) / text.stat().st_size
        assert found["bits_per_byte"] == pytest.approx(bits, rel=1e-4)


@pytest.mark.parametrize("task", ["causal", "chat"])
def test_a_model_differs_from_itself_by_nothing_and_from_its_base_clearly(
    bench, task_settings, chat_model, task
):
    run = bench.train(
        *SHORT, *(task_settings("chat", tiny_tasks.conversations(800)) if task == "chat" else [])
    )
    base = chat_model if task == "chat" else bench.model
    first, same, other = bench.cli("compare", run, run, base, "--json").json["models"]
    assert [same[f"difference{end}"] for end in ("", "_low", "_high")] == [0, 0, 0]
    assert same["samples"] == first["samples"] != other["samples"]
    assert 0 < other["difference_low"] < other["difference"] < other["difference_high"]
    assert other["difference"] == pytest.approx(other["bits_per_byte"] - first["bits_per_byte"])
    if task == "chat":
        assert first["loss"] == pytest.approx(records(run, "eval")[-1]["loss"], rel=1e-5)


def test_compare_prints_a_table_and_refuses_what_is_unfair_or_missing(bench):
    one, other = bench.train(*SHORT), bench.train(*SHORT, "seed=1", "run=seed=other")
    outcome = bench.cli("compare", bench.model, one)
    assert ("better" in outcome.out, " | " in outcome.out) == (True, True)
    bench.cli("compare", bench.model, one, other).refused("other may have trained on the text", "data.eval")
    bench.cli("compare", one).refused("two models")
    bench.cli("compare", bench.model, bench.model).refused("data.eval")


def test_the_paired_interval_covers_the_whole_difference_95_times_in_100():
    chance = np.random.default_rng(0)
    sizes = chance.integers(20, 1000, (2000, 100))  # passages, in pieces that differ among themselves
    first = sizes * chance.gamma(9, 0.1, sizes.shape)
    second = first * (chance.normal(0.98, 0.03, sizes.shape) + chance.normal(0, 0.015, (len(sizes), 1)))
    whole, covered = (second - first).sum() / sizes.sum() / math.log(2), 0
    for _ in range(1000):
        drawn = (chance.choice(len(sizes), (64, 1), replace=False), chance.choice(100, 16, replace=False))
        size = sizes[drawn].ravel()
        one, other = (Scores(each[drawn].ravel(), size, size).in_groups() for each in (first, second))
        found = other.difference_from(one)
        covered += found["difference_low"] <= whole <= found["difference_high"]
    assert 925 <= covered <= 970


@pytest.mark.parametrize("recipe", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_an_average_is_the_mean_of_the_exports_of_its_checkpoints(bench, recipe):
    exports = []
    for steps in (2, 4, 6):
        run = bench.train(*SHORT, *recipe, f"train.steps={steps}")
        exports.append(
            {key: each.clone() for key, each in load_file(run / "model/model.safetensors").items()}
        )
    (run / f".export-{socket.gethostname()}-99999999-killed").mkdir()
    outcome = bench.cli("export", run, "--average", 3, "--to", "mean")
    assert outcome.code == 0, outcome.err
    assert f"{records(run, 'eval')[-1]['bits_per_byte']:.4f} for step 6" in outcome.out
    for key, found in load_file("mean/model.safetensors").items():
        torch.testing.assert_close(found, sum(each[key] for each in exports) / 3)
    assert "average of those at these steps: 2; 4; 6" in (bench.folder / "mean/README.md").read_text()
    assert not list(run.glob(".export*"))
    bench.cli("export", run, "--average", 4, "--to", "more").refused("3 good checkpoints")
    if recipe:
        assert bench.cli("export", run, "--average", 3, "--format", "adapter", "--to", "adapter").code == 0
        ids, merged = torch.arange(9)[None], transformers.AutoModelForCausalLM.from_pretrained("mean")
        torch.testing.assert_close(
            AutoPeftModelForCausalLM.from_pretrained("adapter")(ids).logits, merged(ids).logits
        )
