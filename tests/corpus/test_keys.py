"""Keys and tokens in a corpus are found and never shown. Each key here is made up when the test runs."""

import gzip
import random
import string

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmstream.base import phrases
from lmstream.base.key_scan import find_keys, mask_keys
from lmstream.data.files.plan import Plan
from lmstream.data.key_search import keys_in
from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.records import Origin
from tools import tiny
from tools.tiny_tasks import as_lines


def scrambled(length, seed=0, letters=string.ascii_letters + string.digits):
    return "".join(random.Random(f"{length} {seed}").choices(letters, k=length))


def github(seed=0):
    return "ghp" + "_" + scrambled(36, seed)


HUGGING_FACE = "hf" + "_" + scrambled(34, letters=string.ascii_letters)
PEM_BODY = "\n".join(scrambled(64, line) for line in range(20))
PEM = f"-----BEGIN RSA {'PRIVATE'} KEY-----\n{PEM_BODY}\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    "after", ["", " ", ".", ". And", ", and", ")", ": refused", "&x=1", "。", "**", "\0" * 99]
)
def test_a_key_is_masked_whatever_follows_it(after):
    assert mask_keys(f"Ключ 🔑 \udc80 {HUGGING_FACE}{after}") == f"Ключ 🔑 \udc80 REDACTED{after}"


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (f"a {github()} b", "github-pat"),
        (f"a {PEM} b", "private-key"),
        (f"a {PEM[:300]}", "private-key"),
        (PEM[-300:], "private-key"),
        (f"AWS_SECRET_ACCESS_KEY={scrambled(40)}", "aws-secret-access-key"),
        (f"postgres://bob:{scrambled(12)}@db.corp.io/x", "generic-credential-uri"),
    ],
    ids=range(6),
)
def test_a_key_is_found_once_with_its_kind(text, kind):
    assert [(key.kind, key.is_certain) for key in find_keys(text)] == [(kind, True)]


def test_hashes_and_placeholders_are_no_keys():
    text = (
        f"commit {scrambled(40, letters='0123456789abcdef')}, token = os.environ['HF_TOKEN'],"
        f" postgres://me:password@db.corp.io/x, ghp_{'x' * 36}"
    )
    assert not any(key.is_certain for key in find_keys(text))


def test_an_excerpt_never_ends_in_half_a_key():
    for length in range(1, 60):
        assert "ghp" not in phrases.excerpt(f"log in with {github()} now", length)
        assert "ghp" not in phrases.beginning(f"log in with {github()} now", length)


def test_a_line_from_the_middle_of_a_private_key_is_masked_but_a_hash_is_not():
    digest = scrambled(64, letters="0123456789abcdef")
    assert mask_keys(f"{scrambled(64)}\n{digest}") == f"REDACTED\n{digest}"
    assert mask_keys(f"    {scrambled(64)}\r\n") == "REDACTED\r\n"


def assert_shows_no_key(outcome):
    shown = outcome.out + outcome.err
    for key in [*map(github, range(9)), HUGGING_FACE, *PEM_BODY.split()]:
        assert key[4:14] not in shown


def places(report):
    return [(each["file"], each["line"], each["last_line"], each["kind"]) for each in report["keys"]]


@pytest.fixture
def leaky(bench, monkeypatch):
    """Files of many pieces, and the places of the keys in them."""
    monkeypatch.setattr(Plan.__init__, "__defaults__", (8192, 32))
    words = tiny.prose(3000).split()
    lines = [" ".join(words[number : number + 12]) for number in range(400)]

    def with_key(number, text):
        return [*lines[: number - 1], text, *lines[number:]]

    bench.write("corpus/a.txt", "\r\n".join(with_key(333, f"{HUGGING_FACE}, she said")))
    bench.write(
        "corpus/b.jsonl", as_lines({"text": each} for each in with_key(399, f"a\nb {github(1)}\n{github(2)}"))
    )
    bench.write("corpus/c.txt.gz", gzip.compress("\n".join(with_key(5, PEM)).encode()))
    pq.write_table(
        pa.table({"text": with_key(250, github(3))}), bench.corpus / "d.parquet", row_group_size=50
    )
    return [
        ("a.txt", 333, 333, "huggingface-access-token"),
        ("b.jsonl", 399, 399, "github-pat"),
        ("c.txt.gz", 5, 26, "private-key"),
        ("d.parquet", 250, 250, "github-pat"),
    ]


def prepare(bench, *arguments):
    return bench.cli("prepare", *bench.settings("data.short_texts=pack"), *arguments)


def test_prepare_names_each_key_from_any_cache_and_in_parts(bench, leaky, patches):
    parts = [prepare(bench, "--json", "--part", f"{part}/3").json for part in (1, 2, 3)]
    assert [each for part in parts for each in places(part)] == leaky
    assert len(parts[0]["shards"]) > 1
    for path in bench.folder.glob("cache/**/*.txt"):  # which leaves the cache as a run does
        path.unlink()
    assert places(prepare(bench, "--json").json) == leaky
    patches.set("lmstream.data.key_search.keys_in", None)
    assert places(prepare(bench, "--json").json) == leaky


@pytest.mark.parametrize("split", ["file", "line"])
def test_the_lines_that_prepare_prints_leave_the_keys_out_and_none_is_shown(bench, leaky, split):
    before = prepare(bench, f"data.split={split}", "--show", 200, "--json")
    assert_shows_no_key(before)
    assert before.json["shown"]
    [warning] = [each for each in before.json["warnings"] if "keys or tokens" in each]
    assert "data.drop" in warning.splitlines()[-1]
    listed = bench.write("keys.txt", "\n".join(warning.splitlines()[1:-1]))
    after = prepare(bench, f"data.split={split}", f"data.drop={listed}", "--show", 10, "--json")
    assert_shows_no_key(after)
    assert after.json["keys"] == []
    assert 0 < after.json["rejected_share"] < 0.03
    assert after.json["shown_rejected"]
    assert {each["text"] for each in after.json["shown_rejected"]} <= {file for file, *_ in leaky}


def test_the_lines_that_prepare_prints_tell_the_sources_of_a_mix_apart(bench):
    for folder, last in [("one", "nothing"), ("two", github())]:
        bench.write(f"{folder}/a.txt", f"{tiny.prose(60)}\n{last}")
    mix = "data.train=[{path: one}, {path: two}]"
    [key] = prepare(bench, mix, "--json").json["keys"]
    after = prepare(bench, mix, f"data.drop={bench.write('keys.txt', key['place'])}", "--json").json
    assert (after["keys"], after["rejected"]) == ([], {"named in data.drop": 1})


def test_messages_about_rejected_records_show_no_key(bench):
    good = [{"text": tiny.prose(60), "kind": "a"}] * 200
    bad = [{github(0): "a", "kind": "a"}, {"text": "a", "kind": f"{'word ' * 7}{github(1)}"}]
    path = bench.write("records.jsonl", as_lines(good + bad) + f'{{"text": "{github(2)}\n')
    outcome = prepare(bench, f"data.train={path}", "data.where={kind: a}", "--show", 20, "--json")
    assert outcome.json["rejected_texts"] == 3
    assert outcome.out.count("REDACTED") >= 2
    assert_shows_no_key(outcome)


def test_a_key_in_the_arguments_of_a_tool_call_is_found():
    call = {"name": "log_in", "arguments": {"token": github()}}
    messages = [{"role": "user", "content": "Log in."}, {"role": "assistant", "tool_calls": [call]}]
    texts = list(ConversationParser().examples({"messages": messages}, Origin("a.jsonl", "", 0)))
    assert [(each.text, each.kind) for each in keys_in(texts)] == [(0, "github-pat")]


@pytest.mark.parametrize("packing", [["data.packing=whole"], []], ids=["whole", "cut"])
def test_peek_shows_no_line_of_a_private_key_that_fills_many_blocks(bench, packing, no_export):
    bench.write("keys/notes.txt", f"Our notes.\n{PEM}\n{tiny.prose(100)}")
    settings = ["data.train=keys", "data.block_size=128", "eval.blocks=0", "train.batch_size=16"]
    run = bench.train(*settings, *packing, "train.steps=1", "sample.every=off")
    outcome = bench.cli("peek", run, "--step", 1)
    assert "REDACTED" in outcome.out
    assert_shows_no_key(outcome)


@pytest.mark.parametrize("task", ["causal", "chat"])
def test_samples_and_compare_show_no_key_of_the_held_out_text(bench, chat_model, task, no_export):
    texts = [f"use {github()} for {number}" for number in range(60)]
    records = [{"prompt": each, "completion": "ok"} if task == "chat" else {"text": each} for each in texts]
    model = chat_model if task == "chat" else bench.model
    corpus = bench.write("a.jsonl", as_lines(records))
    settings = [f"task={task}", f"model.name={model}", f"data.train={corpus}"]
    settings += ["data.packing=whole"] * (task == "causal")
    run = bench.train(*settings, "data.block_size=128", "eval.blocks=4", "train.steps=1", "sample.every=1")
    assert "REDACTED" in (run / "sample.txt").read_text()
    for path in [*run.glob("sample*"), *run.glob("tensorboard/**/events*")]:
        assert github()[4:10].encode() not in path.read_bytes()
    outcome = bench.cli("compare", model, run, "--json")
    assert "REDACTED" in outcome.out
    assert_shows_no_key(outcome)
