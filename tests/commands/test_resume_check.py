"""A resume proves that it has the tokens that the run had, and is refused if it has others."""

import json
import shutil
import unicodedata

import pytest
import transformers
from tokenizers import trainers

import lmstream
from lmstream.data import builder
from lmstream.data.tokenizer.load import load_tokenizer
from lmstream.data.tokenizer.sample import TokenSample
from lmstream.run.checkpoint_store import write_manifest
from tests.kit import STEADY, checkpoint_steps, column, journal
from tools import tiny
from tools.tiny_published import write_published

HINDI = "कखगतनमरसािीुेो"  # the vowel signs are marks, which Qwen 3.5 keeps within a word and Qwen 2 does not
HINDI_TEXT = tiny.prose(3000, letters=HINDI)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    if (path.parent / "manifest.json").exists():
        (path.parent / "manifest.json").unlink()
        write_manifest(path.parent)


def newest(run):
    return run / f"checkpoints/step-{checkpoint_steps(run)[-1]:08d}"


def replacing(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def as_released(run):
    """Removes what the release did not store."""
    (run / "token_sample.json").unlink()
    learner = json.loads((newest(run) / "state.json").read_text())["learner"]
    del learner["last_request"]
    edit_json(newest(run) / "state.json", learner=learner)


def what_was_learned(run):
    kept = [*run.glob("checkpoints/*/*"), *run.glob("model/*"), *run.glob("token_sample.json")]
    return {path: path.read_bytes() for path in [*kept, run / "metrics.jsonl", run / "journal.jsonl"]}


def assert_refused_and_whole(bench, *words):
    before = what_was_learned(bench.run)
    outcome = bench.cli("resume", bench.run, "train.steps=4")
    outcome.refused(*words)
    assert what_was_learned(bench.run) == before
    return outcome


def write_qwen_tokenizer(folder, named):
    backend = transformers.Qwen3_5Tokenizer().backend_tokenizer
    alphabet = backend.pre_tokenizer[1].alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=tiny.VOCABULARY, special_tokens=[tiny.END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([HINDI_TEXT], trainer)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = write_published(tmp_path_factory.mktemp("models") / "qwen", "qwen3_5")
    write_qwen_tokenizer(folder, "Qwen2Tokenizer")
    if isinstance(transformers.AutoTokenizer.from_pretrained(folder), transformers.Qwen2Tokenizer):
        pytest.skip("this version of transformers does not let the type qwen3_5 select the class")
    return folder


@pytest.fixture(scope="module")
def qwen_text(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "text"
    config = transformers.AutoConfig.from_pretrained(qwen).get_text_config()
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture
def hindi(bench):
    bench.write("corpus/a.txt", HINDI_TEXT)
    return [*STEADY, "train.batch_size=2", "eval.blocks=4", "sample.every=off"]


def test_qwen_3_5_that_names_the_class_of_qwen_2_resumes_to_the_same_batches(bench, qwen, hindi):
    whole = bench.train(*hindi, f"model.name={qwen}", "train.steps=4", "run=runs/whole")
    run = bench.train(*hindi, f"model.name={qwen}", "train.steps=2")
    lmstream.resume(run, ["train.steps=4"])
    assert column(run, "batch") == column(whole, "batch")
    expected = transformers.AutoTokenizer.from_pretrained(qwen).encode(HINDI_TEXT)
    assert transformers.Qwen2Tokenizer.from_pretrained(qwen).encode(HINDI_TEXT) != expected
    for model_type in ("qwen3_5_text", "qwen2", "gpt2"):
        edit_json(newest(run) / "config.json", model_type=model_type)
        assert load_tokenizer(str(newest(run))).pretrained.encode(HINDI_TEXT) == expected


@pytest.mark.parametrize("began_with", ["Qwen3_5Tokenizer", "Qwen2Tokenizer"])
def test_a_released_run_of_a_text_part_goes_on_with_its_first_tokenizer(bench, qwen_text, hindi, began_with):
    base = shutil.copytree(qwen_text, bench.folder / "base")
    write_qwen_tokenizer(base, began_with)
    expected = transformers.AutoTokenizer.from_pretrained(base).encode(HINDI_TEXT)
    whole = bench.train(*hindi, f"model.name={base}", "train.steps=4", "run=runs/whole")
    run = bench.train(*hindi, f"model.name={base}", "train.steps=2")
    as_released(run)
    edit_json(newest(run) / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    # Beside this type, an older transformers took the class that the files name, and a newer one does not.
    edit_json(base / "config.json", model_type="qwen3_5")
    if began_with == "Qwen3_5Tokenizer":
        assert bench.cli("peek", run, "--step", 2, "--json").json["batch"] == column(whole, "batch")[1]
        shutil.rmtree(base)
    lmstream.resume(run, ["train.steps=4"])
    assert column(run, "batch") == column(whole, "batch")
    assert transformers.AutoTokenizer.from_pretrained(newest(run)).encode(HINDI_TEXT) == expected


def test_a_tokenizer_that_differs_only_on_the_run_s_script_is_refused(bench, hindi):
    run = bench.train(*hindi, "train.steps=2")
    definition = newest(run) / "tokenizer.json"
    edit_json(definition, normalizer=replacing("क", "ख"))
    said = assert_refused_and_whole(bench, "is not the one that", "in the run's sample", "new `run`").err
    assert set(said).isdisjoint(HINDI)
    edit_json(definition, normalizer=replacing("in no text", ""))
    assert_refused_and_whole(bench, "its normalizer or its pre-tokenizer has changed")
    edit_json(definition, normalizer=None)
    assert lmstream.resume(run, ["train.steps=4"])["step"] == 4


@pytest.mark.parametrize("case", ["new", "released", "mix", "end of an epoch"])
def test_other_tokens_in_the_last_batch_are_refused(bench, monkeypatch, case):
    settings = ["train.steps=2"]
    if case == "mix":
        other = bench.write("other.txt", tiny.prose(2000, 1))
        settings += [f"data.train=[{{path: {bench.corpus}, weight: 2}}, {{path: {other}, weight: 1}}]"]
    if case == "end of an epoch":
        settings += ["train.batch_size=150"]
    run = bench.train(*STEADY, *settings)
    assert (column(run, "epoch")[-1] == 1) == (case == "end of an epoch")
    if case == "released":
        as_released(run)
    shutil.rmtree("cache")
    records = builder.PieceReader.records_by_span

    def another_reader(self, piece):
        found = records(self, piece)
        return [[builder.Text(each.file, each.content[1:]) for each in span] for span in found]

    with monkeypatch.context() as upgraded:
        upgraded.setattr(builder.PieceReader, "records_by_span", another_reader)
        assert_refused_and_whole(bench, "the batch of step 2 no longer has", "--replan")
    shutil.rmtree("cache")
    assert lmstream.resume(run, ["train.steps=4"])["step"] == 4
    assert TokenSample.read(run / "token_sample.json").texts


def test_a_template_that_renders_otherwise_is_refused_though_its_text_is_the_same(
    bench, task_settings, monkeypatch
):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.name | default('') | title }}"
    template += "{{ m.content }}<|im_end|>\n{% endfor %}"
    named = [{"role": "user", "name": "ann", "content": "ab"}, {"role": "assistant", "content": "cd"}]
    settings = task_settings("chat", [{"messages": named}] * 120)
    file = bench.write("template.jinja", template)
    run = bench.train(*settings, f"data.chat_template={file}", "train.steps=2")
    render = transformers.PreTrainedTokenizerBase.apply_chat_template

    def another_jinja(*arguments, **options):  # differs only on a field of this corpus
        return render(*arguments, **options).replace("Ann", "ANN")

    with monkeypatch.context() as upgraded:
        upgraded.setattr(transformers.PreTrainedTokenizerBase, "apply_chat_template", another_jinja)
        assert_refused_and_whole(bench, "the chat template no longer renders")
    assert lmstream.resume(run, ["train.steps=4"])["step"] == 4


def test_the_sample_is_short_has_every_script_and_stays_private(bench):
    rare = ["नमस्ते दुनिया", "مرحبا بالعالم", "你好世界", "γειά σου", "안녕하세요", "שלום", "สวัสดี"]
    for number, words in enumerate(rare):  # over 1 MiB, so that they lie in several pieces
        text = tiny.prose(20_000, number)
        bench.write(f"corpus/{number}.txt", f"{text}{words} {text}")
    run = bench.train("train.steps=1", "eval.blocks=4")
    sample = TokenSample.read(run / "token_sample.json")
    scripts = {unicodedata.name(letter).split()[0] for letter in "".join(sample.texts) if letter.isalpha()}
    assert scripts == {"LATIN", "DEVANAGARI", "ARABIC", "CJK", "GREEK", "HANGUL", "HEBREW", "THAI"}
    assert sum(len(text.encode()) for text in sample.texts) < 4000
    corpus = "".join(path.read_text() for path in bench.corpus.iterdir())
    assert all(text in corpus for text in sample.texts)
    plain = transformers.AutoTokenizer.from_pretrained(bench.model)
    assert sample.ids == plain(sample.texts, add_special_tokens=False)["input_ids"]
    assert bench.cli("export", "--to", "out").code == 0
    shared = [*(bench.folder / "out").iterdir(), *run.glob("model/*"), run / "status.json", run / "train.log"]
    for content in (path.read_bytes() for path in shared):
        assert not any(
            text.encode() in content or json.dumps(text).encode() in content for text in sample.texts
        )


def test_a_damaged_sample_is_replaced_a_fork_keeps_it_and_a_new_plan_takes_another(bench):
    run = bench.train(*STEADY, "train.steps=1")
    path = run / "token_sample.json"
    first = TokenSample.read(path)
    path.write_text(path.read_text().replace('"ids": [[', '"ids": [[7, '))
    assert "token_sample.json is damaged" in bench.cli("resume", "train.steps=2").err
    assert TokenSample.read(path) == first
    assert bench.cli("fork", run, "--to", "runs/fork").code == 0
    bench.write("corpus/b.txt", HINDI_TEXT)
    assert bench.cli("resume", run, "--replan", "train.steps=3").code == 0
    assert journal(run)[-1]["kind"] == "plan"
    assert set(HINDI) & set("".join(TokenSample.read(path).texts))
    assert TokenSample.read(bench.folder / "runs/fork/token_sample.json") == first


def test_portable_shards_give_a_sample_and_notice_another_pipeline(bench, hindi):
    assert bench.cli("prepare", *bench.settings(), "--to", "shards").code == 0
    run = bench.train(*hindi, "data.train=shards", "train.steps=1")
    assert all(text in HINDI_TEXT for text in TokenSample.read(run / "token_sample.json").texts)
    other = shutil.copytree(bench.model, bench.folder / "other")
    edit_json(other / "tokenizer.json", normalizer=replacing("क", "ख"))
    settings = bench.settings("data.train=shards", f"model.name={other}", "run=runs/two")
    bench.cli("train", *settings).refused("prepared with another normalizer or pre-tokenizer")
