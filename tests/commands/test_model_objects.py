"""`lmstream.train(model=…)` overwrites only the run's own model, and ignores nothing about it."""

import shutil

import pytest
import torch
import transformers

import lmstream
from tests.kit import STEADY
from tools import tiny_tasks

QUICK = [*STEADY, "train.steps=1", "eval.every=off", "sample.every=off"]


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def test_another_model_is_refused_and_keeps_its_weights_even_after_a_restore(bench):
    settings, other = bench.settings(*QUICK, "checkpoint.remote=mirror"), loaded(bench.model)
    with torch.no_grad():
        other.transformer.wte.weight *= 2
    before = weights(other)
    lmstream.train(settings, model=loaded(bench.model))

    def refused():
        with pytest.raises(lmstream.InputError, match="began with another model"):
            lmstream.train(settings, model=other)
        assert torch.equal(weights(other), before)

    refused()
    shutil.rmtree(bench.run)
    refused()
    lmstream.train(settings, model=(first := loaded(bench.model)))
    assert torch.equal(weights(first), weights(loaded(bench.run / "model")))


def test_a_run_that_stored_no_digest_knows_its_model_by_the_stored_weights(bench):
    lmstream.train(bench.settings(*QUICK), model=(trained := loaded(bench.model)))
    (bench.run / "python_model.sha256").unlink()
    for own in (trained, loaded(bench.model)):
        assert lmstream.train(bench.settings(*QUICK), model=own)["state"] == "finished"
    with pytest.raises(lmstream.InputError, match="began with another model"):
        lmstream.train(bench.settings(*QUICK), model=type(trained)(trained.config))


def test_a_script_that_draws_a_new_head_and_new_tokens_each_time_resumes(bench, bert):
    for steps in (1, 2):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(bert)
        model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
        settings = bench.settings(*QUICK, "task=classify", f"train.steps={steps}")
        assert lmstream.train(settings, model=model, data=tiny_tasks.reviews(60))["step"] == steps


class Doubled(transformers.GPT2LMHeadModel):
    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options) * 2


CHANGES = {
    "transformer.h.0.ln_1.weight is frozen": lambda model: model.transformer.h[0].requires_grad_(False),
    "Doubled": lambda model: setattr(model, "__class__", Doubled),
    "loss_function": lambda model: setattr(model, "loss_function", lambda *_, **__: 0),
    "its own forward": lambda model: setattr(model.transformer.ln_f, "forward", lambda hidden: hidden),
    "a hook": lambda model: model.lm_head.register_forward_hook(lambda *_: None),
    "Identity": lambda model: setattr(model.transformer, "ln_f", torch.nn.Identity()),
}


@pytest.mark.parametrize("words", CHANGES)
def test_what_the_stored_copy_would_lack_is_refused(bench, words):
    CHANGES[words](model := loaded(bench.model))
    with pytest.raises(lmstream.InputError, match=words):
        lmstream.train(bench.settings(*QUICK), model=model)
    assert not bench.run.exists()


def test_what_the_libraries_do_to_a_model_is_accepted(bench):
    import peft

    wrapped = peft.get_peft_model(loaded(bench.model), peft.LoraConfig(fan_in_fan_out=True))
    model = wrapped.merge_and_unload()  # which leaves every weight frozen
    model.enable_input_require_grads()
    model(torch.tensor([[1, 2]]), output_hidden_states=True)
    assert lmstream.train(bench.settings(*QUICK), model=model)["state"] == "finished"
