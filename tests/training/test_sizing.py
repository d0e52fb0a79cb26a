from dataclasses import dataclass

import numpy as np

from lmstream.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.sizing import bytes_a_block, fit_micro_batch
from lmstream.progress import unwatched
from lmstream.tasks.causal import Causal


def test_less_memory_gives_a_smaller_micro_batch(blueprint):
    def fitted(memory):
        @dataclass(frozen=True)
        class Small(Device):
            def memory(self):
                return memory

        task = Causal(blueprint, 128, "reject")
        engine = Engine.of(task.load(), task, Small.choose("cpu", "fp32"))
        return fit_micro_batch(
            engine, bytes_a_block(engine, {"tokens": np.ones((1, 128), "uint16")}, unwatched), 16
        )

    assert 1 == fitted(10**6) < fitted(3 * 10**7) < fitted(10**9) == 16
