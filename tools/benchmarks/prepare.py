"""Times `lmstream prepare` against `datasets.map` with `tokenizers`, on the same text and cores.

Usage: python -m tools.benchmarks.prepare FOLDER [--pairs 3]      (needs `pip install datasets`)

Every file under FOLDER is one text. Both sides start cold, in new processes, from the same JSON Lines.
The peer gets an Arrow table made beforehand, and the better of threads and processes.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

MODEL, TARGET, BLOCK_SIZE = "openai-community/gpt2", 15, 1024


def peer(folder: Path, processes: int) -> None:
    import datasets
    import transformers

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
    table = datasets.load_from_disk(folder / "table")

    def encode(batch: dict[str, list[str]]) -> dict[str, Any]:
        encodings = tokenizer.encode_batch_fast(batch["text"], add_special_tokens=False)
        return {"ids": [np.array(encoding.ids, np.uint16) for encoding in encodings]}

    started = time.monotonic()
    done = table.map(
        encode,
        batched=True,
        num_proc=processes if processes > 1 else None,
        remove_columns=["text"],
        load_from_cache_file=False,
        cache_file_name=str(folder / "peer/ids.arrow"),
    )
    print(
        json.dumps(
            {"seconds": time.monotonic() - started, "files": [each["filename"] for each in done.cache_files]}
        )
    )


def timed(*command: str, **environment: str) -> dict[str, Any]:
    started = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, check=True, env=os.environ | environment
    )
    return dict(json.loads(done.stdout), whole=time.monotonic() - started)


def run_peer(folder: Path, processes: int) -> dict[str, Any]:
    shutil.rmtree(folder / "peer", ignore_errors=True)
    (folder / "peer").mkdir()
    threads = "true" if processes == 1 else "false"
    return timed(
        "tools.benchmarks.prepare", str(folder), "--peer", str(processes), TOKENIZERS_PARALLELISM=threads
    )


def run_lmstream(folder: Path) -> dict[str, Any]:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    data = [
        f"data.train={folder / 'corpus.jsonl'}",
        f"data.cache={folder / 'cache'}",
        "data.short_texts=pack",
    ]
    return timed(
        "lmstream", "prepare", f"model.name={MODEL}", *data, f"data.block_size={BLOCK_SIZE}", "--json"
    )


def same_ids(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Each shard must be the peer's ids for its texts, with end-of-text between, but for its counted tail."""
    import datasets

    from lmstream.data.shard import read_shard

    tables = [datasets.Dataset.from_file(name).with_format("numpy") for name in theirs["files"]]
    expected = np.concatenate(
        [
            part
            for table in tables
            for row in table
            for part in (row["ids"].astype("u2"), np.array([50256], "u2"))
        ]
    )
    start = 0
    for shard in (read_shard(Path(path)) for path in ours["shards"]):
        tokens = shard.arrays["tokens"].ravel()
        if not np.array_equal(tokens, expected[start : start + len(tokens)]):
            return False
        start += shard.counts.tokens
    return start == len(expected)


def write_corpus(source: Path, folder: Path) -> int:
    import datasets

    texts = [
        text
        for path in sorted(source.rglob("*"))
        if path.is_file() and (text := path.read_text("utf-8", "replace"))
    ]
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(folder / "table")
    return sum(len(text.encode()) for text in texts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--peer", type=int, help="run only the peer, in this many processes")
    options = parser.parse_args()
    if options.peer:
        peer(options.folder, options.peer)
        return 0
    with tempfile.TemporaryDirectory() as name:
        size = write_corpus(options.folder, folder := Path(name))
        trials = {processes: run_peer(folder, processes)["seconds"] for processes in {1, os.cpu_count() or 1}}
        best = min(trials, key=trials.__getitem__)
        pairs = [(run_lmstream(folder), run_peer(folder, best)) for _ in range(options.pairs)]
        identical, cache = same_ids(*pairs[-1]), sum(os.path.getsize(path) for path in pairs[-1][0]["shards"])
    print(f"{size / 1e6:.0f} MB of text, {cache / 1e6:.0f} MB of cache; identical ids: {identical}")
    print(f"the peer's seconds by its number of processes: {trials}")
    medians = {}
    for field, label in [("seconds", "tokenizing"), ("whole", "whole process, with imports")]:
        ours, theirs = (statistics.median(pair[side][field] for pair in pairs) for side in (0, 1))
        ratios = [other[field] / own[field] for own, other in pairs]
        medians[field] = statistics.median(ratios)
        print(
            f"{label}: {ours:.1f}s against {theirs:.1f}s,"
            f" {medians[field]:.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
        )
    passed = identical and cache <= size and medians["seconds"] >= TARGET
    print("ok" if passed else "MISSED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
