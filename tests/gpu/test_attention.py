"""Packed texts, sliding windows and sinks on a GPU: no dense mask, and the results of each text alone."""

from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from tests.gpu.harness import command_line
from tests.gpu.inside import ONLY_STEPS, train
from tests.simulated_cuda import H100, T4
from tools import tiny
from tools.tiny_published import write_published

ONE_STEP = [*ONLY_STEPS, "train.steps=1", "train.batch_size=2", "train.precision=bf16"]
LENGTH = 150  # no other size in these models
TEXTS = [(5, 2, 143), (60, 41, 49)]
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = GROUPED | WINDOWS | {"hidden_size_per_layer_input": 0, "global_head_dim": 512}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}  # so that rounding cannot change the choice
SHAPES = {
    "llama": GROUPED | {"head_dim": 12},
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "scale_attn_by_inverse_layer_idx": True},
    "gemma3_text": GROUPED | WINDOWS | {"query_pre_attn_scalar": 4},
    "gpt_oss": GROUPED | WINDOWS | EXPERTS,
    "llama4_text": GROUPED | {"moe_layers": [], "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]},
}


class Pass(NamedTuple):
    loss_error: float
    gradient_error: float  # of the worst tensor
    matrices: int  # tensors of tokens by tokens
    summary: str | None
    fault: str | None


class Matrices(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, given=(), options=None):
        result = operation(*given, **options or {})
        self.count += isinstance(result, torch.Tensor) and result.shape[-2:] == (LENGTH, LENGTH)
        return result


def against_each_text_alone(folder, packed=True, precision="fp16", checkpointing=False):
    """A pass of the engine on the GPU, and plain transformers in fp32 on the CPU."""
    task = causal_task(load_model_spec(str(folder)), LENGTH, "pack", isolated=packed)
    random, end = np.random.default_rng(0), task.spec.tokenizer.end_id
    rows = [[[*random.integers(5, 300, size - 1), end] for size in row] for row in TEXTS]
    tokens = np.array([np.concatenate(row) for row in rows])
    texts = [text for row in rows for text in row] if packed else tokens.tolist()

    own = task.objective.load().float().eval()
    losses = (
        own(ids, labels=ids).loss * (ids.numel() - 1) for ids in (torch.tensor([each]) for each in texts)
    )
    expected = sum(losses)
    expected.backward()

    engine = Engine.of(task.objective.load(), task, Device.choose("cuda", precision))
    engine.checkpoint_activations(checkpointing)
    with Matrices() as matrices:
        loss = engine.forward_backward({"tokens": tokens}, 2, 1, lambda _: 0, lambda _: None)
    pairs = zip(engine.model.parameters(), own.parameters(), strict=True)
    errors = [(ours.grad.cpu() - theirs.grad).norm() / (theirs.grad.norm() + 1e-2) for ours, theirs in pairs]
    loss_error, varlen = abs(loss.item() / expected.item() - 1), engine.varlen
    return Pass(loss_error, max(errors).item(), matrices.count, varlen.summary, varlen.fault)


def assert_right(result):
    assert result.loss_error < 1e-3 and result.gradient_error < 0.02, result


def change_weights(folder, ending, change):
    weights = load_file(folder / "model.safetensors")
    weights |= {name: change(each) for name, each in weights.items() if name.endswith(ending)}
    save_file(weights, folder / "changed", metadata={"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")


@pytest.fixture
def base(bench):
    def write(family, **shape):
        sizes = {"initializer_range": 0.2, "max_position_embeddings": 256}
        folder = tiny.write_model(bench.folder / family, family, **sizes | shape)
        if family == "gemma4_text":  # untrained, its scores are so large that rounding moves the gradients
            change_weights(folder, "q_norm.weight", lambda weight: weight / 16)
        return folder

    return write


@pytest.mark.parametrize("family", SHAPES)
def test_packed_texts_get_no_mask_and_learn_what_each_would_alone(gpu, base, family):
    result = gpu.call(
        against_each_text_alone, base(family, **SHAPES[family]), checkpointing=family != "llama"
    )
    assert_right(result)
    assert (result.matrices, result.summary) == (0, "variable-length flash attention")


def test_windows_and_sinks_get_no_mask_in_running_text_either(gpu, base):
    result = gpu.call(against_each_text_alone, base("gpt_oss", **SHAPES["gpt_oss"]), packed=False)
    assert_right(result)
    assert result.matrices == 0


@pytest.mark.parametrize(
    ("family", "shape", "options", "words"),
    [
        ("gemma4_text", GEMMA4, {}, "flash attention; a mask in 2 layers, as flash attention takes no heads"),
        ("gemma2", GROUPED | WINDOWS, {}, "with a mask, as the model caps"),
        ("llama", GROUPED | {"attention_dropout": 1e-9}, {}, "model.dropout=0"),
        ("llama", GROUPED, {"precision": "fp32"}, "needs half precision"),
        (
            "llama4_text",
            SHAPES["llama4_text"] | {"attention_chunk_size": 32},
            {"packed": False},
            "chunks of 32",
        ),
        ("doge", GROUPED, {}, "a way of its own"),
    ],
    ids=["wide heads", "soft cap", "dropout", "fp32", "chunks", "computes with its mask"],
)
def test_what_the_kernel_cannot_do_keeps_its_mask_and_says_why(gpu, base, family, shape, options, words):
    result = gpu.call(against_each_text_alone, base(family, **shape), **options)
    assert_right(result)
    assert words in result.summary and result.matrices and not result.fault


def test_llama_4_keeps_texts_apart_in_blocks_longer_than_its_chunks(gpu, base):
    shape = SHAPES["llama4_text"] | {"attention_chunk_size": 32, "floor_scale": 32, "attn_scale": 0.5}
    assert_right(gpu.call(against_each_text_alone, base("llama4_text", **shape)))


def router_loss_of_a_packed_pass(folder):
    task = causal_task(load_model_spec(str(folder)), 16, "pack", isolated=True)
    engine, losses = Engine.of(task.objective.load(), task, Device.choose("cuda", "bf16")), []
    blocks = {"tokens": np.array([[*range(5, 12), task.spec.tokenizer.end_id] * 2])}
    for router_loss in (False, True):
        losses.append(engine.forward_backward(blocks, 1, 1, lambda _: 0, lambda _: None, router_loss).item())
    return (losses[1] - losses[0]) / task.objective.count_targets(blocks).sum(), engine.varlen.summary


def test_a_published_hybrid_with_experts_packs_and_has_its_router_loss(gpu, bench):
    added, summary = gpu.call(
        router_loss_of_a_packed_pass, write_published(bench.folder / "q", "qwen3_5_moe")
    )
    # A balanced router that picks two experts has a loss of 2, and the config's coefficient is 0.001.
    assert (added, summary) == (pytest.approx(0.002, rel=0.1), "variable-length flash attention")


def test_a_card_before_ampere_keeps_the_mask(simulator, base):
    simulator.use(T4)
    result = simulator.call(against_each_text_alone, base("llama", **GROUPED))
    assert_right(result)
    assert "Ampere" in result.summary and not result.fault


def with_a_faulty_kernel(fault, settings):
    from tests.simulated_cuda import flash_attention

    def wrong_gradient(*arguments, **options):
        query, key, value = flash_attention.backward(*arguments, **options)
        return query, key / 2, value

    name, kernel = {
        "missing": ("forward", mock.Mock(side_effect=RuntimeError("USE_FLASH_ATTENTION was not enabled"))),
        "wrong": ("backward", wrong_gradient),
    }[fault]
    flash_attention.KERNELS[f"_flash_attention_{name}"] = kernel
    return masks_and_warnings(settings)


@pytest.mark.parametrize(("fault", "words"), [("missing", "was not enabled"), ("wrong", "other results")])
def test_a_faulty_kernel_is_found_at_the_start_and_left_out(simulator, recipe, fault, words, no_export):
    settings = recipe("llama", "chat", *ONE_STEP)
    masks, warnings = simulator.call(with_a_faulty_kernel, fault, settings)
    assert masks and "attention gets a mask" in warnings and words in warnings


def masks_and_warnings(settings):
    """How often SDPA got a mask in a pass with gradients."""
    sdpa, masks = functional.scaled_dot_product_attention, []

    def spy(query, *arguments, attn_mask=None, **options):
        masks.append(query.requires_grad and attn_mask is not None and query.shape[2] > 8)  # not the probe's
        return sdpa(query, *arguments, attn_mask=attn_mask, **options)

    with mock.patch.object(functional, "scaled_dot_product_attention", spy):
        warnings = train(settings)["warnings"]
    return sum(masks), " ".join(warnings)


@pytest.mark.parametrize(
    ("task", "more"),
    [("chat", "lora.rank=2"), ("causal", "data.isolate_texts=true"), ("causal", "train.fast_path=false")],
)
def test_a_run_gives_sdpa_no_mask(gpu, recipe, task, more, no_export):
    settings = recipe("llama", task, *ONE_STEP, more)
    masks, warnings = gpu.call(masks_and_warnings, settings)
    assert masks == 0 and "mask" not in warnings


def command(*arguments):
    with pytest.raises(SystemExit) as leaving:
        command_line(*arguments)
    assert not leaving.value.code


def cudnn_by_purpose(settings, run):
    """Whether cuDNN's attention was allowed: for steps of decoding, and in training."""
    sdpa, allowed = functional.scaled_dot_product_attention, {}

    def spy(purpose, query, *arguments, **options):
        if query.requires_grad or query.shape[2] == 1:
            key = "training" if query.requires_grad else purpose
            allowed.setdefault(key, set()).add(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(query, *arguments, **options)

    for purpose, work in {
        "samples and replay": partial(train, settings),
        "sample": partial(command, "sample", run, "--prompt", "The", "--tokens", 3),
    }.items():
        with mock.patch.object(functional, "scaled_dot_product_attention", partial(spy, purpose)):
            work()
    return allowed


def test_decoding_leaves_cudnn_out(gpu, bench, recipe):
    if gpu.simulated:
        gpu.use(H100)
    settings = recipe("llama", "causal", "train.steps=1", "train.batch_size=2", "eval.blocks=0")
    settings += ["sample.every=1", "sample.tokens=3", "data.replay=0.25", "data.replay_tokens=32"]
    allowed = gpu.call(cudnn_by_purpose, settings, str(bench.run))
    assert allowed == {"training": {True}, "samples and replay": {False}, "sample": {False}}
