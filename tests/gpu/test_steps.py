"""A step keeps the device busy, and can still be left."""

import signal
from collections import Counter
from itertools import pairwise

import pytest
import torch

from tests.gpu.harness import command_line
from tests.gpu.inside import ONLY_STEPS, after_each_step, train
from tests.gpu.waits import recorded_waits
from tests.kit import ENDLESS, checkpoint_steps, column, stored_status

ISOLATED, LORA = "data.isolate_texts=true", "lora.rank=2"
CASES = [
    ("llama", "causal", "bf16"),
    ("gpt2", "causal", "fp16"),
    ("bert", "masked", "bf16"),
    ("bert", "masked", "fp16"),
    ("bert", "classify", "bf16"),
    ("llama", "classify", "fp16"),
    ("bert", "qa", "bf16"),
    ("bert", "qa", "fp16", LORA),
    ("qwen3", "chat", "bf16", LORA),
    ("llama", "chat", "fp16"),
    ("llama", "causal", "bf16", ISOLATED),
    ("gpt2", "causal", "fp16", ISOLATED, LORA),
]


def waits_by_step(settings):
    """From the end of one step to the end of the next, so the first step is left out."""
    marks = []
    with recorded_waits() as waits, after_each_step(lambda _: marks.append(len(waits))):
        train(settings)
    return [waits[start:end] for start, end in pairwise(marks)]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_steady_step_waits_for_the_device_at_most_twice(gpu, recipe, case, no_export):
    family, task, precision, *more = case
    settings = recipe(family, task, f"train.precision={precision}", *ONLY_STEPS, *more)
    steps = gpu.call(waits_by_step, [*settings, "train.steps=5", "train.batch_size=6", "train.micro_batch=2"])
    assert len(steps) == 4
    worst = max(steps[1:-1], key=len)  # a run may still be measuring in its second step
    lines = Counter(f"{wait.line} ({wait.kind})" for wait in worst)
    assert worst, "the loss must reach the host, so the waits are not being heard"
    assert len(worst) <= 2, "\n".join(f"{count} x {line}" for line, count in lines.items())


def stop_in_the_third_step(settings):
    """Returns the exit code, and how many of that step's passes began."""
    steps, passes = [], []

    def count_pass(module, _):
        if len(steps) >= 2 and isinstance(module, torch.nn.Embedding):
            passes.append(None)
            if len(passes) == 2:
                signal.raise_signal(signal.SIGTERM)

    torch.nn.modules.module.register_module_forward_pre_hook(count_pass)
    with after_each_step(steps.append), pytest.raises(SystemExit) as leaving:
        command_line("train", *settings)
    return leaving.value.code, len(passes)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_stop_takes_effect_within_a_step(gpu, bench, recipe, precision):
    settings = recipe("llama", "causal", f"train.precision={precision}", *ONLY_STEPS, ENDLESS)
    code, passes = gpu.call(stop_in_the_third_step, [*settings, "train.batch_size=6", "train.micro_batch=1"])
    assert code == 0, bench.output()
    assert 2 <= passes <= 3
    status = stored_status(bench.run)
    assert (status["state"], status["step"], checkpoint_steps(bench.run)) == ("stopped", 2, [2])


def widths_of_steps(settings):
    widths = set()

    def note(module, given):
        if module.training and isinstance(module, torch.nn.Embedding):
            widths.add(given[0].shape[-1])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        train(settings)
    return widths


@pytest.mark.parametrize(("family", "task"), [("llama", "classify"), ("bert", "qa")])
def test_padded_widths_are_rounded_up_to_64_and_change_no_loss(gpu, bench, recipe, family, task, no_export):
    settings = recipe(family, task, *ONLY_STEPS, "data.block_size=100", "model.dropout=0", "train.tf32=false")
    settings += ["train.steps=2", "train.batch_size=4", "train.micro_batch=1"]
    widths = gpu.call(widths_of_steps, settings)
    assert 64 in widths and widths <= {64, 100}  # no wider than a block
    on_cpu = bench.folder / "cpu"
    assert min(widths_of_steps([*settings, "train.device=cpu", f"run={on_cpu}"])) < 64
    for name in ("loss", "grad_norm"):
        assert column(bench.run, name) == pytest.approx(column(on_cpu, name), rel=1e-3)
