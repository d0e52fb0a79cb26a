"""Runs, mirrors and shards that a release wrote go on as they would have under that release."""

import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

import lmstream
from lmstream.data.shard import unpack
from lmstream.engine.tasks.chat_template import Tokenized
from lmstream.training.evaluation.eval_set import Leakage
from tests.kit import column, journal, records, stored_status
from tests.release.pinned import CASES, EXPORTS, FIXTURES, RELEASE_OF, name_of
from tools.checks.pin_release import compared_fields, dropout_mask, load_whole, weight_norms
from tools.checks.public_interface import field_names

# Today's rules give two runs other blocks, and each has tests of its own: "replan" trained on its held-out
# text, and "chat" on conversations that were cut before their end token.
HALF_FINISHED = [case for case in CASES if case not in ("mirror", "shards", "finished", "replan", "chat")]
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
    upgrade, *later = journal(run)[len(journal_before) :]
    assert (upgrade["kind"], upgrade["step"], upgrade["differs"]) == ("reading", CASES[case]["step"], False)
    # On other hardware there is a new entry, with no settings.
    changes = [entry.get("settings") for entry in later]
    assert [each for each in changes if each != {}] == CASES[case].get("changes", [])
    assert_went_on_as_the_release(run, case)


@pytest.mark.parametrize("case", HALF_FINISHED)
def test_a_released_run_resumes_with_the_same_batches_and_losses(bench, released, case):
    if case == "dropout" and dropout_mask() != RELEASE_OF[case]["dropout_mask"]:
        pytest.skip("this build of torch draws other dropout masks")
    run = released(case)
    before = journal(run)
    assert_resumed_unchanged(bench.cli("resume", run), run, case, before)


@pytest.mark.parametrize("case", ["causal-fp16", "classify", "wsd", "replay", "qwen3_moe-nf4"])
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


def test_settings_that_name_the_data_version_still_load(bench, released):
    run = released("wsd", with_base_models=True)
    assert "version: 3" in (run / "config.yaml").read_text()
    assert lmstream.load_config(run / "config.yaml").data.block_size == 16
    released("classify")
    outcome = bench.cli(*CASES["classify"]["command"], "data.version=1")
    assert (outcome.code, outcome.err.count("data.version=1 has no effect")) == (0, 1)
    assert "already finished" in bench.cli(*CASES["classify"]["command"]).out


def with_a_test_split(run):
    """Names are in no block, and these keep the files' order: the release would have stored just this."""
    for old, new in [("a.txt", "test.txt"), ("b.txt", "train.txt")]:
        Path("corpus", old).rename(Path("corpus", new))
        (run / "plan.json").write_text((run / "plan.json").read_text().replace(f'"{old}"', f'"{new}"'))


def sources_of(bench, run, step):
    blocks = bench.cli("peek", run, "--step", step, "--json").json["blocks"]
    return {name for block in blocks for name in block["sources"]}


@pytest.mark.parametrize("case", ["lora", "masked"])
def test_a_run_that_trained_on_its_test_split_goes_on_without_it(bench, released, case):
    run, step, expected = released(case), CASES[case]["step"], CASES[case]["records"]
    with_a_test_split(run)
    history, evaluation_set = records(run), (run / "evaluation.tar").read_bytes()
    bench.cli("peek", run, "--step", step + 1).refused("lmstream resume")
    outcome = bench.cli("resume", run)
    assert (outcome.code, outcome.err.count("it goes on without test.txt")) == (0, 1), outcome.err
    assert f"step-{step:08d}" in outcome.out
    assert set().union(*(sources_of(bench, run, each) for each in range(step + 1, 13))) == {"train.txt"}
    assert (records(run)[:step], (run / "evaluation.tar").read_bytes()) == (history, evaluation_set)
    assert column(run, "lr") == pytest.approx([each["lr"] for each in expected if each["kind"] == "train"])
    assert column(run, "epoch")[step - 1] < column(run, "epoch")[step] <= 1
    Path("corpus/test.txt").unlink()
    again = bench.cli("resume", run, "train.steps=13")
    assert (again.code, "test.txt" in again.err) == (0, False), again.err
    assert [entry["differs"] for entry in journal(run) if entry["kind"] == "reading"] == [True]


def test_the_mirror_of_such_a_run_is_still_known_as_its_own(bench, released):
    with_a_test_split(released("mirror").with_name("mirror"))
    outcome = bench.cli(*CASES["mirror"]["command"], "run=elsewhere")
    assert (outcome.code, "it goes on without test.txt" in outcome.err) == (0, True), outcome.err


def test_a_replanned_run_of_the_first_release_stops_training_on_its_held_out_text(bench, released):
    run = released("replan")
    outcome = bench.cli("resume", run)
    assert (outcome.code, outcome.err.count("has other blocks")) == (0, 1), outcome.err
    lmstream.resume(run, ["train.steps=14", "train.batch_size=100"])
    epoch = [block["tokens"] for block in bench.cli("peek", run, "--step", 14, "--json").json["blocks"]]
    assert len(epoch) == 45
    for held_out in unpack(run / "evaluation.tar")[0]["tokens"].tolist():
        halves = held_out[:8], held_out[8:]
        assert not any(block[start : start + 8] in halves for block in epoch for start in range(9))


def test_that_run_differs_from_the_release_in_nothing_else(bench, released, monkeypatch):
    run = released("replan", with_base_models=True)
    before = journal(run)
    monkeypatch.setattr(Leakage, "__call__", lambda self, piece, shard: self.held_out(piece, shard))
    assert_resumed_unchanged(bench.cli(*CASES["replan"]["command"]), run, "replan", before)


def test_a_released_chat_run_goes_on_without_the_conversations_that_it_cut(bench, released):
    run = released("chat")
    history = records(run)
    outcome = bench.cli("resume", run)
    assert (outcome.code, outcome.err.count("has other blocks")) == (0, 1), outcome.err
    blocks = [
        each
        for step in range(6, 13)
        for each in bench.cli("peek", run, "--step", step, "--json").json["blocks"]
    ]
    turns = [part["text"] for block in blocks for part in block["parts"] if part["loss"]]
    assert turns and all(turn.endswith("<|im_end|>") for turn in turns)
    assert (records(run)[: len(history)], stored_status(run)["state"]) == (history, "finished")


def test_that_chat_run_differs_from_the_release_in_nothing_else(bench, released, monkeypatch):
    run = released("chat")
    before = journal(run)
    mask = Tokenized.mask
    monkeypatch.setattr("lmstream.engine.tasks.next_token.check_loss_mask", lambda *_: None)
    monkeypatch.setattr(Tokenized, "mask", lambda self: mask(self)[:64])  # so every conversation seems to fit
    assert_resumed_unchanged(bench.cli("resume", run), run, "chat", before)


def test_a_released_run_takes_in_the_files_that_it_could_not_read_and_no_others(bench, released):
    run = released("lora")
    Path("corpus/2001.03").write_text(Path("corpus/a.txt").read_text()[::-1])
    Path("corpus/c.txt").write_text("The release would have read this.")
    bench.cli("resume", run).refused("c.txt is new", "--replan")
    Path("corpus/c.txt").unlink()
    outcome = bench.cli("resume", run, "train.steps=24")
    assert (outcome.code, "it goes on with 2001.03" in outcome.err) == (0, True), outcome.err
    assert column(run, "batch")[5] == CASES["lora"]["records"][6]["batch"], "its window is as it was"
    assert any("2001.03" in sources_of(bench, run, step) for step in range(6, 25))


def test_a_released_loader_s_state_gives_the_release_s_next_batch(released):
    released("wsd", with_base_models=True)
    pinned = json.loads((FIXTURES / "a0cfeeb/loader.json").read_text())
    loader = lmstream.DataLoader(pinned["settings"])
    loader.load_state_dict(pinned["state"])
    assert next(loader)["input_ids"].tolist() == pinned["next"]
