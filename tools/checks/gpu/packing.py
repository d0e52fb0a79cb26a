"""Compares the gradient of packed texts on the device with that of each text alone, on the CPU."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import lmstream
from lmstream.engine.build import load_weights, model_spec_for
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model.optional_kernels import torch_kernels
from lmstream.engine.tasks.build import build_task
from tools import tiny
from tools.checks.gpu.check import Trial, expect
from tools.checks.gpu.runs import model_folder

_WIDTH = 128
# The texts of each block. Some outgrow a tiny model's window, and the last block ends in padding.
_LENGTHS = ([5, 70, 2, 19, 32], [9, 9, 40, 6, 3, 23, 11])
_SHARE_OF_A_LEAK = 0.25


def packed_attention(trial: Trial, write: Callable[[Path], Path], must_pack: bool = True) -> str:
    """Rounding must move the gradient far less than it moves when texts see each other."""
    settings = {"model.name": str(write(model_folder(trial))), "task": "chat", "data.block_size": _WIDTH}
    config = lmstream.load_config(None, settings | {"data.train": str(trial.folder)})
    task = build_task(config, model_spec_for(config))
    tokens = np.random.default_rng(0).integers(1, tiny.VOCABULARY, (len(_LENGTHS), _WIDTH))
    begins = np.stack([np.isin(np.arange(_WIDTH), np.cumsum([0, *each[:-1]])) for each in _LENGTHS])
    lengths = np.array([sum(each) for each in _LENGTHS])
    learned = ~begins & (np.arange(_WIDTH) < lengths[:, None])
    blocks = {"tokens": tokens, "lengths": lengths, "learned": learned, "begins": begins}

    device = Device.choose(trial.machine.device, trial.machine.half)
    device.set_up(deterministic=False, tf32=True)
    engine = Engine.of(load_weights(config, task, device), task, device)
    failed = [*filter(None, [engine.varlen.fault]), *engine.model.failed_kernels.values()]
    trial.record("attention", engine.varlen.summary or engine.loss_fn.fallback)
    trial.record("failed kernels", failed)
    loss = float(engine.forward_backward(blocks, len(tokens), 1.0, lambda _: 0, lambda _: None))
    found = _gradients(engine.model)

    plain = load_weights(config, task, Device.choose("cpu", "fp32"))
    for each in plain.parameters():
        each.data = each.data.float()
    rows = [(torch.from_numpy(tokens[row]), torch.from_numpy(learned[row])) for row in range(len(tokens))]
    texts = [
        text
        for (ids, mask), sizes in zip(rows, _LENGTHS, strict=True)
        for text in zip(ids[: sum(sizes)].split(sizes), mask[: sum(sizes)].split(sizes), strict=True)
    ]
    expected_loss, expected = _plain_pass(plain, texts)
    leak = _distance(_plain_pass(plain, rows)[1], expected)
    error = _distance(found, expected)
    loss_error = abs(loss - expected_loss) / learned.sum()
    worst = max(expected, key=lambda name: float((found.get(name, 0) - expected[name]).norm()))
    trial.record("gradient", {"error": error, "error of a leak": leak, "worst tensor": worst})
    summary = f"the gradient is {error:.1%} off the CPU's, where texts that see each other are {leak:.1%} off"
    expect(error < _SHARE_OF_A_LEAK * leak, summary)
    expect(loss_error < 0.01, f"the loss is {loss_error:.4f} off the CPU's")
    # A run would go on without them, and only be slower.
    expect(not failed, f"a kernel failed its test: {failed}")
    if must_pack:
        expect(engine.loss_fn.packs, f"texts are not packed: {engine.loss_fn.fallback}")
    if engine.loss_fn.packs:
        expect(
            engine.varlen.windows or not device.is_ampere_or_later, f"attention runs {engine.varlen.summary}"
        )
    return summary


def _plain_pass(model: nn.Module, texts: Sequence[tuple[Tensor, Tensor]]) -> tuple[float, dict[str, Tensor]]:
    """The summed loss and its gradient, by the model's own forward pass. A text is its ids and loss mask."""
    model.zero_grad()
    total = 0.0
    for ids, learned in texts:
        with torch_kernels(model):
            logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        loss = nn.functional.cross_entropy(logits[learned[1:]], ids[learned], reduction="sum")
        loss.backward()
        total += loss.item()
    return total, _gradients(model)


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    return {name: each.grad.float().cpu() for name, each in model.named_parameters() if each.grad is not None}


def _distance(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    differences = (float((found.get(name, 0) - each).norm()) for name, each in expected.items())
    return math.hypot(*differences) / math.hypot(*(float(each.norm()) for each in expected.values()))
