"""Counts how often the interval of `lmstream compare` covers the difference on the whole text.

Usage: python -m tools.checks.compare_coverage TEXT [--trials 300]

Two tiny models train on TEXT for different lengths. Each passage is scored once, and each trial draws the
sample that `compare` would draw with another seed.
"""

import argparse
import tempfile
from dataclasses import astuple
from pathlib import Path

import lmstream
from lmstream.base.config import dotted
from lmstream.base.progress import no_progress
from lmstream.data.corpora import Corpus
from lmstream.data.passages import sample_corpora
from lmstream.engine.device.device import Device
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from lmstream.run.console import NullConsole
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.scores import Scores
from lmstream.training.evaluation.standalone import build_evaluator
from tools import tiny

_SAMPLE_BYTES = 32_000


def evaluator_of(model: Path) -> Evaluator:
    spec, device = load_model_spec(str(model)), Device.choose("auto", "fp32")
    task = causal_task(spec, min(512, spec.block_size(None)), "pack")
    return build_evaluator(task, device, dotted.build(dotted.PLACEHOLDERS), NullConsole())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--trials", type=int, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        settings = {"model.name": tiny.write_model(Path(name, "model")), "data.train": options.text}
        settings |= {"data.cache": Path(name, "cache"), "train.lr": 3e-3, "log.every": 1000}
        data = lmstream.load_config(None, settings).data
        corpora, size = Corpus.find_all("data.eval", data.train), options.text.stat().st_size
        passages, scores = sample_corpora(corpora, data, 0, 2 * size, [], no_progress), []
        for steps in (100, 200):
            run = Path(name, f"run-{steps}")
            lmstream.train(lmstream.load_config(None, settings | {"run": run, "train.steps": steps}))
            scores.append(Scores.on_passages(evaluator_of(run / "model"), passages, "scoring"))
    whole, covered = scores[1].difference_from(scores[0])["difference"], 0
    numbers, arrays = {passage: number for number, passage in enumerate(passages)}, list(map(astuple, scores))
    for seed in range(options.trials):
        drawn = [
            numbers[each] for each in sample_corpora(corpora, data, seed, _SAMPLE_BYTES, [], no_progress)
        ]
        first, second = (Scores(*(each[drawn] for each in own)).in_groups() for own in arrays)
        _, low, high = second.difference_from(first).values()
        covered += low <= whole <= high
    print(f"the whole difference is {whole:+.4f}, and {covered} of {options.trials} intervals cover it")


if __name__ == "__main__":
    main()
