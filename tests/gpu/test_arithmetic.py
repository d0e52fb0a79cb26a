"""Where a GPU's arithmetic differs from a CPU's: TF32 rounds, and a draw from NaN ends the process."""

import math
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_pre_hook

from lmstream.engine.model.chunked_loss import (
    CHUNK_LOGITS,
    ChunkedLossFunction,
    LogitTransform,
    pad_vocabulary,
)
from tests.gpu.inside import ONLY_STEPS, after_each_step, train
from tests.kit import STEADY, checkpoint_steps, column, journal
from tools import tiny


def verdicts_and_tf32(settings):
    in_steps = []
    with after_each_step(lambda _: in_steps.append(torch.backends.cuda.matmul.allow_tf32)):
        warnings = train(settings)["warnings"]
    slower = ("cannot keep texts apart", "fast loss", "a term of its own")
    return [words for words in slower if any(words in each for each in warnings)], in_steps


@pytest.mark.parametrize(("family", "expected"), [("llama", []), ("bloom", ["cannot keep texts apart"])])
def test_tf32_changes_no_verdict_of_the_probes(gpu, bench, recipe, family, expected, no_export):
    model = tiny.write_model(bench.folder / family, family, hidden_size=128)
    settings = recipe("gpt2", "causal", f"model.name={model}", "data.isolate_texts=true", *ONLY_STEPS)
    settings += ["train.steps=1", "train.batch_size=2"]
    assert gpu.call(verdicts_and_tf32, settings) == (expected, [True])
    assert verdicts_and_tf32([*settings, "train.device=cpu", "run=on-cpu"])[0] == expected


def diverge_in_the_third_step(settings):
    norms = []

    def note(module, _):
        if isinstance(module, torch.nn.LayerNorm):
            norms.append(module)

    def spoil(step):
        if step == 3:
            norms[-1].weight.data.fill_(math.nan)

    with register_module_forward_pre_hook(note), after_each_step(spoil):
        return train(settings)


def test_a_diverged_model_gives_no_sample_and_is_rolled_back(gpu, bench, recipe):
    settings = recipe("gpt2", "causal", "train.precision=bf16", *STEADY, "train.steps=4")
    settings += ["eval.blocks=0", "checkpoint.every=off", "sample.every=3", "sample.tokens=2"]
    status = gpu.call(diverge_in_the_third_step, [*settings, "train.batch_size=2"])
    assert "no text sample at step 3: the model's logits are not finite" in bench.output()
    assert [entry["kind"] for entry in journal(bench.run)].count("rollback") == 1
    assert (status["state"], checkpoint_steps(bench.run)[-1]) == ("finished", 4)
    assert all(map(math.isfinite, column(bench.run, "loss")))


def errors_of_the_loss_in_three_chunks(vocabulary, dtype, fused):
    """Relative to torch's own in fp32: of the loss, and of the gradients of the hidden states and weight."""
    torch.manual_seed(0)
    hidden = torch.randn(48, 64).cuda().requires_grad_()
    weight = (torch.randn(vocabulary, 64) / 8).cuda().requires_grad_()
    targets, factor = torch.randint(vocabulary, (48,)).cuda(), 16.0

    def with_gradients(loss):
        return [loss.detach(), *torch.autograd.grad(loss * factor, [hidden, weight])]

    expected = with_gradients(functional.cross_entropy(hidden @ weight.T, targets, reduction="sum"))
    with (
        mock.patch.dict(CHUNK_LOGITS, cuda=17 * vocabulary),
        mock.patch("lmstream.engine.model.chunked_loss.FUSED_CHUNK_LOGITS", 17 * vocabulary),
        torch.autocast("cuda", dtype),
    ):
        loss = ChunkedLossFunction.apply(
            hidden, *pad_vocabulary(weight, None, LogitTransform()), targets, LogitTransform(), factor, fused
        )
    return [
        ((one - other).norm() / other.norm()).item()
        for one, other in zip(with_gradients(loss), expected, strict=True)
    ]


@pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])
@pytest.mark.parametrize(
    ("vocabulary", "dtype"), [(128_256, torch.bfloat16), (50_257, torch.float16)], ids=["llama", "gpt2"]
)
def test_the_loss_over_a_real_vocabulary_is_torchs_own(gpu, vocabulary, dtype, fused):
    loss, *gradients = gpu.call(errors_of_the_loss_in_three_chunks, vocabulary, dtype, fused)
    assert loss < 1e-3 and max(gradients) < 1e-2
