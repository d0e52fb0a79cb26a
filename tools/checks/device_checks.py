"""The checks of tools/gpu_check, which runs each in a process of its own.

Usage: python -m tools.checks.device_checks NAME FOLDER DEVICE PAIRS
"""

import json
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tools.benchmarks import speed  # first: it notes the environment as the user left it

# isort: split
import psutil
import torch

import lmstream
from lmstream.checkpoint.store import MANIFEST, CheckpointStore
from lmstream.device.device import Device
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.records import RecordFile
from tools import tiny, tiny_tasks
from tools.benchmarks.contenders import Recipe
from tools.benchmarks.speed import COMPILED, COMPILED_TRAINER, DATASHEET_MFU, EAGER, MEMORY, SPEED
from tools.checks import kill_storm

LLAMA_1B = {  # Llama 3.2's
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {  # Llama 3's
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
GPT2_LARGE = {"hidden_size": 1280, "num_hidden_layers": 36, "num_attention_heads": 20, "vocab_size": 50257}
SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 2000}
GROUPED: dict[str, Any] = {
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 256,
}
H100_SPEED, H100_MFU = 1.3, 0.45  # the least, for the 1B Llama: times the Trainer's, and of the data sheet

_CONFIGS = Path(__file__).parents[2] / "configs"
_ROOM = 500 * 10**6
_CONTEXT_BYTES = 750 * 10**6  # what CUDA itself takes of a card
_HOLD_MEMORY = """
import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


class CheckFailedError(Exception):
    pass


class SkippedError(Exception):
    pass


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailedError(otherwise)


@dataclass(frozen=True)
class Checks:
    """Each public method is a check. It returns a summary, and may leave `figures` for the report."""

    folder: Path
    device: str
    pairs: int
    figures: dict[str, Any] = field(default_factory=dict)

    def precisions(self) -> str:
        kinds = list(dict.fromkeys(["fp32", "fp16", self._native]))
        for family, model in [("gpt2", self._gpt2()), ("llama", self._llama())]:
            runs = {each: self._train(model, f"train.precision={each}", "train.steps=20") for each in kinds}
            ends = self.figures[family] = {kind: _column(run, "loss")[-1] for kind, run in runs.items()}
            start = _column(runs["fp32"], "loss")[0]
            expect(max(ends.values()) < start - 0.3, f"{family} did not learn from {start}: {ends}")
            expect(max(ends.values()) - min(ends.values()) < 0.1, f"{family}'s precisions differ: {ends}")
        return f"GPT-2 and Llama learn alike in {', '.join(kinds)}"

    def chat(self) -> str:
        recipe = [*self._chat(), "train.steps=20"]
        run, reference = (
            self._train(*recipe),
            self._train(*recipe, "train.device=cpu", "train.precision=fp32"),
        )
        said = run.log.read_text()
        expect("warning" not in said, said)
        return f"packed conversations give the CPU's losses to {_expect_alike(run, reference, 0.03):.4f}"

    def overflow(self) -> str:
        run = self._train(
            self._gpt2(), "train.precision=fp16", "train.steps=12", "train.batch_size=1", "data.block_size=2"
        )
        skipped, scales = _column(run, "skipped"), _column(run, "loss_scale")
        expect(skipped[0] and scales[1] == scales[0] / 2, f"the first step should overflow: {scales}")
        expect(not all(skipped), "every step was skipped")
        return f"{sum(skipped)} of {len(skipped)} steps skipped; the scale fell to {scales[-1]:g}"

    def kills(self) -> str:
        (self.folder / "storm").mkdir()
        storm = kill_storm.weather(
            self.folder / "storm", 2, 0, "fp16", settings=[f"train.device={self.device}"]
        )
        expect(storm.same_weights and storm.same_batches, str(storm))
        return f"{storm.kills} kills, and the same weights, bit for bit"

    def saves(self) -> str:
        model = self._llama(
            **({} if self.device == "cpu" else {"hidden_size": 1024, "intermediate_size": 8192})
        )
        recipe = [model, "train.steps=6", "checkpoint.every=2", "train.deterministic=true", "eval.every=off"]
        runs = [self._train(*recipe, f"checkpoint.background={each}") for each in ("true", "false")]
        for step in (2, 4):
            one, other = (
                (CheckpointStore(run.checkpoints).path(step) / MANIFEST).read_text() for run in runs
            )
            expect(one == other, f"the checkpoints of step {step} differ")
        return "a save in the background holds what a blocking one does, bit for bit"

    def compiled(self) -> str:
        # A vocabulary of an odd size, and in fp16 a loss scale, go through the fused softmax.
        model = self._llama(vocab_size=1001)
        half = "fp32" if self.device == "cpu" else "fp16"
        lora = ["lora.rank=4", "train.activation_checkpointing=true"]
        worst = max(self._against_eager(model, *each) for each in ([f"train.precision={half}"], lora))
        return f"compiled steps give the plain path's losses to {worst:.4f}, also with LoRA and checkpointing"

    def compiled_chat(self) -> str:
        return f"compiled steps give the plain path's losses to {self._against_eager(*self._chat()):.4f}"

    def processes(self) -> str:
        if self.device == "cuda" and torch.cuda.device_count() < 2:
            raise SkippedError("it needs two GPUs")
        recipe = [self._llama(), "train.steps=8", "train.precision=fp32", "train.tf32=false"]
        strategies, alone = ["ddp", *(["fsdp"] if torch.__version__ >= "2.13" else [])], self._train(*recipe)
        for each in strategies:
            _expect_alike(self._train(*recipe, "train.processes=2", f"train.parallel={each}"), alone, 1e-3)
        return f"two processes take the steps of one, under {' and '.join(strategies)}"

    def memory(self) -> str:
        recipe = [*self._hungry(), "train.steps=2"]
        reference = self._train(*recipe, "train.micro_batch=8")
        with self._little_room():
            run = self._train(*recipe, "train.micro_batch=64")
        expect(shrunk := _shrinkings(run), "memory did not run out")
        _expect_alike(run, reference, 1e-4)
        return f"went on with {shrunk[-1]['settings']}, and the same losses"

    def neighbour(self) -> str:
        if self.device == "cpu":
            raise SkippedError("it needs a GPU")
        recipe, run = [*self._hungry(), "train.steps=4"], RunDirectory.at(self.folder / "crowded")
        recipe += ["train.schedule=constant", "train.warmup_steps=0"]
        reference = self._train(*recipe, "train.micro_batch=8")
        torch.cuda.empty_cache()
        holding = [sys.executable, "-c", _HOLD_MEMORY, str(_ROOM)]
        with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            expect(other.stdout and other.stdout.readline(), "the other program did not get its memory")
            self._train(*recipe, "train.micro_batch=64", f"run={run.path}", "train.steps=2")
        lmstream.resume(run.path, ["train.steps=4"])
        expect(shrunk := _shrinkings(run), "memory did not run out")
        expect(Journal(run).config.train.micro_batch == 64, f"it did not grow back: {Journal(run).entries}")
        _expect_alike(run, reference, 1e-3)
        return f"went on with {shrunk[-1]['settings']} beside another program, and grew back when that left"

    def fits_24gb(self) -> str:
        return self._fit("8b-24gb.yaml", 24)

    def fits_12gb(self) -> str:
        if not find_spec("bitsandbytes"):
            raise SkippedError("it needs bitsandbytes")
        return self._fit("8b-12gb.yaml", 12)

    def llama_speed(self) -> str:
        ratio, full_size = self._race("llama", LLAMA_1B, block=2048, batch=16, least_gigabytes=70)
        summary = self._describe_race(ratio, "a 1B Llama" if full_size else "a smaller Llama")
        if full_size and Device.choose(self.device, "bf16").datasheet_peak == 989e12:
            mfu = self.figures["lmstream"][DATASHEET_MFU]
            expect(ratio[SPEED] >= H100_SPEED and mfu >= H100_MFU, f"the target is missed: {summary}")
        return summary

    def compiling_gain(self) -> str:
        """The same race, with neither side compiled and with both."""
        if self.device == "cpu":
            raise SkippedError("it needs a GPU")
        self._race("llama", LLAMA_1B, 2048, 16, 70, others=[EAGER, COMPILED_TRAINER])
        sides = ["Trainer", COMPILED_TRAINER, EAGER, "lmstream"]
        return "tokens a second: " + "; ".join(f"{side} {self.figures[side][SPEED]:,.0f}" for side in sides)

    def gpt2_speed(self) -> str:
        ratio, full_size = self._race("gpt2", GPT2_LARGE, block=1024, batch=8, least_gigabytes=38)
        return self._describe_race(ratio, "GPT-2-large's size" if full_size else "a smaller GPT-2")

    def _fit(self, config: str, gigabytes: int) -> str:
        """Trains, saves, resumes and exports with a ready config, in as much memory as its card has."""
        device, shape = Device.choose(self.device, "auto"), LLAMA_8B
        settings = ["train.batch_size=2", "train.micro_batch=1", "eval.blocks=2", "sample.tokens=4"]
        if device.is_cpu:
            shape, settings = SMALL | GROUPED, [*settings, "data.block_size=128"]
        elif device.memory() < 0.95 * gigabytes * 10**9:
            raise SkippedError(f"it needs a GPU of {gigabytes} GB")
        else:
            room = min(gigabytes * 2**30, device.memory()) - _CONTEXT_BYTES
            torch.cuda.set_per_process_memory_fraction(room / device.memory())
        model = tiny.write_large_llama(self.folder / "llama", device.torch_device, **shape)
        device.empty_cache()
        (corpus := self.folder / "corpus.txt").write_text(tiny.prose(60_000))
        run = RunDirectory.at(self.folder / "run")
        settings += [f"run={run.path}", f"model.name={model}", f"data.train={corpus}", "log.every=1"]
        settings += [
            f"data.cache={self.folder / 'cache'}",
            f"train.device={self.device}",
            "train.processes=1",
        ]
        lmstream.train(lmstream.load_config(_CONFIGS / config, [*settings, "train.steps=3"]))
        shutil.rmtree(model)  # the run has its own copy, and the next export needs the space
        lmstream.resume(run.path, ["train.steps=5"])
        losses = _column(run, "loss")
        expect(None not in losses and losses[-1] < losses[0], f"it did not learn: {losses}")
        expect(not _shrinkings(run), f"memory ran out: {_shrinkings(run)}")
        self.figures[SPEED] = _column(run, "tokens_per_second")[-1]
        if device.is_cpu:
            return f"a small Llama trains, resumes and exports with {config}"
        peak = self.figures[MEMORY] = torch.cuda.max_memory_allocated() / 1e9
        return f"an 8B Llama trains in {peak:.1f} GB, at {self.figures[SPEED]:,.0f} tokens a second"

    def _race(
        self,
        family: str,
        shape: dict[str, Any],
        block: int,
        batch: int,
        least_gigabytes: int,
        others: Sequence[str] = (),
    ) -> tuple[dict[str, float], bool]:
        """The ratios to the Trainer, and whether the device had room for the Trainer at that size."""
        device, micro_batch, steps = Device.choose(self.device, "auto"), 4, 10
        if device.is_cpu:
            shape, block, batch, micro_batch = SMALL, 128, 2, 2
        elif not (full_size := device.memory() > least_gigabytes * 2**30):
            shape, block, micro_batch = shape | {"num_hidden_layers": 2, "vocab_size": 32_000}, 1024, 1
        with device.torch_device:  # random weights take a CPU long
            model = tiny.write_model(
                self.folder / family, family, torch.bfloat16, max_position_embeddings=block, **shape
            )
        device.empty_cache()
        data = speed.write_data(self.folder, str(model), (steps + 2) * batch, block)
        folder = str(self.folder / "race")
        recipe = Recipe(
            str(model), *data, folder, block, batch, micro_batch, device.precision, self.device, steps
        )
        rounds = speed.race(replace(recipe, finishes=False), self.pairs, others)
        self.figures.update(speed.medians(rounds), rounds=rounds, block=block, batch=batch)
        return speed.report(rounds, "lmstream"), not device.is_cpu and full_size

    def _describe_race(self, ratio: dict[str, float], what: str) -> str:
        ours = self.figures["lmstream"]
        mfu = f", {ours[DATASHEET_MFU]:.1%} MFU" if DATASHEET_MFU in ours else ""
        how = "compiled" if ours[COMPILED] else "eager"
        return (
            f"{what} in {self._native}, {how}: {ours[SPEED]:,.0f} tokens a second{mfu};"
            f" {ratio[SPEED]:.2f} times the eager Trainer's speed, in {ratio[MEMORY]:.2f} times its memory"
        )

    def _against_eager(self, *settings: str) -> float:
        recipe = [*settings, "train.steps=6", "train.micro_batch=4", "eval.every=off", "sample.every=off"]
        plain = self._train(*recipe, "train.compile=false", "train.fast_path=false")
        return _expect_alike(self._train(*recipe, "train.compile=true"), plain, 0.02)

    @property
    def _native(self) -> str:
        return Device.choose(self.device, "auto").precision

    def _gpt2(self) -> str:
        return f"model.name={tiny.write_model(self.folder / 'gpt2')}"

    def _llama(self, **shape: Any) -> str:
        return f"model.name={tiny.write_model(self.folder / 'llama', 'llama', **GROUPED | shape)}"

    def _chat(self) -> list[str]:
        model, path = tiny_tasks.write_chat_model(self.folder / "chat", **GROUPED), self.folder / "chat.jsonl"
        path.write_text(tiny_tasks.as_lines(tiny_tasks.conversations(600)))
        return ["task=chat", f"model.name={model}", f"data.train={path}", "data.block_size=128"]

    def _hungry(self) -> list[str]:
        """A batch whose activations take well over `_ROOM`."""
        shape: dict[str, Any] = {"hidden_size": 64, "num_hidden_layers": 8, "max_position_embeddings": 512}
        model = tiny.write_model(self.folder / "deep", **shape)
        exact = ["train.precision=fp32", "train.tf32=false", "eval.every=off", "sample.every=off"]
        return [f"model.name={model}", "data.block_size=512", "train.batch_size=64", *exact]

    def _train(self, *settings: str) -> RunDirectory:
        if not (corpus := self.folder / "corpus.txt").exists():
            corpus.write_text(tiny.prose(60_000))
        run = self.folder / f"run-{len(list(self.folder.glob('run-*')))}"
        usual = [f"run={run}", f"data.train={corpus}", f"data.cache={self.folder / 'cache'}"]
        usual += [f"train.device={self.device}", "train.processes=1", "data.block_size=32"]
        usual += ["train.lr=3e-3", "model.dropout=0", "log.every=1", "sample.tokens=4", "eval.blocks=8"]
        return RunDirectory.at(lmstream.train(lmstream.load_config(None, [*usual, *settings]))["run"])

    @contextmanager
    def _little_room(self) -> Iterator[None]:
        """The allocator itself refuses what goes beyond it."""
        limits = resource.getrlimit(resource.RLIMIT_DATA)
        if self.device == "cuda":
            torch.cuda.empty_cache()
            share = (torch.cuda.memory_reserved() + _ROOM) / torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(share)
        else:
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _ROOM, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, limits)


def _column(run: RunDirectory, name: str) -> list[Any]:
    return [record[name] for record in RecordFile(run.metrics).of_kind("train")]


def _shrinkings(run: RunDirectory) -> list[dict[str, Any]]:
    return [entry for entry in Journal(run).entries if entry["kind"] == "out of memory"]


def _expect_alike(run: RunDirectory, reference: RunDirectory, tolerance: float) -> float:
    """Returns the largest difference in loss. AdamW hides a gradient's size, so that is compared too."""
    losses, expected = _column(run, "loss"), _column(reference, "loss")
    worst = max(abs(one - other) for one, other in zip(losses, expected, strict=True))
    expect(worst < tolerance, f"the losses are {losses}, and should be {expected}")
    norm, wanted = (next(filter(None, _column(each, "grad_norm"))) for each in (run, reference))
    expect(abs(norm / wanted - 1) < 0.02, f"the first gradient's norm is {norm}, and should be {wanted}")
    return float(worst)


if __name__ == "__main__":
    checks = Checks(Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
    try:
        result = {"outcome": "ok", "summary": getattr(checks, sys.argv[1])(), "figures": checks.figures}
    except CheckFailedError as failure:
        result = {"outcome": "failed", "summary": str(failure)[-4000:], "figures": checks.figures}
    except SkippedError as reason:
        result = {"outcome": "skipped", "summary": str(reason)}
    (checks.folder / "result.json").write_text(json.dumps(result))
