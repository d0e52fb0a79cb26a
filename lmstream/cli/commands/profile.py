"""`profile`: writes a torch profiler trace of a few steps. It does not create a run."""

import os
import time
from pathlib import Path
from typing import Any

import torch

from lmstream import __version__
from lmstream.base import atomic, disk, phrases
from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.data.files.not_text import mark_as_output
from lmstream.engine.model.flops import measure_peak_flops
from lmstream.run.console import Console
from lmstream.run.describe import table
from lmstream.run.events import Start
from lmstream.run.journal import Journal
from lmstream.training.loop.optimizer import Optimizer
from lmstream.training.loop.state import TrainState
from lmstream.training.loop.trainer import compute_gradients, optimizer_step
from lmstream.training.start.dry_run import dry_run

_OPERATIONS_SHOWN = 12
_MARK = "lmstream_version"


def profile(config: Config, console: Console, steps: int, to: Path) -> dict[str, Any]:
    to = to.expanduser().absolute()
    if to.is_dir() or not to.parent.is_dir() or not disk.can_write(to.parent):
        raise InputError(
            f"cannot write the trace to {to}", "give --to a file in a folder that you may write to"
        )
    if to.exists() and not _is_earlier_trace(to):
        raise InputError(f"{to} exists, and is not an earlier trace", "give --to another name")
    with dry_run(config, console) as (preflight, loader):
        engine, device, settings = preflight.engine, preflight.engine.device, preflight.config.train
        journal = Journal.in_memory()
        journal.append(Start(step=0, settings=dotted.settings_of(preflight.config)))
        optimizer = Optimizer(engine, settings)
        state = TrainState(journal, plan=0)

        def step() -> None:
            with torch.profiler.record_function("data"):
                batch = loader.batch_at(state.next_position, settings.batch_size)
            with torch.profiler.record_function("forward and backward"):
                result = compute_gradients(engine, optimizer, state, batch, console.progress)
            with torch.profiler.record_function("update"):
                state.advance(batch, optimizer_step(engine, optimizer, state, batch, [result]))

        with device.raising_on_oom(), device.explaining_oom("a step", "lower train.micro_batch"):
            optimizer.allocate_state()
            step()  # warm up: the first step is slower than the rest
            tokens, flops = state.progress.tokens, engine.flops
            with torch.profiler.profile() as profiler:
                profiler.add_metadata(_MARK, __version__)
                started = time.monotonic()
                for _ in range(steps):
                    step()
                device.synchronize()
                seconds = time.monotonic() - started
    with atomic.new_file(to) as temporary:
        profiler.export_chrome_trace(str(temporary))
    mark_as_output(to)
    operations = _time_shares(profiler.key_averages(), device.torch_device.type == "cuda")
    peak = device.datasheet_peak
    with engine.cpu_kernels.in_use():
        matrix_peak = measure_peak_flops(device)
    report = {
        "trace": str(to),
        "steps": steps,
        "tokens_per_second": (state.progress.tokens - tokens) / seconds,
        "mfu": (engine.flops - flops) / seconds / matrix_peak,
        "datasheet_mfu": peak and (engine.flops - flops) / seconds / peak,
        "operations": operations,
    }
    if operations:
        console.info(table(*((f"{share:.1%}", name) for name, share in operations.items())))
    else:
        console.warn("the trace has no GPU kernels: torch's profiler needs CUPTI, and the right to use it")
    speed = f"{report['tokens_per_second']:,.0f} tokens/s, {report['mfu']:.0%} of the matrix peak"
    console.info(f"{phrases.count(steps, 'step')} at {speed}; open {to} in Perfetto or chrome://tracing")
    return report


def _is_earlier_trace(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        header, has_events, _ = file.read(1 << 20).partition(b'"traceEvents"')
    return bool(has_events) and f'"{_MARK}"'.encode() in header


def _time_shares(events: Any, on_gpu: bool) -> dict[str, float]:
    """Returns the share of the time that each of the costliest operations took."""
    if on_gpu:  # count only kernels, because operators and named ranges repeat their kernels' time
        events = [each for each in events if each.device_type.name == "CUDA" and not each.is_user_annotation]
    times = {each.key: each.self_device_time_total if on_gpu else each.self_cpu_time_total for each in events}
    longest = sorted(times, key=times.__getitem__, reverse=True)[:_OPERATIONS_SHOWN]
    return {name: times[name] / sum(times.values()) for name in longest}
