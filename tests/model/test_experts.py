"""Fused experts take LoRA and 4 bits, and multiply in the run's precision. peft is the reference."""

import copy
import json
import warnings
import weakref

import bitsandbytes
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import lmstream
from lmstream.base.config.schema import LoraSettings
from lmstream.engine.model import quantized
from lmstream.engine.model.compilation import compile_layers, compiling
from lmstream.engine.model.experts import fused_experts
from lmstream.engine.model.flops import ModelFlops
from lmstream.engine.model.lora import add_adapters, describe_adapters
from lmstream.engine.model.placement import Placement, WeightFormat
from tests.kit import STEADY, column, same_weights
from tools.tiny_families import tiny_config, write_family

CPU, TOKENS = torch.device("cpu"), torch.arange(5, 29).view(2, -1)
AUTO = transformers.AutoModelForCausalLM
LORA = ["lora.rank=4", "train.lr=1e-2", "sample.every=off", "eval.blocks=2", *STEADY]
# One for each layout: plain, transposed with biases, without a gate, and Llama 4's own.
FAMILIES = {
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 12},
    "mixtral": {},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "gpt_oss": {},
    "nemotron_h": {},
    "llama4_text": {},
}


def build(family):
    torch.manual_seed(0)
    config = tiny_config(transformers.CONFIG_MAPPING[family], "causal")
    config.update(FAMILIES.get(family, {}))
    model = AUTO.from_config(config, experts_implementation="eager").eval()
    for experts in fused_experts(model):
        for each in experts.module.parameters():
            each.data.normal_(0, 0.2)
    return model


def adapted(family, **settings):
    """Returns the model with random adapters, and a copy that runs as peft and transformers run it."""
    model = build(family)
    add_adapters(model, LoraSettings(rank=4, **settings), [])
    for each in model.parameters():
        if each.requires_grad:
            each.data.normal_(0, 0.1)
    reference = copy.deepcopy(model)
    for experts in fused_experts(reference):
        del experts.outermost.forward, experts.module.forward
    return model, reference


def logits_and_gradients(model):
    logits = model(input_ids=TOKENS, use_cache=False).logits
    logits.square().mean().backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return logits.detach(), torch.cat(gradients)


def assert_near(found, expected, share=1e-4):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() < share * other.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_adapted_experts_compute_what_peft_does(family):
    model, reference = adapted(family)
    assert "expert tensors" in describe_adapters(model)
    assert "not on" not in describe_adapters(model)
    assert_near(logits_and_gradients(model), logits_and_gradients(reference))


@pytest.mark.parametrize("family", FAMILIES)
def test_experts_in_4_bits_compute_what_their_rounded_weights_do(family):
    model, reference = adapted(family)
    weights = WeightFormat("fp32", lora=True, quantized=True)
    planned = weights.quantized_weights(model)
    for name in planned:
        weight = reference.get_parameter(name)
        packed = bitsandbytes.functional.quantize_4bit(
            weight.data, quant_type="nf4", compress_statistics=True
        )
        weight.data = bitsandbytes.functional.dequantize_4bit(*packed)
    flops = ModelFlops.of(model)
    Placement(model, weights, CPU).place_all()
    assert {name for name, each in model.named_parameters() if each.dtype == torch.uint8} == set(planned)
    assert {each.dtype for experts in fused_experts(model) for each in experts.weights.values()} == {
        torch.uint8
    }
    assert ModelFlops.of(model) == flops
    assert_near(logits_and_gradients(model), logits_and_gradients(reference), 1e-3)


def test_a_tensor_too_large_for_one_kernel_is_packed_in_parts(monkeypatch):
    monkeypatch.setattr(quantized, "MOST_AT_ONCE", 2000)
    experts = fused_experts(build("qwen3_moe"))[0].module
    weight = experts.gate_up_proj
    assert_near(
        [quantized.NF4Experts(experts, "gate_up_proj", torch.float32, CPU).unpack()], [weight.mT], 0.1
    )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_one_tensor_of_experts_is_unpacked_at_a_time(monkeypatch, checkpointing):
    model, _ = adapted("mixtral")
    Placement(model, WeightFormat("fp32", lora=True, quantized=True), CPU).place_all()
    if checkpointing:
        with warnings.catch_warnings(action="ignore"):  # its newer name is not in every version
            model.gradient_checkpointing_enable({"use_reentrant": False})
    unpack, storages, alive = quantized.NF4Experts.unpack, [], []

    def watched(self):
        storages.append(weakref.ref((matrices := unpack(self)).untyped_storage()))
        alive.append(sum(each() is not None for each in storages))
        return matrices

    monkeypatch.setattr(quantized.NF4Experts, "unpack", watched)
    logits_and_gradients(model.train())
    assert alive == [1] * 4 * (3 if checkpointing else 2)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__.split(".")[0])
        if func is torch.ops.aten._grouped_mm.default:
            self.dtypes += [args[0].dtype, args[1].dtype]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_fp32_experts_multiply_in_groups_in_the_precision_of_autocast(family, dtype):
    model = build(family)
    reference = copy.deepcopy(fused_experts(model)[0].module)
    Placement(model, WeightFormat(), CPU).place_all()
    experts = fused_experts(model)[0].module
    hidden = torch.randn(24, model.config.hidden_size)
    scores, chosen = torch.rand(24, experts.num_experts).topk(2)

    def run(module, autocast):
        with torch.autocast("cpu", dtype, enabled=autocast):
            outputs = module(hidden, chosen, scores)
        outputs.square().sum().backward()
        return [outputs, *(each.grad for each in module.parameters())]

    with Operations() as seen:
        found = run(experts, autocast=True)
    assert seen.dtypes == [dtype] * 2 * 5  # two products, their weights' gradients, and the one between them
    assert not seen.names & {"_local_scalar_dense", "nonzero", "mm", "grouped_mm_fallback"}
    assert_near(found, run(reference, autocast=False), 0.02)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text"])
def test_flops_count_the_experts_that_a_token_uses(family):
    settings, model = FAMILIES[family], build(family)
    frozen = 4 * sum(each.numel() for each in model.model.layers.parameters() if each.ndim == 2)
    add_adapters(model, LoraSettings(rank=8, expert_rank=3, targets=["experts"]), [])
    width, inner = model.config.hidden_size, settings["moe_intermediate_size"]
    one_expert = 4 * 3 * width * inner + 6 * 3 * (2 * width + 3 * inner)
    used = settings.get("num_experts_per_tok") or settings["top_k_experts"]
    assert ModelFlops.of(model).per_token == pytest.approx(
        frozen + len(model.model.layers) * used * one_expert
    )


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_new_adapters_change_nothing_and_their_outputs_learn_first(family):
    model = build(family)
    before = model(input_ids=TOKENS).logits
    add_adapters(model, LoraSettings(rank=4, targets=["experts.gate_up_proj"]), [])
    assert_near(logits_and_gradients(model)[:1], [before])
    adapter = fused_experts(model)[0].outermost
    [learning] = [each for each in adapter.parameters() if each.requires_grad and each.grad.any()]
    assert learning.numel() == adapter.num_experts * 2 * 2 * model.config.intermediate_size


def test_a_null_expert_rank_leaves_the_experts_as_they_are():
    config = lmstream.load_config(
        None, ["model.name=m", "data.train=d", *LORA, "lora.base=nf4", "lora.expert_rank=null"]
    )
    model = build("mixtral")
    add_adapters(model, config.lora, [])
    Placement(model, WeightFormat.of(config, "fp32"), CPU).place_all()
    assert describe_adapters(model) == "LoRA of rank 4 on 8 weights, not on 4 expert tensors"
    assert {each.dtype for name, each in model.named_parameters() if "experts" in name} == {torch.float32}


def expert_tensors(folder):
    weights = AUTO.from_pretrained(folder).state_dict()
    return [each for name, each in weights.items() if ".experts." in name]


def test_the_usual_targets_reach_the_experts_through_resume_merging_and_averaging(bench):
    base = write_family(bench.folder / "base", "causal", "qwen2_moe")
    recipe = [f"model.name={base}", *LORA, "lora.targets=[gate_proj,up_proj,down_proj]", "lora.dropout=0.1"]
    whole = bench.train(*recipe, "train.steps=4", "run=runs/whole")
    run = bench.train(*recipe, "train.steps=2")
    lmstream.resume(run, ["train.steps=4", "train.activation_checkpointing=true"])
    assert same_weights(run / "model", whole / "model")
    pairs = zip(expert_tensors(base), expert_tensors(run / "model"), strict=True)
    assert [not torch.equal(*each) for each in pairs] == [True] * 4

    checkpoints = [run / f"checkpoints/step-0000000{step}" for step in (2, 4)]
    assert set(json.loads((checkpoints[1] / "adapter_config.json").read_text())["rank_pattern"].values()) == {
        2
    }
    merged = [
        peft.PeftModel.from_pretrained(AUTO.from_pretrained(base), each).merge_and_unload()
        for each in checkpoints
    ]
    torch.testing.assert_close(AUTO.from_pretrained(run / "model").state_dict(), merged[1].state_dict())
    assert bench.cli("export", "--average", 2, "--format", "adapter", "--to", "mean").code == 0
    found = peft.AutoPeftModel.from_pretrained(bench.folder / "mean").merge_and_unload().state_dict()
    first, second = (each.state_dict() for each in merged)
    torch.testing.assert_close(found, {name: (first[name] + second[name]) / 2 for name in first})


def test_a_run_with_experts_in_4_bits_learns_resumes_and_exports(bench):
    base = write_family(bench.folder / "base", "causal", "qwen3_moe")
    recipe = [f"model.name={base}", *LORA, "lora.base=nf4", "lora.targets=[experts]", "lora.expert_rank=3"]
    whole = bench.train(*recipe, "train.steps=4", "run=runs/whole")
    run = bench.train(*recipe, "train.steps=2")
    lmstream.resume(run, ["train.steps=4"])
    assert same_weights(run / "model", whole / "model")
    losses = column(run, "loss", "eval")
    assert losses[-1] < losses[0]
    checkpoint = run / "checkpoints/step-00000004"
    assert bench.cli("eval", checkpoint, "--json").json["loss"] == pytest.approx(losses[-1], abs=1e-5)
    assert all(".experts." in name for name in load_file(checkpoint / "adapter_model.safetensors"))
    assert bench.cli("export", "--format", "adapter", "--to", "adapter").code == 0


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", {"expert_rank": 2}, "has no fused experts"),
        ("mixtral", {"expert_rank": 2, "targets": ["q_proj"]}, "names no expert"),
        ("mixtral", {"expert_rank": 0, "targets": ["q_proj", "w1"]}, "have no w1"),
    ],
)
def test_a_setting_that_would_adapt_nothing_is_refused(family, settings, words):
    with pytest.raises(lmstream.InputError, match=words):
        add_adapters(build(family), LoraSettings(rank=4, **settings), [])


@pytest.mark.long
def test_several_processes_train_the_experts_adapters_as_one_does(bench):
    base = write_family(bench.folder / "base", "causal", "qwen3_moe")
    recipe = [f"model.name={base}", *LORA, "train.steps=3", "train.router_loss=false", "train.epsilon=1e-4"]
    ways = {
        "fsdp": ["train.parallel=fsdp", "train.activation_checkpointing=true"],
        "ddp": ["train.parallel=ddp", "lora.base=nf4"],
    }
    assert bench.on_processes(2, *([*recipe, *more, f"run=runs/{name}"] for name, more in ways.items())) == [
        0,
        0,
    ]
    for name, more in ways.items():
        alone = bench.train(*recipe, more[1], f"run=runs/{name}-alone")
        found, expected = (expert_tensors(each / "model") for each in (alone.with_name(name), alone))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.long
def test_compiled_layers_keep_no_unpacked_experts():
    model, _ = adapted("mixtral")
    Placement(model, WeightFormat("bf16", lora=True, quantized=True), CPU).place_all()
    saved = []
    watching = torch.autograd.graph.saved_tensors_hooks(
        lambda each: saved.append(each) or each, lambda each: each
    )
    with torch.autocast("cpu", torch.bfloat16):
        expected = logits_and_gradients(model)
        model.zero_grad()
        compile_layers(model)
        with compiling(True), watching:
            found = logits_and_gradients(model)
    assert_near([each.float() for each in found], [each.float() for each in expected], 0.05)
    stacked = [each for each in saved if each.ndim == 3 and len(each) == model.config.num_local_experts]
    assert {min(each.shape[1:]) for each in stacked} == {8}  # the adapters' padded rank


def test_adapters_that_a_hybrid_never_calls_are_named_and_do_not_stop_4_bits():
    model, _ = adapted("jamba")
    Placement(model, WeightFormat("fp32", lora=True, quantized=True), CPU).place_all()
    logits_and_gradients(model)
    idle = [name for name, each in model.named_parameters() if "lora_A" in name and each.grad is None]
    assert idle and f"without effect on {len(idle)} (dt_proj" in describe_adapters(model)
