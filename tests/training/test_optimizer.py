import importlib.util

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lmstream
from lmstream.device.device import Device
from lmstream.engine.memory import MemoryEstimate
from tests.kit import STEADY, column, same_weights
from tools import tiny


def optimizer_bytes(run, step):
    paths = (run / f"checkpoints/step-{step:08d}").glob("optimizer-*")
    return sum(each.nbytes for path in paths for each in load_file(path).values() if each.ndim)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_adafactor_learns_in_a_fraction_of_the_memory_and_resumes_bit_for_bit(bench, precision):
    recipe = [
        "train.optimizer=adafactor",
        f"train.precision={precision}",
        "unfreeze.at=4",
        "train.lr=1e-2",
        *STEADY,
    ]
    whole = bench.train(*recipe, "train.steps=8", "run=runs/whole")
    for steps in (3, 8):
        run = bench.train(*recipe, f"train.steps={steps}")
    assert same_weights(run / "model", whole / "model")
    assert column(run, "loss", "eval")[-1] < column(run, "loss", "eval")[0] - 0.5
    model = transformers.AutoModelForCausalLM.from_pretrained(bench.model)
    assert optimizer_bytes(run, 8) == MemoryEstimate.of_model(model, "adafactor", precision).optimizer_bytes
    lmstream.resume(run, ["train.optimizer=adamw", "train.steps=9"])
    assert optimizer_bytes(run, 9) == 8 * model.num_parameters() > 10 * optimizer_bytes(run, 8)


@pytest.mark.skipif(importlib.util.find_spec("apex"), reason="apex is installed")
def test_without_apex_the_message_says_where_to_get_it(bench):
    bench.cli("train", *bench.settings("train.optimizer=apex")).refused("github.com/NVIDIA/apex", "adamw")


def test_check_sizes_the_last_stage_and_names_what_would_fit(bench, monkeypatch):
    base = tiny.write_model(bench.folder / "base", num_hidden_layers=12)
    weights = transformers.AutoModelForCausalLM.from_pretrained(base).num_parameters()
    monkeypatch.setattr("lmstream.device.device.main_memory", lambda: 13 * weights)
    recipe = bench.settings(f"model.name={base}", "unfreeze.at=1000", "train.steps=1")
    bench.cli("check", *recipe).refused("last stage of unfreezing", "train.optimizer=adafactor would need")
    assert bench.cli("check", *recipe, "train.optimizer=adafactor").code == 0
    assert bench.cli("check", *recipe, "unfreeze.layers=[1]").code == 0
    assert "train.optimizer=adafactor would need" in bench.cli("train", *recipe).err


def test_gpt2_large_needs_adafactor_lora_or_shards_on_11_gb():
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=1280, n_layer=36, n_head=20))
    adamw, adafactor = (MemoryEstimate.of_model(model, kind, "fp16") for kind in ("adamw", "adafactor"))
    assert [round(each.state_bytes / 1e9, 1) for each in (adamw, adafactor)] == [13.9, 7.7]
    advice = adamw.remedies(Device(torch.device("cuda"), "fp16", min_memory=11 * 2**30))
    assert [each.split(" would")[0] for each in advice] == [
        "train.optimizer=adafactor",
        "a new run with lora.rank=16",
        "train.parallel=fsdp on 2 such devices",
    ]
