"""The releases that tests/release/ pins, and how each of their cases is made.

A case is a folder with a corpus and a run. No two releases share a case's name. `pin_release` runs this
module on a release's code, so what the oldest one lacks is imported where it is used.
"""

import gzip
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import lmstream
from tools import tiny, tiny_tasks
from tools.checks.public_interface import module_in_release


@dataclass(frozen=True)
class Release:
    """A released commit, and what is stored of it."""

    commit: str
    models: Sequence[str]
    cases: Mapping[str, str]  # each one's settings, beside the common ones
    outputs: Sequence[tuple[str, str]]  # a case, and a command line that prints JSON
    exports: Sequence[tuple[str, str]]  # a case, and the flags of `export`


_SHAPE: dict[str, Any] = {"hidden_size": 8, "max_position_embeddings": 64}
# The rate is high, so that lost state shows in the next losses. Dropout masks differ between builds of torch.
_COMMON = (
    "run=run model.name=../models/gpt2 model.dropout=0 data.train=corpus data.block_size=16 train.device=cpu"
    " train.precision=fp32 train.steps=12 train.batch_size=4 train.lr=2e-2 train.warmup_steps=2 log.every=1"
    " eval.every=6 eval.blocks=4 checkpoint.keep=1 sample.tokens=2"
)
_BERT, _LLAMA = "model.name=../models/bert data.block_size=24", "model.name=../models/llama"
# At a higher rate, these tiny models turn another CPU's rounding into other gradients.
_LORA = "lora.rank=2 train.lr=4e-3"
_STOP_AFTER = 5  # optimizer updates

# The corpora are small, so an epoch ends after the resume.
RELEASES = [
    Release(
        commit="841ddd7",
        models=["gpt2", "bert", "llama"],
        cases={
            "causal-fp16": "train.precision=fp16",
            "masked": f"task=masked {_BERT} data.block_size=32 data.mask_rate=0.3",
            "lora": "lora.rank=2 train.lr=0.1",
            "mix": "'data.train=[{path: corpus, weight: 2}, {path: russian.jsonl.gz}]' data.short_texts=pack"
            " 'data.eval=[{path: latin.txt}, {path: cyrillic.txt}]'",
            "classify": f"task=classify {_BERT} data.pair_field=text_pair",
            "qa": f"task=qa {_BERT}",
            "chat": f"task=chat {_LLAMA} data.block_size=64",
            "rollback": "checkpoint.every=4 eval.every=12",
            "replan": "",
            "killed": "train.optimizer=adafactor unfreeze.at=3 unfreeze.layers=[0,1] checkpoint.every=4",
            "dropout": "model.dropout=0.2 train.micro_batch=2",
            "mirror": f"{_LLAMA} lora.rank=2 train.lr=0.1 checkpoint.remote=mirror",
            "on-shards": "data.train=shards",
            "shards": "data.train=shards",
            "finished": "",
        },
        outputs=[
            ("finished", "status run --json"),
            ("rollback", "status run --json"),
            ("finished", "cache --json"),
            ("finished", "check SETTINGS --json"),
            ("finished", "profile SETTINGS --steps 1 --json"),
            ("finished", "prepare SETTINGS --json"),
            ("finished", "tokenizer train SETTINGS --to tokenizer --kind bpe --size 270 --json"),
            *((case, "eval run --json") for case in ("mix", "classify", "qa")),
            *((case, "peek run --step 7 --json") for case in ("mix", "classify", "qa", "chat")),
            *((case, "predict run corpus --tokens 1 --format jsonl") for case in ("classify", "qa", "chat")),
        ],
        exports=[
            ("finished", "--best --dtype bf16"),
            ("causal-fp16", ""),
            ("masked", "--dtype fp16"),
            ("lora", "--dtype fp32"),
            ("classify", ""),
            ("qa", ""),
        ],
    ),
    Release(
        commit="a0cfeeb",
        models=["gpt2", "llama", "gemma3", "qwen3_5", "qwen3_moe"],
        cases={
            "nf4": f"{_LLAMA} {_LORA} lora.base=nf4",
            "wsd": "train.schedule=wsd train.epochs=inf train.steps=null",
            "followed": "data.follow=true train.epochs=3",
            "replay": f"{_LLAMA} model.tokenizer=tokenizer data.replay=0.25 data.replay_tokens=256",
            "documents": "data.drop=drop.txt data.short_texts=pack",
            "fork": f"{_LLAMA} {_LORA}",
            "gemma3": "model.name=../models/gemma3",
            "qwen3_5": "model.name=../models/qwen3_5",
            "qwen3_5-lora": f"model.name=../models/qwen3_5 {_LORA}",
            "qwen3_moe-nf4": f"model.name=../models/qwen3_moe {_LORA} lora.base=nf4",
            "qwen3_moe-adamw8bit": "model.name=../models/qwen3_moe train.optimizer=adamw8bit train.lr=5e-3",
        },
        outputs=[
            ("wsd", "status run --json"),
            ("wsd", "check SETTINGS run=new train.steps=12 --json"),
            ("wsd", "check SETTINGS run=new train.steps=12 --gpu 24GB --json"),
            ("documents", "prepare SETTINGS --show 1 --json"),
            ("documents", "dedup SETTINGS data.drop=null --to again.txt --json"),
            ("replay", "eval run --json"),
            ("replay", "peek run --step 7 --json"),
            ("fork", "compare run ../models/llama --json"),
        ],
        exports=[
            ("nf4", "--dtype fp32"),
            ("replay", ""),
            ("fork", "--dtype fp32"),
            ("gemma3", ""),
            ("qwen3_5", ""),
            ("qwen3_5-lora", "--dtype fp32"),
            ("qwen3_moe-nf4", "--dtype fp32"),
            ("qwen3_moe-adamw8bit", ""),
        ],
    ),
]
_CASES = {case: settings for release in RELEASES for case, settings in release.cases.items()}


def write_model(folder: Path) -> None:
    """Writes the model that the folder is named after."""
    one_layer = {"intermediate_size": 16, "num_hidden_layers": 1, **_SHAPE}
    match folder.name:
        case "gpt2":
            tiny.write_model(folder, **_SHAPE)
        case "bert":
            tiny_tasks.write_bert(folder, **one_layer)
        case "llama":
            tiny_tasks.write_chat_model(folder, **one_layer)
        case family:
            torch.manual_seed(0)
            _published_model(family).to(torch.bfloat16).save_pretrained(folder)
            tiny.byte_level_tokenizer().save_pretrained(folder)


def _published_model(family: str) -> Any:
    """A model of the class that the family is published in, with its tower if it has one."""
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    text: dict[str, Any] = (
        _SHAPE
        | ids
        | {
            "vocab_size": tiny.VOCABULARY + 16,  # with spare ids for images
            "intermediate_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 8,
        }
    )
    vision: dict[str, Any] = {"hidden_size": 8, "intermediate_size": 16, "patch_size": 2}
    spare = count(tiny.VOCABULARY)
    config: Any
    match family:
        case "gemma3":
            text |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
            vision |= {
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "image_size": 4,
                "vision_use_head": False,
            }
            marks: dict[str, Any] = {f"{name}_token_index": next(spare) for name in ("boi", "eoi", "image")}
            config = transformers.Gemma3Config(
                text_config=text, vision_config=vision, mm_tokens_per_image=4, **marks
            )
            return transformers.Gemma3ForConditionalGeneration(config)
        case "qwen3_5":
            text |= {"layer_types": ["linear_attention", "full_attention"]}
            text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
            text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 24}
            text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 1]}
            vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 8, "num_position_embeddings": 4}
            marks = {
                f"{name}_token_id": next(spare) for name in ("image", "video", "vision_start", "vision_end")
            }
            config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, **marks)
            return transformers.Qwen3_5ForConditionalGeneration(config)
        case "qwen3_moe":
            # adamw8bit quantizes the moments of tensors from 4,096 elements: here the embeddings and experts.
            text |= {"hidden_size": 16, "num_hidden_layers": 1, "moe_intermediate_size": 64}
            text |= {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}
            return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**text))
    raise ValueError(f"there is no model named {family}")


def _write_corpus(case: str) -> None:
    Path("corpus").mkdir()
    records = {
        "classify": tiny_tasks.reviews(40),
        "qa": tiny_tasks.questions(30, words=12),
        "chat": tiny_tasks.conversations(40),
    }
    if case in records:
        Path("corpus/a.jsonl").write_text(tiny_tasks.as_lines(records[case]))
        return
    if case == "documents":
        _write_documents()
        return
    words = 300 if case == "masked" else 110
    for seed, name in enumerate(["a.txt", "b.txt"]):
        Path("corpus", name).write_text(tiny.prose(words, seed))
    if case == "mix":
        lines = tiny_tasks.as_lines({"text": tiny.prose(6, seed, tiny.CYRILLIC)} for seed in range(14))
        Path("russian.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
        Path("latin.txt").write_text(tiny.prose(30, 20))
        Path("cyrillic.txt").write_text(tiny.prose(30, 20, tiny.CYRILLIC))


def _write_documents() -> None:
    """One document of each kind, an exact copy of one, and a near copy."""
    writers = import_module("tools.sample_documents").WRITERS
    for seed, name in enumerate(["a.HTML", "a.docx", "a.epub", "a.fb2", "a.pdf"]):
        Path("corpus", name).write_bytes(writers[name](tiny.prose(48, seed).splitlines()))
    shutil.copy("corpus/a.pdf", "corpus/exact.pdf")
    Path("corpus/near.fb2").write_bytes(writers["a.fb2"]([*tiny.prose(48, 3).splitlines(), "more"]))


def settings_of(case: str) -> list[str]:
    pairs = (each.split("=") for each in shlex.split(f"{_COMMON} {_CASES[case]}"))
    return [f"{key}={value}" for key, value in dict(pairs).items()]


def make_case(case: str) -> None:
    """Leaves the current directory as the tests will find it."""
    train = ["train", *settings_of(case)]
    _write_corpus(case)
    if case in ("shards", "on-shards"):
        for part in ("1/2", "2/2"):
            with _small_pieces():
                run_command(
                    "prepare", *settings_of(case), "data.train=corpus", "--to", "shards", "--part", part
                )
        shutil.rmtree("corpus")
    match case:
        case "shards":
            pass
        case "finished":
            run_command(*train)
        case "rollback":
            # Back to step 4, and stopped at step 5: the batches to pass over still lie ahead.
            run_command(*train, after_updates={7: _break_weights, 8: _stop})
            assert [lmstream.status("run")[field] for field in ("rollbacks", "step")] == [1, 5]
        case "causal-fp16":
            # An overflow moves the loss scale from its first value, so that losing it shows.
            run_command(*train, after_updates={2: _overflow_once, 4: _stop})
        case "replan":
            run_command(*train, after_updates={3: _stop})
            Path("corpus/0.txt").write_text(tiny.prose(40, 2))
            run_command("resume", "run", "--replan", "train.lr=1e-2", after_updates={2: _stop})
        case "killed":
            # A copy of a live run is what a kill leaves: its metrics are ahead of its checkpoint.
            run_command(*train, after_updates={6: _copy_live_run})
            shutil.rmtree("run")
            Path("copy").rename("run")
        case "wsd":
            with ExitStack() as commands:
                actions = {
                    2: _ask_live_run(commands, "set run train.lr=1e-2 train.weight_decay=0.1"),
                    4: _ask_live_run(commands, "finish run --steps 8"),
                    6: _stop,
                }
                run_command(*train, after_updates=actions)
            assert lmstream.status("run")["cooldown_from"] == 4
        case "followed":
            with _small_pieces():
                run_command(*train, after_updates={3: _stop})
            _append_long_ago(Path("corpus/b.txt"), tiny.prose(30, 2))
            _append_long_ago(Path("corpus/c.txt"), tiny.prose(40, 3))
            run_command("resume", "run", after_updates={2: _stop})
            assert '"files"' in Path("run/journal.jsonl").read_text(), "no text has joined"
        case "replay":
            Path("corpus/c.txt").write_text(tiny.prose(60, 2, "qrstuvwxyz"))  # letters that have no merges
            extend = "tokenizer train --extend --size 430 --to tokenizer data.train=corpus"
            run_command(*extend.split(), _LLAMA)
            run_command(*train, after_updates={_STOP_AFTER: _stop})
        case "documents":
            found = json.loads(
                run_command("dedup", *settings_of(case), "data.drop=null", "--to", "drop.txt", "--json")
            )
            assert (found["exact_copies"], found["near_copies"]) == (1, 1)
            run_command(*train, after_updates={_STOP_AFTER: _stop})
        case "fork":
            # It has never been started, so its own rate is not in its journal yet.
            run_command(*train, "run=trunk", after_updates={_STOP_AFTER: _stop})
            run_command("fork", "trunk", "--to", "run", "train.lr=2e-3")
            shutil.rmtree("trunk")
        case "mix" | "masked":
            with _small_pieces():
                run_command(*train, after_updates={_STOP_AFTER: _stop})
        case _:
            run_command(*train, after_updates={_STOP_AFTER: _stop})
    if case == "mirror":
        shutil.rmtree("run")


@contextmanager
def _small_pieces() -> Iterator[None]:
    """Gives a tiny corpus several pieces and windows, as a real one has. plan.json keeps the sizes."""
    plan = module_in_release("lmstream.data.files.plan", "lmstream.corpus.plan")
    defaults = (300, 2, *plan.Plan.__init__.__defaults__[2:])
    with patch.object(plan.Plan.__init__, "__defaults__", defaults), patch.object(plan, "WINDOW_PIECES", 2):
        yield


def _stop(_: torch.optim.Optimizer) -> None:
    signal.raise_signal(signal.SIGTERM)


def _ask_live_run(commands: ExitStack, line: str) -> Callable[[Any], None]:
    """Returns an action that starts a command beside the run, and holds the step until its request is in."""

    def ask(_: torch.optim.Optimizer) -> None:
        command = commands.enter_context(subprocess.Popen([sys.executable, "-m", "lmstream", *line.split()]))
        while not any(Path("run/requests").glob("[0-9]*.json")):
            assert command.poll() is None, f"`{line}` left no request"
            time.sleep(0.05)
        time.sleep(2)  # the heartbeat looks for requests twice a second

    return ask


def _append_long_ago(path: Path, text: str) -> None:
    """A followed run takes only files that have come to rest."""
    with path.open("a") as file:
        file.write(text)
    os.utime(path, (0, 0))


def _break_weights(optimizer: torch.optim.Optimizer) -> None:
    optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)


def _overflow_once(optimizer: torch.optim.Optimizer) -> None:
    def overflow(gradient: torch.Tensor) -> torch.Tensor:
        hook.remove()
        return gradient * torch.inf

    hook = optimizer.param_groups[0]["params"][0].register_hook(overflow)


def _copy_live_run(_: torch.optim.Optimizer) -> None:
    while not Path("run/checkpoints/step-00000004").exists():  # it is written in the background
        time.sleep(0.01)
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".*"))


def run_command(*arguments: str, after_updates: dict[int, Callable[[Any], None]] | None = None) -> str:
    """Runs a command line in this process, and returns its standard output."""
    updates, actions, output = count(1), after_updates or {}, io.BytesIO()
    stdout = io.TextIOWrapper(output, "utf-8", write_through=True)  # `predict` needs an encoding

    def after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if action := actions.get(next(updates)):
            action(optimizer)

    with ExitStack() as stack:
        stack.enter_context(register_optimizer_step_post_hook(after_update))
        stack.enter_context(patch.object(sys, "argv", ["lmstream", *arguments]))
        stack.enter_context(redirect_stdout(stdout))
        try:
            import_module("lmstream.cli.app").main()
        except SystemExit as leaving:
            assert leaving.code == 0, f"{arguments} failed:\n{output.getvalue().decode()}"
    return output.getvalue().decode()
