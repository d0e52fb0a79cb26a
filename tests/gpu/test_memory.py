"""A GPU's memory runs out: through the run's own need, or while another program holds it."""

import pkgutil
from unittest import mock

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from lmstream.engine.device.device import Device
from lmstream.run.events import OutOfMemory, SettingsChanged
from tests.gpu.harness import command_line
from tests.gpu.inside import ONLY_STEPS, after_each_step, train
from tests.journals import journal_of
from tests.kit import STEADY, checkpoint_steps, column, journal, last_step, stored_status
from tests.simulated_cuda.device import simulated

RECIPE = [*ONLY_STEPS, *STEADY, "model.dropout=0", "train.tf32=false", "train.batch_size=8", "train.steps=6"]
HALF_A_STEP = 1_200_000  # bytes: enough for some of the batch's blocks, and not for all
RESTORED = {"train.micro_batch": 8, "train.activation_checkpointing": False, "train.offload": []}


@pytest.fixture
def undisturbed(bench):
    """The losses that RECIPE gives, on the CPU."""
    return pytest.approx(column(bench.train(*RECIPE, "run=undisturbed"), "loss"), rel=1e-4)


def changes(run):
    return [(each["step"], each["settings"]) for each in journal(run)[1:]]


def train_with_room_for_two_blocks(settings, message):
    def fail(module, given):
        if isinstance(module, torch.nn.LayerNorm) and given[0].is_cuda and len(given[0]) > 2:
            raise RuntimeError(message)

    # On a real GPU, tests beside this one would count as other programs.
    with register_module_forward_pre_hook(fail), mock.patch.object(Device, "held_by_others", return_value=0):
        train(settings)


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
    ids=["cuDNN", "cuBLAS"],
)
def test_out_of_memory_in_a_librarys_words_splits_the_batch(gpu, bench, undisturbed, message, no_export):
    gpu.call(train_with_room_for_two_blocks, gpu.settings(*RECIPE), message)
    assert changes(bench.run) == [(0, {"train.micro_batch": 4}), (0, {"train.micro_batch": 2})]
    assert column(bench.run, "loss") == undisturbed


def take_all_but(size):
    simulated.other_program.hold(simulated.card.memory - simulated.allocated - size)


def crowded_from(function, *arguments):
    """The command line. Another program takes all that is free when that function is called."""
    original = pkgutil.resolve_name(function)

    def crowd(*given, **options):
        take_all_but(0)
        return original(*given, **options)

    with mock.patch(function, crowd):
        command_line(*arguments)


@pytest.mark.parametrize(
    "function",
    [
        "lmstream.engine.device.device.Device.set_up",
        "lmstream.training.start.build.load_weights",
        "lmstream.engine.sizing.bytes_per_block",
        "lmstream.training.loop.optimizer.Optimizer.allocate_state",
        "lmstream.training.loop.metrics.measure_peak_flops",
        "lmstream.training.hooks.eval_runner.EvalRunner.evaluate",
        "lmstream.training.loop.divergence.DivergenceDetector.check_weights",
    ],
    ids=["start", "load", "sizing", "optimizer", "peak", "evaluation", "save"],
)
def test_a_crowded_gpu_exits_1_and_leaves_no_change(simulator, bench, function):
    command = ["train", *simulator.settings(*RECIPE, "train.steps=1", "eval.blocks=2")]
    assert simulator.start(crowded_from, function, *command).wait() == 1, bench.output()
    assert "where other programs hold" in bench.output() and "Traceback" not in bench.output()

    simulator.hold(0)
    assert simulator.fork(*command).wait() == 0, bench.output()
    # A run that had taken no step has begun again, with a second start.
    entries = {(each["kind"], each["settings"].get("train.micro_batch")) for each in journal(bench.run)}
    assert entries == {("start", 8)}


def crowded_for_a_while(room, until, *arguments):
    """The command line. Another program leaves only so much `room` from step 2 `until` a later one."""

    def come_and_go(step):
        if step == 2:
            take_all_but(room)
        if step == until:
            simulated.other_program.hold(0)

    with after_each_step(come_and_go):
        command_line(*arguments)


def test_the_micro_batch_shrinks_beside_another_program_and_grows_back(simulator, bench, undisturbed):
    process = simulator.start(crowded_for_a_while, HALF_A_STEP, 4, "train", *simulator.settings(*RECIPE))
    assert process.wait() == 0, bench.output()
    assert changes(bench.run) == [(2, {"train.micro_batch": 4}), (4, {"train.micro_batch": 8})]
    assert column(bench.run, "loss") == undisturbed
    assert not any("out of memory" in each for each in stored_status(bench.run)["warnings"])


def test_a_run_with_no_room_waits_until_the_other_program_ends(simulator, bench, undisturbed):
    process = simulator.start(crowded_for_a_while, 0, None, "train", *simulator.settings(*RECIPE))
    bench.wait_for(lambda: "waiting for other programs" in bench.output(), process)
    assert last_step(bench.run) == 2
    simulator.hold(0)
    assert process.wait() == 0, bench.output()
    assert changes(bench.run)[-1] == (3, RESTORED)
    assert column(bench.run, "loss") == undisturbed


def test_a_run_that_waits_in_vain_saves_and_exits_1(simulator, bench, undisturbed):
    settings = simulator.settings(*RECIPE, "train.stall_after=1s")
    assert simulator.start(crowded_for_a_while, 0, None, "train", *settings).wait() == 1, bench.output()
    assert "where other programs hold" in bench.output() and "Traceback" not in bench.output()
    assert checkpoint_steps(bench.run) == [2]

    simulator.hold(0)
    assert simulator.fork("train", *settings).wait() == 0, bench.output()
    assert changes(bench.run)[-1] == (2, RESTORED)
    assert column(bench.run, "loss") == undisturbed


def crowded_for_a_moment(*arguments):
    """The other program is gone again by the time that the failed pass has been cleared away."""
    with mock.patch.object(torch.cuda, "empty_cache", lambda: simulated.other_program.hold(0)):
        crowded_for_a_while(0, None, *arguments)


def test_a_program_that_is_gone_at_once_leaves_no_change(simulator, bench):
    process = simulator.start(crowded_for_a_moment, "train", *simulator.settings(*RECIPE, "train.steps=4"))
    assert process.wait() == 0, bench.output()
    assert changes(bench.run)[-1][1] == {"train.micro_batch": 8}


def test_steps_taken_again_keep_the_micro_batch_that_they_had():
    shrunk = OutOfMemory(step=2, settings={"train.micro_batch": 4}, former=8)
    grown = SettingsChanged(step=5, settings={"train.micro_batch": 8})
    assert journal_of(shrunk).lowered_for_others(3) == {"train.micro_batch": 8}
    assert journal_of(shrunk, grown).lowered_for_others(3) == {}


@pytest.mark.parametrize("held", [0, 100_000], ids=["free", "crowded"])
def test_a_model_too_large_for_the_whole_gpu_is_still_a_mistake(simulator, held):
    simulator.use(memory=400_000)
    simulator.hold(held)
    simulator.cli("train", *simulator.settings(*RECIPE)).refused("out of memory on cuda")
