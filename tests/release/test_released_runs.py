"""Runs, mirrors and shards that a release wrote go on as they would have under that release."""

import json
import os

import pytest
from safetensors.torch import load_file

from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from tests.kit import journal, records, stored_status
from tests.release.pinned import CASES, EXPORTS, RELEASE_OF, name_of
from tools.checks.pin_release import compared_fields, dropout_mask, load_whole, weight_norms
from tools.checks.public_interface import field_names

HALF_FINISHED = [case for case in CASES if case not in ("mirror", "shards", "finished")]
# Another make of CPU rounds differently. A lost optimizer state moves the losses by far more.
ROUNDING = {"causal-fp16": 1e-3, "qwen3_moe-adamw8bit": 2e-4}
# On resuming Qwen 3.5, a0cfeeb took another tokenizer for the retain set. For each value that it gave then,
# this is what its uninterrupted run gave.
UNINTERRUPTED = {
    6.131207104386954: 6.1306630020621435,
    6.230641288817115: 6.22986098505416,
    6.046700121840713: 6.046389993631615,
    6.046445863000278: 6.046190200361815,
}


def assert_went_on_as_the_release(run, case):
    expected = CASES[case]
    rounding = ROUNDING.get(case, 2e-5)
    tolerances = {
        "loss": rounding,
        "retain_loss": rounding,
        "grad_norm": 30 * rounding,
        "lr": 1e-9,
        "epoch": 1e-9,
    }
    found = [compared_fields(json.loads(line)) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(each["kind"], each["step"]) for each in found] == [
        (each["kind"], each["step"]) for each in expected["records"]
    ]
    for ours, theirs in zip(found, expected["records"], strict=True):
        close = {
            key: pytest.approx(UNINTERRUPTED.get(theirs[key], theirs[key]), rel=rel)
            for key, rel in tolerances.items()
            if theirs.get(key)
        }
        assert {key: ours.get(key) for key in theirs} == theirs | close
    for kind, fields in expected["fields"].items():
        new = [each for each in records(run, kind) if each["step"] > expected["step"]]
        assert set(fields.split()) <= set(field_names(new))
    assert stored_status(run)["state"] == "finished"
    assert (run / "model/model.safetensors").exists()
    load_whole(run / "model")


def assert_resumed_unchanged(outcome, run, case, journal_before):
    assert outcome.code == 0, outcome.err
    # A run that began again from its base model would give the same losses.
    assert f"step-{CASES[case]['step']:08d}" in outcome.out
    assert journal(run)[: len(journal_before)] == journal_before
    # On other hardware there is a new entry, with no settings.
    changes = [entry.get("settings") for entry in journal(run)[len(journal_before) :]]
    assert [each for each in changes if each != {}] == CASES[case].get("changes", [])
    assert_went_on_as_the_release(run, case)


@pytest.mark.parametrize("case", HALF_FINISHED)
def test_a_released_run_resumes_with_the_same_batches_and_losses(bench, released, case):
    if case == "dropout" and dropout_mask() != RELEASE_OF[case]["dropout_mask"]:
        pytest.skip("this build of torch draws other dropout masks")
    run = released(case)
    before = journal(run)
    assert_resumed_unchanged(bench.cli("resume", run), run, case, before)


@pytest.mark.parametrize("case", ["causal-fp16", "classify", "replan", "wsd", "replay", "qwen3_moe-nf4"])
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


@pytest.mark.parametrize("export", EXPORTS, ids=name_of)
def test_a_released_checkpoint_exports_the_same_model(bench, released, export):
    exported = released(export["case"]).with_name("exported")
    outcome = bench.cli(*export["command"].split())
    assert outcome.code == 0, outcome.err
    assert set(export["files"].split()) <= set(os.listdir(exported))
    assert weight_norms(exported) == pytest.approx(export["norms"], rel=1e-5)


@pytest.mark.parametrize("case", ["qwen3_5-lora", "qwen3_moe-nf4"])
def test_a_released_lora_run_exports_the_adapter_that_it_trained(bench, released, case):
    run = released(case, with_base_models=True)
    checkpoint = run / f"checkpoints/step-{CASES[case]['step']:08d}"
    outcome = bench.cli("export", run, "--to", "adapter", "--format", "adapter")
    assert outcome.code == 0, outcome.err
    # The names may differ, as they follow the class that the adapter is for.
    trained, exported = (
        sorted(each.tolist() for each in load_file(folder / "adapter_model.safetensors").values())
        for folder in (checkpoint, run.with_name("adapter"))
    )
    assert exported == trained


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
