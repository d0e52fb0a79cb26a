"""Tiled MLPs and norms give what `transformers` gives, and hold a slice's activations at a time."""

from functools import partial
from itertools import accumulate

import pytest
import torch
import transformers

from lmstream.engine.model import tiling
from lmstream.engine.model.activation_offload import ActivationOffload
from lmstream.engine.model.compilation import compile_layers, compiling
from lmstream.engine.model.experts import use_grouped_products
from lmstream.engine.model.layers import set_checkpointing
from lmstream.engine.model.tiling import Tiling, tile_length, tileable_modules
from tests.kit import STEADY, column
from tools import tiny, tiny_families

LENGTH, TILE = 70, 24  # the last tile is shorter
TOKENS = torch.randint(400, (2, LENGTH), generator=torch.Generator().manual_seed(0))


def model_of(family, **changes):
    config = tiny_families.tiny_config(transformers.CONFIG_MAPPING[family], "causal")
    config.update(changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tile(model, length=TILE):
    """Returns the last part of the name of each module that is tiled."""
    use_grouped_products(model)
    found = tileable_modules(model.eval(), LENGTH)
    Tiling(found).set_length(length)
    modules = {each.module for each in found}
    return {name.rpartition(".")[2] for name, each in model.named_modules() if each in modules}


def loss_and_gradients(model, **options):
    torch.manual_seed(1)
    loss = model.train()(TOKENS, labels=TOKENS, use_cache=False, **options).loss
    return loss, torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)


NORMS = {"input_layernorm", "post_attention_layernorm", "norm"}


@pytest.mark.parametrize(
    ("family", "changes", "tiled"),
    [
        ("qwen3", {}, {"mlp", "q_norm", "k_norm", *NORMS}),
        ("qwen2_moe", {"output_router_logits": True}, {"experts", "shared_expert", *NORMS}),
        ("gpt2", {"resid_pdrop": 0.0}, {"mlp", "ln_1", "ln_2", "ln_f"}),
        ("gpt2", {"resid_pdrop": 0.1}, {"ln_1", "ln_2", "ln_f"}),
        ("starcoder2", {"residual_dropout": 0.1}, NORMS),  # it calls the function
        ("rwkv", {}, {"pre_ln", "ln1", "ln2", "ln_out"}),  # its feed-forward module reads the token before
    ],
)
def test_tiles_change_only_the_rounding_even_with_dropout_or_a_router_loss(family, changes, tiled):
    model = model_of(family, **changes)
    expected = loss_and_gradients(model)
    assert tile(model) == tiled
    set_checkpointing(model, True)
    torch.testing.assert_close(loss_and_gradients(model), expected)


def test_a_tile_draws_the_same_numbers_in_both_passes():
    """A model with code of its own may keep its rate of dropout where nothing finds it."""
    module = torch.nn.Dropout(0.5)
    Tiling([tiling.Tileable(module)]).set_length(TILE)
    ones = torch.ones(1, LENGTH, 8, requires_grad=True)
    outputs = module(ones)
    outputs.sum().backward()
    assert torch.equal(ones.grad, outputs)


def peak_bytes(model):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        loss_and_gradients(model)
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    return max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def test_a_tiled_mlp_never_holds_the_activations_of_a_whole_block():
    inner = 2048
    model = model_of("llama", intermediate_size=inner, hidden_size=8, head_dim=4, num_hidden_layers=1)
    set_checkpointing(model, True)
    whole, one_activation = peak_bytes(model), TOKENS.numel() * inner * 4
    tile(model, 7)
    assert whole > 4 * one_activation > 4 * (peak_bytes(model) - 500_000)


def test_tiles_are_for_long_blocks_when_memory_is_short():
    on_24_gb = partial(tile_length, width=4096, itemsize=2, memory=24 * 10**9)
    lengths = (4096, 8192, 16384, 81920)
    assert [on_24_gb(each, offloading=False) for each in lengths] == [None, None, None, 10240]
    assert [on_24_gb(each, offloading=True) for each in lengths] == [None, 4096, 4096, 10240]


def test_compiled_layers_are_tiled_and_offload_their_inputs_alone(monkeypatch):
    """The simulated device cannot compile, so the CPU stands in for it here, with streams that do nothing."""
    model = model_of("llama", num_hidden_layers=3)
    expected, graphs, offloaded = loss_and_gradients(model), [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def reserve(_, tensor):
        offloaded.append(tensor.shape)
        return [torch.empty(tensor.numel())]

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr(ActivationOffload, "_reserve", reserve)
    monkeypatch.setattr(torch.cpu.Stream, "record_event", lambda _: None, raising=False)
    monkeypatch.setattr(torch.cpu.Stream, "wait_event", lambda *_: None, raising=False)
    tile(model, LENGTH // 2)
    set_checkpointing(model, True)
    compile_layers(model)
    with compiling(True), ActivationOffload(model, torch.device("cpu")).one_pass():
        torch.testing.assert_close(loss_and_gradients(model), expected)
    assert len(graphs) == 1
    assert set(offloaded) == {(2, LENGTH, 32)} and len(offloaded) in (2, 3)  # by transformers' version


def test_a_run_in_4_bits_on_packed_texts_is_tiled_by_itself_and_learns_the_same(
    bench, monkeypatch, no_export
):
    pytest.importorskip("bitsandbytes")
    model = tiny.write_model(bench.folder / "llama", "llama", num_key_value_heads=1)
    settings = [*STEADY, f"model.name={model}", "data.block_size=64", "train.steps=2", "train.batch_size=2"]
    settings += [
        "lora.rank=2",
        "lora.base=nf4",
        "data.isolate_texts=true",
        "eval.blocks=1",
        "sample.every=off",
    ]
    settings += ["train.activation_checkpointing=true"]
    tiles = []
    monkeypatch.setattr(
        tiling,
        "checkpoint",
        lambda *args, real=tiling.checkpoint, **options: (
            tiles.append(args[1].shape[1]) or real(*args, **options)
        ),
    )
    whole = bench.train(*settings, "run=whole")
    assert not tiles
    monkeypatch.setattr(tiling, "_MLP_SHARE", 0)  # as if the machine were small
    tiled = bench.train(*settings)
    assert set(tiles) == {32}
    for name, kind in [("loss", "train"), ("grad_norm", "train"), ("loss", "eval")]:
        assert column(tiled, name, kind) == pytest.approx(column(whole, name, kind), rel=1e-3)
