"""Compares what `train.lr=auto` gains with what the best of several rates gains.

Usage: python -m tools.benchmarks.rates TEXT --model NAME [--rates auto 1e-4 ...] [key=value ...]

The gain is the fall in the loss on the run's held-out blocks. The default is a short LoRA run for a CPU.
"""

import argparse
import tempfile
from pathlib import Path

import lmstream
from lmstream.run.records import RecordFile

_RATES = ["auto", "1e-4", "3e-4", "1e-3", "3e-3", "1e-2"]
_SETTINGS = [
    *("lora.rank=16", "data.block_size=128", "train.batch_size=2", "train.steps=32", "train.precision=fp32"),
    *("eval.blocks=12", "eval.every=1000000", "eval.retain=off", "sample.every=off", "checkpoint.every=off"),
]


def measure(text: Path, model: str, settings: list[str]) -> tuple[float, float]:
    """Trains one run. Returns its peak rate and its gain."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        given = [f"run={run}", f"model.name={model}", f"data.train={text}", *_SETTINGS, *settings]
        lmstream.train(lmstream.load_config(None, given))
        first, *_, last = RecordFile(run / "metrics.jsonl").of_kind("eval")
        rate = float(lmstream.load_config(run / "config.yaml").train.lr)
        return rate, first["loss"] - last["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rates", nargs="+", default=_RATES)
    options = parser.parse_intermixed_args()
    gains = {}
    for asked in options.rates:
        rate, gains[asked] = measure(options.text, options.model, [*options.settings, f"train.lr={asked}"])
        print(f"train.lr={asked}: a rate of {rate:g} gains {gains[asked]:.4f}", flush=True)
    automatic = gains.pop("auto", None)
    if automatic is not None and gains:
        print(f"auto gains {automatic / max(gains.values()):.0%} of what the best other rate gains")


if __name__ == "__main__":
    main()
