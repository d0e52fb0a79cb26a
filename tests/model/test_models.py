import json
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from lmstream.base.errors import InputError
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.model.weights import open_model
from tests.kit import column, edit_weights, same_weights
from tools import tiny

FAMILIES = {
    "gpt_neox": {},
    "llama": {"tie_word_embeddings": True, "attention_dropout": 0.1},
    "gemma2": {"head_dim": 16, "num_key_value_heads": 1},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "mixtral": {"num_key_value_heads": 1, "num_local_experts": 3},
    "bloom": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_architectures_train_resume_exactly_and_load_in_transformers(bench, family):
    base = tiny.write_model(bench.folder / "base", family, **FAMILIES[family])
    recipe = [f"model.name={base}", "train.schedule=constant", "train.warmup_steps=0", "train.lr=1e-2"]
    whole = bench.train(*recipe, "train.steps=6", "run=runs/whole")
    bench.train(*recipe, "train.steps=3")
    run = bench.train(*recipe, "train.steps=6")
    assert same_weights(run / "model", whole / "model")
    assert column(run, "loss", "eval")[-1] < column(run, "loss", "eval")[0]
    assert "===== step 6 =====" in (run / "sample.txt").read_text()
    assert transformers.pipeline("text-generation", str(run / "model"))("ab", max_new_tokens=3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_stored_in_half_precision_trains_in_fp32_and_exports_as_it_came(bench, dtype):
    base = tiny.write_model(bench.folder / "base", "gpt_neox", dtype)
    bench.train(f"model.name={base}", "train.steps=2")
    run = bench.train(f"model.name={base}", "train.steps=4")
    assert (
        bench.cli("export", "--to", "as-base").code
        == bench.cli("export", "--to", "full", "--dtype", "fp32").code
        == 0
    )
    expected = {run / "checkpoints/step-00000004": torch.float32, run / "model": dtype}
    for folder, wanted in (
        expected | {bench.folder / "as-base": dtype, bench.folder / "full": torch.float32}
    ).items():
        assert all(
            each.dtype == wanted and each.isfinite().all()
            for each in load_file(folder / "model.safetensors").values()
        )
        assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == wanted


def test_tied_embeddings_stay_one_tensor_and_the_export_gives_the_same_logits(bench):
    bench.train("train.steps=2")
    run = bench.train("train.steps=4")
    saved, exported = map(
        transformers.AutoModelForCausalLM.from_pretrained, (run / "checkpoints/step-00000004", run / "model")
    )
    assert exported.lm_head.weight is exported.transformer.wte.weight
    assert torch.equal(saved(torch.arange(9)[None]).logits, exported(torch.arange(9)[None]).logits)


def test_tokenizer_files_and_odd_generation_settings_are_copied_as_they_were(bench):
    base = tiny.write_model(bench.folder / "base")
    (base / "generation_config.json").write_text(
        json.dumps({"do_sample": False, "temperature": 0.6, "eos_token_id": 0})
    )
    (base / "tokenizer.json").write_text(json.dumps(json.loads((base / "tokenizer.json").read_text())))
    run = bench.train(f"model.name={base}", "train.steps=1")
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (run / "model" / name).read_bytes() == (base / name).read_bytes()


def test_a_larger_embedding_table_is_left_alone(bench):
    base = tiny.write_model(bench.folder / "base", vocab_size=2000)
    run = bench.train(f"model.name={base}", "train.steps=1", "sample.tokens=30")
    assert len(load_file(run / "model/model.safetensors")["transformer.wte.weight"]) == 2000
    assert "===== step 1 =====" in (run / "sample.txt").read_text()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: tiny.write_model(folder, vocab_size=399), ["400 ids", "399 embeddings"]),
        (lambda folder: tiny.write_model(folder, "bert"), ["not a causal model"]),
        (
            lambda folder: edit_weights(folder, lambda weights: weights.pop("transformer.ln_f.weight")),
            ["ln_f.weight"],
        ),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), ["cannot load the weights"]),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], ["no tokenizer files"]),
        (lambda folder: (folder / "config.json").unlink(), ["no config.json"]),
    ],
)
def test_a_model_that_cannot_learn_is_refused_before_the_first_step(bench, spoil, words):
    spoil(base := tiny.write_model(bench.folder / "base"))
    bench.cli("train", *bench.settings(f"model.name={base}")).refused(str(base), *words)


def test_robertas_514_positions_mean_512(bench):
    base = tiny.write_model(bench.folder / "base", "roberta", max_position_embeddings=514, is_decoder=True)
    bench.cli("train", *bench.settings(f"model.name={base}", "data.block_size=513")).refused("at most 512")
    run = bench.train(f"model.name={base}", "data.block_size=null", "train.steps=1", "train.batch_size=1")
    assert column(run, "tokens") == [512]


def test_weights_are_as_readable_as_the_files_beside_them(bench):
    folder = bench.train("train.steps=1") / "model"
    assert (folder / "model.safetensors").stat().st_mode == (bench.corpus / "a.txt").stat().st_mode


def test_a_missing_weight_is_an_error_in_a_body_that_has_no_one_name(tmp_path):
    config = transformers.T5Config(vocab_size=400, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.T5Model(config).save_pretrained(tmp_path)
    tiny.byte_level_tokenizer().save_pretrained(tmp_path)
    load = partial(
        open_model, load_model_spec(str(tmp_path)), transformers.AutoModelForQuestionAnswering, config, True
    )
    assert load().new_weights == ["qa_outputs.bias", "qa_outputs.weight"]
    edit_weights(tmp_path, lambda weights: weights.pop("encoder.final_layer_norm.weight"))
    with pytest.raises(InputError, match="final_layer_norm"):
        load()


def test_other_labels_than_a_trained_head_has_are_named_as_the_cause(tmp_path):
    auto, base = transformers.AutoModelForSequenceClassification, tiny.write_encoder(tmp_path)
    auto.from_pretrained(base).save_pretrained(base)
    with pytest.raises(InputError, match=r"data\.labels"):
        open_model(
            load_model_spec(str(base)),
            auto,
            transformers.AutoConfig.from_pretrained(base, num_labels=3),
            False,
        )
