"""Runs, mirrors and shards that the release wrote go on as they would have under the release."""

import json
import os

import pytest
import transformers

from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from tests.kit import journal, records, stored_status
from tests.release.pinned import CASES, EXPECTED, name_of
from tools.checks.pin_release import dropout_mask, weight_norms
from tools.checks.public_interface import field_names

HALF_FINISHED = [case for case in CASES if case not in ("mirror", "shards", "finished")]


def assert_went_on_as_the_release(run, case):
    expected = CASES[case]
    # Another make of CPU rounds differently. A lost optimizer state moves the losses by far more.
    rounding = 1e-3 if case == "causal-fp16" else 2e-5
    tolerances = {"loss": rounding, "grad_norm": 30 * rounding, "lr": 1e-9, "epoch": 1e-9}
    found = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(each["kind"], each["step"]) for each in found] == [
        (each["kind"], each["step"]) for each in expected["records"]
    ]
    for ours, theirs in zip(found, expected["records"], strict=True):
        close = {
            key: pytest.approx(theirs[key], rel=rel) for key, rel in tolerances.items() if theirs.get(key)
        }
        assert {key: ours.get(key) for key in theirs} == theirs | close
    for kind, fields in expected["fields"].items():
        new = [each for each in records(run, kind) if each["step"] > expected["step"]]
        assert set(fields.split()) <= set(field_names(new))
    assert stored_status(run)["state"] == "finished"
    assert (run / "model/model.safetensors").exists()


def assert_resumed_unchanged(outcome, run, case, journal_before):
    assert outcome.code == 0, outcome.err
    # A run that began again from its base model would give the same losses.
    assert f"step-{CASES[case]['step']:08d}" in outcome.out
    assert journal(run)[: len(journal_before)] == journal_before
    # On other hardware there is a new entry, with no settings.
    assert [entry for entry in journal(run)[len(journal_before) :] if entry.get("settings") != {}] == []
    assert_went_on_as_the_release(run, case)


@pytest.mark.parametrize("case", HALF_FINISHED)
def test_a_released_run_resumes_with_the_same_batches_and_losses(bench, released, case):
    if case == "dropout" and dropout_mask() != EXPECTED["dropout_mask"]:
        pytest.skip("this build of torch draws other dropout masks")
    run = released(case)
    before = journal(run)
    assert_resumed_unchanged(bench.cli("resume", run), run, case, before)


@pytest.mark.parametrize("case", ["causal-fp16", "classify", "replan"])
def test_the_original_command_resumes_a_released_run_and_changes_no_setting(bench, released, case):
    run = released(case, with_base_models=True)
    before = journal(run)
    assert_resumed_unchanged(bench.cli(*CASES[case]["command"]), run, case, before)


@pytest.mark.parametrize(
    "command", [CASES["finished"]["command"], ["resume", "run"]], ids=["train", "resume"]
)
def test_a_released_run_that_is_finished_says_so_and_is_left_alone(bench, released, command):
    run = released("finished", with_base_models=True)
    kept = [run / name for name in ("journal.jsonl", "metrics.jsonl", "model/model.safetensors")]
    before = [path.read_bytes() for path in kept]
    outcome = bench.cli(*command)
    assert (outcome.code, "already finished" in outcome.out) == (0, True), outcome.out + outcome.err
    assert [path.read_bytes() for path in kept] == before


def test_a_run_is_restored_from_a_released_mirror_and_mirrored_to_it_again(bench, released):
    run = released("mirror")
    mirror = run.with_name("mirror")
    before = journal(mirror)
    assert not run.exists()
    assert_resumed_unchanged(bench.cli(*CASES["mirror"]["command"]), run, "mirror", before)
    assert (mirror / "checkpoints/step-00000012/manifest.json").exists()


def test_a_new_run_trains_from_released_portable_shards(bench, released):
    run = released("shards", with_base_models=True)
    outcome = bench.cli(*CASES["shards"]["command"])
    assert outcome.code == 0, outcome.err
    assert_went_on_as_the_release(run, "shards")


@pytest.mark.parametrize("export", EXPECTED["exports"], ids=name_of)
def test_a_released_checkpoint_exports_the_same_model(bench, released, export):
    exported = released(export["case"]).with_name("exported")
    outcome = bench.cli(*export["command"].split())
    assert outcome.code == 0, outcome.err
    assert set(export["files"].split()) <= set(os.listdir(exported))
    assert weight_norms(exported) == pytest.approx(export["norms"], rel=1e-5)
    [architecture] = transformers.AutoConfig.from_pretrained(exported).architectures
    _, loading = getattr(transformers, architecture).from_pretrained(exported, output_loading_info=True)
    assert not any(loading.values())


def test_a_released_lora_run_keeps_its_base_in_fp32_in_any_precision(bench, released):
    outcome = bench.cli("resume", released("lora"), "train.precision=bf16")
    assert (outcome.code, "frozen in fp32" in outcome.out) == (0, True), outcome.out + outcome.err


def test_a_released_run_keeps_the_first_data_version_and_a_new_run_takes_the_newest(bench, released):
    run = released("lora", with_base_models=True)
    assert Journal(RunDirectory.at(run)).config.data.version == 1
    bench.cli("resume", run, "data.version=2").refused("cannot change data.version")
    assert bench.cli(*CASES["lora"]["command"], "run=new", "train.steps=1").code == 0
    assert Journal(RunDirectory.at("new")).config.data.version == 3


def test_the_original_command_still_works_after_one_that_named_the_data_version(bench, released):
    released("classify", with_base_models=True)
    assert bench.cli(*CASES["classify"]["command"], "data.version=1").code == 0
    assert "already finished" in bench.cli(*CASES["classify"]["command"]).out
