"""Starts the small runs of the checks, and compares their records."""

import json
import os
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import lmstream
from lmstream.base.run_directory import RunDirectory
from lmstream.engine.device.device import Device
from lmstream.run.events import OutOfMemory
from lmstream.run.journal import Journal
from lmstream.run.records import Record, RecordFile
from lmstream.run.request import Callback
from tools import tiny, tiny_tasks
from tools.checks.gpu.check import Machine, Trial, expect

ON_CPU = ("train.device=cpu", "train.precision=fp32")

_H100_PEAK = 989e12  # and an H200's
_RECORDS = {"chat": tiny_tasks.conversations, "classify": tiny_tasks.reviews, "qa": tiny_tasks.questions}
_BLOCK_SIZES = {"chat": 128, "qa": 64}


def describe_machine(name: str, small: bool, start_method: str) -> Machine:
    device = Device.choose(name, "auto")
    torch.zeros(1, device=device.torch_device)
    return Machine(
        device=name,
        hardware=device.hardware,
        gigabytes=round(device.memory() / 1e9, 1),
        half="bf16" if device.is_cpu else device.precision,
        devices=torch.cuda.device_count(),
        small=small,
        has_targets=not small and device.datasheet_peak == _H100_PEAK,
        start_method=start_method,
    )


def write_corpus(trial: Trial, task: str = "causal") -> list[str]:
    """Returns the settings that train on it."""
    if task in _RECORDS:
        path = trial.folder / f"{task}.jsonl"
        path.write_text(tiny_tasks.as_lines(_RECORDS[task](400)))
    else:
        path = trial.folder / "corpus.txt"
        path.write_text(tiny.prose(30_000))
    return [f"task={task}", f"data.train={path}", f"data.block_size={_BLOCK_SIZES.get(task, 32)}"]


def settings_of(trial: Trial, name: str) -> list[str]:
    """The settings that keep the run of this name in the check's folder, and on its device."""
    return [
        f"run={trial.folder / name}",
        f"data.cache={trial.folder / 'cache'}",
        f"train.device={trial.machine.device}",
        "train.processes=1",
        "log.every=1",
        "sample.tokens=4",
    ]


def train(trial: Trial, name: str, *settings: str, callbacks: Sequence[Callback] = ()) -> RunDirectory:
    """Starts the run of this name, or resumes it."""
    usual = [*settings_of(trial, name), "train.lr=3e-3", "eval.blocks=8"]
    lmstream.train(lmstream.load_config(None, [*usual, *settings]), callbacks=callbacks)
    return RunDirectory.at(trial.folder / name)


def train_until_killed(
    trial: Trial, name: str, step: int, *settings: str, callbacks: Sequence[Callback] = ()
) -> None:
    child = trial.start(
        partial(train, trial, name, *settings, callbacks=[*callbacks, partial(_kill_at, step)])
    )
    child.process.join()
    if child.process.exitcode != -signal.SIGKILL:
        child.result()
        expect(False, f"the run ended before it could be killed at step {step}")


def _kill_at(step: int, record: Record) -> None:
    if record["step"] >= step:
        os.kill(os.getpid(), signal.SIGKILL)


def column(run: RunDirectory, name: str) -> list[Any]:
    return [record[name] for record in RecordFile(run.metrics).of_kind("train")]


def shrinkings(run: RunDirectory) -> list[Any]:
    return [event.settings for event in Journal(run).events() if isinstance(event, OutOfMemory)]


def warnings_of(run: RunDirectory) -> list[str]:
    lines = run.log.read_text().splitlines()
    return list(dict.fromkeys(line.partition("warning: ")[2] for line in lines if "warning: " in line))


def expect_alike(
    trial: Trial, run: RunDirectory, reference: RunDirectory, tolerance: float, norm_tolerance: float = 0.02
) -> float:
    """Returns the largest difference in loss. AdamW hides a gradient's size, so that is compared too."""
    for each in (run, reference):
        trial.record(f"losses of {each.path.name}", json.dumps(column(each, "loss")))
    expect(column(run, "batch") == column(reference, "batch"), "the batches differ")
    losses = column(run, "loss")
    expected = column(reference, "loss")
    expect(None not in losses + expected, f"a loss is not finite: {losses}, against {expected}")
    worst = max(abs(one - other) for one, other in zip(losses, expected, strict=True))
    expect(worst < tolerance, f"the losses are up to {worst:.4f} off, and {tolerance} is allowed")
    norm, wanted = (next(filter(None, column(each, "grad_norm"))) for each in (run, reference))
    expect(
        abs(norm / wanted - 1) < norm_tolerance,
        f"the first gradient's norm is {norm}, and should be {wanted}",
    )
    return float(worst)


def model_folder(trial: Trial) -> Path:
    return trial.folder / "model"
