"""A chat model that trains on documents stays one, through conversations that it writes itself."""

import json
import re
import shutil
import signal
from collections import Counter

import pytest
import torch
import transformers

import lmstream
from lmstream.data.replay import ReplayPool
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.chat_template import ChatTemplate
from lmstream.engine.tasks.self_chat import worth_learning
from tests.kit import STEADY, column, last_step, same_weights
from tools import tiny_chat, tiny_tasks

SHORT = [*STEADY, "data.block_size=128", "train.batch_size=4", "eval.blocks=0", "sample.every=off"]
EXCHANGE = r"<\|im_start\|>user\n(?s:.+?)<\|im_end\|>\n<\|im_start\|>assistant\n⟦([^⟧]+)<\|im_end\|>⟧"


@pytest.fixture(scope="session")
def chatting(tmp_path_factory):
    return tiny_chat.write_chatting_model(tmp_path_factory.mktemp("chatting"))


def picked(run):
    config = lmstream.load_config(run / "config.yaml")
    return config.model.chats, config.data.replay


def pool_of(run):
    return ReplayPool.read(run / "replay.tar", lmstream.load_config(run / "config.yaml"))


def conversations(run, tokenizer):
    """The pool as text, with the tokens that carry loss in brackets."""
    arrays, texts = pool_of(run).shard.arrays, []
    columns = map(arrays.get, ("tokens", "lengths", "learned", "begins"))
    for ids, length, learned, begins in zip(*columns, strict=True):
        for place in range(length):
            texts += [""] if begins[place] else []
            piece = tokenizer.decode(ids[place])
            texts[-1] += f"⟦{piece}⟧" if learned[place] else piece
    return [text.replace("⟧⟦", "") for text in texts]


def ended_replies(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, end = transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer.vocab["<|im_end|>"]
    ended = 0
    for question in ("ab cd?", "efg?", "hi jk lm?", "nop?"):
        asked = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(
            asked, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        ended += int(
            model.generate(**ids, max_new_tokens=24, do_sample=False, eos_token_id=end)[0, -1] == end
        )
    return ended


def test_by_default_a_chat_model_still_ends_its_replies_and_is_exported_as_one(bench, chatting):
    settings = [*SHORT, f"model.name={chatting}", "train.steps=40", "train.lr=1e-2", "log.every=40"]
    run, broken = bench.train(*settings), bench.train(*settings, "run=broken", "data.replay=0")
    assert (picked(run), picked(broken)) == ((True, 0.125), (True, 0))
    assert [ended_replies(each) for each in (chatting, run / "model", broken / "model")] == [4, 4, 0]

    tokenizer = transformers.AutoTokenizer.from_pretrained(chatting)
    written = conversations(run, tokenizer)
    assert all(re.fullmatch(rf"({EXCHANGE}\n?)+", each) for each in written), written
    replies = [reply for each in written for reply in re.findall(EXCHANGE, each)]
    assert tiny_chat.REFUSAL not in replies
    assert (len(set(written)), len(replies) > len(written) > 8) == (len(written), True)

    stops = json.loads((run / "model/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.vocab["<|im_end|>"] in stops
    for source in (run, run / "model", run / "checkpoints/step-00000040"):
        assert "predicted:" in bench.cli("sample", source, "--prompt", "ab?").out
    assert "predicted:" not in bench.cli("sample", broken / "model", "--prompt", "ab?").out


def test_a_model_that_only_has_a_template_trains_as_before(bench, chat_model, chatting, no_export):
    run = bench.train(*SHORT, f"model.name={chat_model}", "train.steps=1")
    assert (picked(run), (run / "replay.tar").exists()) == ((False, 0), False)
    told = bench.train(*SHORT, f"model.name={chatting}", "train.steps=1", "model.chats=false", "run=told")
    assert (picked(told), column(told, "batch")) == ((False, 0), column(run, "batch"))


def test_the_public_loader_says_that_it_replays_nothing(bench, chatting, capsys):
    settings = bench.settings(*SHORT, f"model.name={chatting}")
    for extra, is_warned in [([], True), (["data.replay=0"], False)]:
        assert next(lmstream.DataLoader(lmstream.load_config(None, settings + extra)))["input_ids"].shape == (
            4,
            128,
        )
        assert ("data.replay" in capsys.readouterr().err) == is_warned


def test_blocks_too_small_for_a_reply_are_warned_of_or_refused(bench, chatting, no_export):
    settings = bench.settings(*SHORT, f"model.name={chatting}", "train.steps=1", "data.block_size=16")
    bench.cli("train", *settings, "data.replay=0.5", "run=asked").refused("data.replay", "16 tokens")
    outcome = bench.cli("train", *settings)
    assert (outcome.code, "will not be a chat model" in outcome.err, picked(bench.run)) == (
        0,
        True,
        (True, 0),
    )


def test_a_model_without_a_template_cannot_be_said_to_chat(bench):
    bench.cli("train", *bench.settings("model.chats=true")).refused("model.chats", "no chat template")


def test_a_long_system_prompt_leaves_room_for_conversations(bench, chatting, patches, no_export):
    patches.set("lmstream.training.start.replay_text._FIRST_LENGTH", 56)
    model = shutil.copytree(chatting, bench.folder / "instructed")
    template = model / "chat_template.jinja"
    template.write_text("<|im_start|>system\n" + "~" * 56 + "<|im_end|>\n" + template.read_text())
    run = bench.train(*SHORT, f"model.name={model}", "model.chats=true", "train.steps=1")
    assert picked(run) == (True, 0.125)


@pytest.mark.long
def test_the_pool_stays_conversations_when_a_new_plan_adds_some(bench, chatting, no_export):
    settings = [*SHORT, f"model.name={chatting}", "train.batch_size=32", "data.replay=0.9"]
    run = bench.train(*settings, "train.steps=1")
    chats = bench.write("chats.jsonl", tiny_tasks.as_lines(tiny_tasks.conversations(40)))
    sources = f"data.train=[{{path: {bench.corpus}}}, {{path: {chats}}}]"
    assert bench.cli("resume", run, "--replan", sources, "train.steps=16").code == 0
    assert len(pool_of(run).stages) == 2
    written = conversations(run, transformers.AutoTokenizer.from_pretrained(chatting))
    assert all(re.fullmatch(rf"({EXCHANGE}\n?)+", each) for each in written), written


def test_the_loss_of_a_batch_with_conversations_is_that_of_transformers(bench, chatting, no_export):
    run = bench.train(*SHORT, f"model.name={chatting}", "train.steps=1", "data.replay=0.5")
    blocks = bench.cli("peek", run, "--step", 1, "--json").json["blocks"]
    model, nats, targets = transformers.AutoModelForCausalLM.from_pretrained(chatting), 0, 0
    for block in blocks:
        ids, mask = torch.tensor([block["tokens"]]), torch.tensor([block["loss_mask"]])
        nats += model(ids, labels=ids.masked_fill(mask == 0, -100)).loss.item() * mask.sum().item()
        targets += mask.sum().item()
    assert [sum(block["loss_mask"]) == 127 for block in blocks] == [True, True, False, False]
    assert column(run, "loss") == [pytest.approx(nats / targets, rel=1e-5)]


@pytest.mark.long
@pytest.mark.parametrize("recipe", [[], ["lora.rank=2", "model.add_tokens=[<new>]"]], ids=["full", "lora"])
def test_the_pool_grows_from_the_base_model_and_survives_kills(bench, chatting, recipe):
    settings = [*SHORT, *recipe, f"model.name={chatting}", "train.batch_size=32", "data.replay=0.9"]
    settings += ["train.steps=16", "checkpoint.every=3"]
    whole = bench.train(*settings, "run=whole", "data.cache=own")
    pool = pool_of(whole)
    uses = Counter(row for _, row in pool.take(0, 460))
    assert (len(pool.stages), max(uses.values())) == (2, 16)
    for step in (1, 5, 9):
        process = bench.fork("train", *bench.settings(*settings))
        bench.wait_for(lambda step=step: last_step(bench.run) >= step, process)
        process.send_signal(signal.SIGKILL)
        process.wait()
    assert bench.cli("train", *bench.settings(*settings)).code == 0
    assert same_weights(whole / "model", bench.run / "model")


@pytest.mark.long
def test_several_processes_write_the_pool_together(bench, chatting, no_export):
    settings = [*SHORT, f"model.name={chatting}", "train.steps=2", "train.batch_size=8"]
    recipes = [
        [*settings, f"train.parallel={each}", f"run={each}", f"data.cache={each}-cache"]
        for each in ("ddp", "fsdp")
    ]
    assert bench.on_processes(2, *recipes) == [0, 0]
    ddp, fsdp = (bench.folder / each for each in ("ddp", "fsdp"))
    assert picked(ddp) == picked(fsdp) == (True, 0.125)
    assert column(fsdp, "loss") == pytest.approx(column(ddp, "loss"), rel=1e-4)
    alone = bench.train(*settings)
    assert pool_of(ddp).shard.arrays["tokens"].tolist() == pool_of(alone).shard.arrays["tokens"].tolist()


@pytest.mark.parametrize(
    ("reply", "is_kept"),
    [
        ("Paris is the capital.", True),
        ("As an example, take the AI of a game.", True),
        ("I\u2019m sorry, but no.", False),
        ("As a helpful AI, I have no opinion.", False),
        ("I don't have access to that.", False),
        ("很抱歉。", False),
        ("Here are three:", False),
        ("```python\nx = 1", False),
        (" ", False),
    ],
)
def test_a_conversation_is_kept_up_to_its_first_refusal_or_broken_reply(chat_model, reply, is_kept):
    template = ChatTemplate(load_model_spec(str(chat_model)))
    turns = list(map(template.ids, ["a?", "b.<|im_end|>", "c?", f"{reply}<|im_end|>", "d?", "unfinish"]))
    assert worth_learning([turns], template, 402) == [turns[: 4 if is_kept else 2]]
    assert worth_learning([turns[4:]], template, 402) == [turns[4:]], "if no reply is finished"
