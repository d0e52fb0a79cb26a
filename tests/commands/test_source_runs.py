"""Runs on source code, and runs that began before their folder's code was read."""

from pathlib import Path

from transformers import AutoTokenizer

from lmstream.data import corpora
from lmstream.data.shard import all_tokens, unpack
from tests.kit import STEADY, column, same_weights
from tools import tiny

QUICK = [*STEADY, "sample.every=off", "eval.blocks=4"]
CODE = {f"corpus/src/{number}.py": f'def f{number}():\n    """{tiny.prose(300)}"""\n' for number in range(25)}


def test_prepare_and_a_run_say_what_is_left_out_and_a_named_file_is_read(bench, no_export):
    others = {"corpus/vendor/a.go": "a", "corpus/gen.py": "# @generated\n" + tiny.prose(300)}
    for name, content in (CODE | others).items():
        bench.write(name, content)
    report = bench.cli("prepare", *bench.settings(), "--json").json
    assert (report["texts"], report["rejected"]) == (26, {"generated": 1})
    assert report["left_out_names"] == {"vendored": ["vendor/a.go"]}
    done = bench.cli("train", *bench.settings(*QUICK, "train.steps=1", "data.template={path} {text}"))
    assert "data.template" not in done.out + done.err
    assert "1 left out as vendored: vendor/" in done.out + done.err
    assert "gen.py: its header says that it is generated" in done.out + done.err
    named = bench.cli("prepare", *bench.settings("data.train=[corpus,corpus/gen.py]"), "--json").json
    assert (named["texts"], named["rejected"]) == (27, {})


def test_short_source_files_get_the_advice_to_pack_them_whole(bench):
    for number in range(3):
        bench.write(f"code/{number}.py", "x = 1\n")
    bench.cli("train", *bench.settings("data.train=code")).refused("data.packing=whole")


def test_a_renamed_file_is_not_served_with_its_old_path(bench):
    def shard():
        settings = bench.settings("data.train=code", "data.template={path} {text}", "data.short_texts=pack")
        [path] = bench.cli("prepare", *settings, "--json").json["shards"]
        tokens = all_tokens(unpack(Path(path))[0])
        return AutoTokenizer.from_pretrained(bench.model).decode(tokens[:32].tolist())

    file = bench.write("code/a.py", tiny.prose(300))
    assert "a.py " in shard()
    file.rename(file.with_name("b.py"))
    assert "b.py " in shard()


def test_a_run_that_began_without_its_folders_code_keeps_its_batches(bench, monkeypatch):
    bench.write("corpus/vendor/notes.txt", tiny.prose(3000))
    settings = [*QUICK, "train.batch_size=64"]
    whole = bench.train(*settings, "train.steps=4", "run=runs/whole")
    for name, content in CODE.items():
        bench.write(name, content)
    with monkeypatch.context() as earlier:
        find_all = corpora.Corpus.find_all.__func__
        without_code = classmethod(lambda *given, **named: find_all(*given, **named, finds_code=False))
        earlier.setattr(corpora.Corpus, "find_all", without_code)
        run = bench.train(*settings, "train.steps=2")
    assert "finds_code" not in (run / "plan.json").read_text()
    bench.train(*settings, "train.steps=4")
    assert column(run, "loss") == column(whole, "loss")
    assert same_weights(run / "model", whole / "model")
