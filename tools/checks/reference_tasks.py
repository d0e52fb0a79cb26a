"""Checks the supervised tasks on real models: against reference figures, and by two small fine-tunes.

Usage: python -m tools.checks.reference_tasks FOLDER [scores] [sst2] [xquad]

FOLDER holds sst2-train-sentences.tsv (the label, then the sentence, with no header), sst2-dev.tsv (with the
columns `text` and `label`) and xquad.en.json. Each check takes 5 to 15 minutes on one core.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).parents[2] / "configs"
BASE = "distilbert/distilbert-base-uncased"
# Measured with plain transformers in fp32.
SST2_ACCURACY, XQUAD_EXACT_MATCH, XQUAD_F1, TOLERANCE = 794 / 872, 0.700, 0.815, 0.002
LEAST_ACCURACY, LEAST_GAIN = 0.87, 0.15


def scores(data: Path, scratch: Path) -> bool:
    sentiment = _score(f"{BASE}-finetuned-sst-2-english", f"data.eval={data / 'sst2-dev.tsv'}")
    answers = _score(
        "distilbert/distilbert-base-cased-distilled-squad", f"data.eval={data / 'xquad.en.json'}"
    )
    passed = [
        _say(f"{name} {found:.4f}, wanted {wanted:.4f} ± {TOLERANCE}", abs(found - wanted) <= TOLERANCE)
        for name, found, wanted in [
            ("SST-2 accuracy", sentiment["accuracy"], SST2_ACCURACY),
            ("XQuAD exact match", answers["exact_match"], XQUAD_EXACT_MATCH),
            ("XQuAD F1", answers["f1"], XQUAD_F1),
        ]
    ]
    return all(passed)


def sst2(data: Path, scratch: Path) -> bool:
    files = [f"data.train={data / 'sst2-train-sentences.tsv'}", f"data.eval={data / 'sst2-dev.tsv'}"]
    before, after = _train(
        scratch / "sst2", CONFIGS / "classify.yaml", *files, "data.text_field=1", "data.label_field=0"
    )
    change = f"from {before['accuracy']:.4f} to {after['accuracy']:.4f} on {after['blocks']} sentences"
    return _say(f"SST-2 accuracy {change}, wanted {LEAST_ACCURACY}", after["accuracy"] >= LEAST_ACCURACY)


def xquad(data: Path, scratch: Path) -> bool:
    """Every fourth article is held out, so no context is seen in training."""
    articles = json.loads((data / "xquad.en.json").read_bytes())["data"]
    parts = {"train": [each for number, each in enumerate(articles) if number % 4], "eval": articles[::4]}
    for name, part in parts.items():
        (scratch / f"{name}.json").write_text(json.dumps({"data": part}))
    settings = ["task=qa", f"model.name={BASE}", "train.epochs=2", "train.lr=1e-4", "train.micro_batch=4"]
    files = [f"data.{name}={scratch / name}.json" for name in parts]
    before, after = _train(scratch / "xquad", *settings, *files, "train.schedule=linear")
    changes = ", ".join(
        f"{name} from {before[name]:.4f} to {after[name]:.4f}" for name in ("exact_match", "f1")
    )
    return _say(
        f"XQuAD {changes} on {after['questions']} questions", after["f1"] - before["f1"] >= LEAST_GAIN
    )


def _score(model: str, *settings: str) -> Any:
    return json.loads(_lmstream("eval", model, *settings, "train.precision=fp32", "--all", "--json"))


def _train(run: Path, *settings: object) -> list[Any]:
    """The evaluations at the start and at the end, each of all of data.eval."""
    print(_lmstream("train", *settings, f"run={run}", "eval.blocks=100000", "eval.every=1d", "log.every=100"))
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["kind"] == "eval"]


def _lmstream(*arguments: object) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "lmstream", *map(str, arguments)], stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def _say(finding: str, passed: bool) -> bool:
    print(f"{'ok' if passed else 'MISSED'}: {finding}", flush=True)
    return passed


def main() -> int:
    checks = {check.__name__: check for check in (scores, sst2, xquad)}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= checks.keys():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        passed = [checks[name](Path(sys.argv[1]), Path(scratch)) for name in sys.argv[2:] or checks]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
