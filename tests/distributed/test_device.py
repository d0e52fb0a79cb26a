import pytest
import torch

from lmstream.engine.device.device import Device, is_out_of_memory
from lmstream.engine.device.gpus import datasheet_peak, torch_build_needed


@pytest.mark.parametrize(
    ("capabilities", "expected"), [({"avx2": True}, "fp32"), ({"amx_bf16": True}, "bf16")]
)
def test_a_cpu_gets_bf16_only_where_it_is_native(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert Device.choose("cpu", "auto").precision == expected


def test_a_device_that_is_not_there_is_refused(bench):
    bench.cli("train", *bench.settings("train.device=cuda:63")).refused("cuda:63", "train.device=auto")


def test_a_real_failed_allocation_is_recognised():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)
    assert not is_out_of_memory(RuntimeError("shapes do not match"))


def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    failed = bench.cli("train", *bench.settings("train.device=auto"))
    assert (failed.code, "driver" in failed.err, "train.device=cpu" in failed.err) == (1, True, True)


@pytest.mark.parametrize(
    ("name", "precision", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA A100 80GB PCIe", "fp16", 312),
        ("Tesla T4", "fp16", 65),
        ("NVIDIA GeForce RTX 4090", "bf16", 165.2),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16", None),
        ("NVIDIA H100 80GB HBM3", "fp32", None),
    ],
)
def test_a_cards_peak_is_known_by_its_whole_name(name, precision, tflops):
    assert datasheet_peak(name, precision) == (tflops and tflops * 1e12)


@pytest.mark.parametrize(
    ("capability", "built"),
    [((8, 9), ["sm_86"]), ((9, 0), ["sm_90a"]), ((12, 0), ["compute_90"]), ((9, 4), ["gfx942"])],
)
def test_a_card_is_not_refused_when_older_code_runs_on_it(capability, built):
    assert torch_build_needed(capability, built) is None


def test_a_card_newer_than_torch_is_told_to_upgrade():
    assert "newest torch" in torch_build_needed((12, 0), ["sm_80", "sm_90"])
