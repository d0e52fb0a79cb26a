"""Copies of evaluation text in the corpus."""

import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.config import dotted
from lmstream.config.load import load_config
from lmstream.data.corpora import Corpora
from lmstream.data.loader import Position
from lmstream.model.spec import load_model_spec
from lmstream.progress import no_progress
from lmstream.tasks.build import resolve_task
from lmstream.training.data_pipeline import DataPipeline
from tests.kit import stored_status
from tools import tiny
from tools.tiny_tasks import as_lines, conversations, questions

TEXTS = [tiny.prose(90, seed) for seed in range(30)]


def an_epoch(bench, *settings):
    """The evaluation set, the blocks that are trained on, and the warnings."""
    config, said = load_config(None, bench.settings("eval.blocks=8", *settings)), {}
    corpora = Corpora.find(config.data)
    task, resolved = resolve_task(config, load_model_spec(config.model.name), corpora.train, no_progress)
    config = dotted.with_changes(config, resolved)
    with DataPipeline(corpora, task, config, no_progress, said.__setitem__) as pipeline:
        evaluated = pipeline.first_evaluation_set()
        trained = pipeline.loader(evaluated).batch_at(Position(), 3000).arrays
    return evaluated.arrays, trained, " ".join(said.values())


def texts_file(bench, name, texts):
    return bench.write(name, as_lines({"text": text} for text in texts))


def runs_in(blocks, separator):
    """Each 16 tokens in a row within one text."""
    runs = {tuple(row[start : start + 16]) for row in blocks.tolist() for start in range(len(row) - 15)}
    return {run for run in runs if separator not in run}


def record_ranges(blocks):
    return [
        tuple(tokens[first:after].tolist())
        for row, (tokens, length) in enumerate(zip(blocks["tokens"], blocks["lengths"], strict=True))
        for first, after in pairwise(
            [*(np.flatnonzero(blocks["begins"][row]) if "begins" in blocks else [0]), length]
        )
    ]


@pytest.mark.parametrize("kind", ["causal", "masked", "mix"])
def test_copies_of_held_out_text_are_not_trained_on_wherever_blocks_begin(bench, bert, kind):
    again = [tiny.prose(37, 99), *reversed(TEXTS)]
    settings = [f"data.train={texts_file(bench, 'twice.jsonl', TEXTS + again)}"]
    if kind == "masked":
        settings += ["task=masked", f"model.name={bert}"]
    if kind == "mix":
        one, other = texts_file(bench, "one.jsonl", TEXTS), texts_file(bench, "other.jsonl", again)
        settings = [f"data.train=[{{path: {one}}}, {{path: {other}}}]", "train.steps=1"]
    evaluated, trained, said = an_epoch(bench, *settings)
    separator = 3 if kind == "masked" else 0
    held, learned = (runs_in(each["tokens"], separator) for each in (evaluated, trained))
    assert (len(held) > 50, held & learned) == (True, set())
    left_out = sum(map(int, re.findall(r"leaves out (\d+) more blocks", said)))
    assert len(evaluated["tokens"]) <= left_out <= 2 * len(evaluated["tokens"])


@pytest.mark.parametrize("task", ["classify", "qa", "chat"])
def test_copies_of_held_out_records_are_not_trained_on(bench, task_settings, task):
    labelled = [{"text": f"{number} good", "label": number % 2} for number in range(100)]
    rows = {"classify": labelled, "qa": questions(100), "chat": conversations(100)}[task]
    evaluated, trained, said = an_epoch(bench, *task_settings(task, rows + rows[::-1]))
    held, learned = set(record_ranges(evaluated)), set(record_ranges(trained))
    assert (len(held) >= 4, len(learned) > 70, held & learned) == (True, True, set())
    assert "holds copies of held-out text" in said


def test_copies_that_are_trained_on_are_measured_and_said(bench):
    path = texts_file(bench, "often.jsonl", TEXTS[:1] * 40)
    evaluated, trained, said = an_epoch(bench, f"data.train={path}")
    assert "text in at least 8 of the 8 evaluation blocks" in said and "remove the repeats" in said
    own = texts_file(bench, "own.jsonl", [TEXTS[3]])
    corpus = texts_file(bench, "once.jsonl", TEXTS)
    evaluated, trained, said = an_epoch(bench, f"data.train={corpus}", f"data.eval={own}")
    assert runs_in(evaluated["tokens"], 0) & runs_in(trained["tokens"], 0)
    assert "(100% of all their tokens)" in said and "take the texts of data.eval out" in said
    assert an_epoch(bench, f"data.train={corpus}")[2] == ""


def test_a_passage_that_every_text_has_costs_no_blocks(bench):
    licence = tiny.prose(9, 77)
    path = texts_file(bench, "code.jsonl", [each for text in TEXTS * 1 for each in (licence, text)])
    settings = [f"data.train={path}", "data.short_texts=pack", "data.block_size=128"]
    evaluated, trained, _ = an_epoch(bench, *settings)
    everything = an_epoch(bench, *settings, "eval.blocks=0")[1]
    assert len(trained["tokens"]) + len(evaluated["tokens"]) == len(everything["tokens"])


def test_check_and_train_both_say_what_is_left_out(bench):
    settings = [f"data.train={texts_file(bench, 'twice.jsonl', TEXTS * 2)}", "train.steps=1"]
    settings += ["sample.every=off", "eval.blocks=8"]
    checked = bench.cli("check", *bench.settings(*settings), "--json").json["warnings"]
    [warning] = [each for each in checked if "holds copies of held-out text" in each]
    assert stored_status(bench.train(*settings))["warnings"].count(warning) == 1


@given(st.integers(-20, 180), st.sampled_from(["<u2", "<u4"]))
def test_a_copy_is_found_at_any_offset_and_across_the_edge_of_a_shard(offset, dtype):
    from lmstream.data.copies import TextCopies

    held, text = np.arange(1000, 1040, dtype=dtype), np.arange(1, 301, dtype=dtype)
    text[50 + offset : 90 + offset] = held
    blocks = text[50:250].reshape(5, 40)
    found = TextCopies({"tokens": held[None]}, slice(None), [0])({"tokens": blocks})
    rows = {row for _, places in found for place in places for row in place}
    assert rows == set(np.flatnonzero((blocks >= 1000).any(axis=1)).tolist())
