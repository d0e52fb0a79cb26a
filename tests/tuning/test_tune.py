"""`lmstream tune`, with real trials."""

import json
import math
import signal
import stat
from pathlib import Path

import psutil
import pytest
import yaml

from lmstream import load_config
from lmstream.base.errors import InputError
from lmstream.training.tuning.settings_file import check_target, write_choice
from lmstream.training.tuning.trial import RealRun
from tests.kit import column, has_ended, records, stored_status
from tools import tiny

SHORT = ["train.batch_size=4", "eval.blocks=8", "sample.every=off"]


def arguments(bench, *more, budget="50%"):
    return [
        "tune",
        *bench.settings(*SHORT, "train.steps=200"),
        *more,
        "--budget",
        budget,
        "--to",
        "tuned.yaml",
    ]


def results(bench):
    return sorted(bench.folder.glob("**/one-trials/*/*-steps-*.json"))


def test_a_rate_is_chosen_within_the_budget_and_trains(bench):
    report = bench.cli(*arguments(bench, "train.lr=1e-4"), "--json").json
    runs = [Path(each["run"]) for each in report["trials"]]
    assert sum(stored_status(run)["step"] for run in runs) <= report["steps"] <= 100
    assert report["best"]["train.lr"] > 4e-4, "the range has grown"
    assert len({column(run, "batch")[0] for run in runs}) == 1
    assert not [path for run in runs for path in run.rglob("*.safetensors")]
    written = yaml.safe_load(Path("tuned.yaml").read_text())
    assert (written["train"]["lr"], written["train"]["steps"]) == (report["best"]["train.lr"], 200)
    assert "optimizer" not in written["train"]

    best = next(each for each in reversed(report["trials"]) if each["verdict"] == "best")
    rate = load_config(Path(best["run"], "config.yaml")).train.lr
    assert bench.cli("train", "tuned.yaml", f"train.steps={best['steps']}", f"train.lr={rate}").code == 0
    assert records(bench.run, "eval")[-1]["loss"] == pytest.approx(best["loss"], rel=1e-5)


def test_a_divergence_is_a_result_and_weights_are_judged_by_the_given_mix(bench):
    other = bench.write("other/a.txt", tiny.prose(3000, letters=tiny.CYRILLIC)).parent
    mix = f"data.train=[{{path: {bench.corpus}, name: latin}}, {{path: {other}, name: other}}]"
    tries = ["--try", "data.train.other.weight=0.001,1", "--try", "train.weight_decay=0,1e30"]
    outcome = bench.cli(*arguments(bench, mix, "train.lr=3e-3", *tries), "--json")
    assert outcome.json["best"] == {"data.train.other.weight": 1, "train.weight_decay": 0}
    assert [each["verdict"] for each in outcome.json["trials"][:4]] == [
        "best",
        "worse",
        "diverged",
        "diverged",
    ]
    assert "95% interval" in outcome.err
    assert [each["weight"] for each in load_config("tuned.yaml").data.train] == [1, 1]


@pytest.mark.long
def test_a_tune_that_is_killed_or_stopped_or_has_more_processes_makes_the_same_choice(bench):
    def outcome(report):
        return report["best"], [(each["settings"], each["steps"], each["loss"]) for each in report["trials"]]

    whole = bench.cli(*arguments(bench, "run=whole", "train.processes=2", budget="100%"), "--json").json
    Path("tuned.yaml").unlink()
    for number, finished in [(signal.SIGKILL, 1), (signal.SIGTERM, 3)]:
        process = bench.fork(*arguments(bench, budget="100%"))
        bench.wait_for(lambda least=finished: len(results(bench)) >= least, process)
        if number == signal.SIGTERM:
            assert bench.cli(*arguments(bench, budget="100%")).code == 4
        children = [each.pid for each in psutil.Process(process.pid).children()]
        process.send_signal(number)
        assert process.wait(60) == (-number if number == signal.SIGKILL else 1)
        bench.wait_for(lambda all_of=children: all(map(has_ended, all_of)), Alive)
        assert not Path("tuned.yaml").exists()
    assert "run the same command" in bench.output()
    assert "Traceback" not in bench.output()
    before = {path: path.stat().st_mtime_ns for path in results(bench)}
    assert outcome(bench.cli(*arguments(bench, budget="100%"), "--json").json) == outcome(whole)
    assert all(path.stat().st_mtime_ns == time for path, time in before.items())


class Alive:
    """Stands for a process in `wait_for`, once the real one has ended."""

    poll = staticmethod(lambda: None)


@pytest.mark.long
def test_forgetting_is_measured_against_the_base_and_other_blocks_are_scored_by_the_byte(bench):
    base = bench.train(*SHORT, "run=base", "train.steps=60", "train.lr=1e-2", "log.every=100") / "model"
    corpus = bench.write("other/a.txt", tiny.prose(3000, letters=tiny.CYRILLIC))
    valid = bench.write("valid.txt", tiny.prose(300, seed=4, letters=tiny.CYRILLIC))
    settings = [f"model.name={base}", f"data.train={corpus}", f"data.eval={valid}", "data.replay_tokens=512"]
    settings += [f"eval.retain={bench.corpus}", "--try", "data.block_size=16,32", "--forget", "2%"]
    report = bench.cli(*arguments(bench, *settings, budget="100%"), "--json").json
    last = [each for each in report["trials"] if each["round"] == report["trials"][-1]["round"]]
    assert last[0]["settings"] == report["best"]
    assert last[0]["loss"] == min(each["loss"] for each in last)
    assert report["best"] in report["ceilings"], "the limit decides"
    assert {each["settings"]["data.replay"] for each in report["trials"]} == {"auto", 0.25}
    assert bench.cli("train", "tuned.yaml").code == 0
    assert records(bench.run, "eval")[-1]["retain"]["rise"] < 0.03
    assert records(bench.run, "eval")[-1]["retain"]["rise"] > 0.005, "it is not far too cautious"


@pytest.mark.long
def test_a_changed_corpus_gets_new_trials_and_too_small_a_budget_is_refused(bench):
    tries = ["run=corpus/runs/one", "--try", "lora.rank=1,4"]  # so the trials lie inside the corpus
    bench.write("signal.py", "raise SystemExit(7)")
    first = bench.cli(*arguments(bench, *tries, budget="5%"), "--json").json
    bench.write("corpus/b.txt", tiny.prose(3000, letters=tiny.CYRILLIC))
    second = bench.cli(*arguments(bench, *tries, budget="5%"), "--json").json
    assert not math.isclose(first["trials"][0]["loss"], second["trials"][0]["loss"])
    assert len(results(bench)) == 4
    assert json.loads(results(bench)[0].read_text())["settings"].keys() == {"lora.rank"}
    bench.cli(*arguments(bench, "--try", "train.batch_size=4,256", budget="5%")).refused(
        "--budget", "200 steps"
    )


def test_the_file_keeps_its_tokens_is_private_with_a_password_and_is_not_overwritten_once_edited(tmp_path):
    url, path = "https://user:hunter22@example.org/a.txt", tmp_path / "tuned.yaml"
    given = {"model.name": "some/model", "data.train": url, "train.steps": "800"}
    real = RealRun(800, 8, 128, 1e-4, 1.0, 1.0, "", None)
    for size in (16, 32):
        write_choice(path, given, load_config(None, given), {"train.batch_size": size}, real)
    written = load_config(path)
    assert (written.data.train.reveal(), written.train.batch_size, written.train.steps) == (url, 32, 200)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_text(path.read_text() + "seed: 1\n")
    with pytest.raises(InputError, match="is not as tune wrote it"):
        check_target(path)
