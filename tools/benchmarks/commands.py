"""Times each command, and `lmstream.DataLoader`, on an input and on one ten times its size.

Usage: python -m tools.benchmarks.commands TEXT [COMMAND...] [--keep FOLDER]

Each runs once, as a fresh process with an empty shard cache, on pythia-14m and the paragraphs of TEXT. The
larger model has pythia's form and random weights. A long history repeats the records of a real, short run.

Imports take seconds whatever the input, and would hide any growth. So the growth is that of the other time,
with the imports as `python -X importtime` counts them. It exits 1 if that grows more than the input does.
"""

import argparse
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import transformers

import lmstream
from lmstream.base.run_directory import RunDirectory
from lmstream.run.records import RecordFile
from lmstream.run.tensorboard import write_past_events
from tools.benchmarks.moved_checkpoint import moved_checkpoint
from tools.tiny_tasks import CHATML, as_lines

MODEL, FACTOR = "EleutherAI/pythia-14m", 10
LARGER = {"hidden_size": 704, "intermediate_size": 2816, "num_hidden_layers": 12}  # 142M parameters
RECIPE = ["data.block_size=128", "train.batch_size=2", "train.device=cpu", "eval.blocks=8", "log.every=1"]
LOADER = "import sys, lmstream; sum(1 for _ in lmstream.DataLoader(lmstream.load_config(None, sys.argv[1:])))"
STEPS_AN_EVALUATION = 1000


class Inputs:
    """Writes each input into a folder when it is first asked for."""

    def __init__(self, text: Path, folder: Path) -> None:
        self.folder = folder
        self.paragraphs = [each for each in text.read_text("utf-8").splitlines() if len(each) > 200]

    def made(self, name: str, write: Callable[[Path], object]) -> Path:
        if not (path := self.folder / name).exists():
            write(path)
        return path

    def text(self, kilobytes: int) -> Path:
        def write(path: Path) -> None:
            drawn = random.Random(0).choices(self.paragraphs, k=5 * kilobytes)
            path.write_text("\n\n".join(drawn)[: 1000 * kilobytes], "utf-8")

        return self.made(f"{kilobytes}.txt", write)

    def sentences(self, number: int) -> list[str]:
        return [each.partition(". ")[0].strip() for each in islice(cycle(self.paragraphs), number)]

    def rows(self, field: str, number: int) -> Path:
        records = [{field: each, "label": len(each) % 2} for each in self.sentences(number)]
        return self.made(f"{field}-{number}.jsonl", lambda path: path.write_text(as_lines(records)))

    def settings(self, kilobytes: int) -> list[str]:
        """Those of a new run."""
        places = [f"run={self.folder}/new/run", f"data.cache={self.folder}/new/cache"]
        return [*places, f"model.name={MODEL}", f"data.train={self.text(kilobytes)}", *RECIPE]

    def run(self, name: str, *settings: str) -> Path:
        def train(path: Path) -> None:
            short = [f"run={path}", "train.steps=2", "eval.retain=off", "sample.tokens=4"]
            with redirect_stdout(None):
                lmstream.train(lmstream.load_config(None, [*self.settings(1000), *short, *settings]))

        return self.made(name, train)

    @cached_property
    def chat_model(self) -> Path:
        return self.made("chat", lambda path: _write_model(path, {}))

    @cached_property
    def classifier(self) -> Path:
        return self.run("classifier", "task=classify", f"data.train={self.rows('text', 200)}")

    def lora_run(self, times: int) -> Path:
        model = self.made("larger", lambda path: _write_model(path, LARGER)) if times > 1 else MODEL
        return self.run(f"lora-{times}", f"model.name={model}", "lora.rank=8", "data.block_size=16")

    def history(self, steps: int) -> Path:
        """A run that has logged so many steps. It is written anew each time, as a resume changes it."""
        path = shutil.copytree(self.run("short"), self.folder / "new" / "history")
        _lengthen(RunDirectory.at(path), steps)
        return path

    def history_with_curves(self, steps: int) -> Path:
        run, events = RunDirectory.at(self.history(steps)), self.folder / f"events-{steps}"
        if not events.exists():
            write_past_events(events, RecordFile(run.metrics).up_to(steps), like=run.tensorboard)
        shutil.rmtree(run.tensorboard)
        shutil.copytree(events, run.tensorboard)
        return run.path


def _write_model(folder: Path, changes: dict[str, int]) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    if changes:
        model.config.update(changes)
        model = transformers.AutoModelForCausalLM.from_config(model.config)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL, chat_template=CHATML).save_pretrained(folder)


def _lengthen(run: RunDirectory, steps: int) -> None:
    """Repeats the last records of a run of two steps, and moves its checkpoint to their end."""
    step, evaluation = (RecordFile(run.metrics).of_kind(kind)[-1] for kind in ("train", "eval"))
    with run.metrics.open("a") as stream:
        for number in range(3, steps + 1):
            records = [step] if number % STEPS_AN_EVALUATION else [step, evaluation]
            stream.write(as_lines([each | {"step": number} for each in records]))
    with moved_checkpoint(run, steps) as state:
        state["logged_step"] = steps
    shutil.rmtree(run.model)


@dataclass(frozen=True)
class Case:
    """`arguments` takes the inputs and the size, which is `small` or ten times that."""

    command: str
    small: int
    grows: str
    arguments: Callable[[Inputs, int], Sequence[object]]


_GREEDY = ["--temperature", 0]  # which repeats itself, and so writes all the tokens that it may
CASES = [
    Case("train", 4, "steps, and MB of text", lambda it, n: [*it.settings(1000 * n), f"train.steps={n}"]),
    Case("resume", 20_000, "logged steps", lambda it, n: [it.history(n), f"train.steps={n + 1}"]),
    Case("prepare", 10, "MB of text", lambda it, n: it.settings(1000 * n)),
    Case(
        "eval", 16, "KB of text", lambda it, n: [MODEL, *it.settings(1), f"data.eval={it.text(n)}", "--all"]
    ),
    Case(
        "compare",
        6,
        "KB of text",
        lambda it, n: [MODEL, it.run("short"), f"data.eval={it.text(n)}", "eval.blocks=1000"],
    ),
    Case("predict", 500, "rows to label", lambda it, n: [it.classifier, it.rows("text", n)]),
    Case("predict", 10, "replies", lambda it, n: [it.chat_model, it.rows("prompt", n), "--tokens", 16]),
    Case("sample", 100, "tokens", lambda it, n: [MODEL, "--prompt", "The river", "--tokens", n, *_GREEDY]),
    Case("chat", 3, "turns", lambda it, n: [it.chat_model, "--tokens", 8, *_GREEDY]),
    Case("export", 14, "million weights", lambda it, n: [it.lora_run(n // 14), "--to", "new/model"]),
    Case("fork", 20_000, "logged steps", lambda it, n: [it.history_with_curves(n), "--to", "new/fork"]),
    Case("peek", 20_000, "logged steps", lambda it, n: [it.history(n), "--step", 2]),
    Case("status", 20_000, "logged steps", lambda it, n: [it.history(n)]),
    Case("check", 10, "MB of text", lambda it, n: it.settings(1000 * n)),
    Case("DataLoader", 4, "MB of text", lambda it, n: [*it.settings(1000 * n), "train.epochs=1"]),
]


class Seconds(NamedTuple):
    wall: float
    imports: float

    @property
    def work(self) -> float:
        return self.wall - self.imports


def measure(case: Case, inputs: Inputs, size: int) -> Seconds:
    shutil.rmtree(inputs.folder / "new", ignore_errors=True)
    program = ["-c", LOADER] if case.command == "DataLoader" else ["-m", "lmstream", case.command]
    command = [sys.executable, "-X", "importtime", *program, *map(str, case.arguments(inputs, size))]
    typed = "\n".join(inputs.sentences(size)) if case.command == "chat" else ""
    started = time.perf_counter()
    done = subprocess.run(command, cwd=inputs.folder, input=typed, capture_output=True, text=True)
    wall = time.perf_counter() - started
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n" + re.sub(r"import time:.*\n", "", done.stderr)[-3000:])
    return Seconds(wall, sum(map(int, re.findall(r"import time: +(\d+)", done.stderr))) / 1e6)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("commands", nargs="*", help="left out: all")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the inputs for the next time")
    options = parser.parse_args()
    if unknown := set(options.commands) - {case.command for case in CASES}:
        parser.error(f"there is no case for {', '.join(sorted(unknown))}")
    cases, missed = [each for each in CASES if each.command in (options.commands or [each.command])], []
    print("| command | input | seconds | at ten times | of those, imports | growth of the rest |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        inputs = Inputs(options.text, (options.keep or Path(temporary)).resolve())
        inputs.folder.mkdir(exist_ok=True)
        for case in cases:
            small, large = (measure(case, inputs, case.small * times) for times in (1, FACTOR))
            growth = large.work / small.work
            figures = f"{small.wall:.1f} | {large.wall:.1f} | {large.imports:.1f} | {growth:.1f}×"
            print(f"| `{case.command}` | {case.small:,} {case.grows} | {figures} |", flush=True)
            if growth > FACTOR:
                missed.append(case.command)
    print(f"MISSED: {', '.join(missed)} grew faster than the input" if missed else "ok")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
