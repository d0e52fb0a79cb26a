"""Which files of a folder are read, and what is said of the others."""

import gzip
import json
from pathlib import Path

import pytest
import transformers

from lmstream.data.files.listing import list_corpus
from lmstream.data.shard import read_shard, unpack
from tests.kit import STEADY, read_all, stored_status
from tools import samples, tiny

QUICK = [*STEADY, "train.steps=1", "sample.every=off"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9000000\n"
LATIN = [tiny.prose(60, seed) for seed in range(20)]
RUSSIAN = [tiny.prose(60, seed, tiny.CYRILLIC) for seed in range(20)]
TRAIN, TEST = "data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"


def folder_of(bench, names):
    for name in names.split():
        bench.write(f"ds/{name}", "text")
    return bench.folder / "ds"


def listed(entries, setting="data.train"):
    entries = entries if isinstance(entries, list) else [entries]
    return " ".join(file.name for file in list_corpus(setting, list(map(str, entries))).files)


def planned(run, setting="data.train"):
    return [name for name, _ in json.loads((run / "plan.json").read_text())[setting][0]["files"]]


def prepared(bench, *arguments):
    return bench.cli("prepare", *bench.settings(*arguments), "--json").json


@pytest.fixture
def dataset(bench):
    bench.write("ds/README.md", "---\nlicense: mit\n---\n" + tiny.prose(100))
    bench.write(f"ds/{TRAIN}", samples.parquet(LATIN))
    bench.write(f"ds/{TEST}", samples.parquet(RUSSIAN))


def test_a_hub_dataset_trains_on_its_train_split_and_is_evaluated_on_its_test_split(
    bench, dataset, no_export
):
    outcome = bench.cli("train", *bench.settings(*QUICK, "data.train=ds", "data.eval=ds"))
    assert (planned(bench.run), planned(bench.run, "data.eval")) == ([TRAIN], [TEST])
    assert f"1 left out as of another split: {TEST}" in outcome.err
    assert "1 left out as documentation: README.md" in outcome.err
    assert "shares files" not in outcome.err
    evaluated = unpack(bench.run / "evaluation.tar")[0]["tokens"].ravel().tolist()
    text = transformers.AutoTokenizer.from_pretrained(bench.model).decode(evaluated, skip_special_tokens=True)
    assert set(text) & set(tiny.CYRILLIC) and not set(text) & set(tiny.LATIN)
    assert bench.cli("resume", "train.steps=2").code == 0


@pytest.mark.parametrize(
    ("names", "trained", "evaluated"),
    [
        (
            "dataset_dict.json train/0.arrow train/state.json train/cache-1.arrow test/0.arrow x/0.arrow",
            "train/0.arrow",
            "test/0.arrow",
        ),
        (
            "wiki.train.tokens wiki.valid.tokens wiki.test.tokens README.txt",
            "wiki.train.tokens",
            "wiki.valid.tokens",
        ),
        ("train.tsv dev_matched.tsv test.tsv more.tsv LICENSE", "more.tsv train.tsv", "dev_matched.tsv"),
        ("sem_eval-train.arrow sem_eval-test.arrow", "sem_eval-train.arrow", "sem_eval-test.arrow"),
        (
            "en/train.csv en/val.csv ru/train.csv ru/test.csv",
            "en/train.csv ru/train.csv",
            "en/val.csv ru/test.csv",
        ),
        (
            "train-00000-of-00001.pq unsupervised-00000-of-00001.pq test-00000-of-00001.pq",
            "train-00000-of-00001.pq",
            "test-00000-of-00001.pq",
        ),
        ("a.txt b.txt c.txt train.txt test.txt", "a.txt b.txt c.txt train.txt", "test.txt"),
        ("train_val.txt test.txt", "train_val.txt", "test.txt"),
        ("TrainSet.csv testset.csv", "TrainSet.csv", "testset.csv"),
        ("README.md train.csv", "train.csv", "train.csv"),
        ("README.md rows.jsonl", "rows.jsonl", "rows.jsonl"),
    ],
)
def test_each_setting_takes_its_own_split(bench, names, trained, evaluated):
    folder = folder_of(bench, names)
    assert (listed(folder), listed(folder, "data.eval")) == (trained, evaluated)


@pytest.mark.parametrize(
    "names",
    [
        "README.md",
        "README.md guide.md",
        "test.txt valid.txt",
        "contest.txt restrain.txt",
        "a.txt b.txt c.txt test-pilot.txt the-train.txt",
        "de-00000-of-00001.pq trains-00000-of-00001.pq",
    ],
)
def test_a_folder_that_is_no_dataset_is_read_whole(bench, names):
    folder = folder_of(bench, names)
    assert listed(folder) == listed(folder, "data.eval") == names


def test_a_split_that_is_named_is_read_and_one_that_slips_in_is_warned_of(bench, dataset):
    for named, files in [(f"ds/{TEST}", 1), ("ds/data/test-*", 1), (f"[ds/data, ds/{TEST}]", 2)]:
        report = prepared(bench, f"data.train={named}")
        assert (report["files"], report["left_out_files"], report["warnings"]) == (files, 0, [])
    report = prepared(bench, "data.train=ds/data/*.parquet")
    assert (report["files"], f"another split: {TEST[5:]}" in report["warnings"][0]) == (2, True)


def test_git_lfs_pointers_are_named_with_the_remedy_and_never_trained_on(bench):
    for name in ("clone/a.txt", "clone/b.parquet", "corpus/b.txt"):
        bench.write(name, POINTER)
    bench.write("clone/README.md", tiny.prose(3000))
    outcome = bench.cli("train", *bench.settings(*QUICK, "data.train=clone"))
    outcome.refused("git-lfs pointers: a.txt, b.parquet", "git lfs pull")
    report = prepared(bench)
    [warning] = report["warnings"]
    assert (report["texts"], report["rejected_texts"]) == (1, 0)
    assert all(words in warning for words in ("over 99%", "9.0 MB", "pointers: b.txt", "git lfs pull"))
    [member] = read_all(bench.write("main.zip", samples.zip_of({"a.txt": POINTER.encode()})))
    assert "git lfs pull" in member.problem


def test_a_number_after_a_dot_is_no_ending(bench):
    plain = ["2001.03", "2001.03456v2", "2001.04", "Mr. Smith", "a.txt.1"]
    for name in [*plain, "a.png.1", "a.zip.001", "a.mp3"]:
        bench.write(f"dated/{name}", name)
    bench.write("dated/b.jsonl.1", '{"text": "record"}')
    bench.write("dated/c.05.gz", gzip.compress(b"packed"))
    bench.write("dated/d.tar", samples.tar_of({"2001.06": b"member"}))
    assert [text.content for text in read_all(bench.folder / "dated")] == [
        *plain,
        "record",
        "packed",
        "member",
    ]


def test_the_share_that_is_left_out_is_said_and_prepare_lists_every_file(bench, no_export):
    size = (bench.corpus / "a.txt").stat().st_size
    pages = [bench.write(f"corpus/{number}.odt", "x" * size).name for number in range(9)]
    run = bench.train(*QUICK)
    assert "90% of the bytes in" in stored_status(run)["warnings"][0]
    programs = [bench.write(f"corpus/bin/{number}", bytes(range(256))) for number in range(120)]
    report = prepared(bench)
    assert report["left_out_names"] == {
        "of no known format": pages,
        "binary": sorted(f"bin/{path.name}" for path in programs),
    }
    assert report["left_out_share"] == pytest.approx(1 - size / (10 * size + 120 * 256))
    assert (report["files"], report["left_out_files"]) == (1, 129)
    said = bench.cli("prepare", *bench.settings()).out
    assert all(name in said for names in report["left_out_names"].values() for name in names)


def test_text_in_a_hidden_folder_or_unread_in_an_archive_is_given_its_share(bench):
    size = (bench.corpus / "a.txt").stat().st_size
    bench.write("corpus/.git/objects/pack", bytes(100 * size))
    assert prepared(bench)["warnings"] == []
    bench.write("corpus/.data/b.txt", "x" * 3 * size)
    assert "75% of the bytes in" in prepared(bench)["warnings"][0]
    members = {"a.txt": tiny.prose(3000).encode(), "a.odt": b"x" * size, "b.mp4": b"x" * 2 * size}
    report = prepared(bench, f"data.train={bench.write('site.tar', samples.tar_of(members))}")
    assert "2 files left out as binary, 75% of the bytes read" in report["warnings"][0]
    assert report["files"] == 1


def test_a_line_break_in_a_name_is_spelt_out_in_every_message(bench):
    for ending, content in [("odt", "x"), ("jsonl", "{broken"), ("txt", bytes(range(256)))]:
        bench.write(f"corpus/a\nerror: forged.{ending}", content)
    outcome = bench.cli("prepare", *bench.settings("data.max_bad_fraction=1"))
    assert all(f"a\\nerror: forged.{ending}" in outcome.err for ending in ("odt", "jsonl", "txt"))
    said = outcome.out + outcome.err
    bench.train(*QUICK, "data.max_bad_fraction=1")
    bench.write("corpus/b\nerror: forged.txt", "new")
    said += bench.cli("resume", "train.steps=2").err + (bench.run / "train.log").read_text()
    assert "b\\nerror: forged.txt is new" in said
    assert said.count("error: forged") == said.count("\\nerror: forged")


def test_shards_that_are_prepared_for_a_model_from_scratch_train_it(bench):
    (architecture := bench.folder / "architecture").mkdir()
    (architecture / "config.json").write_bytes((bench.model / "config.json").read_bytes())
    definition = json.loads((bench.model / "tokenizer.json").read_text().replace(tiny.END, "<spare>"))
    definition["added_tokens"] = []  # so lmstream must add the end-of-text token
    bench.write("bare.json", json.dumps(definition))
    scratch = [f"model.name={architecture}", "model.tokenizer=bare.json", "model.from_scratch=true"]
    cached = prepared(bench, *scratch)
    assert bench.cli("prepare", *bench.settings(*scratch), "--to", "shards").code == 0
    outcome = bench.cli("train", *bench.settings(*QUICK, *scratch, "data.train=shards"))
    assert outcome.code == 0, outcome.err
    assert len(read_shard(Path(cached["shards"][0]))) == cached["blocks"] > 0
