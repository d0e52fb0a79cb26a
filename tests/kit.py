"""What the tests share: a folder with a corpus and a tiny model, and ways to run lmstream in it."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from safetensors.torch import load_file, save_file

import lmstream
from lmstream.base.progress import no_progress
from lmstream.cli.app import main
from lmstream.data.builder import ShardBuilder
from lmstream.data.cache import ShardCache
from lmstream.data.files.listing import list_corpus
from lmstream.data.files.plan import Plan
from lmstream.data.formats.reader import PieceReader
from lmstream.data.loader import DataLoader
from lmstream.data.source import SourceStream
from lmstream.data.texts.records import ReadOptions
from tests.forked import Forked, Job, command_line, with_patches
from tools import tiny

LMSTREAM = [sys.executable, "-m", "lmstream"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# In a recipe for `on_processes`, what befalls the second process.
SHORT_OF_MEMORY, STOPPED_IN_A_SAMPLE = "400 MB to spare", "SIGTERM in a sample"
OTHER_MAKE, OTHER_DRAWS = "another make of processor", "its samples end at once"
STEADY = ["train.schedule=constant", "train.warmup_steps=0"]  # the length then changes no step
NOTIFY = "notify.command=cat >> alerts.jsonl"
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]
ENDLESS = "train.steps=1000000"
OPEN_ENDED = ["train.schedule=wsd", "train.epochs=inf", "train.warmup_steps=0"]
_CORPUS = tiny.prose(3000)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        assert self.code == 2, self.out + self.err
        assert "Traceback" not in self.err
        message = self.err[self.err.index("error: ") :]
        assert len(message.splitlines()) >= 2, "a cause and a remedy"
        for word in words:
            assert word in message


class Patches:
    """Attributes that a test replaces both in its own process and in those that it forks afterwards."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self._values = monkeypatch, {}

    def set(self, dotted_name, value):
        self._monkeypatch.setattr(dotted_name, value)
        self._values[dotted_name] = value

    def around(self, function):
        return partial(with_patches, self._values, function)


class Bench:
    def __init__(self, folder, model, patches, monkeypatch, capsys):
        self.folder, self.model, self.processes = folder, model, []
        self.patches = patches
        self._monkeypatch, self._capsys = monkeypatch, capsys
        self.corpus = self.write("corpus/a.txt", _CORPUS).parent
        self.run = folder / "runs" / "one"

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def settings(self, *overrides):
        return [
            f"run={self.run}",
            f"model.name={self.model}",
            f"data.train={self.corpus}",
            "data.block_size=32",
            "train.precision=fp32",
            "train.device=cpu",
            "train.lr=1e-3",
            "sample.tokens=4",
            "log.every=1",
            "eval.retain=off",  # it has tests of its own, and would slow down every other
            *overrides,
        ]

    def train(self, *overrides):
        """In this process; returns the run directory."""
        return Path(lmstream.train(lmstream.load_config(None, self.settings(*overrides)))["run"])

    def cli(self, *arguments):
        """The command line, in this process: an uncaught error fails the test with its traceback."""
        self._capsys.readouterr()
        self._monkeypatch.setattr(sys, "argv", ["lmstream", *map(str, arguments)])
        numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
        handlers = {number: signal.getsignal(number) for number in numbers}
        try:
            main()
        except SystemExit as leaving:
            return Outcome(leaving.code, *self._capsys.readouterr())
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        raise AssertionError("main() always exits")

    def spawn(self, *arguments, prefix=(), **options):
        with (self.folder / "output.txt").open("ab") as output:
            options = {"stdout": output, "stderr": output} | options
            self.processes.append(subprocess.Popen([*prefix, *LMSTREAM, *map(str, arguments)], **options))
        return self.processes[-1]

    def fork(self, *arguments, **options):
        """As `spawn`, for tests that are not about Python's start or exit: it saves seconds."""
        return self.start(partial(command_line, *arguments), **options)

    def start(self, function, output=None, **options):
        """Calls a function from the top of a module in a forked process."""
        patched = self.patches.around(function)
        self.processes.append(Forked(patched, output or self.folder / "output.txt", **options))
        return self.processes[-1]

    def fork_job(self, count, *arguments):
        """The command line in so many processes, for tests that are not about the launcher."""
        return self._start_job(count, partial(command_line, *arguments))

    def on_processes(self, count, *recipes):
        """Trains each recipe in turn in one set of processes. Returns their exit codes."""
        from tests.recipes import train_each

        train = partial(train_each, [self.settings(*recipe) for recipe in recipes])
        assert self._start_job(count, train).wait(600) == 0, self.output()[-5000:]
        codes = [json.loads((self.folder / f"codes-{rank}.json").read_text()) for rank in range(count)]
        assert codes == [codes[0]] * count
        return codes[0]

    def _start_job(self, count, function):
        # This process holds the store and sets the variables, as torchrun does.
        store = torch.distributed.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        job = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(count)}
        job |= {"LOCAL_WORLD_SIZE": str(count), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        ranks = [
            self.start(function, env=os.environ | job | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
            for rank in range(count)
        ]
        return Job(ranks, store)

    def output(self):
        return (self.folder / "output.txt").read_bytes().decode()

    def wait_for(self, condition, process):
        deadline = time.monotonic() + 300
        while True:
            began = time.thread_time()
            if condition():
                return
            assert process.poll() is None or condition(), self.output()[-3000:]
            assert time.monotonic() < deadline, self.output()[-3000:]
            time.sleep(0.005 + 10 * (time.thread_time() - began))  # looking must leave the cores to the runs


def records(run, kind="train"):
    path = run / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def column(run, name, kind="train"):
    return [record[name] for record in records(run, kind)]


def last_step(run):
    return max(column(run, "step"), default=0)


def checkpoint_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step-*"))


def stored_status(run):
    path = run / "status.json"
    return json.loads(path.read_text()) if path.exists() else {}


def journal(run):
    return [json.loads(line) for line in (run / "journal.jsonl").read_text().splitlines()]


def stored_tensors(folder):
    return {
        name: each for path in folder.glob("model*.safetensors") for name, each in load_file(path).items()
    }


def same_weights(one, other):
    first, second = stored_tensors(one), stored_tensors(other)
    assert first, f"{one} has no weights"
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def alerts(folder):
    """What NOTIFY has been told."""
    path = folder / "alerts.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def edit_weights(folder, edit):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def can_run(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def builder_for(corpus, task, cache, limit=10**9, **plan):
    listing = list_corpus("data.train", str(corpus))
    shards = ShardCache(str(cache), limit)
    return ShardBuilder(
        "corpus", Plan(listing.files, **plan), listing.root, ReadOptions(), task, shards, no_progress
    )


def stream_of(builder, seed=0, held_out=None):
    source = SourceStream(builder, seed, lambda piece, _: (held_out or {}).get(piece, ()), max_bad_fraction=0)
    return DataLoader({"corpus": source}, [1])


def read_all(folder, piece_bytes=1 << 20, shuffle=False, **reading):
    """The records of a corpus in its order, whichever order its pieces are read in."""
    listing = list_corpus("data.train", str(folder))
    plan = Plan(listing.files, piece_bytes)
    reader, order = (
        PieceReader(listing.root, ReadOptions(**reading), piece_bytes, no_progress),
        list(range(len(plan))),
    )
    if shuffle:
        random.Random(0).shuffle(order)
    pieces = {index: reader.records(plan.piece(index)) for index in order}
    return [record for index in sorted(pieces) for record in pieces[index]]


def _do_nothing(*_):
    pass


NO_EXPORT = "lmstream.training.scored_export.ScoredExport.write", _do_nothing


def without_export():
    """Runs in this process write no model/, which is a fifth of a tiny run's time."""
    return patch(*NO_EXPORT)


@contextmanager
def room_for(megabytes):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (psutil.Process().memory_info().data + megabytes * 10**6, before[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
