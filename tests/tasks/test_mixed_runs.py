"""Runs on documents and conversations together."""

import json
import re
import shutil

import pytest
import torch
import transformers

import lmstream
from lmstream.base.config.load import read_file
from tests.kit import ENDLESS, STEADY, column, last_step, records, same_weights
from tests.tasks.test_chat import loss_alone
from tools import tiny
from tools.tiny_tasks import CHATML, as_lines, conversations

QUIET = ["sample.every=off", "eval.every=off"]


@pytest.fixture
def chats(bench):
    return bench.write("chats.jsonl", as_lines(conversations(120)))


@pytest.fixture
def mixed(bench, chat_model, chats):
    sources = f"data.train=[{{path: {bench.corpus}}}, {{path: {chats}, weight: 0.5}}]"
    return [f"model.name={chat_model}", sources, "data.block_size=128", "train.batch_size=3", "train.steps=2"]


def loader(bench, *settings):
    return lmstream.DataLoader(lmstream.load_config(None, bench.settings(*settings)))


def messages_in(text):
    turns = re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text, re.DOTALL)
    return [{"role": role, "content": content} for role, content in turns]


@torch.no_grad()
def plain_loss(model, tokenizer, block):
    """The summed loss and the number of targets of one block of `peek`, by plain transformers."""
    tokens = block["tokens"]
    if not block["sources"][0].endswith("chats.jsonl"):
        ids = torch.tensor([tokens])
        return float(model(input_ids=ids, labels=ids).loss) * (len(tokens) - 1), len(tokens) - 1
    edges = zip(block["starts"], [*block["starts"][1:], None], strict=True)
    talks = [messages_in(tokenizer.decode(tokens[first:after])) for first, after in edges]
    replies = [each["content"] for talk in talks for each in talk if each["role"] == "assistant"]
    targets = sum(len(tokenizer.encode(each)) + 1 for each in replies)
    return sum(float(loss_alone(model, tokenizer, talk)) for talk in talks), targets


@pytest.mark.parametrize("task", ["causal", pytest.param("chat", marks=pytest.mark.long)])
def test_a_mixed_run_has_the_loss_of_transformers_and_gives_a_chat_model(bench, chat_model, mixed, task):
    run = bench.train(*mixed, f"task={task}")
    blocks = bench.cli("peek", run, "--step", "1", "--json").json["blocks"]
    assert sorted(each["sources"][0] for each in blocks) == ["a.txt", "a.txt", "chats.jsonl"]
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    nats, targets = map(sum, zip(*(plain_loss(model, tokenizer, each) for each in blocks), strict=True))
    assert column(run, "loss")[0] == pytest.approx(nats / targets, rel=1e-5)
    last = records(run, "eval")[-1]
    assert last["sets"].keys() == {"corpus", "chats"}
    again = bench.cli("eval", run, "--json").json
    for name, figures in last["sets"].items():
        assert again["sets"][name]["loss"] == pytest.approx(figures["loss"], rel=1e-5)
    stops = json.loads((run / "model/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in stops
    assert "continues_text" not in (run / "model/config.json").read_text()
    assert "predicted:" in bench.cli("sample", run, "--prompt", "Hi", "--tokens", "2").out


def test_each_source_gives_the_blocks_that_it_gives_alone(bench, chats, mixed):
    def rows_of(batches):
        return [
            [(token, label) for token, label in zip(*row, strict=True) if label >= 0][-20:]
            for batch in batches
            for row in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)
        ]

    settings = [*mixed, "data.split=paragraph", "data.short_texts=pack", "eval.blocks=0"]
    documents = rows_of(loader(bench, *settings, f"data.train={bench.corpus}"))
    talks = rows_of(loader(bench, *mixed, "eval.blocks=0", "task=chat", f"data.train={chats}"))
    expected = [documents[0], talks[0], documents[1], documents[2], talks[1], documents[3]]
    assert rows_of(loader(bench, *settings)) == expected
    assert rows_of(loader(bench, *mixed, "eval.blocks=0", f"data.train={chats}")) == talks


def test_a_record_with_both_a_text_and_messages_is_what_the_task_or_the_source_says(bench, mixed):
    both = [each | {"text": tiny.prose(150, seed)} for seed, each in enumerate(conversations(40))]
    path = bench.write("both.jsonl", as_lines(both))

    def is_chat(*settings):
        batches = loader(bench, *mixed, *settings)
        return "<|im_start|>" in batches.tokenizer.decode(next(batches)["input_ids"][0])

    assert not is_chat(f"data.train={path}")
    assert is_chat(f"data.train={path}", "task=chat")
    assert is_chat(f"data.train={{path: {path}, kind: conversations}}")
    assert not is_chat(f"data.train={{path: {path}, kind: documents}}", "task=chat")


@pytest.mark.parametrize("task", ["causal", "chat"])
@pytest.mark.parametrize("in_one_folder", [False, True])
def test_one_source_of_both_kinds_is_refused_with_a_setting_that_works(
    bench, chats, mixed, task, in_one_folder
):
    given = f"[{bench.corpus}, {chats}]"
    if in_one_folder:
        shutil.copy(chats, given := bench.corpus)
    with pytest.raises(lmstream.InputError, match="but also holds") as caught:
        loader(bench, *mixed, f"task={task}", f"data.train={given}")
    [setting] = re.findall(r"'(data\.train=.*)'", str(caught.value))
    batches = loader(bench, *mixed, f"task={task}", setting)
    rows = map(batches.tokenizer.decode, next(batches)["input_ids"])
    assert ["<|im_start|>" in row for row in rows] == [False, True, False]


def test_a_few_conversations_among_documents_are_skipped_with_that_setting(bench, mixed, capsys):
    for number in range(40):
        bench.write(f"corpus/{number}.txt", tiny.prose(150, number))
    bench.write("corpus/few.jsonl", as_lines(conversations(1)))
    loader(bench, *mixed, f"data.train={bench.corpus}")
    assert re.search(r"few.jsonl, which are skipped: set 'data.train=.*\*\.jsonl", capsys.readouterr().err)


@pytest.mark.long
@pytest.mark.parametrize("task", ["causal", "chat"])
def test_settings_of_either_kind_are_read_under_either_task(bench, chats, mixed, task):
    pages = ({"title": f"Page {seed}", "body": tiny.prose(60, seed)} for seed in range(30))
    sources = f"data.train=[{{path: {bench.write('pages.jsonl', as_lines(pages))}}}, {{path: {chats}}}]"
    template = bench.write("template.jinja", CHATML.replace("<|im_start|>", "<|im_start|>role "))
    settings = [
        sources,
        "data.template={title}: {body}",
        "data.short_texts=pack",
        f"data.chat_template={template}",
    ]
    checked = bench.cli("check", *bench.settings(*mixed, f"task={task}", *settings), "--show", "60")
    assert checked.code == 0, checked.err
    assert "no effect" not in checked.err
    assert re.search(r"Page \d+: ", checked.out)
    assert "<|im_start|>role user" in checked.out
    planned = bench.cli("check", *bench.settings(*mixed, f"task={task}", *settings), "--gpu", "20GB")
    assert planned.code == 0, planned.err


@pytest.mark.long
def test_eval_and_compare_score_each_source_as_what_it_holds(bench, chat_model, chats, mixed):
    def score(model, *settings):
        return bench.cli("eval", model, "data.block_size=128", *settings, "--json").json

    both = f"data.eval=[{{path: {bench.corpus}}}, {{path: {chats}}}]"
    alone = {"corpus": [f"data.eval={bench.corpus}"], "chats": ["task=chat", f"data.eval={chats}"]}
    for name, figures in score(chat_model, both, "--all")["sets"].items():
        assert figures["loss"] == pytest.approx(
            score(chat_model, *alone.pop(name), "--all")["loss"], rel=1e-5
        )
    assert not alone
    run = bench.train(*mixed, "sample.every=off")
    last = records(run, "eval")[-1]
    [held_out] = loader(bench, *mixed, "train.batch_size=8").evaluation_batches()
    chats.unlink()  # the settings that the run was given name its stored set, though they state no kind
    assert score(run, mixed[1])["loss"] == pytest.approx(last["loss"], rel=1e-5)
    compared = bench.cli("compare", chat_model, run, "sample.every=off", "--json").json["models"]
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    assert compared[0]["loss"] == pytest.approx(model(**held_out, use_cache=False).loss.item(), rel=1e-5)


def test_a_large_source_does_not_hide_what_a_small_one_loses(bench, mixed, no_export):
    bench.write("corpus/a.txt", tiny.prose(200))
    bench.write("corpus/short.txt", tiny.prose(20, 1))
    bench.write("chats.jsonl", as_lines(conversations(600)))
    outcome = bench.cli("train", *bench.settings(*mixed, *QUIET, "train.steps=1"))
    assert re.search(r"corpus: \d+% of the text is rejected.*data.short_texts=pack", outcome.err)


@pytest.mark.long
def test_conversations_from_python_need_no_task_and_move_with_their_run(bench, mixed, no_export):
    config = lmstream.load_config(None, bench.settings(*mixed, *QUIET, *STEADY))
    lmstream.train(config, data=conversations(30))
    moved = shutil.move(bench.run, bench.folder / "moved")
    assert bench.cli("resume", moved, "train.steps=3").code == 0
    assert "⟧" in bench.cli("peek", moved, "--step", "3").out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.text_field=promt"], 'no field "promt"'),
        (["model.name={model}"], "hold conversations, and the tokenizer of .* has no chat template"),
        (["task=chat", "data.train={corpus}"], "has no readable text"),
        (["data.train={{path: {corpus}, kind: chat}}"], "documents or conversations"),
        (["task=masked", "data.train={{path: {corpus}, kind: documents}}"], "no effect on task=masked"),
    ],
)
def test_a_mistake_is_not_taken_for_the_other_kind(bench, chats, mixed, settings, message):
    settings = [each.format(model=bench.model, corpus=bench.corpus) for each in settings]
    with pytest.raises(lmstream.InputError, match=message):
        loader(bench, *mixed, f"data.train={chats}", *settings)


@pytest.mark.parametrize("packing", ["cut", "whole"])
def test_copies_of_data_eval_are_left_out_of_each_kind(bench, chats, mixed, packing):
    text, talk = tiny.prose(150, 7), conversations(1, 7)
    talk[0]["messages"][1]["content"] = reply = "only the evaluation has this"
    bench.write("corpus/copy.txt", text)
    bench.write("chats.jsonl", as_lines([*conversations(60), *talk, *conversations(60, 1)]))
    texts, talks = bench.write("valid.txt", text), bench.write("talks.jsonl", as_lines(talk))

    def trained_on(*settings):
        batches = loader(bench, *mixed, "train.steps=70", f"data.packing={packing}", *settings)
        seen = "".join(batches.tokenizer.decode(row) for batch in batches for row in batch["input_ids"])
        return text[40:80] in seen, reply in seen

    assert trained_on(f"data.eval={texts}") == (False, True)
    assert trained_on(f"data.eval={talks}") == (True, False)
    assert trained_on(f"data.eval=[{{path: {texts}}}, {{path: {talks}}}]") == (False, False)


@pytest.mark.long
def test_a_killed_mixed_run_ends_with_the_same_weights(bench, mixed):
    settings = [*mixed, *STEADY, *QUIET, "checkpoint.every=2"]
    process = bench.fork("train", *bench.settings(*settings, ENDLESS))
    bench.wait_for(lambda: last_step(bench.run) >= 5, process)
    process.kill()
    process.wait()
    steps = f"train.steps={last_step(bench.run) + 4}"
    assert bench.cli("resume", bench.run, steps).code == 0
    calm = bench.train(*settings, steps, f"run={bench.folder / 'calm'}")
    assert same_weights(bench.run / "model", calm / "model")
    assert column(bench.run, "batch") == column(calm, "batch")


@pytest.mark.long
@pytest.mark.usefixtures("no_export")
def test_kinds_outlast_a_move_and_are_found_again_by_a_new_plan(bench, chats, mixed):
    run = bench.train(*mixed, *STEADY, "sample.every=off")
    held_out = {
        tuple(row.tolist())
        for batch in loader(bench, *mixed).evaluation_batches()
        for row in batch["input_ids"]
    }

    def kinds():
        return [each.get("kind") for each in read_file(run / "config.yaml")["data.train"]]

    assert kinds() == [None, "conversations"]
    moved = shutil.copytree(bench.corpus, bench.folder / "moved/corpus")
    sources = f"data.train=[{{path: {moved}}}, {{path: {chats}, weight: 0.5%s}}]"
    bench.cli("resume", run, sources % ", kind: documents", "train.steps=3").refused(
        "another kind", "--replan"
    )
    assert bench.cli("resume", run, sources % "", "train.steps=3").code == 0
    assert kinds() == [None, "conversations"]
    bench.cli("resume", run, "--replan", f"data.train={moved}", "train.steps=4").refused(
        "no conversations left"
    )
    swapped = f"data.train=[{{path: {chats}}}, {{path: {moved}}}]"
    assert bench.cli("resume", run, "--replan", swapped, "train.steps=4", "train.batch_size=300").code == 0
    assert kinds() == ["conversations", None]
    blocks = bench.cli("peek", run, "--step", "4", "--json").json["blocks"]
    for name in ("a.txt", "chats.jsonl"):  # the step went through all of each source
        own = [tuple(each["tokens"]) for each in blocks if each["sources"] == [name]]
        assert len(own) > len(set(own))
        assert not any(row[: len(tokens)] == tokens for tokens in set(own) for row in held_out)


def test_a_source_too_small_for_figures_of_its_own_is_named(bench, mixed, no_export):
    bench.write("chats.jsonl", as_lines(conversations(5)))
    outcome = bench.cli("train", *bench.settings(*mixed, "sample.every=off", "train.steps=1"))
    assert "and so not evaluated: chats;" in outcome.err


@pytest.mark.long
def test_portable_shards_and_a_drop_list_keep_each_kind(bench, chats, mixed):
    def batches(*settings):
        return [batch["labels"].tolist() for batch in loader(bench, *mixed, "eval.blocks=0", *settings)]

    shards, drop = bench.folder / "shards", bench.folder / "drop.txt"
    assert bench.cli("prepare", *bench.settings(*mixed), "--to", shards, "--show", "2").code == 0
    portable = f"data.train=[{{path: {shards / 'corpus'}}}, {{path: {shards / 'chats'}, weight: 0.5}}]"
    checked = bench.cli("check", *bench.settings(*mixed), "--show", "2")
    assert "of conversations" in checked.out
    assert "rejected as" not in checked.out
    assert batches(portable) == batches(portable, "task=chat") == batches()
    text, talks = tiny.prose(300, 1), conversations(3)
    bench.write("corpus/b.txt", text)
    bench.write("corpus/c.txt", f"{text} more")
    asked = [{"prompt": text, "completion": reply} for reply in ("yes", "no")]
    bench.write("chats.jsonl", as_lines([*talks, talks[0], *asked]))
    found = bench.cli("dedup", *bench.settings(*mixed), "--to", drop, "--json").json
    assert (found["texts"], found["exact_copies"], found["near_copies"]) == (9, 1, 1)
