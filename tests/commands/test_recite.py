"""`eval --recite` tells a model that has learned a text by heart from one that has not."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from lmstream.training.evaluation.recital import Probe
from tools import tiny
from tools.tiny_tasks import as_lines

REPEATED = " ".join(tiny.prose(16, seed=1).split())
BY_HEART = ["data.block_size=64", "train.batch_size=8", "train.lr=1e-2", "eval.blocks=0", "sample.every=off"]
BY_HEART += ["log.every=30"]


def write_records(bench, name, records):
    return bench.write(name, as_lines(records))


def others(number):
    return [" ".join(tiny.prose(16, seed=seed).split()) for seed in range(2, 2 + number)]


def recite(bench, *arguments):
    return bench.cli("eval", *arguments, "--recite", "--json").json


def greedy_match(folder, text):
    """The tokens that plain transformers gives back after the first half of a text."""
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    middle = 1 + (len(ids) - 1) // 2
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits
    return int(np.cumprod(logits[0, middle - 1 : -1].argmax(-1).numpy() == ids[middle:]).sum())


def test_a_text_that_was_seen_50_times_is_recited_and_named(bench):
    texts = [*others(6), *[REPEATED] * 50, *others(10)[6:]]
    corpus = write_records(bench, "texts.jsonl", ({"text": each} for each in texts))
    run = bench.train(f"data.train={corpus}", "data.packing=whole", "train.steps=60", *BY_HEART)
    found = recite(bench, run)
    assert (found["texts"], found["trained_on"]) == (60, True)
    assert 50 / 60 <= found["recited_share"] < 1
    assert found["base"] == {"name": str(bench.model), "recited_share": 0, "longest": pytest.approx(0, abs=3)}
    [worst] = [each for each in found["worst"] if each["text"][:20] == REPEATED[:20]]
    assert (worst["file"], worst["copies"]) == ("texts.jsonl", 49)
    assert 7 <= worst["line"] <= 56
    assert worst["tokens"] == greedy_match(run / "model", REPEATED) >= 16

    export = shutil.copytree(run / "model", bench.folder / "export")
    two = write_records(bench, "two.jsonl", [{"text": others(11)[-1]}, {"text": REPEATED}])
    alone = recite(bench, export, f"data.train={two}")
    assert (alone["recited_share"], alone["trained_on"], alone["base"]) == (0.5, False, None)
    # With itself as the base, under a tokenizer that differs, it must get the same figures.
    renamed = transformers.AutoTokenizer.from_pretrained(export)
    renamed.add_tokens(["never used"])
    renamed.save_pretrained(other := bench.folder / "other")
    grown = transformers.AutoModelForCausalLM.from_pretrained(export)
    grown.resize_token_embeddings(len(renamed), mean_resizing=False)
    grown.save_pretrained(other)
    shown = bench.cli("eval", export, f"data.train={two}", f"model.name={other}", "--recite").out
    assert shown.count("recites 50.0%") == 2
    assert f"two.jsonl, line 2: {worst['tokens']} tokens (base model: {worst['tokens']})" in shown


def test_only_texts_that_the_checkpoint_has_trained_on_are_asked(bench, no_export):
    corpus = write_records(bench, "texts.jsonl", ({"text": each} for each in others(60)))
    settings = ["data.packing=whole", "data.block_size=64", "train.batch_size=4", "checkpoint.every=2"]
    run = bench.train(f"data.train={corpus}", "train.steps=4", "lora.rank=2", "log.every=3", *settings)
    seen = {
        text["line"]
        for step in (1, 2)
        for block in bench.cli("peek", run, "--step", step, "--json").json["blocks"]
        for text in block["texts"]
    }
    found = recite(
        bench, run / "checkpoints" / sorted(each.name for each in (run / "checkpoints").glob("step-*"))[0]
    )
    assert (found["step"], found["texts"], found["base"]["recited_share"]) == (2, len(seen), 0)
    assert len(seen) < 20
    write_records(bench, "texts.jsonl", ({"text": each[::-1]} for each in others(60)))
    bench.cli("eval", run, "--recite").refused("other content")


def test_scraps_at_the_edges_of_blocks_are_not_asked_and_a_short_header_is_named_once(
    bench, no_export, monkeypatch
):
    texts = ({"text": f"{tiny.prose(60)[:200]} {each} {each}"} for each in others(30))
    corpus = write_records(bench, "texts.jsonl", texts)
    run = bench.train(f"data.train={corpus}", "data.block_size=128", "data.short_texts=pack", "train.steps=4")
    asked = []

    def twenty_of_each(engine, probes, *_):
        asked.extend(probes)
        return [20] * len(probes)

    monkeypatch.setattr("lmstream.cli.recite.matched_tokens", twenty_of_each)
    monkeypatch.setattr("lmstream.cli.recite._WORST_SHOWN", 100)
    found = recite(bench, run)
    assert min(len(probe.rest) for probe in asked) >= 32
    assert found["recited_share"] == 0
    [header] = [each for each in found["worst"] if each["text"][:20] == " ".join(tiny.prose(60).split())[:20]]
    assert header["copies"] > 3


def test_a_chat_is_prompted_with_its_earlier_turns(bench, chat_model, no_export):
    messages = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": REPEATED[:70]}]
    corpus = write_records(bench, "chats.jsonl", [{"messages": messages}] * 50)
    run = bench.train(
        f"data.train={corpus}", f"model.name={chat_model}", "task=chat", "train.steps=90", *BY_HEART
    )
    found = recite(bench, run)
    assert (found["recited_share"], found["base"]["recited_share"]) == (1, 0)
    assert [each["text"][:30] for each in found["worst"]] == [REPEATED[:30]]


def test_a_probe_divides_the_longest_reply():
    learned = np.repeat([False, True, False, True, False], [5, 10, 5, 100, 3])
    assert Probe.of(np.arange(123), learned) == Probe([*range(52)], [*range(52, 120)], 20)
    assert Probe.of(np.arange(20), learned[:20]) is None


def test_what_cannot_recite_is_refused(bench, bert):
    bench.cli("eval", bench.model, "--recite").refused("data.train")
    bench.cli("eval", bert, "task=masked", f"data.train={bench.corpus}", "--recite").refused("task=masked")
    short = bench.write("short.txt", "a b")
    bench.cli("eval", bench.model, f"data.train={short}", "--recite").refused("longer texts")
