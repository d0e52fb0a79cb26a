"""Mixture-of-experts models train with the router loss that transformers would add."""

import json

import pytest
import torch
import transformers

import lmstream
from lmstream.engine.model.loss import ChunkedCrossEntropy, LossOptions, choose_loss_fn
from lmstream.engine.tasks.isolation import OneTextPerRow
from tests.kit import STEADY, column, same_weights, stored_status
from tests.model.test_long_blocks import checkpoint_activations
from tools import tiny, tiny_families

TOKENS = torch.randint(400, (2, 12), generator=torch.Generator().manual_seed(0))
INDICES = torch.arange(24).view(2, 12)[:, :-1].flatten()
FACTOR = 0.25


def model_of(family, **changes):
    config = tiny_families.tiny_config(transformers.CONFIG_MAPPING[family], "causal")
    config.update({"router_aux_loss_coef": 0.5} | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def with_gradients(model, loss):
    return loss, torch.autograd.grad(loss * FACTOR, [*model.parameters()], materialize_grads=True)


def own(model, **options):
    return with_gradients(model, model(TOKENS, labels=TOKENS, **options).loss * len(INDICES))


def ours(loss_fn, router_loss, indices=INDICES, **inputs):
    options = LossOptions(FACTOR, router_loss)
    losses = loss_fn.losses(
        options, indices, TOKENS.flatten()[indices + 1], input_ids=TOKENS, use_cache=False, **inputs
    )
    return with_gradients(loss_fn.model, losses.sum()) if torch.is_grad_enabled() else losses.sum()


@pytest.mark.parametrize(
    ("family", "fast"), [("mixtral", True), ("qwen3_moe", True), ("gpt_oss", True), ("olmoe", False)]
)
def test_loss_and_gradients_are_those_of_transformers_and_evaluation_has_no_router_loss(family, fast):
    model = model_of(family)
    plain, routed = own(model), own(model, output_router_logits=True)
    loss_fn = choose_loss_fn(model, fast, shifted=True)
    assert (isinstance(loss_fn, ChunkedCrossEntropy), loss_fn.has_router_loss) == (fast, True)
    assert routed[0] > plain[0] + 1
    checkpoint_activations(model.train())
    torch.testing.assert_close(ours(loss_fn, False), plain)
    torch.testing.assert_close(ours(loss_fn, True), routed)
    with torch.no_grad():
        torch.testing.assert_close(ours(loss_fn, True), plain[0])
    assert not model.config.output_router_logits


def test_a_config_that_asks_for_the_router_loss_gets_it_whatever_the_setting():
    model = model_of("mixtral", output_router_logits=True)
    loss_fn = choose_loss_fn(model, fast=True, shifted=True)
    assert isinstance(loss_fn, ChunkedCrossEntropy)
    torch.testing.assert_close(ours(loss_fn, False), own(model))


@pytest.mark.parametrize(("family", "coefficient"), [("mixtral", 0.0), ("llama", 0.5)])
def test_a_model_without_a_coefficient_or_without_experts_has_no_router_loss(family, coefficient):
    model = model_of(family, router_aux_loss_coef=coefficient)
    loss_fn = choose_loss_fn(model, fast=True, shifted=True)
    assert not loss_fn.has_router_loss
    torch.testing.assert_close(ours(loss_fn, True), own(model))


def test_one_text_per_row_leaves_its_padding_out_of_the_router_loss():
    model = model_of("mixtral")
    packed = choose_loss_fn(model, fast=True, shifted=True)
    positions = torch.tensor([[*range(3), *range(9)], [*range(12)]])
    indices = positions.flatten().nonzero()[:, 0] - 1
    expected = ours(packed, True, indices, position_ids=positions)
    rows = OneTextPerRow(model, inner=packed)
    assert rows.has_router_loss
    torch.testing.assert_close(ours(rows, True, indices, position_ids=positions), expected)


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_a_run_with_the_router_loss_resumes_bit_for_bit_and_exports(bench, lora):
    shape = {"num_key_value_heads": 1, "num_local_experts": 3, "router_aux_loss_coef": 0.5}
    base = tiny.write_model(bench.folder / "base", "mixtral", **shape)
    recipe = [f"model.name={base}", *lora, *STEADY, "eval.every=off", "sample.every=off"]
    whole = bench.train(*recipe, "train.steps=2", "run=runs/whole")
    bench.train(*recipe, "train.steps=1", "train.activation_checkpointing=true")
    lmstream.resume(bench.run, ["train.steps=2"])
    assert same_weights(bench.run / "model", whole / "model")
    # The cross-entropy of 400 tokens is 6, and a balanced router that picks two experts has a loss of 2.
    assert column(whole, "loss")[0] == pytest.approx(6 + 0.5 * 2, abs=0.1)
    assert "of its own" not in str(stored_status(whole)["warnings"])
    assert not json.loads((whole / "model/config.json").read_text())["output_router_logits"]
