"""`lmstream dedup` and data.drop."""

import shutil

import pytest

from lmstream.cli.commands import dedup as command
from lmstream.data.dedup.hashing import overlap_hashes
from lmstream.data.dedup.signatures import Words, are_similar
from lmstream.data.texts.records import Reason, Text
from tests.kit import STEADY
from tools import sample_documents, samples, tiny
from tools.benchmarks.dedup import Planted, kept_ids

pytestmark = pytest.mark.usefixtures("no_export")

TEXTS = [tiny.prose(100, seed) for seed in range(20)]


def test_planted_copies_are_found_whole_in_parts_or_after_an_interruption(bench, monkeypatch):
    planted = Planted.write(
        bench.folder / "planted", tiny.prose(60_000).split(), size=3_500_000, file_bytes=1_500_000
    )
    given = ["data.train=planted", "--json", "--to"]
    report = bench.cli("dedup", *given, "whole.txt").json
    found = planted.judge(kept_ids(bench.folder / "planted", bench.folder / "whole.txt"))
    assert (found["exact"], found["near"] >= 0.95, found["others"]) == (1, True, 0)
    assert (report["texts"], report["exact_copies"]) == (planted.texts, len(planted.exact))
    assert bench.cli("dedup", *given, "exact.txt", "--exact").json["near_copies"] == 0

    # Units of one piece, on all cores, and sorting in several passes.
    monkeypatch.setattr(command, "UNIT_PIECES", 1)
    monkeypatch.setattr(
        command, "Matches", lambda *given, made=command.Matches: made(*given, keys_at_once=500)
    )
    assert bench.cli("dedup", *given, "parts.txt", "--part", "2/2").json["complete"] is False
    assert not (bench.folder / "parts.txt").exists()
    shutil.copytree("parts.txt.work", "resumed.txt.work")
    assert bench.cli("dedup", *given, "parts.txt", "--part", "1/2").json["complete"] is True
    assert "going on from" in bench.cli("dedup", *given, "resumed.txt").err
    for name in ("parts.txt", "resumed.txt"):
        assert (bench.folder / name).read_bytes() == (bench.folder / "whole.txt").read_bytes()
    assert not list(bench.folder.glob("*.work"))


def test_a_run_drops_the_listed_texts_keeps_one_of_each_and_holds_to_its_list(bench):
    quoting = f"{tiny.prose(80, 99)} {' '.join(tiny.prose(99, 50).split()[20:33]).upper()}"
    bench.write(
        "one/a.jsonl", samples.json_lines([*TEXTS, TEXTS[0], TEXTS[0], TEXTS[1] + "Read more", quoting])
    )
    bench.write("two/a.jsonl", samples.json_lines(TEXTS[:2]))
    bench.write("held.txt", tiny.prose(99, 50))
    settings = bench.settings(
        *STEADY, "data.train=[{path: one}, {path: two}]", "data.eval=held.txt", "train.steps=1"
    )
    report = bench.cli("dedup", *settings, "--to", "drop.txt", "--json").json
    assert [report[key] for key in ("texts", "exact_copies", "near_copies", "eval_overlaps")] == [26, 4, 1, 1]
    assert [(each["copies"], each["text"][:9]) for each in report["groups"]] == [
        (3, TEXTS[0][:9]),
        (2, TEXTS[1][:9]),
    ]
    assert report["overlapping"][0]["text"][:9] == quoting[:9]

    bench.write("two/b.txt", tiny.prose(200, 77))
    prepared = bench.cli("prepare", *settings, "data.drop=drop.txt", "--json").json
    assert (prepared["texts"], prepared["rejected"]) == (
        21,
        {Reason.EXACT_COPY: 4, Reason.NEAR_COPY: 1, Reason.IN_EVAL: 1},
    )
    assert any("made from other files" in each for each in prepared["warnings"])

    run = bench.train(*settings, "data.drop=drop.txt")
    shutil.move("drop.txt", "moved.txt")
    assert bench.cli("resume", run, "train.steps=2", "data.drop=moved.txt").code == 0
    assert bench.cli("dedup", *settings, "--to", "moved.txt", "--exact").code == 0
    assert "the pass goes on" in bench.cli("resume", run, "train.steps=3").out
    assert bench.cli("resume", run, "train.steps=4", "--replan").code == 0

    bench.cli("prepare", *settings, "data.drop=moved.txt", "data.split=line").refused("another data.split")
    narrower = bench.cli("prepare", *settings, "data.drop=moved.txt", "data.exclude=[*.md,x]", "--json").json
    assert any("another data.exclude" in each for each in narrower["warnings"])
    bench.cli("prepare", *settings, "data.drop=held.txt").refused("not a whole list")
    bench.cli("dedup", *settings, "--to", "held.txt").refused("not an earlier list")
    bench.cli("dedup", *settings, "--to", "one/drop.txt").refused("within data.train")


@pytest.mark.parametrize(("split", "may_miss"), [("file", False), ("paragraph", True)])
def test_a_list_from_before_an_upgrade_still_drops_and_says_what_it_may_miss(bench, split, may_miss):
    for name in ("b.html", "c.html"):
        bench.write(f"corpus/{name}", sample_documents.page(TEXTS[:1]))
    settings = bench.settings(f"data.split={split}")
    bench.cli("dedup", *settings, "--to", "drop.txt")
    listed = (bench.folder / "drop.txt").read_text()
    for content, is_old in [(listed, False), (listed.replace('"extraction"', '"unknown"'), True)]:
        bench.write("drop.txt", content)
        report = bench.cli("prepare", *settings, "data.drop=drop.txt", "--json").json
        assert report["rejected"][Reason.EXACT_COPY] == 1
        assert any("before an upgrade" in each for each in report["warnings"]) == (is_old and may_miss)


def test_examples_are_copies_only_if_all_their_fields_are_equal(bench, task_settings):
    records = [{"id": n, "text": TEXTS[0], "label": label} for n, label in enumerate(["good", "bad", "good"])]
    report = bench.cli(
        "dedup", *bench.settings(*task_settings("classify", records)), "--to", "drop.txt", "--json"
    ).json
    assert (report["exact_copies"], report["near_copies"]) == (1, 0)


UNSPACED = {
    "Chinese": "港口在哪里我们今天去看海风很大",
    "Thai": "กขคงจชดตทนบปมยรลวสหอะาเแ",
    "Lao": "ກຂຄງຈຊດຕທນບປມຍຣລວສຫອະາເແ",
    "Khmer": "កខគងចជដតទនបពមយរលវសហអាិុេ",
    "Burmese": "ကခဂငစဆညတထဒနပဖဗမယရလဝသဟအာေ",
    "Tibetan": "ཀཁགངཅཆཇཉཏཐདནཔཕབམཙཞཟཡརལཤས",
}


@pytest.mark.parametrize("script", ["Thai", "Lao", "Khmer", "Burmese"])
def test_an_overlap_takes_a_sentence_and_not_a_phrase_in_an_alphabet_without_spaces(script):
    text, other = (
        "".join(tiny.prose(300, seed, UNSPACED[script]).replace(".", "").split()) for seed in (1, 2)
    )
    evaluated = set(overlap_hashes([Text("eval", text)], by_words=True))

    def overlaps(letters):
        quoting = Text("train", other[:200] + text[300 : 300 + letters] + other[200:])
        return bool(evaluated & set(overlap_hashes([quoting], by_words=True)))

    assert (overlaps(16), overlaps(120)) == (False, True)


@pytest.mark.parametrize("letters", [tiny.CYRILLIC, *UNSPACED.values()], ids=["Russian", *UNSPACED])
def test_near_copies_in_other_scripts(letters):
    text, other = (tiny.prose(300, seed, letters) for seed in (1, 2))
    if letters != tiny.CYRILLIC:
        text, other = ("".join(each.replace(".", "").split()) for each in (text, other))
    signatures = Words.of(
        [text, text[:500] + letters[:3] + text[500:].upper(), other, "", "too short"]
    ).signatures()
    assert are_similar(signatures[[0, 0]], signatures[[1, 2]]).tolist() == [True, False]
    assert not signatures[3:].any()


def test_dedup_leaves_the_users_files_in_a_folder_named_like_its_work(bench):
    (bench.folder / "drop.work").mkdir()
    own = [bench.write(f"drop.work/{name}", "mine") for name in ("lock", "notes.txt")]
    assert bench.cli("dedup", *bench.settings(), "--to", "drop").code == 0
    assert sorted((bench.folder / "drop.work").iterdir()) == own
    assert [path.read_text() for path in own] == ["mine", "mine"]
