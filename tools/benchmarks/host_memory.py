"""The main memory that a LoRA run takes to start, save, resume and export, as a multiple of its base's size.

Usage: python -m tools.benchmarks.host_memory [--layers 12]

It runs on the CPU, where the base itself is in main memory too. The same commands on a tiny model
give what the imports take, and that is subtracted.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from tools import tiny
from tools.benchmarks.peak import peak_bytes

TARGET = 1.3


def measure(folder: Path, model: Path, base: str) -> dict[str, int]:
    run = folder / "run"
    settings = [f"run={run}", f"model.name={model}", f"data.train={folder}/text.txt", "data.block_size=16"]
    settings += [f"data.cache={folder}/cache", "train.device=cpu", "train.precision=bf16", "lora.rank=8"]
    settings += [f"lora.base={base}", "train.batch_size=1", "eval.blocks=1", "sample.tokens=2"]
    peaks = {
        "train": peak_bytes("train", *settings, "train.steps=2", "checkpoint.every=1"),
        "resume": peak_bytes("resume", str(run), "train.steps=3"),
        "export": peak_bytes("export", str(run), "--to", str(run / "exported")),
    }
    shutil.rmtree(run)
    return peaks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="each takes 0.1 GB")
    options = parser.parse_args()
    worst = 0.0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text.txt").write_text(tiny.prose(5000))
        small = tiny.write_model(folder / "small", "llama", torch.bfloat16, hidden_size=64)
        wide = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
        large = tiny.write_large_llama(
            folder / "large", torch.device("cpu"), num_hidden_layers=options.layers, vocab_size=16_000, **wide
        )
        stored = sum(each.stat().st_size for each in large.glob("*.safetensors"))
        print(f"the base is stored in {stored / 1e9:.2f} GB")
        for base in ("bf16", "nf4"):
            imports = measure(folder, small, base)
            for command, peak in measure(folder, large, base).items():
                worst = max(worst, ratio := (peak - imports[command]) / stored)
                print(f"lora.base={base:5}{command:8}{ratio:.2f} times that", flush=True)
    print("ok" if worst <= TARGET else "MISSED")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
