"""What each recipe that saves memory learns, beside its counterpart in fp32, with its memory and speed.

Usage: python -m tools.benchmarks.recipes TEXT [--model NAME] [--steps 30] [KEY=VALUE ...]

A recipe's gain is the fall in evaluation loss from its own start. All recipes see the same batches.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from lmstream.run.records import RecordFile
from tools.benchmarks.peak import peak_bytes

FULL, LORA = ["train.lr=1e-5"], ["lora.rank=8", "train.lr=3e-4"]
FP32, BF16 = "train.precision=fp32", "train.precision=bf16"
# For each recipe: its settings, its counterpart, and the least share of the counterpart's gain.
RECIPES: dict[str, tuple[list[str], str, float]] = {
    "full, fp32": ([*FULL, FP32], "full, fp32", 1),
    "full, autocast": ([*FULL, BF16], "full, fp32", 0),  # for reference: it saves no memory
    "full, 8-bit AdamW": ([*FULL, FP32, "train.optimizer=adamw8bit"], "full, fp32", 0.95),
    "full, bf16 weights": ([*FULL, "train.weights=bf16"], "full, fp32", 0.95),
    "full, both": ([*FULL, "train.weights=bf16", "train.optimizer=adamw8bit"], "full, fp32", 0.95),
    "LoRA, fp32": ([*LORA, FP32], "LoRA, fp32", 1),
    "LoRA, bf16": ([*LORA, BF16, "lora.base=bf16"], "LoRA, fp32", 0.95),
    "LoRA, 4 bits": ([*LORA, BF16, "lora.base=nf4"], "LoRA, fp32", 0.9),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_intermixed_args()
    gains: dict[str, float] = {}
    missed = False
    print(f"{'':20}{'peak GB':>8}{'tokens/s':>10}{'first loss':>12}{'last loss':>11}{'share':>8}")
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        common = [f"run={run}", f"data.cache={folder}/cache", f"data.train={options.text}"]
        common += [f"model.name={options.model}", f"train.steps={options.steps}", "train.warmup_steps=0"]
        common += ["data.block_size=256", "train.batch_size=2", "train.micro_batch=2", "train.device=cpu"]
        common += ["eval.blocks=16", f"eval.every={options.steps}", "sample.every=off", "log.every=1"]
        for name, (settings, counterpart, least) in RECIPES.items():
            peak = peak_bytes("train", *common, *settings, *options.settings)
            records = RecordFile(run / "metrics.jsonl")
            first, *_, last = (each["loss"] for each in records.of_kind("eval"))
            speed = statistics.median(each["tokens_per_second"] for each in records.of_kind("train"))
            shutil.rmtree(run)
            gains[name] = first - last
            share = gains[name] / gains[counterpart]
            missed |= share < least or gains[name] <= 0
            print(f"{name:20}{peak / 1e9:8.2f}{speed:10.0f}{first:12.4f}{last:11.4f}{share:8.1%}", flush=True)
    print("MISSED" if missed else "ok")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
