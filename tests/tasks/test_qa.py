import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lmstream.base.config.schema import DataSettings
from lmstream.data.texts.questions import Answer, Question
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.qa.metrics import squad_scores
from lmstream.engine.tasks.qa.task import QA
from lmstream.training.evaluation.eval_set import EvaluationSet
from tests.kit import column, records
from tools import tiny_tasks
from tools.tiny_tasks import as_lines, questions

LEARNING = ["train.steps=50", "train.batch_size=16", "train.lr=5e-3", "sample.every=1000"]


@pytest.fixture(scope="module")
def task(bert):
    return QA.build(load_model_spec(str(bert)), 20, DataSettings(train="f", overlap=5))


def asked(context, *answers):
    return Question(
        "f", context, place="f, line 1", question="where is", answers=tuple(Answer(*each) for each in answers)
    )


def plain_answers(folder, rows):
    """The best span over the tokenizer's own windows, found by trying them all."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    for row in rows:
        options = {
            "truncation": "only_second",
            "max_length": 32,
            "stride": 10,
            "return_overflowing_tokens": True,
        }
        windows, spans = tokenizer(row["question"], row["context"], **options), []
        for number, window in enumerate(windows.encodings):
            with torch.no_grad():
                found = model(
                    **{name: torch.tensor([windows[name][number]]) for name in tokenizer.model_input_names}
                )
            starts, ends = found.start_logits[0].tolist(), found.end_logits[0].tolist()
            places = [place for place, text in enumerate(window.sequence_ids) if text == 1]
            spans += [
                (
                    starts[first] + ends[last],
                    row["context"][window.offsets[first][0] : window.offsets[last][1]],
                )
                for first in places
                for last in places
                if first <= last
            ]
        yield max(spans)[1]


@pytest.mark.parametrize(
    ("prediction", "answers", "scores"),
    [
        ("The  Denver Broncos!", ["denver broncos"], (1, 1)),
        ("Broncos of Denver", ["Denver Broncos", "Broncos"], (0, 0.8)),
        ("no no no", ["no yes"], (0, 0.4)),
        ("theatre", ["atre"], (0, 0)),
        ("«да»", ["да"], (0, 0)),  # only ASCII's punctuation is dropped
        ("", [], (1, 1)),
        ("Denver", [], (0, 0)),
        ("", ["Denver", "."], (0, 0)),
    ],
)
def test_answers_are_scored_by_the_official_definitions(prediction, answers, scores):
    assert squad_scores(prediction, answers) == pytest.approx(scores)


@given(st.integers(0, 40), st.integers(0, 40))
def test_excerpts_are_the_tokenizers_own_and_point_at_the_answer(task, before, after):
    context, tokenizer = "bad " * before + "Gold key" + " bad" * after, task.spec.tokenizer.pretrained
    blocks = task.encoder.encode([asked(context, ("Gold key", 4 * before))]).arrays
    options = {"truncation": "only_second", "max_length": 20, "stride": 5, "return_overflowing_tokens": True}
    rows = [ids[:length].tolist() for ids, length in zip(blocks["tokens"], blocks["lengths"], strict=True)]
    assert rows == tokenizer("where is", context, **options)["input_ids"]
    for ids, (start, end) in zip(rows, blocks["spans"], strict=True):
        assert tokenizer.decode(ids[start : end + 1]) == (
            "gold key" if "gold key" in tokenizer.decode(ids) else "[CLS]"
        )


def test_a_wrong_offset_is_repaired_only_where_that_is_unambiguous(task):
    context = "iron is the gold is bad"
    answers = [("is", 17), ("gold", 3), ("is", 0), ("silver", 0)]
    shard = task.encoder.encode([asked(context, each) for each in answers])
    assert shard.arrays["spans"].tolist() == [[8, 8], [7, 7], [-1, -1], [-1, -1]]
    assert shard.counts.noted == {"with a repaired answer offset": 1}
    assert shard.counts.rejected == {"with an answer that cannot be placed": 2}
    assert [problem.partition(";")[0] for problem in shard.counts.problems] == [
        'f, line 1: its answer "is" occurs 2 times in the context, but not at its answer_start',
        'f, line 1: its answer "silver" is not in the context',
    ]


@pytest.mark.parametrize("types", [2, 1])
def test_a_reader_learns_and_plain_transformers_agrees(bench, task_settings, types):
    rows, base = questions(12, seed=1), tiny_tasks.write_bert(bench.folder / "base", type_vocab_size=types)
    rows[0]["answers"]["text"] = [rows[0]["context"].split()[0]]  # which cannot have been learned
    rows[0]["answers"]["answer_start"] = [0]
    path = bench.write("dev.jsonl", as_lines(rows))
    run = bench.train(*task_settings("qa"), *LEARNING, f"model.name={base}", f"data.eval={path}")
    expected = list(plain_answers(run / "model", rows))
    predicted = [json.loads(line) for line in bench.cli("predict", run, path).out.splitlines()]
    assert [(each["id"], each["answer"]) for each in predicted] == [
        (row["id"], answer) for row, answer in zip(rows, expected, strict=True)
    ]
    assert all(
        row["context"].startswith(each["answer"], each["answer_start"])
        for row, each in zip(rows, predicted, strict=True)
    )
    scored = bench.cli("eval", run, "--all", "--json").json
    assert (scored["exact_match"], scored["questions"]) == (pytest.approx(11 / 12), 12)
    assert scored["blocks"] > 12
    assert column(run, "exact_match", "eval")[0] < 0.5
    assert "predicted: Gold\ntruth:     Gold" in (run / "sample.txt").read_text().replace(
        "Iron", "Gold"
    ).replace("Silver", "Gold")


def test_a_reader_trained_on_unanswerable_questions_abstains(bench, task_settings):
    rows = questions(120, words=8)
    for row in rows[::3]:
        row |= {"context": row["context"].replace(row["answers"]["text"][0], "bad"), "is_impossible": True}
    run = bench.train(*task_settings("qa", rows), *LEARNING, "data.eval=qa.jsonl")
    last = records(run, "eval")[-1]
    assert min(last["f1_answerable"], last["f1_unanswerable"]) > 0.9
    folder = (run / "model").rename(bench.folder / "moved")
    for more, abstentions in [([], 40), (["data.unanswerable=false"], 0)]:
        lines = bench.cli("predict", folder, "qa.jsonl", *more).out.splitlines()
        assert sum(json.loads(line)["answer"] == "" for line in lines) == abstentions


def test_a_held_out_question_has_all_its_excerpts_held_out(bench, task_settings):
    rows = [each | {"question": f"key {number}"} for number, each in enumerate(questions(100, words=40))]
    run = bench.train(*task_settings("qa", rows), "train.batch_size=1000", "sample.every=off")
    held = {
        json.loads(note)["question"] for note in EvaluationSet.read(run / "evaluation.tar").arrays["notes"]
    }
    trained = {
        each["text"].split("[SEP]")[0]
        for each in bench.cli("peek", run, "--step", 1, "--json").json["blocks"]
    }
    assert (len(held), len(trained)) == (5, 95)


def test_an_overlap_that_leaves_no_room_is_refused(bench, task_settings):
    bench.cli("train", *bench.settings(*task_settings("qa"), "data.overlap=20")).refused("data.overlap=7")
