"""Every setting changes the run, or the run says that it does not."""

import ast
import itertools
import json
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import lmstream
from lmstream.base.config import dotted
from lmstream.base.run_directory import RunDirectory
from lmstream.run.records import RecordFile
from lmstream.training.loop.optimizer import Optimizer
from tests.kit import NOTIFY, STEADY, without_export
from tools import tiny, tiny_tasks

BASE = [*STEADY, "train.steps=2", "train.batch_size=2", "eval.blocks=2", "sample.prompts=[ab]"]
NOTHING_ELSE = ("eval.blocks=0", "sample.every=off", "sample.prompts=[]", "sample.tokens=64")
LORA, RECORDS = ("lora.rank=2",), ("data.train=records.jsonl",)
REPLAY = ("data.replay=0.5", "data.replay_tokens=64")
# Learning Latin letters makes the model worse at Cyrillic ones.
WORSENING = ("data.eval=three/c.txt", "eval.every=1", "train.lr=1e-2", "train.steps=8")
# For each setting: another value, and the settings under which that matters.
TRIALS = {
    "run": ["elsewhere"],
    "task": [
        "chat",
        "model.name=chat",
        "data.train=both.jsonl",
        "data.block_size=128",
        "data.text_field=text",
    ],
    "seed": [1],
    "model.name": ["chat"],
    "model.tokenizer": ["chat"],
    "model.embeddings": ["reuse", "model.tokenizer=bert"],
    "model.add_tokens": ["[<new>]"],
    "model.context": [256, "model.name=experts"],
    "model.from_scratch": [True],
    "model.dropout": [0.5],
    "lora.rank": [4, *LORA],
    "lora.expert_rank": [0, *LORA, "model.name=experts"],
    "lora.alpha": [64, *LORA],
    "lora.dropout": [0.5, *LORA],
    "lora.targets": ["[c_attn]", *LORA],
    "lora.base": ["bf16", *LORA],
    "unfreeze.at": [1],
    "unfreeze.layers": ["[0,1]", "unfreeze.at=1"],
    "unfreeze.min_gain": [0.9, "unfreeze.at=plateau", "eval.every=1", "unfreeze.min_gain=0", "train.lr=1e-2"],
    "unfreeze.level": [0],
    "data.train": ["records.jsonl"],
    "data.eval": ["records.jsonl"],
    "data.text_field": ["other", *RECORDS],
    "data.template": ["{other}", *RECORDS],
    "data.where": ["{other: '>g'}", *RECORDS],
    "data.exclude": ["b.txt", "data.train=three"],
    "data.drop": ["drop.txt", "data.train=three"],
    "data.language": ["ru", "data.train=three"],
    "data.replay": [0.75, *REPLAY],
    "data.replay_tokens": [256, *REPLAY, "data.replay=0.75"],
    "data.split": ["paragraph", "data.train=paragraphs.txt"],
    "data.encoding": ["koi8-r", "data.train=old.txt", "data.encoding=cp1251"],
    "data.max_bad_fraction": [0, "data.train=flawed.jsonl", "data.max_bad_fraction=0.9"],
    "data.block_size": [16],
    "data.short_texts": ["pack", *RECORDS],
    "data.isolate_texts": [True, *RECORDS, "data.short_texts=pack"],
    "data.packing": ["whole"],
    "data.fim": [0.5],
    "data.mask_rate": [0.5],
    "data.cache": ["my-cache"],
    "train.epochs": [0.02, "train.steps=null", "train.epochs=0.01"],
    "train.steps": [1],
    "train.tokens": [10],
    "train.batch_size": [3],
    "train.micro_batch": [1],
    "train.lr": [1e-2],
    "train.optimizer": ["adafactor"],
    "train.epsilon": [1e-2],
    "train.betas": ["[0.5,0.5]"],
    "train.min_lr": [5e-4, "train.schedule=linear"],
    "train.weights": ["bf16", "train.precision=bf16"],
    "train.router_loss": [False],
    "train.schedule": ["linear"],
    "train.cooldown": [0.9, "train.schedule=wsd"],
    "train.patience": [1, *WORSENING, "train.schedule=wsd"],
    "train.warmup_steps": [2],
    "train.weight_decay": [0.5],
    "train.clip_norm": [1e-9],
    "train.device": ["mps"],
    "train.precision": ["bf16"],
    "train.activation_checkpointing": [True],
    "train.offload": ["[activations]"],
    "train.deterministic": [True],
    "train.fast_path": [False],
    "train.tf32": [False],
    "train.rollback": [False, "train.lr=30", "train.steps=1"],
    "train.parallel": ["fsdp"],
    "train.process_timeout": ["1m"],
    "checkpoint.every": [1],
    "checkpoint.keep": [1, "checkpoint.every=1"],
    "checkpoint.milestones": [1, "checkpoint.every=1", "checkpoint.keep=1"],
    "checkpoint.remote": ["mirror"],
    "eval.every": [1],
    "eval.blocks": [3],
    "eval.micro_batch": [1],
    "eval.retain": ["paragraphs.txt"],
    "sample.every": [1],
    "sample.prompts": ["[cd]"],
    "sample.tokens": [2],
    "log.every": [2],
    "log.to": ["[]"],
    "notify.command": [NOTIFY.partition("=")[2]],
}
# These show only in a longer run, or in other processes. Each has a test that sets it and looks there.
TESTED_BY = {
    "model.chats": "test_a_model_that_only_has_a_template_trains_as_before",
    "eval.quiz": "test_a_run_reports_its_quiz_as_plain_transformers_answers_it",
    "data.cache_size": "test_the_cache_keeps_to_its_limit_and_evicts_what_was_used_longest_ago",
    "train.compile": "test_a_long_run_compiles_once_and_learns_the_same",
    "train.cpu_kernels": "test_the_choice_is_kept_for_the_machine_and_for_the_run",
    "train.stall_after": "test_status_tells_a_frozen_run_from_a_live_one_and_a_dead_one",
    "train.processes": (
        "test_each_fault_ends_all_processes_with_its_exit_code_and_the_run_resumes_bit_for_bit"
    ),
    "train.max_time": "test_max_time_stops_with_the_exit_code_that_requeues",
    "train.stop_exit_code": "test_max_time_stops_with_the_exit_code_that_requeues",
    "data.unanswerable": "test_a_reader_trained_on_unanswerable_questions_abstains",
    "checkpoint.export": "test_a_run_that_overfits_exports_its_best_step_and_says_so",
    "data.follow": "test_following_can_be_turned_on_for_a_corpus_that_has_grown",
    "checkpoint.background": "test_a_save_holds_its_own_step_though_training_has_gone_on",
}
# What a task may read in a way of its own is tried on each task.
TASK_TRIALS = {
    "masked": {"data.mask_rate": 0.5, "data.short_texts": "pack", "sample.tokens": 2},
    "classify": {"data.text_field": "text_pair", "data.pair_field": "text_pair", "data.labels": "[good,bad]"}
    | {"data.label_field": "stars", "sample.tokens": 2},
    "qa": {"data.overlap": 2, "sample.tokens": 2},
    "chat": {"data.chat_template": tiny_tasks.CHATML.replace("m.role", "m.role[:2]"), "sample.tokens": 2},
}
UNUSED_BY_SUPERVISED = {"data.mask_rate": 0.5, "data.short_texts": "pack", "data.split": "line"}


class Observer:
    """Runs a recipe in a folder of its own, and returns all that a user or the model could notice."""

    def __init__(self, bench):
        self.bench, self.seen, self.numbers = bench, {}, itertools.count()

    def __call__(self, *settings):
        if settings not in self.seen:
            self.seen[settings] = self._observe(settings)
        return self.seen[settings]

    def has_no_effect(self, key, value, *context):
        """Neither a change, nor a warning that there is none."""
        (before, _), (after, warnings) = self(*context), self(*context, f"{key}={value}")
        warned = any(each.startswith(f"{key} has no effect") for each in warnings)
        assert not (warned and before != after), f"{key} has an effect, and the run says otherwise"
        return before == after and not warned

    def _observe(self, settings):
        run, calls = Path(f"runs/{next(self.numbers)}"), []
        around = set(Path().iterdir())

        def note(module, given):
            shapes = [tuple(each.shape) for each in given if isinstance(each, torch.Tensor)]
            calls.append((type(module).__name__, shapes, torch.are_deterministic_algorithms_enabled()))

        config = lmstream.load_config(None, self.bench.settings(*BASE, f"run={run}", *settings))
        is_exported = any(each.startswith(("model.", "lora.", "train.weights")) for each in settings)
        exporting = nullcontext() if is_exported else without_export()
        try:
            with register_module_forward_pre_hook(note), exporting:
                status = lmstream.train(config)
        except lmstream.LmstreamError as error:
            assert any(key.startswith(("data.max_bad", "train.device", "train.lr=30")) for key in settings), (
                error
            )
            status = {"exit_code": error.exit_code, "warnings": []}
        finally:
            torch.use_deterministic_algorithms(False)
        metrics = run / "metrics.jsonl"
        lines = map(json.loads, metrics.read_text().splitlines()) if metrics.exists() else []
        last = max(run.glob("checkpoints/step-*"), default=run)
        return {
            "exit": status["exit_code"],
            "calls": calls,
            "records": [[each.get(key) for key in ("kind", "step", "loss", "lr")] for each in lines],
            "weights": [path.read_bytes() for path in sorted(last.glob("*model*.safetensors"))],
            "samples": [
                each["prompts"] for each in RecordFile(RunDirectory.at(run).samples).of_kind("sample")
            ],
            "checkpoints": sorted(path.name for path in run.glob("checkpoints/*")),
            "tensorboard": (run / "tensorboard").exists(),
            "beside": set(Path().iterdir()) - around - {Path("runs"), Path("cache")},
        }, status["warnings"]


@pytest.fixture
def observe(bench, bert, chat_model):
    Path("bert").symlink_to(bert)
    Path("chat").symlink_to(chat_model)
    texts = [{"text": tiny.prose(4 + 40 * (n % 2), n), "other": tiny.prose(40, -n)} for n in range(30)]
    bench.write("records.jsonl", tiny_tasks.as_lines(texts))
    bench.write("flawed.jsonl", tiny_tasks.as_lines(texts) + "{\n" * 30)
    bench.write(
        "both.jsonl",
        tiny_tasks.as_lines(each | {"text": tiny.prose(200)} for each in tiny_tasks.conversations(30)),
    )
    bench.write("paragraphs.txt", "\n".join(each["text"] for each in texts))
    bench.write("old.txt", tiny.prose(300, letters=tiny.CYRILLIC).encode("cp1251"))
    for name in ("a.txt", "b.txt"):
        bench.write(f"three/{name}", tiny.prose(300))
    bench.write("three/c.txt", "Вчера вечером мы долго гуляли по городу и говорили о книгах.\n" * 20)
    assert bench.cli("dedup", *bench.settings("data.train=three"), "--to", "drop.txt").code == 0
    tiny.write_model(Path("experts"), "mixtral", num_key_value_heads=1, num_local_experts=2)
    return Observer(bench)


def test_every_setting_is_tried():
    tried = {*TRIALS, *TESTED_BY, *(key for trials in TASK_TRIALS.values() for key in trials)}
    assert tried == set(dotted.KEYS)
    files = [path.read_text() for path in Path(__file__).parents[1].glob("*/test_*.py")]
    for key, name in TESTED_BY.items():
        [source] = [each for each in files if f"def {name}(" in each]
        [test] = [each for each in ast.parse(source).body if getattr(each, "name", None) == name]
        assert f"{key}=" in ast.unparse(test), f"{name} no longer sets {key}"


@pytest.mark.parametrize(
    "sections",
    [
        ("train",),
        (
            "run",
            "task",
            "seed",
            "model",
            "lora",
            "unfreeze",
            "data",
            "checkpoint",
            "eval",
            "sample",
            "log",
            "notify",
        ),
    ],
    ids=["train", "others"],
)
def test_each_setting_changes_the_run_or_is_warned_of(observe, sections):
    keys = [key for key in TRIALS if key.partition(".")[0] in sections]
    assert [key for key in keys if observe.has_no_effect(key, *TRIALS[key])] == []


@pytest.mark.parametrize("task", TASK_TRIALS)
def test_each_setting_of_a_task_changes_its_run_or_is_warned_of(observe, task_settings, task):
    if task == "masked":
        context = ("task=masked", "model.name=bert", *RECORDS)
    else:
        stars = [each | {"stars": n % 3} for n, each in enumerate(tiny_tasks.reviews(60))]
        context = (*task_settings(task, stars if task == "classify" else None), "sample.prompts=[]")
        (plain, _), (same, warnings) = (
            observe(*context),
            observe(*context, *(f"{key}={value}" for key, value in UNUSED_BY_SUPERVISED.items())),
        )
        assert same == plain
        assert {f"{key} has no effect: task={task} does not use it" for key in UNUSED_BY_SUPERVISED} <= set(
            warnings
        )
    trials = TASK_TRIALS[task].items()
    assert [key for key, value in trials if observe.has_no_effect(key, value, *context)] == []


def test_settings_that_others_make_void_are_warned_of_and_change_nothing(observe):
    context = ("train.optimizer=adafactor", *RECORDS, *NOTHING_ELSE)
    void = {"train.epsilon": 1e-2, "train.epochs": 3, "unfreeze.min_gain": 0.5, "data.split": "line"}
    void |= {"eval.micro_batch": 1, "sample.prompts": "[cd]", "sample.tokens": 2}
    (plain, none), (same, warnings) = (
        observe(*context),
        observe(*context, *(f"{k}={v}" for k, v in void.items())),
    )
    assert same == plain
    assert [each for each in none if "no effect" in each] == []
    assert {each.split()[0] for each in warnings if "has no effect" in each} == void.keys()


def test_a_setting_that_is_no_longer_passed_on_is_caught(observe, monkeypatch):
    step = Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self, lr, _, *rest: step(self, lr, 0.01, *rest))
    assert observe.has_no_effect("train.weight_decay", 0.5)
