"""Tracing and faults that a recipe of `Bench.on_processes` can inject into the training steps of rank 1."""

import json
import signal
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

TRACED = "its steps are traced"
OOM_IN_FORWARD, OOM_IN_BACKWARD = "out of memory in a forward pass", "out of memory in a backward pass"
STOPPED_IN_BACKWARD = "SIGTERM in a backward pass"


@contextmanager
def _reporting_events(on_event):
    """Calls `on_event` after each optimizer step, and at each layer's attention in both passes."""

    def after_forward(module, _, outputs):
        if type(module).__name__ == "GPT2Attention" and outputs[0].requires_grad:
            on_event(f"forward {module.layer_idx}")
            outputs[0].register_hook(lambda _: on_event(f"back {module.layer_idx}"))

    with (
        register_module_forward_hook(after_forward),
        register_optimizer_step_post_hook(lambda *_: on_event("update")),
    ):
        yield


@contextmanager
def _traced():
    """Appends a line to steps.jsonl: for each step, its passes and collectives in order."""
    steps = [[]]

    def on_event(event):
        steps.append([]) if event == "update" else steps[-1].append(event)

    def traced_call(event, collective, *arguments, **options):
        on_event(event)
        return collective(*arguments, **options)

    events = {"all_gather": "sync", "all_reduce": "reduce", "all_gather_single": "gather"}
    with ExitStack() as stack:
        stack.enter_context(_reporting_events(on_event))
        for name, event in events.items():
            collective = getattr(torch.distributed, name)
            stack.enter_context(
                patch.object(torch.distributed, name, partial(traced_call, event, collective))
            )
        yield
    with Path("steps.jsonl").open("a") as file:
        print(json.dumps(steps[:-1]), file=file)


def _once_in_the_third_step(when, action):
    events = []

    def on_event(event):
        events.append(event)
        if event == when and events.count("update") == 2 and "done" not in events:
            events.append("done")
            action()

    return _reporting_events(on_event)


def _run_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


IN_STEPS = {
    TRACED: _traced,
    OOM_IN_FORWARD: lambda: _once_in_the_third_step("forward 0", _run_out_of_memory),
    OOM_IN_BACKWARD: lambda: _once_in_the_third_step("back 0", _run_out_of_memory),
    STOPPED_IN_BACKWARD: lambda: _once_in_the_third_step(
        "back 1", lambda: signal.raise_signal(signal.SIGTERM)
    ),
}
