"""`model.context` stretches a model's positions, and every export records that."""

import json
import re
import weakref

import gguf
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import lmstream
from lmstream.base.errors import DoesNotFitError, InputError
from lmstream.base.imports import gc_paused, import_peft
from lmstream.engine.model.positions import position_limit, stretched
from lmstream.training.start import base_text
from tests.kit import column, same_weights
from tools import tiny

LIMIT, CONTEXT = 32, 128
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": LIMIT}
LONG = torch.arange(CONTEXT)[None] * 7 % tiny.VOCABULARY
QUICK = ["train.batch_size=2", "sample.every=off", "train.schedule=constant", "train.warmup_steps=0"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its weights are large, so that attention is sharp and the positions matter."""
    folder = tmp_path_factory.mktemp("short")
    tiny.write_model(folder, "llama", max_position_embeddings=LIMIT, initializer_range=0.3)
    AutoTokenizer.from_pretrained(folder, model_max_length=LIMIT).save_pretrained(folder)
    return folder


@pytest.fixture
def settings(base):
    return [*QUICK, f"model.name={base}", f"model.context={CONTEXT}", "data.block_size=null"]


def by_hand(folder):
    """The weights of `folder`, under a config that is written out here."""
    return AutoModelForCausalLM.from_pretrained(folder, rope_parameters=YARN, max_position_embeddings=CONTEXT)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=LONG).logits


def test_a_run_trains_at_the_new_length_resumes_exactly_and_exports_it(bench, base, settings):
    whole = bench.train(*settings, "train.steps=2", "run=whole")
    bench.train(*settings, "train.steps=1")
    assert bench.cli("fork", bench.run, "--to", "fork", "train.steps=2").code == 0
    assert bench.cli("resume", "fork").code == 0
    export = whole / "model"
    assert same_weights(bench.folder / "fork/model", export)
    assert column(whole, "tokens") == [2 * CONTEXT, 4 * CONTEXT]
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(export)), logits(by_hand(export)))
    assert len(AutoTokenizer.from_pretrained(export)(tiny.prose(500), truncation=True).input_ids) == CONTEXT
    assert f"stretched to {CONTEXT} tokens" in (export / "README.md").read_text()
    assert bench.cli("eval", whole, "--json").json["loss"] == pytest.approx(column(whole, "loss", "eval")[-1])
    assert bench.cli("compare", base, whole, "sample.tokens=2").code == 0
    assert bench.cli("sample", export, "--prompt", tiny.prose(30), "--tokens", 2).code == 0
    bench.cli("resume", whole, "model.context=256").refused("model.context")

    assert bench.cli("export", whole, "--format", "gguf", "--to", "gguf").code == 0
    fields = gguf.GGUFReader(bench.folder / "gguf/model-f16.gguf").fields
    keys = ["context_length", *(f"rope.scaling.{x}" for x in ("type", "factor", "original_context_length"))]
    assert [fields[f"llama.{key}"].contents() for key in keys] == [CONTEXT, "yarn", 4.0, LIMIT]


def test_the_first_loss_is_that_of_plain_transformers_with_yarn(bench, base, settings, no_export):
    bench.write("corpus/a.txt", tiny.prose(600))
    given = lmstream.load_config(None, bench.settings(*settings, "train.steps=1", "eval.every=off"))
    batch = next(iter(lmstream.DataLoader(given)))
    lmstream.train(given)
    [loss] = column(bench.run, "loss")
    assert loss == pytest.approx(by_hand(base)(**batch).loss.item(), rel=1e-5)
    assert loss != pytest.approx(AutoModelForCausalLM.from_pretrained(base)(**batch).loss.item(), rel=1e-4)


def test_an_adapter_carries_its_bases_new_config(bench, base, settings):
    run, peft = bench.train(*settings, "lora.rank=2", "train.steps=2", "eval.every=off"), import_peft()
    adapter = bench.folder / "adapter"
    assert bench.cli("export", run, "--format", "adapter", "--to", adapter).code == 0
    expected = logits(peft.PeftModel.from_pretrained(by_hand(base), run / "checkpoints/step-00000002"))
    config = AutoConfig.from_pretrained(adapter, subfolder="base_config")
    assert 'subfolder="base_config"' in (adapter / "README.md").read_text()
    for model in [
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, config=config), adapter),
        AutoModelForCausalLM.from_pretrained(adapter, config=config),
        AutoModelForCausalLM.from_pretrained(run / "model"),
    ]:
        torch.testing.assert_close(logits(model), expected, atol=1e-3, rtol=0)
    scoring = [f"data.eval={bench.corpus}", f"data.block_size={CONTEXT}", "eval.blocks=2", "--json"]
    scoring.append("train.precision=fp32")
    losses = [bench.cli("eval", each, *scoring).json["loss"] for each in (adapter, run / "model")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_forgetting_is_measured_from_the_model_as_it_was_published(bench, base, settings, no_export):
    retained = bench.write("other/b.txt", tiny.prose(10, seed=1))
    shared = ["train.steps=1", "eval.blocks=2", f"eval.retain={retained}"]
    run = bench.train(*settings, *shared)
    plain = bench.train(*QUICK, f"model.name={base}", *shared, "run=plain")
    [published, at_start] = (column(each, "retain", "eval")[0] for each in (plain, run))
    assert at_start["base_bits_per_byte"] == pytest.approx(published["bits_per_byte"], rel=1e-5)
    assert at_start["bits_per_byte"] != pytest.approx(published["bits_per_byte"], rel=1e-3)


def test_a_base_that_does_not_fit_beside_the_run_is_no_obstacle(bench, settings, monkeypatch, no_export):
    def out_of_memory(*_):
        raise DoesNotFitError("out of memory")

    monkeypatch.setattr(base_text, "load_engine", out_of_memory)
    retained = f"eval.retain={bench.write('other/b.txt', tiny.prose(10, seed=1))}"
    outcome = bench.cli("train", *bench.settings(*settings, "train.steps=1", "eval.blocks=2", retained))
    assert (outcome.code, "the stretched one stands in" in outcome.err) == (0, True)


def test_ollama_is_told_of_a_long_context(bench, settings):
    run = bench.train(*settings, "model.context=2100", "train.batch_size=1", "train.steps=1", "eval.blocks=0")
    assert bench.cli("export", run, "--format", "gguf", "--to", "gguf").code == 0
    assert "PARAMETER num_ctx 2100\n" in (bench.folder / "gguf/Modelfile").read_text()


def test_a_model_object_is_not_given_weights_for_other_positions(bench, base, settings):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    before, given = logits(model), bench.settings(*settings, "train.steps=1", "eval.every=off")
    lmstream.train([each for each in given if "model.name" not in each], model=model, tokenizer=tokenizer)
    assert torch.equal(logits(model), before)


def test_mistakes_are_named(bench, base, no_export):
    def train(*settings):
        return bench.cli("train", *bench.settings(*QUICK, "train.steps=1", "eval.every=off", *settings))

    train(f"model.name={base}", "data.block_size=64").refused(
        "data.block_size=32 or less", "model.context=64"
    )
    train(f"model.name={base}", "model.context=32").refused("already takes 32 tokens")
    train("model.context=256").refused("cannot stretch", "no rotary positions")
    assert "train none of the positions" in train(f"model.name={base}", "model.context=64").err


def test_a_model_from_scratch_only_gets_more_positions(bench):
    run = bench.train(
        *QUICK, "model.from_scratch=true", "model.context=160", "data.block_size=null", "train.steps=1"
    )
    assert len(AutoModelForCausalLM.from_pretrained(run / "model").transformer.wpe.weight) == 160


LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0}
GEMMA = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("family", "given", "slowest"),
    [
        ("mixtral", {"head_dim": None}, {"": 4}),
        ("gpt_neox", {"rotary_pct": 0.25}, {"": 4}),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 128}}, {"": 4}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {"": 4}),
        ("qwen2", {"rope_parameters": YARN | {"original_max_position_embeddings": 256}}, {"": 4}),
        ("gemma4", {"text_config": {"max_position_embeddings": 1024}}, {"sliding_attention_": 1}),
        ("gemma3", {"text_config": GEMMA}, {"full_attention_": 4, "sliding_attention_": 1}),
    ],
)
def test_the_slowest_rotation_takes_as_many_times_longer_as_the_context(family, given, slowest):
    limit = {} if "text_config" in given else {"max_position_embeddings": 1024}
    config = AutoConfig.for_model(family, **limit, **json.loads(json.dumps(given)))
    longer = stretched(config, family, 4096, from_scratch=False)
    longer = type(config).from_dict(json.loads(longer.to_json_string()))
    module = getattr(getattr(transformers.models, family), f"modeling_{family}")
    [rotary] = (
        each for name, each in vars(module).items() if re.fullmatch(r"(?!.*Vision).*RotaryEmbedding", name)
    )
    before, after = (rotary(each.get_text_config()) for each in (config, longer))
    assert position_limit(longer) == 4096
    for prefix, times in slowest.items():
        old, new = (getattr(each, f"{prefix}inv_freq") for each in (before, after))
        assert (old.shape, (old[-1] / new[-1]).item()) == (new.shape, pytest.approx(times))


@pytest.mark.parametrize(
    ("family", "given", "words"),
    [
        ("bloom", {}, "has no limit"),
        ("falcon", {"alibi": True}, "no rotary positions"),
        ("gptj", {}, "no rotary positions"),
        ("phi3", {}, "cannot stretch"),
    ],
)
def test_positions_that_cannot_be_stretched_are_refused(family, given, words):
    with pytest.raises(InputError, match=words):
        stretched(AutoConfig.for_model(family, **given), family, 10**6, from_scratch=False)


def test_the_published_model_is_freed_before_the_first_step(bench, settings, monkeypatch, no_export):
    loaded, alive, load = [], [], base_text.load_engine

    def load_and_watch(*given):
        engine = load(*given)
        loaded.extend(map(weakref.ref, engine.model.parameters()))
        return engine

    monkeypatch.setattr(base_text, "load_engine", load_and_watch)
    given = bench.settings(
        *settings, "train.steps=1", "eval.blocks=2", "eval.retain=auto", "train.precision=fp16"
    )
    with gc_paused():  # when it runs by itself is a matter of chance
        lmstream.train(given, callbacks=[lambda _: alive.append(any(each() is not None for each in loaded))])
    assert loaded and alive and not any(alive)
