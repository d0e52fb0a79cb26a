"""A run's worst blocks and the loss of each source, and how `peek` and a rollback name their texts."""

import json
import random
import re
import string

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lmstream
from lmstream.base.progress import no_progress
from lmstream.data import corpora
from lmstream.data.files.plan import Plan
from lmstream.data.texts.records import Text
from lmstream.run.records import RecordFile
from lmstream.run.worst_blocks import KEPT, WorstBlock, blocks_to_keep, find_worst
from tests.corpus.test_keys import github
from tests.kit import STEADY, column, edit_weights, read_all, records, stored_status
from tools import samples, tiny

pytestmark = pytest.mark.usefixtures("no_export")

QUIET = [*STEADY, "eval.blocks=0", "sample.every=off"]
JUNK_LINES = (1234, 5001, 9876)


@pytest.fixture
def small_pieces(bench, monkeypatch):
    """Files then span many pieces, whose lines count from their own start."""
    monkeypatch.setattr(corpora, "new_plan", lambda files: Plan(files, 3000))
    (bench.corpus / "a.txt").unlink()


def peek(bench, *arguments):
    return bench.cli("peek", *arguments, "--json").json


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.parquet"])
def test_three_junk_records_among_10000_are_named_and_can_be_dropped(bench, small_pieces, name):
    chance = random.Random(0)
    texts = [" ".join(chance.choices(["the", "of", "and", "a"], k=2)) for _ in range(10_000)]
    for line in JUNK_LINES:
        texts[line - 1] = "".join(chance.choices(string.ascii_uppercase, k=20))
    bench.write(f"corpus/{name}", "\n".join(texts) if name == "a.txt" else samples.write(name, texts))
    settings = [*QUIET, "train.epochs=1", "train.batch_size=32", "train.lr=1e-2", "data.short_texts=pack"]
    run = bench.train(*settings, "log.every=10")
    found = peek(bench, "--steps", "8:", "--worst", 3)
    named = [text for text in found["blocks"][0]["texts"] if text["peak"]]
    lines = {line for text in named for line in range(text["line"], text["last_line"] + 1)}
    assert {text["file"] for text in named} == {name}
    [junk] = lines & set(JUNK_LINES)
    assert len(lines) <= 2  # this model is still confused in the record after the junk
    assert found["steps"] == [8, column(run, "step")[-1]]

    shown = bench.cli("peek", "--steps", "8:", "--worst", 1).out.splitlines()
    bench.write("drop.txt", "\n".join(line for line in shown if "highest loss, " in line))
    config = lmstream.load_config(None, bench.settings(*settings, "data.drop=drop.txt"))
    [corpus] = corpora.Corpus.find_all("data.train", config.data.train, no_progress, data=config.data)
    records_read = read_all(bench.corpus, 3000, selection=corpus.selection)
    kept = "".join(each.content for each in records_read if isinstance(each, Text))
    assert [line for line in JUNK_LINES if texts[line - 1] not in kept] == [junk]


def plain_losses(model, tokens):
    ids = torch.tensor(tokens)
    with torch.no_grad():
        return torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")


@pytest.mark.parametrize("fast", ["true", "false"])
def test_the_losses_of_blocks_peaks_and_sources_are_those_of_plain_transformers(bench, fast):
    bench.write("other/a.txt", tiny.prose(800, 5).upper())
    mix = "data.train=[{path: corpus, weight: 2}, {path: other}]"
    exact = ["model.dropout=0", "train.batch_size=8", "train.micro_batch=3", f"train.fast_path={fast}"]
    run = bench.train(*QUIET, *exact, mix, "train.steps=1")
    model = transformers.AutoModelForCausalLM.from_pretrained(bench.model).eval()
    blocks = peek(bench, "--step", 1)["blocks"]
    losses = [plain_losses(model, block["tokens"]) for block in blocks]
    expected = {
        name: torch.cat([own for own, each in zip(losses, blocks, strict=True) if each["source"] == name])
        .mean()
        .item()
        for name in ("corpus", "other")
    }
    assert records(run)[0]["source_losses"] == pytest.approx(expected, rel=1e-5)
    worst = peek(bench, "--worst", 3)
    assert [each["block"] - 1 for each in worst["blocks"]] == sorted(
        range(8), key=lambda row: -losses[row].mean()
    )[:3]
    assert worst["exact"]
    for block in worst["blocks"]:
        own, peak = losses[block["block"] - 1], block["peak"]
        assert block["loss"] == pytest.approx(own.mean().item(), rel=1e-4)
        assert peak["loss"] == pytest.approx(
            own[peak["start"] - 1 : peak["stop"] - 1].mean().item(), rel=5e-3
        )
        # Both sources have a file of this name, so it comes with its folder.
        assert block["texts"][0]["file"].endswith(f"{block['source']}/a.txt")


def test_a_resume_and_a_fork_give_the_blocks_of_an_uninterrupted_run(bench):
    settings = [*QUIET, "log.every=5", "train.batch_size=4"]
    whole = bench.train(*settings, "train.steps=10", "run=whole", "checkpoint.every=3", "checkpoint.keep=9")
    run = bench.train(*settings, "train.steps=7")
    bench.cli("fork", whole, "--to", "fork", "--step", 6)  # as after a kill, no record ends there
    for each in (run, "fork"):
        bench.cli("resume", each, "train.steps=10")
    assert column(run, "step") == [5, 7, 10]
    for field in ("worst_blocks", "source_losses"):
        assert column(run, field)[::2] == column(bench.folder / "fork", field) == column(whole, field)
    expected = peek(bench, whole, "--steps", "3:10")
    assert len({(each["step"], each["block"]) for each in expected["blocks"]}) == KEPT
    assert peek(bench, "fork", "--steps", "3:10") == expected

    bench.cli("peek", run, "--steps", "11:20").refused("no step from 11 on", "1 to 10")
    bench.cli("peek", run, "--steps", "5:2").refused("holds no step")
    bench.cli("peek", run, "--steps", "last").refused("900:1000")
    bench.cli("peek", run, "--steps", "1:2", "--step", 1).refused("do not go together")
    bench.cli("peek", run).refused("--step")


@pytest.mark.long
def test_two_processes_keep_the_blocks_that_one_does(bench):
    bench.write("other/a.txt", tiny.prose(800, 5).upper())
    mix = "data.train=[{path: corpus, weight: 2}, {path: other}]"
    settings = [*QUIET, mix, "model.dropout=0", "train.steps=4", "log.every=2", "train.batch_size=7"]
    assert bench.on_processes(2, [*settings, "run=two"]) == [0]
    one, two = records(bench.train(*settings)), records(bench.folder / "two")
    for ours, theirs in zip(one, two, strict=True):
        assert theirs["source_losses"] == pytest.approx(ours["source_losses"], rel=1e-5)
        for block, other in zip(ours["worst_blocks"], theirs["worst_blocks"], strict=True):
            assert [*other[:4], *other[4]] == pytest.approx([*block[:4], *block[4]], abs=0.011)


def test_the_worst_blocks_are_still_shown_after_their_text_has_left_the_run(bench):
    bench.train(*QUIET, "train.steps=4")
    before = peek(bench, "--steps", "1:4")
    shown = bench.cli("peek", "--steps", "1:4").out.splitlines()
    bench.write("drop.txt", "\n".join(line for line in shown if "highest loss, " in line))
    assert bench.cli("resume", "data.drop=drop.txt", "train.steps=40").code == 0
    assert peek(bench, "--steps", "1:4") == before
    assert all(block["text"] for block in peek(bench, "--steps", "5:40", "--worst", 20)["blocks"])


def test_a_changed_text_is_not_shown_in_place_of_the_one_that_was_trained_on(bench):
    text = tiny.prose(3000)
    bench.write("corpus/a.txt", text)
    bench.train(*QUIET, "log.every=5", "train.steps=5")
    worst = peek(bench, "--steps", "1:4")["blocks"]
    bench.write("corpus/a.txt", text[::-1])
    bench.cli("resume", "--replan", "train.steps=6")
    after = peek(bench, "--steps", "1:4")["blocks"]
    assert [each["loss"] for each in after] == [each["loss"] for each in worst]
    assert all(each["text"] is None and "--replan" in each["missing"] for each in after)


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["data.packing=whole"],
        ["data.split=paragraph", "data.short_texts=pack"],
        ['data.template="# {path}\\n\\n{text}"'],
    ],
    ids=["cut", "whole", "paragraphs", "template"],
)
def test_a_block_of_running_text_names_the_lines_that_it_holds(bench, small_pieces, settings):
    lines = [f"<{number}>" * (number % 5 > 0) for number in range(1, 1200)]
    bench.write("corpus/b.txt", "\r\n".join(lines))
    bench.train(*QUIET, *settings, "train.steps=1", "train.batch_size=512")
    blocks = peek(bench, "--step", 1)["blocks"]
    assert len(blocks) > 100
    for block in blocks:
        named = {line for each in block["texts"] for line in range(each["line"], each["last_line"] + 1)}
        whole = {number for number in range(1, 1200) if f"<{number}>" in block["text"]}
        # Besides those, it may hold the end of one line and the start of another.
        assert whole <= named
        assert len([line for line in named - whole if lines[line - 1]]) <= 2 * len(block["texts"])
        assert all(min(whole) - 2 <= line <= max(whole) + 2 for line in named if whole)


def test_documents_and_members_of_archives_are_named_with_their_ids(bench):
    (bench.corpus / "a.txt").unlink()
    rows = "".join(json.dumps({"id": f"r{number}", "text": f"~{number}~"}) + "\n" for number in range(1, 30))
    bench.write("corpus/a.zip", samples.zip_of({"in/b.jsonl": rows.encode()}))
    bench.write("corpus/c.html", f"<html><body><p>{tiny.prose(60)}</p></body></html>")
    bench.train(*QUIET, "data.packing=whole", "train.steps=1", "train.batch_size=64")
    texts = {
        (x["file"], x["line"], x["id"])
        for block in peek(bench, "--step", 1)["blocks"]
        for x in block["texts"]
    }
    assert texts == {("c.html", None, None), *(("a.zip/in/b.jsonl", n, f"r{n}") for n in range(1, 30))}


def test_a_conversation_is_named_by_its_line_and_id(bench, task_settings):
    rows = [{"id": n * 7, "prompt": "a", "completion": f"<{n}>"} for n in range(1, 30)]
    bench.train(*task_settings("chat", rows), *QUIET, "data.block_size=64", "train.steps=1")
    for block in peek(bench, "--worst", 3)["blocks"]:
        held = [int(each) for each in re.findall(r"<(\d+)>", block["text"])]
        assert [(each["line"], each["id"]) for each in block["texts"]] == [(n, n * 7) for n in held]


def test_peek_never_shows_a_key(bench, task_settings):
    key = github()
    rows = [{"prompt": "a", "completion": key}] * 4
    bench.train(*task_settings("chat", rows), *QUIET, "data.block_size=64", "train.steps=1")
    for block in peek(bench, "--worst", 3)["blocks"]:
        assert "REDACTED" in block["text"]
        assert block["tokens"] is None
        assert not any(key[start : start + 6] in json.dumps(block) for start in range(4, len(key) - 6))


def test_peek_hides_a_key_that_is_cut_between_blocks(bench):
    bench.write("corpus/a.txt", f"{tiny.prose(100)} {github()} {tiny.prose(100)}")
    bench.train(*QUIET, "train.steps=1", "train.batch_size=64")
    shown = bench.cli("peek", "--step", 1).out
    assert shown.count("REDACTED") > 1
    assert not any(github()[start : start + 5] in shown for start in range(35))


def test_a_rollback_names_the_blocks_where_the_trouble_began(bench, spec, monkeypatch):
    [tilde] = spec.tokenizer.encode_prompt("~")
    base = tiny.write_model(bench.folder / "base", tie_word_embeddings=False)
    edit_weights(base, lambda weights: weights["transformer.wte.weight"][tilde, ::2].fill_(3e38))
    monkeypatch.setattr(corpora, "new_plan", lambda files: Plan(files, 1500, 1))
    (bench.corpus / "a.txt").unlink()
    texts = {"1.txt": tiny.prose(1000), "2.txt": "~~~~ ~~~~\n" * 400, "3.txt": tiny.prose(300, 2)}
    bench.write("corpus/a.zip", samples.zip_of({name: text.encode() for name, text in texts.items()}))
    run = bench.train(*QUIET, f"model.name={base}", "checkpoint.every=4", "train.epochs=1")
    [said] = [
        each["text"] for each in stored_status(run)["recent_warnings"] if "rolling back" in each["text"]
    ][:1]
    named = said.splitlines()[2:]
    assert named
    assert all(line.strip().startswith("a.zip/2.txt, line") and "not finite" in line for line in named)


BLOCKS = st.lists(st.lists(st.none() | st.floats(0, 9), min_size=1, max_size=7), min_size=1, max_size=40)


@given(BLOCKS, st.integers(1, 15), st.integers(1, 40), st.integers(0, 40), st.integers(1, 8))
def test_a_search_that_claims_to_be_exact_has_the_true_worst(
    tmp_path_factory, losses, every, first, more, number
):
    blocks = [
        WorstBlock(step, n, x, 0, None) for step, own in enumerate(losses, 1) for n, x in enumerate(own, 1)
    ]
    path, kept, lines = tmp_path_factory.getbasetemp() / "metrics.jsonl", (), []
    for step in range(1, len(losses) + 1):
        kept = blocks_to_keep([*kept, *(each for each in blocks if each.step == step)])
        assert len(kept) < KEPT + 10
        if step % every == 0 or step % 7 == 0 or step == len(losses):  # as if stopped at every seventh
            lines.append(json.dumps({"kind": "train", "step": step, "worst_blocks": kept}) + "\n")
        kept = kept if step % every else ()
    path.write_text("".join(lines))
    steps = range(first, first + more + 1)
    search = find_worst(RecordFile(path), steps, number)
    true = sorted((each for each in blocks if each.step in steps), key=lambda each: each.rank)[:number]
    assert len(set(search.blocks)) == len(search.blocks)
    if search.is_exact:
        assert [each.loss for each in search.blocks] == [each.loss for each in true]
    if every <= 10:
        assert search.blocks[:1] == true[:1]
    if first == 1 and first + more >= len(losses) and number <= KEPT:
        assert search.blocks == true
