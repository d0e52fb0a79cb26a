"""Seeded runs of tiny models over the five tasks: healthy ones must not roll back, and broken ones must.

Usage: python -m tools.checks.healthy_runs [--runs 50] [--steps 60] [--only regression]

Batches are small and a third of the labels are wrong, so that the losses are as noisy as users' get.
"""

import argparse
import io
import random
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import lmstream
from lmstream.base.errors import UnrecoverableError
from lmstream.base.run_directory import RunDirectory
from lmstream.run.journal import Journal
from tools import tiny, tiny_tasks

KINDS = ("regression", "causal", "masked", "classify", "qa", "chat")


def write_recipe(folder: Path, kind: str, seed: int) -> list[str]:
    """Writes a model and a corpus, and returns the settings of a healthy run on them."""
    writers = {"causal": tiny.write_model, "masked": tiny.write_encoder, "chat": tiny_tasks.write_chat_model}
    if not (model := folder / f"model-{kind}").exists():
        writers.get(kind, tiny_tasks.write_bert)(model)
    corpus = folder / f"{kind}-{seed}.jsonl"
    corpus.write_text(tiny_tasks.as_lines(_records(kind, seed)))
    return [
        f"task={'classify' if kind == 'regression' else kind}",
        *(["data.labels=regression"] if kind == "regression" else []),
        f"model.name={model}",
        f"data.train={corpus}",
        f"data.cache={folder}/cache",
        f"data.block_size={128 if kind == 'chat' else 64 if kind == 'qa' else 32}",
        f"seed={seed}",
        f"train.batch_size={(2, 4, 8, 1)[seed % 4]}",
        *("train.lr=3e-3", "train.precision=fp32", "train.device=cpu", "eval.blocks=0", "sample.every=off"),
    ]


def _records(kind: str, seed: int) -> list[dict[str, object]]:
    if kind in ("causal", "masked"):
        return [{"text": tiny.prose(3000, seed)}]
    if kind in ("qa", "chat"):
        return (tiny_tasks.questions if kind == "qa" else tiny_tasks.conversations)(300, seed)
    chance, reviews = random.Random(seed), tiny_tasks.reviews(300, seed)
    for each in reviews:
        good = each["label"] == "good" if chance.random() > 1 / 3 else chance.random() > 0.5
        score = round((5, 10, 100)[seed % 3] * (0.6 * good + 0.4 * chance.random()), 2)
        each["label"] = score if kind == "regression" else "good" if good else "bad"
    return reviews


def rollbacks_in(run: Path, settings: list[str]) -> int:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), suppress(UnrecoverableError):
        lmstream.train(lmstream.load_config(None, [f"run={run}", *settings]))
    return len(Journal(RunDirectory.at(run)).rollbacks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--only", nargs="+", default=KINDS, choices=KINDS)
    options = parser.parse_args()
    wrong = 0
    with tempfile.TemporaryDirectory() as name:
        folder, length = Path(name), f"train.steps={options.steps}"
        for number in range(options.runs):
            seed, kind = number // len(options.only), options.only[number % len(options.only)]
            if rollbacks_in(folder / f"healthy-{number}", [*write_recipe(folder, kind, seed), length]):
                wrong += 1
                print(f"{kind}, seed {seed}: a healthy run was rolled back", flush=True)
        print(f"{wrong} of {options.runs} healthy runs were rolled back")
        for kind in options.only:
            for rate in ("3", "30", "1e30"):
                settings = [*write_recipe(folder, kind, 1), "train.steps=25", "train.schedule=constant"]
                caught = rollbacks_in(folder / f"broken-{kind}-{rate}", [*settings, f"train.lr={rate}"])
                wrong += not caught
                print(f"{kind} at train.lr={rate}: {'caught' if caught else 'MISSED'}", flush=True)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
