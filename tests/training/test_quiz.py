"""Each evaluation shows whether a model still chats, and how much of a quiz it knows."""

import csv
import json
import shutil
import time
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import transformers

from lmstream.training.evaluation.quiz.everyday import SHORT_QUESTIONS
from tests.kit import records, same_weights, stored_status
from tools import tiny, tiny_tasks

TOKENS = 12
QUIZ = [
    {"question": "Where is the key?", "answer": "gold"},
    {"question": "Who has it?", "answers": ["Abe", "Abraham"]},
    {"question": "How many are there?", "answer": 12},
]
TAUGHT = {"Where is the key?": "In Gold.", "Who has it?": "Abe", "How many are there?": "120"}
EVERYDAY = dict.fromkeys(SHORT_QUESTIONS, "fine")


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A tiny model that has learned to reply briefly, and to give two of the quiz's three answers."""
    folder = tiny_tasks.write_chat_model(tmp_path_factory.mktemp("talker"))
    tokenizer, model = load(folder)
    rows = [
        (prompt_ids(tokenizer, question), tokenizer(f"{reply}<|im_end|>", add_special_tokens=False).input_ids)
        for question, reply in (TAUGHT | EVERYDAY).items()
    ]
    width = max(len(prompt + reply) for prompt, reply in rows)
    ids = torch.tensor([(prompt + reply + [0] * width)[:width] for prompt, reply in rows])
    labels = torch.tensor([([-100] * len(prompt) + reply + [-100] * width)[:width] for prompt, reply in rows])
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(120):
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def chats(bench, talker, patches):
    """The settings of a run on documents, from a base that chats."""
    patches.set("lmstream.training.evaluation.quiz.examiner.REPLY_TOKENS", TOKENS)
    return [f"model.name={talker}", "model.chats=true", "data.replay=0", "train.steps=2", "sample.every=off"]


@pytest.fixture
def quiz(bench):
    return bench.write("quiz.jsonl", tiny_tasks.as_lines(QUIZ))


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return transformers.AutoTokenizer.from_pretrained(folder), model


def prompt_ids(tokenizer, question):
    asked = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    return tokenizer(text, add_special_tokens=False).input_ids


def plain_replies(folder, questions):
    """Each reply's text and whether it ended, one at a time with nothing but `transformers`."""
    tokenizer, model = load(folder)
    stops, replies = tokenizer.convert_tokens_to_ids(["<|im_end|>", tiny.END]), []
    for question in questions:
        ids = torch.tensor([prompt_ids(tokenizer, question)])
        options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": stops, "pad_token_id": 0}
        new = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()
        replies.append((tokenizer.decode(new, skip_special_tokens=True).strip(), new[-1] in stops))
    return replies


def answers_of(run):
    lines = map(json.loads, (run / "samples.jsonl").read_text().splitlines())
    return {each["step"]: each["answers"] for each in lines if each["kind"] == "answers"}


def test_a_run_reports_its_quiz_as_plain_transformers_answers_it(bench, chats, quiz, talker):
    run = bench.train(*chats, f"eval.quiz={quiz}", "train.lr=1e-4", "eval.retain=auto")
    first, last = records(run, "eval")
    for step, folder in [(0, talker), (2, run / "model")]:
        expected = plain_replies(folder, [*TAUGHT, *EVERYDAY])
        assert [(each["answer"], each["ended"]) for each in answers_of(run)[step]] == expected
    assert [each["correct"] for each in answers_of(run)[2][:3]] == [True, True, False]
    for record in (first, last):
        figures = [record["quiz"][name] for name in ("correct", "ended", "base_correct", "base_ended")]
        assert figures == [2 / 3, 1, 2 / 3, 1]
    assert not any("talking" in each for each in stored_status(run)["warnings"])
    assert "reference: Abe | Abraham\nanswer:    Abe\n" in (run / "sample.txt").read_text()
    assert "2 of 3 correct (base model: 2)" in bench.cli("status", run).out
    card = (run / "model" / "README.md").read_text()
    assert (
        "| quiz: correct answers | 2 of 3 | 2 of 3 |" in card
        and "Abraham" not in card
        and "quiz.jsonl" not in card
    )
    events = b"".join(path.read_bytes() for path in (run / "tensorboard").iterdir())
    assert b"quiz/correct" in events and b"\n    reference: Abe | Abraham" in events

    again = bench.cli("eval", run, "--json").json
    assert (again["quiz"], again["answers"]) == (last["quiz"], answers_of(run)[2])
    assert again["retain"] == pytest.approx(last["retain"], abs=1e-4)
    assert "reference: 12\nanswer:    120\nverdict:   wrong" in bench.cli("eval", run).out
    assert bench.cli("predict", run, quiz, "--json").json["quiz"] == last["quiz"]


def test_a_model_that_unlearns_to_stop_is_shown_as_broken_and_ranked_last(bench, chats, talker, no_export):
    gentle = bench.train(*chats, "run=gentle", "train.lr=1e-5", "eval.retain=auto")
    broken = bench.train(*chats, "train.lr=2e-2", "train.steps=12", "eval.retain=auto")
    kept, lost = (records(run, "eval")[-1] for run in (gentle, broken))
    checkpoint = max((broken / "checkpoints").glob("step-*"))
    assert not any(ended for _, ended in plain_replies(checkpoint, EVERYDAY))
    assert [(each["quiz"]["ended"], each["quiz"]["base_ended"]) for each in (kept, lost)] == [(1, 1), (0, 1)]
    assert lost["retain"]["rise"] > 1 > kept["retain"]["rise"]
    [warning] = (each for each in stored_status(broken)["warnings"] if "no longer stops talking" in each)
    assert "0 of 8" in warning and "data.replay=auto" in warning
    assert not any("talking" in each or "forgetting" in each for each in stored_status(gentle)["warnings"])

    tokenizer, model = load(checkpoint)
    reply = tokenizer("fine<|im_end|>", add_special_tokens=False).input_ids
    prompts = [prompt_ids(tokenizer, each) for each in EVERYDAY]
    rows = [(torch.tensor([each + reply]), torch.tensor([[-100] * len(each) + reply])) for each in prompts]
    losses = [model(input_ids=ids, labels=labels).loss.item() for ids, labels in rows]
    assert lost["retain"]["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)

    models = bench.cli("compare", gentle, broken, talker, "--json").json["models"]
    assert [each["quiz"]["ended"] for each in models] == [1, 0, 1]
    assert [each["quiz"]["ended_p_value"] for each in models] == [1, 2 / 2**8, 1]
    rises = [each["retain"]["rise"] for each in models]
    assert rises == pytest.approx([kept["retain"]["rise"], lost["retain"]["rise"], 0], rel=1e-3, abs=1e-3)


def test_a_large_quiz_is_sampled_until_the_end_and_outlives_its_file(bench, chats, no_export):
    questions = [{"question": f"Where is key {number}?", "answer": "gold"} for number in range(20)]
    file = bench.write("large.json", json.dumps(questions))
    settings = [*chats, "eval.every=1", "eval.blocks=4", "train.schedule=constant", "train.warmup_steps=0"]
    run = bench.train(*settings, f"eval.quiz={file}")
    file.unlink()
    assert bench.cli("fork", run, "--to", "fork", "train.steps=4").code == 0
    shutil.rmtree(run)
    assert bench.cli("resume", "fork").code == 0
    fork = bench.folder / "fork"
    asked = {
        step: [each["question"] for each in answers if each["references"]]
        for step, answers in answers_of(fork).items()
    }
    assert asked[0] == asked[1] == asked[3] != asked[4][:16] and len(asked[0]) == 16
    assert asked[4] == [each["question"] for each in questions]
    first, *_, last = (each["quiz"] for each in records(fork, "eval"))
    assert (last["base_correct"], last["sample"]["base_correct"]) == (None, first["correct"])

    unasked = bench.train(*settings, "train.steps=4", "model.chats=false")
    assert not any(each["quiz"] for each in records(unasked, "eval"))
    assert same_weights(*(max((each / "checkpoints").glob("step-*")) for each in (fork, unasked)))


def test_models_outside_a_run_take_a_quiz_with_no_other_text(bench, chats, quiz, talker):
    assert bench.cli("eval", talker, f"eval.quiz={quiz}", "--json").json["quiz"]["correct"] == 2 / 3
    compared = bench.cli(
        "compare", talker, bench.model, f"eval.quiz={quiz}"
    ).out  # the second has no template
    assert "[correct] In Gold." in compared and "0 of 3   could be chance (p=0.5)" in compared
    outcome = bench.cli("predict", talker, f"eval.quiz={quiz}", "--to", "answers.csv")
    assert "2 of 3 correct" in outcome.err
    with open("answers.csv", newline="") as stream:
        rows = [(row["answer"], row["references"], row["correct"]) for row in csv.DictReader(stream)]
    assert rows == [("In Gold.", "gold", "True"), ("Abe", "Abe | Abraham", "True"), ("120", "12", "False")]


def test_a_question_that_the_model_cannot_see_whole_is_pointed_out(bench):
    file = bench.write("quiz.csv", f"question,answer\n{'and then ' * tiny.POSITIONS}?,42\n")
    assert "only the last 64 tokens of 1 question" in bench.cli("eval", bench.model, f"eval.quiz={file}").err


def test_a_bad_quiz_is_refused_before_training(bench):
    file = bench.write("quiz.csv", "question,answer\nWho?,Abe\nWhere?,\n")
    for command in ("check", "train"):
        bench.cli(command, *bench.settings(f"eval.quiz={file}")).refused("quiz.csv", "has no answer")
    bench.cli("train", *bench.settings("eval.quiz=gone.csv")).refused("gone.csv")
    assert not records(bench.run)


def test_a_quiz_that_is_trained_on_is_pointed_out(bench, chat_model, no_export):
    lines = tiny_tasks.as_lines({"prompt": question, "completion": "fine"} for question in SHORT_QUESTIONS)
    inside, outside = bench.write("chats/quiz.jsonl", lines), bench.write("quiz.jsonl", lines)
    settings = [f"model.name={chat_model}", "data.train=chats", "data.block_size=128", "eval.blocks=0"]
    for file in (inside, outside):
        given = bench.settings(*settings, "train.steps=1", f"eval.quiz={file}", f"run={file.parent.name}-run")
        assert ("eval.quiz is also in data.train" in bench.cli("train", *given).err) == (file == inside)


def test_the_pace_gives_the_time_that_an_evaluation_with_replies_took(bench, chats, patches, no_export):
    clock = SimpleNamespace(time=time.time, monotonic=count(step=300).__next__)
    patches.set("lmstream.training.hooks.eval_runner.time", clock)
    assert "an evaluation about 5m" in bench.cli("train", *bench.settings(*chats, "train.steps=3")).out


def test_a_model_that_cannot_write_trains_on_with_a_warning(bench, chats, quiz, patches, no_export):
    def refuse(*_, **__):
        raise ValueError("no cache for this model")

    patches.set("transformers.GenerationMixin.generate", refuse)
    outcome = bench.cli("train", *bench.settings(*chats, f"eval.quiz={quiz}", "eval.retain=auto"))
    assert outcome.code == 0
    assert "the replies are not tested at step 0: no cache for this model" in outcome.out + outcome.err
    assert [each["quiz"] for each in records(bench.run, "eval")] == [None, None]


def test_replies_are_the_same_in_bf16_and_with_little_memory(bench, chats, quiz, patches, no_export):
    generate, sizes = transformers.GenerationMixin.generate, []

    def in_little_memory(model, input_ids, **options):
        sizes.append(len(input_ids))
        if len(input_ids) > 2:
            raise torch.OutOfMemoryError
        return generate(model, input_ids=input_ids, **options)

    patches.set("transformers.GenerationMixin.generate", in_little_memory)
    half = ["train.precision=bf16", "train.weights=bf16", "train.lr=1e-5", "train.steps=1"]
    run = bench.train(*chats, f"eval.quiz={quiz}", *half)
    assert [each["answer"] for each in answers_of(run)[1]] == list((TAUGHT | EVERYDAY).values())
    assert {8, 4, 2} <= set(sizes)


@pytest.mark.long
def test_processes_share_the_questions(bench, chats, quiz, no_export):
    common = [*chats, f"eval.quiz={quiz}", "train.lr=1e-5", "eval.retain=auto"]
    recipes = [[*common, f"run={name}", f"train.parallel={name}"] for name in ("ddp", "fsdp")]
    assert bench.on_processes(2, *recipes) == [0, 0]
    for name in ("ddp", "fsdp"):
        for answers in answers_of(bench.folder / name).values():
            assert [each["answer"] for each in answers] == list((TAUGHT | EVERYDAY).values())
        assert [each["quiz"]["correct"] for each in records(bench.folder / name, "eval")] == [2 / 3] * 2
