"""Which conversations are rejected, and the block size that holds the others."""

import pytest
import transformers

from lmstream.data.texts.conversations import ConversationParser
from lmstream.engine.tasks.chat.block_size import size_to_hold
from tests.kit import read_all
from tests.tasks.test_chat_runs import exchange
from tools import tiny_tasks
from tools.checks.chat_forms import say, write

GOOD = {"prompt": "Hi", "completion": "Hello"}
MEDIA = "with an image, a sound or a video"
PICTURE = [{"type": "image_url", "image_url": {"url": "cat.png"}}, {"type": "text", "text": "What is it?"}]


@pytest.mark.parametrize(
    ("name", "good", "bad", "reason"),
    [
        *(
            (name, GOOD | {"label": True}, GOOD | {"label": False}, 'with "label": false')
            for name in ("a.jsonl", "a.csv", "a.parquet")
        ),
        ("a.jsonl", GOOD, exchange(" \n"), "with an empty reply"),
        ("a.jsonl", GOOD | {"images": []}, GOOD | {"images": ["cat.png"]}, MEDIA),
        ("a.parquet", GOOD, GOOD | {"image": {"bytes": "x", "path": "cat.png"}}, MEDIA),
        ("a.jsonl", GOOD, {"messages": [say("user", PICTURE), say("assistant", "A cat")]}, MEDIA),
    ],
)
def test_what_is_no_good_example_is_rejected_and_counted(bench, task_settings, name, good, bad, reason):
    path = write(bench.folder / name, [good, bad, good])
    found = bench.cli("prepare", *bench.settings(*task_settings("chat"), f"data.train={path}"), "--json").json
    assert (found["texts"], found["rejected"]) == (2, {reason: 1})


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("chosen", "way"),
    [("Hello", 'write it as "completion"'), (exchange("Hello")["messages"], "set data.text_field=chosen")],
)
def test_a_preference_pair_is_named_with_the_way_on(tmp_path, name, chosen, way):
    path = write(tmp_path / name, [{"prompt": "Hi", "chosen": chosen, "rejected": chosen}])
    [bad] = read_all(path, parser=ConversationParser())
    assert "a preference pair" in bad.problem and way in bad.problem
    if "text_field" in way:
        [read] = read_all(path, parser=ConversationParser(list_field="chosen"))
        assert read.messages == chosen


@pytest.mark.parametrize(
    ("longest", "usual", "limit", "size"),
    [
        ([300], 200, 8192, 1024),
        ([1025], 200, 8192, 2048),
        ([90_000, 1500], 900, 131_072, 2048),
        ([5000], 5000, 6000, 6000),
        ([9000], 9000, 8192, 8192),
        ([9000], 9000, None, 16_384),
    ],
)
def test_the_size_holds_all_but_far_outliers_within_the_context(longest, usual, limit, size):
    assert size_to_hold(longest, usual, 1024, limit) == size


def test_the_block_size_follows_the_data_and_a_run_keeps_it(bench):
    model = tiny_tasks.write_chat_model(bench.folder / "long", max_position_embeddings=8192)
    records = [exchange(f"{number}{'~' * 1100}") for number in range(6)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert 1024 < len(tokenizer.apply_chat_template(records[0]["messages"])["input_ids"]) < 2048
    path = bench.write("long.jsonl", tiny_tasks.as_lines(records))
    given = ["task=chat", f"model.name={model}", f"data.train={path}", "data.block_size=null"]
    given += ["train.batch_size=1", "train.steps=1", "eval.blocks=0"]
    found = bench.cli("prepare", *bench.settings(*given), "--to", "shards", "--json").json
    assert (found["block_size"], found["texts"], found["noted"]) == (2048, 6, {})
    from_shards = bench.cli("prepare", *bench.settings(*given, "data.train=shards"), "--json").json
    assert from_shards["block_size"] == 2048
    assert "of 2,048 tokens" in bench.cli("check", *bench.settings(*given)).out
    run = bench.train(*given)
    [block] = bench.cli("peek", run, "--step", 1, "--json").json["blocks"]
    assert block["parts"][1]["text"].endswith(f"{'~' * 1100}<|im_end|>")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmstream.engine.tasks.chat.task.choose_block_size", lambda *_: 4096)
        for command in (
            ["resume", run, "train.steps=2"],
            ["train", *bench.settings(*given, "train.steps=3")],
        ):
            outcome = bench.cli(*command)
            assert (outcome.code, "of 2,048 tokens" in outcome.out) == (0, True), outcome.out + outcome.err
