"""Real allocations that really fail."""

import gc
import subprocess
import sys
import threading
import traceback
import weakref
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch
import yaml

import lmstream
from lmstream.engine.device.device import Device
from lmstream.engine.device.host_memory import cgroup_limit
from lmstream.engine.engine import Engine
from lmstream.engine.tasks.causal import causal_task
from tests.kit import OWN_MOUNTS, STEADY, can_run, checkpoint_steps, column, journal, room_for, same_weights
from tools import tiny

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")

QUIET = ["sample.every=off", "model.dropout=0", *STEADY]


def shrinkings(run):
    return [(entry["step"], entry["settings"]) for entry in journal(run) if entry["kind"] == "out of memory"]


@pytest.fixture
def wide(bench):
    """Its logits take 41 MB for a block of 128."""
    base = tiny.write_model(
        bench.folder / "base", vocab_size=80_000, hidden_size=8, max_position_embeddings=2048
    )
    return [f"model.name={base}", "data.block_size=128", "train.fast_path=false", *QUIET]


def test_the_same_batch_is_done_again_in_smaller_parts_and_the_run_remembers(bench, wide):
    recipe = [*wide, "train.micro_batch=8", "eval.every=off"]
    whole = bench.train(*recipe, "train.steps=3", "train.fast_path=true", "run=runs/whole")
    run = bench.train(*recipe, "train.steps=1")
    with room_for(400):
        lmstream.resume(run, ["train.steps=2"])
    assert shrinkings(run)[0] == (1, {"train.micro_batch": 4})
    remembered = shrinkings(run)[-1][1]["train.micro_batch"]
    bench.train(*recipe, "train.steps=3")
    assert yaml.safe_load((run / "config.yaml").read_text())["train"]["micro_batch"] == remembered
    assert (column(run, "batch"), column(run, "lr")) == (column(whole, "batch"), column(whole, "lr"))
    assert column(run, "loss") == pytest.approx(column(whole, "loss"), abs=1e-4)


def test_memory_for_adafactors_update_runs_out_while_the_step_can_still_be_redone(bench, monkeypatch):
    new_empty, refusals = torch.Tensor.new_empty, [10**15]

    def too_much_once(self, *shape, **options):
        is_for_the_update = shape == (4 * 2 * tiny.VOCABULARY * 32,) and refusals
        return new_empty(self, *([refusals.pop()] if is_for_the_update else shape), **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", too_much_once)
    run = bench.train(*QUIET, "train.optimizer=adafactor", "train.micro_batch=8", "train.steps=1")
    assert (shrinkings(run), column(run, "step")) == ([(0, {"train.micro_batch": 4})], [1])


def test_evaluation_shrinks_too(bench, wide):
    recipe = [
        *wide,
        f"data.eval={bench.write('valid.txt', tiny.prose(3000, seed=1))}",
        "eval.blocks=16",
        "eval.micro_batch=16",
        "train.batch_size=1",
        "train.steps=1",
    ]
    whole = bench.train(*recipe, "run=runs/whole")
    with room_for(400):
        run = bench.train(*recipe)
        alone = bench.cli("eval", whole, "--json").json
    assert shrinkings(run)[0] == (0, {"eval.micro_batch": 8})
    assert column(run, "loss", "eval") == pytest.approx(column(whole, "loss", "eval"), abs=1e-5)
    assert alone["loss"] == pytest.approx(column(whole, "loss", "eval")[-1], abs=1e-5)


@pytest.mark.long
def test_at_one_block_activations_are_checkpointed_with_the_same_result(bench):
    shape = {
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "hidden_size": 16,
        "max_position_embeddings": 1024,
    }
    base = tiny.write_model(bench.folder / "base", **shape)
    recipe = [
        f"model.name={base}",
        "train.batch_size=1",
        "train.steps=1",
        "data.block_size=1024",
        "sample.every=off",
    ]
    whole = bench.train(*recipe, "run=runs/whole")
    with room_for(500):
        run = bench.train(*recipe)
    assert shrinkings(run) == [(0, {"train.activation_checkpointing": True})]
    assert same_weights(run / "model", whole / "model")


def test_when_nothing_helps_it_stops_and_says_what_would_fit(bench, wide):
    recipe = [*wide, "data.block_size=2048", "train.steps=1", "train.batch_size=1"]
    with room_for(400):
        refusal = bench.cli("train", *bench.settings(*recipe))
        refusal.refused("out of memory", "would fit")
        advice = next(word for word in refusal.err.split() if word.startswith("data.block_size="))
        assert checkpoint_steps(bench.train(*recipe, advice, "run=runs/smaller", "eval.every=off")) == [1]


@pytest.mark.skipif(not can_run(*OWN_MOUNTS, "true"), reason="needs a mount namespace")
@pytest.mark.long
def test_in_a_cgroup_auto_fits_its_limit_and_a_larger_choice_shrinks_before_the_kernel_kills(bench, wide):
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        bench.write(f"cgroup/{name}", str(900 * 2**20))
    limited = [*OWN_MOUNTS, "sh", "-c", 'mount --bind cgroup /sys/fs/cgroup && exec "$@"', "sh"]
    recipe = bench.settings(*wide, "train.steps=1", "eval.every=off")
    assert bench.spawn("train", *recipe, prefix=limited).wait() == 0, bench.output()
    assert (journal(bench.run)[0]["settings"]["train.micro_batch"] < 8, shrinkings(bench.run)) == (True, [])
    assert bench.spawn("resume", "train.steps=2", "train.micro_batch=8", prefix=limited).wait() == 0, (
        bench.output()
    )
    assert shrinkings(bench.run)[0] == (1, {"train.micro_batch": 4})


def test_the_lowest_limit_on_the_way_up_counts(bench):
    membership = bench.write("membership", "4:cpu,cpuacct:/x\n0::/system.slice/job.service\n")
    assert cgroup_limit(membership, bench.folder / "fs") is None
    bench.write("fs/system.slice/job.service/memory.max", "max\n")
    bench.write("fs/system.slice/memory.max", "5000\n")
    bench.write("fs/memory.max", "9000\n")
    assert cgroup_limit(membership, bench.folder / "fs") == 5000


FREE_ALL_BUT_THE_LAST = """
import psutil, resource
from lmstream.engine.device.host_memory import host_memory_limit
resource.setrlimit(resource.RLIMIT_DATA, (500 * 10**6, resource.RLIM_INFINITY))
bytearray(16 * 10**6)  # once this is freed, glibc takes smaller blocks from its heap
with host_memory_limit():
    last = [bytearray(8 * 10**6) for _ in range(30)][-1]
print(psutil.Process().memory_info().data)
"""


def test_under_a_users_limit_what_training_freed_no_longer_counts():
    assert int(subprocess.check_output([sys.executable, "-c", FREE_ALL_BUT_THE_LAST])) < 100 * 10**6


def test_a_failed_backward_pass_can_be_freed_while_the_parallel_strategy_recovers(spec):
    """FSDP clears the error's frames, and then needs memory to finish the step's collectives."""
    task = causal_task(spec, 16, "reject")
    engine, saved, alive = Engine.of(task.objective.load(), task, Device.choose("cpu", "fp32")), [], []

    def fail(_):
        raise torch.OutOfMemoryError

    def note(_module, _inputs, hidden):
        saved.append(weakref.ref(hidden.grad_fn.metadata.setdefault("probe", threading.Event())))
        hidden.register_hook(fail)

    @contextmanager
    def recovering(_layout):
        with pytest.raises(torch.OutOfMemoryError) as failure:
            yield
        traceback.clear_frames(failure.tb)
        gc.collect()
        alive.extend(each for each in saved if each())

    engine.model.transformer.ln_f.register_forward_hook(note)
    engine.parallel.syncing_gradients = recovering
    engine.forward_backward({"tokens": np.ones((2, 16), int)}, 2, 1, lambda _: 0, lambda _: None)
    assert (len(saved), alive) == (1, [])
