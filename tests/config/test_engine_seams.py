"""A model transform, and an optimizer with two algorithms, each take one file and one line."""

from unittest.mock import Mock

import pytest
import torch
import transformers

from lmstream import load_config
from lmstream.base.config import registry
from lmstream.engine.device.gpus import find_card
from lmstream.engine.optimizers.spec import ParamGroup, assign_groups
from lmstream.engine.planning.forecast import Forecaster
from lmstream.engine.planning.skeleton import Skeletons
from lmstream.engine.planning.target import Target
from tests.config import example_optimizer, example_transform
from tests.kit import STEADY, same_weights, stored_tensors
from tests.training.test_optimizer import optimizer_bytes, optimizer_state

QUIET = [*STEADY, "eval.every=off", "sample.every=off"]
MUON = "train.optimizer=adafactor"  # the schema has fixed the names by now, so the example borrows one


@pytest.fixture
def muon(monkeypatch):
    entry = registry.OptimizerEntry("tests.config.example_optimizer:Muon")
    monkeypatch.setitem(registry.OPTIMIZERS, "adafactor", entry)


def forecaster_and_config(bench, *settings):
    config = load_config(None, bench.settings(*settings))
    return Forecaster(Skeletons.of(config), Target(find_card("A100")), tokens=None), config


def test_a_new_transform_reaches_the_planner_training_and_evaluation(bench, monkeypatch):
    def forecast():
        forecaster, config = forecaster_and_config(bench, "train.micro_batch=2")
        return forecaster.forecast(config)

    plain = forecast()
    listed = [*registry.MODEL_TRANSFORMS, "tests.config.example_transform:LeanMlps"]
    monkeypatch.setattr("lmstream.engine.model_transform.MODEL_TRANSFORMS", listed)
    offloaded = Mock(wraps=example_transform.offloaded)
    monkeypatch.setattr(example_transform, "offloaded", offloaded)
    base = stored_tensors(bench.model)
    mlps = {name for name in base if ".mlp." in name}

    lean = forecast()
    assert lean.untraced is None and offloaded.called
    # Each frozen weight saves its gradient and two moments.
    assert plain.state_bytes - lean.state_bytes == 12 * sum(base[name].numel() for name in mlps) > 0

    offloaded.reset_mock()
    run = bench.train(*STEADY, "sample.every=off", "checkpoint.export=last", "train.steps=1")
    trained = stored_tensors(run / "model")
    assert {name for name in base if torch.equal(base[name], trained[name])} == mlps
    assert offloaded.called

    offloaded.reset_mock()
    prepare = Mock(wraps=example_transform.LeanMlps().prepare)
    monkeypatch.setattr(example_transform.LeanMlps, "prepare", prepare)
    assert bench.cli("eval", run).code == 0
    assert offloaded.called
    assert {setup.config.train.steps for (_, setup), _ in prepare.call_args_list} == {1}  # the run's settings


def test_each_group_is_updated_by_its_own_algorithm_rate_and_decay(bench, muon):
    recipe = ["model.dropout=0", "train.lr=1e-2", "train.weight_decay=0.5", "train.clip_norm=null"]
    run = bench.train(*QUIET, *recipe, MUON, "train.epsilon=1e-4", "train.betas=[0.9,0.99]", "train.steps=2")

    model = transformers.AutoModelForCausalLM.from_pretrained(bench.model).eval()
    matrices = [each for each in model.transformer.h.parameters() if each.ndim == 2]
    tables = [model.transformer.wte.weight, model.transformer.wpe.weight]
    vectors = [each for each in model.parameters() if each.ndim == 1]
    groups = [{"params": tables, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}]
    optimizers = [
        torch.optim.Muon(matrices, lr=3e-2, weight_decay=0.5),
        torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.99), eps=1e-4),
    ]
    for step in (1, 2):
        blocks = bench.cli("peek", run, "--step", step, "--json").json["blocks"]
        tokens = torch.tensor([block["tokens"] for block in blocks])
        model(tokens, labels=tokens).loss.backward()
        for each in optimizers:
            each.step()
            each.zero_grad()
    base, trained = stored_tensors(bench.model), stored_tensors(run / "model")
    for name, expected in model.named_parameters():
        # Muon computes its update in bf16.
        assert (trained[name] - expected).norm() < 0.05 * (expected - base[name]).norm(), name


@pytest.mark.parametrize("weights", ["fp32", pytest.param("bf16", marks=pytest.mark.long)])
def test_two_algorithms_unfreeze_resume_bit_for_bit_and_take_the_planned_memory(bench, muon, weights):
    recipe = [*QUIET, MUON, f"train.weights={weights}", "unfreeze.at=[1]"]
    whole = bench.train(*recipe, "train.steps=4", "run=whole")
    for steps in (2, 4):
        run = bench.train(*recipe, f"train.steps={steps}")
    assert same_weights(run / "model", whole / "model")
    state = optimizer_state(run, 4)
    assert state["transformer.h.0.mlp.c_fc.weight.momentum_buffer"].any()
    assert (state["transformer.wte.weight.step"], state["transformer.h.0.mlp.c_fc.bias.step"]) == (4, 3)
    forecaster, config = forecaster_and_config(bench, *recipe)
    assert forecaster.state(config).optimizer_bytes == optimizer_bytes(run, 4)


@pytest.mark.parametrize("times", [0, 2])
def test_a_weight_in_no_group_or_in_two_is_refused(model, muon, monkeypatch, times):
    monkeypatch.setattr(example_optimizer.Muon, "groups", lambda spec, each: times * [ParamGroup(spec, each)])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    with pytest.raises(ValueError, match=rf"puts transformer\.wte\.weight in {times} groups"):
        assign_groups("adafactor", loaded, dict(loaded.named_parameters()))


def test_muon_leaves_a_tasks_head_and_the_embeddings_to_adamw(bert):
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(bert)
    groups = assign_groups("muon", model, dict(model.named_parameters()))
    own = {name for name, group in groups.items() if group.algorithm.state_layout == "muon"}
    assert own == {name for name, each in model.named_parameters() if ".layer." in name and each.ndim == 2}
