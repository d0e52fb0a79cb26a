"""Measures data.packing=whole and data.fim on real source files: those of Python's standard library.

Usage: python -m tools.benchmarks.code waste|middles [--model NAME] [--steps 150] [--seeds 0]

`waste` prepares the files at several block sizes. `middles` trains a model with data.fim and one without, on
as many tokens, and scores both with plain transformers on gaps in files that neither was tuned on.
The model without data.fim gets the best of three prompts.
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
from itertools import pairwise, product
from pathlib import Path
from typing import Any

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
_SPAN_WINDOW = 128  # tokens of prefix, middle and suffix
_MARKED = "prefix, suffix and markers"
_PROMPTS = {
    _MARKED: "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",
    "prefix alone": "{prefix}",
    "suffix, then prefix": "{suffix}\n{prefix}",
}
_Losses = dict[tuple[float, str], list[float]]  # of each gap and seed, by data.fim and prompt
_TRAINING = {"data.block_size": 256, "train.batch_size": 4, "data.packing": "whole"}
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
    corpus, shares = write_corpus(source_files(), folder / "corpus"), list[float]()
    places = {"model.name": model, "data.train": str(corpus), "data.cache": str(folder / "cache")}
    for block_size in _BLOCK_SIZES:
        for fim in (0, 0.5):
            settings = places | {"data.packing": "whole", "data.fim": fim, "data.block_size": block_size}
            report = prepare(dotted.build({**dotted.PLACEHOLDERS, **settings}), Console(io.StringIO()))
            shares.append(report["wasted_share"])
            counted = f"{report['texts']:,} files, {report['tokens']:,} tokens"
            print(f"blocks of {block_size:,}, data.fim={fim}: {shares[-1]:.2%} wasted ({counted})")
    return max(shares) < MOST_WASTE


def draw_lines(files: Sequence[Path]) -> list[Gap]:
    """Each middle is one whole line. It begins with a line break, which is a good guess after any prompt."""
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


def draw_spans(files: Sequence[Path], tokenizer: Any) -> list[Gap]:
    """Each middle is a random span. It splits no token, which would trip a model without data.fim."""
    chance, gaps = random.Random(0), list[Gap]()
    texts = [tokenizer.encode(path.read_text("utf-8"), add_special_tokens=False) for path in files]
    texts = [ids for ids in texts if len(ids) > _SPAN_WINDOW]
    for ids in chance.choices(texts, list(map(len, texts)), k=_GAPS):
        start = chance.randrange(len(ids) - _SPAN_WINDOW)
        cuts = sorted(chance.sample(range(start + 1, start + _SPAN_WINDOW), 2))
        edges = pairwise([start, *cuts, start + _SPAN_WINDOW])
        gaps.append(Gap(*(tokenizer.decode(ids[first:after]) for first, after in edges)))
    return gaps


def middle_losses(folder: Path, gaps: Sequence[Gap]) -> dict[str, list[float]]:
    """For each form of prompt, the summed loss of each gap's middle. No form is charged for an end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses: dict[str, list[float]] = {name: [] for name in _PROMPTS}
    for gap in gaps:
        middle = tokenizer.encode(gap.middle, add_special_tokens=False)
        for name, form in _PROMPTS.items():
            ids = torch.tensor([tokenizer.encode(form.format(**vars(gap))) + middle])
            with torch.no_grad():
                logits = model(ids, logits_to_keep=len(middle) + 1).logits[0, :-1]
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor(middle), reduction="sum")
            losses[name].append(float(loss))
    return losses


def compare_middles(options: argparse.Namespace, folder: Path) -> bool:
    files = source_files()
    trained_on = [path for number, path in enumerate(files) if number % _HELD_OUT]
    corpus, held_out = write_corpus(trained_on, folder / "corpus"), files[::_HELD_OUT]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    gaps = {"lines": draw_lines(held_out), "spans": draw_spans(held_out, tokenizer)}
    found: dict[str, _Losses] = {kind: {} for kind in gaps}
    for seed, fim in product(options.seeds, (0.0, options.fim)):
        settings = {"run": str(folder / "run"), "model.name": options.model, "data.train": str(corpus)}
        settings |= {"data.cache": str(folder / "cache"), "data.fim": fim, "seed": seed}
        settings |= {"train.steps": options.steps, "train.lr": options.lr}
        lmstream.train(dotted.build(settings | _TRAINING | _QUIET))
        for kind in gaps:
            for name, losses in middle_losses(folder / "run/model", gaps[kind]).items():
                found[kind].setdefault((fim, name), []).extend(losses)
        shutil.rmtree(folder / "run")
    wins = []
    for kind in gaps:
        tokens = sum(len(tokenizer.encode(gap.middle, add_special_tokens=False)) for gap in gaps[kind])
        wins.append(report_middles(kind, found[kind], options.fim, tokens * len(options.seeds)))
    return all(wins)


def report_middles(kind: str, found: _Losses, share: float, tokens: int) -> bool:
    """Returns whether the markers, after training with data.fim, beat each prompt after training without."""
    for (fim, name), losses in found.items():
        print(f"{kind}, data.fim={fim}, after {name}: {sum(losses) / tokens:.3f} nats a token")
    ours = found[share, _MARKED]
    peers = {name: losses for (fim, name), losses in found.items() if not fim}
    for name, losses in peers.items():
        gains = [theirs - own for theirs, own in zip(losses, ours, strict=True)]
        by_gap = [sum(gains[gap::_GAPS]) for gap in range(_GAPS)]
        error = statistics.stdev(by_gap) * _GAPS**0.5 / tokens
        print(f"{kind}, gain over no data.fim, after {name}: {sum(gains) / tokens:.3f} ± {error:.3f}")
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
