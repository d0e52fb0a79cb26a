"""Models whose activations are beyond fp16's range, on a card without bf16."""

import json

import pytest
import torch
import transformers

from lmstream.base.run_directory import RunDirectory
from lmstream.run.journal import Journal
from tests.gpu.inside import ONLY_STEPS
from tests.kit import STEADY, column, edit_weights, records, same_weights
from tests.simulated_cuda import T4
from tools import tiny, tiny_tasks

SHORT = [*STEADY, "train.batch_size=4", "train.steps=3", "eval.blocks=2", "checkpoint.every=off"]
LORA = ["lora.rank=4", "train.lr=1e-3", "train.batch_size=16"]  # no step overflows the first loss scale


def scaled(folder, factors):
    """Multiplies each weight whose name contains one of the keys."""

    def scale(weights):
        for part, factor in factors.items():
            for name in [each for each in weights if part in each]:
                # Gemma's norms multiply by 1 + weight, which starts at 0.
                weights[name] = (weights[name] + ("norm" in name)) * factor

    return edit_weights(folder, scale)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """As in Gemma 3, the residual stream overflows everywhere, and the MLP in some layers."""
    shape = {"head_dim": 16, "num_key_value_heads": 1, "pad_token_id": 0}
    folder = tiny.write_model(tmp_path_factory.mktemp("models") / "gemma", "gemma3_text", **shape)
    scaled(folder, {"post_": 30_000, "0.mlp.gate_proj": 2000, "0.mlp.up_proj": 2000})
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    assert plain(torch.arange(8)[None]).logits.isnan().any()
    return folder


def fp32_modules(run, step):
    state = json.loads((run / f"checkpoints/step-{step:08d}/state.json").read_text())
    return state["optimizer"]["fp32_modules"]


def test_gemma_trains_evaluates_and_samples_on_a_t4_as_it_does_in_fp32(simulator, bench, gemma):
    recipe = [f"model.name={gemma}", *SHORT]
    simulator.use(T4)
    outcome = simulator.cli("train", *simulator.settings(*recipe, "train.precision=auto"))
    assert (outcome.code, "fp16 on cuda" in outcome.out) == (0, True), outcome.err
    exact = bench.train(*recipe, "run=exact")
    for kind in ("train", "eval"):
        assert column(bench.run, "loss", kind) == pytest.approx(column(exact, "loss", kind), abs=2e-3)
    assert column(bench.run, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.01)
    assert "step 3: wrote 2 samples" in outcome.out
    products = [name for name in fp32_modules(bench.run, 3) if name.endswith("_proj")]
    assert products == ["model.layers.0.mlp.down_proj"]  # the others stay fast
    assert f"{len(fp32_modules(bench.run, 3))} modules in fp32" in outcome.out
    alone = simulator.cli("eval", bench.run, "--json").json
    assert alone["loss"] == pytest.approx(column(exact, "loss", "eval")[-1], abs=2e-3)


@pytest.mark.parametrize("base", [pytest.param("auto", marks=pytest.mark.long), "nf4"])
def test_lora_on_a_base_in_half_precision_or_4_bits_follows_fp32(bench, gemma, base):
    recipe = [
        f"model.name={gemma}",
        *SHORT,
        *LORA,
        f"lora.base={base}",
        "train.activation_checkpointing=true",
    ]
    run = bench.train(*recipe, "train.precision=fp16")
    exact = bench.train(*recipe, "run=exact")
    for kind in ("train", "eval"):
        assert column(run, "loss", kind) == pytest.approx(column(exact, "loss", kind), abs=5e-3)
    assert "step 3: wrote 2 samples" in (run / "train.log").read_text()


@pytest.mark.long
def test_modules_that_are_kept_in_fp32_stay_so_in_tiles(simulator, bench, gemma):
    recipe = [f"model.name={gemma}", *SHORT, *LORA, *ONLY_STEPS, "data.block_size=64", "train.steps=2"]
    simulator.use(T4)
    outcome = simulator.cli(
        "train", *simulator.settings(*recipe, "train.precision=auto", "train.offload=activations")
    )
    assert outcome.code == 0, outcome.err
    exact = bench.train(*recipe, "run=exact")
    assert column(bench.run, "loss") == pytest.approx(column(exact, "loss"), abs=5e-3)
    assert column(bench.run, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.02)


def test_a_resume_keeps_the_choice_though_it_would_measure_another(bench, gemma, monkeypatch):
    recipe = [f"model.name={gemma}", *SHORT, *ONLY_STEPS, "train.precision=fp16"]
    whole = bench.train(*recipe, "run=whole")
    run = bench.train(*recipe, "train.steps=1")
    monkeypatch.setattr("lmstream.engine.fp16_overflow._LARGE", 1)  # as if the activations had grown
    bench.train(*recipe)
    assert fp32_modules(run, 3) == fp32_modules(whole, 3)
    assert same_weights(run / "model", whole / "model")


@pytest.mark.long
def test_a_checkpoint_without_a_choice_that_overflows_is_measured(bench, gemma):
    recipe = [f"model.name={gemma}", *SHORT, *ONLY_STEPS, "train.precision=fp16"]
    with pytest.MonkeyPatch.context() as released:
        released.setattr("lmstream.engine.fp16_overflow.Fp32Modules._with_large_values", lambda _: [])
        run = bench.train(*recipe, "train.steps=1", "train.rollback=false")
    assert (column(run, "loss"), fp32_modules(run, 1)) == ([None], [])
    assert None not in column(bench.train(*recipe, "train.rollback=false"), "loss")[1:]


def test_a_model_that_fits_fp16_keeps_nothing_in_fp32(bench):
    assert fp32_modules(bench.train(*ONLY_STEPS, "train.precision=fp16", "train.steps=1"), 1) == []


@pytest.mark.long
def test_t5_classifies_as_it_does_in_fp32(bench, bert):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    ids = {"eos_token_id": tokenizer.sep_token_id, "pad_token_id": tokenizer.pad_token_id}
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **ids, **sizes)
    torch.manual_seed(0)
    transformers.T5Model(config).save_pretrained(t5 := bench.folder / "t5")
    tokenizer.save_pretrained(t5)
    scaled(t5, {"DenseReluDense.wo": 100_000})
    reviews = bench.write("reviews.jsonl", tiny_tasks.as_lines(tiny_tasks.reviews(60)))
    recipe = [f"model.name={t5}", "task=classify", f"data.train={reviews}", "model.dropout=0", *SHORT]
    recipe += [*ONLY_STEPS, "train.steps=1"]
    exact = column(bench.train(*recipe, "run=exact"), "loss")
    assert column(bench.train(*recipe, "train.precision=fp16"), "loss") == pytest.approx(exact, abs=5e-3)


def test_a_model_that_overflows_even_so_is_refused_before_the_first_step(simulator, bench):
    llama = scaled(tiny.write_model(bench.folder / "llama", "llama"), {"v_proj": 10**6})
    simulator.use(T4)
    outcome = simulator.cli("train", *simulator.settings(f"model.name={llama}", "train.precision=auto"))
    outcome.refused("overflows in fp16", "train.precision=fp32")
    assert records(bench.run) == []


def test_a_model_that_bf16_would_spoil_trains_in_fp16(simulator, bench):
    recipe = [f"model.name={tiny.write_coarse_model(bench.folder / 'coarse')}", *SHORT, "lora.rank=4"]
    outcome = simulator.cli("train", *simulator.settings(*recipe, "train.precision=auto"))
    assert (outcome.code, "fp16 on cuda" in outcome.out) == (0, True), outcome.err
    assert "bf16 would be too coarse" in outcome.out
    assert Journal(RunDirectory.at(bench.run)).config.lora.base == "fp16"
