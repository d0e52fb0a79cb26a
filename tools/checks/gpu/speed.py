"""The second part: how fast lmstream trains and decodes, beside the Trainer and plain `transformers`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers

import lmstream
from lmstream.engine.build import model_spec_for
from lmstream.engine.device.device import DTYPES, Device
from lmstream.engine.tasks.build import build_task
from lmstream.training.evaluation.standalone import load_engine
from tools.checks.gpu.check import Check, Trial, expect
from tools.checks.gpu.child import SkippedError
from tools.checks.gpu.models import EXPERTS, HYBRID, LLAMA_1B, LLAMA_8B, LLAMA_8B_SLICE
from tools.checks.gpu.race import COMPILED_TRAINER, OURS, OURS_CHAT, TRAINER, Race, Standings, run_race
from tools.checks.gpu.runs import model_folder

_DECODED_ROWS, _DECODED_TOKENS = 8, 64


@dataclass(frozen=True)
class Targets:
    """The least figures that pass on an H100 or H200."""

    tokens_per_second: float = 0
    mfu: float = 0
    times_trainer: float = 0  # of the faster of the two Trainers
    chat_share: float = 0  # of causal's tokens a second


def race(trial: Trial, entry: Race, targets: Targets) -> str:
    standings = run_race(trial, entry)
    summary = describe(standings)
    if COMPILED_TRAINER in standings.failures:  # it cannot compile every model, but one peer must have run
        standings.speed(TRAINER)
    if trial.machine.has_targets and (missed := missed_targets(standings, targets)):
        expect(False, f"missed {' and '.join(missed)}: {summary}")
    return summary


def describe(standings: Standings) -> str:
    """Raises CheckFailedError if lmstream failed. A Trainer that failed is only named."""
    ours = standings.speed(OURS)
    timing = standings.timings[OURS]
    parts = [f"{ours:,.0f} tokens a second, {'compiled' if timing.compiled else 'eager'}"]
    if timing.mfu:
        parts.append(f"{timing.mfu:.1%} MFU")
    if OURS_CHAT in {*standings.timings, *standings.failures}:
        parts.append(f"chat at {standings.speed(OURS_CHAT) / ours:.0%} of that")
    for name, words in [(TRAINER, "the eager Trainer"), (COMPILED_TRAINER, "the compiled Trainer")]:
        if name in standings.timings:
            parts.append(f"{ours / standings.speed(name):.2f} times {words}")
        elif name in standings.failures:
            parts.append(f"{words} failed")
    return "; ".join([*parts, *timing.warnings])


def missed_targets(standings: Standings, targets: Targets) -> list[str]:
    ours = standings.speed(OURS)
    missed = []
    if ours < targets.tokens_per_second:
        missed.append(f"{targets.tokens_per_second:,.0f} tokens a second")
    if (standings.timings[OURS].mfu or 0) < targets.mfu:
        missed.append(f"{targets.mfu:.0%} MFU")
    if targets.chat_share and standings.speed(OURS_CHAT) < targets.chat_share * ours:
        missed.append(f"chat at {targets.chat_share:.0%}")
    if targets.times_trainer:
        peers = [standings.timings.get(name) for name in (TRAINER, COMPILED_TRAINER)]
        if not all(peer and ours >= targets.times_trainer * peer.tokens_per_second for peer in peers):
            missed.append(f"{targets.times_trainer} times both Trainers")
    return missed


def decoding(trial: Trial) -> str:
    """A kernel that is planned anew for each length is slow only the first time, so both are timed."""
    machine = trial.machine
    if machine.half != "bf16":
        raise SkippedError("it needs a GPU with bf16")
    model = trial.in_child(partial(LLAMA_1B.sized_for(machine).write, model_folder(trial), machine.device))
    speeds = {}
    for name, load in [(OURS, _lmstream_decoder), ("transformers", _plain_decoder)]:
        speeds[name] = trial.in_child(partial(_time_decoding, load, model, machine.device))
        trial.record(name, dict(zip(("tokens a second", "the second time"), speeds[name], strict=True)))
    first, second = speeds[OURS]
    summary = (
        f"{first:,.0f} tokens a second, and {second:,.0f} the second time;"
        f" {first / speeds['transformers'][0]:.2f} times plain transformers"
    )
    expect(not machine.has_targets or first > second / 2, f"new lengths are slow: {summary}")
    return summary


Decoder = Callable[[int], list[list[int]]]  # returns rows of so many ids


def _time_decoding(load: Callable[[Path, str], Decoder], model: Path, device: str) -> tuple[float, float]:
    decode = load(model, device)
    decode(4)

    def speed() -> float:
        started = time.perf_counter()
        tokens = sum(len(row) - 1 for row in decode(_DECODED_TOKENS))
        return round(tokens / (time.perf_counter() - started), 1)

    return speed(), speed()


def _lmstream_decoder(model: Path, device: str) -> Decoder:
    settings = {"model.name": str(model), "data.train": str(model), "train.weights": "bf16"}
    config = lmstream.load_config(None, settings)
    engine = load_engine(
        build_task(config, model_spec_for(config)), Device.choose(device, "bf16"), config, print
    )
    return lambda length: engine.write_freely(_DECODED_ROWS, length, 0, lambda _: None)


def _plain_decoder(folder: Path, device: str) -> Decoder:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES["bf16"], use_kernels=False)
    model.to(device)
    first = torch.ones(_DECODED_ROWS, 1, dtype=torch.long, device=device)
    options = {
        "attention_mask": first,
        "do_sample": True,
        "top_k": 0,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    return lambda length: model.generate(first, max_new_tokens=length - 1, **options).tolist()


def _race(name: str, entry: Race, seconds: float, gigabytes: float, targets: Targets | None = None) -> Check:
    function = partial(race, entry=entry, targets=targets or Targets())
    return Check(name, function, seconds, gigabytes, alone=not entry.together)


def _all_with(micro_batch: int) -> dict[str, int | None]:
    return dict.fromkeys((OURS, TRAINER, COMPILED_TRAINER), micro_batch)


# Each Trainer has the largest micro-batch that 80 GB is calculated to hold.
_LLAMA_1B = Race(LLAMA_1B, "full", 2048, 16, {OURS: None, OURS_CHAT: None, TRAINER: 4, COMPILED_TRAINER: 8})
# Compiling all 32 layers would take the Trainer minutes, so `lora` compares with it on two of them.
_LORA_8B = Race(LLAMA_8B, "lora", 4096, 4, {OURS: None})

CHECKS = [
    _race("llama_1b", _LLAMA_1B, 240, 75, Targets(mfu=0.5, times_trainer=1.3, chat_share=0.9)),
    _race("lora_8b", _LORA_8B, 180, 75, Targets(tokens_per_second=14_000)),
    Check("decoding", decoding, 70, gigabytes=5, alone=True),
    _race("hybrid", Race(HYBRID, "full", 2048, 16, _all_with(2) | {OURS_CHAT: 2}, together=True), 300, 20),
    _race("experts", Race(EXPERTS, "full", 2048, 16, _all_with(2), together=True), 300, 22),
    _race("lora", Race(LLAMA_8B_SLICE, "lora", 4096, 8, _all_with(1), together=True), 300, 18),
    _race("4_bits", Race(LLAMA_8B_SLICE, "nf4", 4096, 8, _all_with(1), together=True), 300, 18),
]
