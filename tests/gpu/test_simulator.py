"""The simulated device keeps its promises. Those that use `gpu` check a real one against the same claims."""

import copy
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from tests.gpu.waits import recorded_waits
from tests.simulated_cuda import H100, T4, V100

MIB = 2**20


def error_of(function, *arguments):
    try:
        function(*arguments)
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"
    return ""


def fail():
    raise KeyError("on purpose")


def test_a_failure_comes_back_with_its_traceback(gpu):
    with pytest.raises(AssertionError, match=r"(?s)in fail.*KeyError: 'on purpose'"):
        gpu.call(fail)


def test_the_command_line_is_a_process_that_can_be_killed(gpu):
    gpu.cli("train", *gpu.settings("train.device=cuda:63")).refused("cuda:63")
    process = gpu.start(time.sleep, 60)
    assert process.poll() is None
    process.kill()
    assert process.wait() == -signal.SIGKILL


def test_the_simulator_stays_out_of_the_tests_own_process(simulator):
    assert simulator.call(describe_card)["available"]
    assert not torch.cuda.is_available()


def compute_and_mix():
    layer, inputs = torch.nn.Linear(4, 3), torch.randn(2, 4)
    moved = copy.deepcopy(copy.deepcopy(layer).cuda())
    for each, where in ((layer, "cpu"), (moved, "cuda")):
        each(inputs.to(where)).square().sum().backward()
    torch.testing.assert_close(moved.weight.grad.cpu(), layer.weight.grad)
    return str(moved.weight.grad.device), error_of(moved, inputs), error_of(inputs.add_, inputs.cuda())


def test_tensors_are_on_cuda_and_do_not_mix_with_the_cpus(gpu):
    device, *errors = gpu.call(compute_and_mix)
    assert device == "cuda:0"
    assert all("same device" in error for error in errors)


def count_waits():
    values, pinned = torch.ones(4, device="cuda"), torch.ones(4, pin_memory=True)
    event = torch.cuda.current_stream().record_event()
    actions = {
        "arithmetic": lambda: (values * 2).sum(),
        "queued copy to the device": lambda: pinned.to("cuda", non_blocking=True),
        "queued copy to the host": lambda: pinned.copy_(values, non_blocking=True),
        "item": lambda: values.sum().item(),
        "bool": lambda: bool(values.any()),
        "tolist": lambda: values.tolist(),
        "cpu": lambda: values.cpu(),
        "tensor": lambda: torch.tensor([1.0], device="cuda"),
        "mask": lambda: values[values > 0],
        "list as index": lambda: values[[0, 2]],
        "nonzero": lambda: values.nonzero(),
        "device": lambda: torch.cuda.synchronize(),
        "stream": lambda: torch.cuda.current_stream().synchronize(),
        "event": lambda: event.synchronize(),
    }
    found = {}
    for name, action in actions.items():
        with recorded_waits() as waits:
            action()
        line = f"tests/gpu/test_simulator.py:{action.__code__.co_firstlineno}"
        found[name] = [wait.line == line for wait in waits]
    return found


def test_host_waits_are_counted_by_calling_line(gpu):
    found = gpu.call(count_waits)
    free = {"arithmetic", "queued copy to the device", "queued copy to the host"}
    assert found == {name: [] if name in free else [True] for name in found}


def copy_on_a_side_stream():
    values, side = torch.arange(4096.0, device="cuda"), torch.cuda.Stream()
    pinned, registered, runtime = torch.empty(4096, pin_memory=True), torch.empty(4096), torch.cuda.cudart()
    was_pinned = [registered.is_pinned()]
    torch.cuda.check_error(runtime.cudaHostRegister(registered.data_ptr(), registered.nbytes, 0))
    side.wait_stream(torch.cuda.current_stream())

    def copy_out():
        with torch.cuda.stream(side):
            assert torch.cuda.current_stream() == side
            for each in (pinned, registered):
                each.copy_(values, non_blocking=True)
            done = torch.cuda.Event()
            done.record()
        done.synchronize()

    with recorded_waits() as waits, ThreadPoolExecutor(1, "saving") as thread:
        thread.submit(copy_out).result()
    was_pinned.append(registered[100:].is_pinned())
    torch.cuda.check_error(runtime.cudaHostUnregister(registered.data_ptr()))
    was_pinned.append(registered.is_pinned())
    return pinned.tolist(), registered.tolist(), was_pinned, [(wait.kind, wait.thread) for wait in waits]


def test_a_thread_copies_into_pinned_memory_on_a_side_stream(gpu):
    pinned, registered, was_pinned, waits = gpu.call(copy_on_a_side_stream)
    assert pinned == registered == list(range(4096))
    assert was_pinned == [False, True, False]
    assert waits == [("Event.synchronize", "saving_0")]


def errors_of_cuda_only_calls():
    def error(found, exact):
        return found.dtype, ((found.cpu() - exact).norm() / exact.norm()).item()

    torch.manual_seed(0)
    left, right = torch.randn(2, 64, 64).half()
    exact, (on_left, on_right) = left.double() @ right.double(), (left.cuda(), right.cuda())
    total = torch.mm(on_left, on_right, out_dtype=torch.float32)
    errors = [error(total, exact)]
    errors += [error(torch.addmm(total, on_left, on_right, out_dtype=torch.float32), 2 * exact)]
    torch.addmm(total, on_left, on_right, out_dtype=torch.float32, beta=2, out=total)
    errors += [error(total, 3 * exact)]
    torch.mm(on_left, on_right, out_dtype=torch.float32, out=total)
    errors += [error(total, exact)]

    def attend(inputs):
        heads = functional.rms_norm(inputs.requires_grad_(), (64,), inputs.detach()[0]).view(1, 2, 32, 64) / 4
        functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).sum().backward()
        return inputs.grad

    exact = attend(left.double())
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True):
        return [*errors, error(attend(on_left.float()), exact)]


def test_products_into_fp32_and_fused_layers_are_right(gpu):
    assert gpu.call(errors_of_cuda_only_calls) == [(torch.float32, pytest.approx(0, abs=2e-5))] * 5


def refusal_of_varlen_attention(dtype=torch.bfloat16, size=16, edges=torch.int32):
    states, edges = torch.zeros(6, 2, size, dtype=dtype).cuda(), torch.tensor([0, 2, 6], dtype=edges).cuda()
    try:
        varlen_attn(states, states, states, edges, edges, 4, 4, window_size=(-1, 0))
    except RuntimeError as error:
        return str(error)
    return ""


def refusals_of_varlen_attention():
    cases = [{}, {"dtype": torch.float32}, {"size": 512}, {"size": 12}, {"edges": torch.int64}]
    return [refusal_of_varlen_attention(**case) for case in cases]


def test_varlen_attention_has_the_limits_of_flash_attention(gpu):
    allowed, *refusals = gpu.call(refusals_of_varlen_attention)
    assert not allowed
    for refusal, words in zip(refusals, ["fp16 and bf16", "256", "multiple of 8", "int32"], strict=True):
        assert words in refusal


def differences_by_order(tf32):
    torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.manual_seed(0)
    first, second, third = torch.randn(3, 64, 64, device="cuda")
    pairs = [((first @ second) @ third, first @ (second @ third)), ((first @ second)[:8], first[:8] @ second)]
    return [((one - other).norm() / one.norm()).item() for one, other in pairs]


def test_tf32_makes_equal_computations_differ(simulator):
    assert all(1e-4 < each < 3e-3 for each in simulator.call(differences_by_order, True))
    assert all(each < 1e-6 for each in simulator.call(differences_by_order, False))


def take(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")


def fill_memory():
    def report():
        cuda = torch.cuda
        sizes = cuda.memory_allocated(), cuda.max_memory_allocated(), cuda.memory_reserved()
        return [each / MIB for each in (*sizes, *cuda.mem_get_info())]

    view, other = take(3)[:10], take(4)
    reports, errors = [report()], [error_of(take, 4)]
    del other
    reports.append(report())
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    reports.append(report())
    torch.cuda.set_per_process_memory_fraction(0.5)
    errors += [error_of(take, 3), error_of(take, 2)]
    del view
    return reports, errors, torch.cuda.memory_allocated()


def test_memory_is_counted_and_runs_out(simulator):
    simulator.use(memory=10 * MIB)
    reports, (full, over_the_fraction, within_it), left = simulator.call(fill_memory)
    assert reports == [[7, 7, 7, 3, 10], [3, 7, 7, 3, 10], [3, 3, 3, 7, 10]]
    assert full.startswith("OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 MiB.")
    assert ("5.00 MiB allowed" in over_the_fraction, within_it, left) == (True, "", 0)


def wait_for_memory():
    free = torch.cuda.mem_get_info()[0]
    while error_of(take, 5):
        Path("short").touch()
        time.sleep(0.01)
    return free


def test_another_program_holds_memory_and_gives_it_back(simulator, bench):
    simulator.use(memory=10 * MIB)
    simulator.hold(8 * MIB)
    process = simulator.start(wait_for_memory)
    bench.wait_for(Path("short").exists, process)
    simulator.hold(0)
    assert process.result() == 2 * MIB


def draw_from_nan():
    weights = torch.ones(4, device="cuda")
    torch.multinomial(weights * torch.nan, 1)
    return [error_of(each) for each in (weights.sum, weights.cpu, torch.cuda.synchronize, lambda: take(1))]


def test_a_draw_from_nan_poisons_every_later_operation(simulator):
    assert all("CUDA error: device-side assert triggered" in each for each in simulator.call(draw_from_nan))


def describe_card():
    cuda = torch.cuda
    found = {"available": cuda.is_available(), "count": cuda.device_count(), "built": cuda.get_arch_list()}
    if cuda.is_available():
        found["card"] = cuda.get_device_name(), cuda.get_device_capability(), cuda.is_bf16_supported(False)
    return found | {
        "copy": error_of(torch.ones(1).cuda),
        "kernel": error_of(lambda: torch.ones(1).cuda() + 1),
    }


def test_a_test_chooses_the_card(simulator):
    def described(*card, **changes):
        simulator.use(*card, **changes)
        return simulator.call(describe_card)

    t4, h100, v100 = described(T4), described(H100), described(V100)
    assert (t4["card"], t4["kernel"]) == (("Tesla T4", (7, 5), False), "")
    assert (h100["card"], h100["kernel"]) == (("NVIDIA H100 80GB HBM3", (9, 0), True), "")
    assert ("sm_70" in v100["built"], v100["copy"], "no kernel image" in v100["kernel"]) == (False, "", True)
    assert described(V100, arch_list=("sm_70",))["kernel"] == ""
    gone = described(driver=False)
    assert (gone["available"], gone["count"], "no NVIDIA driver" in gone["copy"]) == (False, 0, True)


def test_the_cpu_trains_when_the_driver_is_gone(simulator, bench):
    simulator.use(driver=False)
    outcome = simulator.cli("train", *simulator.settings("train.device=auto", "train.steps=1"))
    assert outcome.code == 0, outcome.err
    assert "device: cpu" in (bench.run / "config.yaml").read_text()
