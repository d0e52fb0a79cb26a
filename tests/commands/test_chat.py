"""`lmstream chat`, and the flags that it shares with `sample`."""

import io

import pytest
import torch
import transformers

from lmstream.base.phrases import printable
from tools import tiny_tasks


@pytest.fixture
def talker(bench):
    return tiny_tasks.write_chat_model(bench.folder / "talker", initializer_range=0.3)


def greedy_reply(folder, *messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    talk = [{"role": role, "content": content} for role, content in messages]
    ids = tokenizer.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    reply = model.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False, eos_token_id=[0, 401])
    return tokenizer.decode(reply[0, len(ids) :], skip_special_tokens=True)


def test_a_conversation_remembers_its_turns_until_it_is_cleared(bench, talker, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("ab\n\ncd\n/clear\n/reload\ncd\n/exit\nnever\n"))
    outcome = bench.cli("chat", talker, "--temperature", 0, "--tokens", 5, "--system", "ef")
    first = greedy_reply(talker, ("system", "ef"), ("user", "ab"))
    second = greedy_reply(talker, ("system", "ef"), ("user", "ab"), ("assistant", first), ("user", "cd"))
    afresh = greedy_reply(talker, ("system", "ef"), ("user", "cd"))
    assert second != afresh
    assert outcome.out == printable(f"{first}\n{second}\n{afresh}\n")
    assert (
        printable(first)
        in bench.cli("sample", talker, "--prompt=ab", "--top-p=0", "--tokens=5", "--system=ef").out
    )


def test_a_long_conversation_forgets_its_oldest_turns_and_says_so(bench, talker, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("ab cd ef\n" * 6))
    outcome = bench.cli("chat", talker, "--tokens", 5)
    assert outcome.code == 0
    assert "forgets the 2 oldest messages" in outcome.err


def test_a_model_without_a_template_is_refused(bench):
    bench.cli("chat", bench.model).refused("not a chat model", "lmstream sample")
    bench.cli("sample", bench.model, "--system", "Be brief").refused("--system")
    greedy = {
        bench.cli("sample", bench.model, "--tokens=8", "--temperature=0", f"--seed={n}").out for n in (1, 2)
    }
    drawn = {
        bench.cli("sample", bench.model, "--tokens=8", "--temperature=2", f"--seed={n}").out for n in (1, 2)
    }
    assert (len(greedy), len(drawn)) == (1, 2)
