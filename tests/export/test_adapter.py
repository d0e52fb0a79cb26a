"""`--format adapter` gives one adapter, which plain peft loads whole on the original base's own class."""

import json
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from lmstream.training.export.adapter_weights import AdapterWeights
from tests.kit import STEADY
from tools import tiny
from tools.tiny_families import write_family
from tools.tiny_published import quantize_to_fp8, write_published

LORA = ["lora.rank=2", "train.steps=2", "train.lr=3e-2", "eval.blocks=0", "sample.every=off", *STEADY]
TOKENS = torch.arange(5, 17)[None]


def own_class(folder):
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def load(folder):
    return own_class(folder).from_pretrained(folder, dtype=torch.float32)


def export_and_compare(bench, run, base, to="adapter", tokens=TOKENS):
    """Compares the adapter in plain peft with the merged export. Returns the adapter's settings."""
    for arguments in (["--format", "adapter", "--to", to], ["--dtype", "fp32", "--to", f"{to}-merged"]):
        outcome = bench.cli("export", run, *arguments)
        assert outcome.code == 0, outcome.err
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        loaded = peft.AutoPeftModel.from_pretrained(bench.folder / to, dtype=torch.float32)
    assert type(loaded.get_base_model()) is own_class(base)
    stored = load_file(bench.folder / to / "adapter_model.safetensors")
    assert sum("lora_" in name for name, _ in loaded.named_parameters()) == sum(
        "lora_" in name for name in stored
    )
    expected = load(bench.folder / f"{to}-merged")(input_ids=tokens).logits
    torch.testing.assert_close(loaded(input_ids=tokens).logits, expected, atol=1e-4, rtol=0)
    settings = json.loads((bench.folder / to / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(base)
    return settings


def write_peft_adapter(base, folder, **settings):
    torch.manual_seed(1)
    model = peft.get_peft_model(load(base), peft.LoraConfig(**settings))
    for each in model.parameters():
        if each.requires_grad:
            each.data += 0.05 * torch.randn_like(each)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.mark.parametrize(
    "family",
    [
        "llama4",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("qwen3_5", "qwen3_5_moe", "gemma3")),
    ],
)
def test_an_adapter_loads_whole_on_a_class_with_a_tower(bench, family):
    base = write_published(bench.folder / "base", family)
    export_and_compare(bench, bench.train(f"model.name={base}", *LORA), base)


@pytest.mark.long
@pytest.mark.parametrize("family", ["laguna", "zamba2"])
def test_an_adapter_loads_whole_where_peft_renames_keys_or_layers_share_weights(bench, family):
    base = write_family(bench.folder / "base", "causal", family)
    export_and_compare(bench, bench.train(f"model.name={base}", *LORA), base)


def test_new_tokens_have_trained_rows_in_every_table(bench):
    base = write_published(bench.folder / "base", "gemma4")
    bench.write("corpus/a.txt", tiny.prose(3000).replace(".", " <t19>"))
    added = ",".join(f"<t{number}>" for number in range(20))  # more than its spare rows
    run = bench.train(f"model.name={base}", *LORA, f"model.add_tokens=[{added}]")
    tokens = transformers.AutoTokenizer.from_pretrained(run / "model")("ab <t19> cd<t0>", return_tensors="pt")
    export_and_compare(bench, run, base, tokens=tokens["input_ids"])
    spelling = transformers.AutoTokenizer.from_pretrained(base).encode("<t19>")
    old, start, new = (
        load(each).get_per_layer_input_embeddings().weight for each in (base, run / "base", run / "model")
    )
    assert len(new) == 422
    assert torch.equal(start[-1], old[spelling].mean(0).bfloat16().float())
    assert not torch.equal(new[-1], start[-1])
    assert torch.equal(new[:400], old[:400])


def test_a_run_that_began_from_adapters_gives_one_for_the_original_base(bench):
    base = write_family(bench.folder / "base", "causal", "mixtral")
    first = write_peft_adapter(
        base,
        bench.folder / "first",
        r=3,
        lora_alpha=5,
        use_rslora=True,
        target_modules=["q_proj", "o_proj", "embed_tokens"],
        target_parameters=["experts.gate_up_proj"],
        modules_to_save=["lm_head"],
    )
    run = bench.train(f"model.name={first}", *LORA, "lora.targets=[q_proj,v_proj,experts]")
    shutil.rmtree(first)
    settings = export_and_compare(bench, run, base, "second")
    ranks = {name.split(".", 3)[-1]: rank for name, rank in settings["rank_pattern"].items()}
    assert ranks.items() >= {"self_attn.q_proj": 5, "mlp.experts.gate_up_proj": 4}.items()

    checkpoint = run / "checkpoints/step-00000002"
    later = bench.train(f"model.name={checkpoint}", *LORA, "lora.alpha=3", "run=runs/later")
    export_and_compare(bench, later, base, "third")


@pytest.mark.long
def test_a_run_that_began_from_an_exported_adapter_or_from_added_tokens_gives_one_too(bench):
    base = tiny.write_model(bench.folder / "base", "gpt2")
    run = bench.train(f"model.name={base}", *LORA)
    export_and_compare(bench, run, base, "first")
    run = bench.train(f"model.name={bench.folder / 'first'}", *LORA, "model.add_tokens=[<a>]", "run=runs/b")
    checkpoint = run / "checkpoints/step-00000002"
    run = bench.train(f"model.name={checkpoint}", *LORA, "model.add_tokens=[<b>]", "run=runs/c")
    settings = export_and_compare(bench, run, base, tokens=torch.tensor([[7, 400, 401, 9]]))
    assert (settings["r"], *settings["trainable_token_indices"].values()) == (6, [400, 401])


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_a_starting_adapter_for_the_text_only_class_is_applied_and_exported_for_the_whole(bench, family):
    base = write_published(bench.folder / "base", family)
    text_only = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    assert type(text_only) is not own_class(base)
    targets = ["model.layers.1.self_attn.q_proj", "v_proj", "lm_head"]
    adapted = peft.get_peft_model(text_only, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(bench.folder / "first", save_embedding_layers=False)
    run = bench.train(f"model.name={bench.folder / 'first'}", *LORA)
    torch.testing.assert_close(load(run / "base")(input_ids=TOKENS).logits, adapted(TOKENS).logits)
    settings = export_and_compare(bench, run, base)
    assert all("language_model" in name or name == "lm_head" for name in settings["target_modules"])


def test_a_starting_adapter_that_cannot_be_joined_or_placed_is_refused(bench):
    dora = write_peft_adapter(bench.model, bench.folder / "dora", use_dora=True, fan_in_fan_out=True)
    run = bench.train(f"model.name={dora}", *LORA)
    bench.cli("export", run, "--format", "adapter", "--to", "out").refused("DoRA", "--format hf")
    settings = json.loads((dora / "adapter_config.json").read_text()) | {"target_modules": ["0.attn.c_attn"]}
    (dora / "adapter_config.json").write_text(json.dumps(settings))
    bench.cli("train", *bench.settings(f"model.name={dora}", "run=runs/b")).refused("has no place for", "h.1")


def test_planted_faults_are_caught(bench, monkeypatch):
    run = bench.train(*LORA, "lora.targets=[c_attn]")
    settings, tensors = AdapterWeights.settings, AdapterWeights.tensors
    faults = [
        (
            "settings",
            lambda self: settings(self) | {"target_modules": ["0.attn.c_attn"]},
            "ignores 2 tensors",
        ),
        (
            "settings",
            lambda self: settings(self) | {"target_modules": ["c_attn", "c_fc"]},
            "creates 4 weights",
        ),
        (
            "tensors",
            lambda self: {name: each * 1.01 for name, each in tensors(self).items()},
            "off the run's",
        ),
    ]
    for method, faulty, words in faults:
        with monkeypatch.context() as patch:
            patch.setattr(AdapterWeights, method, faulty)
            bench.cli("export", run, "--format", "adapter", "--to", "out").refused(words)
        assert not (bench.folder / "out").exists()


@pytest.mark.long
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_an_adapter_is_checked_on_a_base_in_mxfp4_or_fp8(bench, family):
    base = write_published(bench.folder / "base", family)
    if family == "qwen3_moe":
        quantize_to_fp8(base)
    run = bench.train(f"model.name={base}", *LORA)
    assert bench.cli("export", run, "--format", "adapter", "--to", "adapter").code == 0
    assert bench.cli("export", run, "--dtype", "fp32", "--to", "merged").code == 0
    loaded = peft.PeftModel.from_pretrained(load(run / "base"), bench.folder / "adapter")
    torch.testing.assert_close(loaded(TOKENS).logits, load(bench.folder / "merged")(TOKENS).logits)


def test_an_exported_adapter_brings_its_added_tokens_to_the_next_run(bench):
    run = bench.train(*LORA, "model.add_tokens=[harbour]")
    assert bench.cli("export", run, "--format", "adapter", "--to", "first").code == 0
    later = bench.train(f"model.name={bench.folder / 'first'}", *LORA, "run=runs/later")
    tokens = torch.tensor([[7, 400, 9]])
    assert transformers.AutoTokenizer.from_pretrained(later / "model").encode("harbour") == [400]
    torch.testing.assert_close(load(later / "base")(tokens).logits, load(run / "model")(tokens).logits)
    export_and_compare(bench, later, bench.model, tokens=tokens)
