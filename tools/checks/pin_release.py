"""Makes the fixtures of tests/release/: what the released commit writes, and how it goes on from there.

    python -m tools.checks.pin_release

It takes the commit's code with `git archive`, and starts itself again inside that copy. So `lmstream` and
`tools.tiny` below are the release's, whatever is checked out.
"""

import argparse
import getpass
import gzip
import io
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import lmstream
from tools import tiny, tiny_tasks
from tools.checks.public_interface import describe_interface, field_names

RELEASE = "841ddd7"
REPOSITORY = Path(__file__).resolve().parents[2]
FIXTURES = REPOSITORY / "tests/release/fixtures"

_SHAPE: dict[str, Any] = {"hidden_size": 8, "max_position_embeddings": 64}
# The rate is high, so that lost state shows in the next losses. Dropout masks differ between builds of torch.
_COMMON = (
    "run=run model.name=../models/gpt2 model.dropout=0 data.train=corpus data.block_size=16 train.device=cpu"
    " train.precision=fp32 train.steps=12 train.batch_size=4 train.lr=2e-2 train.warmup_steps=2 log.every=1"
    " eval.every=6 eval.blocks=4 checkpoint.keep=1 sample.tokens=2"
)
_BERT, _LLAMA = "model.name=../models/bert data.block_size=24", "model.name=../models/llama"
# Each case is a folder with a corpus and a run. The corpora are small, so an epoch ends after the resume.
CASES = {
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
}
_JSON_OUTPUTS = [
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
]
_EXPORTS = [
    ("finished", "--best --dtype bf16"),
    ("causal-fp16", ""),
    ("masked", "--dtype fp16"),
    ("lora", "--dtype fp32"),
    ("classify", ""),
    ("qa", ""),
]
_STOP_AFTER = 5  # optimizer updates
_COMPARED = ("kind", "step", "batch", "tokens", "epoch", "skipped", "loss_scale", "lr", "loss", "grad_norm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=FIXTURES)
    parser.add_argument("--within", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.within:
        return write_fixtures(arguments.within, arguments.to)
    # Not in TMPDIR, which may name the user: runs store this path.
    with tempfile.TemporaryDirectory(prefix="lmstream-release-", dir="/tmp") as folder:
        code = Path(folder, "code")
        with tarfile.open(
            fileobj=io.BytesIO(subprocess.check_output(["git", "archive", RELEASE], cwd=REPOSITORY))
        ) as archive:
            archive.extractall(code, filter="data")
        shutil.copytree(REPOSITORY / "tools/checks", code / "tools/checks")
        environment = {
            "PYTHONPATH": str(code),
            "XDG_CACHE_HOME": f"{folder}/cache",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
        }
        command = ["-m", "tools.checks.pin_release", "--within", folder, "--to", str(arguments.to.resolve())]
        subprocess.run([sys.executable, *command], cwd=code, env=os.environ | environment, check=True)
    return None


def dropout_mask() -> list[int]:
    """Tells whether another machine's torch draws the masks that this one does."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.nn.functional.dropout(torch.ones(32), 0.5).bool().int().tolist()


def weight_norms(model: Path) -> dict[str, float]:
    return {
        name: each.double().norm().item() for name, each in load_file(model / "model.safetensors").items()
    }


def write_fixtures(folder: Path, to: Path) -> None:
    assert Path(lmstream.__file__).is_relative_to(folder), "another lmstream than the release was imported"
    live, kept = folder / "live", folder / "kept"
    _write_models(live / "models")
    with (
        patch.object(socket, "gethostname", lambda: "host"),
        patch.object(getpass, "getuser", lambda: "user"),
    ):
        for case in CASES:
            (live / case).mkdir()
            with chdir(live / case):
                _make_case(case)
        shutil.copytree(live, kept)

        @contextmanager
        def in_fresh(case: str) -> Iterator[None]:
            shutil.rmtree(live / case)
            with chdir(shutil.copytree(kept / case, live / case)):
                yield

        pinned: dict[str, Any] = {"commit": RELEASE, "made_in": str(live), "dropout_mask": dropout_mask()}
        pinned |= {"cases": {}, "outputs": [], "exports": []}
        for case in CASES:
            with in_fresh(case):
                pinned["cases"][case] = _go_on(case)
        for case, line in _JSON_OUTPUTS:
            with in_fresh(case):
                pinned["outputs"].append({"case": case, **_output_fields(case, line)})
        for case, flags in _EXPORTS:
            with in_fresh(case):
                pinned["exports"].append({"case": case, **_export(flags)})
    to.mkdir(parents=True, exist_ok=True)
    _write_archive(kept, to / "written.tar.xz")
    (to / "expected.json").write_text(_as_json(pinned, depth=4) + "\n")
    (to / "interface.json").write_text(_as_json(describe_interface(), depth=1) + "\n")


def _write_models(folder: Path) -> None:
    tiny.write_model(folder / "gpt2", **_SHAPE)
    tiny_tasks.write_bert(folder / "bert", intermediate_size=16, num_hidden_layers=1, **_SHAPE)
    tiny_tasks.write_chat_model(folder / "llama", intermediate_size=16, num_hidden_layers=1, **_SHAPE)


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
    words = 300 if case == "masked" else 110
    for seed, name in enumerate(["a.txt", "b.txt"]):
        Path("corpus", name).write_text(tiny.prose(words, seed))
    if case == "mix":
        lines = tiny_tasks.as_lines({"text": tiny.prose(6, seed, tiny.CYRILLIC)} for seed in range(14))
        Path("russian.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
        Path("latin.txt").write_text(tiny.prose(30, 20))
        Path("cyrillic.txt").write_text(tiny.prose(30, 20, tiny.CYRILLIC))


def _settings(case: str) -> list[str]:
    pairs = (each.split("=") for each in shlex.split(f"{_COMMON} {CASES[case]}"))
    return [f"{key}={value}" for key, value in dict(pairs).items()]


def _make_case(case: str) -> None:
    """Leaves the current directory as the tests will find it."""
    train = ["train", *_settings(case)]
    _write_corpus(case)
    if case in ("shards", "on-shards"):
        for part in ("1/2", "2/2"):
            with _small_pieces():
                _run("prepare", *_settings(case), "data.train=corpus", "--to", "shards", "--part", part)
        shutil.rmtree("corpus")
    match case:
        case "shards":
            pass
        case "finished":
            _run(*train)
        case "rollback":
            # Back to step 4, and stopped at step 5: the batches to pass over still lie ahead.
            _run(*train, after_updates={7: _break_weights, 8: _stop})
            assert [lmstream.status("run")[field] for field in ("rollbacks", "step")] == [1, 5]
        case "causal-fp16":
            # An overflow moves the loss scale from its first value, so that losing it shows.
            _run(*train, after_updates={2: _overflow_once, 4: _stop})
        case "replan":
            _run(*train, after_updates={3: _stop})
            Path("corpus/0.txt").write_text(tiny.prose(40, 2))
            _run("resume", "run", "--replan", "train.lr=1e-2", after_updates={2: _stop})
        case "killed":
            # A copy of a live run is what a kill leaves: its metrics are ahead of its checkpoint.
            _run(*train, after_updates={6: _copy_live_run})
            shutil.rmtree("run")
            Path("copy").rename("run")
        case "mix" | "masked":
            with _small_pieces():
                _run(*train, after_updates={_STOP_AFTER: _stop})
        case _:
            _run(*train, after_updates={_STOP_AFTER: _stop})
    if case == "mirror":
        shutil.rmtree("run")


def _small_pieces() -> Any:
    """Gives a tiny corpus several pieces and windows, as a real one has. plan.json keeps the sizes."""
    return patch.object(import_module("lmstream.corpus.plan").Plan.__init__, "__defaults__", (300, 2))


def _stop(_: torch.optim.Optimizer) -> None:
    signal.raise_signal(signal.SIGTERM)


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


def _run(*arguments: str, after_updates: dict[int, Callable[[Any], None]] | None = None) -> str:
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


def _go_on(case: str) -> dict[str, Any]:
    steps = [int(path.name.removeprefix("step-")) for path in Path().glob("*/checkpoints/step-*")]
    command, step = ["train", *_settings(case)], max(steps, default=0)
    _run(*command)
    records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    if case == "causal-fp16":
        assert records[step]["loss_scale"] < 2**16, "a lost loss scale would not show"
    return {
        "command": command,
        "step": step,
        "records": [{key: each[key] for key in _COMPARED if key in each} for each in records],
        "fields": {
            kind: " ".join(
                field_names([each for each in records if each["kind"] == kind and each["step"] > step])
            )
            for kind in ("train", "eval")
        },
    }


def _output_fields(case: str, line: str) -> dict[str, Any]:
    command = [each for word in line.split() for each in (_settings(case) if word == "SETTINGS" else [word])]
    output = _run(*command)
    documents = [output] if "--json" in command else output.splitlines()
    return {"command": " ".join(command), "fields": " ".join(field_names(list(map(json.loads, documents))))}


def _export(flags: str) -> dict[str, Any]:
    command = f"export run --to exported {flags}".strip()
    _run(*command.split())
    files = " ".join(sorted(os.listdir("exported")))
    return {"command": command, "files": files, "norms": weight_norms(Path("exported"))}


def _write_archive(folder: Path, to: Path) -> None:
    names = [socket.gethostname(), str(Path.home()), sys.prefix]
    private = re.compile("|".join(rf"(?<!\w){re.escape(name)}\b" for name in names))
    # Sorted by name, so that the copies of a tokenizer lie together and compress to one.
    files = sorted((path for path in folder.rglob("*") if path.is_file()), key=lambda path: (path.name, path))
    with tarfile.open(to, "w:xz", preset=9) as archive:
        for path in files:
            member, content = tarfile.TarInfo(path.relative_to(folder).as_posix()), path.read_bytes()
            text = "" if b"\0" in content else content.decode(errors="replace")
            assert not private.search(f"{member.name} {text}"), f"{member.name} names this machine"
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _as_json(value: Any, depth: int, indent: str = "") -> str:
    """What lies deeper than `depth` stays on one line, so that a record or a fact is one line of a diff."""
    if not (depth and isinstance(value, dict | list) and value):
        return json.dumps(value)
    inner = indent + " "
    if isinstance(value, dict):
        rows = [
            f"{inner}{json.dumps(key)}: {_as_json(each, depth - 1, inner)}" for key, each in value.items()
        ]
        return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
    if not isinstance(value[0], dict):
        return json.dumps(value)
    return "[\n" + ",\n".join(inner + _as_json(each, depth - 1, inner) for each in value) + f"\n{indent}]"


if __name__ == "__main__":
    main()
