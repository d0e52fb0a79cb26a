"""The third part: offloading takes the memory that is forecast, and an 8B model fits the configs' cards."""

import shutil
from functools import partial
from pathlib import Path

import torch

import lmstream
from lmstream.base.run_directory import RunDirectory
from lmstream.engine.planning.forecast import Forecaster
from lmstream.engine.planning.skeleton import Skeletons
from lmstream.engine.planning.target import Target
from lmstream.run.journal import Journal
from lmstream.run.records import Record
from lmstream.training.hooks.callbacks import Training
from tools.checks.gpu.check import Check, Trial, expect
from tools.checks.gpu.child import SkippedError
from tools.checks.gpu.models import LLAMA_1B, LLAMA_8B
from tools.checks.gpu.runs import (
    column,
    model_folder,
    settings_of,
    shrinkings,
    train_until_killed,
    warnings_of,
    write_corpus,
)

_CONFIGS = Path(__file__).parents[3] / "configs"
_CONTEXT_BYTES = 750 * 10**6  # what CUDA itself takes of a card
_FIRST_STOP, _SECOND_STOP = 3, 5
_OFFLOADED_STEPS, _MOST_FORECAST_ERROR = 3, 0.15


def forecast(trial: Trial, block_size: int, settings: tuple[str, ...]) -> str:
    """A kill ends the run, as its checkpoint would take longer than its steps."""
    machine = trial.machine
    if not machine.is_gpu:
        raise SkippedError("it needs a GPU")
    shape = LLAMA_1B.sized_for(machine).changed(max_position_embeddings=block_size)
    model = trial.in_child(partial(shape.write, model_folder(trial), machine.device))
    recipe = [f"model.name={model}", *write_corpus(trial), *settings, "train.lr=1e-4", "train.steps=100"]
    recipe += [f"data.block_size={512 if machine.small else block_size}", "data.isolate_texts=true"]
    recipe += ["train.batch_size=2", "train.micro_batch=1", "train.compile=false"]
    recipe += ["eval.blocks=0", "eval.retain=off", "sample.every=off"]
    on_record = partial(_record_step_alone if machine.small else _record_step, trial)
    train_until_killed(trial, "run", _OFFLOADED_STEPS, *recipe, callbacks=[on_record])
    run = RunDirectory.at(trial.folder / "run")
    expect(None not in column(run, "loss"), f"a loss is not finite: {column(run, 'loss')}")
    expect(not shrinkings(run), f"memory ran out: {shrinkings(run)}")
    config = Journal(run).config
    planned = Forecaster(Skeletons.of(config), Target.in_use(machine.device, 1), None).forecast(config)
    last = trial.figures()[f"step {_OFFLOADED_STEPS}"]
    error = planned.memory_bytes / 1e9 / last["peak GB"] - 1
    summary = (
        f"{last['tokens_per_second']:,.0f} tokens a second in {last['peak GB']:.2g} GB;"
        f" the forecast is {error:+.1%} off"
    )
    expect(abs(error) <= _MOST_FORECAST_ERROR, summary)
    return summary


def fit(trial: Trial, gibibytes: int, exports: bool) -> str:
    """The disk never holds more than two copies of the model: the run's own, and the base or the export.

    So the first start stops before the run's end, and the base is deleted once no process has it open.
    """
    machine = trial.machine
    with trial.timing("write the model"):
        model = trial.in_child(
            partial(LLAMA_8B.sized_for(machine).write, model_folder(trial), machine.device)
        )
    settings = [*settings_of(trial, "run"), f"model.name={model}", *write_corpus(trial)[:2]]
    settings += ["train.batch_size=2", "train.micro_batch=1", "eval.blocks=2"]
    settings += [f"train.steps={_SECOND_STOP + (not exports)}", "train.warmup_steps=0"]
    settings += ["data.block_size=128"] if machine.small else []
    config = lmstream.load_config(_CONFIGS / f"8b-{gibibytes}gb.yaml", settings)
    run = RunDirectory.at(config.run)
    with trial.timing("train and stop"):
        first = trial.in_child(partial(_train, trial, config, gibibytes, _FIRST_STOP))
    expect(not run.model.exists(), "the first start did not stop before its export")
    shutil.rmtree(model)
    with trial.timing("resume and export" if exports else "resume and stop"):
        second = trial.in_child(partial(_train, trial, config, gibibytes, None if exports else _SECOND_STOP))
    trial.record("warnings", warnings_of(run))
    losses = column(run, "loss")
    expect(len(losses) == _SECOND_STOP, f"it took {len(losses)} steps")
    expect(None not in losses and losses[-1] < losses[0], f"it did not learn: {losses}")
    expect(not shrinkings(run), f"memory ran out: {shrinkings(run)}")
    expect(run.model.exists() == exports, "it wrote no export" if exports else "it did not stop")
    done = f"trains, resumes{' and exports' if exports else ''}"
    if machine.small:
        return f"a small Llama {done}"
    speed = column(run, "tokens_per_second")[-1]
    return f"an 8B Llama {done}, in {max(first, second):.1f} GB, at {speed:,.0f} tokens a second"


def _train(trial: Trial, config: lmstream.Config, gibibytes: int, stop_at: int | None) -> float:
    """Returns the peak of the GPU's memory, in GB."""

    def on_record(record: Record, training: Training) -> None:
        _record_step(trial, record)
        if record["kind"] == "train" and record["step"] == stop_at:
            training.stop()

    if trial.machine.is_gpu:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((min(gibibytes * 2**30, total) - _CONTEXT_BYTES) / total)
    lmstream.train(config, callbacks=[on_record])
    return _peak(trial)


def _record_step(trial: Trial, record: Record) -> None:
    if record["kind"] == "train":
        figures = {name: record[name] for name in ("loss", "tokens_per_second")}
        trial.record(f"step {record['step']}", figures | {"peak GB": _peak(trial)})


def _record_step_alone(trial: Trial, record: Record) -> None:
    """Beside a tiny model, what the start allocates would hide the peak of a step."""
    _record_step(trial, record)
    torch.cuda.reset_peak_memory_stats()


def _peak(trial: Trial) -> float:
    return round(torch.cuda.max_memory_allocated() / 1e9, 5) if trial.machine.is_gpu else 0


_LONG_TEXTS = ("train.offload=[activations]", "lora.rank=16")
_ALL_WEIGHTS = ("train.offload=[optimizer]", "train.activation_checkpointing=true")

CHECKS = [
    Check("long_texts", partial(forecast, block_size=32_768, settings=_LONG_TEXTS), 75, 6, alone=True),
    Check("all_weights", partial(forecast, block_size=2048, settings=_ALL_WEIGHTS), 75, 6, alone=True),
    # An export runs on the CPU, from the same files after either recipe, and there is time for only one.
    Check("fits_12gb", partial(fit, gibibytes=12, exports=False), 200, gigabytes=11.5, alone=True),
    Check("fits_24gb", partial(fit, gibibytes=24, exports=True), 400, gigabytes=23, alone=True),
]
