"""Training against plain PyTorch, and against itself under settings that must not matter."""

import math

import pytest
import torch
import transformers
import yaml

from lmstream.engine.sizing import even_micro_batch
from tests.kit import column, records, same_weights
from tools import tiny


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_losses_match_a_plain_pytorch_loop_for_any_micro_batch(bench, family, no_export):
    base = tiny.write_model(bench.folder / "base", family)
    recipe = [f"model.name={base}", "model.dropout=0", "train.steps=20", "train.warmup_steps=4"]
    recipe += ["train.lr=1e-2", "train.weight_decay=0.5", "train.clip_norm=0.3"]
    runs = [bench.train(*recipe, f"train.micro_batch={size}", f"run=runs/{size}") for size in (1, 3, 8)]

    model = transformers.AutoModelForCausalLM.from_pretrained(base).eval()
    spared = [
        each for name, each in model.named_parameters() if any(w in name for w in ("bias", "ln_", "norm"))
    ]
    decayed = [each for each in model.parameters() if not any(each is other for other in spared)]
    groups = [{"params": decayed, "weight_decay": 0.5}, {"params": spared, "weight_decay": 0}]
    optimizer, expected = torch.optim.AdamW(groups), []
    for step in range(1, 21):
        blocks = bench.cli("peek", runs[0], "--step", step, "--json").json["blocks"]
        tokens = torch.tensor([block["tokens"] for block in blocks])
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * (step / 4 if step <= 4 else (1 + math.cos(math.pi * (step - 5) / 16)) / 2)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    assert expected[-1] < expected[0] - 0.5
    for run in runs:
        assert column(run, "loss") == pytest.approx(expected, abs=1e-4)
        assert column(run, "batch") == column(runs[0], "batch")


def test_evaluation_and_samples_do_not_disturb_training(bench):
    busy = bench.train("train.steps=8", "eval.every=1", "sample.every=1")
    quiet = bench.train("train.steps=8", "eval.every=off", "sample.every=off", "run=runs/quiet")
    assert (len(records(busy, "eval")), records(quiet, "eval")) == (9, [])
    assert column(busy, "loss") == column(quiet, "loss")
    assert same_weights(busy / "model", quiet / "model")
    assert column(bench.train("train.steps=8", "model.dropout=0", "run=runs/plain"), "loss") != column(
        busy, "loss"
    )


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
@pytest.mark.parametrize("length", ["train.steps=6", f"train.tokens={6 * 8 * 32}"])
def test_the_learning_rate_warms_up_and_decays_over_the_run(bench, schedule, expected, length, no_export):
    run = bench.train(length, "train.warmup_steps=2", f"train.schedule={schedule}")
    assert column(run, "lr") == pytest.approx([1e-3 * share for share in expected], rel=1e-3)


def test_a_length_in_epochs_steers_the_schedule(bench, no_export):
    run = bench.train("train.epochs=1.5", "train.schedule=linear", "train.warmup_steps=0")
    epochs = column(run, "epoch")
    assert epochs[-2] < 1.5 <= epochs[-1]
    assert 1.0 in epochs
    assert column(run, "lr") == pytest.approx([1e-3 * (1 - epoch / 1.5) for epoch in [0, *epochs[:-1]]])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_honoured_and_stays_near_fp32(bench, precision):
    full = column(bench.train("train.steps=6"), "loss")
    half = column(bench.train("train.steps=6", f"train.precision={precision}", "run=runs/half"), "loss")
    assert half != full
    assert half == pytest.approx(full, abs=0.05)


def test_an_overflow_skips_the_step_and_lowers_the_loss_scale(bench, no_export):
    run = bench.train("train.precision=fp16", "train.steps=6", "train.batch_size=1", "data.block_size=2")
    steps = records(run)
    assert (steps[0]["grad_norm"], steps[0]["loss_scale"], steps[1]["loss_scale"]) == (None, 65536, 32768)
    assert steps[-1]["skipped_steps"] == sum(step["grad_norm"] is None for step in steps)
    assert "overflowed" in (run / "train.log").read_text()


def test_the_run_keeps_what_each_auto_became(bench, no_export):
    run = bench.train("train.steps=40", "train.batch_size=20", "data.block_size=null", "eval.every=off")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (stored["data"]["block_size"], stored["eval"]["blocks"]) == (tiny.POSITIONS, 32)
    assert (stored["train"]["micro_batch"], stored["train"]["warmup_steps"]) == (10, 2)


def test_micro_batches_are_as_even_as_their_number_allows():
    assert [even_micro_batch(8, fitting) for fitting in (-3, 1, 3, 5, 7, 8, 99)] == [1, 1, 3, 4, 4, 8, 8]
