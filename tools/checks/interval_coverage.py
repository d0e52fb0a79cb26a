"""Counts the seeds for which the evaluation sample's 95% interval covers the whole set's loss.

Usage: python -m tools.checks.interval_coverage model.name=MODEL data.train=TEXT [key=value...]

Every block is scored once. Each seed's sample is drawn as a run draws it, and its scores are looked up.
"""

import sys
from functools import partial

import numpy as np

from lmstream import load_config
from lmstream.data.corpora import Corpus
from lmstream.data.counts import Counts
from lmstream.data.scan import every_shard, read_first_window
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.build import build_task
from lmstream.run.console import open_console
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.evaluator import add_stretches
from lmstream.training.evaluation.mean_loss import MeanLoss
from lmstream.training.start.data_pipeline import open_builder

SEEDS, LEAST_COVERED = 100, 90
SAMPLE_SIZES = (32, 256)
MICRO_BATCH = 8


def main() -> int:
    config, console = load_config(None, sys.argv[1:]), open_console(sys.stderr)
    silence_libraries(download_bars=False)
    spec, corpus = load_model_spec(config.model.name), Corpus.find_all("data.train", config.data.train)[0]
    task = build_task(config, spec)
    engine = Engine.of(task.objective.load(), task, Device.choose(config.train.device, "fp32"))
    nats_of: dict[bytes, float] = {}
    whole, covered = MeanLoss(), dict.fromkeys(SAMPLE_SIZES, 0)
    with open_builder(corpus, task.encoder, config.data, console.progress) as builder:
        for shard in every_shard(builder, counts := Counts()):
            nats = engine.infer(shard.arrays, MICRO_BATCH, partial(console.progress, "a piece"))["loss"]
            nats_of |= zip((block.tobytes() for block in shard.arrays["tokens"]), nats, strict=True)
            add_stretches(whole, nats, task.objective.count_targets(shard.arrays))
        for seed in range(SEEDS):
            opening = read_first_window(builder, seed)
            for size in SAMPLE_SIZES:
                blocks, sample = EvaluationSet.draw(opening, size, seed, hold_out=False).arrays, MeanLoss()
                nats = np.array([nats_of[block.tobytes()] for block in blocks["tokens"]])
                add_stretches(sample, nats, task.objective.count_targets(blocks))
                covered[size] += abs(sample.mean - whole.mean) <= sample.margin
    print(f"{counts.blocks:,} blocks in {len(corpus.plan):,} pieces, with a loss of {whole.mean:.4f}")
    for size, number in covered.items():
        print(f"a sample of {size} blocks covers it for {number} of {SEEDS} seeds")
    passed = min(covered.values()) >= LEAST_COVERED
    print("ok" if passed else "MISSED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
