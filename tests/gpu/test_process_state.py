"""What CUDA keeps for each process or thread: TF32, the allocator's settings and the current GPU."""

import gc
import threading
from contextlib import ExitStack, suppress
from unittest import mock

import pytest
import torch

from lmstream.engine.device.device import without_tf32
from lmstream.engine.device.pinned import PinnedCopier
from tests.gpu.harness import command_line
from tests.gpu.inside import ONLY_STEPS, after_each_step, train
from tests.kit import STEADY

ONE_STEP = [*ONLY_STEPS, "train.steps=1", "train.batch_size=2"]
CHOICES = {
    "all": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "matmul": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "older": lambda: torch.set_float32_matmul_precision("medium"),
}


def tf32_flags():
    """torch raises on reading an older flag that disagrees with a newer one."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision, matmul.allow_tf32, torch.get_float32_matmul_precision()


def flags_in_a_step(choice, settings):
    CHOICES[choice]()
    seen = []
    with after_each_step(lambda _: seen.append(tf32_flags())):
        train(settings)
    return seen


@pytest.mark.parametrize(
    ("choice", "wanted", "expected"),
    [("all", "false", ("ieee", False, "highest")), ("matmul", "true", ("tf32", True, "high"))],
)
def test_a_caller_who_has_set_fp32_precision_trains_as_train_tf32_says(gpu, choice, wanted, expected):
    assert gpu.call(flags_in_a_step, choice, gpu.settings(*ONE_STEP, f"train.tf32={wanted}")) == [expected]


def flags_around_a_probe(choice):
    def precisions():
        return [each.matmul.fp32_precision for each in (torch.backends.cuda, torch.backends.mkldnn)]

    CHOICES[choice]()
    before = precisions()
    with without_tf32():
        within = precisions()
    return within, precisions() == before


@pytest.mark.parametrize("choice", CHOICES)
def test_a_probe_is_exact_and_leaves_the_callers_choice(gpu, choice):
    assert gpu.call(flags_around_a_probe, choice) == (["ieee", "ieee"], True)


def allocator_settings_in_training(settings):
    torch.zeros(1, device="cuda")  # the caller has used CUDA already
    original = torch._C._accelerator_setAllocatorSettings
    with mock.patch.object(torch._C, "_accelerator_setAllocatorSettings", wraps=original) as setter:
        train(settings)
    return {each.args[0] for each in setter.call_args_list}


@pytest.mark.parametrize("chosen", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_are_expandable_unless_the_user_has_chosen(gpu, monkeypatch, chosen):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    if chosen:
        monkeypatch.setenv(chosen, "expandable_segments:False")
    expected = set() if chosen else {"expandable_segments:True"}
    assert gpu.call(allocator_settings_in_training, gpu.settings(*ONE_STEP)) == expected


def calls_on_the_current_gpu(function, *arguments):
    """Each call that acts on its thread's current GPU, and whether that thread had selected one by then."""
    calls = set()
    thread = threading.local()

    def exchange(index):
        before = getattr(thread, "index", -1)
        thread.index = index
        return before

    def noting(owner, name):
        original = getattr(owner, name)

        def noted(*given, **options):
            calls.add((name, getattr(thread, "index", -1) >= 0))
            return original(*given, **options)

        return mock.patch.object(owner, name, noted)

    with ExitStack() as stack:
        for name in ("set_device", "_exchange_device", "_maybe_exchange_device"):
            stack.enter_context(mock.patch.object(torch.cuda, name, exchange))
        for name in ("stream", "synchronize", "manual_seed"):
            stack.enter_context(noting(torch.cuda, name))
        for name in ("cudaHostRegister", "cudaHostUnregister"):
            stack.enter_context(noting(torch.cuda.cudart(), name))
        stack.enter_context(noting(torch.Tensor, "pin_memory"))
        function(*arguments)
    return calls


def test_no_thread_of_a_run_falls_back_to_gpu_0(simulator):
    settings = simulator.settings(*ONLY_STEPS, *STEADY, "train.steps=2", "checkpoint.every=1")
    calls = simulator.call(calls_on_the_current_gpu, train, settings)
    assert {"stream", "cudaHostRegister", "pin_memory"} <= {name for name, _ in calls}
    assert [name for name, selected in calls if not selected] == []


def sample_from(model):
    with suppress(SystemExit):
        command_line("sample", model, "--device", "cuda", "--prompt", "abc", "--tokens", 2)


def test_a_command_outside_training_selects_its_gpu_too(simulator, bench):
    calls = simulator.call(calls_on_the_current_gpu, sample_from, bench.model)
    assert ("manual_seed", True) in calls and all(selected for _, selected in calls)


def collect_a_copier_in_another_thread():
    copiers = [PinnedCopier(torch.device("cuda"))]
    copiers[0].copy([torch.ones(8, device="cuda")])
    thread = threading.Thread(target=lambda: (copiers.clear(), gc.collect()))
    thread.start()
    thread.join()


def test_pinned_memory_is_released_on_its_own_gpu_by_any_thread(simulator):
    calls = simulator.call(calls_on_the_current_gpu, collect_a_copier_in_another_thread)
    assert ("cudaHostUnregister", True) in calls
