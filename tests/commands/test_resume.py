"""What `train` and `resume` do with a run that exists."""

import gzip
import json
import shutil

import pytest
import yaml

import lmstream
from tests.kit import STEADY, checkpoint_steps, column, journal, same_weights, stored_status
from tools import tiny


def test_a_finished_run_says_so_and_changes_nothing(bench):
    run = bench.train("train.steps=3")
    before = {
        path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != "run.lock"
    }
    for arguments in (["train", *bench.settings("train.steps=3")], ["resume"]):
        again = bench.cli(*arguments)
        assert (again.code, "already finished" in again.out) == (0, True)
    assert {path: path.read_bytes() for path in before} == before


def test_a_change_is_applied_logged_and_journalled(bench, no_export):
    run = bench.train(*STEADY, "train.steps=2")
    said = bench.cli("resume", "train.steps=4", "train.lr=5e-4", "train.batch_size=3").out
    assert "after step 2, train.lr changes from 0.001 to 0.0005" in said
    assert column(run, "lr") == [1e-3, 1e-3, 5e-4, 5e-4]
    assert column(run, "tokens") == [32 * blocks for blocks in (8, 16, 19, 22)]
    assert (journal(run)[-1]["step"], journal(run)[-1]["settings"]["train.lr"]) == (2, 5e-4)
    peeked = [bench.cli("peek", "--step", step, "--json").json["batch"] for step in (1, 2, 3, 4)]
    assert peeked == column(run, "batch")


def test_a_restart_loop_does_not_undo_a_resume_but_a_changed_command_counts(bench):
    run = bench.train(*STEADY, "train.steps=1")
    lmstream.resume(run, ["train.steps=2", "train.lr=5e-4"])
    assert "already finished" in bench.cli("train", *bench.settings(*STEADY, "train.steps=1")).out
    bench.train(*STEADY, "train.steps=3")
    assert column(run, "lr") == [1e-3, 5e-4, 5e-4]


def test_an_edit_to_config_yaml_is_applied(bench, no_export):
    run = bench.train(*STEADY, "train.steps=1")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    stored["train"] |= {"steps": 2, "lr": 2e-3}
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    lmstream.resume(run)
    assert column(run, "lr") == [1e-3, 2e-3]


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "data.block_size=16",
        "model.name=other",
        "eval.blocks=3",
        "train.epochs=2",
        "data.eval=corpus",
        "run=x",
        "train.device=cuda:63 train.steps=2",
    ],
)
def test_a_change_that_cannot_be_made_is_refused_by_name(bench, change):
    run = bench.train("train.steps=1")
    bench.cli("resume", *change.split()).refused(change.partition("=")[0])
    assert stored_status(run)["state"] == "finished"
    assert len(journal(run)) == 1
    assert "already finished" in bench.cli("resume").out


def test_the_same_command_with_another_corpus_is_not_already_finished(bench):
    bench.train("train.steps=1")
    bench.write("other/b.txt", tiny.prose(3000, 1))
    bench.write("alike/a.txt", tiny.prose(3000)[::-1])
    for corpus, words in [("other", ["a.txt is missing", "b.txt is new"]), ("alike", ["other content"])]:
        bench.cli("train", *bench.settings("train.steps=1", f"data.train={corpus}")).refused(*words, "run=")
    bench.write("corpus/a.txt", tiny.prose(3001))
    bench.cli("train", *bench.settings("train.steps=1")).refused("a.txt had", "run=")


def test_a_moved_run_and_corpus_resume_without_the_base_model_or_the_cache(bench):
    whole = bench.train(*STEADY, "train.steps=6", "run=runs/whole")
    shutil.copytree(bench.model, "base")
    run = bench.train(*STEADY, "train.steps=3", "model.name=base").rename(bench.folder / "moved")
    bench.corpus.rename("elsewhere")
    for folder in ("base", "cache"):
        shutil.rmtree(folder)
    bench.cli("resume", run, "train.steps=6").refused(str(bench.corpus), "does not exist")
    assert lmstream.resume(run, ["train.steps=6", "data.train=elsewhere"])["checkpoint"].startswith(str(run))
    assert same_weights(run / "model", whole / "model")


def test_from_an_older_checkpoint_a_change_recurs_at_its_own_step(bench):
    run = bench.train(*STEADY, "train.steps=4", "checkpoint.every=2", "checkpoint.keep=9")
    lmstream.resume(run, ["train.steps=6", "train.lr=5e-4", "train.batch_size=3"])
    shutil.copytree(run / "model", "first")
    shutil.rmtree(run / "checkpoints/step-00000006")
    weights = run / "checkpoints/step-00000004/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x07")
    assert "step-00000004: model.safetensors" in bench.cli("resume").err
    assert column(run, "lr") == [1e-3] * 4 + [5e-4] * 2
    assert same_weights(run / "model", bench.folder / "first")


def test_a_run_that_lost_its_checkpoints_never_starts_again_in_silence(bench):
    shutil.rmtree(bench.train("train.steps=2") / "checkpoints")
    for _ in range(2):
        bench.cli("resume", "train.steps=4").refused("checkpoints", "step 2")


def test_rotation_keeps_the_newest_and_the_best(bench):
    bench.write(
        "valid.txt", tiny.prose(500, letters=tiny.CYRILLIC)
    )  # gets worse as the other language is learned
    run = bench.train(
        "train.steps=12",
        "checkpoint.every=2",
        "checkpoint.keep=2",
        "eval.every=3",
        "data.eval=valid.txt",
        "eval.blocks=32",
    )
    assert column(run, "step", "eval") == [0, 3, 6, 9, 12]
    assert column(run, "loss", "eval")[1:] == sorted(column(run, "loss", "eval")[1:])
    assert checkpoint_steps(run) == [3, 10, 12]
    assert bench.cli("export", "--best", "--to", "best").code == 0
    assert same_weights(bench.folder / "best", run / "checkpoints/step-00000003")


def test_checkpoints_come_by_time_too(bench, no_export):
    assert checkpoint_steps(bench.train("train.steps=4", "checkpoint.every=0.000001s")) == [2, 3, 4]


def test_only_what_was_fitted_to_the_hardware_is_settled_again_on_other_hardware(bench, no_export):
    run = bench.train("train.steps=1")
    [start] = journal(run)
    start["hardware"] = "a GPU"
    start["settings"] |= {"train.micro_batch": 2, "train.warmup_steps": 7}
    (run / "journal.jsonl").write_text(json.dumps(start) + "\n")
    (run / "config.yaml").unlink()
    lmstream.resume(run, ["train.steps=2"])
    assert journal(run)[-1]["settings"] == {"train.steps": 2, "train.micro_batch": 8}


def test_a_run_inside_its_corpus_does_not_train_on_its_own_output(bench, no_export):
    for corpus, name in [(".", "folder"), ("**/*.txt", "glob")]:
        bench.train("train.steps=1", f"data.train={corpus}", f"run=runs/{name}")
        assert lmstream.resume(f"runs/{name}", ["train.steps=2"])["step"] == 2


def test_a_later_format_is_refused_and_left_whole(bench):
    request = bench.train("train.steps=1") / "run.json"
    request.write_text(json.dumps(json.loads(request.read_text()) | {"format": 99}))
    bench.cli("resume").refused("format 99", "upgrade")
    assert checkpoint_steps(bench.run) == [1]


def test_a_cut_off_gzip_is_named_and_never_ends_a_run_that_has_other_text(bench, no_export):
    bench.write("corpus/b.txt.gz", gzip.compress(tiny.prose(3000).encode())[:-100])
    bench.cli("train", *bench.settings("data.train=corpus/b.txt.gz")).refused("b.txt.gz", "cut short")
    assert "b.txt.gz: this gzip file is cut short" in str(
        stored_status(bench.train("train.steps=1", "data.max_bad_fraction=0.6"))["warnings"]
    )


@pytest.mark.parametrize("corpus", ["exp", "exp/*.txt", "exp/**/*"])
def test_a_corpus_inside_its_run_resumes(bench, corpus, no_export):
    bench.corpus.rename("exp")
    bench.train("run=exp", f"data.train={corpus}", "train.steps=1")
    assert lmstream.resume("exp", ["train.steps=2"])["texts"].startswith("1 text kept, 0 rejected")


def test_other_text_of_the_same_size_in_the_same_place_is_not_already_finished(bench):
    bench.train("train.steps=1")
    bench.write("corpus/a.txt", tiny.prose(3000)[::-1])
    bench.cli("resume").refused("other content")


def test_overrides_outlive_a_kill_during_the_start(bench):
    run = bench.train(*STEADY, "train.steps=1")
    process = bench.spawn("resume", "train.steps=2", "train.lr=5e-4")
    bench.wait_for(lambda: stored_status(run)["pid"] == process.pid, process)
    process.kill()
    process.wait()
    lmstream.resume(run)
    assert column(run, "lr") == [1e-3, 5e-4]


def test_from_an_older_checkpoint_a_setting_that_is_named_again_takes_effect_at_once(bench):
    run = bench.train(*STEADY, "train.steps=2", "checkpoint.every=1")
    lmstream.resume(run, ["train.steps=3", "train.lr=5e-4", "train.precision=bf16"])
    for step in (2, 3):
        shutil.rmtree(run / f"checkpoints/step-{step:08d}")
    assert "after step 1, train.precision changes" in bench.cli("resume", "train.lr=5e-4").out
    assert column(run, "lr") == [1e-3, 5e-4, 5e-4]


def test_a_length_that_adds_no_step_is_pointed_out(bench):
    bench.train("train.steps=2")
    assert "length already: train.steps=2 or" in bench.cli("resume", "train.tokens=1e6").err


def test_warnings_about_the_evaluation_text_outlive_a_resume(bench, no_export):
    run = bench.train("train.steps=1", "data.eval=corpus")
    assert "data.eval holds nearly all" in str(lmstream.resume(run, ["train.steps=2"])["warnings"])
