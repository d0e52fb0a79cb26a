"""`tokenizer train --extend`."""

import json

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, trainers

from lmstream.data.tokenizer.extend import extend_bpe
from lmstream.data.tokenizer.files import LoadedTokenizer
from lmstream.data.tokenizer.tokenizer import Tokenizer
from tools import tiny

GREEK = "αβγδεζηθικλμνξοπ"
PASSAGES = tiny.prose(4000, letters=GREEK).splitlines(keepends=True)


def byte_level():
    backend = tiny.byte_level_tokenizer().backend_tokenizer
    backend.add_special_tokens(["<after>"])  # as in Llama 3, it is not in the model's own table
    return LoadedTokenizer.from_definition(backend.to_str().encode(), {"eos_token": tiny.END})


def byte_fallback():
    """As Llama 2's: it has no Greek letter, and does not split words before it merges."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["<unk>", "</s>"], show_progress=False)
    backend.train_from_iterator([tiny.prose(3000)], trainer)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    definition = json.loads(backend.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return LoadedTokenizer.from_definition(json.dumps(definition).encode(), {"eos_token": "</s>"})


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def pair(request):
    base = request.param()
    return base.pretrained, extend_bpe(base, PASSAGES, len(base.pretrained) + 300).pretrained


def test_old_ids_stay_and_every_new_token_can_be_reached(pair):
    old, new = pair
    assert old.get_vocab().items() <= new.get_vocab().items()
    assert sorted(new.get_vocab().values()) == list(range(len(old) + 300))
    for token in range(len(old), len(new)):
        found = new.backend_tokenizer.model.tokenize(new.convert_ids_to_tokens(token))
        assert [each.id for each in found] == [token]
    unseen = tiny.prose(500, seed=1, letters=GREEK)
    assert len(new.encode(unseen)) < len(old.encode(unseen)) / 3


@given(st.text(GREEK + tiny.LATIN + " .\né🙂"))
def test_no_text_is_changed_or_takes_more_tokens(pair, text):
    old, new = pair
    assert new.decode(ids := new.encode(text)) == text
    assert len(ids) <= len(old.encode(text))


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_numbers_are_spelt_as_before(make):
    base, numbers = make(), "1984 20 100"
    new = extend_bpe(base, [f"{each} {numbers}" for each in PASSAGES], len(base.pretrained) + 300)
    assert new.pretrained.encode(numbers) == base.pretrained.encode(numbers)


def test_two_extensions_of_one_size_are_told_apart():
    texts = (tiny.prose(2000, letters=letters).splitlines() for letters in (GREEK, "აბგდევზთიკლმ"))
    one, other = (Tokenizer(extend_bpe(byte_level(), each, 500).pretrained, 0) for each in texts)
    assert (one.size, one.fingerprint != other.fingerprint) == (other.size, True)


def test_a_run_keeps_the_embedding_of_every_old_id(bench):
    corpus = f"data.train={bench.write('greek.txt', ''.join(PASSAGES))}"
    command = ["tokenizer", "train", *bench.settings(corpus), "--extend", "--to", "more"]
    bench.cli(*command, "--size", 300).refused("400 tokens already")
    bench.cli(*command, "--kind", "sentencepiece").refused("--kind")
    bench.cli("tokenizer", "train", corpus, "--extend", "--to", "more").refused("model.name")
    assert bench.cli(*command, "--size", 600, "--json").json["size"] == 600
    run = bench.train(corpus, "model.tokenizer=./more", "train.steps=1", "train.lr=0")
    old, new = (
        transformers.AutoModelForCausalLM.from_pretrained(each).get_input_embeddings().weight
        for each in (bench.model, run / "model")
    )
    assert (len(new), torch.equal(new[:400], old)) == (600, True)
