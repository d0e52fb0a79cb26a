"""The first part: every task and family trains on the device as it does on a CPU, and survives faults."""

import json
import re
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors import safe_open

import lmstream
from lmstream.base.run_directory import RunDirectory
from lmstream.cli.commands.export import ExportOptions, export
from lmstream.run.checkpoint_store import MANIFEST, CheckpointStore
from lmstream.run.console import Console
from lmstream.run.journal import Journal
from lmstream.training.checkpoint.contents import PROBE
from tools import tiny, tiny_tasks
from tools.checks.gpu.check import Check, Trial, expect
from tools.checks.gpu.child import SkippedError
from tools.checks.gpu.models import HYBRID, TINY_LLAMA, write_family
from tools.checks.gpu.packing import packed_attention
from tools.checks.gpu.runs import (
    ON_CPU,
    column,
    expect_alike,
    model_folder,
    shrinkings,
    train,
    train_until_killed,
    warnings_of,
    write_corpus,
)
from tools.tiny_published import PUBLISHED, quantize_to_fp8, write_published

WriteModel = Callable[[Path], Path]

_ROOM = 500 * 10**6
_LORA = "lora.rank=4"
_NO_EXTRAS = ("eval.retain=off", "sample.every=off")
_QUANTIZED_PARTS = re.compile(r"_(blocks|scales|scale_inv)$")


def whole_run(trial: Trial, write: WriteModel, task: str, settings: tuple[str, ...] = ()) -> str:
    """A run is killed, resumes and exports. Its reference is one on the CPU that nothing interrupts."""
    model = trial.in_child(partial(write, model_folder(trial)))
    recipe = [f"model.name={model}", *write_corpus(trial, task), "model.dropout=0", "train.steps=8"]
    recipe += [f"train.precision={trial.machine.half}", *settings]
    with trial.timing("train until the kill"):
        train_until_killed(trial, "run", 5, *recipe, "checkpoint.every=2")
    killed = time.time()
    with trial.timing("resume and export"):
        run = train(trial, "run", *recipe, "checkpoint.every=2")
    trial.record("warnings", warnings := warnings_of(run))
    expect(column(run, "time")[0] < killed, "the run began again, and did not resume")
    # A run goes on without these, so their failures would pass unseen.
    expect(run.samples.exists(), f"it wrote no sample: {warnings}")
    expect(task not in ("causal", "chat") or run.retain_set.exists(), f"it has no retain set: {warnings}")
    expect((CheckpointStore(run.checkpoints).path(8) / PROBE).exists(), "it saved no logits for the export")
    if task in ("causal", "chat"):
        _expect_same_form(run.model, model)
    if _LORA in settings:
        export(run, ExportOptions(str(trial.folder / "adapter"), form="adapter"), Console(sys.stdout))
    reference = train(trial, "cpu", *recipe, *ON_CPU, *_NO_EXTRAS)
    worst = expect_alike(trial, run, reference, 0.03, norm_tolerance=0.05)
    return f"killed, resumed and exported, with the CPU's losses to {worst:.4f}"


def _expect_same_form(exported: Path, base: Path) -> None:
    classes = [
        json.loads((each / "config.json").read_bytes()).get("architectures") for each in (exported, base)
    ]
    expect(classes[1] in (classes[0], None), f"the export is a {classes[0]}, and its base a {classes[1]}")
    different = sorted(_tensor_names(exported) ^ _tensor_names(base))
    expect(not different, f"only one of the export and its base has {different}")


def _tensor_names(folder: Path) -> set[str]:
    names = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as stored:
            names |= {_QUANTIZED_PARTS.sub("", name) for name in stored.keys()}  # noqa: SIM118
    return names


def _write_fp8(folder: Path) -> Path:
    return quantize_to_fp8(write_published(folder, "qwen3_moe"))


def precisions(trial: Trial) -> str:
    kinds = list(dict.fromkeys(["fp32", "fp16", trial.machine.half]))
    writers: dict[str, WriteModel] = {"gpt2": tiny.write_model, "llama": TINY_LLAMA.write}
    for family, write in writers.items():
        recipe = [f"model.name={write(trial.folder / family)}", *write_corpus(trial), "model.dropout=0"]
        losses = {
            each: column(
                train(trial, f"{family}-{each}", *recipe, f"train.precision={each}", "train.steps=20"), "loss"
            )
            for each in kinds
        }
        ends = {kind: each[-1] for kind, each in losses.items()}
        trial.record(family, ends)
        start = losses["fp32"][0]
        expect(max(ends.values()) < start - 0.3, f"{family} did not learn from {start}: {ends}")
        expect(max(ends.values()) - min(ends.values()) < 0.1, f"{family}'s precisions differ: {ends}")
    return f"GPT-2 and Llama learn alike in {', '.join(kinds)}"


def overflow(trial: Trial) -> str:
    recipe = [f"model.name={tiny.write_model(model_folder(trial))}", *write_corpus(trial), "model.dropout=0"]
    recipe += ["train.precision=fp16", "train.steps=12", "train.batch_size=1", "data.block_size=2"]
    run = train(trial, "run", *recipe)
    skipped = column(run, "skipped")
    scales = column(run, "loss_scale")
    expect(skipped[0] and scales[1] == scales[0] / 2, f"the first step should overflow: {scales}")
    expect(not all(skipped), "every step was skipped")
    return f"{sum(skipped)} of {len(skipped)} steps skipped; the scale fell to {scales[-1]:g}"


def kills(trial: Trial) -> str:
    """With dropout, a loss scale and an uneven micro-batch, all of which a resume must repeat."""
    model = trial.in_child(partial(tiny.write_model, model_folder(trial)))
    recipe = [f"model.name={model}", *write_corpus(trial), "train.steps=20", "train.micro_batch=3"]
    recipe += ["train.precision=fp16", "train.deterministic=true", "checkpoint.every=3", "eval.every=10"]
    _expect_exact_resume(trial, recipe, kill_at=(7, 14))
    return "2 kills, and the same weights, bit for bit"


def offloaded(trial: Trial, what: str) -> str:
    """The blocks are long enough for tiles, and a step sums several micro-batches."""
    if not trial.machine.is_gpu:
        raise SkippedError("it needs a GPU")
    model = trial.in_child(partial(TINY_LLAMA.write, model_folder(trial)))
    recipe = [
        f"model.name={model}",
        *write_corpus(trial),
        "data.block_size=256",
        "train.steps=6",
        *_NO_EXTRAS,
    ]
    recipe += ["train.batch_size=3", "train.micro_batch=2", "train.deterministic=true", "checkpoint.every=2"]
    run = _expect_exact_resume(trial, [*recipe, f"train.offload=[{what}]"], kill_at=(5,))
    worst = expect_alike(trial, run, train(trial, "plain", *recipe), 0.01)
    return f"the losses of a plain run to {worst:.4f}, and the same weights after a kill"


def _expect_exact_resume(trial: Trial, recipe: list[str], kill_at: tuple[int, ...]) -> RunDirectory:
    for step in kill_at:
        train_until_killed(trial, "killed", step, *recipe)
    last_kill = time.time()
    killed, calm = (train(trial, name, *recipe) for name in ("killed", "calm"))
    expect(column(killed, "time")[0] < last_kill, "the run began again, and did not resume")
    for name in ("batch", "loss"):
        expect(column(killed, name) == column(calm, name), f"{column(killed, name)} != {column(calm, name)}")
    weights = [(each.model / "model.safetensors").read_bytes() for each in (killed, calm)]
    expect(weights[0] == weights[1], "the weights differ")
    return killed


def saves(trial: Trial) -> str:
    shape = TINY_LLAMA.changed(hidden_size=1024, intermediate_size=8192).sized_for(trial.machine)
    recipe = [f"model.name={shape.write(model_folder(trial))}", *write_corpus(trial), "train.steps=6"]
    recipe += ["checkpoint.every=2", "train.deterministic=true", "eval.every=off"]
    runs = [
        train(trial, f"run-{each}", *recipe, f"checkpoint.background={each}") for each in ("true", "false")
    ]
    for step in (2, 4):
        one, other = ((CheckpointStore(run.checkpoints).path(step) / MANIFEST).read_text() for run in runs)
        expect(one == other, f"the checkpoints of step {step} differ")
    return "a save in the background holds what a blocking one does, bit for bit"


def compiled(trial: Trial, task: str, settings: tuple[str, ...] = ()) -> str:
    # A vocabulary of an odd size goes through the fused softmax.
    model = TINY_LLAMA.changed(vocab_size=1001).write(model_folder(trial))
    recipe = [f"model.name={model}", *write_corpus(trial, task), "train.steps=6", "train.micro_batch=4"]
    recipe += ["eval.every=off", "sample.every=off", *settings]
    plain = train(trial, "plain", *recipe, "train.compile=false", "train.fast_path=false")
    run = train(trial, "compiled", *recipe, "train.compile=true")
    return f"compiled steps give the plain path's losses to {expect_alike(trial, run, plain, 0.02):.4f}"


def processes(trial: Trial) -> str:
    if trial.machine.is_gpu and trial.machine.devices < 2:
        raise SkippedError("it needs two GPUs")
    recipe = [f"model.name={TINY_LLAMA.write(model_folder(trial))}", *write_corpus(trial), "train.steps=8"]
    recipe += ["train.precision=fp32", "train.tf32=false"]
    strategies = ["ddp", *(["fsdp"] if torch.__version__ >= "2.13" else [])]
    alone = train(trial, "alone", *recipe)
    for each in strategies:
        run = train(trial, each, *recipe, "train.processes=2", f"train.parallel={each}")
        expect_alike(trial, run, alone, 1e-3)
    return f"two processes take the steps of one, under {' and '.join(strategies)}"


def memory(trial: Trial) -> str:
    recipe = [*_hungry(trial), "train.steps=2"]
    reference = train(trial, "reference", *recipe, "train.micro_batch=8")
    with _little_room(trial):
        run = train(trial, "run", *recipe, "train.micro_batch=64")
    expect(shrunk := shrinkings(run), "memory did not run out")
    expect_alike(trial, run, reference, 1e-4)
    return f"went on with {shrunk[-1]}, and the same losses"


def neighbour(trial: Trial) -> str:
    if not trial.machine.is_gpu:
        raise SkippedError("it needs a GPU")
    go, holding = trial.folder / "go", trial.folder / "holding"
    other = trial.start(partial(_hold_memory, go, holding))
    recipe = [*_hungry(trial), "train.schedule=constant", "train.warmup_steps=0"]
    reference = train(trial, "reference", *recipe, "train.steps=4", "train.micro_batch=8")
    torch.cuda.empty_cache()
    go.touch()
    while not holding.exists():
        other.process.join(0.05)
        if not other.process.is_alive():
            other.result()
    run = train(trial, "run", *recipe, "train.steps=2", "train.micro_batch=64")
    other.process.kill()
    other.process.join()
    lmstream.resume(run.path, ["train.steps=4"])
    expect(shrunk := shrinkings(run), "memory did not run out")
    expect(Journal(run).config.train.micro_batch == 64, f"it did not grow back: {Journal(run).text()}")
    expect_alike(trial, run, reference, 1e-3)
    return f"went on with {shrunk[-1]} beside another program, and grew back when that left"


def _hold_memory(go: Path, holding: Path) -> None:
    while not go.exists():
        time.sleep(0.05)
    _held = torch.empty(torch.cuda.mem_get_info()[0] - _ROOM, dtype=torch.uint8, device="cuda")
    holding.touch()
    signal.pause()


def _hungry(trial: Trial) -> list[str]:
    """A batch whose activations take well over `_ROOM`."""
    model = tiny.write_model(
        model_folder(trial), hidden_size=64, num_hidden_layers=8, max_position_embeddings=512
    )
    exact = [
        "train.precision=fp32",
        "train.tf32=false",
        "model.dropout=0",
        "eval.every=off",
        "sample.every=off",
    ]
    return [f"model.name={model}", *write_corpus(trial), "data.block_size=512", "train.batch_size=64", *exact]


@contextmanager
def _little_room(trial: Trial) -> Iterator[None]:
    """The allocator itself refuses what goes beyond it."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if trial.machine.is_gpu:
        torch.cuda.empty_cache()
        share = (torch.cuda.memory_reserved() + _ROOM) / torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(share)
    else:
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _ROOM, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def _run(name: str, write: WriteModel, task: str, *settings: str, seconds: float = Check.seconds) -> Check:
    return Check(name, partial(whole_run, write=write, task=task, settings=settings), seconds)


def _family(family: str, seconds: float = Check.seconds) -> list[Check]:
    write = partial(write_family, family=family)
    # Llama 4 cannot in blocks longer than its chunks, and in transformers 5.17 gpt-oss cannot at all.
    must_pack = family not in ("llama4", "gpt_oss")
    return [
        _run(f"{family}.full", write, "causal", seconds=seconds),
        _run(f"{family}.lora", write, "chat", _LORA, seconds=seconds),
        Check(f"{family}.packed", partial(packed_attention, write=write, must_pack=must_pack), seconds),
    ]


def _packed_wide_hybrid(trial: Trial) -> str:
    return packed_attention(trial, HYBRID.sized_for(trial.machine).write)


_HYBRIDS = [each for each in PUBLISHED if each.startswith("qwen3_5")]
_TUNING_SECONDS = 360  # flash-linear-attention compiles and times many versions of each kernel
_COMPILING_SECONDS = 240

# The slowest come early, so that the others run beside them.
CHECKS = [
    _run("causal", TINY_LLAMA.write, "causal"),
    _run("chat", TINY_LLAMA.write, "chat"),
    Check("packed", partial(packed_attention, write=TINY_LLAMA.write)),
    Check("hybrid.packed", _packed_wide_hybrid, _TUNING_SECONDS),
    *(check for family in _HYBRIDS for check in _family(family, _TUNING_SECONDS)),
    Check(
        "compiled", partial(compiled, task="causal", settings=("train.precision=fp16",)), _COMPILING_SECONDS
    ),
    Check("compiled.chat", partial(compiled, task="chat"), _COMPILING_SECONDS),
    Check(
        "compiled.lora",
        partial(compiled, task="causal", settings=(_LORA, "train.activation_checkpointing=true")),
        _COMPILING_SECONDS,
    ),
    _run("masked", tiny.write_encoder, "masked"),
    _run("classify", tiny_tasks.write_bert, "classify"),
    _run("qa", tiny_tasks.write_bert, "qa"),
    *(check for family in PUBLISHED if family not in _HYBRIDS for check in _family(family)),
    _run("nf4", TINY_LLAMA.write, "chat", _LORA, "lora.base=nf4"),
    _run("nf4.experts", partial(write_published, family="qwen3_moe"), "causal", _LORA, "lora.base=nf4"),
    _run("adamw8bit", TINY_LLAMA.write, "causal", "train.optimizer=adamw8bit"),
    _run("bf16_weights", TINY_LLAMA.write, "causal", "train.weights=bf16"),
    _run("fp8_checkpoint", _write_fp8, "causal", _LORA),
    Check("precisions", precisions),
    Check("overflow", overflow),
    Check("kills", kills),
    *(Check(f"offload.{what}", partial(offloaded, what=what)) for what in ("activations", "optimizer")),
    Check("saves", saves),
    Check("processes", processes),
    Check("memory", memory, 45, alone=True),
    Check("neighbour", neighbour, 45, alone=True),
]
