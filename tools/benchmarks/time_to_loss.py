"""How good a rate `tune` chooses, how soon that reaches the peers' loss, and what `--forget` forgets.

Usage: python -m tools.benchmarks.time_to_loss rates|race|forget language|domain NEW ENGLISH --to FOLDER
           [--model NAME] [--steps 400] [--batch 2] [--seeds 0] [--peers Trainer Unsloth] [key=value ...]

NEW is a folder: Debian's fortunes-ru for `language`, and the `_sources` of python3-doc for `domain`. ENGLISH
is a text file. Plain transformers scores every model, on text that neither training nor `tune` has seen.
Results are kept in FOLDER, so the benchmark can be stopped, continued or run in parts.

`rates` compares the rate that `tune` chooses on 15% of the run with the best of seven whole runs.
`race` times fresh processes: each peer for `--steps`, and lmstream for several lengths at `tune`'s rate. The
time to a peer's loss is interpolated between those. The Trainer runs at its defaults. The best peers have
lmstream's schedule, `--peer-precision`, and the rate in `--peer-rate`, which `rates` finds.
`forget` trains with what `tune --forget 2%` chooses. It tunes on one half of ENGLISH, and scores the other.
It also compares the forgetting that a run with replay reports by itself with that on ENGLISH.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import lmstream
from lmstream.base.config.load import parse_overrides
from lmstream.run.records import RecordFile
from tools.benchmarks.contenders import Recipe
from tools.benchmarks.speed import ENVIRONMENT, launch
from tools.benchmarks.spread import spread

BLOCK, BUDGET = 128, "15%"
LEAST_GAIN, FORGET, MOST_RISE = 0.97, "2%", 0.03
_HELD_OUT, _SCORED_BLOCKS = 50, 64  # one text in so many is held out
_LENGTHS = (1 / 2, 1)  # of lmstream's runs in the race, as shares of the peers'
_SPACING = 2.5  # between the rates of the whole runs

Figures = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """One corpus, model and length, whose results `folder` keeps."""

    folder: Path
    model: str
    steps: int
    seed: int
    given: dict[str, Any]
    batch: int

    def settings(self, run: Path, changes: Figures) -> Figures:
        shape = {"data.block_size": BLOCK, "train.batch_size": self.batch, "train.steps": self.steps}
        places = {"run": str(run), "model.name": self.model, "data.train": str(self.folder / "train.txt")}
        return places | shape | {"seed": self.seed} | self.given | changes

    def kept(self, what: object, measure: Callable[[Path], Figures]) -> Figures:
        """Measures in a scratch folder, unless the result is there already."""
        key, path = (
            [self.model, self.steps, self.seed, self.given, what],
            self.folder / f"results-{self.batch}.jsonl",
        )
        stored = map(json.loads, path.read_text().splitlines()) if path.exists() else []
        if found := next((each for known, each in stored if known == key), None):
            return dict(found)
        with tempfile.TemporaryDirectory() as scratch:
            figures = measure(Path(scratch))
        with path.open("a") as file:
            file.write(json.dumps([key, figures]) + "\n")
        return figures

    def blocks(self, name: str) -> torch.Tensor:
        text = (self.folder / name).read_text("utf-8")
        ids = transformers.AutoTokenizer.from_pretrained(self.model)(text, verbose=False)["input_ids"]
        return torch.tensor(ids[: len(ids) // BLOCK * BLOCK]).view(-1, BLOCK)

    def score(self, folder: Path | str) -> Figures:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        losses = {}
        for figure, name in [("loss", "valid.txt"), ("english", "english-test.txt")]:
            blocks = self.blocks(name)
            batches = blocks[:: max(1, len(blocks) // _SCORED_BLOCKS)][:_SCORED_BLOCKS].split(4)
            with torch.no_grad():
                losses[figure] = float(np.mean([model(each, labels=each).loss for each in batches]))
        return losses

    def base(self) -> Figures:
        return replace(self, steps=0, seed=0, given={}).kept("base", lambda _: self.score(self.model))

    def train(self, changes: Figures, timed: bool = False) -> Figures:
        def measure(scratch: Path) -> Figures:
            settings = self.settings(scratch / "run", changes)
            if timed:  # as a user runs it, with its evaluations, samples and export, from a cold cache
                seconds = _command("train", settings | {"data.cache": str(scratch / "cache")})[0]
                return self.score(scratch / "run/model") | {"seconds": seconds}
            quiet = {"eval.every": 10**9, "sample.every": "off", "train.rollback": False}
            with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
                lmstream.train(settings | quiet)
            *_, last = RecordFile(scratch / "run/metrics.jsonl").of_kind("eval")
            return self.score(scratch / "run/model") | {"own_rise": last["retain"]["rise"]}

        return self.kept([changes, timed], measure)

    def tune(self, changes: Figures, *flags: str) -> Figures:
        def measure(scratch: Path) -> Figures:
            settings = self.settings(scratch / "run", changes)
            options = ["--budget", BUDGET, "--to", str(scratch / "tuned.yaml"), "--json", *flags]
            seconds, output = _command("tune", settings, *options)
            return dict(json.loads(output)) | {"seconds": seconds}

        return self.kept(["tune", changes, *flags], measure)

    def peer(self, name: str, rate: float | None = None, precision: str = "fp32") -> Figures:
        """Without a rate, it has the Trainer's defaults. Its blocks are tokenized beforehand."""

        def measure(scratch: Path) -> Figures:
            blocks = self.blocks("train.txt").numpy()
            np.save(scratch / "tokens.npy", np.random.default_rng(self.seed).permutation(blocks))
            files = ("", str(scratch / "tokens.npy"), str(scratch / "run"))
            options: Figures = {"lr_scheduler_type": "linear", "weight_decay": 0.0}
            if rate:
                warmup = math.ceil(self.steps / 20)
                options = {"learning_rate": rate, "lr_scheduler_type": "cosine", "warmup_steps": warmup}
            recipe = Recipe(self.model, *files, BLOCK, self.batch, self.batch, precision, "cpu", self.steps)
            started = time.monotonic()
            launch(name, replace(recipe, trainer_options=options))
            seconds = time.monotonic() - started
            return self.score(scratch / f"run/checkpoint-{self.steps}") | {"seconds": seconds}

        return replace(self, given={}).kept([name, rate, precision], measure)


def _command(name: str, settings: Figures, *options: str) -> tuple[float, str]:
    command = [sys.executable, "-m", "lmstream", name, *(f"{key}={x}" for key, x in settings.items())]
    started = time.monotonic()
    done = subprocess.run([*command, *options], capture_output=True, text=True, env=ENVIRONMENT)
    if done.returncode:
        raise RuntimeError(f"lmstream {name} failed:\n{done.stderr[-3000:]}")
    return time.monotonic() - started, done.stdout


def compare_rates(job: Job, options: argparse.Namespace) -> bool:
    base = job.base()["loss"]
    rates = [float(f"{options.middle_rate * _SPACING**power:.2g}") for power in range(-3, 4)]
    gains = {rate: base - job.train({"train.lr": rate})["loss"] for rate in rates}
    print("gains of whole runs:", ", ".join(f"{rate:g}: {gain:.3f}" for rate, gain in gains.items()))
    tuned = job.tune({})
    share = (base - job.train(tuned["best"])["loss"]) / max(gains.values())
    print(f"tune chose {tuned['best']} on {tuned['steps']} steps, which gains {share:.1%} of the best")
    print(f"the default rate gains {(base - job.train({})['loss']) / max(gains.values()):.1%}")
    return bool(share >= LEAST_GAIN)


def race(job: Job, options: argparse.Namespace) -> dict[str, float]:
    """Returns lmstream's time to each peer's loss, as a share of that peer's time."""
    peers = {"the Trainer's defaults": job.peer("Trainer")}
    tuned = job.tune({})
    runs = [replace(job, steps=int(job.steps * share)).train(tuned["best"], timed=True) for share in _LENGTHS]
    peers |= {
        f"{name} at its best": job.peer(name, options.peer_rate, options.peer_precision)
        for name in options.peers
    }
    ours = {f"lmstream on {share:g} of the steps": each for share, each in zip(_LENGTHS, runs, strict=True)}
    for name, each in (peers | ours).items():
        print(f"{name}: a loss of {each['loss']:.4f} in {each['seconds']:.0f} s")
    print(f"tune chose {tuned['best']} in {tuned['seconds']:.0f} s")
    ratios = {name: _seconds_to(each["loss"], runs) / each["seconds"] for name, each in peers.items()}
    first = next(iter(peers))
    return ratios | {f"{first}, with tune": ratios[first] + tuned["seconds"] / peers[first]["seconds"]}


def _seconds_to(loss: float, runs: list[Figures]) -> float:
    """Along the line between the two nearest runs, in the logarithm of time."""
    index = next((number for number, each in enumerate(runs[1:]) if each["loss"] <= loss), len(runs) - 2)
    shorter, longer = runs[index : index + 2]
    along = (shorter["loss"] - loss) / (shorter["loss"] - longer["loss"])
    return float(shorter["seconds"] * (longer["seconds"] / shorter["seconds"]) ** along)


def limit_forgetting(job: Job, _: argparse.Namespace) -> bool:
    tuned = job.tune({"eval.retain": str(job.folder / "english-tune.txt")}, "--forget", FORGET)
    base, trained = job.base(), job.train(tuned["best"])
    rise = trained["english"] / base["english"] - 1
    print(f"tune chose {tuned['best']}: a gain of {base['loss'] - trained['loss']:.3f}, English {rise:+.1%}")
    replayed = job.train({"data.replay": 0.25})
    real = replayed["english"] / base["english"] - 1
    print(f"with replay at the default rate, a run reports {replayed['own_rise']:+.1%}, for {real:+.1%}")
    return bool(rise < MOST_RISE)


def write_corpus(kind: str, source: Path, folder: Path) -> None:
    if kind == "language":
        files = (path.read_text("utf-8").replace("\r\n", "\n") for path in sorted(source.glob("*.u8")))
        texts = [each.strip("\n") for text in files for each in text.split("\n%\n")]
    else:
        texts = [path.read_text("utf-8") for path in sorted(source.rglob("*.rst.txt"))]
    texts = list(dict.fromkeys(filter(None, texts)))
    (folder / "valid.txt").write_text("\n\n".join(texts[::_HELD_OUT]), "utf-8")
    del texts[::_HELD_OUT]
    (folder / "train.txt").write_text("\n\n".join(texts), "utf-8")


def write_texts(options: argparse.Namespace) -> Path:
    folder: Path = options.to.absolute() / options.kind
    if not (folder / "english-test.txt").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write_corpus(options.kind, options.new, folder)
        english = options.english.read_text("utf-8")
        (folder / "english-tune.txt").write_text(english[: len(english) // 2], "utf-8")
        (folder / "english-test.txt").write_text(english[len(english) // 2 :], "utf-8")
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["rates", "race", "forget"])
    parser.add_argument("kind", choices=["language", "domain"])
    parser.add_argument("new", type=Path)
    parser.add_argument("english", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--to", type=Path, required=True)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch", type=int, default=2, help="blocks a step")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--middle-rate", type=float, default=1e-4, help="of the seven whole runs")
    parser.add_argument("--peers", nargs="*", default=["Trainer", "Unsloth"])
    parser.add_argument("--peer-rate", type=float, default=1e-4)
    parser.add_argument("--peer-precision", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_intermixed_args()
    folder, given = write_texts(options), parse_overrides(options.settings)
    jobs = [Job(folder, options.model, options.steps, seed, given, options.batch) for seed in options.seeds]
    if options.measure == "race":
        rounds, met = [race(job, options) for job in jobs], []
        for name in rounds[0]:
            target = 0.75 if name.endswith("best") else 0.6 if name.endswith("tune") else 0.5
            print(f"against {name}: {spread(ratios := [each[name] for each in rounds])}, for {target}")
            met.append(bool(np.median(ratios) <= target))
    else:
        met = [
            (compare_rates if options.measure == "rates" else limit_forgetting)(job, options) for job in jobs
        ]
    print("the target is met" if all(met) else "the target is missed")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
