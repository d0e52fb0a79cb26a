"""Copies of evaluation text in the corpus."""

import json
import random
import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.base.config import dotted
from lmstream.base.config.load import load_config
from lmstream.base.progress import no_progress
from lmstream.data.copies import OverlappingRows, TextCopies
from lmstream.data.corpora import Corpora
from lmstream.data.counts import Counts
from lmstream.data.loader import Position
from lmstream.data.shard import Shard, unpack
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.build import resolve_task
from lmstream.training.start.data_pipeline import DataPipeline
from tests.kit import column, stored_status
from tools import tiny
from tools.tiny_tasks import as_lines, conversations, questions

pytestmark = pytest.mark.usefixtures("no_export")

TEXTS = [tiny.prose(90, seed) for seed in range(30)]


def an_epoch(bench, *settings):
    """The evaluation set, the blocks that are trained on, and the warnings."""
    config, said = load_config(None, bench.settings("eval.blocks=8", *settings)), {}
    corpora = Corpora.find(config.data)
    task, resolved = resolve_task(config, load_model_spec(config.model.name), corpora.train, no_progress)
    config = dotted.with_changes(config, resolved)
    with DataPipeline(corpora, task.encoder, config, no_progress, said.__setitem__) as pipeline:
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


@pytest.mark.parametrize("task", ["classify", "chat"])
def test_copies_of_held_out_records_are_not_trained_on(bench, task_settings, task):
    labelled = [{"text": f"{number} good", "label": number % 2} for number in range(100)]
    rows = {"classify": labelled, "chat": conversations(100)}[task]
    evaluated, trained, said = an_epoch(bench, *task_settings(task, rows + rows[::-1]))
    held, learned = set(record_ranges(evaluated)), set(record_ranges(trained))
    assert (len(held) >= 4, len(learned) > 70, held & learned) == (True, True, set())
    assert "holds copies of held-out text" in said


def test_copies_that_are_trained_on_are_measured_and_said(bench):
    path = texts_file(bench, "often.jsonl", TEXTS[:1] * 40)
    said = an_epoch(bench, f"data.train={path}")[2]
    assert "text in at least 8 of the 8 evaluation blocks" in said and "remove the repeats" in said
    assert an_epoch(bench, f"data.train={texts_file(bench, 'once.jsonl', TEXTS)}")[2] == ""


@pytest.mark.parametrize("how", ["copied texts", "a shared file", "a piece of its own"])
def test_all_the_text_of_data_eval_is_left_out_and_counted(bench, small_pieces, how):
    """That is more than the 8 blocks that are sampled, and `eval --all` scores it."""
    own = texts_file(bench, "both/b.jsonl" if how == "a shared file" else "own.jsonl", TEXTS[3:7])
    texts_file(bench, "both/a.jsonl", TEXTS if how == "copied texts" else TEXTS[7:])
    if how == "a piece of its own":
        small_pieces(own.stat().st_size, 32)
        bench.write("both/copy.jsonl", own.read_text())
    everything = an_epoch(bench, "data.train=both", "eval.blocks=0")[1]["tokens"]
    scored = an_epoch(bench, f"data.train={own}", "eval.blocks=0")[1]["tokens"]
    evaluated, trained, said = an_epoch(bench, "data.train=both", f"data.eval={own}")
    assert len(evaluated["tokens"]) == 8 < len(scored)
    assert runs_in(scored, 0) & runs_in(everything, 0)
    assert not runs_in(scored, 0) & runs_in(trained["tokens"], 0)
    left_out = len(everything) - len(trained["tokens"])
    assert left_out <= len(scored) + 2
    assert said.endswith(f"holds text of data.eval, so training leaves out {left_out} blocks")


@pytest.mark.parametrize("task", ["classify", "qa", "chat"])
def test_the_records_of_data_eval_are_left_out(bench, task_settings, task):
    labelled = [{"text": f"{number} good", "label": number % 2} for number in range(100)]
    rows = {"classify": labelled, "qa": questions(100), "chat": conversations(100)}[task]
    dev = bench.write("dev.jsonl", as_lines(rows[40:60]))
    given = an_epoch(bench, *task_settings(task, rows[40:60]), "eval.blocks=0")[1]
    _, trained, said = an_epoch(bench, *task_settings(task, rows), f"data.eval={dev}")
    learned = set(record_ranges(trained))
    assert (len(learned) > 40, learned & set(record_ranges(given))) == (True, set())
    assert "holds text of data.eval" in said


def test_a_data_eval_that_is_the_corpus_gives_way_to_held_out_blocks(bench):
    run = bench.train("data.eval=corpus", "train.batch_size=1000", "sample.every=off")
    held = unpack(run / "evaluation.tar")[0]["tokens"].tolist()
    trained = [block["tokens"] for block in bench.cli("peek", run, "--step", 1, "--json").json["blocks"]]
    assert 0 < 10 * len(held) < len(trained) and not any(block in trained for block in held)
    assert "data.eval holds nearly all the text" in str(stored_status(run)["warnings"])
    scored = bench.cli("eval", run, "--all", "--json").json
    assert (scored["blocks"], scored["loss"]) == (len(held), pytest.approx(column(run, "loss", "eval")[-1]))
    assert "holds out" in bench.cli("compare", run, bench.model, "sample.every=off", "--json").json["text"]


def test_a_piece_that_is_all_copies_of_held_out_text_is_left_out(bench, small_pieces):
    small_pieces(200, 1000)
    for number, text in enumerate(2 * [tiny.prose(90, seed)[:110] for seed in range(80)]):
        bench.write(f"files/{number:03}.txt", text)
    evaluated, trained, _ = an_epoch(bench, "data.train=files")
    held, learned = (set(map(bytes, each["tokens"])) for each in (evaluated, trained))
    assert (len(held) > 3, held & learned) == (True, set())


@pytest.mark.parametrize("order", ["together", "shuffled", "over several windows"])
def test_no_question_on_a_held_out_passage_is_trained_on(bench, task_settings, small_pieces, order):
    """Questions of other lengths cut a passage into other windows."""
    rows = [
        row | {"question": f"{number} {'key ' * words}"}
        for number, row in enumerate(questions(60, words=30))
        for words in range(4)
    ]
    if order != "together":
        random.Random(0).shuffle(rows)
    if order == "over several windows":
        small_pieces(8000, 4)

    def asked(blocks):
        return {json.loads(note)["question"] for note in blocks["notes"]}

    held, learned = map(asked, an_epoch(bench, *task_settings("qa", rows))[:2])
    held_passages, learned_passages = ({each.split()[0] for each in part} for part in (held, learned))
    assert held_passages and not held_passages & learned_passages
    assert len(learned) == 4 * (60 - len(held_passages))
    if order != "over several windows":
        assert (len(held), len(held_passages)) == (8, 2), "no question is lost"


def test_a_passage_that_every_text_has_costs_no_blocks(bench):
    licence = tiny.prose(9, 77)
    path = texts_file(bench, "code.jsonl", [each for text in TEXTS * 1 for each in (licence, text)])
    settings = [f"data.train={path}", "data.short_texts=pack", "data.block_size=128"]
    evaluated, trained, _ = an_epoch(bench, *settings)
    everything = an_epoch(bench, *settings, "eval.blocks=0")[1]
    assert len(trained["tokens"]) + len(evaluated["tokens"]) == len(everything["tokens"])


@pytest.mark.parametrize("given", [True, False], ids=["data.eval", "held out"])
def test_a_long_header_costs_few_blocks_and_a_text_that_is_copied_often_is_left_out(bench, given):
    header, own = tiny.prose(90, 77), [tiny.prose(40, seed) for seed in range(100, 190)]
    settings = [f"data.train={texts_file(bench, 'train.jsonl', [header + text for text in own[10:]])}"]
    everything = len(an_epoch(bench, *settings, "eval.blocks=0")[1]["tokens"])
    valid = texts_file(bench, "valid.jsonl", [header + text for text in own[:10]])
    settings += [f"data.eval={valid}"] if given else []
    assert len(an_epoch(bench, *settings)[1]["tokens"]) > 0.95 * everything
    if given:
        texts_file(bench, "train.jsonl", [header + text for text in own[10:] + own[:1] * 12])
        copied = bench.write("copied.txt", own[0])
        scored = an_epoch(bench, f"data.train={copied}", "eval.blocks=0")[1]["tokens"][1:-1]
        _, trained, said = an_epoch(bench, *settings)
        assert len(scored) and not runs_in(scored, 0) & runs_in(trained["tokens"], 0)
        assert len(trained["tokens"]) > 0.95 * everything and "holds text of data.eval" in said


def test_after_a_new_plan_a_held_out_header_costs_few_rows():
    texts = [np.r_[1:101, 1000 + 50 * number : 1037 + 50 * number] for number in range(64)]
    tokens = np.concatenate(texts)
    held, blocks = tokens[137 * 5 + 80 :][:32], tokens.reshape(-1, 32)
    rows = OverlappingRows(np.stack([held, tokens[:32]]))(0, Shard({"tokens": blocks}, [], Counts()))
    assert len(rows) <= 4 and not np.isin(np.delete(blocks, rows, axis=0), held[held >= 1000]).any()


def test_a_long_system_prompt_costs_no_chat(bench, task_settings):
    system = {"role": "system", "content": tiny.prose(20, 77)}
    asked = [
        [{"role": role, "content": f"{number}"} for role in ("user", "assistant")] for number in range(60)
    ]
    rows = [{"messages": [system, *turns]} for turns in asked]
    settings = [*task_settings("chat", rows[9:]), "data.block_size=128"]
    trained = an_epoch(bench, *settings, f"data.eval={bench.write('dev.jsonl', as_lines(rows[:10]))}")[1]
    assert len(set(record_ranges(trained))) == 50, "only the one copy is left out"


def test_check_and_train_both_say_what_is_left_out(bench):
    settings = [f"data.train={texts_file(bench, 'twice.jsonl', TEXTS * 2)}", "train.steps=1"]
    settings += ["sample.every=off", "eval.blocks=8"]
    checked = bench.cli("check", *bench.settings(*settings), "--json").json["warnings"]
    [warning] = [each for each in checked if "holds copies of held-out text" in each]
    assert stored_status(bench.train(*settings))["warnings"].count(warning) == 1


@given(st.integers(-20, 180), st.sampled_from(["<u2", "<u4"]))
def test_a_copy_is_found_at_any_offset_and_across_the_edge_of_a_shard(offset, dtype):
    held, text = np.arange(1000, 1040, dtype=dtype), np.arange(1, 301, dtype=dtype)
    text[50 + offset : 90 + offset] = held
    blocks = text[50:250].reshape(5, 40)
    found = TextCopies({"tokens": held[None]}, slice(None), [0])({"tokens": blocks})
    rows = {row for copy in found for place in copy.places for row in place}
    assert rows == set(np.flatnonzero((blocks >= 1000).any(axis=1)).tolist())
