"""How fast batches come from a cold cache with no model at all, with gigatoken and without it.

Usage: python -m tools.benchmarks.pipeline FOLDER [--model NAME] [--rounds 3]

FOLDER holds 50 MB or more of text. Without gigatoken, the peer is `tokenizers` alone, on the same texts,
which it is handed in memory.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.benchmarks.spread import spread

LEAST_TOKENS_A_SECOND, LEAST_SHARE = 5e6, 0.8
SIDES = ("gigatoken", "without", "tokenizer")
BLOCKS_A_BATCH, BLOCK_SIZE = 8, 1024


def measure(side: str, corpus: str, model: str, cache: str) -> float:
    """Tokens a second, over one epoch."""
    if side != "gigatoken":
        sys.modules["gigatoken"] = None  # type: ignore[assignment]  # as if it were not installed
    from lmstream import load_config
    from lmstream.base.config.resolved import SizedConfig
    from lmstream.base.progress import no_progress
    from lmstream.data.corpora import Corpora
    from lmstream.data.formats.reader import PieceReader
    from lmstream.data.loader import Position
    from lmstream.data.texts.records import Text
    from lmstream.engine.model.spec import load_model_spec
    from lmstream.engine.tasks.build import build_task
    from lmstream.training.start.data_pipeline import DataPipeline

    settings = [
        f"model.name={model}",
        f"data.train={corpus}",
        f"data.cache={cache}",
        f"data.block_size={BLOCK_SIZE}",
    ]
    config = load_config(None, [*settings, "data.short_texts=pack", "eval.blocks=0"])
    task, corpora, tokens = build_task(config, load_model_spec(model)), Corpora.find(config.data), 0
    if (size := corpora.train[0].plan.size) < 50e6:
        sys.exit(f"{corpus} has only {size:,} bytes in files that lmstream reads, such as *.txt")
    if side == "tokenizer":
        [found], backend = corpora.train, task.spec.tokenizer.pretrained.backend_tokenizer
        reader = PieceReader(
            found.root, task.encoder.read_options(config.data), found.plan.piece_bytes, no_progress
        )
        pieces = [reader.records(found.plan.piece(index)) for index in range(len(found.plan))]
        texts = [each.content for piece in pieces for each in piece if isinstance(each, Text)]
        # Short parts keep both cores busy, and are what it is fastest on.
        parts = [text[start : start + 16_384] for text in texts for start in range(0, len(text), 16_384)]
        started = time.monotonic()
        for start in range(0, len(parts), 1000):
            tokens += sum(
                map(len, backend.encode_batch_fast(parts[start : start + 1000], add_special_tokens=False))
            )
        return tokens / (time.monotonic() - started)
    started, position, epoch = time.monotonic(), Position(), 0.0
    sized = SizedConfig.of(config, {"train.batch_size": 1})
    with DataPipeline(corpora, task.encoder, sized, no_progress) as pipeline:
        batches = pipeline.loader(pipeline.first_evaluation_set())
        while epoch < 1:
            batch = batches.batch_at(position, BLOCKS_A_BATCH)
            tokens += batch.arrays["tokens"].size * bool(batch.digest)
            position, epoch = batch.end, batch.epoch
        return tokens / (time.monotonic() - started)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=SIDES, help="measures one side once, in this process")
    options = parser.parse_args()
    if options.only:
        with tempfile.TemporaryDirectory() as cache:
            print(measure(options.only, str(options.folder), options.model, cache))
        return 0
    command = [
        sys.executable,
        "-m",
        "tools.benchmarks.pipeline",
        str(options.folder),
        "--model",
        options.model,
        "--only",
    ]
    rounds = [
        [json.loads(subprocess.check_output([*command, side])) for side in SIDES]
        for _ in range(options.rounds)
    ]
    for side, speeds in zip(SIDES, zip(*rounds, strict=True), strict=True):
        print(f"{side:10}{spread(speeds, ',.0f')} tokens a second")
    shares = [without / alone for _, without, alone in rounds]
    print(f"without gigatoken: {spread(shares)} of the tokenizer's speed")
    passed = (
        statistics.median(each[0] for each in rounds) >= LEAST_TOKENS_A_SECOND
        and statistics.median(shares) >= LEAST_SHARE
    )
    print("ok" if passed else "MISSED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
