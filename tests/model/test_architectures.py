"""A few of the families that tools/architectures.py tries, each for a fault that it once found."""

import pytest
import torch
import transformers

from lmstream.base.config.schema import LoraSettings
from lmstream.base.errors import InputError
from lmstream.engine.model import towers
from lmstream.engine.model.lora import add_adapters
from tools.checks.architectures import NO_LORA, REFUSED, WORKS, Result, try_family
from tools.tiny_families import write_family


@pytest.mark.parametrize(
    ("task", "family"),
    [
        ("causal", "mamba2"),  # peft refuses one of its matrices
        ("causal", "laguna"),  # peft loses some of its adapters
        ("causal", "emu3"),  # the config of its text part does not load by itself
        ("causal", "phi4_multimodal"),  # its towers are inside its text model
        ("masked", "funnel"),  # it takes no block of two tokens, and loses a row at each load
        ("causal", "zamba2"),  # its layers share matrices
        ("masked", "luke"),  # peft unties its weights
        ("masked", "mobilebert"),  # one of its matrices is empty
    ],
)
@pytest.mark.end_to_end
def test_a_family_trains_resumes_takes_lora_and_exports(tmp_path, task, family):
    assert try_family(tmp_path, task, family) == Result(WORKS)


def test_reformers_adapters_get_gradients_beside_a_trained_head(tmp_path):
    base = write_family(tmp_path, "masked", "reformer")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base).train()
    add_adapters(model, LoraSettings(rank=2, alpha=2), ["classifier.out_proj.weight"])
    model(input_ids=torch.arange(32)[None]).logits.sum().backward()
    assert all(each.grad is not None for name, each in model.named_parameters() if "lora_B" in name)


def test_targets_that_all_layers_share_are_refused_as_such(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(write_family(tmp_path, "causal", "zamba2"))
    with pytest.raises(InputError, match="share q_proj"):
        add_adapters(model, LoraSettings(rank=2, alpha=2, targets=["q_proj"]), [])


@pytest.mark.end_to_end
def test_adapters_that_get_no_gradient_are_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(towers, "find_towers", lambda model: {})  # so the adapters go on its audio tower
    result = try_family(tmp_path, "causal", "phi4_multimodal")
    assert (result.verdict, "no gradient" in result.cause) == (NO_LORA, True)


@pytest.mark.parametrize(
    ("task", "family", "cause"),
    [("causal", "git", "cannot learn from tokens alone"), ("masked", "perceiver", "token embeddings")],
)
@pytest.mark.end_to_end
def test_a_family_that_cannot_train_is_refused_by_name_before_the_first_step(tmp_path, task, family, cause):
    result = try_family(tmp_path, task, family)
    assert (result.verdict, cause in result.cause) == (REFUSED, True)
