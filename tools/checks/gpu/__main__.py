"""Checks lmstream on this machine's CUDA GPU, with no downloads, and writes a JSON report.

It has three parts, each of which ends within 8 minutes. docs/reference/gpu-check.md describes the checks.
"""

import argparse
import gc
import os
import platform
import signal
import sys
import tempfile
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

from lmstream.base import disk
from lmstream.base.imports import gc_paused, import_peft
from tools.checks.gpu.check import Check, Machine
from tools.checks.gpu.child import CheckFailedError, Child
from tools.checks.gpu.runner import PART_SECONDS, Report, Result, run_part

PARTS = ("correctness", "speed", "recipes")

_PACKAGES = ("torch", "triton", "transformers", "accelerate", "peft", "bitsandbytes", "fla-core")
# Not peft and no hybrid: they import bitsandbytes and flash-linear-attention, which start CUDA.
_PRELOADED = (
    "lmstream.cli.commands.train",
    "lmstream.training.run",
    "transformers.models.llama.modeling_llama",
    "torch._dynamo",
    "tensorboard.summary.writer.event_file_writer",
)
_CPU_TIME_FACTOR = 10


def main() -> int:
    started = time.monotonic()
    parser = _parser()
    options = parser.parse_args()
    if unknown := [each for each in options.parts if each not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if options.report.is_dir() or not disk.can_write(options.report.absolute().parent):
        parser.error(f"cannot write --report {options.report}")
    parts = _load_parts(options.parts or PARTS, options.device)
    names = [check.name for checks in parts for check in checks]
    for pattern in options.only:
        if not any(fnmatchcase(name, pattern) for name in names):
            parser.error(f"--only {pattern} matches none of {', '.join(names)}")
    parts = [
        [each for each in checks if any(map(partial(fnmatchcase, each.name), options.only))]
        for checks in parts
    ]
    try:
        machine = _find_machine(options.device, small=options.small or options.device == "cpu")
    except CheckFailedError as error:
        parser.error(f"cannot use {options.device}; --device cpu tries the checks\n{error.summary}")
    report = Report(options.report, machine, _versions())
    report.checks.update({check.name: Result() for checks in parts for check in checks})
    report.path.parent.mkdir(parents=True, exist_ok=True)
    report.write()
    print(", ".join([machine.hardware, *(f"{name} {each}" for name, each in report.versions.items())]))
    factor = options.time_factor or (1 if machine.is_gpu else _CPU_TIME_FACTOR)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        for checks in parts:
            run_part(checks, report, started + PART_SECONDS * factor, options.jobs, factor)
            started = time.monotonic()
    print(f"{len(report.names('ok'))} ok; see {report.path.absolute()}")
    for outcome in ("skipped", "not run", "failed"):
        if names := report.names(outcome):
            print(f"{outcome}: {' '.join(names)}")
    return int(any(each.outcome not in ("ok", "skipped") for each in report.checks.values()))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tools/gpu_check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; left out: all three")
    add("--only", nargs="+", default=["*"], metavar="NAME", help="the checks to run; * matches anything")
    add("--report", type=Path, default=Path("gpu-report.json"), help="is written again after every check")
    add("--device", default="cuda", choices=["cuda", "cpu"], help="cpu says nothing about a GPU")
    add("--small", action="store_true", help="tiny models and no targets, as on a CPU")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="the most checks that run at once")
    add("--time-factor", type=float, help=f"multiplies the time limits; 1, or {_CPU_TIME_FACTOR} on a CPU")
    return parser


def _load_parts(names: tuple[str, ...], device: str) -> list[list[Check]]:
    """Also imports what most checks need, so that their processes begin with it."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # `is_available` then does not start CUDA
    with gc_paused():
        if device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            import_peft()
        for name in _PRELOADED:
            import_module(name)
        parts = [import_module(f"tools.checks.gpu.{name}").CHECKS for name in dict.fromkeys(names)]
        # transformers builds this table at its first load, which takes longer than a tiny run's steps.
        import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    gc.freeze()
    return parts


def _find_machine(device: str, small: bool) -> Machine:
    """Asks in a child, as this process must not start CUDA. If an import has, no fork can use the GPU."""
    from tools.checks.gpu.runs import describe_machine

    with tempfile.TemporaryDirectory() as folder:
        with suppress(CheckFailedError):
            return Child(partial(describe_machine, device, small, "fork"), Path(folder), "fork").result()
        return Child(partial(describe_machine, device, small, "spawn"), Path(folder), "spawn").result()


def _versions() -> dict[str, str | None]:
    found = {name: next(iter(distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version()} | {
        name: each.version if each else None for name, each in found.items()
    }


if __name__ == "__main__":
    sys.exit(main())
