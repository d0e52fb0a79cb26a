"""lmstream against the Hugging Face Trainer, in interleaved pairs of fresh processes, on a CPU or CUDA.

Usage: python -m tools.speed_benchmark [--model NAME] [--batch 4] [--block 512] [--defaults]

Both have the same model, dropout, precision, batch, micro-batch and threads. The Trainer has fused AdamW,
SDPA, no key-value cache and blocks tokenized beforehand; lmstream starts from text, with a cold cache.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tools import tiny
from tools.contenders import Recipe
from tools.spread import spread

SPEED, MEMORY, START, RESUME = "tokens a second", "peak GB", "seconds to the first step", "seconds to resume"
MFU, DATA = "share of the matrix peak", "share waiting for data"
# The least ratio of speed and the most of memory, by model, batch and block.
TARGETS = {
    ("distilbert/distilgpt2", 4, 512): (1.25, 0.7),
    ("HuggingFaceTB/SmolLM2-135M", 2, 512): (1.15, None),
}
# Before anything imports lmstream, which sets a variable that is part of its tuning.
ENVIRONMENT = dict(os.environ)

Figures = dict[str, float]


def write_data(folder: Path, model: str, blocks: int, block_size: int) -> tuple[str, str]:
    text = tiny.prose(2 * blocks * block_size)
    (folder / "text.txt").write_text(text)
    ids = transformers.AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"]
    np.save(folder / "tokens.npy", np.array(ids[: blocks * block_size]).reshape(blocks, block_size))
    return str(folder / "text.txt"), str(folder / "tokens.npy")


def launch(contender: str, recipe: Recipe) -> tuple[float, dict[str, Any]]:
    """Returns the seconds to the end of the first step, and the contender's report."""
    started = time.time()
    command = [sys.executable, "-m", "tools.contenders", contender, recipe.to_json()]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    if done.returncode:
        raise RuntimeError(f"{contender} failed:\n{done.stderr[-3000:]}")
    report = json.loads(done.stdout.splitlines()[-1])
    return report["ends"][0] - started, report


def measure(contender: str, recipe: Recipe, resuming: bool = True) -> Figures:
    """The first step is left out of the speed."""
    start, report = launch(contender, recipe)
    figures = {
        SPEED: recipe.batch_size * recipe.block_size / statistics.median(np.diff(report["ends"])),
        MEMORY: report["peak"] / 1e9,
        START: start,
    }
    if resuming:
        figures[RESUME] = launch(contender, replace(recipe, steps=recipe.steps + 1))[0]
    if contender == "lmstream":
        figures |= {MFU: statistics.median(report["mfu"][1:]), DATA: report["data"]}
    for folder in (recipe.folder, f"{recipe.folder}-cache"):
        shutil.rmtree(folder, ignore_errors=True)
    return figures


def compare(recipe: Recipe, pairs: int, defaults: bool = False, resuming: bool = True) -> Figures:
    """Prints the figures, and returns the median ratios at the same precision."""
    sides = {"Trainer": ("trainer", recipe, resuming), "lmstream": ("lmstream", recipe, resuming)}
    if defaults:  # the Trainer's default precision is fp32
        sides["lmstream, defaults"] = ("lmstream", replace(recipe, precision="auto"), False)
    rounds = []
    for number in range(pairs):
        rounds.append({name: measure(*sides[name]) for name in list(sides)[:: -1 if number % 2 else 1]})
        print(f"pair {number + 1}: {json.dumps(rounds[-1])}", file=sys.stderr, flush=True)
    for each in rounds:  # both do the same arithmetic
        each["Trainer"][MFU] = each["lmstream"][MFU] * each["Trainer"][SPEED] / each["lmstream"][SPEED]
    ratios = {name: _report(rounds, name) for name in sides if name != "Trainer"}
    return ratios["lmstream"]


def _report(rounds: list[dict[str, Figures]], name: str) -> Figures:
    print(f"\n{'':28}{'Trainer':>10}{name:>20}  ratio (lowest to highest)")
    medians = {}
    for figure in rounds[0][name]:
        ours = statistics.median(each[name][figure] for each in rounds)
        if figure == DATA or (figure == MFU and name != "lmstream"):
            print(f"{figure:28}{'':10}{ours:20.4f}")
            continue
        theirs = statistics.median(each["Trainer"][figure] for each in rounds)
        ratios = [each[name][figure] / each["Trainer"][figure] for each in rounds]
        medians[figure] = statistics.median(ratios)
        print(f"{figure:28}{theirs:10.2f}{ours:20.2f}  {spread(ratios)}")
    return medians


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--micro-batch", type=int, help="left out: the whole batch")
    parser.add_argument("--block", type=int, default=512)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16", "fp16"])
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"]
    )
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--defaults", action="store_true", help="also defaults against defaults")
    options = parser.parse_args()
    micro_batch = options.micro_batch or options.batch
    if options.batch % micro_batch or options.steps < 2:
        parser.error("--micro-batch must divide --batch, and --steps be at least 2")
    if options.defaults and options.precision != "fp32":
        parser.error("--defaults needs the Trainer at its default precision, fp32")
    if options.device == "cpu" and options.precision == "fp16":
        parser.error("the Trainer has no fp16 on a CPU")
    with tempfile.TemporaryDirectory() as name:
        data = write_data(Path(name), options.model, options.batch * (options.steps + 1), options.block)
        shape = (options.block, options.batch, micro_batch)
        recipe = Recipe(
            options.model, *data, f"{name}/run", *shape, options.precision, options.device, options.steps
        )
        ratios = compare(recipe, options.pairs, options.defaults)
    speed, memory = TARGETS.get((options.model, options.batch, options.block), (None, None))
    missed = bool((speed and ratios[SPEED] < speed) or (memory and ratios[MEMORY] > memory))
    print("there is no target for this recipe" if not speed else "MISSED" if missed else "ok")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
