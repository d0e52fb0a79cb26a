"""Trains many recipes in one job for `Bench.on_processes`, because starting processes is slow."""

import json
import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_forward_hook

import lmstream.training.run
from lmstream.engine.distributed import ddp
from tests.distributed.second_process import IN_STEPS
from tests.kit import OTHER_DRAWS, OTHER_MAKE, SHORT_OF_MEMORY, STOPPED_IN_A_SAMPLE, room_for


@contextmanager
def stopped_in_a_sample():
    def terminate(module, given, _):
        # Signals in the last layer, after which generating this token needs no more collectives.
        if (
            getattr(module, "layer_idx", None) == 1
            and given[0].shape[1] == 1
            and any(Path("runs").glob("stopped/checkpoints/step-*"))
        ):
            os.kill(os.getpid(), signal.SIGTERM)

    with register_module_forward_hook(terminate):
        yield


FAULTS = IN_STEPS | {
    SHORT_OF_MEMORY: lambda: room_for(400),
    STOPPED_IN_A_SAMPLE: stopped_in_a_sample,
    OTHER_MAKE: lambda: patch("torch.cpu.get_capabilities", lambda: {"cpu_name": "another"}),
    OTHER_DRAWS: lambda: patch(
        "torch.multinomial", lambda chances, **_: torch.zeros(len(chances), 1, dtype=torch.long)
    ),
}


def train_each(recipes):
    ddp.BUCKET_BYTES = 10_000  # so small that a tiny model has several buckets, as a real one has
    codes = []
    for settings in recipes:
        config = lmstream.load_config(None, [each for each in settings if each not in FAULTS])
        with ExitStack() as faults:
            for each in FAULTS.keys() & settings if os.environ["RANK"] == "1" else ():
                faults.enter_context(FAULTS[each]())
            try:
                codes.append(lmstream.train(config)["exit_code"])
            except lmstream.LmstreamError as error:
                print(f"error: {error}")
                codes.append(error.exit_code)
    Path(f"codes-{os.environ['RANK']}.json").write_text(json.dumps(codes))
