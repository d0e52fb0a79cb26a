"""What comes out is what was trained."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lmstream
from lmstream.engine.model.saving import write_model
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from lmstream.training.export import model_folder
from lmstream.training.export.model_folder import write_export
from tests.kit import STEADY, edit_weights
from tools import tiny

QUICK = ["train.steps=1", "train.batch_size=2", "eval.every=off", "sample.every=off", *STEADY]
LORA = ["lora.rank=2", "train.lr=1e-2"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n"


@pytest.fixture
def base(bench, model):
    return shutil.copytree(model, bench.folder / "base")


@pytest.fixture
def train(bench, base):
    return lambda *settings: bench.cli("train", *bench.settings(f"model.name={base}", *QUICK, *settings))


def edit_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_lora_trains_every_matrix_of_falcon(bench, base, train):
    tiny.write_model(base, "falcon")
    assert train(*LORA).code == 0
    before, after = (load_file(each / "model.safetensors") for each in (base, bench.run / "model"))
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}


@pytest.mark.parametrize("recipe", [[], LORA], ids=["whole", "lora"])
def test_exports_have_the_dropout_of_the_base(bench, base, train, recipe):
    edit_json(base / "config.json", attn_pdrop=0.05)
    assert train("model.dropout=0.3", *recipe).code == 0
    shutil.rmtree(base)
    lmstream.resume(bench.run, ["train.steps=2"])
    assert bench.cli("export", "--to", "out").code == 0
    for folder in (bench.run / "model", bench.folder / "out"):
        config = transformers.AutoConfig.from_pretrained(folder)
        assert (config.attn_pdrop, config.resid_pdrop, config.embd_pdrop) == (0.05, 0.1, 0.1)


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors"],
        ["tokenizer.json", "model.safetensors"],
        ["config.json"],
        ["chat_template.jinja"],
    ],
    ids=" ".join,
)
def test_git_lfs_pointers_are_named_with_the_remedy(base, train, names):
    for name in names:
        (base / name).write_text(POINTER)
    train().refused(*names, "Git LFS pointer", "git lfs pull")


def test_a_pointer_among_the_parts_of_the_weights_is_named(base, train):
    whole = transformers.AutoModelForCausalLM.from_pretrained(base)
    whole.save_pretrained(base, max_shard_size="80KB")
    (base / "model.safetensors").unlink(missing_ok=True)
    (part := max(base.glob("model-*"))).write_text(POINTER)
    train().refused(part.name, "git lfs pull")


def test_a_pointer_is_not_taken_for_a_vocabulary_of_three_words(base, train):
    (base / "tokenizer.json").unlink()
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    (base / "vocab.txt").write_text(POINTER)
    train().refused("vocab.txt", "git lfs pull")


@pytest.mark.parametrize("recipe", [[], LORA], ids=["whole", "lora"])
def test_an_export_keeps_what_the_base_had_or_names_it(bench, base, train, recipe):
    kept = {"LICENSE": "Share alike.", "preprocessor_config.json": "{}"}
    dropped = {"README.md": "A card.", "onnx/model.onnx": "Old weights.", "tokenizer.model": POINTER}
    for name, content in (kept | dropped).items():
        bench.write(f"base/{name}", content)
    edit_weights(base, lambda weights: weights.update({"value_head.out.weight": torch.ones(2)}))
    (base / "generation_config.json").unlink()
    edit_json(base / "config.json", do_sample=True, temperature=0.6)  # where older models have them
    first = train(*recipe)
    shutil.rmtree(base)
    outcomes = [first, bench.cli("resume", "train.steps=2"), bench.cli("export", "--to", "out")]
    for outcome in outcomes:
        [said] = [line for line in outcome.out.splitlines() if "leaves out" in line]
        named = said.rpartition(": ")[2].split(", ")
        assert sorted(named) == ["onnx", "tokenizer.model"]
    for folder in (bench.run / "model", bench.folder / "out"):
        assert {name: (folder / name).read_text() for name in kept} == kept
        assert load_file(folder / "model.safetensors")["value_head.out.weight"].tolist() == [1, 1]
        settings = transformers.AutoModelForCausalLM.from_pretrained(folder).generation_config
        assert (settings.do_sample, settings.temperature, settings.eos_token_id) == (True, 0.6, 0)


def test_an_export_stops_at_each_token_that_ended_its_targets(base, tmp_path):
    edit_json(base / "generation_config.json", repetition_penalty=1.0001)
    task, prompt = causal_task(load_model_spec(str(base)), 32, "pack"), torch.tensor([[5, 6, 7]])

    def reply(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert model.generation_config.repetition_penalty == 1.0001
        return model.generate(prompt, max_new_tokens=4)[0, 3:].tolist()

    endless = reply(base)
    assert len(endless) == 4
    write_export(task.objective.load(), task.spec, "fp32", tmp_path / "out", stop_ids=endless[:1])
    assert reply(tmp_path / "out") == endless[:1]


def spoil_saving(monkeypatch, spoil):
    def write_and_spoil(model, spec, folder, dtype):
        write_model(model, spec, folder, dtype)
        spoil(folder)

    monkeypatch.setattr(model_folder, "write_model", write_and_spoil)


def transpose(weights):
    name = "transformer.h.1.attn.c_proj.weight"
    weights[name] = weights[name].T.contiguous()


def drop_prefix(weights):
    """transformers loads either name to the same effect."""
    weights["ln_f.bias"] = weights.pop("transformer.ln_f.bias")


def add_tensor(weights):
    weights["extra"] = torch.ones(1)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: edit_weights(folder, transpose), "logits"),
        (lambda folder: edit_json(folder / "config.json", activation_function="relu"), "logits"),
        (lambda folder: edit_json(folder / "config.json", tie_word_embeddings=False), "lm_head.weight"),
        (lambda folder: (folder / "added_tokens.json").write_text('{"ferry": 400}'), "other ids"),
        (lambda folder: edit_weights(folder, drop_prefix), "the base model's transformer.ln_f.bias"),
        (lambda folder: edit_weights(folder, add_tensor), "the base model has no extra"),
        (
            lambda folder: edit_json(folder / "config.json", architectures=["GPT2Model"]),
            "not a GPT2LMHeadModel",
        ),
    ],
    ids=[
        "a transposed weight",
        "another activation",
        "an untied head",
        "a stray token",
        "another name",
        "a stray tensor",
        "another class",
    ],
)
def test_an_export_that_is_another_model_is_never_shown(bench, train, monkeypatch, spoil, words):
    spoil_saving(monkeypatch, spoil)
    train().refused("not the model that was trained", words, "step-00000001")
    bench.cli("export", "--to", "out", "--dtype", "bf16").refused(words)
    assert not [*bench.folder.glob("*out*"), *bench.run.glob("*model*")]
    assert (bench.run / "checkpoints/step-00000001/model.safetensors").exists()


def test_adapters_that_are_saved_with_another_scale_than_they_had_are_noticed(bench, train, monkeypatch):
    """The checkpoint and the merged model then agree with each other, and only the run's logits tell."""
    from lmstream.training.checkpoint import contents

    settings = contents.adapter_settings
    monkeypatch.setattr(
        contents,
        "adapter_settings",
        lambda *given: json.dumps(json.loads(settings(*given)) | {"lora_alpha": 8}).encode(),
    )
    train(*LORA).refused("not the model that was trained", "logits")
    assert not (bench.run / "model").exists()


def test_rounding_that_changes_the_logits_much_is_said(bench, base, train):
    def offset(weights):  # which a norm takes away again, but which leaves bf16 no digits for the rest
        weights["transformer.wpe.weight"] += 30

    edit_weights(base, offset)
    assert "rounding to" not in str(train())
    outcome = bench.cli("export", "--to", "out", "--dtype", "bf16")
    assert (outcome.code, "--dtype fp32" in outcome.out + outcome.err) == (0, True)
