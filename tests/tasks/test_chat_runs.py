"""What a run says of text that it does not learn, and where its model stops."""

import json
import shutil

import pytest
import torch
import transformers

from lmstream.data import target_counts
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from lmstream.engine.tasks.chat.task import chat_task
from lmstream.engine.tasks.masked import masked_task
from tests.kit import edit_weights, stored_status
from tools import tiny, tiny_tasks
from tools.checks.chat_forms import call, say
from tools.checks.chat_templates import by_lmstream, spec_for
from tools.tiny_tasks import CHATML, conversations

END_OF_TURN = tiny.VOCABULARY + 1
QUICK = ["train.steps=1", "train.batch_size=2", "eval.blocks=2"]
NOT_LEARNED = "of the text that should carry loss is not learned"


def exchange(reply, **others):
    return {"messages": [say("user", "Hi"), say("assistant", reply, **others)]}


def writing(content):
    return CHATML.replace("m.content", f"({content})")


@pytest.fixture
def prepare(bench, task_settings):
    def report(records, template=CHATML, *others):
        settings = [*task_settings("chat", records), f"data.chat_template={bench.write('t.jinja', template)}"]
        found = bench.cli("prepare", *bench.settings(*settings, *others), "--json").json
        return found | {"said": "\n".join(found["warnings"])}

    return report


def test_sound_conversations_get_no_warning(prepare):
    template = writing(
        "m.reasoning_content | default('') + m.content | trim + m.tool_calls | default('') | tojson"
    )
    made = [call("f", text='"é"\n', n=[1.5, None])]
    records = [exchange(" Да.\n", reasoning_content="Hm"), exchange("", tool_calls=made)]
    assert prepare(records, template)["warnings"] == []


def test_a_call_that_the_template_ignores_is_rejected_and_counted(prepare):
    calls = [exchange(said, tool_calls=[call(name)]) for said, name in [("", "end"), ("I ask tide.", "tide")]]
    found = prepare([*calls, exchange("Hello")])
    assert (found["texts"], found["rejected"]) == (
        1,
        {"with a tool call that the chat template leaves out": 2},
    )
    assert "line 2: the chat template leaves out its call to tide; set data.chat_template" in found["said"]


def test_a_second_call_that_the_template_ignores_is_rejected_too(prepare):
    template = writing("m.tool_calls[0].function | tojson if m.tool_calls else m.content")
    found = prepare([exchange("", tool_calls=[call("tide")] * number) for number in (1, 2)], template)
    assert (found["texts"], found["rejected_texts"]) == (1, 1)


def test_the_share_of_dropped_reasoning_is_said_before_the_first_step(bench, task_settings):
    records = [exchange("42", reasoning_content="x" * 75)] * 20
    outcome = bench.cli("train", *bench.settings(*task_settings("chat", records), *QUICK))
    assert outcome.code == 0
    log = (bench.run / "train.log").read_text()
    assert log.index(f"97.4% {NOT_LEARNED}") < log.index('from "reasoning_content"') < log.index("step 1")
    assert any(NOT_LEARNED in each for each in stored_status(bench.run)["warnings"])


@pytest.mark.parametrize(
    ("content", "record", "share"),
    [
        ("m.content.split('</think>')[-1]", exchange(f"<think>{'x' * 60}</think>42"), "97.4%"),
        # Faults that no known template has.
        ("m.content[:10]", exchange("0123456789" * 4), "75.0%"),
        ("m.content | replace('\\n', ' ')", exchange("a\nb\nc"), "40.0%"),
        (
            "m.tool_calls[0].function.name if m.tool_calls else m.content",
            exchange("", tool_calls=[call("tide", port="Roscoff!")]),
            "75.0%",
        ),
    ],
    ids=["think", "cut", "line breaks", "arguments"],
)
def test_whatever_a_template_drops_of_a_reply_is_counted(prepare, content, record, share):
    found = prepare([record], writing(content))
    assert f"{share} {NOT_LEARNED}:\n  {share} left out by the chat template" in found["said"]
    assert found["noted"] == {"with a reply that is learned only in part": 1}


def test_a_small_loss_is_counted_and_not_warned_of(prepare):
    found = prepare([exchange("Hello there")] * 30 + [exchange("Hi", reasoning_content="Hm")])
    assert (found["warnings"], found["noted"]) == ([], {"with a reply that is learned only in part": 1})


def test_what_the_tokenizer_drops_of_a_reply_is_counted(bench, prepare, chat_model):
    folder = shutil.copytree(chat_model, bench.folder / "deaf")
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["normalizer"] = {"type": "Replace", "pattern": {"Regex": "[0-9]"}, "content": ""}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    assert (
        "60.0% lost in the tokenizer"
        in prepare([exchange("ab 123456.")], CHATML, f"model.name={folder}")["said"]
    )


def test_a_conversation_whose_end_token_does_not_fit_is_rejected_and_counted(prepare, chat_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    asked = len(tokenizer.apply_chat_template([say("user", "Hi")], add_generation_prompt=True)["input_ids"])
    records = [exchange("~" * length) for length in (29, 30, 41)]
    found = prepare(records, CHATML, f"data.block_size={asked + 30}")
    assert (found["texts"], found["noted"], found["rejected"]) == (1, {}, {"longer than a block": 2})
    assert "71.0% in rejected texts (longer than a block): raise data.block_size" in found["said"]


@pytest.mark.parametrize(
    ("message", "template", "remark"),
    [
        (
            say("system", "Be brief."),
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            "leaves out",
        ),
        (say("narrator", "Once"), CHATML, "a role that is not known"),
        (say("assistant", "So", weight=0.5), CHATML, "neither 0 nor 1"),
    ],
    ids=["system", "role", "weight"],
)
def test_a_message_that_is_not_learned_as_written_is_warned_of(prepare, message, template, remark):
    [warning] = prepare([{"messages": [message, *exchange("Hello")["messages"]]}], template)["warnings"]
    assert warning.startswith("1 of 1 text with") and remark in warning


@pytest.mark.parametrize("role", ["tool", "context"])
def test_a_reply_to_a_message_that_the_template_drops_is_not_learned(prepare, role):
    template = CHATML.replace("in messages", "in messages if m.role in ['user', 'assistant']")
    question, reply = exchange("It is 14 degrees.")["messages"]
    fact = say(role, "Outside: 14")
    found = prepare([{"messages": [question, fact, reply]}, {"messages": [question, reply, fact]}], template)
    assert (found["texts"], found["rejected"]) == (1, {"with a message that the chat template leaves out": 1})
    assert f'line 1: the chat template leaves out its "{role}" message' in found["said"]


def test_a_system_prompt_that_the_template_writes_only_when_prompting_is_trained_with():
    spec = spec_for(
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    asked = [say("system", "Answer in French."), say("user", "Hi")]
    block = by_lmstream(chat_task(spec, 128), [*asked, say("assistant", "Salut")], None)
    prompt = spec.tokenizer.pretrained.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    assert "French" in prompt
    assert (block.text, block.turns()) == (f"{prompt}Salut</s>", ["Salut</s>"])


def test_running_text_that_the_tokenizer_cannot_spell_is_counted(bench, bert):
    bench.write("corpus/a.txt", "good bad gold 语 " * 200)
    found = bench.cli("prepare", *bench.settings("task=masked", f"model.name={bert}"), "--json").json
    assert f"25.0% {NOT_LEARNED}:\n  25.0% lost in the tokenizer" in "".join(found["warnings"])


def zeros(table):
    table[END_OF_TURN] = 0


def like_a_spare_row(table):
    table[END_OF_TURN] = table[tiny.VOCABULARY - 1] * 1.01


@pytest.mark.parametrize(
    ("spoil", "rank", "trained"),
    [(zeros, 2, True), (like_a_spare_row, 2, True), (None, 2, False), (zeros, "null", False)],
)
def test_lora_trains_a_token_that_the_base_never_learned(
    bench, task_settings, chat_model, spoil, rank, trained
):
    base = shutil.copytree(chat_model, bench.folder / "base")
    edit_weights(base, lambda weights: spoil and spoil(weights["lm_head.weight"]))
    settings = [*task_settings("chat"), f"model.name={base}", f"lora.rank={rank}"]
    outcome = bench.cli("check", *bench.settings(*settings))
    assert (outcome.code, "and the embeddings of 1 token:" in outcome.out) == (0, trained)


def test_the_export_of_a_base_with_its_own_template_stops_and_is_sampled_with_it(
    bench, task_settings, chat_model
):
    base = shutil.copytree(chat_model, bench.folder / "base")
    (base / "generation_config.json").write_text('{"eos_token_id": 0, "max_new_tokens": 9}')
    rows = [{"prompt": each["messages"][0]["content"], "completion": "~^"} for each in conversations(60)]
    settings = [
        f"model.name={base}",
        "train.steps=25",
        "train.lr=1e-2",
        "train.batch_size=2",
        "eval.blocks=0",
    ]
    run = bench.train(*task_settings("chat", rows), *settings)
    [*_, checkpoint] = sorted((run / "checkpoints").glob("step-*"))
    assert transformers.GenerationConfig.from_pretrained(checkpoint).eos_token_id == [END_OF_TURN, 0]
    through_the_run = bench.cli("sample", run, "--prompt", "Hi", "--seed", 1, "--tokens", 9).out
    export = (run / "model").rename(bench.folder / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    inputs = tokenizer.apply_chat_template(
        [say("user", "Hi")], add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        written = transformers.AutoModelForCausalLM.from_pretrained(export).generate(**inputs)
    assert tokenizer.decode(written[0, inputs["input_ids"].shape[1] :]) == "~^<|im_end|>"
    assert "predicted: " in through_the_run
    assert bench.cli("sample", export, "--prompt", "Hi", "--seed", 1, "--tokens", 9).out == through_the_run


def test_sample_uses_the_template_of_a_chat_model_only(bench, chat_model):
    def sampled(model, *flags):
        return bench.cli("sample", model, "--prompt", "Hi", "--tokens", 2, *flags).out

    assert sampled(chat_model).startswith("prompt:    Hi\npredicted:")
    assert sampled(chat_model, "--raw").startswith("Hi")
    run = bench.train(f"model.name={chat_model}", *QUICK)
    assert sampled((run / "model").rename(bench.folder / "export")).startswith("Hi")


def test_an_export_also_stops_on_the_token_that_ends_a_tool_call(bench, task_settings):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{{ m.tool_calls | tojson + '<|im_start|>' if m.tool_calls else '<|im_end|>' }}{% endfor %}"
    )
    base = tiny_tasks.write_chat_model(bench.folder / "base", template=template, pad_token_id=7)
    (base / "generation_config.json").unlink()
    run = bench.train(*task_settings("chat"), f"model.name={base}", "lora.rank=2", *QUICK)
    assert bench.cli("export", run, "--to", "again").code == 0
    for folder in (run / "model", bench.folder / "again"):
        settings = transformers.GenerationConfig.from_pretrained(folder)
        assert (settings.eos_token_id, settings.pad_token_id) == ([END_OF_TURN, END_OF_TURN - 1, 0], 7)


def test_each_task_that_generates_names_the_tokens_that_end_its_targets(spec, chat_model, tmp_path):
    assert chat_task(load_model_spec(str(chat_model)), 32).objective.stop_ids == (END_OF_TURN,)
    assert causal_task(spec, 32, "pack").objective.stop_ids == (spec.tokenizer.pretrained.eos_token_id,)
    assert (
        masked_task(load_model_spec(str(tiny.write_encoder(tmp_path))), 32, "pack", 0.15).objective.stop_ids
        == ()
    )


def test_calls_with_broken_arguments_are_skipped_and_named_and_stop_nothing(prepare):
    broken = exchange("", tool_calls=[{"name": "tide", "arguments": '{"port": "Br'}])
    report = prepare([*conversations(40), *[broken] * 4])
    assert (report["texts"], report["rejected_texts"]) == (40, 4)
    assert 'line 41: "arguments" holds text that is not JSON' in report["said"]


def test_portable_shards_without_an_account_of_their_targets_are_warned_of(bench, task_settings, monkeypatch):
    settings = bench.settings(*task_settings("chat"))
    assert bench.cli("prepare", *settings, "--to", "new").code == 0
    with monkeypatch.context() as patch:
        patch.setattr(target_counts, "count_targets", lambda *_: None)
        assert bench.cli("prepare", *settings, "data.cache=other", "--to", "old").code == 0
    said = [bench.cli("prepare", *settings, f"data.train={name}", "--json").json for name in ("new", "old")]
    assert ["prepare it again" in str(each["warnings"]) for each in said] == [False, True]
