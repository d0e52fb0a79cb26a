"""Activations in main memory: the same gradient in less of the GPU, with copies beside the passes."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch

from lmstream.base.errors import DoesNotFitError
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model import activation_offload
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from tests.gpu.inside import ONLY_STEPS, after_each_step, train
from tests.gpu.races import watching_streams
from tests.gpu.waits import recorded_waits
from tests.kit import STEADY, column, journal
from tests.simulated_cuda.device import simulated
from tools import tiny

LAYERS, WIDTH, LENGTH = 6, 32, 64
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
        return second_step(engine, []), second_step(engine, ["activations"])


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


def watched_step(folder, without=None, fails=False):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    engine = engine_for(folder)
    engine.checkpoint_activations(False, ["activations"])
    if fails:  # while the input of the layer below is arriving
        engine.model.model.layers[3].mlp.up_proj.weight.register_hook(fail)
    broken = mock.patch.object(torch.cuda.Stream, without) if without else nullcontext()
    with watching_streams() as streams, broken, suppress(torch.OutOfMemoryError):
        if without == "wait_event":  # the side stream's wait goes through it too
            torch.cuda.Stream.wait_stream = lambda one, other: other.record_event().wait(one)
        two_passes(engine)
    return set(streams.races), [(each.to_host, each.products) for each in streams.copies]


def test_each_copy_runs_beside_a_layer_and_races_with_nothing(simulator, deep):
    races, copies = simulator.call(watched_step, deep)
    assert races == set()
    assert [to_host for to_host, _ in copies] == 2 * ([True] * (LAYERS - 1) + [False] * (LAYERS - 1))
    assert min(products for _, products in copies) >= 7  # a Llama layer's


def test_a_pass_that_fails_frees_nothing_that_is_being_copied(simulator, deep):
    races, copies = simulator.call(watched_step, deep, fails=True)
    assert races == set() and len(copies) == LAYERS - 1 + 3


@pytest.mark.parametrize(
    ("without", "kinds"), [("wait_stream", {"wait"}), ("wait_event", {"freed", "arriving"})]
)
def test_a_missing_wait_would_be_noticed(simulator, deep, without, kinds):
    races, _ = simulator.call(watched_step, deep, without)
    assert all(any(kind in race for race in races) for kind in kinds)


def step_without_main_memory(folder):
    engine = engine_for(folder)
    engine.checkpoint_activations(False, ["activations"])
    with mock.patch.object(activation_offload, "spare_memory", return_value=10**6):
        with pytest.raises(DoesNotFitError, match="out of main memory"):
            two_passes(engine)
    return two_passes(engine).isfinite().item()


def test_main_memory_that_runs_out_is_an_error_and_not_a_kill(gpu, deep):
    assert gpu.call(step_without_main_memory, deep)
