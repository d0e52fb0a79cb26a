"""The CPU's kernels against torch's and transformers' own code."""

import copy
import json
import random
import time
from contextlib import contextmanager
from functools import partial, wraps

import pytest
import torch
import transformers
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations import use_kernel_forward_from_hub
from transformers.models.qwen3 import modeling_qwen3

import lmstream
from lmstream.base.config.schema import LoraSettings
from lmstream.base.imports import import_bitsandbytes, import_peft
from lmstream.base.run_directory import RunDirectory
from lmstream.engine.model import lora
from lmstream.engine.model.cpu import backends
from lmstream.engine.model.cpu.attention import causal_attention
from lmstream.engine.model.cpu.kernels import CpuKernels
from lmstream.engine.model.layers import set_checkpointing
from lmstream.engine.model.placement import Placement, WeightFormat
from lmstream.engine.model.quantized import NF4Linear
from lmstream.engine.model.tiling import Tileable, Tiling
from lmstream.run.journal import Journal
from tests.kit import STEADY, same_weights
from tools import tiny

SHAPE = {
    **{"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": 0},
}
ALL = {"_CausalAttention", "_RmsNorm", "_Rotation", "_GatedMlp"}
# A family's settings, and the kernels that suit it.
FAMILIES = {
    "llama": ({"mlp_bias": True, "attention_bias": True}, ALL),
    "qwen3": ({}, ALL),
    "gemma3_text": ({}, ALL - {"_RmsNorm"}),  # its norm adds 1 to the weight
    "cohere": ({}, {"_CausalAttention", "_GatedMlp"}),  # it rotates neighbours, not halves
    "seed_oss": ({"residual_dropout": 0.0, "attention_dropout": 0.0}, ALL - {"_GatedMlp"}),  # dropout in it
    "gpt_neox": ({}, {"_CausalAttention"}),
}


def model_of(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | settings, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def kernels_in(loss):
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {name.removesuffix("Backward") for each in seen if (name := each.name()).startswith("_")}


def compared_with_its_own_code(model):
    """Checks the loss and every gradient, and returns the kernels that ran."""
    with torch.no_grad():
        for each in model.parameters():  # biases and adapters begin at 0, and norms at 1
            if each.is_floating_point():
                each += 0.1 * torch.randn_like(each)
    own = copy.deepcopy(model)
    tokens = torch.randint(1, 50, (2, 150))
    expected = own(tokens, labels=tokens).loss
    expected.backward()
    with CpuKernels(model, ["attention"]).in_use():
        loss = model(tokens, labels=tokens).loss
        used = kernels_in(loss)
        loss.backward()
    torch.testing.assert_close(loss, expected)
    gradients = [{name: each.grad for name, each in one.named_parameters()} for one in (model, own)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
    assert kernels_in(model(tokens, labels=tokens).loss) == set()
    return used


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gets_the_kernels_that_compute_what_it_does(family):
    settings, suitable = FAMILIES[family]
    assert compared_with_its_own_code(model_of(family, **settings)) == suitable


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("targets", [[], ["q_proj", "up_proj"]], ids=str)
def test_adapters_get_the_gradients_that_peft_gives(targets, checkpointing):
    model = model_of("llama", mlp_bias=True)
    lora.add_adapters(model, LoraSettings(rank=4, alpha=6, targets=targets), ["model.norm.weight"])
    if checkpointing:
        set_checkpointing(model, True)
    assert compared_with_its_own_code(model) == ALL | {"_Linear"}


def in_4_bits(model):
    Placement(model, WeightFormat(lora=True, quantized=True), torch.device("cpu")).place_all()
    return model


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("family", "targets", "kernels"),
    [
        ("llama", [], ALL | {"_Linear"}),
        ("llama", ["down_proj"], ALL),  # the first MLP's input needs no gradient
        ("llama", ["v_proj", "gate_proj"], ALL | {"_Linear"}),
        ("gpt2", [], {"_CausalAttention", "_Linear"}),
    ],
    ids=["all", "down_proj", "v_proj and gate_proj", "gpt2"],
)
@pytest.mark.parametrize("quantized", [False, True])
def test_adapters_on_any_base_get_the_gradients_of_the_libraries(
    family, targets, kernels, quantized, checkpointing
):
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = model_of(family, mlp_bias=True, attention_bias=True, **no_dropout)
    lora.add_adapters(model, LoraSettings(rank=4, alpha=6, targets=targets), [])
    if checkpointing:
        set_checkpointing(model, True)
    assert compared_with_its_own_code(in_4_bits(model) if quantized else model) == kernels


def test_a_4_bit_model_trains_as_one_of_bitsandbytes_own_layers():
    model = model_of("llama", mlp_bias=True)
    theirs = copy.deepcopy(model)
    for name, layer in list(theirs.model.layers.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            packed = import_bitsandbytes("this test").nn.LinearNF4(
                layer.in_features, layer.out_features, layer.bias is not None, torch.float32
            )
            packed.load_state_dict(layer.state_dict())
            theirs.model.layers.set_submodule(name, packed.to("cpu"))
            assert packed.weight.dtype == torch.uint8
    theirs.is_loaded_in_4bit = True
    peft = import_peft()
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=6, target_modules=".*_proj"), theirs)
    lora.add_adapters(model, LoraSettings(rank=4, alpha=6), [])
    trained = {name: each for name, each in in_4_bits(model).named_parameters() if each.requires_grad}
    for name, each in trained.items():
        theirs.get_parameter(name).data.copy_(each.data.normal_(0, 0.1))
    tokens = torch.randint(1, 50, (2, 150))
    expected = theirs(tokens, labels=tokens).loss
    expected.backward()
    with CpuKernels(model, ["attention"]).in_use():
        loss = model(tokens, labels=tokens).loss
        assert kernels_in(loss) == ALL | {"_Linear"}
        loss.backward()
    torch.testing.assert_close(loss, expected)
    for name, each in trained.items():
        torch.testing.assert_close(each.grad, theirs.get_parameter(name).grad, atol=1e-5, rtol=1e-3)


def test_a_4_bit_layer_with_a_hook_or_dropout_is_still_called():
    for dropout, hooked in [(0.1, False), (0.0, True)]:
        model = model_of("llama")
        lora.add_adapters(model, LoraSettings(rank=4, dropout=dropout), [])
        for layer in in_4_bits(model).modules():
            if hooked and isinstance(layer, NF4Linear):
                layer.register_forward_hook(lambda _, __, outputs: outputs * 2)
        with CpuKernels(model, ["attention"]).in_use():
            used = kernels_in(model(torch.ones(1, 128, dtype=torch.long)).logits)
        assert used - {"_Dropout"} == ALL - {"_GatedMlp"}


def test_a_pass_keeps_no_unpacked_weight():
    model = model_of("llama", hidden_size=256, intermediate_size=256, head_dim=64)
    lora.add_adapters(model, LoraSettings(rank=1), [])
    with CpuKernels(in_4_bits(model), []).in_use(), torch.profiler.profile(profile_memory=True) as profile:
        outputs = model.model(torch.ones(1, 2, dtype=torch.long))
    assert "_GatedMlp" in kernels_in(outputs.last_hidden_state)
    assert 0 < sum(each.self_cpu_memory_usage for each in profile.events()) < 4 * 128 * 256


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(600, 512), (32, 6), (10, 14)], ids=str)
def test_quantizing_gives_the_bits_of_bitsandbytes(shape, dtype):
    library = import_bitsandbytes("this test").functional
    levels = library.get_4bit_type("nf4", device="cpu")
    torch.manual_seed(0)
    layer = torch.nn.Linear(*shape[::-1])
    values = layer.weight.data.view(-1)
    values[:31] = torch.cat([levels, (levels[:-1] + levels[1:]) / 2])  # with ties, at a scale of 1
    values[64:128] = 0
    packed, state = library.quantize_4bit(
        values.view(shape).to(dtype), quant_type="nf4", compress_statistics=True
    )
    ours = NF4Linear(layer, dtype, torch.device("cpu"))
    assert torch.equal(ours.weight, packed)
    torch.testing.assert_close(ours.unpack(), library.dequantize_4bit(packed, state), atol=0, rtol=0)


def doubled(module, inputs):
    return 2 * type(module).forward(module, inputs)


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.up_proj.register_forward_hook(lambda _, __, outputs: outputs * 2),
        lambda mlp: mlp.up_proj.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,)),
        lambda mlp: mlp.up_proj.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,)),
        lambda mlp: setattr(mlp.up_proj, "forward", partial(doubled, mlp.up_proj)),
        lambda mlp: mlp.act_fn.register_forward_hook(lambda _, __, outputs: functional.dropout(outputs)),
    ],
)
def test_a_layer_that_a_user_has_hooked_or_wrapped_is_still_called(change):
    model = model_of("llama")
    for layer in model.model.layers:
        change(layer.mlp)
    with CpuKernels(model, ["attention"]).in_use():
        used = kernels_in(model(torch.ones(1, 128, dtype=torch.long)).logits)
    assert used & ALL == ALL - {"_GatedMlp"}


def test_a_patch_of_llamas_own_class_is_still_called(monkeypatch):
    model = model_of("llama")
    assert compared_with_its_own_code(model) == ALL
    own = type(model.model.norm).forward
    monkeypatch.setattr(type(model.model.norm), "forward", wraps(own)(lambda *given: own(*given).tanh()))
    assert compared_with_its_own_code(model_of("llama")) == ALL - {"_RmsNorm"}


def test_another_rotation_is_told_apart_within_the_wrapper_of_hub_kernels(monkeypatch):
    own = modeling_qwen3.apply_rotary_pos_emb

    @use_kernel_forward_from_hub("rotary_pos_emb")
    def backwards(query, key, cos, sin):
        return own(query, key, cos, -sin)

    monkeypatch.setattr(modeling_qwen3, "apply_rotary_pos_emb", backwards)
    assert compared_with_its_own_code(model_of("qwen3")) == ALL - {"_Rotation"}


def overwrite_input(_module, inputs, _outputs):
    inputs[0].mul_(2)


def test_a_saved_tensor_that_was_overwritten_is_an_error_as_in_torch():
    """A model that adds to its residual in place trains in bf16, where the norm saves a copy."""
    model = model_of("llama")
    model.model.layers[1].input_layernorm.register_forward_hook(overwrite_input)
    for kernels in (CpuKernels(), CpuKernels(model, [])):
        with kernels.in_use(), pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(torch.ones(1, 8, dtype=torch.long)).logits.sum().backward()


def test_a_frozen_norms_input_may_be_overwritten_as_in_torch():
    model = model_of("llama")
    lora.add_adapters(model, LoraSettings(rank=4), [])
    model.model.layers[0].input_layernorm.register_forward_hook(overwrite_input)
    assert compared_with_its_own_code(model) == ALL | {"_Linear"}


def test_a_pass_holds_under_three_fifths_of_the_activations():
    model = model_of("llama", intermediate_size=96)

    def held(kernels):
        with kernels.in_use(), torch.profiler.profile(profile_memory=True) as profile:
            outputs = model.model(torch.ones(4, 256, dtype=torch.long))
        assert outputs.last_hidden_state.requires_grad
        return sum(each.self_cpu_memory_usage for each in profile.events())

    assert 0 < held(CpuKernels(model, ["attention"])) < 0.6 * held(CpuKernels())


def test_a_norms_output_that_was_changed_in_place_is_saved_as_it_is():
    model = model_of("llama")
    for layer in model.model.layers:
        layer.input_layernorm.register_forward_hook(lambda _, __, outputs: outputs.mul_(2))
    assert compared_with_its_own_code(model) == ALL


@pytest.mark.parametrize("seed", range(12))
def test_attention_is_torchs_for_any_shape(seed):
    pick = random.Random(seed).choice
    blocks, key_heads, group = pick([1, 3]), pick([1, 2]), pick([1, 3])
    length, width = pick([5, 128, 129, 200]), pick([4, 7])
    options = {"is_causal": pick([True, True, False]), "scale": pick([None, 0.3]), "enable_gqa": True}
    torch.manual_seed(seed)
    counts = (key_heads * group, key_heads, key_heads)
    inputs = [torch.randn(blocks, count, length, width, requires_grad=True) for count in counts]
    outputs = [each(*inputs, **options) for each in (causal_attention, scaled_dot_product_attention)]
    torch.testing.assert_close(*outputs)
    grad = torch.randn(outputs[0].shape)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, grad) for each in outputs), atol=1e-4, rtol=0
    )


def test_attention_drops_the_same_probabilities_in_both_passes():
    torch.manual_seed(0)
    query, key, value = inputs = [torch.randn(1, 2, 150, 150, requires_grad=True) for _ in range(3)]

    def attend(values):
        torch.manual_seed(1)
        return causal_attention(query, key, values, dropout_p=0.25, is_causal=True, scale=0.1)

    kept = attend(torch.eye(150).expand_as(value)) > 0  # these values make the output the probabilities
    scores = (0.1 * query @ key.mT).masked_fill(torch.ones(150, 150).triu(1).bool(), -torch.inf)
    outputs = attend(value), (scores.softmax(-1) * kept / 0.75) @ value
    assert kept.sum() / scores.isfinite().sum() == pytest.approx(0.75, abs=0.01)
    torch.testing.assert_close(*outputs)
    grad = torch.randn(value.shape)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, grad) for each in outputs), atol=1e-4, rtol=0
    )


def test_cheap_dropout_has_the_rate_the_mean_and_the_gradient_of_torchs():
    values = torch.ones(1500, 1000, requires_grad=True)
    with CpuKernels(torch.nn.Identity()).in_use():
        torch.manual_seed(0)
        first, second = (functional.dropout(values, 0.1) for _ in range(2))
        torch.manual_seed(0)
        assert torch.equal(functional.dropout(values, 0.1), first)
        assert not functional.dropout(values, 1.0).any()
    assert kernels_in(first) == {"_Dropout"}
    first.sum().backward()
    assert torch.equal(values.grad, first)
    assert ((first == 0).float().mean().item(), first.mean().item()) == pytest.approx((0.1, 1), abs=1e-3)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.01, abs=5e-4)


def test_onednn_gives_the_products_that_torch_does():
    left, right, total = torch.randn(3, 256, 272)[..., :256]  # with gaps, as the logits have

    def products():
        added = [total.clone().addmm_(left.T, right, beta=beta) for beta in (0, 1)]
        return left @ right.T, torch.addmm(total[:, 0], left, right), *added

    with backends.BACKENDS["onednn"](), torch.profiler.profile() as profile:
        found = products()
    torch.testing.assert_close(found, products(), atol=1e-3, rtol=0)
    assert [each.name for each in profile.events()].count("mkldnn::_linear_pointwise") == 4


def test_the_trial_keeps_only_a_kernel_that_is_faster(monkeypatch):
    clock = [0.0]
    speed = [1.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    @contextmanager
    def at(factor):
        speed[0] = factor
        yield
        speed[0] = 1.0

    def work():
        clock[0] += 1 / speed[0]
        return torch.ones(1, requires_grad=True) * 2

    assert [backends._wins(lambda f=factor: at(f), work) for factor in (0.5, 1.05, 1.5)] == [
        False,
        False,
        True,
    ]


def test_tiles_that_are_switched_off_leave_no_trace():
    model = model_of("llama")
    tiling = Tiling(Tileable(layer.mlp) for layer in model.model.layers)
    tokens = torch.ones(1, 150, dtype=torch.long)
    for length, expected in [(50, ALL - {"_GatedMlp"}), (None, ALL)]:
        tiling.set_length(length)
        with CpuKernels(model, ["attention"]).in_use():
            assert kernels_in(model(tokens, labels=tokens).loss) == expected


def test_a_machine_that_cannot_keep_a_choice_makes_none(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(backends, "_trial", lambda: dict.fromkeys(backends.BACKENDS, True))
    assert backends.fastest_backends() == []


def test_the_choice_is_kept_for_the_machine_and_for_the_run(bench, monkeypatch, no_export):
    base = tiny.write_model(bench.folder / "base", "llama", hidden_size=128, num_hidden_layers=1)
    recipe = [f"model.name={base}", *STEADY, "data.block_size=128", "train.batch_size=1", "eval.every=off"]
    recipe += ["sample.every=off", "train.steps=2"]

    def trained(name, winner, *settings):
        monkeypatch.setattr(backends, "_trial", lambda: {each: each == winner for each in backends.BACKENDS})
        run = bench.train(*recipe, f"run=runs/{name}", *settings)
        return run, Journal(RunDirectory.at(run)).config.train.cpu_kernels

    def last(run):
        return max((run / "checkpoints").iterdir())

    whole, chosen = trained("whole", "attention")
    halted, chosen_again = trained("halted", "onednn", "train.steps=1")
    assert chosen == chosen_again == ["attention"]
    [kept] = (bench.folder / "cache/lmstream/cpu_kernels").iterdir()
    kept.write_text(json.dumps(dict.fromkeys(backends.BACKENDS, False)))
    lmstream.resume(halted, ["train.steps=2"])
    assert same_weights(last(halted), last(whole))
    kept.write_text("{")
    assert trained("anew", "onednn")[1] == ["onednn"]
    kept.write_text("{}")
    assert backends.fastest_backends() == ["onednn"]
    plain, fixed = trained("fixed", "attention", "train.cpu_kernels=[]")
    assert (fixed, same_weights(last(plain), last(whole))) == ([], False)
