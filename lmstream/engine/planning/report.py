"""Shows a plan as a table, as JSON fields, and below the error of a run that does not fit."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.engine.memory import OTHER_HOST_BYTES
from lmstream.engine.planning.activations import ROUGH_VALUES
from lmstream.engine.planning.cost import describe_cost
from lmstream.engine.planning.forecast import BUS_BANDWIDTH, HOST_BANDWIDTH, UTILIZATION, Forecast
from lmstream.engine.planning.length import BYTES_A_TOKEN
from lmstream.engine.planning.recipes import Plan, Recipe, make_plan
from lmstream.engine.planning.target import Target

_HEADINGS = ("recipe", "memory", "fits", "main memory", "disk", "tokens/s", "time", "cost", "with")


def append_plan(error: InputError, config: Config, processes: int) -> None:
    """Adds the plan for this machine's device to the error's message. It runs no collective."""
    with suppress(Exception):  # whatever stops the planner, the error matters more
        plan = make_plan(config, Target.in_use(config.train.device, processes), list_corpus=True)
        error.args = (f"{error}\n\n{describe_plan(plan)}",)


def plan_fields(plan: Plan) -> dict[str, Any]:
    """The fields of `check --gpu --json`. Those of a forecast are for the settings as given."""
    target = plan.target
    return asdict(plan.given) | {
        "device": target.card.name,
        "gpus": target.count,
        "device_bytes": target.card.memory,
        "price": target.price,
        "margin_bytes": target.margin_bytes,
        "parameters": plan.parameters,
        "block_size": plan.block_size,
        "tokens": plan.tokens,
        "best": plan.best and plan.best.name,
        "recipes": [
            {"name": each.name, "settings": each.settings, "obstacle": each.obstacle, **asdict(each.forecast)}
            for each in plan.recipes
        ],
    }


def describe_plan(plan: Plan) -> str:
    target, card = plan.target, plan.target.card
    devices = f"{target.count} x {card.name}"
    size = "" if card.speed_of else f" ({phrases.size(card.memory)}{' each' * (target.count > 1)})"
    title = (
        f"{plan.config.model.name}, {plan.parameters:,} parameters,"
        f" in blocks of {plan.block_size:,} tokens, on {devices}{size}"
    )
    rows = [_row(each) for each in [Recipe("as given", {}, plan.given), *plan.recipes]]
    return "\n".join([title, "", *_columns(rows), "", *_advice(plan), "", *_assumptions(plan)])


def _row(recipe: Recipe) -> tuple[str, ...]:
    forecast = recipe.forecast
    speed, seconds = forecast.tokens_per_second, forecast.seconds
    return (
        recipe.name,
        phrases.size(forecast.memory_bytes),
        "yes" if forecast.fits else "no",
        phrases.size(forecast.host_bytes) if forecast.host_bytes else "",
        phrases.size(forecast.run_bytes),
        f"{float(f'{speed:.2g}'):,.0f}" if speed else "",
        phrases.duration(seconds) if seconds else "",
        "" if forecast.cost is None else describe_cost(forecast.cost),
        recipe.obstacle or _describe_form(forecast),
    )


def _describe_form(forecast: Forecast) -> str:
    parts = [
        forecast.parallel,
        forecast.micro_batch > 1 and f"{forecast.micro_batch} blocks at a time",
        "offloaded activations"
        if "activations" in forecast.offload
        else forecast.activation_checkpointing and "activation checkpointing",
        forecast.tile and f"tiles of {forecast.tile:,} tokens",
    ]
    return ", ".join(each for each in parts if each)


def _columns(rows: list[tuple[str, ...]]) -> list[str]:
    """Aligns the rows under their headings, and leaves out columns that are empty."""
    columns = [column for column in zip(_HEADINGS, *rows, strict=True) if any(column[1:])]
    aligned = [
        [
            f"{cell:{'<' if column[0] in ('recipe', 'with') else '>'}{max(map(len, column))}}"
            for cell in column
        ]
        for column in columns
    ]
    return ["  ".join(row).rstrip() for row in zip(*aligned, strict=True)]


def _advice(plan: Plan) -> Iterator[str]:
    if plan.given.fits:
        yield "The settings fit as given."
    if not (best := plan.best):
        yield "No recipe fits: choose a smaller model.name or data.block_size, more memory, or more GPUs."
        return
    yield f"The best recipe that fits is {best.name}. To use it, add these settings to a new run:"
    yield _as_arguments(best)
    if best.forecast.host_bytes:
        yield f"It takes {phrases.size(best.forecast.host_bytes)} of main memory."
    if "optimizer" in best.forecast.offload:
        fitting = (each for each in plan.recipes if each.forecast.fits)
        if other := next((each for each in fitting if "optimizer" not in each.forecast.offload), None):
            yield f"With less main memory, the best is {other.name}:"
            yield _as_arguments(other)


def _as_arguments(recipe: Recipe) -> str:
    return "  " + shlex.join(f"{key}={dotted.shown(value)}" for key, value in recipe.settings.items())


def _assumptions(plan: Plan) -> Iterator[str]:
    target, card, settings = plan.target, plan.target.card, plan.config.train
    kept = "the CUDA context and fragmentation" if target.kind == "cuda" else "the rest of the machine"
    yield "These figures are calculated from the model's config, not measured."
    margin = phrases.size(target.margin_bytes)
    yield f"Memory is the peak on a device. To fit, it must leave {margin} for {kept}."
    forecasts = [plan.given, *(each.forecast for each in plan.recipes)]
    if any(each.host_bytes for each in forecasts):
        has = f" This machine has {phrases.size(target.main_memory)}." if target.main_memory else ""
        yield f"Main memory is what is offloaded. The rest takes about {phrases.size(OTHER_HOST_BYTES)}.{has}"
    if card.tflops:
        whose = f"the {card.speed_of}'s" if card.speed_of else "the data sheet's"
        exchange = ", and no wait for other GPUs" if target.count > 1 else ""
        yield f"Speed is rough: it assumes {UTILIZATION:.0%} of {whose} {card.tflops:g} TFLOP/s{exchange}."
        if any("optimizer" in each.offload for each in forecasts):
            bus, host = phrases.size(BUS_BANDWIDTH), phrases.size(HOST_BANDWIDTH)
            yield f"An offloaded optimizer is taken to move {bus} a second from the GPU, and update {host}."
        if not plan.tokens:
            wanted = "duration" if target.price is None else "duration and cost"
            yield f"For the run's {wanted}, set train.steps or train.tokens."
        elif not (settings.steps or settings.tokens):
            yield f"Time is for about {plan.tokens:,} tokens: one for every {BYTES_A_TOKEN} bytes of text."
    if plan.given.cost is not None:
        yield f"Cost is that time on {target.count} x {card.name}, at {target.price:g} for each GPU-hour."
    if plan.config.model.tokenizer:
        yield "The vocabulary is taken to be as large as the model's own, since model.tokenizer is not read."
    if plan.assumes_linear_attention_kernels:
        yield "Recurrent layers are taken to have their kernels: pip install 'lmstream[linear-attention]'."
    if why := next(filter(None, (each.untraced for each in forecasts)), None):
        yield f"This model cannot run without its weights ({why})."
        yield f"So activations follow a rough formula: {ROUGH_VALUES} values x tokens x layers x width."
