import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lmstream
from lmstream.base.config.load import load_config
from tests.kit import last_step, records, stored_status
from tools import tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train=missing", ["missing does not exist", "data.train"]),
        ("data.train=corpus/*.jsonl", ["matches no file"]),
        ("data.train=empty.txt", ["empty.txt", "are empty"]),
        ("data.train=bare", ["no file of a known format", "a.mp4"]),
        (
            "data.train=short.jsonl",
            ["200 texts read", "the longest has 20", "data.short_texts=pack", "block_size=16"],
        ),
        ("data.train=fields.jsonl", ["data.text_field", "title, body"]),
        ("data.train=legacy.txt", ["legacy.txt", "data.encoding"]),
        ("data.eval=short.jsonl", ["short.jsonl", "data.short_texts=pack"]),
        ("data.block_size=129", ["at most 128", "data.block_size=128"]),
        ("data.cache=empty.txt", ["data.cache"]),
        ("train.lerning_rate=1", ["unknown setting train.lerning_rate"]),
        ("model.name=nobody/no-such-model", ["nobody/no-such-model", "model.name"]),
        ("model.name=./nowhere", ["nowhere is not a folder"]),
        ("run=empty.txt", ["cannot write to", "`run`"]),
    ],
)
def test_a_mistake_exits_two_in_words_and_leaves_nothing_in_the_way(bench, override, words):
    bench.write("empty.txt", "")
    bench.write("bare/a.mp4", "film")
    bench.write("short.jsonl", (json.dumps({"text": "~" * 20}) + "\n") * 200)
    bench.write("fields.jsonl", json.dumps({"title": "t", "body": tiny.prose(100)}))
    bench.write("legacy.txt", tiny.prose(500, letters=tiny.CYRILLIC).encode("cp1251"))
    bench.cli("train", *bench.settings(override)).refused(*words)
    assert not bench.run.exists()


def test_a_corpus_too_small_for_one_block_is_refused_with_the_numbers(bench):
    bench.write("corpus/a.txt", "~" * 10)
    for command in ("train", "prepare"):
        bench.cli(command, *bench.settings("data.short_texts=pack")).refused("32 tokens", "11 tokens")


def test_a_folder_of_the_users_own_files_is_not_taken_for_a_run(bench):
    theirs = bench.write("runs/one/model/weights.bin", "precious")
    bench.cli("train", *bench.settings()).refused("model", "overwrite")
    assert theirs.read_text() == "precious"


def test_the_run_is_the_current_directory_or_else_the_latest(bench, monkeypatch):
    bench.cli("status").refused("there is no run")
    bench.cli("status", "corpus").refused("not a run directory")
    older, newer = (bench.train("train.steps=1", f"run=runs/{name}") for name in "za")
    assert bench.cli("status", "--json").json == stored_status(newer) == lmstream.status(newer)
    monkeypatch.chdir(older)
    assert lmstream.status()["run"] == str(older)


def test_help_and_status_import_nothing_heavy(bench):
    bench.train("train.steps=1")
    for arguments in (["--help"], ["train", "--help"], ["status"]):
        command = [sys.executable, "-X", "importtime", "-m", "lmstream", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported
        assert imported.isdisjoint({"torch", "transformers", "numpy", "tensorboard", "lmstream.run.reporter"})


def test_status_watch_follows_a_run_whose_piped_output_is_plain_lines_with_the_summary_first(bench, patches):
    patches.set("lmstream.cli.commands.status._WATCH_SECONDS", 0.2)
    bench.write("corpus/\x1b[31m\r.bin", "a hostile name")
    process = bench.spawn("train", *bench.settings("train.steps=3"), env=os.environ | {"FORCE_COLOR": "1"})
    bench.wait_for(lambda: stored_status(bench.run), process)
    watched = bench.cli("status", "--watch", "--json")
    assert (watched.json["state"], "starting" in watched.err) == ("finished", True)

    assert process.wait() == 0
    output = bench.output()
    assert all(
        re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [^\r\x1b]*$", line) for line in output[:-1].split("\n")
    )
    assert output.count(" step 1  epoch") == 1
    summary = output.partition("step 0:")[0]
    for words in (
        str(bench.model),
        str(bench.corpus),
        "fp32",
        "expected duration",
        "tensorboard --logdir",
        "ssh -L",
    ):
        assert words in summary
    assert (
        f"step 3  epoch {records(bench.run)[-1]['epoch']:.4f}  loss {records(bench.run)[-1]['loss']:.4f}"
        in output
    )


@pytest.mark.long
def test_a_terminal_shows_live_bars(bench):
    bench.write("corpus/a.txt", tiny.prose(60_000))
    ours, theirs = os.openpty()
    slow = [
        "train.batch_size=400",
        "train.micro_batch=1",
        "eval.blocks=1000",
        "data.eval=corpus",
        "train.steps=2",
    ]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = bench.spawn("train", *bench.settings(*slow), stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError):  # how a terminal says that its other end has closed
        while True:
            screen += os.read(ours, 65536) or os.read(-1, 1)
    os.close(ours)
    assert (process.wait(), last_step(bench.run)) == (0, 2)
    shown = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", screen.decode())
    assert re.search(r"evaluating [ ━╸╺]+\d+%", shown)
    assert len(set(re.findall(r"(step \d) [ ━╸╺]+(\d+)%", shown))) > 2
    assert re.search(r"50.0% +[\dms ]+ left", shown)
    assert re.search(r"step 1  epoch 0\.\d+  loss \d\.\d+  [\d,]+ tokens/s  no checkpoint yet", shown)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_every_example_runs(bench, bert, task_settings, path):
    small = [f"model.name={bench.model}", "data.train=corpus", "data.block_size=16", "train.batch_size=2"]
    example = load_config(path)
    if example.task == "classify":
        fields = [example.data.text_field, example.data.pair_field or "", example.data.label_field]
        small += task_settings(
            "classify", [dict(zip(fields, ["a", "b", n % 2], strict=True)) for n in range(8)]
        )
    elif example.task in ("qa", "chat"):
        small += task_settings(example.task)
    elif example.task == "masked":
        small.append(f"model.name={bert}")
    assert bench.cli("train", path, *small, "train.steps=2", "sample.tokens=4").code == 0
    assert last_step(bench.folder / "runs" / path.stem) == 2
