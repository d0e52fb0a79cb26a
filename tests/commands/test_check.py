import json

import pytest

from lmstream.training.start.preflight import time_share
from tests.kit import last_step
from tools import tiny


def test_check_writes_no_run_and_its_sizes_are_those_of_the_real_one(bench):
    report = bench.cli("check", *bench.settings(), "--json").json
    assert (bench.run.exists(), report["warnings"]) == (False, [])
    run = bench.train()
    written = sum(path.stat().st_size for path in run.glob("checkpoints/*/*"))
    assert report["steps"] == last_step(run)
    assert written <= report["checkpoint_bytes"] < 2 * written
    assert 0 < report["evaluation_seconds"] < report["epoch_seconds"]
    assert report["state_bytes"] < report["memory_bytes"] < report["device_bytes"]


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_costly_cadence_and_rejected_text_are_warned_of(bench, command):
    bench.write("corpus/b.jsonl", (json.dumps({"text": tiny.prose(5)}) + "\n") * 500)
    costly = ["eval.every=1", "data.eval=corpus/a.txt", "train.batch_size=1", "train.steps=2"]
    done = bench.cli(command, *bench.settings(*costly))
    assert done.code == 0
    assert all(words in done.err for words in ("eval.every=1 spends about", "of the text is rejected"))


def test_check_refuses_what_train_would(bench):
    small = tiny.write_model(bench.folder / "base", vocab_size=399)
    bench.cli("check", *bench.settings(f"model.name={small}")).refused("400 ids", "399 embeddings")
    bench.cli("check", *bench.settings("data.block_size=129")).refused("at most 128")
    bench.cli("check", *bench.settings("run=corpus/a.txt/run")).refused("cannot write")
    bench.train("train.steps=1")
    bench.cli("check", *bench.settings("seed=1")).refused("cannot change seed")


def test_the_share_of_time_that_a_cadence_takes():
    assert [time_share(every, 30, 2) for every in (15, "90s", "auto")] == [0.5, 0.25, 0]
