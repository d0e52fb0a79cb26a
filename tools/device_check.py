"""Trains, overflows, kills, runs out of memory and races the Trainer on a CUDA GPU, with no downloads.

Usage: tools/gpu_check [--only NAME ...] [--device cuda]

`--device cpu` rehearses the same checks with a small model. It says nothing about a GPU.
"""

import argparse
import resource
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools import speed_benchmark  # first: it notes the environment as the user left it

# isort: split
import psutil
import torch

import lmstream
from lmstream.cluster.device import Device
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.records import RecordFile
from tools import kill_storm, tiny
from tools.contenders import Recipe

GPT2_LARGE = {"hidden_size": 1280, "num_hidden_layers": 36, "num_attention_heads": 20, "vocab_size": 50257}
SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 2000}
_LEAST_GIGABYTES = 24  # for the Trainer, with AdamW, at GPT-2-large's size
_ROOM = 500 * 10**6


class CheckFailedError(Exception):
    pass


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailedError(otherwise)


@dataclass(frozen=True)
class Checks:
    folder: Path
    device: str

    def precisions(self) -> str:
        native = Device.choose(self.device, "auto").precision
        kinds = ["fp32", "fp16", *(["bf16"] if native == "bf16" else [])]
        losses = {
            each: self._column(self._train(each, f"train.precision={each}", "train.steps=20"), "loss")
            for each in kinds
        }
        for kind, each in losses.items():
            expect(each[-1] < each[0] - 0.3, f"{kind} did not learn: {each}")
            expect(abs(each[-1] - losses["fp32"][-1]) < 0.1, f"{kind} ends far from fp32: {losses}")
        return ", ".join(f"{kind} ends at {each[-1]:.3f}" for kind, each in losses.items())

    def overflow(self) -> str:
        run = self._train(
            "overflow", "train.precision=fp16", "train.steps=12", "train.batch_size=1", "data.block_size=2"
        )
        skipped, scales = self._column(run, "skipped"), self._column(run, "loss_scale")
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

    def memory(self) -> str:
        shape: dict[str, Any] = {"hidden_size": 64, "num_hidden_layers": 8, "max_position_embeddings": 512}
        recipe = [
            f"model.name={tiny.write_model(self.folder / 'deep', **shape)}",
            "data.block_size=512",
            "train.steps=2",
        ]
        recipe += ["train.batch_size=64", "train.precision=fp32", "train.tf32=false", "eval.every=off"]
        expected = self._column(self._train("roomy", *recipe, "train.micro_batch=8"), "loss")
        with self._little_room():
            run = self._train("cramped", *recipe, "train.micro_batch=64")
        shrunk = [each["settings"] for each in Journal(run).entries if each["kind"] == "out of memory"]
        expect(shrunk, "memory did not run out")
        losses = self._column(run, "loss")
        expect(
            max(abs(one - other) for one, other in zip(losses, expected, strict=True)) < 1e-4,
            f"{losses} against {expected}",
        )
        return f"went on with {shrunk[-1]}, and the same losses"

    def benchmark(self) -> str:
        device = Device.choose(self.device, "auto")
        large = not device.is_cpu and device.memory() > (_LEAST_GIGABYTES - 2) * 2**30
        shape: dict[str, Any] = (
            GPT2_LARGE if large else SMALL if device.is_cpu else GPT2_LARGE | {"num_hidden_layers": 6}
        )
        block, batch = (128, 2) if device.is_cpu else (1024, 4)
        model = str(
            tiny.write_model(
                self.folder / "large", dtype=torch.float16, max_position_embeddings=block, **shape
            )
        )
        data, micro_batch = (
            speed_benchmark.write_data(self.folder, model, 12 * batch, block),
            batch if device.memory() > 38 * 2**30 else 1,
        )
        recipe = Recipe(
            model,
            *data,
            str(self.folder / "race"),
            block,
            batch,
            micro_batch,
            device.precision,
            self.device,
            10,
        )
        ratios = speed_benchmark.compare(recipe, pairs=1, resuming=False)
        speed, memory = ratios[speed_benchmark.SPEED], ratios[speed_benchmark.MEMORY]
        size = "GPT-2-large's size" if large else f"a smaller size, for want of a {_LEAST_GIGABYTES} GB GPU"
        return (
            f"{speed:.2f} times the Trainer's speed, in {memory:.2f}"
            f" times its memory, in {device.precision}, at {size}; one pair"
        )

    def _train(self, name: str, *settings: str) -> RunDirectory:
        usual = [
            f"run={self.folder / name}",
            f"model.name={self.folder / 'tiny'}",
            f"data.train={self.folder / 'corpus.txt'}",
        ]
        usual += [
            f"data.cache={self.folder / 'cache'}",
            f"train.device={self.device}",
            "train.processes=1",
            "data.block_size=32",
        ]
        usual += ["train.lr=3e-3", "model.dropout=0", "log.every=1", "sample.tokens=4", "eval.blocks=8"]
        with (self.folder / "output.txt").open("a") as output, redirect_stdout(output):
            return RunDirectory.at(lmstream.train(lmstream.load_config(None, [*usual, *settings]))["run"])

    def _column(self, run: RunDirectory, name: str) -> list[Any]:
        return [record[name] for record in RecordFile(run.metrics).of_kind("train")]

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
            if self.device == "cuda":
                torch.cuda.set_per_process_memory_fraction(1.0)
                torch.cuda.empty_cache()


def main() -> int:
    names = ["precisions", "overflow", "kills", "memory", "benchmark"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    options, failed = parser.parse_args(), 0
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA GPU; --device cpu rehearses the checks")
    print(f"{Device.choose(options.device, 'auto').hardware}, {options.device}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_model(Path(folder, "tiny"))
        Path(folder, "corpus.txt").write_text(tiny.prose(60_000))
        for name in options.only:
            started = time.monotonic()
            try:
                outcome = f"ok: {getattr(Checks(Path(folder), options.device), name)()}"
            except Exception:  # the other checks still have something to tell
                outcome, failed = f"FAILED\n{traceback.format_exc()}", failed + 1
            print(f"{name} ({time.monotonic() - started:.0f}s) {outcome}", flush=True)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
