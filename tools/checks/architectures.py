"""Trains, resumes, adapts with LoRA and exports a tiny model of each family in `transformers`.

    python -m tools.checks.architectures [FAMILY ...] [--results FILE] [--page docs/reference/models.md]

A family is named as `llama`, or as `masked:bert` for one task. Exits 1 if one neither works nor is refused.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import textwrap
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import psutil
import torch
import transformers
from safetensors.torch import load_file

import lmstream
from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.engine.model.load_errors import silence_libraries
from tools import tiny
from tools.tiny_families import AUTO_CLASSES, FAMILIES, tokenizer, write_family

WORKS, REFUSED, NO_LORA, FAILS, NOT_BUILT = "works", "refused", "LoRA is refused", "fails", "not built"
UNREPEATABLE = "works, but not bit for bit"

_SECONDS, _MEMORY = 60, 3 * 10**9  # for one family
_SETTINGS = (
    "data.block_size=32 train.device=cpu train.precision=fp32 train.batch_size=2 train.steps=2 train.lr=1e-2"
    " train.schedule=constant train.warmup_steps=0 checkpoint.every=1 log.every=1"
    " eval.blocks=2 sample.tokens=2"
)
_HEADING = "## Results"


@dataclass(frozen=True)
class Result:
    verdict: str
    cause: str = ""


class _RefusedError(Exception):
    """In words that name the model, before the first step."""


def try_family(folder: Path, task: str, family: str) -> Result:
    """Raises if the family neither works nor is refused."""
    try:
        base = write_family(folder / family, task, family)
    except Exception as error:
        traceback.print_exc()
        return Result(NOT_BUILT, " ".join(str(error).split()).partition(". ")[0][:200])
    (corpus := folder / "corpus.txt").write_text(tiny.prose(400))
    settings = [*_SETTINGS.split(), f"task={task}", f"model.name={base}", f"data.train={corpus}"]
    settings.append(f"data.cache={folder / 'cache'}")
    adapted = [
        "lora.rank=2",
        "eval.every=off",
        "sample.every=off",
        "checkpoint.every=off",
        "train.micro_batch=2",
    ]
    result = Result(WORKS)
    for name, more, verdict in [("whole", [], REFUSED), ("lora", adapted, NO_LORA)]:
        try:
            run = _train(folder / name, [*settings, *more], base)
        except _RefusedError as refusal:
            return Result(verdict, str(refusal))
        if name == "whole" and not _resumes_exactly(run):
            again = _train(folder / "again", settings, base)
            assert not _same_weights(folder / "whole-model", again / "model"), "a resume gives other weights"
            result = Result(UNREPEATABLE, "two runs with one seed differ, as the model seeds itself")
        _check_export(run, base, task)
    return result


def _train(run: Path, settings: list[str], base: Path) -> Path:
    try:
        status = lmstream.train(lmstream.load_config(None, [*settings, f"run={run}"]))
    except InputError as error:
        kind = transformers.AutoConfig.from_pretrained(base).architectures[0]
        has_stepped = run.exists() and lmstream.status(run)["step"]
        if has_stepped or not (str(base) in str(error) or kind in str(error)):
            raise
        raise _RefusedError(phrases.first_line(error).replace(str(base), base.name)) from error
    assert (status["state"], status["step"], status["skipped_steps"]) == ("finished", 2, 0), status
    assert not [each for each in status["warnings"] if "no text sample" in each], status["warnings"]
    return run


def _resumes_exactly(run: Path) -> bool:
    """From the first step's checkpoint, as after a kill."""
    whole = (run / "model").rename(run.with_name(f"{run.name}-model"))
    shutil.rmtree(run / "checkpoints/step-00000002")
    lmstream.resume(run)
    return _same_weights(whole, run / "model")


def _same_weights(*folders: Path) -> bool:
    one, other = (load_file(each / "model.safetensors") for each in folders)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def _check_export(run: Path, base: Path, task: str) -> None:
    """The run has compared the export with its own logits. This sees that it had any, and that they moved."""
    probe = load_file(run / "checkpoints/step-00000002/probe.safetensors")
    with torch.no_grad():
        before, after = (
            AUTO_CLASSES[task].from_pretrained(each)(input_ids=probe["tokens"], use_cache=False).logits[:, -1]
            for each in (base, run / "model")
        )
    torch.testing.assert_close(after, probe["logits"], atol=1e-3, rtol=1e-3)
    assert not torch.equal(before, after), "nothing was learned"


def _in_a_fork(work: Callable[[Path], Result], log: Path | None) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "result.json")

        def child() -> None:
            with open(log or os.devnull, "w") as output:
                for descriptor in (1, 2):
                    os.dup2(output.fileno(), descriptor)
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _MEMORY, -1))
            try:
                result = work(Path(folder))
            except Exception as error:
                traceback.print_exc()
                result = Result(FAILS, f"{type(error).__name__}: {phrases.first_line(error)}")
            answer.write_text(json.dumps(asdict(result)))

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(_SECONDS)
        cause = f"takes over {_SECONDS} s" if process.is_alive() else f"exits with {process.exitcode}"
        process.kill()
        process.join()
        return Result(**json.loads(answer.read_text())) if answer.exists() else Result(FAILS, cause)


def _prepare_to_fork() -> None:
    """Pays once for what every family needs. No thread pool may exist yet, as a fork would lose it."""
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1"}
    torch.set_num_threads(1)
    silence_libraries(download_bars=False)
    for module in (
        "lmstream.training.run",
        "peft",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
    ):
        importlib.import_module(module)
    with suppress(ImportError):  # it has no wheel for some machines
        importlib.import_module("gigatoken")
    for task in FAMILIES:
        tokenizer(task)
    gc.freeze()  # or each run's collections would go through all that


def describe(results: dict[str, Result]) -> str:
    lines = [_HEADING, "", f"With transformers {transformers.__version__} and torch {torch.__version__}."]
    for task in FAMILIES:
        groups = defaultdict(list)
        for key, result in sorted(results.items()):
            if key.startswith(f"{task}:"):
                groups[result.verdict].append(f"`{key.partition(':')[2]}`")
        working = groups.pop(WORKS, [])
        lines += ["", f"### `task={task}`", "", f"These {len(working)} work:", ""]
        lines += textwrap.wrap(f"{', '.join(working)}.", 120, break_on_hyphens=False)
        if groups:
            lines += ["", "| family | result |", "|---|---|"]
        for verdict, families in sorted(groups.items()):
            lines.append(f"| {', '.join(families)} | {verdict} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="left out: all")
    parser.add_argument("--results", type=Path, help="a JSON file that gathers the results of several calls")
    parser.add_argument("--page", type=Path, help="a page whose section of results is written anew")
    parser.add_argument("--logs", type=Path, help="a folder for each family's output")
    options = parser.parse_args()
    known = [f"{task}:{family}" for task, families in FAMILIES.items() for family in families]
    if unknown := set(options.families) - {*known, *(key.partition(":")[2] for key in known)}:
        parser.error(f"transformers has no family {', '.join(sorted(unknown))}")
    chosen = [
        key for key in known if not options.families or {key, key.partition(":")[2]} & {*options.families}
    ]
    earlier = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    results = {key: Result(**each) for key, each in earlier.items()}
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    _prepare_to_fork()
    for key in chosen:
        (task, family), started = key.split(":"), time.monotonic()
        log = options.logs and options.logs / f"{task}-{family}.log"
        results[key] = result = _in_a_fork(partial(try_family, task=task, family=family), log)
        print(f"{key:<36}{time.monotonic() - started:5.1f}s  {result.verdict}  {result.cause}", flush=True)
        if options.results:
            options.results.write_text(json.dumps({name: asdict(each) for name, each in results.items()}))
    if options.page:
        options.page.write_text(options.page.read_text().partition(_HEADING)[0] + describe(results))
    sys.exit(any(results[key].verdict in (FAILS, NOT_BUILT) for key in chosen))


if __name__ == "__main__":
    main()
