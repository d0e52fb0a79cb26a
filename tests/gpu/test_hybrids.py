"""Models with recurrent layers: packing, compiling, and the kernels of flash-linear-attention."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
import torch
from torch.nn import functional

from tests.gpu.inside import ONLY_STEPS, train
from tests.gpu.test_attention import GROUPED, against_each_text_alone, assert_right, change_weights
from tests.gpu.test_compiling import LONG, compilations_and_waits, compile_settings
from tests.kit import STEADY, column
from tools import tiny_tasks

SHAPES = {
    "qwen3_5_text": GROUPED
    | {"layer_types": ["linear_attention", "full_attention"], "initializer_range": 0.2}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_key_value_heads": 1}
    | {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 32}
    | {"num_local_experts": 0, "shared_intermediate_size": 32},
}
SLOW = "recurrent layers run as plain torch code"


@pytest.fixture
def hybrid(bench):
    def write(family):
        folder = tiny_tasks.write_chat_model(bench.folder / family, family, **SHAPES[family])
        if family == "qwen3_5_text":  # a new model forgets within a token or two, which would hide a leak
            change_weights(folder, "A_log", lambda weight: torch.full_like(weight, -4))
        return folder

    return write


@pytest.fixture
def chat(recipe, hybrid):
    def settings(family, *more):
        small = ["train.batch_size=2", "train.micro_batch=2", "train.precision=bf16", *ONLY_STEPS, *STEADY]
        return recipe("llama", "chat", f"model.name={hybrid(family)}", *small, *more)

    return settings


def install_fla(fault=None):
    """A stand-in for the package, which rounds and refuses a CPU. Returns the lengths of its calls."""
    lengths = []

    def delta_rule(q, k, v, g, beta, initial_state=None, use_qk_l2norm_in_kernel=False):
        if not q.is_cuda:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        lengths.append(q.shape[1])
        q, k = (functional.normalize(each.float(), dim=-1) for each in (q, k))
        q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], dim=2)[..., None] for each in (q, k))
        state, outputs = 0 * k[:, 0] if initial_state is None else initial_state, []
        for t in range(q.shape[1]):
            state = state * g[:, t, :, None, None].exp()
            change = (v[:, t] - (state * k[:, t]).sum(-2)) * beta[:, t, :, None]
            state = state + k[:, t] * change[..., None, :]
            outputs.append((state * q[:, t]).sum(-2) * q.shape[-2] ** -0.5)
        output = torch.stack(outputs, dim=1).bfloat16().to(v.dtype)
        if fault and output.requires_grad:
            output.register_hook(fault)
        return output, state

    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        sys.modules[name] = module = module_from_spec(ModuleSpec(name, None))
    module.chunk_gated_delta_rule = module.fused_recurrent_gated_delta_rule = delta_rule
    return lengths


def with_fla(function, *arguments, fault=None):
    lengths = install_fla(fault)
    return function(*arguments), lengths


def without_fla(function, *arguments):
    sys.modules["fla"] = None
    return function(*arguments)


def test_a_gated_delta_network_packs_and_learns_what_each_text_would_alone(gpu, hybrid):
    result = gpu.call(against_each_text_alone, hybrid("qwen3_5_text"), checkpointing=True)
    assert_right(result)
    assert (result.matrices, result.summary) == (0, "variable-length flash attention")


@pytest.mark.parametrize(("family", "most"), [("qwen3_5_text", 1), ("granitemoehybrid", 3)])
def test_a_compiled_chat_run_has_few_shapes_and_waits_no_more_than_others(gpu, bench, chat, family, most):
    settings = chat(family, "train.steps=8", "train.compile=true")
    shapes, waits = gpu.call(shapes_and_waits, settings)
    assert len(shapes) <= most and waits <= 2


def shapes_and_waits(settings):
    shapes = set()

    def note(module, given):
        if module.training and isinstance(module, torch.nn.Embedding):
            shapes.add(given[0].shape)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        _, waits = compilations_and_waits(settings, 7)
    return shapes, waits[-1] - waits[-2]


@pytest.mark.long
def test_padding_to_few_shapes_changes_no_loss(gpu, bench, chat):
    settings = chat("granitemoehybrid", "train.steps=2", "train.precision=fp32", "train.tf32=false")
    gpu.call(train, [*settings, "train.compile=true"])
    plain = bench.folder / "plain"
    gpu.call(train, [*settings, f"run={plain}"])
    for name in ("loss", "grad_norm"):
        assert column(bench.run, name) == pytest.approx(column(plain, name), rel=1e-4)


def test_auto_does_not_compile_a_row_for_each_text(gpu, bench, chat):
    gpu.call(compilations_and_waits, chat("granitemoehybrid", *LONG), 1)
    assert compile_settings(bench.run) == [False]


def test_without_the_kernels_the_start_says_what_to_install(gpu, bench, chat):
    warnings = " ".join(gpu.call(without_fla, train, chat("qwen3_5_text", "train.steps=1"))["warnings"])
    assert SLOW in warnings and "pip install 'lmstream[linear-attention]'" in warnings


def test_with_the_kernels_a_run_uses_them_and_its_export_is_checked(gpu, bench, chat):
    settings = chat("qwen3_5_text", "train.steps=1", "sample.every=1", "sample.tokens=2")
    status, lengths = gpu.call(with_fla, train, settings)
    assert lengths.count(1) and max(lengths) == 128 and lengths.count(128) > 1  # decoding, probe and training
    assert (status["state"], [each for each in status["warnings"] if "no effect" not in each]) == (
        "finished",
        [],
    )
    assert (bench.run / "model/model.safetensors").exists()


def refuse_the_backward_pass(_):
    raise RuntimeError("this Triton produces incorrect results on Hopper")


def halve(gradient):
    return gradient / 2


@pytest.mark.parametrize(
    ("more", "fault", "words"),
    [
        ("seed=0", refuse_the_backward_pass, "fails on this GPU: this Triton"),
        pytest.param("seed=0", halve, "gives other results", marks=pytest.mark.long),
        pytest.param("train.deterministic=true", None, "by timing", marks=pytest.mark.long),
        ("train.device=cpu", None, None),
    ],
    ids=["failing", "wrong", "deterministic", "cpu"],
)
def test_kernels_that_do_not_suit_the_run_are_left_out(gpu, chat, more, fault, words):
    status, lengths = gpu.call(with_fla, train, chat("qwen3_5_text", "train.steps=1", more), fault=fault)
    assert status["state"] == "finished" and len(lengths) == bool(fault)  # only the probe has called them
    assert [words in each for each in status["warnings"] if SLOW in each] == [True] * bool(words)
