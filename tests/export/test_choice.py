"""`checkpoint.export`: which step a finished run writes to `model/`."""

import pytest
import torch
import transformers

from lmstream.run.events import Replanned
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.export.choice import step_to_export
from tests.journals import arrival, journal_of
from tests.kit import STEADY, checkpoint_steps, records, same_weights, stored_status
from tools import tiny


@pytest.fixture
def overfitted(bench):
    """Trains on ten blocks, again and again."""
    few = bench.write("few.txt", tiny.prose(3000)[:900])
    data = [f"data.train={few}", f"data.eval={bench.write('valid.txt', tiny.prose(3000)[-3000:])}"]
    pace = ["train.lr=1e-2", "train.steps=60", "eval.every=10", "sample.every=off", "checkpoint.keep=1"]
    outcome = bench.cli("train", *bench.settings(*STEADY, *data, *pace))
    assert outcome.code == 0, outcome.err
    best = min(records(bench.run, "eval"), key=lambda record: record["loss"])["step"]
    assert 0 < best < 60
    return outcome, best


def holds(run, step):
    is_same = same_weights(run / "model", run / f"checkpoints/step-{step:08d}")
    return is_same and stored_status(run)["model_step"] == step


def test_a_run_that_overfits_exports_its_best_step_and_says_so(bench, overfitted):
    outcome, best = overfitted
    assert holds(bench.run, best)
    assert f"model/ gets step {best}," in outcome.out
    card = (bench.run / "model/README.md").read_text()
    assert f"weights of step {best}. The run went on to step 60" in card
    assert f"| at step {best} |" in card
    assert "already finished" in bench.cli("resume").out

    assert bench.cli("resume", "train.steps=62").code == 0
    assert [each["step"] for each in records(bench.run)] == list(range(1, 63))
    assert checkpoint_steps(bench.run)[-1] == 62
    assert holds(bench.run, best)

    assert bench.cli("resume", "checkpoint.export=last").code == 0
    assert holds(bench.run, 62)
    assert "went on" not in (bench.run / "model/README.md").read_text()


def test_a_finished_run_stands_for_the_step_in_its_model_folder(bench, overfitted):
    best = overfitted[1]
    scored = bench.cli("eval", bench.run, "--json")
    model = transformers.AutoModelForCausalLM.from_pretrained(bench.run / f"checkpoints/step-{best:08d}")
    tokens = torch.tensor(EvaluationSet.read(bench.run / "evaluation.tar").final().arrays["tokens"].tolist())
    assert scored.json["loss"] == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-5)
    assert f"taking step {best}," in scored.err
    assert (
        bench.cli("export", "--to", "chosen").code == bench.cli("export", "--last", "--to", "last").code == 0
    )
    assert same_weights(bench.folder / "chosen", bench.run / "model")
    assert same_weights(bench.folder / "last", bench.run / "checkpoints/step-00000060")


def test_a_damaged_best_checkpoint_is_not_exported(bench, overfitted):
    (bench.run / f"checkpoints/step-{overfitted[1]:08d}/model.safetensors").write_bytes(b"")
    assert "is damaged" in bench.cli("resume", "train.steps=61").err
    assert holds(bench.run, 61)


@pytest.mark.parametrize(
    ("policy", "last", "entries", "chosen"),
    [
        ("auto", {"loss": 3.5}, [], 10),
        ("auto", {"loss": None}, [], 10),
        ("auto", {"loss": 3.03}, [], 20),
        ("best", {"loss": 3.03}, [], 10),
        ("last", {"loss": 3.5}, [], 20),
        ("auto", {"loss": 3.5, "accuracy": 0.9}, [], 20),
        ("auto", {"loss": 3.5, "accuracy": 0.7}, [], 10),
        ("auto", {"loss": 3.5}, [Replanned(step=10, number=1)], 20),
        ("auto", {"loss": 3.5}, [arrival(step=5)], 10),
        ("auto", {"loss": 3.5}, [arrival(step=5), arrival(step=12), arrival(step=12)], 20),
        ("auto", {"loss": 3.5, "step": 15}, [], 20),
    ],
)
def test_the_last_step_gives_way_only_if_it_is_clearly_worse(policy, last, entries, chosen):
    evaluations = [{"step": 0, "loss": 1.0}, {"step": 10, "loss": 3.0, "accuracy": 0.8}, {"step": 20} | last]
    since = journal_of(*entries).corpus_changed_after
    assert step_to_export(policy, 20, [10, 20], evaluations, since, pytest.fail) == chosen


@pytest.mark.parametrize(("earlier_on_all", "chosen"), [(3.0, 10), (5.0, 20), (None, 20)])
def test_steps_on_different_samples_are_scored_again_on_the_same_blocks(earlier_on_all, chosen):
    """A step that is worse on the first blocks may only have moved on to other text."""
    evaluations = [
        {"step": 10, "loss": 2.0, "covered": 0.5},
        {"step": 20, "loss": 4.0, "covered": 1.0, "first_set": {"loss": 3.5}},
    ]
    scores = {10: earlier_on_all and {"loss": earlier_on_all}, 20: {"loss": 4.0}}
    assert step_to_export("auto", 20, [10, 20], evaluations, 0, scores.get) == chosen
