"""The main job on a GPU: train, be killed, resume and export."""

import math

import pytest
import torch
import transformers

from tests.gpu.killing import resumed_and_whole
from tests.kit import STEADY, column, same_weights
from tools.tiny_tasks import as_lines

LABELS = ["good", "bad"] * 60
LORA = ["lora.rank=2", "lora.dropout=0.1"]
# Every model and every task meets both half precisions.
CASES = [
    ("llama", "causal", "bf16", ["data.replay=0.25", "data.replay_tokens=64", "eval.retain=auto"]),
    ("gpt2", "causal", "fp16", []),
    ("bert", "masked", "bf16", []),
    ("bert", "masked", "fp16", []),
    ("gpt2", "classify", "bf16", []),
    ("qwen3", "classify", "fp16", []),
    ("bert", "qa", "bf16", LORA),
    ("bert", "qa", "fp16", []),
    ("qwen3", "chat", "bf16", ["eval.retain=auto"]),
    ("llama", "chat", "fp16", LORA),
    ("gpt2", "causal", "fp32", []),
    ("qwen3", "causal", "bf16", ["train.weights=bf16"]),
]
LOADERS = {
    "causal": "AutoModelForCausalLM",
    "chat": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "classify": "AutoModelForSequenceClassification",
    "qa": "AutoModelForQuestionAnswering",
}


@pytest.mark.parametrize(
    ("family", "task", "precision", "more"),
    [pytest.param(*case, id="-".join([*case[:3], *case[3][:1]])) for case in CASES],
)
def test_a_killed_run_resumes_exactly_and_exports(gpu, bench, recipe, family, task, precision, more):
    settings = recipe(
        family, task, f"train.precision={precision}", "train.deterministic=true", *STEADY, *more
    )
    settings += ["train.batch_size=4", "train.micro_batch=2", "model.dropout=0.1", "eval.blocks=2"]
    settings += ["eval.every=1000", "checkpoint.every=4", "sample.tokens=2"]
    more_steps = 2
    if task == "classify":  # labels take longer, even where a text is nothing but its label
        rows = [{"text": f"{label} " * (1 + n % 5), "label": label} for n, label in enumerate(LABELS)]
        settings.append(f"data.train={bench.write('labels.jsonl', as_lines(rows))}")
        more_steps = 10
    run, whole = resumed_and_whole(gpu, bench, settings, killed_after=4, more_steps=more_steps)
    assert "device: cuda" in (run / "config.yaml").read_text()
    for name in ("batch", "loss", "grad_norm", "loss_scale"):
        assert column(run, name) == column(whole, name)
    assert all(map(math.isfinite, column(run, "loss")))
    assert not any(column(run, "skipped")[-2:])  # so the weights depend on the restored optimizer
    losses = column(whole, "loss", "eval")
    assert losses[-1] < losses[0]

    exported = bench.folder / "exported"
    assert gpu.fork("export", run, "--to", exported).wait() == 0, bench.output()
    assert same_weights(exported, whole / "model")
    model, report = getattr(transformers, LOADERS[task]).from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    inputs = transformers.AutoTokenizer.from_pretrained(exported)("good key", return_tensors="pt")
    assert torch.isfinite(model(**inputs)[0]).all()
