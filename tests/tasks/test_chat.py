import json

import pytest
import torch
import transformers

from lmstream.base.errors import InputError
from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.records import Origin, Text
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from lmstream.engine.tasks.chat.task import chat_task, with_template
from tests.kit import column
from tools import tiny, tiny_tasks
from tools.tiny_tasks import CHATML, as_lines, conversations

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say: Hi"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "Yes?\nДа."},
]


def encoded(task, *records):
    return task.encoder.encode(
        [next(ConversationParser().examples(each, Origin("f", "f", 0))) for each in records]
    )


def marked(task, record):
    parts = task.presenter.describe_block(
        {name: each[0] for name, each in encoded(task, record).arrays.items()}
    )["parts"]
    return "".join(f"⟦{part['text']}⟧" if part["loss"] else part["text"] for part in parts)


def losses(task, blocks, fast=True):
    engine = Engine.of(task.objective.load(), task, Device.choose("cpu", "fp32"), fast=fast)
    return engine, engine.infer(blocks, 2, lambda _: None)["loss"]


def loss_alone(model, tokenizer, messages):
    """By plain transformers, for a template in which each turn ends with an end token and a line break."""
    ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
    labels = torch.full_like(ids, -100)
    for turn in (number for number, each in enumerate(messages) if each["role"] == "assistant"):
        start = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"])
        stop = len(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"]) - 1
        labels[0, start:stop] = ids[0, start:stop]
    return model(input_ids=ids, labels=labels).loss * (labels >= 0).sum()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            CHATML,
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nSay: Hi<|im_end|>\n"
            "<|im_start|>assistant\n⟦Hi<|im_end|>⟧\n<|im_start|>user\nassistant<|im_end|>\n"
            "<|im_start|>assistant\n⟦Yes?\nДа.<|im_end|>⟧\n",
        ),
        (  # with generation markers
            "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}"
            "{{ m.content + eos_token }}{% endgeneration %}{% else %}{{ m.content }}|{% endif %}{% endfor %}",
            "s:Be brief.|u:Say: Hi|a:⟦Hi<|endoftext|>⟧u:assistant|a:⟦Yes?\nДа.<|endoftext|>⟧",
        ),
        (  # the system message moves to the last question, and a space precedes the end token
            "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
            "[{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}]"
            "{% else %}{{ m.content }} {{ eos_token }}{% endif %}{% endfor %}",
            "[Say: Hi]⟦Hi <|endoftext|>⟧[Be brief.assistant]⟦Yes?\nДа. <|endoftext|>⟧",
        ),
        (  # the last reply alone begins with empty thoughts
            "{% for m in messages %}{{ m.role[0] }}:{{ '<think></think>' if loop.last and m.role[0] == 'a' }}"
            "{{ m.content }}<|im_end|>{% endfor %}{{ 'a:' if add_generation_prompt }}",
            "s:Be brief.<|im_end|>u:Say: Hi<|im_end|>a:⟦Hi<|im_end|>⟧u:assistant<|im_end|>"
            "a:⟦<think></think>Yes?\nДа.<|im_end|>⟧",
        ),
        (  # no end token, and today's date
            "{{ strftime_now('%Y') }}{% for m in messages %}|{{ m.role[0] }}:{{ m.content }}{% endfor %}",
            "2025|s:Be brief.|u:Say: Hi|a:⟦Hi<|endoftext|>⟧|u:assistant|a:⟦Yes?\nДа.<|endoftext|>⟧",
        ),
    ],
    ids=["chatml", "markers", "moving", "thinking", "bare"],
)
def test_loss_covers_the_assistants_turns_and_their_end_token_only(chat_model, template, expected):
    assert (
        marked(chat_task(with_template(load_model_spec(str(chat_model)), template), 128), {"messages": TALK})
        == expected
    )


def test_of_a_prompt_and_its_completion_only_the_completion_carries_loss(chat_model):
    shown = marked(chat_task(load_model_spec(str(chat_model)), 128), {"prompt": TALK[:4], "completion": "No"})
    assert (shown.count("⟦"), shown.endswith("assistant\n⟦No<|im_end|>⟧\n")) == (1, True)


def test_a_tool_call_carries_loss_and_its_result_does_not(chat_model):
    template = "{{ tools[0].name if tools }}" + CHATML.replace(
        "m.content", "m.content + m.tool_calls|default([])|join"
    )
    messages = [
        TALK[1],
        {"role": "assistant", "tool_calls": ["f(1)"]},
        {"role": "tool", "content": "2"},
        TALK[2],
    ]
    task = chat_task(with_template(load_model_spec(str(chat_model)), template), 128)
    assert marked(task, {"messages": messages, "tools": [{"name": "f"}]}) == (
        "f<|im_start|>user\nSay: Hi<|im_end|>\n<|im_start|>assistant\n⟦f(1)<|im_end|>⟧\n"
        "<|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\n⟦Hi<|im_end|>⟧\n"
    )


def test_every_conversation_is_accounted_for(chat_model):
    spec = load_model_spec(str(chat_model))
    spec = with_template(spec, "{{ raise_exception('no system') if messages[0].role == 'system' }}" + CHATML)
    replies = [
        {"prompt": "~" * asked, "completion": "~" * said} for asked, said in [(1, 1), (1, 99), (99, 1)]
    ]
    counts = encoded(chat_task(spec, 64), *replies, {"messages": TALK}, {"messages": TALK[1:2]}).counts
    assert (counts.texts, counts.noted) == (1, {})
    assert counts.rejected == {"longer than a block": 2, "malformed": 2}
    assert "f: the chat template says: no system" in counts.problems


@pytest.mark.parametrize(
    ("family", "fast"), [("llama", True), ("llama", False), ("gpt2", True), ("bloom", True)]
)
def test_packed_conversations_have_the_loss_and_gradient_that_they_have_alone(tmp_path, family, fast):
    folder = tiny_tasks.write_chat_model(tmp_path, family, initializer_range=0.2)
    task, records = chat_task(load_model_spec(str(folder)), 128), conversations(7)
    blocks = encoded(task, *records).arrays
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    alone = sum(loss_alone(model, task.spec.tokenizer.pretrained, each["messages"]) for each in records)
    alone.backward()
    assert len(blocks["tokens"]) < 5
    assert losses(task, blocks, fast)[1].sum() == pytest.approx(alone.item(), rel=1e-5)
    engine = Engine.of(task.objective.load(dropout=0), task, Device.choose("cpu", "fp32"), fast=fast)
    engine.forward_backward(blocks, 2, 1, lambda row: row, lambda _: None)
    for ours, theirs in zip(engine.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-3)


def test_smollm2_has_the_same_loss_packed_as_alone_and_the_mask_written_out():
    try:
        transformers.utils.cached_file(SMOLLM, "model.safetensors")
        task = chat_task(load_model_spec(SMOLLM), 128)
    except (OSError, InputError):
        pytest.skip(f"needs `hf download {SMOLLM}`")
    records = [{"messages": TALK}, {"messages": TALK[1:3]}]
    assert marked(task, records[1]) == (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        "<|im_start|>user\nSay: Hi<|im_end|>\n<|im_start|>assistant\n⟦Hi<|im_end|>⟧\n"
    )
    blocks = encoded(task, *records).arrays
    engine, [packed] = losses(task, blocks)
    with torch.no_grad():
        alone = sum(
            loss_alone(engine.model, task.spec.tokenizer.pretrained, each["messages"]) for each in records
        )
    assert abs(packed - alone.item()) / task.objective.count_targets(blocks).sum() < 1e-4


def test_isolated_texts_have_the_loss_that_they_have_alone(spec):
    texts, model = (
        ["~~~", "^^^^^", "~^~^~"],
        transformers.AutoModelForCausalLM.from_pretrained(spec.name),
    )
    ids = [torch.tensor([spec.tokenizer.pretrained(text + tiny.END)["input_ids"]]) for text in texts]
    alone = sum(model(input_ids=each, labels=each).loss.item() * (each.numel() - 1) for each in ids)
    task = causal_task(spec, 16, "pack", isolated=True)
    blocks = task.encoder.encode([Text("f", text) for text in texts]).arrays
    assert losses(task, blocks)[1].tolist() == pytest.approx([alone], rel=1e-6)
    assert task.objective.count_targets(blocks).tolist() == [13]


def test_the_setting_isolates_texts_in_a_run(bench):
    bench.write("corpus/a.txt", "~~~\n" * 400)
    run = bench.train("data.split=line", "data.short_texts=pack", "data.isolate_texts=true", "train.steps=1")
    assert bench.cli("peek", run, "--step", 1, "--json").json["blocks"][0]["starts"] == list(range(0, 32, 4))


def test_a_base_model_learns_a_given_template_and_plain_transformers_agrees(bench, task_settings):
    base = tiny_tasks.write_chat_model(bench.folder / "base", template=None)
    rows = [{"prompt": each["messages"][0]["content"], "completion": "~^"} for each in conversations(120)]
    settings = [*task_settings("chat", rows), f"model.name={base}", "train.steps=25", "train.lr=1e-2"]
    bench.cli("train", *bench.settings(*settings)).refused("no chat template", "data.chat_template")
    run = bench.train(
        *settings, f"data.chat_template={bench.write('chat.jinja', CHATML)}", "train.batch_size=4"
    )
    assert column(run, "loss", "eval")[-1] < 0.5 * column(run, "loss", "eval")[0]
    assert "assistant\n⟦~^<|im_end|>⟧\n" in bench.cli("peek", run, "--step", 1).out
    assert "truth:     ~^" in (run / "sample.txt").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    inputs = tokenizer.apply_chat_template(TALK[1:2], add_generation_prompt=True, return_tensors="pt")
    plain = transformers.AutoModelForCausalLM.from_pretrained(run / "model").generate(
        **inputs, max_new_tokens=9
    )
    assert tokenizer.decode(plain[0, inputs["input_ids"].shape[1] :]) == "~^<|im_end|>"
    path = bench.write("ask.jsonl", as_lines([{"messages": TALK[1:3]}]))
    predicted = json.loads(bench.cli("predict", (run / "model").rename(bench.folder / "moved"), path).out)
    assert predicted == {"prompt": "Say: Hi", "completion": "~^", "truncated": False}
    long = bench.write("long.txt", "~ " * tiny.POSITIONS)
    predicted = json.loads(bench.cli("predict", bench.folder / "moved", long, "--tokens", 8).out)
    assert (predicted["completion"], predicted["truncated"]) == ("~^", True)
