"""A model goes out as it came in: with its class, its towers, and the tensor names of its files."""

import json
import os
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lmstream
from lmstream.data.tokenizer.sample import TokenSample
from lmstream.engine.device import spill
from lmstream.engine.model import saving
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from lmstream.training.export.model_folder import ExportMismatchError, write_export
from tests.kit import STEADY, edit_weights, records, same_weights, stored_tensors
from tests.model.test_exports import edit_json, spoil_saving
from tests.published import assert_is_its_base_with_new_values
from tools import tiny
from tools.tiny_families import tiny_config, write_family
from tools.tiny_published import PUBLISHED, quantize_to_fp8, write_published

QUICK = [
    "train.steps=1",
    "train.batch_size=2",
    "eval.every=off",
    "sample.every=off",
    "train.lr=1e-2",
    *STEADY,
]


@pytest.fixture
def base(bench):
    return bench.folder / "base"


@pytest.fixture
def train(bench, base):
    def run(*settings):
        outcome = bench.cli("train", *bench.settings(f"model.name={base}", *QUICK, *settings))
        assert outcome.code == 0, outcome.err
        return outcome

    return run


@pytest.mark.parametrize("family", PUBLISHED)
def test_an_export_is_its_base_with_new_values_though_the_base_is_gone(bench, base, train, family):
    write_published(base, family)
    train()
    moved = base.rename(bench.folder / "moved")
    lmstream.resume(bench.run, ["train.steps=2", "checkpoint.keep=1"])
    assert_is_its_base_with_new_values(bench.run / "model", moved)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "olmoe", "glm4_moe", "gpt_neox"])
def test_tensors_that_transformers_renames_or_fuses_get_their_names_back(bench, base, train, family):
    write_family(base, "causal", family)
    assert (
        stored_tensors(base).keys()
        != transformers.AutoModelForCausalLM.from_pretrained(base).state_dict().keys()
    )
    train()
    assert_is_its_base_with_new_values(bench.run / "model", base)


def test_an_old_pickle_without_a_prefix_and_with_a_tied_weight_twice_keeps_its_names(bench, base, train):
    weights = load_file(tiny.write_model(base) / "model.safetensors")
    weights = {name.removeprefix("transformer."): each.clone() for name, each in weights.items()}
    weights |= {
        "lm_head.weight": weights["wte.weight"],
        "h.0.attn.bias": torch.ones(1, 1, 8, 8).bool().tril(),
    }
    torch.save(weights, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    train()
    exported = stored_tensors(bench.run / "model")
    assert exported.keys() == weights.keys()
    assert torch.equal(exported["h.0.attn.bias"], weights["h.0.attn.bias"])
    assert torch.equal(exported["lm_head.weight"], exported["wte.weight"])


def test_a_large_export_is_split_into_files_with_an_index(bench, base, train, monkeypatch):
    monkeypatch.setattr(saving, "FILE_BYTES", 50_000)
    write_published(base, "qwen3_moe")
    train()
    assert len(list((bench.run / "model").glob("model-*-of-*.safetensors"))) > 2
    assert_is_its_base_with_new_values(bench.run / "model", base)


def test_a_tower_takes_no_part_in_training_and_a_checkpoint_loads_with_it(bench, base, train):
    write_published(base, "gemma4")
    train()
    checkpoint = bench.run / "checkpoints/step-00000001"
    trained = {name.split(".")[1] for name in load_file(checkpoint / "optimizer-00001.safetensors")}
    assert trained == {"language_model"}
    saved, info = transformers.Gemma4ForConditionalGeneration.from_pretrained(
        checkpoint, output_loading_info=True
    )
    assert not info["missing_keys"]
    text = [each for name, each in saved.named_parameters() if "language_model" in name]
    loaded = causal_task(load_model_spec(str(checkpoint)), 32, "pack").objective.load()
    assert loaded.num_parameters() == sum(each.numel() for each in text)


def test_a_fine_tune_that_was_published_without_its_tower_goes_out_without_it(bench, base, train):
    def strip(weights):
        for name in [each for each in weights if ".visual." in each]:
            del weights[name]

    edit_weights(write_published(base, "qwen3_5"), strip)
    train()
    assert stored_tensors(bench.run / "model").keys() == stored_tensors(base).keys()


def test_a_few_tensors_in_fp32_do_not_widen_the_whole_model_in_memory(base):
    stored = stored_tensors(write_published(base, "qwen3_5"))
    loaded = causal_task(load_model_spec(str(base)), 32, "pack").objective.load().state_dict()
    assert {each.dtype for each in loaded.values()} == {torch.bfloat16, torch.float32}
    for name in loaded:
        torch.testing.assert_close(loaded[name], stored[name], rtol=0, atol=0)


@pytest.mark.parametrize("recipe", [[], ["lora.rank=2"]], ids=["whole", "lora"])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_moe"])
def test_fp8_is_dequantized_and_the_export_says_so(bench, base, train, family, recipe):
    original = stored_tensors(shutil.copytree(write_published(base, family), bench.folder / "original"))
    quantize_to_fp8(base)
    assert "dequantized from FP8" in train("train.lr=1e-6", *recipe).out
    export = bench.run / "model"
    assert "dequantized from FP8" in (export / "README.md").read_text()
    assert "quantization_config" not in json.loads((export / "config.json").read_text())
    torch.testing.assert_close(stored_tensors(export), original, rtol=0.08, atol=1e-4)  # FP8 keeps 3 bits


def test_mxfp4_is_dequantized_and_the_export_says_so(bench, base, train):
    write_published(base, "gpt_oss")
    assert "dequantized from MXFP4" in train("train.lr=1e-6").out
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": torch.bfloat16}
    expected = transformers.AutoModelForCausalLM.from_pretrained(base, **options).state_dict()
    torch.testing.assert_close(stored_tensors(bench.run / "model"), expected, rtol=0.01, atol=1e-5)


def test_new_tokens_change_only_the_shapes_of_the_token_tables(bench, base, train):
    before = stored_tensors(write_published(base, "qwen3_5"))
    before["mtp.shared_head.weight"] = before["lm_head.weight"].clone()
    save_file(before, base / "model.safetensors")
    said = train(f"model.add_tokens=[{','.join(f'word{each}' for each in range(20))}]").out
    after = stored_tensors(bench.run / "model")
    assert before.keys() - after.keys() == {"mtp.shared_head.weight"}
    assert "the weights mtp.shared_head.weight" in said
    changed = {name: len(each) for name, each in after.items() if each.shape != before[name].shape}
    assert changed == {"lm_head.weight": 422, "model.language_model.embed_tokens.weight": 422}


def test_a_new_head_gets_the_usual_names_of_its_family(bench, base, train, task_settings):
    before = stored_tensors(write_published(base, "qwen3_moe"))
    said = train(*task_settings("classify"), f"model.name={base}").out
    assert stored_tensors(bench.run / "model").keys() ^ before.keys() == {"lm_head.weight", "score.weight"}
    assert "the weights lm_head" in said


def test_the_probe_notices_a_wrong_embedding_of_an_added_token(bench, base, monkeypatch):
    def spoil(weights):
        weights["model.embed_tokens.weight"][400] *= -1

    tiny.write_model(base, "llama")
    spoil_saving(monkeypatch, lambda folder: edit_weights(folder, spoil))
    settings = bench.settings(f"model.name={base}", *QUICK, "model.add_tokens=[harbour]")
    bench.cli("train", *settings).refused("not the model that was trained", "logits")


def test_a_tokenizer_that_differs_only_on_the_corpus_is_noticed(base, tmp_path, monkeypatch):
    task = causal_task(load_model_spec(str(tiny.write_model(base))), 32, "pack")
    sample = TokenSample.of(["a ﬁne day"], task.spec.tokenizer.pretrained.encode)
    spoil_saving(
        monkeypatch, lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "NFKC"})
    )
    write_export(task.objective.load(), task.spec, "fp32", tmp_path / "unnoticed")
    with pytest.raises(ExportMismatchError, match="other ids: token"):
        write_export(task.objective.load(), task.spec, "fp32", tmp_path / "out", sample=sample)


def test_fp8_whose_scales_transformers_would_ignore_is_refused(bench, base):
    def rename(weights):  # as vLLM's AutoFP8 names them
        for name in [each for each in weights if each.endswith("_scale_inv")]:
            weights[name.removesuffix("_inv")] = weights.pop(name)

    edit_weights(quantize_to_fp8(write_published(base, "mistral3")), rename)
    bench.cli("train", *bench.settings(f"model.name={base}")).refused("weight_scale_inv", "made from")


@pytest.mark.parametrize("recipe", [[], ["lora.rank=2"]], ids=["whole", "lora"])
def test_a_head_that_a_starting_adapter_has_untied_is_exported(bench, base, train, recipe):
    tiny.write_model(base, "llama", tie_word_embeddings=True)
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
    head = adapted.get_output_embeddings().weight.data.normal_()
    adapted.save_pretrained(bench.folder / "adapter")
    train(f"model.name={bench.folder / 'adapter'}", "train.lr=1e-6", *recipe)
    exported = transformers.AutoModelForCausalLM.from_pretrained(bench.run / "model")
    torch.testing.assert_close(exported.lm_head.weight, head, rtol=0, atol=1e-5)


def test_experts_that_are_published_transposed_go_out_so(base, bench, train):
    def transpose(weights):
        weights |= {name: each.mT.contiguous() for name, each in weights.items() if ".experts." in name}

    config = tiny_config(transformers.Qwen3VLMoeConfig, "causal")
    transformers.Qwen3VLMoeForConditionalGeneration(config).save_pretrained(base)
    tiny.byte_level_tokenizer().save_pretrained(edit_weights(base, transpose))
    train()
    assert_is_its_base_with_new_values(bench.run / "model", base)


def test_a_special_token_that_the_model_has_no_row_for_matters_only_in_the_corpus(bench, base, train):
    """As in Gemma 3 of 1B."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.write_model(base, "llama"))
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    assert "left no logits" not in train().out
    assert_is_its_base_with_new_values(bench.run / "model", base)
    train("run=runs/added", "model.add_tokens=[harbour]")
    assert len(stored_tensors(bench.folder / "runs/added/model")["lm_head.weight"]) == 402
    corpus = bench.write("images.txt", "a <image_soft_token> " * 500)
    settings = bench.settings(f"model.name={base}", f"data.train={corpus}", "run=runs/images")
    bench.cli("train", *settings).refused("<image_soft_token>", "no row")


def test_gemma_4_takes_a_tokenizer_without_a_pad_token(bench, base, train):
    write_published(base, "gemma4")
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens([f"word{each}" for each in range(30)])
    tokenizer.save_pretrained(bench.folder / "tokenizer")
    train(f"model.tokenizer={bench.folder / 'tokenizer'}", "model.embeddings=reuse")
    tables = [each for name, each in stored_tensors(bench.run / "model").items() if "embed_tokens" in name]
    assert list(map(len, tables)) == [430, 430]


def test_a_new_head_brings_no_random_tower_with_it(bench, base, train, task_settings):
    def strip(weights):
        for name in [each for each in weights if ".visual." in each]:
            del weights[name]

    edit_weights(write_published(base, "qwen3_5"), strip)
    train(*task_settings("classify"), f"model.name={base}")
    assert not [name for name in stored_tensors(bench.run / "model") if "visual" in name]


def test_an_export_that_does_not_fit_in_memory_goes_through_files(bench, base, train, monkeypatch):
    write_published(base, "qwen3_5_moe")
    train("lora.rank=2")
    in_files = []

    def write(model, *arguments):
        ranges = [line.split()[0].split("-") for line in open("/proc/self/maps") if "(deleted)" in line]  # noqa: SIM115
        for name, each in model.named_parameters():
            if ".experts." in name:
                in_files.append(any(int(a, 16) <= each.data_ptr() < int(b, 16) for a, b in ranges))
        saving.write_model(model, *arguments)

    monkeypatch.setattr(spill, "spare_memory", lambda: 0)
    monkeypatch.setattr("lmstream.training.export.model_folder.write_model", write)
    assert bench.cli("export", "--to", "out").code == 0
    assert in_files == [True] * 4
    assert same_weights(bench.folder / "out", bench.run / "model")
    assert set(os.listdir(bench.folder / "out")) <= set(os.listdir(bench.run / "model")), (
        "no file is left over"
    )


def test_a_base_whose_form_cannot_be_given_back_is_refused_before_training(bench, base):
    def drop_prefix(weights):
        for name in [each for each in weights if ".experts." in each]:
            weights[name.removeprefix("model.")] = weights.pop(name)

    edit_weights(write_published(base, "qwen3_moe"), drop_prefix)
    bench.cli("train", *bench.settings(f"model.name={base}")).refused(
        "could not have the form", "save_pretrained"
    )
    assert not records(bench.run)
