"""`train.compile`. A real GPU really compiles; the simulator imitates all but the kernels."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from tests.gpu.harness import command_line
from tests.gpu.inside import ONLY_STEPS, after_each_step, stopping_after, train
from tests.gpu.waits import recorded_waits
from tests.kit import STEADY, column, journal, last_step
from tests.simulated_cuda import T4

# So long that compiling pays even for a tiny model.
LONG = [*ONLY_STEPS, *STEADY, "train.steps=1000000000000", "train.precision=bf16", "train.batch_size=4"]
NO_COMPILER = "Failed to find C compiler. Please specify via CC environment variable."


def compile_settings(run):
    return [each["settings"]["train.compile"] for each in journal(run) if "train.compile" in each["settings"]]


def compilations_and_waits(settings, steps):
    """How many of each there have been, after each step."""
    counts = []
    with (
        recorded_waits() as waits,
        after_each_step(lambda _: counts.append((counters["stats"]["unique_graphs"], len(waits)))),
        stopping_after(steps),
    ):
        train(settings)
    return list(zip(*counts, strict=True))


def test_a_long_run_compiles_once_and_learns_the_same(gpu, bench, recipe):
    settings, plain = recipe("llama", "causal", *LONG, "train.micro_batch=2"), bench.folder / "plain"
    compilations, waits = gpu.call(
        compilations_and_waits, [*settings, "sample.every=3", "sample.tokens=4"], 5
    )
    assert compile_settings(bench.run) == [True]
    assert compilations[0] > 0 and len(set(compilations)) == 1  # not in later steps, nor for a sample
    assert 1 <= waits[-1] - waits[-2] <= 2

    assert gpu.call(compilations_and_waits, [*settings, "train.compile=false", f"run={plain}"], 5)[0][-1] == 0
    assert column(bench.run, "loss") == pytest.approx(column(plain, "loss"), rel=2e-3)
    assert column(bench.run, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=5e-2)


@pytest.mark.parametrize(
    ("task", "more"),
    [("causal", "train.steps=1000"), ("causal", "train.deterministic=true"), ("classify", "seed=0")],
    ids=["short", "deterministic", "padded"],
)
def test_auto_does_not_compile_where_that_would_not_pay(gpu, bench, recipe, task, more):
    compilations, _ = gpu.call(compilations_and_waits, recipe("llama", task, *LONG, more), 1)
    assert (compilations, compile_settings(bench.run)) == ((0,), [False])


def test_auto_does_not_compile_on_a_t4(simulator, bench, recipe):
    simulator.use(T4)
    simulator.call(compilations_and_waits, recipe("llama", "causal", *LONG), 1)
    assert compile_settings(bench.run) == [False]


def with_a_compiler_that_fails(errors, *arguments):
    """Two steps. Compilations raise the errors in turn, and then succeed."""

    def backend(graph, _):
        if errors:
            raise errors.pop(0)
        return graph.forward

    torch.compile = partial(torch.compile, backend=backend)
    with stopping_after(2):
        command_line(*arguments)


@pytest.mark.long
def test_without_a_compiler_auto_goes_on_and_tries_again_at_the_next_start(gpu, bench, recipe):
    settings, errors = recipe("llama", "causal", *LONG), [RuntimeError(NO_COMPILER)] * 100
    assert gpu.start(with_a_compiler_that_fails, errors, "train", *settings).wait() == 0, bench.output()
    assert f"(is a C compiler installed?): {NO_COMPILER}" in bench.output()
    assert (last_step(bench.run), compile_settings(bench.run)) == (2, [True, False])
    assert "out of memory" not in [each["kind"] for each in journal(bench.run)]

    assert gpu.start(with_a_compiler_that_fails, [], "resume", bench.run).wait() == 0, bench.output()
    assert (last_step(bench.run), compile_settings(bench.run)) == (4, [True, False, True])


def test_without_a_compiler_a_run_that_asks_for_one_is_refused(gpu, bench, recipe):
    settings = recipe("llama", "causal", *LONG, "train.compile=true")
    assert gpu.start(with_a_compiler_that_fails, [RuntimeError(NO_COMPILER)], "train", *settings).wait() == 2
    assert NO_COMPILER in bench.output() and "train.compile=false" in bench.output()


def test_out_of_memory_inside_the_compiler_splits_the_batch(gpu, bench, recipe):
    settings = recipe("llama", "causal", *LONG, "train.micro_batch=4")
    errors = [torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")]
    assert gpu.start(with_a_compiler_that_fails, errors, "train", *settings).wait() == 0, bench.output()
    shrunk = [each["settings"] for each in journal(bench.run) if each["kind"] == "out of memory"]
    assert (shrunk, compile_settings(bench.run)) == ([{"train.micro_batch": 2}], [True])
    assert last_step(bench.run) == 2
