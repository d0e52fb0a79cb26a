"""Compares training on several real processes, over gloo, with training on one."""

import json

import pytest
import torch
from safetensors.torch import load_file

from lmstream.run.records import RecordFile
from tests.distributed.second_process import OOM_IN_BACKWARD, OOM_IN_FORWARD, STOPPED_IN_BACKWARD, TRACED
from tests.kit import (
    OTHER_DRAWS,
    OTHER_MAKE,
    SHORT_OF_MEMORY,
    STEADY,
    STOPPED_IN_A_SAMPLE,
    checkpoint_steps,
    column,
    edit_weights,
    journal,
    records,
    same_weights,
    stored_status,
)
from tools import tiny

# Five blocks do not divide evenly among two or three processes.
PLAIN = ["model.dropout=0", "train.batch_size=5", "train.micro_batch=2", "train.clip_norm=0.5", *STEADY]
STRATEGIES = ("ddp", "fsdp")


def assert_alike(run, alone, tolerance=1e-4):
    assert column(run, "batch") == column(alone, "batch")
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), abs=tolerance)
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=20 * tolerance)
    for name in ("loss", "blocks"):
        assert records(run, "eval")[-1][name] == pytest.approx(
            records(alone, "eval")[-1][name], abs=tolerance
        )


def test_any_count_and_strategy_takes_the_same_steps_and_resumes_from_any_other(bench):
    bench.write("corpus/a.txt", tiny.prose(350))
    runs, many, single = (
        bench.folder / "runs",
        [*PLAIN, "train.steps=12"],
        [*PLAIN, "train.batch_size=1", "train.steps=4", "eval.retain=auto"],
    )

    def each_strategy(count):
        return [
            [*recipe, f"train.parallel={strategy}", f"run=runs/{name}-{count}-{strategy}"]
            for strategy in STRATEGIES
            for name, recipe in [("many", many), ("single", single)]
        ]

    assert not any(bench.on_processes(2, *each_strategy(2), [*PLAIN, "train.steps=4", "train.parallel=fsdp"]))
    bench.train(*PLAIN, "train.steps=8", "train.parallel=ddp")
    assert not any(bench.on_processes(3, *each_strategy(3), [*many, "train.parallel=fsdp"]))

    for name, recipe in [("many", many), ("single", single)]:
        alone = bench.train(*recipe, f"run=runs/{name}")
        for run in (runs / f"{name}-{count}-{strategy}" for count in (2, 3) for strategy in STRATEGIES):
            assert_alike(run, alone)
            assert (run / "sample.txt").read_text().count("===== step") == 2
            assert (run / "train.log").read_text().count("finished at") == 1
    assert max(column(runs / "many", "epoch")) > 1
    assert_alike(bench.run, runs / "many")
    assert [entry["settings"]["train.processes"] for entry in journal(bench.run)] == [2, 1, 3]
    spread, whole = (load_file(run / "model/model.safetensors") for run in (bench.run, runs / "many"))
    torch.testing.assert_close(spread, whole, atol=1e-3, rtol=0)


@pytest.mark.long
def test_a_steady_step_synchronizes_twice_overlaps_its_collectives_and_survives_a_failed_pass(bench):
    recipe = [*PLAIN, "train.steps=5", "eval.every=1000", "sample.every=off", "checkpoint.every=1h"]
    cases = {
        "traced": [TRACED, "train.batch_size=8"],
        # With one pass, some buckets have been sent when the process fails.
        "forward": [OOM_IN_FORWARD, "train.micro_batch=3"],
        "back": [OOM_IN_BACKWARD, "train.micro_batch=3"],
        "stopped": [STOPPED_IN_BACKWARD],
    }
    recipes = [
        [*recipe, *case, f"train.parallel={strategy}", f"run=runs/{name}-{strategy}"]
        for strategy in STRATEGIES
        for name, case in cases.items()
    ]
    assert not any(bench.on_processes(2, *recipes)), bench.output()

    ddp, fsdp = map(json.loads, (bench.folder / "steps.jsonl").read_text().splitlines())
    assert [step.count("sync") for step in ddp[2:] + fsdp[2:]] == [2] * 6
    second_pass = ddp[-1][ddp[-1].index("back 0") + 1 :]
    assert ddp[-1].count("reduce") == second_pass.count("reduce") > 2
    assert second_pass.index("reduce") < second_pass.index("back 0")
    # FSDP gathers the embeddings and the first layer, and prefetches the second.
    assert fsdp[-1][: fsdp[-1].index("forward 0")].count("gather") == 3

    alone = bench.train(*recipe)
    for strategy in STRATEGIES:
        for name in ("forward", "back"):
            assert_alike(run := bench.folder / f"runs/{name}-{strategy}", alone)
            assert [(each["step"], each["settings"]) for each in journal(run)[1:]] == [
                (2, {"train.micro_batch": 1})
            ]
        stopped = bench.folder / f"runs/stopped-{strategy}"
        assert (stored_status(stopped)["state"], checkpoint_steps(stopped)) == ("stopped", [2])
        assert_alike(bench.train(*recipe, f"run={stopped}"), alone)


@pytest.mark.long
def test_both_strategies_work_with_every_way_of_training_and_resume_bit_for_bit(bench):
    encoder, broken = tiny.write_encoder(bench.folder / "encoder"), tiny.write_model(bench.folder / "broken")
    edit_weights(broken, lambda weights: weights["transformer.ln_f.weight"].fill_(torch.nan))
    ways = {
        "lora": ["lora.rank=2", "train.activation_checkpointing=true"],
        "unfreezing": ["unfreeze.at=plateau", "unfreeze.min_gain=0.5", "eval.every=2"],
        "masked": [f"model.name={encoder}", "task=masked"],
        "fp16": ["train.precision=fp16", "train.batch_size=2", "data.block_size=2"],
        "half-base": ["lora.rank=2", "lora.base=bf16"],
        "half-weights": ["train.weights=bf16"],
    }
    wide = tiny.write_model(bench.folder / "wide", vocab_size=80_000, hidden_size=8)
    hungry = [
        f"model.name={wide}",
        "data.block_size=128",
        "train.fast_path=false",
        "train.micro_batch=4",
        "train.steps=1",
    ]
    hungry += ["eval.every=off", "sample.every=off", "model.dropout=0"]
    recipes = []
    for strategy in STRATEGIES:
        chosen = [*STEADY, f"train.parallel={strategy}"]
        recipes += [
            [*PLAIN, *way, *chosen, "train.steps=6", f"run=runs/{name}-{strategy}"]
            for name, way in ways.items()
        ]
        lengths = [(6, "whole"), (3, "resumed"), (6, "resumed")]
        recipes += [
            [*chosen, "unfreeze.at=2", f"train.steps={steps}", f"run=runs/{name}-{strategy}"]
            for steps, name in lengths
        ]
    lean = [*STEADY, "train.weights=bf16", "train.parallel=fsdp", "checkpoint.every=2", "eval.every=off"]
    recipes += [[*lean, f"train.steps={steps}", f"run=runs/lean-{name}"] for steps, name in lengths]
    recipes += [[*lean, "train.steps=6", "checkpoint.background=false", "run=runs/lean-blocking"]]
    small = ["lora.rank=2", "lora.base=nf4", "train.optimizer=adamw8bit", "train.steps=3", *PLAIN]
    recipes += [[*small, "run=runs/small"]]
    recipes += [
        [*hungry, SHORT_OF_MEMORY, f"train.parallel={each}", f"run=runs/hungry-{each}"] for each in STRATEGIES
    ]
    sampling = [
        "train.parallel=fsdp",
        "checkpoint.every=2",
        "checkpoint.background=false",
        "eval.every=off",
        "sample.every=3",
    ]
    recipes += [[*sampling, STOPPED_IN_A_SAMPLE, "train.steps=9", "run=runs/stopped"]]
    recipes += [
        [*sampling, OTHER_MAKE, OTHER_DRAWS, f"train.steps={steps}", "run=runs/unlike"] for steps in (1, 2)
    ]
    failing = [
        ["data.block_size=9999", "run=runs/refused"],
        ["data.train=absent", "run=runs/refused"],
        [f"model.name={broken}", "train.parallel=fsdp", "train.steps=3", "run=runs/diverging"],
    ]
    finished = recipes[-1]
    assert bench.on_processes(2, *recipes, *failing, finished) == [0] * len(recipes) + [2, 2, 3, 0], (
        bench.output()
    )

    runs = bench.folder / "runs"
    for name, way in ways.items():
        alone = bench.train(*PLAIN, *way, "train.steps=6", f"run=runs/{name}")
        for run in (runs / f"{name}-{strategy}" for strategy in STRATEGIES):
            if name == "fp16":  # it overflows at first, in one process or in both
                assert column(run, "loss_scale")[:2] == column(alone, "loss_scale")[:2] == [65536, 32768]
                assert column(run, "loss")[:2] == pytest.approx(column(alone, "loss")[:2], abs=0.01)
                assert not all(column(run, "skipped"))
            else:
                assert_alike(run, alone, 2e-3 if name.startswith("half") else 1e-4)
    fed = records(bench.train(*hungry))[0]
    for strategy in STRATEGIES:
        assert journal(runs / f"hungry-{strategy}")[1]["settings"] == {"train.micro_batch": 2}
        assert column(runs / f"hungry-{strategy}", "grad_norm") == pytest.approx([fed["grad_norm"]], rel=1e-3)
        assert same_weights(runs / f"resumed-{strategy}/model", runs / f"whole-{strategy}/model")
    assert same_weights(runs / "lean-resumed/model", runs / "lean-whole/model")
    background, blocking = (runs / f"lean-{each}/checkpoints/step-00000004" for each in ("whole", "blocking"))
    assert same_weights(background, blocking)
    assert_alike(runs / "small", bench.train(*small, "run=runs/small-alone"))
    assert (stored_status(runs / "stopped")["state"], checkpoint_steps(runs / "stopped")) == (
        "stopped",
        [2, 3],
    )
    assert [record["step"] for record in RecordFile(runs / "unlike/samples.jsonl").of_kind("sample")] == [
        0,
        1,
        2,
    ]
    assert not (runs / "refused").exists()
    assert [entry["kind"] for entry in journal(runs / "diverging")].count("rollback") == 4
