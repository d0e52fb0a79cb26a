"""Batches and a kept cache save work in generating, and change no token."""

import random

import pytest
import torch
import transformers

from lmstream.engine.tasks.generation import GREEDY, PrefixCache, generate, generate_greedily
from tools import tiny

TOKENS, STOPS = 6, list(range(100))  # so many that replies end at different lengths
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}
SHAPES = {
    "gpt2": {},
    "llama": {},
    "mistral": {"sliding_window": 8, "num_key_value_heads": 1},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 19, "pad_token_id": 0},
    "prophetnet": {"num_decoder_layers": 2, "num_decoder_attention_heads": 2, "decoder_ffn_dim": 64},
    "rwkv": {"attention_hidden_size": 32, "intermediate_size": 64},  # it reads its padding
}


def model_of(family, dtype=torch.float32):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": tiny.VOCABULARY, "intermediate_size": 64}
    if family == "prophetnet":  # it counts the layers of its two halves apart
        del sizes["num_hidden_layers"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | SHAPES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(0, 0.3)
    model.generation_config = transformers.GenerationConfig()
    return model


def ids_of(length):
    return random.Random(length).choices(range(tiny.VOCABULARY), k=length)


def plain(model, context, tokens=TOKENS):
    ids = torch.tensor([context])
    options = {"attention_mask": torch.ones_like(ids), "eos_token_id": STOPS, "pad_token_id": 0}
    return model.generate(ids, max_new_tokens=tokens, do_sample=False, **options)[0, len(context) :].tolist()


def shapes_read(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize(
    ("family", "dtype", "is_batched"),
    [
        ("gpt2", torch.float32, True),
        ("mistral", torch.float32, True),
        ("phi3", torch.float32, False),
        ("rwkv", torch.float32, False),
        ("llama", torch.bfloat16, False),
    ],
)
def test_contexts_are_continued_together_only_where_each_gets_its_own_reply(family, dtype, is_batched):
    model, contexts = model_of(family, dtype), [ids_of(length) for length in (30, 1, 17, 5, 22, 9, 12, 3)]
    expected = [plain(model, each) for each in contexts]
    assert len(set(map(len, expected))) > 1
    shapes = shapes_read(model)
    assert list(generate_greedily(model, contexts, TOKENS, None, STOPS)) == expected
    assert ((len(contexts), 30) in shapes) == is_batched


def test_a_context_near_the_models_limit_shortens_no_other_reply():
    model, contexts = model_of("llama"), [ids_of(length) for length in (20, 2, 5, 3)]
    expected = [plain(model, each[-6:], min(8, 12 - len(each[-6:]))) for each in contexts]
    assert list(generate_greedily(model, contexts, 8, 12, STOPS)) == expected


def test_a_batch_that_does_not_fit_is_continued_row_by_row():
    def refuse_batches(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    model, contexts = model_of("llama"), [ids_of(length) for length in (7, 2, 5)]
    model.get_input_embeddings().register_forward_pre_hook(refuse_batches)
    assert list(generate_greedily(model, contexts, TOKENS, None, STOPS)) == [
        plain(model, each) for each in contexts
    ]


@pytest.mark.parametrize(
    ("family", "is_kept"), [("llama", True), ("mistral", False), ("phi3", False), ("prophetnet", False)]
)
def test_a_conversation_is_read_only_from_where_it_differs(family, is_kept):
    model, cache, first = model_of(family), PrefixCache(), ids_of(20)
    second = first + plain(model, first) + ids_of(4)
    edited = first[:10] + ids_of(7)
    turns = [(first, 20), (second, 5), (edited, 7), (edited, 1), (ids_of(9), 9)]
    expected, shapes = [plain(model, context) for context, _ in turns], shapes_read(model)
    for (context, new), reply in zip(turns, expected, strict=True):
        shapes.clear()
        assert generate(model, context, TOKENS, None, STOPS, GREEDY, cache=cache) == reply
        assert shapes[0] == (1, new if is_kept else len(context))


def test_a_model_that_looks_ahead_reads_the_whole_conversation_again():
    model, cache, first = model_of("llama"), PrefixCache(), ids_of(20)
    model.get_input_embeddings().register_forward_hook(lambda _, __, out: out + out.mean(1, keepdim=True))
    for context in (first, first + ids_of(9)):
        assert generate(model, context, TOKENS, None, STOPS, GREEDY, cache=cache) == plain(model, context)


def test_an_interrupted_reply_leaves_nothing_in_the_cache():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, cache, context = model_of("llama"), PrefixCache(), ids_of(20)
    generate(model, context[:10], TOKENS, None, STOPS, GREEDY, cache=cache)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate(model, context, TOKENS, None, STOPS, GREEDY, cache=cache)
    assert generate(model, context, TOKENS, None, STOPS, GREEDY, cache=cache) == plain(model, context)
