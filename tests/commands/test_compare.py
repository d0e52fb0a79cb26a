"""`compare` and `export --average`."""

import math
import re
import socket

import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from lmstream import load_config
from lmstream.run.differences import differing_settings, shown_differences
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


@pytest.mark.parametrize("setting", ["data.train", "data.eval"])
def test_each_source_is_scored_and_the_settings_that_differ_are_shown_without_secrets(bench, setting):
    texts = {"one": tiny.prose(3000, seed=1), "two": tiny.prose(3000, seed=2, letters="абвгдежзик")}
    paths = {name: bench.write(f"{name}.txt", text) for name, text in texts.items()}
    mix = f"{setting}=[{{path: {paths['one']}}}, {{path: {paths['two']}}}]"
    trunk = bench.train(*SHORT, mix, "checkpoint.milestones=[3]")
    fork = trunk.with_name("other")
    changes = ["train.lr=1e-4", "notify.command=true hunter2hunter2"]
    assert bench.cli("fork", trunk, "--to", fork, "--step", 3, *changes).code == 0
    assert bench.cli("resume", fork).code == 0
    differing = [
        {"train.lr": 1e-2, "notify.command": None},
        {"train.lr": 1e-4, "notify.command": "REDACTED"},
    ]

    models = bench.cli("compare", bench.model, trunk, fork, "--json").json["models"]
    assert [each["settings"] for each in models] == [{}, *differing]
    assert [each["settings"] for each in bench.cli("status", "--all", "--json").json] == differing
    for name, figures in models[1]["sets"].items():
        assert figures["difference"] == pytest.approx(
            figures["bits_per_byte"] - models[0]["sets"][name]["bits_per_byte"]
        )
    one, two = (models[1]["sets"][name]["bits_per_byte"] for name in texts)
    assert min(one, two) < models[1]["bits_per_byte"] < max(one, two)
    if setting == "data.eval":
        alone = bench.cli("compare", bench.model, trunk, f"data.eval={paths['two']}", "--json").json["models"]
        assert (alone[1]["sets"], alone[1]["bits_per_byte"]) == ({}, pytest.approx(two, rel=0.02))
        return
    table, listed = bench.cli("compare", trunk, fork).out, bench.cli("status", "--all").out
    assert re.search(r"\n  two +\d.*\ntrain.lr +0.01 +0.0001\n", table, re.DOTALL)
    assert ("train.lr=0.0001" in listed, "hunter2" in table + listed) == (True, False)


def test_of_a_mix_only_what_differs_is_shown():
    mixes = [f"data.train=[{{path: a}}, {{path: b, weight: {weight}}}]" for weight in (1, 3)]
    configs = [load_config(None, ["model.name=a/b", mix]) for mix in mixes]
    shown = shown_differences(differing_settings([*configs, None]))
    assert shown == [{"data.train.b.weight": "1.0"}, {"data.train.b.weight": "3.0"}, {}]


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
