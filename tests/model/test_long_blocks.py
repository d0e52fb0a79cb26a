"""Long blocks give what stock transformers gives, and hold no matrix of tokens by tokens."""

import json
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lmstream.engine.model.attention import long_attention
from lmstream.engine.model.attention.long_attention import chunked_attention
from lmstream.engine.model.fast_path import skip_mask_checks, skip_packing_check
from tests.kit import column
from tools import tiny

LENGTH = 97  # the last chunk has one query
TOKENS = torch.randint(16, (2, LENGTH), generator=torch.Generator().manual_seed(0))
TEXTS = [(5, 50, 1, 41), (32, 65)]
INPUTS = {
    "plain": {},
    "packed": {"position_ids": torch.stack([torch.cat([*map(torch.arange, row)]) for row in TEXTS])},
    "padded": {"attention_mask": (torch.arange(LENGTH) < torch.tensor([[LENGTH], [40]])).long()},
}
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
SHARED = {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
SHAPES = {
    "llama": {},
    "mistral": {"sliding_window": 20},
    "gemma3_text": MIXED,
    "gemma4_text": MIXED | SHARED | {"hidden_size_per_layer_input": 0, "global_head_dim": 4},
}


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, given=(), options=None):
        result = operation(*given, **options or {})
        sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.fixture
def short_chunks(monkeypatch):
    for name, value in {"LONGEST_DENSE": 32, "CHUNK_QUERIES": 16, "_KEY_MULTIPLE": 2}.items():
        monkeypatch.setattr(long_attention, name, value)


def model_of(family, **shape):
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | shape, initializer_range=0.3)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def loss_and_gradients(model, autocast=False, **inputs):
    torch.manual_seed(0)
    with torch.autocast("cpu", enabled=autocast):
        loss = model(input_ids=TOKENS, labels=TOKENS, use_cache=False, **inputs).loss
    gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return loss, torch.cat([each.flatten() for each in gradients])


def checkpoint_activations(model):
    word = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    getattr(model, f"{word}_checkpointing_enable")({"use_reentrant": False})


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("family", SHAPES)
def test_loss_and_gradients_are_those_of_stock_transformers(short_chunks, family, inputs):
    model = model_of(family, **SHAPES[family])
    stock = loss_and_gradients(model, **INPUTS[inputs])
    checkpoint_activations(model)
    with chunked_attention(model), Largest() as largest:
        torch.testing.assert_close(loss_and_gradients(model, **INPUTS[inputs]), stock)
    assert largest.elements < LENGTH**2


@pytest.mark.parametrize("skipping", [skip_packing_check, skip_mask_checks])
def test_unpacked_blocks_hold_no_matrix_without_the_checks_that_wait_for_a_gpu(short_chunks, skipping):
    model = model_of("llama")
    stock = loss_and_gradients(model)
    with skipping(), chunked_attention(model), Largest() as largest:
        torch.testing.assert_close(loss_and_gradients(model), stock)
    assert largest.elements < LENGTH**2


def test_autocast_gives_nearly_the_gradients_of_stock_transformers(short_chunks):
    model = model_of("llama")
    _, stock = loss_and_gradients(model, autocast=True, **INPUTS["packed"])
    with chunked_attention(model):
        _, chunked = loss_and_gradients(model, autocast=True, **INPUTS["packed"])
    assert (chunked - stock).norm() < 0.03 * stock.norm()


def test_the_backward_pass_repeats_the_dropout_of_the_forward_pass(short_chunks):
    model = model_of("llama", attention_dropout=0.5, num_attention_heads=2)
    checkpoint_activations(model)
    with chunked_attention(model):
        with Largest() as largest:
            loss, gradient = loss_and_gradients(model)
        weights = torch.nn.utils.parameters_to_vector(model.parameters())
        torch.nn.utils.vector_to_parameters(weights + 1e-3 * gradient / gradient.norm(), model.parameters())
        slope = (loss_and_gradients(model)[0] - loss) / 1e-3
    assert slope.item() == pytest.approx(gradient.norm().item(), rel=0.01)
    assert largest.elements < LENGTH**2


def test_a_model_that_computes_with_its_mask_gets_the_whole_mask(short_chunks):
    model = model_of("doge")
    stock = loss_and_gradients(model, **INPUTS["packed"])
    with chunked_attention(model):
        torch.testing.assert_close(loss_and_gradients(model, **INPUTS["packed"]), stock)


def test_a_short_block_is_computed_bit_for_bit_as_before():
    model, results = model_of("mistral", sliding_window=20, attention_dropout=0.1), []
    for context in (nullcontext(), chunked_attention(model)):
        with context:
            results.append(loss_and_gradients(model, **INPUTS["packed"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_run_with_32768_packed_tokens_holds_no_matrix_of_tokens_by_tokens(bench):
    length, shape = 32768, {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    base = tiny.write_model(bench.folder / "base", "llama", max_position_embeddings=length, **shape)
    lines = [json.dumps({"text": tiny.prose(100, seed)}) for seed in range(150)]
    corpus = bench.write("texts.jsonl", "\n".join(lines))
    data = [
        f"data.train={corpus}",
        "data.short_texts=pack",
        f"data.block_size={length}",
        "data.isolate_texts=true",
    ]
    train = ["train.steps=1", "train.batch_size=1", "train.activation_checkpointing=true"]
    with Largest() as largest:
        run = bench.train(f"model.name={base}", *data, *train, "eval.every=off", "sample.every=off")
    assert column(run, "loss") == pytest.approx([6], abs=0.1)
    assert length < largest.elements <= length**2 / 32
