"""lmstream against its peers, in interleaved rounds of fresh processes, on a CPU or CUDA.

Usage: python -m tools.benchmarks.speed [--model NAME] [--batch 4] [--block 512] [--defaults]
           [--method full|8bit|bf16-8bit|lora|nf4] [--peers Trainer TRL Unsloth]

TRL and Unsloth need `tools/install_peers`. All have the same model, dropout, precision, batch, micro-batch
and threads. The peers have fused AdamW, no activation checkpointing and blocks tokenized beforehand; lmstream
starts from text, with a cold cache. None evaluates. Peak memory covers the whole run, with its last save and
export. A ratio is the median of the ratios within each round.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tools import tiny
from tools.benchmarks.contenders import METHODS, Recipe
from tools.benchmarks.spread import spread

SPEED, MEMORY, START, RESUME = "tokens a second", "peak GB", "seconds to the first step", "seconds to resume"
MFU, DATASHEET_MFU, DATA = "share of the matrix peak", "share of the data sheet", "share waiting for data"
COMPILED = "compiled (1 is yes)"
DEFAULTS = "lmstream, defaults"
PEERS = ("Trainer", "TRL", "Unsloth")
# Against the Trainer on a CPU, by model, batch and block: the least ratio of speed, and the most of memory.
TRAINER_TARGETS = {
    ("distilbert/distilgpt2", 4, 512): (1.42, 0.7),
    ("HuggingFaceTB/SmolLM2-135M", 2, 512): (1.15, math.inf),
}
LEAN_TARGETS = (1.15, 1.0)  # the same, for every method but the full one
ROOT = Path(__file__).parents[2]
# Before anything imports lmstream, which sets a variable that is part of its tuning.
ENVIRONMENT = dict(os.environ)

Figures = dict[str, float]


def write_data(folder: Path, model: str, blocks: int, block_size: int) -> tuple[str, str]:
    text = tiny.prose(2 * blocks * block_size)
    (folder / "text.txt").write_text(text)
    ids = transformers.AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"]
    np.save(folder / "tokens.npy", np.array(ids[: blocks * block_size]).reshape(blocks, block_size))
    return str(folder / "text.txt"), str(folder / "tokens.npy")


def python_for(contender: str) -> str:
    if contender in ("lmstream", "Trainer"):
        return sys.executable
    if not (python := ROOT / ".peers" / contender.lower() / "bin/python").exists():
        sys.exit(f"{contender} is not installed; run tools/install_peers")
    return str(python)


def launch(contender: str, recipe: Recipe) -> tuple[float, dict[str, Any]]:
    """Returns the seconds to the end of the first step, and the contender's report."""
    started = time.time()
    command = [python_for(contender), "-m", "tools.benchmarks.contenders", contender, recipe.to_json()]
    variables = {
        "PYTHONPATH": str(ROOT),
        "TORCHINDUCTOR_CACHE_DIR": f"{recipe.folder}-cache/compiled",  # or only the first would compile
        "UNSLOTH_DISABLE_STATISTICS": "1",
    }
    folder = Path(recipe.folder).parent  # Unsloth writes where it runs
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT | variables, cwd=folder)
    if done.returncode:
        raise RuntimeError(f"{contender} failed:\n{done.stderr[-3000:]}")
    report = json.loads(Path(f"{recipe.folder}.json").read_text())
    return report["ends"][0] - started, report


def measure(contender: str, recipe: Recipe, resuming: bool = True) -> Figures:
    """The first step is left out of the speed."""
    start, report = launch(contender, recipe)
    figures = {
        SPEED: recipe.batch_size * recipe.block_size / statistics.median(np.diff(report["ends"])),
        MEMORY: report["peak"] / 1e9,
        START: start,
    }
    if resuming and recipe.finishes:
        figures[RESUME] = launch(contender, replace(recipe, steps=recipe.steps + 1))[0]
    if contender == "lmstream":
        last = report["steps"][-1]
        _check_is_training(report["steps"], recipe)
        figures[COMPILED] = float(report["compiled"])
        figures[DATA] = last["time_shares"]["data"]
        for name, field in [(MFU, "mfu"), (DATASHEET_MFU, "datasheet_mfu")]:
            if last[field]:  # by the wall clock, as the speed is, so the time between steps counts too
                figures[name] = last[field] * figures[SPEED] / last["tokens_per_second"]
    for folder in (recipe.folder, f"{recipe.folder}-cache"):
        shutil.rmtree(folder, ignore_errors=True)
    return figures


def _check_is_training(steps: list[dict[str, Any]], recipe: Recipe) -> None:
    """A step that gives NaN can be as fast as any. Only a loss scale may make one be skipped."""
    skipped = recipe.precision != "fp16" and any(each["skipped"] for each in steps)
    if skipped or None in (each["loss"] for each in steps):
        raise RuntimeError(f"lmstream did not train; its losses were {[each['loss'] for each in steps]}")


def race(recipe: Recipe, count: int, names: Sequence[str]) -> list[dict[str, Figures]]:
    """For each round, the figures of each contender."""
    rounds = []
    for number in range(count):
        figures = {}
        for name in names[:: -1 if number % 2 else 1]:
            if name == DEFAULTS:  # the peers' default is fp32
                figures[name] = measure("lmstream", replace(recipe, precision="auto"), resuming=False)
            else:
                resuming = "Trainer" in names and name in ("lmstream", "Trainer")
                figures[name] = measure(name, recipe, resuming)
        print(f"round {number + 1}: {json.dumps(figures)}", file=sys.stderr, flush=True)
        rounds.append(figures)
    return rounds


def report(rounds: list[dict[str, Figures]], name: str, peer: str) -> Figures:
    """Prints lmstream's figures beside a peer's, and returns the median ratios."""
    print(f"\n{'':28}{peer:>10}{name:>20}  ratio (lowest to highest)")
    found = {}
    for figure in rounds[0][name]:
        ours = statistics.median(each[name][figure] for each in rounds)
        if figure not in rounds[0][peer]:
            print(f"{figure:28}{'':10}{ours:20.4f}")
            continue
        theirs = statistics.median(each[peer][figure] for each in rounds)
        ratios = [each[name][figure] / each[peer][figure] for each in rounds]
        found[figure] = statistics.median(ratios)
        print(f"{figure:28}{theirs:10.2f}{ours:20.2f}  {spread(ratios)}")
    return found


def missed_targets(ratios: Figures, peer: str, recipe: Recipe) -> list[str]:
    """No recipe may be slower than a peer. Some must be faster, smaller or quicker to start."""
    least = {SPEED: 1.0}
    most = {}
    is_plain = recipe.method in ("full", "lora")
    if peer == "Unsloth" and is_plain and recipe.precision == "fp32":
        least[SPEED], most[MEMORY] = 1.1, 0.8
    if peer == "Trainer":
        shape = (recipe.model, recipe.batch_size, recipe.block_size)
        if recipe.method != "full":
            least[SPEED], most[MEMORY] = LEAN_TARGETS
        elif recipe.device == "cpu" and shape in TRAINER_TARGETS:
            least[SPEED], most[MEMORY] = TRAINER_TARGETS[shape]
        if is_plain:
            most |= {figure: 0.8 for figure in (START, RESUME) if figure in ratios}
    missed = [f"{figure}, at least {bound}" for figure, bound in least.items() if ratios[figure] < bound]
    return missed + [f"{figure}, at most {bound}" for figure, bound in most.items() if ratios[figure] > bound]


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
    parser.add_argument("--method", default="full", choices=METHODS, help="the peers get peft, bitsandbytes")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="+", default=["Trainer"], choices=PEERS)
    parser.add_argument("--defaults", action="store_true", help="also defaults against defaults")
    parser.add_argument("--long", action="store_true", help="the first steps of a long run, with no save")
    parser.add_argument("--compiled-trainer", action="store_true", help="gives the Trainer torch_compile")
    options = parser.parse_args()
    micro_batch = options.micro_batch or options.batch
    if options.batch % micro_batch or options.steps < 2:
        parser.error("--micro-batch must divide --batch, and --steps be at least 2")
    if options.defaults and options.precision != "fp32":
        parser.error("--defaults needs the Trainer at its default precision, fp32")
    if options.device == "cpu" and options.precision == "fp16":
        parser.error("the Trainer has no fp16 on a CPU")
    if options.method == "bf16-8bit" and options.precision != "bf16":
        parser.error("--method bf16-8bit needs --precision bf16")
    with tempfile.TemporaryDirectory() as name:
        data = write_data(Path(name), options.model, options.batch * (options.steps + 1), options.block)
        shape = (options.block, options.batch, micro_batch)
        recipe = Recipe(
            options.model, *data, f"{name}/run", *shape, options.precision, options.device, options.steps
        )
        recipe = replace(
            recipe,
            finishes=not options.long,
            compiled_trainer=options.compiled_trainer,
            method=options.method,
        )
        rounds = race(recipe, options.rounds, [*options.peers, "lmstream", *[DEFAULTS] * options.defaults])
    missed = []
    for peer in options.peers:
        ratios = report(rounds, "lmstream", peer)
        missed += [f"against {peer}: {each}" for each in missed_targets(ratios, peer, recipe)]
        if options.defaults:
            report(rounds, DEFAULTS, peer)
    print("\n".join(f"MISSED {each}" for each in missed) or "ok")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
