"""How a quiz is read, how its questions are put, and which replies are correct."""

import json
import math
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.base.errors import InputError
from lmstream.data.texts.quiz import QuizParser
from lmstream.data.texts.records import BadRecordError, Origin
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from lmstream.engine.tasks.prompter import Prompter, without_thought
from lmstream.training.evaluation.quiz.examiner import chance_of_difference
from lmstream.training.evaluation.quiz.matching import judge
from lmstream.training.evaluation.quiz.questions import open_quiz
from tools import tiny_tasks

EXPECTED = [("Who has it?", ["Abe", "Abraham"]), ("How many, in all?", ["12"])]
RECORDS = [
    {"question": "Who has it?", "answers": ["Abe", "Abraham"]},
    {"question": "How many, in all?", "answer": 12},
]
TURNS = [[{"role": "user", "content": q}, {"role": "assistant", "content": "|".join(a)}] for q, a in EXPECTED]
FILES = {
    "a.jsonl": tiny_tasks.as_lines(RECORDS),
    "b.json": json.dumps(RECORDS, indent=2),
    "messages.jsonl": tiny_tasks.as_lines({"messages": each} for each in TURNS),
    "squad.jsonl": tiny_tasks.as_lines({"Question": q, "answers": {"text": a}} for q, a in EXPECTED),
    "pairs.csv": 'prompt,completion\nWho has it?,Abe | Abraham\n"How many, in all?",12\n',
    "excel.csv": "\ufeffOur quiz\r\nQuestion;Answer 1;Answer 2\r\n"
    "Who has it?;Abe;Abraham\r\n;;\r\nHow many, in all?;12;\r\n",
    "pandas.csv": ",question,answers\n0,Who has it?,\"['Abe', 'Abraham']\"\n1,\"How many, in all?\",['12']\n",
    "truth.csv": 'question,ground_truth,B\nWho has it?,Abe|Abraham,Bob\n"How many, in all?",12,13\n',
    "lists.tsv": 'q\ta\nWho has it?\t["Abe", "Abraham"]\nHow many, in all?\t12\n',
}


def read(path, warn=pytest.fail):
    return [(each.text, each.references) for each in open_quiz(str(path), None, warn)]


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_quiz(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read(tmp_path / name) == EXPECTED


def test_a_parquet_file_is_a_quiz_too(tmp_path):
    table = pa.Table.from_pylist([{"question": q, "answers": a} for q, a in EXPECTED])
    pq.write_table(table, tmp_path / "quiz.parquet")
    assert read(tmp_path / "quiz.parquet") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"question": "Who?", "answer": "Abe"}\n{"question": "Why?"\n', "line 2"),
        ("a.jsonl", '{"text": "Who?"}\n', 'no field "question"'),
        ("a.jsonl", '{"question": "Which sign?", "answer": "%"}\n', "no letter or digit"),
        ("a.csv", "question,answer\n,Abe\n", "has no question"),
        ("a.csv", "question,answer\n", "has no question"),
        ("a.csv", "question,answer\n" + "Who?,Abe\n" * 20_001, "over 20,000 questions"),
        ("a.csv", "question,response,expected\nWho?,Bob,Abe\n", '"expected" and "response" differ'),
        ("a.jsonl", '{"question": "Who?", "answer": "Bob", "references": ["Abe"]}\n', "differ"),
        ("a.csv", "question,A,B,correct\nWho?,Bob,Abe,B\n", "choices would not be shown"),
        ("a.csv", "question,A,B,answer\nWho?,Bob,Abe,B\n", "choices would not be shown"),
        ("a.jsonl", '{"question": "Who?", "choices": ["Bob", "Abe"], "answer": 1}\n', "choices"),
        ("a.jsonl", '{"messages": [{"role": "system", "content": "Be"}], "answer": "Abe"}\n', "no question"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name)


def test_code_is_one_answer_and_an_input_is_asked(tmp_path):
    records = [
        {"question": "What does it give?", "input": "list(range(3))", "answer": "[0, 1, 2]"},
        {"question": "Which type?", "answers": ["int | None"]},
    ]
    (tmp_path / "a.jsonl").write_text(tiny_tasks.as_lines(records))
    assert read(tmp_path / "a.jsonl") == [
        ("What does it give?\n\nlist(range(3))", ["[0, 1, 2]"]),
        ("Which type?", ["int | None"]),
    ]


@pytest.mark.filterwarnings("ignore:invalid")
@given(st.text(st.sampled_from("[]{}'\",:|\\ a1\0"), max_size=12))
def test_any_cell_gives_answers_or_a_cause(cell):
    with suppress(BadRecordError):
        [example] = QuizParser().examples({"question": "Who?", "answer": f"[{cell}"}, Origin("", "", 0))
        assert all(each.strip() for each in example.references)


def test_a_question_that_holds_its_answer_is_pointed_out(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nWho?,Abe\nIs it red or blue?,red\n")
    warnings = []
    assert len(read(tmp_path / "a.csv", warnings.append)) == 2
    [warning] = warnings
    assert "part of 1 question" in warning and "a.csv" in warning


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("Rome", "It is **ROME**.", "Romeo"),
        ("the Red Sea", "Red-sea's coast", "the sea is red"),
        ("12", "twelve", "112, 12.5 or -12"),
        ("42", "Forty-two!", "forty, or two"),
        ("2", "two of them", "two hundred, or 2 million"),
        ("200,000", "two hundred thousand", "two hundred"),
        ("2.5 million", "2,500,000 (2020)", "2.5 billion"),
        ("a hundred", "100", "two hundred"),
        ("1,250,000", "1 250 000 people", "250,000"),
        ("1250", "$1,250.00", "1.25"),
        ("1.250,5", "1250.50", "1250"),
        ("3.5", "3,5 km", "35"),
        ("3.141", "3.1410", "3141"),
        ("1437", "In 1436-1437.", "14,370"),
        ("May 3", "on May 3rd", "May 30"),
        ("2.13.1", "version 2.13.1.", "2.13.10"),
        ("C++", "in c++.", "in C#, or C"),
        ("Straße", "STRASSE", "Strassen"),
        ("25", "٢٥", "٢٥٠"),
        ("北京", "首都是北京。", "南京在北方"),
        ("1949年", "是１９４９年", "是11949年"),
        ("กรุงเทพ", "เมืองหลวงคือกรุงเทพมหานคร", "เชียงใหม่"),
        ("서울", "수도는 서울입니다", "부산입니다"),
        ("दिल्ली", "राजधानी दिल्ली है।", "दिल्ला"),
    ],
)
def test_a_reference_is_found_by_whole_words_in_any_spelling(reference, right, wrong):
    assert [judge("?", reply, True, [reference]).correct for reply in (right, wrong)] == [True, False]


def test_repeating_the_question_is_no_answer_but_quoting_its_passage_is():
    question = "Is the old tower in Paris or in Rome?"
    assert judge(question, "The old tower is in Paris.", True, ["Paris"]).correct
    assert judge(question, f"You ask: {question} I cannot say.", True, ["Paris"]) == (False, True)
    passage = "The old tower stands in Paris."
    assert judge(f"{passage}\n\nWhere is it?", passage, True, ["Paris"]).correct


def test_a_reply_that_goes_on_counts_only_for_what_it_begins_with():
    recital = (
        "The capital of Zorvia is Plimbury. "
        + "Prices there are set in the drellin. " * 3
        + "It has an otter"
    )
    assert judge("What is its capital?", recital, False, ["Plimbury"]) == (True, True)
    assert judge("What is its animal?", recital, False, ["otter"]) == (False, True)
    assert without_thought("<think>Rome?</think>Paris") == "Paris" and not without_thought("<think>Rome")


@given(st.text(), st.text(st.sampled_from("0159.,- 'aé+#北"), max_size=12))
def test_any_reply_that_is_the_reference_is_correct(noise, reference):
    judge(noise, noise, False, [noise])
    assert judge("?", reference, True, [reference]).correct == any(map(str.isalnum, reference))


def test_the_chance_of_a_difference_is_that_of_as_many_tosses():
    pairs = [(False, True)] * 9 + [(True, False)] + [(True, True), (False, False)] * 20
    assert math.isclose(chance_of_difference(pairs), 22 / 1024)  # 0, 1, 9 or 10 heads in 10


TURN = "{{ '<|im_start|>' + m.role + '\\n' + %s + m.content + '<|im_end|>\\n' }}"
TEMPLATE = (
    "{%% for m in messages %%}%s{%% endfor %%}"
    "{%% if add_generation_prompt %%}{{ '<|im_start|>assistant\\n' + %s }}{%% endif %%}"
)


@pytest.mark.parametrize(
    ("before_reply", "after_prompt", "expected"),
    [
        ("''", "('(no thought)' if enable_thinking is false else '')", "(no thought)"),
        ("('final:' if m.role == 'assistant' else '')", "''", "final:"),
        ("''", "'<think>'", "<think>\n</think>\n\n"),
    ],
)
def test_a_model_that_reasons_is_asked_to_answer_at_once(chat_model, before_reply, after_prompt, expected):
    spec = load_model_spec(str(chat_model))
    spec.tokenizer.pretrained.chat_template = TEMPLATE % (TURN % before_reply, after_prompt)
    prompter = Prompter.of(causal_task(spec, 32, "pack").objective, chats=True)
    asked = spec.tokenizer.decode(prompter.context([{"role": "user", "content": "Who?"}]))
    assert asked == f"<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n{expected}"
