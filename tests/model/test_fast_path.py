"""The tuned step against each model's own loss and gradients."""

import copy
import json
from functools import partial

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import lmstream
from lmstream.data.files.listing import list_corpus
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model import chunked_loss
from lmstream.engine.model.flops import ModelFlops
from lmstream.engine.model.loss import ChunkedCrossEntropy
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from lmstream.engine.tasks.masked import masked_task
from tests.kit import STEADY, column, records, same_weights, stored_status
from tools import tiny

WIDE = {"hidden_size": 256, "initializer_range": 0.1}  # enough for the processor's kernels to be used
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {},
    "gemma2": {"head_dim": 16, "num_key_value_heads": 1, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.1},
    "bert": {},
}


def task_of(folder, family, **shape):
    if family == "bert":
        return masked_task(load_model_spec(str(tiny.write_encoder(folder, **shape))), 128, "pack", 0.5)
    return causal_task(load_model_spec(str(tiny.write_model(folder, family, **shape))), 128, "pack")


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def distance(one, other):
    return float((one - other).norm() / other.norm())


def both_ways(task, precision, blocks=5, length=128, scale=1.0):
    """The loss and gradient of lmstream's step, of the model's own, and the engine."""
    model, device = task.objective.load(dropout=0), Device.choose("cpu", precision)
    own = copy.deepcopy(model).train()
    augmented = task.objective.augment(
        {"tokens": np.random.default_rng(0).integers(1, 400, (blocks, length))}
    )
    tokens, targets = torch.from_numpy(augmented["tokens"]), task.objective.count_targets(augmented).sum()
    labels = tokens.where(torch.from_numpy(augmented["chosen"]), -100) if "chosen" in augmented else tokens
    with device.autocast():
        loss = own(
            input_ids=torch.from_numpy(augmented.get("shown", augmented["tokens"])), labels=labels
        ).loss
    (loss * scale).backward()
    engine = Engine.of(model, task, device)
    total = engine.forward_backward(augmented, 3, scale / targets, lambda _: 0, lambda _: None)
    return (total.item() / targets, gradient(model)), (loss.item(), gradient(own)), engine


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_the_models_own(tmp_path, family, monkeypatch):
    monkeypatch.setitem(chunked_loss.CHUNK_LOGITS, "cpu", 30_000)
    fast, own, engine = both_ways(task_of(tmp_path, family, **WIDE, **FAMILIES[family]), "fp32")
    assert isinstance(engine.loss_fn, ChunkedCrossEntropy)
    assert fast[0] == pytest.approx(own[0], rel=1e-5)
    assert distance(fast[1], own[1]) < 1e-5


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bert"])
def test_in_half_precision_it_is_as_accurate_as_the_plain_path(tmp_path, family, precision):
    task = task_of(tmp_path, family, **FAMILIES[family])
    _, exact, _ = both_ways(task, "fp32", 3, 32, scale=1024)
    fast, plain, _ = both_ways(task, precision, 3, 32, scale=1024)
    assert 0 < distance(fast[1], exact[1]) < 1.2 * distance(plain[1], exact[1])
    assert fast[0] == pytest.approx(exact[0], abs=2e-3)


@pytest.mark.parametrize(
    "transform", [chunked_loss.LogitTransform(), chunked_loss.LogitTransform(scale=0.5, cap=2.0)], ids=str
)
def test_the_fused_softmax_gives_the_loss_and_gradients_of_cross_entropy(transform, monkeypatch):
    monkeypatch.setattr(chunked_loss, "FUSED_CHUNK_LOGITS", 1000)
    # Traced as on a GPU, without the seconds that building its kernel takes.
    traced = torch.compile(chunked_loss._softmax, dynamic=False, fullgraph=True, backend="eager")
    monkeypatch.setattr(chunked_loss, "_compiled_softmax", lambda: traced)
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in [(25, 8), (101, 8), (101,)]]
    targets, logits = torch.randint(101, (25,)), torch.nn.functional.linear(*given) * transform.scale
    logits = (logits / transform.cap).tanh() * transform.cap if transform.cap else logits
    own = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    fused = chunked_loss.ChunkedLossFunction.apply(*given, targets, transform, 8.0, True)
    torch.testing.assert_close(fused, own)
    torch.testing.assert_close(torch.autograd.grad(fused, given), torch.autograd.grad(own, given))


def test_a_router_loss_that_the_config_asks_for_is_kept(bench):
    shape = {
        "num_key_value_heads": 1,
        "num_local_experts": 3,
        "output_router_logits": True,
        "router_aux_loss_coef": 0.5,
    }
    fast, own, _ = both_ways(task_of(bench.folder / "base", "mixtral", **shape), "fp32", blocks=3)
    assert fast[0] == pytest.approx(own[0], rel=1e-5)
    assert distance(fast[1], own[1]) < 1e-5


def test_a_model_with_a_loss_of_its_own_keeps_it_and_the_run_says_so(bench):
    mamba = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8, "attn_layer_indices": [1]}
    task = task_of(bench.folder / "base", "bamba", num_key_value_heads=1, z_loss_coefficient=0.1, **mamba)
    fast, own, _ = both_ways(task, "fp32", blocks=3)
    assert fast[0] == pytest.approx(own[0], rel=1e-5)
    assert distance(fast[1], own[1]) < 1e-5
    run = bench.train(f"model.name={bench.folder / 'base'}", "train.steps=1")
    assert "adds a term of its own" in str(stored_status(run)["warnings"])


def test_a_head_that_does_something_unknown_is_found_out(spec):
    task = causal_task(spec, 32, "pack")
    model = task.objective.load()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.clamp(max=15))
    assert "does more" in Engine.of(model, task, Device.choose("cpu", "fp32")).loss_fn.fallback


def test_the_plain_path_learns_the_same(bench):
    recipe = ["train.steps=5", "model.dropout=0"]
    plain = bench.train(*recipe, "train.fast_path=false", "run=runs/plain")
    assert column(bench.train(*recipe), "loss") == pytest.approx(column(plain, "loss"), abs=1e-5)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_wide_model_with_dropout_resumes_bit_for_bit(bench, checkpointing):
    base = tiny.write_model(bench.folder / "base", **WIDE)
    recipe = [f"model.name={base}", *STEADY, "eval.every=off", "sample.every=off"]
    whole = bench.train(*recipe, "train.steps=3", "run=runs/whole")
    bench.train(*recipe, "train.steps=1", f"train.activation_checkpointing={checkpointing}")
    lmstream.resume(bench.run, ["train.steps=3"])
    assert same_weights(bench.run / "model", whole / "model")


def test_the_cost_of_a_pass_is_what_torch_counts(spec):
    model, tokens = causal_task(spec, 32, "pack").objective.load(), torch.ones(3, 32, dtype=torch.long)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    assert ModelFlops.of(model).for_batch(3, 32, 3 * 32) == counter.get_total_flops()


def test_tensorboard_shows_where_the_time_goes(bench):
    run = bench.train("train.steps=3", "checkpoint.every=1")
    last = records(run)[-1]
    assert last["time_shares"].keys() == {"compute", "data", "evaluation", "samples", "saving"}
    assert (sum(last["time_shares"].values()), min(last["time_shares"].values()) > 0) == (
        pytest.approx(1, abs=1e-3),
        True,
    )
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert board.Scalars("time/saving")[-1].value == pytest.approx(last["time_shares"]["saving"])
    assert board.Scalars("train/mfu")[-1].value == pytest.approx(last["mfu"])


def test_profile_writes_a_trace_and_no_run(bench):
    report = bench.cli("profile", *bench.settings(), "--steps", 2, "--json").json
    names = [
        event.get("name") for event in json.loads((bench.folder / "trace.json").read_text())["traceEvents"]
    ]
    assert (names.count("update"), "aten::mm" in names, bench.run.exists()) == (2, True, False)
    assert 0 < sum(report["operations"].values()) <= 1
    bench.cli("profile", *bench.settings(), "--to", "absent/trace.json").refused("absent")


def test_profile_replaces_only_its_own_trace(bench):
    other = bench.write("other.json", '{"traceEvents": []}')
    bench.cli("profile", *bench.settings(), "--to", other).refused("other.json", "another name")
    assert other.read_text() == '{"traceEvents": []}'
    assert [bench.cli("profile", *bench.settings(), "--steps", 1).code for _ in range(2)] == [0, 0]
    assert "trace.json" not in [file.name for file in list_corpus("data.train", str(bench.folder)).files]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_host_asks_for_no_number_during_the_passes(tmp_path, family):
    class Asking(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, given=(), options=None):
            asked.append(operation == torch.ops.aten._local_scalar_dense.default)
            return operation(*given, **options or {})

    task, asked = task_of(tmp_path, family), []
    engine = Engine.of(task.objective.load(), task, Device.choose("cpu", "fp32"))
    with Asking():
        engine.forward_backward({"tokens": np.ones((4, 16), int)}, 1, 1, lambda _: 0, lambda _: None)
    assert (len(asked) > 0, sum(asked)) == (True, 0)


def test_only_training_is_compiled_once_for_all_layers_and_a_failure_is_put_in_words(bench, monkeypatch):
    def backend(graph, _):
        graphs.append(torch.is_grad_enabled())
        if len(graphs) > 1:
            raise OSError("no compiler")
        return graph

    graphs = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    recipe = ["train.steps=2", "model.dropout=0", "eval.every=1"]
    compiled, plain = bench.train(*recipe, "train.compile=true"), bench.train(*recipe, "run=runs/plain")
    assert graphs == [True]
    assert same_weights(compiled / "model", plain / "model")
    bench.cli("resume", compiled, "train.steps=3", "train.batch_size=3").refused(
        "cannot compile", "train.compile=false"
    )
