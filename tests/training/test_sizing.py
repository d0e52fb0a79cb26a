from dataclasses import dataclass

import numpy as np

from lmstream.base.progress import no_progress
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.sizing import bytes_per_block, fit_micro_batch
from lmstream.engine.tasks.causal import causal_task


def test_less_memory_gives_a_smaller_micro_batch(spec):
    def fitted(memory):
        @dataclass(frozen=True)
        class Small(Device):
            def memory(self):
                return memory

        task = causal_task(spec, 128, "reject")
        engine = Engine.of(task.objective.load(), task, Small.choose("cpu", "fp32"))
        return fit_micro_batch(
            engine, bytes_per_block(engine, {"tokens": np.ones((1, 128), "uint16")}, no_progress), 16
        )

    assert 1 == fitted(10**6) < fitted(3 * 10**7) < fitted(10**9) == 16
