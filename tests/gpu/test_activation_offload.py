"""Activations in main memory: the same gradient in less of the GPU, with copies beside the passes."""

import shutil
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lmstream.base.errors import DoesNotFitError
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model import activation_offload
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from tests.gpu.inside import ONLY_STEPS, after_each_step, train
from tests.gpu.races import recorded_races
from tests.gpu.waits import recorded_waits
from tests.kit import STEADY, column, journal, same_weights, stored_status
from tests.simulated_cuda.device import simulated
from tools import tiny

LAYERS, WIDTH, LENGTH = 5, 32, 64
OFFLOAD = "train.offload=[activations]"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    shape = {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "num_key_value_heads": 1}
    return tiny.write_model(tmp_path_factory.mktemp("deep"), "llama", **shape)


def engine_for(folder):
    task = causal_task(load_model_spec(str(folder)), LENGTH, "pack", isolated=False)
    return Engine.of(task.objective.load(), task, Device.choose("cuda", "fp32"))


TOKENS = np.random.default_rng(0).integers(5, 300, (4, LENGTH))


def two_passes(engine):
    return engine.forward_backward({"tokens": TOKENS}, 2, 1 / TOKENS[:, 1:].size, lambda _: 0, lambda _: None)


@dataclass
class Step:
    loss: float
    gradient: torch.Tensor
    held: int  # by the GPU, as the last layer begins
    waits: int
    pinned: int  # allocations


def second_step(engine, offload):
    engine.checkpoint_activations(True, offload)
    two_passes(engine)
    held, last = [], engine.model.model.layers[-1].input_layernorm
    with (
        last.register_forward_pre_hook(lambda *_: held.append(torch.cuda.memory_allocated())),
        mock.patch.object(torch, "empty", wraps=torch.empty) as empty,
        recorded_waits() as waits,
    ):
        loss = two_passes(engine)
    gradient = torch.cat([each.grad.flatten() for each in engine.model.parameters()]).cpu()
    pinned = sum("pin_memory" in each.kwargs for each in empty.call_args_list)
    return Step(loss.item() / TOKENS[:, 1:].size, gradient, held[0], len(waits), pinned)


def kept_and_offloaded(folder):
    engine = engine_for(folder)
    engine.device.set_up(deterministic=False, tf32=False)
    with mock.patch.object(activation_offload, "_PAGE_BYTES", 10_240):  # an input lies in two or three
        kept = second_step(engine, [])
        engine.checkpoint_activations(False, ["activations"])
        with (
            mock.patch.object(activation_offload, "spare_memory", return_value=10**6),
            pytest.raises(DoesNotFitError, match="out of main memory"),  # and Linux does not kill the run
        ):
            two_passes(engine)
        return kept, second_step(engine, ["activations"])


def test_offloading_frees_the_layers_inputs_and_gives_the_gradient_of_transformers(gpu, deep):
    kept, offloaded = gpu.call(kept_and_offloaded, deep)
    model = causal_task(load_model_spec(str(deep)), LENGTH, "pack", isolated=False).objective.load()
    loss = model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss
    loss.backward()
    gradient = torch.cat([each.grad.flatten() for each in model.parameters()])
    assert offloaded.loss == pytest.approx(loss.item(), rel=1e-6)
    assert (offloaded.gradient - gradient).norm() < 1e-5 * gradient.norm()
    assert kept.held - offloaded.held >= (LAYERS - 3) * 2 * LENGTH * WIDTH * 4
    assert (offloaded.waits, offloaded.pinned) == (kept.waits, 0)


class Traffic(TorchDispatchMode):
    """Lists each copy on a side stream, with the products that are queued before the passes wait for it."""

    def __init__(self):
        super().__init__()
        self.copies, self._is_copying = [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.copy_.default and torch.cuda.current_stream() != torch.cuda.default_stream():
            self.copies.append(["out" if args[0].is_cpu else "in", 0])
            self._is_copying = True
        if op is torch.ops.aten.mm.default and self._is_copying:
            self.copies[-1][1] += 1
        return op(*args, **kwargs or {})

    def wait_event(self, stream, event):
        self._is_copying &= stream != torch.cuda.default_stream()


def races_and_traffic(folder):
    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def races(change):
        with recorded_races() as found, change, suppress(torch.OutOfMemoryError):
            two_passes(engine)
        return found

    engine, traffic, stream = engine_for(folder), Traffic(), torch.cuda.Stream
    engine.checkpoint_activations(False, ["activations"])
    with traffic, mock.patch.object(stream, "wait_event", lambda *given: traffic.wait_event(*given)):
        two_passes(engine)
    return traffic.copies, [
        races(nullcontext()),
        races(engine.model.model.layers[2].mlp.up_proj.weight.register_hook(fail)),
        races(mock.patch.object(stream, "wait_stream")),
    ]


def test_each_copy_runs_beside_a_layer_and_races_with_nothing_even_if_the_pass_fails(simulator, deep):
    copies, (plain, failing, without_a_wait) = simulator.call(races_and_traffic, deep)
    assert [way for way, _ in copies] == 2 * (["out"] * (LAYERS - 1) + ["in"] * (LAYERS - 1))
    assert min(products for _, products in copies) >= 7  # a Llama layer's
    assert plain == failing == set() != without_a_wait


def run_short_of_memory(settings):
    """From step 3 on, the run has a little less memory than step 2 took. Then it goes back to step 1."""

    def shrink(step):
        if step == 2:
            simulated.fraction = (simulated.peak - 2 * LENGTH * WIDTH * 4) / simulated.card.memory
        simulated.reset_peaks()

    with after_each_step(shrink):
        run = Path(train(settings)["run"])
    simulated.fraction = 1.0
    first = run.rename(run.with_name("first"))
    shutil.copytree(first, run, ignore=shutil.ignore_patterns("model", "status.json", "step-*[2345]"))
    train(settings)
    return first


def test_a_run_offloads_by_itself_and_a_resume_repeats_that_at_the_same_step(simulator, bench, deep):
    recipe = [*ONLY_STEPS, *STEADY, f"model.name={deep}", f"data.block_size={LENGTH}", "train.steps=4"]
    recipe += ["train.batch_size=1", "train.activation_checkpointing=true", "train.tf32=false"]
    settings = simulator.settings(
        *recipe, "checkpoint.every=1", "checkpoint.keep=4", "checkpoint.background=false"
    )
    first = simulator.call(run_short_of_memory, settings)
    for run in (first, bench.run):
        changes = [(each["step"], each["settings"]) for each in journal(run)[1:] if each["settings"]]
        assert changes == [(2, {"train.offload": ["activations"]})]
    assert same_weights(first / "model", bench.run / "model")
    on_cpu = bench.train(*recipe, OFFLOAD, "run=cpu")
    assert column(first, "loss") == pytest.approx(column(on_cpu, "loss"), rel=1e-5)
    assert any("train.offload has no effect" in each for each in stored_status(on_cpu)["warnings"])
