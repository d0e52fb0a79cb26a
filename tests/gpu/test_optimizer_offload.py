"""With train.offload=[optimizer], a run learns the same while the GPU holds little more than its weights."""

import gc
import math
import sys
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import lmstream
from lmstream.base.errors import DoesNotFitError, InputError, LmstreamError
from lmstream.cli.commands.check import check as check_run
from lmstream.engine import memory, sizing
from lmstream.engine.device import host_gradients
from lmstream.engine.device.host_gradients import HostGradients
from lmstream.engine.distributed.offload import OptimizerOffload
from lmstream.engine.engine import Engine
from lmstream.engine.model.placement import WeightFormat
from lmstream.run.console import Console
from lmstream.training.loop import optimizer
from lmstream.training.loop.trainer import Trainer
from lmstream.training.start import estimate
from tests.gpu.inside import ONLY_STEPS, after_each_step, train
from tests.gpu.killing import resumed_and_whole
from tests.gpu.races import recorded_races
from tests.gpu.waits import recorded_waits
from tests.kit import STEADY, column, journal, same_weights, stored_tensors, without_export
from tools import tiny

OFFLOAD = "train.offload=[optimizer]"
RECIPE = [*ONLY_STEPS, *STEADY, "train.batch_size=2", "train.micro_batch=1", "train.steps=3"]
RECIPE += ["train.clip_norm=0.5", "train.tf32=false", "model.dropout=0"]


def train_each(*runs):
    """Without exports, and in chunks so small that the tiny model's largest weights have several."""
    with without_export(), mock.patch.object(host_gradients, "_CHUNK", 3000):
        for settings in runs:
            train(settings)


def weights_at(run, step):
    tensors = stored_tensors(run / "checkpoints" / f"step-{step:08d}")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def train_each_from_a_large_loss_scale(*runs):
    loss_scale = optimizer.LossScale
    with mock.patch.object(optimizer, "LossScale", lambda: loss_scale(2.0**36, backoff_factor=2.0**-22)):
        train_each(*runs)


@pytest.mark.parametrize(
    ("more", "tolerance"),
    [
        (["train.precision=fp32", "unfreeze.at=1"], 1e-5),
        (["train.precision=fp16", "train.optimizer=adafactor"], 2e-3),
        (["train.precision=bf16", "train.weights=bf16"], 1e-5),
        (["train.precision=bf16", "lora.rank=2"], 1e-5),
    ],
    ids=["unfreezing", "fp16", "bf16-weights", "lora"],
)
def test_offloading_changes_the_loss_by_rounding_only(gpu, bench, more, tolerance):
    settings, plain = gpu.settings(*RECIPE, *more), bench.folder / "plain"
    gpu.call(train_each_from_a_large_loss_scale, [*settings, OFFLOAD], [*settings, f"run={plain}"])
    assert bench.output().count("of main memory") == 1
    assert column(bench.run, "skipped") == ["train.precision=fp16" in more, False, False]
    assert column(bench.run, "loss_scale") == column(plain, "loss_scale")
    for name in ("loss", "grad_norm"):
        assert column(bench.run, name)[1:] == pytest.approx(column(plain, name)[1:], rel=tolerance)


def test_updates_too_small_for_the_gpus_copy_add_up_in_main_memory(gpu, bench):
    settings, plain = gpu.settings(*RECIPE, "train.precision=bf16", "train.lr=1e-6"), bench.folder / "plain"
    gpu.call(train_each, [*settings, OFFLOAD], [*settings, f"run={plain}"])
    base = stored_tensors(bench.model)
    start = torch.cat([base[name].flatten() for name in sorted(base)])
    update, expected = weights_at(bench.run, 3) - start, weights_at(plain, 3) - start
    assert 0 < (update - expected).norm() < 0.1 * expected.norm()


@pytest.mark.long
def test_a_resume_can_turn_offloading_on_and_off(gpu, bench):
    settings, plain = gpu.settings(*RECIPE), bench.folder / "plain"
    stages = [["train.steps=1"], ["train.steps=2", OFFLOAD], ["train.steps=3", "train.offload=[]"]]
    gpu.call(train_each, *([*settings, *each] for each in stages), [*settings, f"run={plain}"])
    assert bench.output().count("of main memory") == 1
    torch.testing.assert_close(weights_at(bench.run, 3), weights_at(plain, 3), rtol=0, atol=2e-5)


@pytest.mark.long
def test_a_killed_run_resumes_exactly_and_exports(gpu, bench):
    model = tiny.write_model(bench.folder / "llama", "llama", torch.bfloat16)
    settings = gpu.settings(*RECIPE, OFFLOAD, f"model.name={model}", "train.precision=bf16")
    settings += ["train.deterministic=true", "checkpoint.every=2"]
    run, whole = resumed_and_whole(gpu, bench, settings, killed_after=2, more_steps=2)
    assert column(run, "loss") == column(whole, "loss")
    assert same_weights(run / "model", whole / "model")


@pytest.mark.long
def test_eval_holds_the_weights_as_the_run_did(gpu, bench):
    gpu.call(train_each, gpu.settings(*RECIPE, OFFLOAD, "train.precision=bf16", "eval.blocks=2"))
    logged = column(bench.run, "loss", "eval")[-1]
    assert gpu.cli("eval", bench.run, "--json").json["loss"] == pytest.approx(logged, rel=1e-7)


def train_and_run_out_of_memory(settings, plain):
    """The backward pass of step 2 fails when some gradients are in main memory already."""
    add, steps, calls = host_gradients._add, [], count()

    def add_or_fail(*given, **options):
        if len(steps) == 1 and next(calls) == 9:
            raise torch.OutOfMemoryError
        return add(*given, **options)

    with mock.patch.object(host_gradients, "_add", add_or_fail), after_each_step(steps.append):
        train_each(settings, plain)


def test_a_pass_that_ran_out_of_memory_leaves_nothing_in_the_sums(gpu, bench):
    settings, plain = gpu.settings(*RECIPE, "train.micro_batch=2"), bench.folder / "plain"
    gpu.call(train_and_run_out_of_memory, [*settings, OFFLOAD], [*settings, f"run={plain}"])
    assert [each["settings"] for each in journal(bench.run)[1:]] == [{"train.micro_batch": 1}]
    assert column(bench.run, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=1e-5)


def states_alive_at_each_start(settings):
    """Spoils a master in step 2, once."""
    alive, build = [], OptimizerOffload.__init__

    def states():
        return [each for each in gc.get_objects() if type(each) in (OptimizerOffload, HostGradients)]

    def count_and_build(*given):
        alive.append(len(states()) - 1)
        build(*given)

    def spoil(step):
        if step == 2:
            [offload] = (each for each in states() if type(each) is OptimizerOffload)
            for each in offload.masters.values():
                each.data.fill_(math.nan)

    with mock.patch.object(OptimizerOffload, "__init__", count_and_build), after_each_step(spoil):
        train_each(settings)
    return alive


@pytest.mark.long
def test_a_rollback_frees_main_memory_before_it_loads_again(gpu, bench):
    assert gpu.call(states_alive_at_each_start, gpu.settings(*RECIPE, OFFLOAD)) == [0, 0]
    assert weights_at(bench.run, 3).isfinite().all()


def races_in_steps(settings):
    found, step = set(), Trainer.train

    def watched(trainer):
        with recorded_races() as races:
            step(trainer)
        found.update(races)

    with (
        mock.patch.object(Trainer, "train", watched),
        mock.patch.object(host_gradients, "_IN_FLIGHT_SHARE", 0.3),
    ):
        train_each(settings)
    return found


def test_no_copy_races_with_a_pass_or_the_update(simulator):
    settings = simulator.settings(*RECIPE, OFFLOAD, "train.precision=bf16", "train.steps=2")
    assert simulator.call(races_in_steps, settings) == set()


def races_of_a_copy():
    found = {}
    for left_out in (None, "wait before", "wait after", "wait on the host"):
        side, main, host = torch.cuda.Stream(), torch.cuda.current_stream(), torch.zeros(4).pin_memory()
        with recorded_races() as races:
            values = torch.ones(4, device="cuda")
            if left_out != "wait before":
                side.wait_stream(main)
            with torch.cuda.stream(side):
                host.copy_(values, non_blocking=True)
            if left_out != "wait after":
                main.wait_stream(side)
            del values
            if left_out != "wait on the host":
                torch.cuda.synchronize()
            host.sum()
        found[left_out] = len(races)
    return found


def test_each_missing_wait_shows_as_a_race(simulator):
    assert simulator.call(races_of_a_copy) == {
        None: 0,
        "wait before": 1,
        "wait after": 1,
        "wait on the host": 1,
    }


def peak_and_waits_of_step_3(settings):
    found = []

    def measure(step):
        found.append((torch.cuda.max_memory_allocated(), len(waits)))
        torch.cuda.reset_peak_memory_stats()

    with recorded_waits() as waits, after_each_step(measure), without_export():
        train(settings)
    return found[2][0], found[2][1] - found[1][1]


def test_the_gpu_holds_little_but_the_weights_and_the_host_waits_once(simulator, bench):
    model = tiny.write_model(bench.folder / "llama", "llama", hidden_size=128, num_hidden_layers=8)
    settings = simulator.settings(*RECIPE, OFFLOAD, f"model.name={model}", "train.precision=bf16")
    peak, waits = simulator.call(peak_and_waits_of_step_3, [*settings, "data.block_size=4"])
    weights = 2 * sum(each.numel() for each in stored_tensors(model).values())
    assert weights < peak < 1.4 * weights
    assert waits == 1


def check_with_slow_copies_and_updates(settings):
    """On a clock that only they move: each update by 1,000 s, and each pass that copies by 100 s."""
    now, step, run = [0.0], optimizer.Optimizer.step, Engine.dry_run

    def slow_step(*given, **options):
        step(*given, **options)
        now[0] += 1000

    def slow_run(*given):
        with mock.patch.object(host_gradients, "_add", wraps=host_gradients._add) as add:
            run(*given)
        now[0] += 3 + 100 * add.called

    clock = SimpleNamespace(monotonic=lambda: now[0])
    with (
        mock.patch.object(optimizer.Optimizer, "step", slow_step),
        mock.patch.object(Engine, "dry_run", slow_run),
        mock.patch.object(estimate, "time", clock),
        mock.patch.object(sizing, "time", clock),
    ):
        return check_run(lmstream.load_config(None, settings), Console(sys.stdout))


def test_check_times_the_copies_and_the_update(gpu):
    found = gpu.call(check_with_slow_copies_and_updates, gpu.settings(*RECIPE, OFFLOAD, "eval.blocks=2"))
    assert (found["step_seconds"], found["evaluation_seconds"]) == (2 * 103 + 1000, 2)


@pytest.mark.long
def test_profile_takes_offloaded_steps_and_says_if_it_saw_no_kernels(simulator, bench):
    options = ["--steps", "1", "--to", str(bench.folder / "trace.json")]
    outcome = simulator.cli("profile", *simulator.settings(*RECIPE, OFFLOAD), *options)
    assert (outcome.code, "no GPU kernels" in outcome.err) == (0, True), outcome.err


def check_and_train_without_pinning(settings):
    with mock.patch.object(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=lambda *_: 2)):
        checked = check_run(lmstream.load_config(None, settings), Console(sys.stdout))
        with without_export():
            return checked["warnings"], train(settings)["warnings"]


def test_a_refusal_to_pin_memory_is_reported_and_no_obstacle(gpu):
    for warnings in gpu.call(check_and_train_without_pinning, gpu.settings(*RECIPE, OFFLOAD)):
        assert sum("refuses to pin" in each for each in warnings) == 1


@pytest.fixture(scope="module")
def llama_8b():
    sizes = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def check(model, gigabytes=256, free=256, processes=1, optimizer="adamw", masters="fp32"):
    needs = memory.MemoryEstimate.of_model(model, optimizer, "bf16", 1, WeightFormat("bf16", masters=masters))
    with (
        mock.patch.object(memory, "main_memory", return_value=gigabytes * 2**30),
        mock.patch.object(memory, "spare_memory", return_value=free * 2**30),
    ):
        memory.check_can_offload(needs, processes)


@pytest.mark.parametrize(
    ("case", "error", "words"),
    [
        ({"gigabytes": 64}, DoesNotFitError, "needs 128.5 GB(?s:.*)train.weights=bf16.*adafactor"),
        ({"gigabytes": 64, "masters": "bf16"}, DoesNotFitError, "needs 100.6 GB(?s:.*)set train.optimizer"),
        ({"free": 100}, LmstreamError, "end other programs"),
        ({"processes": 2}, InputError, "set train.processes=1"),
        ({"optimizer": "adamw8bit"}, InputError, "set train.optimizer=adamw"),
        ({"optimizer": "apex"}, InputError, "set train.optimizer=adamw"),
    ],
)
def test_what_could_not_work_is_refused_with_a_remedy(llama_8b, case, error, words):
    with pytest.raises(error, match=words) as caught:
        check(llama_8b, **case)
    assert type(caught.value) is error


def test_the_remedies_for_little_main_memory_suffice(llama_8b):
    check(llama_8b, gigabytes=64, free=60, optimizer="adafactor", masters="bf16")


def train_with_little_main_memory(settings):
    with (
        mock.patch.object(memory, "main_memory", return_value=10**9),
        pytest.raises(DoesNotFitError) as caught,
    ):
        train(settings)
    return str(caught.value), torch.cuda.max_memory_allocated()


def test_a_run_checks_main_memory_before_it_places_a_weight(gpu):
    message, placed = gpu.call(train_with_little_main_memory, gpu.settings(*RECIPE, OFFLOAD))
    assert "this machine has 1.0 GB" in message and not placed
