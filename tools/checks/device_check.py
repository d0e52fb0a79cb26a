"""Runs the checks of device_checks.py on a CUDA GPU, with no downloads, and writes one JSON report.

Usage: tools/gpu_check [--only NAME ...] [--device cuda] [--pairs 1] [--report gpu-report.json]

Each check has a process of its own, so one that fails, hangs or breaks CUDA does not stop the others.
`--device cpu` tries them with small models. It says nothing about a GPU.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

SIDE_BY_SIDE = [
    "compiled",
    "compiled_chat",
    "kills",
    "processes",
    "precisions",
    "chat",
    "overflow",
    "saves",
]
# They fill the GPU, or time it.
ALONE = ["memory", "neighbour", "fits_24gb", "fits_12gb", "llama_speed", "gpt2_speed"]
ON_REQUEST = ["compiling_gain"]  # a long measurement with no target

_LIMIT_SECONDS = 1800
_CORES_A_CHECK = 2
_stopping = threading.Event()
_DESCRIBE = """
import sys
from lmstream.device.device import Device
print(Device.choose(sys.argv[1], "auto").hardware)
"""


def run_check(name: str, device: str, pairs: int) -> dict[str, Any]:
    started = time.monotonic()
    threads = {"OMP_NUM_THREADS": str(_CORES_A_CHECK)} if name in SIDE_BY_SIDE else {}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output.txt").open("w+") as output:
        command = [sys.executable, "-m", "tools.checks.device_checks", name, folder, device, str(pairs)]
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=threads | dict(os.environ), start_new_session=True
        )
        try:
            while (code := process.poll()) is None and time.monotonic() < started + _LIMIT_SECONDS:
                if _stopping.wait(0.1):
                    break
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        if code == 0:
            result: dict[str, Any] = json.loads(Path(folder, "result.json").read_text())
        else:
            output.seek(0)
            unfinished = "it was stopped" if _stopping.is_set() else "it did not end in time"
            summary = unfinished if code is None else f"it exited {code}"
            result = {"outcome": "failed", "summary": summary, "output": output.read()[-4000:]}
    result["seconds"] = round(time.monotonic() - started, 1)
    line = f"{name} ({result['seconds']:.0f}s) {result['outcome']}: {result['summary']}"
    print(f"{line}\n{result.get('output', '')}".strip(), flush=True)
    return result


def main() -> int:
    names = [*SIDE_BY_SIDE, *ALONE]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    every = [*names, *ON_REQUEST]
    parser.add_argument(
        "--only", nargs="+", choices=every, default=names, metavar="NAME", help=" ".join(every)
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--pairs", type=int, default=1, help="of runs against the Trainer")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    options = parser.parse_args()
    # In another process too: this one must hold none of the GPU's memory.
    found = subprocess.run([sys.executable, "-c", _DESCRIBE, options.device], capture_output=True, text=True)
    if found.returncode:
        cause = "\n".join(found.stderr.splitlines()[-2:])
        parser.error(f"cannot use {options.device}; --device cpu tries the checks\n{cause}")
    versions = {"python": platform.python_version()} | {
        each: version(each) for each in ("torch", "transformers")
    }
    checks: dict[str, dict[str, Any]] = {}
    report = {"device": options.device, "hardware": found.stdout.strip(), **versions, "checks": checks}
    print(", ".join([found.stdout.strip(), *map(" ".join, versions.items())]), flush=True)
    check = partial(run_check, device=options.device, pairs=options.pairs)
    for each in (signal.SIGINT, signal.SIGTERM):  # the checks are in sessions of their own, and hear neither
        signal.signal(each, lambda *_: _stopping.set())
    side_by_side = max(1, (os.cpu_count() or 1) // _CORES_A_CHECK)
    for group, at_once in [(SIDE_BY_SIDE, side_by_side), ([*ALONE, *ON_REQUEST], 1)]:
        with ThreadPoolExecutor(at_once) as pool:
            running = {pool.submit(check, name): name for name in group if name in options.only}
            for done in as_completed(running):
                checks[running[done]] = done.result()
                options.report.write_text(json.dumps(report, indent=2) + "\n")
    failed = [name for name, result in checks.items() if result["outcome"] == "failed"]
    print(
        f"{'FAILED: ' + ', '.join(failed) if failed else 'no check failed'}; see {options.report.absolute()}"
    )
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
