"""Conversations as people store them give the tokens and targets of `apply_chat_template`."""

import datetime
import json

import pyarrow
import pyarrow.parquet
import pytest

from lmstream.base.errors import InputError
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.chat.task import chat_task, with_template
from tests.kit import read_all
from tools.checks import chat_forms
from tools.checks.chat_forms import CONVERSATIONS, as_openai, call, encoded, reference, say, write
from tools.tiny_tasks import CHATML

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIDE = CONVERSATIONS[3]


def with_calls(arguments):
    calls = f"{{% for c in m.tool_calls %}}[{{{{ c.function.name }}}} {{{{ {arguments} }}}}]{{% endfor %}}"
    return "{{ tools | tojson if tools }}" + CHATML.replace("+ '<|im_end|>", f"}}}}{calls}{{{{ '<|im_end|>")


def task_with(chat_model, template):
    return chat_task(with_template(load_model_spec(str(chat_model)), template), 1024)


@pytest.fixture(scope="module")
def task(chat_model):
    return task_with(chat_model, with_calls("c.function.arguments | tojson"))


def learned(task, path, *records):
    return [task.spec.tokenizer.decode(ids) for _, ids in encoded(task, write(path, list(records)))]


@pytest.mark.parametrize("name", chat_forms.FILES)
@pytest.mark.parametrize("form", chat_forms.FORMS)
def test_each_form_in_each_format_gives_the_tokens_and_targets_of_the_template(task, tmp_path, form, name):
    pairs = [(record, each) for each in CONVERSATIONS if (record := chat_forms.FORMS[form](each))]
    expected = [reference(task.spec.tokenizer.pretrained, each) for _, each in pairs]
    assert len(expected) >= 2 and None not in expected
    assert encoded(task, write(tmp_path / name, [record for record, _ in pairs])) == expected


def test_smollm2s_template_gives_the_same_in_each_form(tmp_path):
    try:
        spec = load_model_spec(SMOLLM)
    except (OSError, InputError):
        pytest.skip(f"needs `python -m tools.checks.chat_forms {SMOLLM}` to have downloaded its tokenizer")
    assert list(chat_forms.differences(spec, tmp_path)) == []


@pytest.mark.parametrize(
    "written", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
def test_arguments_are_learned_as_json_once_however_they_are_stored_or_written(chat_model, tmp_path, written):
    found = learned(task_with(chat_model, with_calls(written)), tmp_path / "a.jsonl", TIDE, as_openai(TIDE))
    assert found == ['[tide {"port": "Brest"}]<|im_end|>At 06:12.<|im_end|>'] * 2


def test_openais_older_function_call_is_a_tool_call(task, tmp_path):
    asked, _, answer, reply = TIDE["messages"]
    made = {"role": "assistant", "function_call": {"name": "tide", "arguments": '{"port": "Brest"}'}}
    record = {
        "messages": [asked, made, say("function", json.loads(answer["content"])), reply],
        "functions": [TIDE["tools"][0]["function"]],
    }
    expected = reference(task.spec.tokenizer.pretrained, TIDE)
    assert encoded(task, write(tmp_path / "a.jsonl", [record])) == [expected]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("off", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_turn_with_the_weight_0_is_read_and_carries_no_loss(task, tmp_path, name, off):
    messages = [
        say("user", "a"),
        say("assistant", "Wrong", **off),
        say("user", "b"),
        say("assistant", "Right"),
    ]
    [(tokens, targets)] = encoded(task, write(tmp_path / name, [{"messages": messages}]))
    assert task.spec.tokenizer.decode(targets) == "Right<|im_end|>"
    assert tokens == task.spec.tokenizer.pretrained.apply_chat_template(messages)["input_ids"]


def test_alpacas_history_comes_first_and_is_learned(task, tmp_path):
    record = {"instruction": "Bye", "input": "", "output": "Ok", "history": [["Hi", "Hello"]]}
    expected = reference(task.spec.tokenizer.pretrained, CONVERSATIONS[2])
    assert encoded(task, write(tmp_path / "a.csv", [record])) == [expected]


def test_a_null_written_in_json_stays_and_a_completion_in_json_is_text(task, tmp_path):
    null = {"messages": [say("user", "a"), say("assistant", "", tool_calls=[call("tide", port=None)])]}
    reply = json.dumps([say("user", "a")])
    assert learned(task, tmp_path / "a.jsonl", null, {"prompt": "Write a chat", "completion": reply}) == [
        '[tide {"port": null}]<|im_end|>',
        f"{reply}<|im_end|>",
    ]


def test_what_parquet_took_for_a_date_is_text_again(task, tmp_path):
    made = call("tide", day=datetime.datetime(2024, 5, 1))
    table = pyarrow.Table.from_pylist(
        [{"messages": [say("user", "a"), say("assistant", "", tool_calls=[made])]}]
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    [(_, targets)] = encoded(task, tmp_path / "a.parquet")
    assert task.spec.tokenizer.decode(targets) == '[tide {"day": "2024-05-01"}]<|im_end|>'


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": "[{'role': 'user'}]"}, '"messages" holds text that is not JSON'),
        ({"conversations": [{"from": "function_call", "value": "{}"}]}, "write a function_call as"),
        ({"messages": [say("assistant", "", tool_calls=[{"name": "f", "arguments": "{"}])]}, '"arguments"'),
        ({"instruction": "a"}, 'no field "output"'),
        ({"instruction": "a", "output": "b", "history": ["c"]}, '"history"'),
    ],
)
def test_a_record_that_cannot_be_read_is_named_with_its_cause(task, tmp_path, record, words):
    [bad] = read_all(write(tmp_path / "a.jsonl", [record]), parser=task.encoder.record_parser(answered=True))
    assert bad.problem.startswith("a.jsonl, line 1: ") and words in bad.problem


def test_the_context_of_an_instruction_is_part_of_the_question(task, tmp_path):
    record = {"instruction": "Who?", "context": "Ann did.", "output": "Ann"}
    [read] = read_all(write(tmp_path / "a.jsonl", [record]), parser=task.encoder.record_parser(answered=True))
    assert read.messages == [say("user", "Who?\n\nAnn did."), say("assistant", "Ann")]
