"""Measures data.packing=whole and data.fim on real source files: those of Python's standard library.

Usage: python -m tools.benchmarks.code waste|middles [--model NAME] [--steps 150] [--seeds 0]

`waste` prepares the files at several block sizes. `middles` trains a model with data.fim and one without, on
as many tokens, and scores both with plain transformers on gaps in files that neither has seen.
"""

import argparse
import io
import random
import shutil
import statistics
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

import lmstream
from lmstream.base.config import dotted
from lmstream.cli.commands.prepare import prepare
from lmstream.run.console import Console

MOST_WASTE = 0.02
_BLOCK_SIZES = (512, 2048)
_NOT_THE_LIBRARY = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_HELD_OUT = 10  # one file in so many
_GAPS = 200
_LINES_AROUND = 6
_LONGEST_GAP = 400  # characters, with its context, so that it fits a block
_TRAINING = {
    "data.block_size": 256,
    "train.batch_size": 4,
    "train.precision": "fp32",
    "data.packing": "whole",
}
_QUIET = {"eval.blocks": 0, "sample.every": "off", "checkpoint.every": "off"}


@dataclass(frozen=True)
class Gap:
    prefix: str
    middle: str
    suffix: str


def source_files() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    return [
        path
        for path in sorted(root.rglob("*.py"))
        if not _NOT_THE_LIBRARY & set(path.relative_to(root).parts)
    ]


def write_corpus(files: Sequence[Path], folder: Path) -> Path:
    folder.mkdir()
    for number, path in enumerate(files):
        shutil.copyfile(path, folder / f"{number:04d}_{path.name}")
    return folder


def measure_waste(model: str, folder: Path) -> bool:
    corpus, shares = write_corpus(source_files(), folder / "corpus"), []
    for block_size in _BLOCK_SIZES:
        for fim in (0, 0.5):
            settings = {"model.name": model, "data.train": str(corpus), "data.cache": str(folder / "cache")}
            settings |= {"data.packing": "whole", "data.fim": fim, "data.block_size": block_size}
            report = prepare(dotted.build({**dotted.PLACEHOLDERS, **settings}), Console(io.StringIO()))
            shares.append(report["wasted_share"])
            counted = f"{report['texts']:,} files, {report['tokens']:,} tokens"
            print(f"blocks of {block_size:,}, data.fim={fim}: {shares[-1]:.2%} wasted ({counted})")
    return max(shares) < MOST_WASTE


def draw_gaps(files: Sequence[Path]) -> list[Gap]:
    """Each middle is one whole line, which is no harder for a model that reads from left to right."""
    chance, gaps = random.Random(0), list[Gap]()
    texts = [path.read_text("utf-8").splitlines(keepends=True) for path in files]
    texts = [lines for lines in texts if len(lines) > 10 * _LINES_AROUND]
    while len(gaps) < _GAPS:
        lines = chance.choice(texts)
        at = chance.randrange(_LINES_AROUND, len(lines) - _LINES_AROUND - 1)
        prefix, suffix = (
            "".join(lines[at - _LINES_AROUND : at]),
            "".join(lines[at + 1 : at + 1 + _LINES_AROUND]),
        )
        if lines[at].strip() and len(prefix + lines[at] + suffix) <= _LONGEST_GAP:
            # A line's indentation joins the line break before it in many a vocabulary, so the gap takes both.
            gaps.append(Gap(prefix[:-1], "\n" + lines[at][:-1], "\n" + suffix))
    return gaps


def middle_losses(folder: Path, gaps: Sequence[Gap], prompts: dict[str, str]) -> dict[str, list[float]]:
    """For each form of prompt, the summed loss of each gap's middle. No form is charged for an end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses: dict[str, list[float]] = {name: [] for name in prompts}
    for gap in gaps:
        middle = tokenizer.encode(gap.middle, add_special_tokens=False)
        for name, form in prompts.items():
            ids = torch.tensor([tokenizer.encode(form.format(**vars(gap))) + middle])
            with torch.no_grad():
                logits = model(ids, logits_to_keep=len(middle) + 1).logits[0, :-1]
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor(middle), reduction="sum")
            losses[name].append(float(loss))
    return losses


def compare_middles(options: argparse.Namespace, folder: Path) -> bool:
    files = source_files()
    trained_on = [path for number, path in enumerate(files) if number % _HELD_OUT]
    corpus, gaps = write_corpus(trained_on, folder / "corpus"), draw_gaps(files[::_HELD_OUT])
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = sum(len(tokenizer.encode(gap.middle, add_special_tokens=False)) for gap in gaps)
    marked = {"prefix, suffix and markers": "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"}
    plain = {"prefix alone": "{prefix}", "suffix, then prefix": "{suffix}\n{prefix}"}
    found: dict[tuple[float, str], list[float]] = {}
    for seed in options.seeds:
        for fim in (0.0, options.fim):
            settings = {"run": str(folder / "run"), "model.name": options.model, "data.train": str(corpus)}
            settings |= {"data.cache": str(folder / "cache"), "data.fim": fim, "seed": seed}
            settings |= {"train.steps": options.steps, "train.lr": options.lr}
            lmstream.train(dotted.build(settings | _TRAINING | _QUIET))
            for name, losses in middle_losses(folder / "run/model", gaps, marked | plain).items():
                found.setdefault((fim, name), []).extend(losses)
            shutil.rmtree(folder / "run")
    tokens *= len(options.seeds)
    for (fim, name), losses in found.items():
        print(f"data.fim={fim}, after {name}: {sum(losses) / tokens:.3f} nats a token")
    ours = found[options.fim, next(iter(marked))]
    peers = {name: losses for (fim, name), losses in found.items() if not fim}
    for name, losses in peers.items():
        gains = [theirs - own for theirs, own in zip(losses, ours, strict=True)]
        by_gap = [sum(gains[gap::_GAPS]) for gap in range(_GAPS)]
        error = statistics.stdev(by_gap) * _GAPS**0.5 / tokens
        print(f"gain over no data.fim, after {name}: {sum(gains) / tokens:.3f} ± {error:.3f}")
    return sum(ours) < min(map(sum, peers.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["waste", "middles"])
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--fim", type=float, default=0.5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        is_waste = options.measure == "waste"
        is_met = (
            measure_waste(options.model, Path(name)) if is_waste else compare_middles(options, Path(name))
        )
    print("the target is met" if is_met else "the target is missed")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
