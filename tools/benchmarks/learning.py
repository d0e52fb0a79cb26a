"""Judges recipes by what they learn and what they forget, with the same compute for each.

Usage: python -m tools.benchmarks.learning language|domain NEW ENGLISH --to FOLDER
           [--model NAME] [--recipes NAME ...] [--seeds 0 1 2] [--steps 32]

NEW is a folder: Debian's fortunes-ru for `language`, and the `_sources` of python3-doc for `domain`. ENGLISH
is a text file. Results are kept in FOLDER, so the benchmark can be stopped, continued or run in parts.
`--steps` is the length of the cheapest recipe, and each other one takes the steps that cost as many FLOPs.
"""

import argparse
import io
import json
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import lmstream
from lmstream.base.config import dotted
from lmstream.cli.commands.tokenizer import train_tokenizer
from lmstream.data.formats.sampling import cut
from lmstream.engine.device.device import Device
from lmstream.engine.model.flops import ModelFlops
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.console import Console
from lmstream.run.records import RecordFile
from lmstream.training.checkpoint.average import write_average
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.scores import Scores
from lmstream.training.evaluation.standalone import build_evaluator

BLOCK, NEW_TOKENS, VOCABULARY = 128, 8000, 16_000
_HELD_OUT, _PASSAGES, _LETTERS = 50, 32, 300  # one text in so many; so many passages, of about such a length
_COMMON = {
    **{"data.block_size": BLOCK, "train.batch_size": 4, "train.lr": 3e-4, "train.precision": "fp32"},
    **{"train.micro_batch": 4, "eval.blocks": 2, "eval.every": 10**6, "sample.every": "off"},
    **{"checkpoint.every": "off", "data.short_texts": "pack"},
}
_NEW, _EXTENDED, _LORA = {"model.tokenizer": "new"}, {"model.tokenizer": "extended"}, {"lora.rank": 16}
_REPLAY, _SLOW = {"data.replay": 0.25}, {"train.lr": 1e-4}
RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "language": {
        "own": {},
        "reuse": _NEW | {"model.embeddings": "reuse"},
        "random": _NEW | {"model.embeddings": "random"},
        "transfer": _NEW,
        "transfer-half": _NEW,  # on half of the tokens
        "extend": _EXTENDED,
        "extend-half": _EXTENDED,
        "extend-replay": _EXTENDED | _REPLAY,
        "extend-1e-4": _EXTENDED | _SLOW,
        "extend-1e-4-replay": _EXTENDED | _SLOW | _REPLAY,
    },
    "domain": {
        "full": {},
        "full-replay": _REPLAY,
        "full-1e-4": _SLOW,
        "full-1e-4-replay": _SLOW | _REPLAY,
        "full-1e-4-constant": _SLOW | {"train.schedule": "constant"},  # it is also scored as an average
        "lora-5e-5": _LORA | {"train.lr": 5e-5},
        "lora-5e-4": _LORA | {"train.lr": 5e-4},
    },
}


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


def passages_of(path: Path) -> list[str]:
    passages = list(cut(path.read_text("utf-8")))
    chosen = passages[:: max(1, len(passages) // _PASSAGES)][:_PASSAGES]
    return [each[:_LETTERS].rpartition(" ")[0] for each in chosen]


def evaluator_of(model: str | Path) -> Evaluator:
    spec, device = load_model_spec(str(model)), Device.choose("auto", "fp32")
    task = causal_task(spec, min(512, spec.block_size(None)), "pack")
    return build_evaluator(task, device, dotted.build(dotted.PLACEHOLDERS), Console(io.StringIO()))


def score(model: str | Path, texts: dict[str, list[str]]) -> dict[str, float]:
    """Bits per byte on each set of passages."""
    evaluator = evaluator_of(model)
    return {
        name: Scores.on_passages(evaluator, each, "scoring").figures()["bits_per_byte"]
        for name, each in texts.items()
    }


def vocabulary_size(kind: str, model: str) -> int:
    return VOCABULARY if kind == "new" else AutoConfig.from_pretrained(model).vocab_size + NEW_TOKENS


def flops_per_block(model: str, recipe: dict[str, Any]) -> float:
    """LoRA counts as a frozen model: its adapters add a few percent."""
    config = AutoConfig.from_pretrained(model)
    if kind := recipe.get("model.tokenizer"):
        config.vocab_size = vocabulary_size(kind, model)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config).requires_grad_("lora.rank" not in recipe)
    return ModelFlops.of(skeleton).for_batch(1, BLOCK, BLOCK)


def steps_at_equal_compute(model: str, recipes: dict[str, dict[str, Any]], most: int) -> dict[str, int]:
    costs = {name: flops_per_block(model, recipe) for name, recipe in recipes.items()}
    budget = most * min(costs.values())
    return {name: round(budget / cost / (1 + name.endswith("half"))) for name, cost in costs.items()}


def tokenizer_for(kind: str, model: str, folder: Path) -> Path:
    if not (path := folder / f"{model.rpartition('/')[2]}-{kind}").exists():
        settings = {"model.name": model, "data.train": folder / "train.txt"}
        size = vocabulary_size(kind, model)
        train_tokenizer(settings, path, "bpe", size, "100MB", Console(io.StringIO()), kind == "extended")
    return path


def measure(
    model: str,
    name: str,
    recipe: dict[str, Any],
    seed: int,
    steps: int,
    folder: Path,
    texts: dict[str, list[str]],
) -> dict[str, dict[str, float]]:
    """Trains one run, and returns its figures by the name of the recipe."""
    run = folder / f"run-{model.rpartition('/')[2]}-{name}-{seed}-{steps}"
    settings = _COMMON | recipe | {"run": run, "model.name": model, "data.train": folder / "train.txt"}
    if kind := recipe.get("model.tokenizer"):
        settings["model.tokenizer"] = tokenizer_for(kind, model, folder)
    if averaged := name.endswith("constant"):
        settings["checkpoint.milestones"] = [steps * 3 // 4, steps * 7 // 8]
    shutil.rmtree(run, ignore_errors=True)
    lmstream.train(dotted.build(settings | {"seed": seed, "train.steps": steps}))
    store, last = CheckpointStore(run / "checkpoints"), RecordFile(run / "metrics.jsonl").of_kind("eval")[-1]
    found = {name: score(store.path(steps), texts) | {"built_in": last["retain"]["rise"]}}
    if averaged:
        write_average(list(map(store.path, store.steps()[-3:])), run / "average", lambda _: None)
        found[f"{name}-average"] = score(run / "average", texts)
    shutil.rmtree(run)
    return {key: {"steps": steps} | each for key, each in found.items()}


def rank_correlation(one: Sequence[float], other: Sequence[float]) -> float:
    return float(np.corrcoef(np.argsort(np.argsort(one)), np.argsort(np.argsort(other)))[0, 1])


def report(results: list[dict[str, Any]]) -> None:
    [base, *runs], pairs = sorted(results, key=lambda each: each["recipe"] != "base"), []
    print(
        f"{'recipe':28}{'seeds':>6}{'steps':>6}{'new text':>28}{'English':>9}{'its rise':>10}{'built-in':>10}"
    )
    print(f"{'base':28}{'':12}{base['new']:28.3f}{base['english']:9.3f}")
    for name in dict.fromkeys(each["recipe"] for each in runs):
        own = [each for each in runs if each["recipe"] == name]
        new, english = [each["new"] for each in own], statistics.mean(each["english"] for each in own)
        built_in = [each["built_in"] for each in own if "built_in" in each]
        pairs += [(each["english"], each["built_in"]) for each in own if "built_in" in each]
        spread = f"{statistics.mean(new):.3f} ({min(new):.3f} to {max(new):.3f})"
        shown = f"{statistics.mean(built_in):+10.1%}" if built_in else ""
        rise = english / base["english"] - 1
        print(f"{name:28}{len(own):6}{own[0]['steps']:6}{spread:>28}{english:9.3f}{rise:+10.1%}{shown}")
    if len(pairs) > 2:
        agreement = rank_correlation(*zip(*pairs, strict=True))
        print(f"Spearman's correlation of built-in and English, in {len(pairs)} runs: {agreement:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=list(RECIPES))
    parser.add_argument("new", type=Path)
    parser.add_argument("english", type=Path)
    parser.add_argument("--to", type=Path, required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--recipes", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=32)
    options = parser.parse_args()
    folder, model, recipes = options.to.absolute() / options.kind, options.model, RECIPES[options.kind]
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "train.txt").exists():
        write_corpus(options.kind, options.new, folder)
    texts = {"new": passages_of(folder / "valid.txt"), "english": passages_of(options.english)}
    (stored := folder / f"{model.rpartition('/')[2]}-{options.steps}.jsonl").touch()

    def results() -> list[dict[str, Any]]:
        return list(map(json.loads, stored.read_text().splitlines()))

    steps = steps_at_equal_compute(model, recipes, options.steps)
    chosen = recipes if options.recipes is None else options.recipes
    for name, seed in [("base", 0), *((name, seed) for seed in options.seeds for name in chosen)]:
        if not any((each["recipe"], each["seed"]) == (name, seed) for each in results()):
            if name == "base":
                found = {name: score(model, texts)}
            else:
                found = measure(model, name, recipes[name], seed, steps[name], folder, texts)
            with stored.open("a") as file:
                file.writelines(
                    f"{json.dumps({'recipe': key, 'seed': seed, **each})}\n" for key, each in found.items()
                )
    report(results())


if __name__ == "__main__":
    main()
