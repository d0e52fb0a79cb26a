"""Compares the memory that `check --gpu` forecasts with the peak of real steps, on three small models.

The steps run on the simulated CUDA device. Those in `ON_CPU` run on the CPU, where torch's
profiler records every allocation. Both are compared with the forecast for an A100. The simulated device has
flash attention only for packed texts, so its peak is also compared with a forecast without that. The recipes
for long blocks pack their texts, and have a narrow model, so that activations are most of their peak. Run it
in the repository root.

Usage: python -m tools.benchmarks.plan_accuracy [SETTING=VALUE ...] [--families ...] [--recipes ...]
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from typing import Any, cast
from unittest import mock

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lmstream.base.config.load import load_config
from lmstream.base.config.schema import Config
from lmstream.base.imports import import_bitsandbytes
from lmstream.base.progress import no_progress
from lmstream.engine.build import build_engine, load_weights, model_spec_for
from lmstream.engine.device.device import Device
from lmstream.engine.device.gpus import find_card
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.planning.forecast import Forecaster
from lmstream.engine.planning.skeleton import Skeletons
from lmstream.engine.planning.target import Target
from lmstream.engine.tasks.build import build_task
from lmstream.training.loop.optimizer import Optimizer
from tools import tiny

MOST_ERROR = 0.15
SHAPE = {"hidden_size": 256, "num_hidden_layers": 6, "num_attention_heads": 4, "vocab_size": 4096}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"intermediate_size": 896, "num_key_value_heads": 2},
    "gpt2": {"attn_pdrop": 0.0},  # only a real GPU drops attention scores without holding them all
    "qwen3": {
        "intermediate_size": 768,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "tie_word_embeddings": True,
    },
}
CHECKPOINTING = "train.activation_checkpointing=true"
ACTIVATIONS, OPTIMIZER = "train.offload=[activations]", "train.offload=[optimizer]"
LONG = ["data.block_size=4096", "data.isolate_texts=true"]
LONG_SHAPE = {"hidden_size": 128, "intermediate_size": 448, "vocab_size": 512, "resid_pdrop": 0.0}
TEXT_TOKENS = 128
RECIPES = {
    "full": [],
    "full-checkpointing": [CHECKPOINTING],
    "full-one-pass": ["train.batch_size=1"],
    "bf16-adamw": ["train.weights=bf16"],
    "lora": ["lora.rank=16"],
    "lora-checkpointing": ["lora.rank=16", CHECKPOINTING],
    "8-bit": ["train.optimizer=adamw8bit"],
    "bf16": ["train.optimizer=adamw8bit", "train.weights=bf16"],
    "4-bit": ["lora.rank=16", "lora.base=nf4"],
    "full-offloaded": [OPTIMIZER],
    "full-offloaded-checkpointing": [OPTIMIZER, CHECKPOINTING],
    "bf16-offloaded": [OPTIMIZER, CHECKPOINTING, "train.weights=bf16"],
    "long-full": [*LONG, ACTIVATIONS],
    "long-full-offloaded": [*LONG, "train.offload=[activations,optimizer]"],
    "long-lora": [*LONG, ACTIVATIONS, "lora.rank=16"],
    "long-4-bit": [*LONG, ACTIVATIONS, "lora.rank=16", "lora.base=nf4"],
}
ON_CPU = ("8-bit", "bf16", "4-bit")
COMMON = ["data.train=.", "data.block_size=256", "train.batch_size=2", "train.precision=bf16"]


def forecast(config: Config) -> int:
    forecaster = Forecaster(Skeletons.of(config), Target(find_card("A100")), tokens=None)
    return forecaster.forecast(config).memory_bytes


def train(config: Config, device: Device) -> None:
    """Loads the model, takes a step one block at a time, and evaluates a block."""
    task = build_task(config, model_spec_for(config))
    model = load_weights(config, task, device)
    engine = build_engine(config, task, model, device, DistContext(), cast(Any, None), no_progress)
    optimizer = Optimizer(engine, config.train)
    optimizer.allocate_state()
    shape = (config.train.batch_size_on(1), task.block_size)
    tokens = np.random.default_rng(0).integers(1, tiny.VOCABULARY, shape)
    tokens[:, ::TEXT_TOKENS] = tokens[:, 1::TEXT_TOKENS] = task.spec.tokenizer.end_id
    engine.forward_backward({"tokens": tokens}, 1, 1 / tokens.size, lambda row: row, lambda _: None)
    optimizer.step(1e-4, 0.0, 1.0, float(optimizer.gradient_norm()), skip=False, seed=0)
    engine.infer({"tokens": tokens[:1]}, 1, lambda _: None)


def measure(config: Config, device_name: str) -> int:
    """The peak bytes of `train`."""
    gc.collect()
    device = Device.choose(device_name, config.train.precision)
    if not device.is_cpu:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        train(config, device)
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        train(config, device)
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    return int(max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))))


def measure_simulated(runs: list[list[str]]) -> list[int]:
    command = [sys.executable, "-m", "tests.simulated_cuda", __spec__.name, "--measure", json.dumps(runs)]
    peaks: list[int] = json.loads(subprocess.check_output(command).splitlines()[-1]) if runs else []
    return peaks


def compare(family: str, recipe: str, config: Config, simulated_peak: int | None) -> float:
    """Prints one row. Returns the error of the forecast whose attention is like that of the measurement."""
    planned, peak = forecast(config), simulated_peak or measure(config, "cpu")
    row = f"{family:6} {recipe:28} {'simulated' if simulated_peak else 'cpu':10} peak {peak / 1e6:6.1f} MB"
    row += f"  forecast {planned / 1e6:6.1f} MB {planned / peak - 1:+6.1%}"
    if simulated_peak:
        with sdpa_kernel(SDPBackend.MATH):
            planned = forecast(config)
        row += f"  without flash attention {planned / peak - 1:+6.1%}"
    print(row, flush=True)
    return planned / peak - 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--measure", type=json.loads, help="print the peaks of these lists of settings")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    silence_libraries(download_bars=False)
    if options.measure:
        with mock.patch.object(torch.cuda, "is_available", return_value=False):
            import_bitsandbytes("lora.base=nf4")  # its kernels for a CPU then serve the simulated device
        print(json.dumps([measure(load_config(None, each), "cuda") for each in options.measure]))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        runs = {}
        for family in options.families:
            shape: dict[str, Any] = SHAPE | FAMILIES[family] | {"max_position_embeddings": 4096}
            usual = tiny.write_model(Path(folder, family), family, torch.bfloat16, **shape)
            narrow = tiny.write_model(
                Path(folder, f"{family}-long"), family, torch.bfloat16, **shape | LONG_SHAPE
            )
            for recipe in options.recipes:
                model = narrow if recipe.startswith("long") else usual
                runs[family, recipe] = [f"model.name={model}", *COMMON, *RECIPES[recipe], *options.settings]
        simulated = {key: run for key, run in runs.items() if key[1] not in ON_CPU}
        peaks = dict(zip(simulated, measure_simulated(list(simulated.values())), strict=True))
        errors = [compare(*key, load_config(None, run), peaks.get(key)) for key, run in runs.items()]
    missed = sum(abs(error) > MOST_ERROR for error in errors)
    print(f"MISSED in {missed} of {len(errors)}" if missed else "ok")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
