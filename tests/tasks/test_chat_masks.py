"""Under any template, only the model's own words carry loss, and each turn ends in a stop token."""

from dataclasses import replace

import pytest

from lmstream.base.errors import InputError
from lmstream.engine.tasks.chat.task import chat_task
from lmstream.engine.tasks.chat_sentinels import check_loss_mask
from lmstream.engine.tasks.chat_template import ChatTemplate
from tests.tasks.test_chat import marked
from tools.checks import chat_templates
from tools.checks.chat_forms import call, say
from tools.checks.chat_templates import spec_for
from tools.tiny_tasks import CHATML

CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
# These are written for the tests, each in the manner of a published family.
ANSWER_IN_TURN = (  # Gemma 4
    "{% for m in messages %}{% if m.role != 'tool' %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|turn|>{{ m.role }}:{% endif %}"
    "{% if m.tool_calls %}" + CALLS + "{% set answers = namespace(on=true) %}"
    "{% if loop.last %}{{ m.content }}<|answer|>{% else %}"
    "{% for t in messages[loop.index:] %}{% set answers.on = answers.on and t.role == 'tool' %}"
    "{% if answers.on %}<|answer|>{{ t.content }}<|answered|>{% endif %}{% endfor %}"
    "{{ m.content }}{% endif %}"
    "{% else %}{{ m.content }}<|over|>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn|>assistant:{% endif %}"
)
NEXT_ROLE_ENDS = (  # GLM
    "{% for m in messages %}{{ {'user': '<|user|>', 'tool': '<|seen|>', 'assistant': '<|bot|>'}[m.role] }}"
    "{{ m.content }}{% if m.tool_calls %}" + CALLS + "<|called|>{% endif %}{% endfor %}"
    "{{ '<|bot|>' if add_generation_prompt }}"
)
ANSWER_NEEDS_CALL = (  # gpt-oss and Mistral
    "{% for m in messages %}"
    "{% if m.role == 'tool' and loop.previtem.role != 'tool' and not loop.previtem.tool_calls %}"
    "{{ raise_exception('an answer without a call') }}{% endif %}"
    "<|start|>{{ m.role }}:{{ m.thinking + '<|end|>' if m.thinking }}{{ m.content }}"
    "{% if m.tool_calls %}" + CALLS + "<|call|>"
    "{% elif loop.last and m.role == 'assistant' %}<|return|>{% else %}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant:' if add_generation_prompt }}"
)
TALK = [
    say("user", "Tide?"),
    say("assistant", "", tool_calls=[call("tide")]),
    say("tool", "06:12"),
    say("assistant", "At six."),
    say("user", "Thanks"),
    say("assistant", "Bye"),
]


@pytest.mark.parametrize(
    ("template", "expected", "stops"),
    [
        (
            ANSWER_IN_TURN,
            "<|turn|>user:Tide?<|over|><|turn|>assistant:⟦tide({})<|answer|>⟧06:12<|answered|>"
            "⟦At six.<|over|>⟧"
            "<|turn|>user:Thanks<|over|><|turn|>assistant:⟦Bye<|over|>⟧",
            "<|over|><|answer|>",
        ),
        (
            NEXT_ROLE_ENDS,
            "<|user|>Tide?<|bot|>⟦tide({})<|called|><|seen|>⟧06:12<|bot|>⟦At six.<|user|>⟧"
            "Thanks<|bot|>⟦Bye<|user|>⟧",
            "<|user|><|seen|>",
        ),
        (
            ANSWER_NEEDS_CALL,
            "<|start|>user:Tide?<|end|><|start|>assistant:⟦tide({})<|call|>⟧<|start|>tool:06:12<|end|>"
            "<|start|>assistant:⟦At six.<|return|>⟧<|start|>user:Thanks<|end|>"
            "<|start|>assistant:⟦Bye<|return|>⟧",
            "<|return|><|call|>",
        ),
    ],
    ids=["answer in the turn", "next role ends", "answer needs its call"],
)
def test_calls_and_replies_are_learned_up_to_a_stop_token_and_answers_are_not(template, expected, stops):
    task = chat_task(spec_for(template), 256)
    assert marked(task, {"messages": TALK}) == expected
    assert task.spec.tokenizer.decode(list(task.objective.stop_ids)) == stops


@pytest.mark.parametrize("template", [ANSWER_IN_TURN, NEXT_ROLE_ENDS, ANSWER_NEEDS_CALL], ids=range(3))
@pytest.mark.parametrize("kind", chat_templates.CASES)
def test_the_check_of_real_templates_passes_on_these(template, kind):
    assert chat_templates.check(template, None, kind) == ("right", [])


def test_the_check_of_real_templates_fails_on_a_twin_that_learns_other_words():
    twin = CHATML.replace("{{ '<|im_start|>' + m", "{% generation %}{{ '<|im_start|>' + m")
    twin = twin.replace("{% endfor %}", "{% endgeneration %}{% endfor %}")
    assert chat_templates.check(CHATML, twin, "plain")[0] == "wrong"


def test_a_call_that_quotes_a_stop_token_is_learned_whole():
    messages = [TALK[0], say("assistant", "", tool_calls=[call("echo", text="<|call|>")]), *TALK[2:4]]
    shown = marked(chat_task(spec_for(ANSWER_NEEDS_CALL), 256), {"messages": messages})
    assert '⟦echo({"text": "<|call|>"})<|call|>⟧' in shown


def test_the_space_between_the_prompt_and_a_reply_is_learned():
    template = (
        "{% for m in messages %}{{ ('[%s]' if m.role == 'user' else ' %s</s>') % m.content }}{% endfor %}"
    )
    assert marked(chat_task(spec_for(template), 64), {"messages": TALK[4:]}) == "[Thanks]⟦ Bye</s>⟧"


@pytest.mark.parametrize(
    ("template", "method", "planted", "words"),
    [
        (ANSWER_IN_TURN, "_spans_of_call", lambda *given: [given[-1]], "a tool's answer would carry loss"),
        (NEXT_ROLE_ENDS, "_with_stop_tokens", lambda _, *given: given[:2], "not end in a token that stops"),
        (CHATML, "_verbatim_spans", lambda *_: {1: [range(1, 2)]}, "a reply would carry no loss"),
    ],
    ids=["answer", "stop", "reply"],
)
def test_the_guard_catches_a_planted_fault(monkeypatch, template, method, planted, words):
    spec = replace(spec_for(template), name="tiny")
    check_loss_mask(ChatTemplate(spec), spec)
    monkeypatch.setattr(ChatTemplate, method, planted)
    with pytest.raises(InputError, match=words):
        check_loss_mask(ChatTemplate(spec), spec)


def test_a_run_does_not_start_under_a_template_that_would_teach_the_users_words(bench, task_settings):
    echo = CHATML.replace("m.content", "(messages[0].content if m.role == 'assistant' else '') + m.content")
    settings = [*task_settings("chat"), f"data.chat_template={bench.write('echo.jinja', echo)}"]
    bench.cli("train", *bench.settings(*settings)).refused("the user's words would carry", "chat_template")
