"""The memory for weights and optimizer state that each of two processes holds, under DDP and under FSDP2.

Usage: python -m tools.benchmarks.sharding [--model NAME]

It adds up the distinct blocks of memory behind them after a real run's first step.
"""

import argparse
import gc
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import lmstream
from lmstream.base.phrases import size
from lmstream.engine.distributed.parallel import local_shard
from tools import tiny

TARGET = 0.6
STRATEGIES = ("ddp", "fsdp")


def work(strategy: str, model: str, folder: Path) -> None:
    def count(optimizer: Any, *_: object) -> None:
        # Every parameter alive, so that a whole copy which sharding had left behind would count too.
        weights = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter)]
        state = [each for weight, kept in optimizer.state.items() for each in (weight, *kept.values())]
        storages = [local_shard(each.detach()).untyped_storage() for each in [*weights, *state]]
        held = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        (folder / f"{strategy}-{os.environ['RANK']}.json").write_text(json.dumps([held, peak]))

    register_optimizer_step_post_hook(count)
    settings = [
        f"run={folder / strategy}",
        f"model.name={model}",
        f"data.train={folder / 'text.txt'}",
        f"train.parallel={strategy}",
    ]
    settings += [
        "data.block_size=64",
        "train.batch_size=2",
        "train.steps=1",
        "train.precision=fp32",
        "eval.every=off",
        "sample.every=off",
    ]
    lmstream.train(lmstream.load_config(None, settings))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options.worker[0], options.model, Path(options.worker[1]))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text(tiny.prose(2000))
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=localhost",
            "--nproc-per-node=2",
        ]
        for strategy in STRATEGIES:
            worker = [
                "-m",
                "tools.benchmarks.sharding",
                "--model",
                options.model,
                "--worker",
                strategy,
                folder,
            ]
            subprocess.run([*torchrun, *worker], check=True, stdout=sys.stderr)
        ranks = [
            [json.loads(Path(folder, f"{each}-{rank}.json").read_text()) for each in STRATEGIES]
            for rank in range(2)
        ]
    for rank, (ddp, fsdp) in enumerate(ranks):
        for name, whole, part in zip(
            ("weights and optimizer state", "peak of the whole process"), ddp, fsdp, strict=True
        ):
            print(f"process {rank}, {name}: DDP {size(whole)}, FSDP2 {size(part)}: {part / whole:.2f}")
    passed = all(fsdp[0] <= TARGET * ddp[0] for ddp, fsdp in ranks)
    print("ok" if passed else "MISSED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
