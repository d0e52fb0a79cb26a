"""Words are split, counted and scored in scripts without spaces too."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.cli.commands.compare import _in_columns
from lmstream.data.documents.scripts import find_words
from lmstream.engine.tasks.qa.metrics import squad_scores
from tools import tiny


def words(text):
    return [word[0] for word in find_words(text)]


@given(st.text("ab я한 ك कि,.\n\t\xa0\u3000"))
def test_a_script_with_spaces_is_split_at_them(text):
    assert words(text) == text.split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("在2020年用GPU 训练", "在 2020 年 用 GPU 训 练"),
        ("ที่นี่\u200bดี", "ที่ นี่ ดี"),
        ("か\u3099く", "か\u3099 く"),
    ],
)
def test_elsewhere_a_character_is_a_word_with_its_marks(text, expected):
    assert words(text) == expected.split()


@pytest.mark.parametrize(
    ("question", "prediction", "answer", "scores"),
    [
        ("谁赢了第50届超级碗？", "野马队", "丹佛野马队", (0, 0.75)),
        ("NFL的冠军是谁？", "“丹佛 野马队”。", "丹佛野马队", (1, 1)),
        ("ใครชนะ", "ทีมดี", "ดี", (0, 0.5)),
        ("What was the name of 大元通制 in short?", "通制", "大元通制", (0, 0)),  # as in SQuAD's own script
    ],
)
def test_an_answer_without_spaces_gets_credit_for_its_right_part(question, prediction, answer, scores):
    assert squad_scores(prediction, [answer], question) == pytest.approx(scores)


def test_samples_of_wide_characters_stay_in_their_columns():
    rows = _in_columns(["a", "b"], ["字" * 18, "one two"], 51).splitlines()
    assert rows[2:] == ["字" * 12 + " | one two", "字" * 6 + " " * 12 + " |"]


def test_tokenizer_and_compare_count_chinese_words_by_their_characters(bench):
    text = tiny.prose(3000, letters="天地玄黄宇宙洪荒日月盈").replace(" ", "")
    bench.write("train.txt", text)
    bench.write("valid.txt", "天地玄黄宇宙洪荒日月" * 10)
    settings = ["data.train=train.txt", "data.eval=valid.txt"]
    report = bench.cli("tokenizer", "train", *settings, "--size", 300, "--to", "new", "--json").json
    assert report["tokens_per_word"] == pytest.approx(3 / report["bytes_per_token"])  # 3 bytes a character
    compared = bench.cli("compare", bench.model, bench.model, settings[1], "sample.tokens=1", "--json").json
    assert compared["prompts"][0] == "天地玄黄宇宙洪荒"
