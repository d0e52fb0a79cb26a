"""model.add_tokens, a template's special tokens, and adapters that carry them."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import lmstream
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.model.weights import open_model
from tests.kit import STEADY, same_weights
from tools import tiny, tiny_tasks
from tools.tiny_families import write_family

QUIET = [*STEADY, "train.steps=3", "train.lr=1e-2", "eval.blocks=2", "sample.every=off", "sample.tokens=64"]


def tables(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return [layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings())]


@pytest.mark.parametrize(("family", "dtype"), [("gpt2", torch.float32), ("llama", torch.bfloat16)])
def test_under_lora_only_the_new_rows_train_and_resume_exactly(bench, family, dtype):
    base = tiny.write_model(bench.folder / "base", family, dtype)
    bench.write("corpus/a.txt", tiny.prose(3000).replace(".", " <end>"))
    recipe = [*QUIET, f"model.name={base}", "lora.rank=4", "model.add_tokens=[<end>,<unused>]"]
    recipe += ["lora.base=bf16", "train.precision=bf16"] if dtype == torch.bfloat16 else []
    run = bench.train(*recipe)
    assert "fast loss" not in (run / "train.log").read_text()
    assert bench.cli("export", run, "--to", "exact", "--dtype", "fp32").code == 0
    for old, start, new in zip(tables(base), tables(run / "base"), tables("exact"), strict=True):
        assert torch.equal(new[:400], old)
        assert len(new) == 402
        assert not torch.equal(new[400], start[400])
    stored = load_file(run / "checkpoints/step-00000003/adapter_model.safetensors")
    rows = [tuple(each.shape) for name, each in stored.items() if "lora_" not in name]
    assert rows == [(2, 32)] * (1 if family == "gpt2" else 2)

    resumed = bench.train(*recipe, "run=runs/resumed", "train.steps=1")
    lmstream.resume(resumed, ["train.steps=3"])
    assert same_weights(resumed / "model", run / "model")
    assert "loads only where" in bench.cli("export", run, "--to", "adapter", "--format", "adapter").err


def test_a_new_token_starts_as_the_mean_of_its_old_spelling(bench, spec):
    run = bench.train(*QUIET, "train.lr=0", "train.weight_decay=0", "model.add_tokens=[<end>]")
    spelling = spec.tokenizer.pretrained.encode("<end>")
    torch.testing.assert_close(tables(run / "model")[0][400], tables(bench.model)[0][spelling].mean(0))
    assert transformers.AutoTokenizer.from_pretrained(run / "model").encode("<end>") == [400]
    bench.cli("export", run, "--to", "adapter", "--format", "adapter").refused("lora.rank", "--format hf")


def test_a_templates_special_tokens_are_added_learned_and_stopped_at(bench, task_settings):
    template = bench.write("chatml.jinja", tiny_tasks.CHATML)
    run = bench.train(
        *task_settings("chat"),
        *QUIET,
        f"model.name={bench.model}",
        f"data.chat_template={template}",
        "lora.rank=2",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert tokenizer.encode("<|im_start|><|im_end|>") == [400, 401]
    assert tokenizer.chat_template == tiny_tasks.CHATML
    assert 401 in transformers.GenerationConfig.from_pretrained(run / "model").eos_token_id
    assert "the embeddings of 2 tokens" in (run / "train.log").read_text()


def test_a_classifiers_adapter_has_its_head_and_a_wrong_base_is_refused(bench, task_settings):
    run = bench.train(*task_settings("classify"), *QUIET, "lora.rank=2")
    assert bench.cli("export", run, "--to", "adapter", "--format", "adapter").code == 0
    ids = {"input_ids": torch.arange(5, 12)[None]}
    merged = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    loaded = peft.AutoPeftModel.from_pretrained("adapter", num_labels=merged.config.num_labels)
    torch.testing.assert_close(loaded(**ids).logits, merged(**ids).logits, atol=1e-5, rtol=0)
    other = tiny_tasks.write_bert(bench.folder / "other", initializer_range=0.2)
    bench.cli("export", run, "--to", "wrong", "--format", "adapter", "--base", other).refused("off the run's")
    assert not (bench.folder / "wrong").exists()


@pytest.mark.parametrize(
    ("family", "table"),
    [
        ("gemma4_text", "model.embed_tokens_per_layer.weight"),
        ("deepseek_v4", "model.layers.0.mlp.gate.tid2eid"),
    ],
)
def test_every_table_with_a_row_for_each_token_follows_the_vocabulary(tmp_path, family, table):
    folder = write_family(tmp_path / "base", "causal", family)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    before = model.state_dict()[table].random_(4)
    model.save_pretrained(folder)
    old = transformers.AutoTokenizer.from_pretrained(folder)
    # The same tokens, in the opposite order, and a few more.
    stored = json.loads(old.backend_tokenizer.to_str())
    plain = [name for name in stored["model"]["vocab"] if name not in old.get_added_vocab()]
    ids = [stored["model"]["vocab"][name] for name in plain]
    stored["model"]["vocab"] |= dict(zip(plain, reversed(ids), strict=True))
    old.save_pretrained(tmp_path / "other")
    (tmp_path / "other/tokenizer.json").write_text(json.dumps(stored))

    def opened(**settings):
        spec = load_model_spec(str(folder), add_tokens=[f"<t{number}>" for number in range(20)], **settings)
        model = open_model(spec, transformers.AutoModelForCausalLM, spec.config, new_head=False)
        model(input_ids=torch.tensor([[5, spec.tokenizer.size - 1]]))
        assert len(model.state_dict()[table]) == len(old) + 20
        return model.state_dict()[table]

    extended, parts = opened(), before[old.encode("<t19>")]
    assert torch.equal(extended[ids], before[ids])
    torch.testing.assert_close(extended[-1], parts.mean(0) if parts.is_floating_point() else parts[0])
    assert torch.equal(opened(tokenizer=str(tmp_path / "other"))[ids[::-1]], before[ids])
