import json
import tracemalloc

import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from lmstream.base.progress import no_progress
from lmstream.data.files.listing import list_corpus
from lmstream.data.files.plan import Plan
from lmstream.data.formats.sampling import MAX_PASSAGE_CHARS, cut, sample_passages
from lmstream.data.texts.records import ReadOptions, Text
from lmstream.data.tokenizer.files import write_files
from lmstream.data.tokenizer.load import load_tokenizer
from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.data.tokenizer.train import SpecialTokenLayout, train_bpe, train_sentencepiece
from tests.kit import stored_status
from tools import tiny

GREEK = "αβγδεζηθικλμνξοπ"
PASSAGES = list(cut(tiny.prose(2000, letters=GREEK)))
LEARNERS = [train_bpe, train_sentencepiece]


@pytest.fixture(scope="module", params=LEARNERS)
def saved(request, tmp_path_factory):
    write_files(
        request.param(PASSAGES, 400, SpecialTokenLayout()).files, folder := tmp_path_factory.mktemp("learned")
    )
    ours = load_tokenizer(str(folder)).pretrained
    return transformers.AutoTokenizer.from_pretrained(folder), Tokenizer(ours, ours.eos_token_id)


@given(st.text() | st.text(GREEK + " \n\r\t▁"))
@example(" αβ  γ\r\n\n\t\tδ ▁ <0x41> \x00 ﬁ и\u0306 🙂 ")
def test_a_learned_tokenizer_loses_nothing_and_plain_transformers_agrees(saved, text):
    plain, ours = saved
    assert ours.encode([Text("a", text)]).ids.tolist() == plain.encode(text)
    assert plain.decode(plain.encode(text)) == text
    assert ours.round_trip_loss() is None


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_the_report_gives_tokens_a_word_on_text_that_was_not_learned(bench, kind):
    bench.write("greek.txt", tiny.prose(5000, letters=GREEK))
    bench.write("valid.txt", valid := tiny.prose(100, 1, GREEK))
    settings = [f"model.name={bench.model}", "data.train=greek.txt", "data.eval=valid.txt"]
    report = bench.cli("tokenizer", "train", *settings, "--kind", kind, "--to", "new", "--json").json
    new, base = map(transformers.AutoTokenizer.from_pretrained, (bench.folder / "new", bench.model))
    assert report["tokens_per_word"] == len(new.encode(valid)) / 100
    assert report["base"]["tokens_per_word"] == len(base.encode(valid)) / 100 > 3 * report["tokens_per_word"]
    assert (len(new), new.eos_token, report["lossless"]) == (len(base), base.eos_token, True)


@pytest.mark.parametrize("learn", LEARNERS)
def test_a_tokenizer_for_roberta_keeps_its_special_ids_and_its_frame(learn):
    names = ["<s>", "<pad>", "</s>", "<unk>", "a", "<mask>"]
    base = transformers.RobertaTokenizer({name: token for token, name in enumerate(names)}, [])
    new = learn(PASSAGES, 400, SpecialTokenLayout.of(base)).pretrained
    assert new.convert_tokens_to_ids(names[:4]) == [0, 1, 2, 3]
    assert new.encode("αβ <mask>") == [0, *new.encode("αβ", add_special_tokens=False), new.mask_token_id, 2]


def test_a_script_with_vowel_signs_is_not_cut_at_each():
    word = " किताबें"
    assert len(train_bpe([word * 50], 300, SpecialTokenLayout()).pretrained.encode(word)) == 1


def test_the_sample_comes_from_across_the_corpus_in_memory_that_does_not_grow_with_it(bench):
    def draw(files):
        for number in range(files):
            bench.write(f"{files}/{number:04}.txt", f"w{number * 10 // files} " * 5000)
        listing = list_corpus("data.train", str(bench.folder / str(files)))
        plan = Plan(listing.files, 1 << 14)
        tracemalloc.start()
        passages = list(
            sample_passages(plan, listing.root, ReadOptions(), 100_000, 0, lambda _: None, no_progress)
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert 95_000 < len("".join(passages)) <= 100_000
        assert set(" ".join(passages).split()) == {f"w{tenth}" for tenth in range(10)}
        return peak

    assert draw(800) < 1.5 * draw(80)


@given(st.lists(st.tuples(st.sampled_from(["a", "я ", "\n", "語"]), st.integers(0, 1500)), max_size=6))
def test_passages_are_short_and_lose_nothing(runs):
    passages = list(cut(text := "".join(part * times for part, times in runs)))
    assert "".join(passages) == text
    assert all(0 < len(passage) <= MAX_PASSAGE_CHARS for passage in passages)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--to", "corpus"], "not an empty folder"),
        (["--to", "corpus/new"], "lies within data.train"),
        (["--to", "new", "--kind", "wordpiece"], "bpe or sentencepiece"),
        (["--to", "new", "--size", "100"], "--size is 100"),
        (["--to", "new", "--size", "260", "--kind", "sentencepiece"], "--size is 260"),
        (["--to", "new", "--sample", "lots"], "--sample"),
        (["--to", "new", "data.train=short.txt"], "too little"),
    ],
)
def test_a_mistake_is_told_and_nothing_is_written(bench, arguments, words):
    bench.write("short.txt", "one line\n")
    bench.cli("tokenizer", "train", "data.train=corpus", *arguments).refused(words)
    assert not list(bench.folder.rglob("*new*"))


def test_a_run_is_refused_once_its_tokenizer_splits_text_in_another_way(bench, monkeypatch):
    bench.train("train.steps=1")
    load = transformers.AutoTokenizer.from_pretrained

    def upgraded(*given, **options):
        (pretrained := load(*given, **options)).backend_tokenizer.pre_tokenizer.add_prefix_space = True
        return pretrained

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", upgraded)
    bench.cli("resume", "train.steps=2").refused("no longer gives the ids", "versions of transformers")


def test_a_tokenizer_that_drops_line_breaks_is_noticed_at_the_start(bench):
    model = tiny.write_model(bench.folder / "lossy")
    definition = json.loads((model / "tokenizer.json").read_bytes())
    definition["normalizer"] = {"type": "Replace", "pattern": {"String": "\n"}, "content": " "}
    (model / "tokenizer.json").write_text(json.dumps(definition))
    run = bench.train("train.steps=1", f"model.name={model}")
    assert any("line breaks" in warning for warning in stored_status(run)["warnings"])
