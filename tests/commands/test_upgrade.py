"""A run goes on after an upgrade that reads its corpus differently, and still refuses another corpus."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import lmstream
from lmstream.base import imports, migrations
from lmstream.data import rules
from lmstream.data.documents import kinds
from lmstream.data.files import search
from lmstream.data.formats.decoding import Codec
from lmstream.data.formats.reader import PieceReader
from lmstream.data.shard import all_tokens, unpack
from lmstream.engine.tasks.chat_template import ChatTemplate
from lmstream.training.start import run_start
from tests.kit import STEADY, column, journal, same_weights, stored_status
from tools import tiny, tiny_tasks

QUICK = [*STEADY, "sample.every=off", "eval.blocks=4"]


@pytest.fixture
def upgrade(bench, monkeypatch):
    """Has lmstream find its source with one more line. `edit` is what that line does to each text."""

    def forget():
        rules.code_digest.cache_clear()
        rules.reading_rules.cache_clear()

    def install(edit=None):
        ignored = shutil.ignore_patterns("__pycache__")
        source = shutil.copytree(Path(lmstream.__file__).parent, bench.folder / "upgraded", ignore=ignored)
        with (source / "data/formats/plain_text.py").open("a") as file:
            file.write("# a fix\n")
        monkeypatch.setattr(imports, "__file__", str(source / "base/imports.py"))
        forget()
        read = PieceReader.records_by_span

        def edited(self, piece):
            return [
                [replace(each, content=edit(each.content)) for each in span] for span in read(self, piece)
            ]

        if edit:
            monkeypatch.setattr(PieceReader, "records_by_span", edited)

    yield install
    forget()


def with_more_words(text):
    return " ".join(word if place % 12 else f"not {word}" for place, word in enumerate(text.split(" ")))


def readings(run):
    return [(entry["step"], entry["differs"]) for entry in journal(run) if entry["kind"] == "reading"]


def blocks_of(bench, run, step):
    return bench.cli("peek", run, "--step", step, "--json").json["blocks"]


def ngrams(tokens, length=16):
    return {tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1)}


def test_the_same_blocks_give_the_same_weights(bench, upgrade):
    whole = bench.train(*QUICK, "train.steps=4", "run=runs/whole")
    run = bench.train(*QUICK, "train.steps=2")
    upgrade()
    outcome = bench.cli("resume", run, "train.steps=4")
    assert (outcome.code, "other blocks" in outcome.err, readings(run)) == (0, False, [(2, False)])
    assert same_weights(run / "model", whole / "model")


def test_other_text_is_journaled_once_and_keeps_the_place_and_the_held_out_text(bench, upgrade):
    run = bench.train(*QUICK, "data.block_size=128", "train.batch_size=8", "train.steps=3")
    upgrade(lambda text: with_more_words(text) + text[::-1])
    outcome = bench.cli("resume", run, "train.steps=5")
    assert (outcome.code, outcome.err.count("has other blocks")) == (0, 1), outcome.err
    before, after, later = column(run, "epoch")[2:]
    assert after - before == pytest.approx(later - after, rel=0.1), "the epoch goes on without a jump"
    bench.cli("peek", run, "--step", 2).refused("cannot be formed again")

    # A kill before the next checkpoint leaves the journal ahead of the weights.
    batches, finished = column(run, "batch"), shutil.copytree(run / "model", bench.folder / "finished")
    shutil.rmtree(run / "checkpoints/step-00000005")
    again = bench.cli("resume", run)
    assert (again.code, "other blocks" in again.err, readings(run)) == (0, False, [(3, True)]), again.err
    assert "step-00000003" in again.out
    assert column(run, "batch") == batches and same_weights(run / "model", finished)

    lmstream.resume(run, ["train.steps=7", "train.batch_size=1000"])
    epoch = blocks_of(bench, run, 7)
    assert len(epoch) > 100 and any(" not " in block["text"] for block in epoch), "no cached shard is used"
    held_out = set().union(*map(ngrams, unpack(run / "evaluation.tar")[0]["tokens"].tolist()))
    assert held_out.isdisjoint(set().union(*(ngrams(block["tokens"]) for block in epoch)))


def test_conversations_that_are_rendered_otherwise_go_on_and_stay_held_out(
    bench, task_settings, upgrade, monkeypatch, no_export
):
    questions = [tiny.prose(8, seed) for seed in range(100)]
    records = [{"prompt": each, "completion": "ab"} for each in questions]
    settings = [*task_settings("chat", records), *QUICK, "data.block_size=64"]
    run = bench.train(*settings, "train.steps=1", "train.batch_size=2")
    upgrade()
    render = ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given, **named: "\n" + render(*given, **named))
    outcome = bench.cli("resume", run, "train.steps=3", "train.batch_size=200")
    assert (outcome.code, readings(run)) == (0, [(1, True)]), outcome.err
    decode = lmstream.DataLoader(bench.settings(*settings)).tokenizer.decode
    evaluated = decode(all_tokens(unpack(run / "evaluation.tar")[0]).tolist())
    trained = "".join(block["text"] for block in blocks_of(bench, run, 3))
    held_out = {each for each in questions if each.strip() in evaluated}
    assert held_out and held_out == {each for each in questions if each.strip() not in trained}
    assert lmstream.resume(run, ["train.steps=4"])["step"] == 4


def test_a_file_of_a_newly_known_format_joins_the_epoch(bench, upgrade, monkeypatch, no_export):
    bench.write("corpus/b.novel", tiny.prose(600, 1))
    run = bench.train(*QUICK, "train.steps=1")
    upgrade()
    monkeypatch.setattr(search, "KNOWN_ENDINGS", (*search.KNOWN_ENDINGS, ".novel"))
    outcome = bench.cli("resume", run, "train.steps=2", "train.batch_size=1000")
    assert (outcome.code, "it goes on with b.novel" in outcome.err) == (0, True), outcome.err
    assert {name for block in blocks_of(bench, run, 2) for name in block["sources"]} == {"a.txt", "b.novel"}
    assert (column(run, "epoch")[-1], lmstream.resume(run, ["train.steps=3"])["step"]) == (1, 3)


def test_a_following_run_takes_in_an_upgrade_and_a_lost_file_at_once(bench, upgrade, no_export):
    for path in (bench.corpus / "a.txt", bench.write("corpus/b.txt", tiny.prose(1000, 1))):
        os.utime(path, (0, 0))
    run = bench.train(*QUICK, "data.follow=true", "train.steps=2")
    upgrade(with_more_words)
    (bench.corpus / "b.txt").unlink()
    outcome = bench.cli("resume", run, "train.steps=3")
    assert (outcome.code, "b.txt has vanished" in outcome.err) == (0, True), outcome.err
    blocks = blocks_of(bench, run, 3)
    assert {name for block in blocks for name in block["sources"]} == {"a.txt"}
    assert any(" not " in block["text"] for block in blocks), "no cached shard is used"


def test_an_upgraded_library_is_taken_in_the_same_way(bench, upgrade, monkeypatch, no_export):
    run = bench.train(*QUICK, "train.steps=1")
    monkeypatch.setattr(rules, "library_versions", lambda: kinds.library_versions() | {"lxml": "99"})
    rules.reading_rules.cache_clear()
    lmstream.resume(run, ["train.steps=2"])
    assert readings(run) == [(1, False)]


def test_a_document_that_was_cut_up_as_plain_text_makes_a_fresh_pass(bench, no_export):
    bench.write("corpus/b.html", f"<p>{tiny.prose(600, 1)}</p>")
    run = bench.train(*QUICK, "train.steps=1")
    plan = json.loads((run / "plan.json").read_text())
    [source] = plan["data.train"]
    del source["pieces"]
    source |= {"data_version": 2, "piece_bytes": 1000}
    (run / "plan.json").write_text(json.dumps(plan))
    outcome = bench.cli("resume", run, "train.steps=2")
    assert (outcome.code, "a fresh pass begins" in outcome.out, journal(run)[-1]["kind"]) == (0, True, "plan")


def test_a_run_on_utf16_without_a_mark_names_the_cause_and_goes_on_with_its_encoding(
    bench, upgrade, monkeypatch
):
    bench.write("corpus/a.txt", (text := tiny.prose(3000)).encode("utf-16-le"))
    with monkeypatch.context() as earlier:  # earlier releases guessed the encoding
        earlier.setattr(Codec, "detect", lambda *_: Codec("utf-16-le"))
        run = bench.train(*QUICK, "train.steps=2")
    upgrade()
    bench.cli("resume", run, "train.steps=4").refused("UTF-16 without a byte-order mark", "--replan")
    bench.cli("resume", run, "train.steps=4", "data.encoding=utf-16-le").refused("add --replan")
    outcome = bench.cli("resume", run, "train.steps=4", "data.encoding=utf-16-le", "--replan")
    assert (outcome.code, stored_status(run)["step"]) == (0, 4), outcome.err
    assert blocks_of(bench, run, 4)[0]["text"][4:20] in text


def test_what_the_user_has_changed_is_refused_after_an_upgrade_too(bench, upgrade):
    other, book = bench.write("corpus/b.txt", tiny.prose(600, 1)), bench.corpus / "a.txt"
    run = bench.train(*QUICK, "train.steps=1", "train.batch_size=64")
    before, text, stat = journal(run), book.read_text(), book.stat()
    upgrade()

    def assert_refused(*words):
        bench.cli("resume", run, "train.steps=2").refused(*words, "--replan")
        assert journal(run) == before

    moved = other.rename(bench.corpus / "c.txt")
    assert_refused("b.txt is missing", "c.txt is new")
    moved.rename(other)
    book.write_text(text[::-1])
    assert_refused("a.txt has the same size, but other content")
    book.write_text(text[:4200] + text[4200:7000][::-1] + text[7000:])  # between the bytes that are compared
    assert_refused("the batch of step 1 no longer has")
    book.write_text(text)
    os.utime(book, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert lmstream.resume(run, ["train.steps=2"])["step"] == 2


def test_a_kill_during_an_upgrade_that_plans_anew_does_not_leave_the_run_refused(bench, upgrade, monkeypatch):
    bench.write("corpus/b.novel", tiny.prose(600, 1))
    run = bench.train(*QUICK, "train.steps=1")
    upgrade()
    monkeypatch.setattr(search, "KNOWN_ENDINGS", (*search.KNOWN_ENDINGS, ".novel"))
    with monkeypatch.context() as dying, pytest.raises(ZeroDivisionError):
        dying.setattr(migrations, "had_other_pieces", lambda *_: True)
        dying.setattr(run_start, "journal_the_start", lambda *_: 1 / 0)
        lmstream.resume(run, ["train.steps=2"])
    assert lmstream.resume(run, ["train.steps=2"])["step"] == 2


def test_an_upgrade_says_how_much_text_its_rules_reject(bench, upgrade):
    bench.write("corpus/b.jsonl", tiny_tasks.as_lines({"text": tiny.prose(40, seed)} for seed in range(200)))
    run = bench.train(*QUICK, "train.steps=1")
    upgrade(lambda text: text if len(text) > 1000 else text[:20])
    outcome = bench.cli("resume", run, "train.steps=2")
    assert (outcome.code, "of the text is rejected" in outcome.err) == (0, True), outcome.err


def test_the_status_and_the_card_count_what_todays_rules_read(bench, upgrade):
    bench.write("corpus/b.jsonl", tiny_tasks.as_lines({"text": tiny.prose(40, seed)} for seed in range(200)))
    run = bench.train(*QUICK, "train.steps=1")
    assert stored_status(run)["rejected_texts"] == 0
    upgrade(lambda text: text if len(text) > 1000 else text[:20])
    assert bench.cli("resume", run, "train.steps=2").code == 0
    today = bench.cli("prepare", *bench.settings(), "--json").json
    assert (stored_status(run)["rejected"], stored_status(run)["blocks"]) == (
        today["rejected"],
        today["blocks"],
    )
    assert "| texts rejected | 200 |" in (run / "model/README.md").read_text()


def test_leaving_the_block_size_out_keeps_the_runs_own(bench, no_export):
    bench.train(*QUICK, "train.steps=1")
    settings = [each for each in bench.settings(*QUICK, "train.steps=2") if each != "data.block_size=32"]
    assert bench.cli("train", *settings).code == 0
    assert "block_size: 32" in (bench.run / "config.yaml").read_text()
