"""What a recipe of `Bench.on_processes` can ask of the second process in the middle of its steps."""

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
FULL_GOING_FORWARD, FULL_GOING_BACK = "out of memory in a forward pass", "out of memory in a backward pass"
STOPPED_GOING_BACK = "SIGTERM in a backward pass"


@contextmanager
def _hearing(hear):
    """Calls `hear` with each update, and after the attention of a layer, going forward or back."""

    def after_forward(module, _, outputs):
        if type(module).__name__ == "GPT2Attention" and outputs[0].requires_grad:
            hear(f"forward {module.layer_idx}")
            outputs[0].register_hook(lambda _: hear(f"back {module.layer_idx}"))

    with (
        register_module_forward_hook(after_forward),
        register_optimizer_step_post_hook(lambda *_: hear("update")),
    ):
        yield


@contextmanager
def _traced():
    """Appends a line to steps.jsonl: for each step, its passes, meetings and collectives in order."""
    steps = [[]]

    def hear(event):
        steps.append([]) if event == "update" else steps[-1].append(event)

    def heard(event, collective, *arguments, **options):
        hear(event)
        return collective(*arguments, **options)

    events = {"all_gather": "meeting", "all_reduce": "reduce", "all_gather_single": "gather"}
    with ExitStack() as stack:
        stack.enter_context(_hearing(hear))
        for name, event in events.items():
            collective = getattr(torch.distributed, name)
            stack.enter_context(patch.object(torch.distributed, name, partial(heard, event, collective)))
        yield
    with Path("steps.jsonl").open("a") as file:
        print(json.dumps(steps[:-1]), file=file)


def _once_in_the_third_step(when, action):
    events = []

    def hear(event):
        events.append(event)
        if event == when and events.count("update") == 2 and "done" not in events:
            events.append("done")
            action()

    return _hearing(hear)


def _run_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


IN_STEPS = {
    TRACED: _traced,
    FULL_GOING_FORWARD: lambda: _once_in_the_third_step("forward 0", _run_out_of_memory),
    FULL_GOING_BACK: lambda: _once_in_the_third_step("back 0", _run_out_of_memory),
    STOPPED_GOING_BACK: lambda: _once_in_the_third_step(
        "back 1", lambda: signal.raise_signal(signal.SIGTERM)
    ),
}
