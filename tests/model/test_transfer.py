"""A model with another tokenizer than its own."""

import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from tests.kit import STEADY, column, same_weights, stored_status
from tools import tiny


def write_tokenizer(folder, size=tiny.VOCABULARY):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<pad>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([tiny.prose(3000, letters=tiny.CYRILLIC)], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="<pad>"
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def russian(bench):
    bench.write("corpus/a.txt", tiny.prose(3000, letters=tiny.CYRILLIC))
    return write_tokenizer(bench.folder / "tokenizer", 500)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_at_the_same_size_shared_tokens_keep_their_rows_and_new_ones_start_from_their_spelling(
    tmp_path, family
):
    base, other = tiny.write_model(tmp_path / "base", family), write_tokenizer(tmp_path / "tokenizer")
    old, new = map(transformers.AutoTokenizer.from_pretrained, (base, other))
    before = transformers.AutoModelForCausalLM.from_pretrained(base)
    after = causal_task(load_model_spec(str(base), str(other)), 8, "pack").objective.load()
    assert len(old) == len(new)
    assert (after.get_input_embeddings().weight is after.get_output_embeddings().weight) == (family == "gpt2")
    kinds = set()
    for table in ("get_input_embeddings", "get_output_embeddings"):
        was, now = (getattr(model, table)().weight for model in (before, after))
        assert torch.equal(now[new.eos_token_id], was[old.eos_token_id])
        for name, token in new.get_vocab().items():
            text = new.decode([token])
            if token > new.eos_token_id and "\ufffd" not in text:
                ids = [old.get_vocab()[name]] if name in old.get_vocab() else old(text)["input_ids"]
                torch.testing.assert_close(now[token], was[ids].mean(0))
                kinds.add(len(ids) > 1)
    assert kinds == {False, True}


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "bert", "roberta"])
def test_each_architecture_takes_a_new_tokenizer_resumes_exactly_and_loads_in_transformers(
    bench, russian, family
):
    masked = "bert" in family
    base = (tiny.write_encoder if masked else tiny.write_model)(bench.folder / "base", family)
    recipe = [
        f"model.name={base}",
        f"model.tokenizer={russian}",
        f"task={'masked' if masked else 'causal'}",
        *STEADY,
    ]
    whole = bench.train(*recipe, "train.steps=4", "run=runs/whole")
    bench.train(*recipe, "train.steps=2")
    run = bench.train(*recipe, "train.steps=4")
    assert same_weights(run / "model", whole / "model")

    loaded = transformers.pipeline("fill-mask" if masked else "text-generation", str(run / "model"))
    model, tokenizer = loaded.model, loaded.tokenizer
    assert len(model.get_output_embeddings().weight) == model.config.vocab_size == len(tokenizer) >= 500
    block = bench.cli("peek", "--step", 1, "--json").json["blocks"][0]
    assert tokenizer.decode(block["tokens"]) == block["text"]
    assert model.config.pad_token_id == tokenizer.pad_token_id
    if masked:
        assert loaded(f"аб {tokenizer.mask_token}")
        assert (block["tokens"][0], block["tokens"][-1]) == (tokenizer.cls_token_id, tokenizer.sep_token_id)
    else:
        assert (
            model.generation_config.eos_token_id == model.config.eos_token_id == tokenizer.eos_token_id == 1
        )
        assert loaded("аб", max_new_tokens=2)


def test_transfer_starts_nearer_than_reused_ids_or_random_rows(bench, russian):
    trained = bench.train("train.steps=30", "train.lr=1e-2", "run=runs/base") / "model"
    recipe = [f"model.name={trained}", f"model.tokenizer={russian}", "train.steps=1"]
    first = {
        start: column(bench.train(*recipe, f"model.embeddings={start}", f"run=runs/{start}"), "loss", "eval")[
            0
        ]
        for start in ("transfer", "reuse", "random")
    }
    assert first["transfer"] < min(first["reuse"], first["random"]) - 0.5


def test_a_model_that_has_that_tokenizer_already_is_left_as_it_is(bench, russian):
    adapted = bench.train(f"model.tokenizer={russian}", "train.steps=2", "run=runs/first") / "model"
    run = bench.train(f"model.name={adapted}", f"model.tokenizer={russian}", "train.steps=1", "train.lr=0")
    assert same_weights(run / "model", adapted)


def test_a_model_with_no_tokenizer_takes_the_given_one_for_its_own_and_says_so(bench):
    base = tiny.write_model(bench.folder / "base")
    for path in base.glob("tokenizer*"):
        path.unlink()
    run = bench.train(f"model.name={base}", f"model.tokenizer={bench.model}", "train.steps=1", "train.lr=0")
    assert same_weights(run / "model", base)
    assert "has no tokenizer files" in str(stored_status(run)["warnings"])
    scored = bench.cli(
        "eval", base, f"model.tokenizer={bench.model}", "data.eval=corpus", "data.block_size=32", "--json"
    )
    assert scored.json["loss"] == pytest.approx(column(run, "loss", "eval")[0], abs=0.05)


def test_from_scratch_needs_no_weights_and_draws_its_own_from_the_seed(bench, russian):
    (tiny.write_model(bench.folder / "base") / "model.safetensors").unlink()
    recipe = ["model.name=./base", "model.from_scratch=true", f"model.tokenizer={russian}", *STEADY]
    whole, other = (
        bench.train(*recipe, "train.steps=4", f"seed={seed}", f"run=runs/{seed}") for seed in (0, 1)
    )
    bench.train(*recipe, "train.steps=2")
    run = bench.train(*recipe, "train.steps=4")
    assert (same_weights(run / "model", whole / "model"), same_weights(run / "model", other / "model")) == (
        True,
        False,
    )
    assert json.loads((run / "model/config.json").read_text())["vocab_size"] == 500


def test_lora_trains_the_embeddings_of_a_new_vocabulary(bench, russian):
    recipe = [f"model.tokenizer={russian}", "lora.rank=2", *STEADY]
    whole = bench.train(*recipe, "train.steps=4", "run=runs/whole")
    bench.train(*recipe, "train.steps=2")
    run = bench.train(*recipe, "train.steps=4")
    assert same_weights(run / "model", whole / "model")
    base, merged = (
        transformers.AutoModelForCausalLM.from_pretrained(run / name) for name in ("base", "model")
    )
    assert not torch.equal(base.lm_head.weight, merged.lm_head.weight)
    assert torch.equal(base.transformer.wpe.weight, merged.transformer.wpe.weight)
    assert bench.cli("eval", run / "model", "--json").json["loss"] == pytest.approx(
        column(run, "loss", "eval")[-1], abs=1e-5
    )


@pytest.mark.parametrize("wordpiece", [False, True])
def test_one_added_token_changes_no_other(bench, wordpiece):
    base = tiny.write_encoder(bench.folder / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    if wordpiece:
        names = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *(mark + each for mark in ("", "##") for each in f"{tiny.LATIN}.,!?"),
        ]
        tokenizer = transformers.BertTokenizer({name: token for token, name in enumerate(names)})
        tokenizer.save_pretrained(base)
    size = len(tokenizer)
    tokenizer.add_tokens(["abab"])
    tokenizer.save_pretrained(bench.folder / "larger")
    run = bench.train(
        f"model.name={base}", "model.tokenizer=./larger", "task=masked", "train.lr=0", "train.steps=1"
    )
    before, after = (
        transformers.AutoModelForMaskedLM.from_pretrained(each).get_output_embeddings()
        for each in (base, run / "model")
    )
    assert len(after.weight) == size + 1
    assert torch.equal(after.weight[:size], before.weight[:size])
    assert torch.equal(after.bias[:size], before.bias[:size])


def test_a_masked_model_from_scratch_needs_only_its_config(bench, russian):
    base = bench.folder / "base"
    transformers.AutoConfig.from_pretrained(tiny.write_encoder(bench.folder / "whole")).save_pretrained(base)
    run = bench.train(
        f"model.name={base}",
        "model.from_scratch=true",
        f"model.tokenizer={russian}",
        "task=masked",
        "train.steps=1",
    )
    assert transformers.pipeline("fill-mask", str(run / "model"))("аб<mask>")


def test_mpnet_takes_two_tokens_fewer_than_its_config_says(bench):
    run = bench.train(
        f"model.name={tiny.write_encoder(bench.folder / 'base', 'mpnet')}",
        "task=masked",
        "data.block_size=null",
        "train.steps=1",
    )
    assert column(run, "tokens") == [8 * (tiny.POSITIONS - 2)]


@pytest.mark.parametrize("setting", ["model.embeddings=random", "lora.alpha=32"])
def test_a_setting_that_would_do_nothing_is_refused(bench, setting):
    bench.cli("train", *bench.settings(setting)).refused("no effect")
