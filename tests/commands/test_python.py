"""`lmstream.train` with objects and callbacks, and `lmstream.DataLoader`."""

import json
import shutil
import subprocess
import sys
from itertools import islice

import pytest
import torch
import transformers

import lmstream
from lmstream.training.evaluation.eval_set import Leakage
from tests.kit import STEADY, column, records, same_weights
from tools import tiny, tiny_tasks

TEXTS = [tiny.prose(100, seed) for seed in range(30)]
SETTINGS = [*STEADY, "data.block_size=32", "train.steps=6", "train.lr=1e-2", "log.every=1", "eval.blocks=2"]
SETTINGS += ["sample.every=off", "train.precision=fp32", "train.device=cpu"]


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_objects_are_stored_so_that_the_command_line_resumes_even_a_moved_run(bench):
    def score(record, training):
        assert not training.model.training
        if record["kind"] == "eval":
            return {"norm": training.model.get_input_embeddings().weight.norm()}
        return training.stop() if record["step"] == 3 else None

    model, seen = loaded(bench.model), []
    with torch.no_grad():
        model.transformer.wte.weight *= 2  # what is in memory counts, not the files that it came from
    norm = model.transformer.wte.weight.norm().item()
    status = lmstream.train(SETTINGS, model=model, data=iter(TEXTS), callbacks=[score, seen.append])
    assert (status["state"], status["step"], status["exit_code"]) == ("stopped", 3, 0)
    assert seen == [each for kind in ("eval", "train") for each in records(bench.folder / "runs/tiny", kind)]
    assert seen[0]["custom"] == {"norm": pytest.approx(norm)}

    with pytest.raises(lmstream.InputError, match="data differs"):
        lmstream.train(SETTINGS, model=model, data=TEXTS[1:])
    moved = shutil.move("runs/tiny", bench.folder / "moved")
    assert bench.cli("resume", moved).code == 0

    for _ in range(2):  # the second time, as when a cell is run again
        lmstream.train([*SETTINGS, "run=whole"], model=model, data=[{"text": text} for text in TEXTS])
    assert same_weights(moved / "model", bench.folder / "whole/model")
    assert torch.equal(model.transformer.wte.weight, loaded("whole/model").transformer.wte.weight)


def test_a_half_precision_classifier_gets_its_weights_and_labels_back(bench, bert):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, dtype=torch.bfloat16)
    before, data = model.classifier.weight.clone(), tiny_tasks.reviews(60)
    lmstream.train([*SETTINGS, "task=classify", "run=a"], model=model, data=data)
    assert not torch.equal(model.classifier.weight, before)
    assert set(model.config.label2id) == {each["label"] for each in data}
    assert "data.labels" not in (bench.folder / "a/model/README.md").read_text()

    shutil.rmtree("a/from-python")  # as after a restore from a mirror
    with pytest.raises(lmstream.InputError, match="data differs"):
        lmstream.train([*SETTINGS, "task=classify", "run=a"], model=model, data=data[1:])
    assert (
        lmstream.train([*SETTINGS, "task=classify", "run=a", "train.steps=7"], model=model, data=data)["step"]
        == 7
    )


def test_mistakes_in_python_are_explained_and_lose_no_step(bench):
    for data, words in [({"train": TEXTS}, "one split"), ([1], "item 0 of data")]:
        with pytest.raises(lmstream.InputError, match=words):
            lmstream.train(SETTINGS, model=str(bench.model), data=data)
    assert not (bench.folder / "runs/tiny").exists()
    with pytest.raises(lmstream.InputError, match="callbacks="):
        lmstream.train(bench.settings(), callbacks=print)
    mine = bench.write("mine/from-python/notes.txt", "mine")
    bench.cli("train", *bench.settings("run=mine", "data.train=none")).refused("from-python")
    assert mine.exists()
    with pytest.raises(lmstream.InputError, match="names that the record lacks"):
        lmstream.train(
            bench.settings(*SETTINGS), callbacks=[lambda record: {"loss": 0} if record["step"] == 2 else None]
        )
    with pytest.raises(ZeroDivisionError):
        lmstream.resume(bench.run, callbacks=[lambda record: 1 / (record["step"] - 4) and None])
    assert lmstream.status(bench.run)["checkpoint"].endswith("4")


def test_a_loop_of_ones_own_sees_the_runs_batches_and_resumes(bench):
    settings = bench.settings(*SETTINGS, "model.dropout=0")
    run, loader = bench.train(*settings), lmstream.DataLoader(lmstream.load_config(None, settings))
    batches = list(islice(loader, 2))
    state = json.loads(json.dumps(loader.state_dict()))
    (resumed := lmstream.DataLoader(settings)).load_state_dict(state)
    batches += resumed
    assert (len(batches), resumed.step) == (6, 6)
    for step in (1, 6):
        blocks = bench.cli("peek", run, "--step", step, "--json").json["blocks"]
        assert batches[step - 1]["input_ids"].tolist() == [block["tokens"] for block in blocks]
    assert loaded(bench.model)(**next(loader.evaluation_batches())).loss.item() == pytest.approx(
        column(run, "loss", "eval")[0]
    )
    halves = [next(lmstream.DataLoader(settings, rank=rank, world_size=2))["input_ids"] for rank in (0, 1)]
    assert torch.equal(torch.cat(halves), batches[0]["input_ids"])
    with pytest.raises(lmstream.InputError, match="other data settings"):
        lmstream.DataLoader([*settings, "seed=1"]).load_state_dict(state)


def test_a_loader_s_state_from_other_reading_rules_keeps_its_place_and_says_so_once(
    bench, monkeypatch, capsys
):
    train, held = (
        bench.write(name, "".join(json.dumps({"text": text}) + "\n" for text in texts))
        for name, texts in [("train.jsonl", TEXTS), ("held.jsonl", TEXTS[:10])]
    )
    settings = bench.settings("data.block_size=32", f"data.train={train}", f"data.eval={held}")
    with monkeypatch.context() as earlier:  # the release trained on such text
        earlier.setattr(Leakage, "__call__", lambda self, piece, shard: [])
        old = lmstream.DataLoader(settings)
        while old.epoch < 0.6:
            next(old)
    state = {name: value for name, value in old.state_dict().items() if name != "rules"}
    for _ in range(2):
        (loader := lmstream.DataLoader(settings)).load_state_dict(state)
        state = loader.state_dict()
    assert capsys.readouterr().err.count("an upgrade reads its corpus differently") == 1
    left, whole = (
        sum(len(each["input_ids"]) for each in one) for one in (loader, lmstream.DataLoader(settings))
    )
    assert left == pytest.approx(whole * (1 - old.epoch), abs=1)


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        ("chat", "CausalLM"),
        ("masked", "MaskedLM"),
        ("classify", "SequenceClassification"),
        ("qa", "QuestionAnswering"),
    ],
)
def test_each_tasks_batch_gives_transformers_the_runs_loss(bench, task_settings, bert, task, kind):
    own = ["task=masked", f"model.name={bert}"] if task == "masked" else task_settings(task)
    settings = bench.settings(*SETTINGS, *own, "train.steps=1", "train.lr=0", "model.dropout=0")
    run = bench.train(*settings)
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(run / "model")
    model.config.use_cache = False
    loss = model(**next(lmstream.DataLoader(settings))).loss.item()
    # For qa, transformers counts padding among the places where an answer may be.
    assert loss == pytest.approx(column(run, "loss")[0], rel=0.1 if task == "qa" else 1e-5)


def test_importing_and_status_load_no_heavy_library(bench):
    code = "import sys, lmstream, lmstream.cli.app; lmstream.status; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "pydantic", "PIL", "gguf", "wandb", "mlflow", "lm_eval", "numpy"} & set(modules)
