"""torch.compile itself, which the simulated device only imitates, on layers that get texts' boundaries."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

from lmstream.engine.device.device import Device
from lmstream.engine.model.attention.varlen_attention import VarlenAttention
from lmstream.engine.model.compilation import compile_layers, compiling
from tests.simulated_cuda import flash_attention

BATCHES = [[(5, 19), (24,)], [(1, 1, 2, 20), (8, 8, 8)], [(24,), (24,)], [(1,) * 24] * 2]


@pytest.fixture
def flash_attention_on_the_cpu():
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in flash_attention.KERNELS.items():
        library.impl(name, kernel, "CPU")
    yield
    library._destroy()
    torch.compiler.reset()


@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=pytest.mark.long)])
def test_one_graph_serves_any_boundaries(flash_attention_on_the_cpu, monkeypatch, checkpointing):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    config.initializer_range = 0.3
    torch.manual_seed(0)
    model, tokens = transformers.LlamaForCausalLM(config).train(), torch.randint(32, (2, 24))
    if checkpointing:
        word = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
        getattr(model, f"{word}_checkpointing_enable")({"use_reentrant": False})
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    compile_layers(model)

    def gradient(varlen, positions, compiled):
        with varlen.kernel(), compiling(compiled):
            with varlen.masks(positions, Device.choose("cpu", "fp16")):
                loss = model(
                    tokens, position_ids=torch.tensor(positions), labels=tokens, use_cache=False
                ).loss
            return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])

    # In fp32 around the kernel, as a CPU is slow in half precision.
    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, given: given[0].float())
    for batch in BATCHES:
        positions = np.array([np.concatenate([*map(np.arange, row)]) for row in batch])
        with_masks = gradient(VarlenAttention(), positions, compiled=False)
        found = gradient(VarlenAttention(windows=frozenset([None])), positions, compiled=True)
        assert 0 < (found - with_masks).norm() < 0.01 * with_masks.norm()
    assert counter.frame_count == 1
