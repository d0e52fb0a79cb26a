"""`legacy`: runs a command line of run_lm_finetuning.py, or prints its settings as YAML."""

import os
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from lmstream.base.config import dotted, values
from lmstream.base.config.load import parse_overrides
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError, StopRequested
from lmstream.base.run_directory import RunDirectory, is_run
from lmstream.base.signals import Signals
from lmstream.cli.commands.train import train
from lmstream.cli.legacy.flags import Flags
from lmstream.cli.legacy.results import updating_results, write_results
from lmstream.cli.legacy.settings import ignored_flag_warnings, settings_for
from lmstream.engine.distributed.launcher import count_gpus
from lmstream.engine.distributed.rank_info import rank_info_from_env
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.console import Console
from lmstream.run.journal import Journal
from lmstream.run.request import read_request
from lmstream.run.status import Status, read_stored_status
from lmstream.training.checkpoint.model_source import ModelSource
from lmstream.training.launch.resolve import has_trained


def equivalent_yaml(flags: Flags, console: Console) -> str:
    """Returns the settings that the flags decide, without lmstream's defaults, as YAML."""
    settings = _settings(flags, console)
    document: dict[str, Any] = {}
    for key, value in dotted.settings_of(dotted.build(settings)).items():
        if key in settings:
            section, _, name = key.rpartition(".")
            (document.setdefault(section, {}) if section else document)[name] = value
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def run_legacy(flags: Flags, console: Console, signals: Signals) -> dict[str, Any]:
    config = dotted.build(_settings(flags, console))
    run = RunDirectory.at(config.run)
    rank_info = rank_info_from_env()
    is_main = not rank_info or not rank_info.rank  # a launcher gives every process the same command line
    status = asdict(Status(str(run.path), "finished"))
    if flags.do_train and is_main:
        _prepare_output_dir(run, flags, console)
        _warn_if_finished(run, config, console)
        with updating_results(run):
            status = train(config, signals=signals)
    elif flags.do_train:
        status = train(config, signals=signals)
    if flags.do_eval and is_main and status["state"] == "finished":
        try:
            with signals.interruptible():
                _evaluate(run, config, flags, status, console)
        except StopRequested:
            console.info("stopped before the evaluation was over")
    return status


def _settings(flags: Flags, console: Console) -> dotted.Settings:
    settings = settings_for(flags, _count_devices(flags)) | parse_overrides(flags.overrides)
    for sentence in ignored_flag_warnings(flags):
        console.warn(sentence)
    run = RunDirectory.at(settings["run"])
    if run.request.exists():
        return _settings_for_restart(settings, run, console)
    if is_run(Path(settings["model.name"])):
        settings["model.name"] = ModelSource.find(settings["model.name"], console.warn).name
    return settings


def _settings_for_restart(settings: dotted.Settings, run: RunDirectory, console: Console) -> dotted.Settings:
    """Keeps the run's original settings where a restart's flags differ but still mean the same run."""
    original, settings = read_request(run), dict(settings)
    model, tokenizer = (str(settings.get(key, "")) for key in ("model.name", "model.tokenizer"))
    # The script's users resume by naming the output folder as the model. lmstream resumes without that.
    if _is_inside(model, run.path) or _is_inside(original.model.name, Path(model)):
        settings["model.name"] = original.model.name
        tokenizer = tokenizer or model
    tokenizer = tokenizer.removeprefix(values.RU_TRANSFORMERS)
    if tokenizer in (model, original.model.name) or _is_inside(tokenizer, run.path):
        settings["model.tokenizer"] = original.model.tokenizer
    if "train.epochs" not in settings:
        settings["train.epochs"] = original.train.epochs
    if not has_trained(run, Journal(run), read_stored_status(run)):
        return settings
    if not original.data.eval and "data.eval" in settings:
        raise InputError(
            f"{run.path} began without --eval_data_file, and a run's evaluation set is fixed",
            "leave the flag out, or name a new --output_dir with this one as --model_name_or_path",
        )
    if original.eval.blocks == 0 and settings["eval.every"] != "off":
        console.warn("evaluation has no effect: the run began without it, and holds no text out")
    # A run keeps its evaluation set, even if this command line does not evaluate.
    settings["eval.blocks"] = original.eval.blocks
    settings.setdefault("data.eval", dotted.settings_of(original)["data.eval"])
    if str(settings["seed"]) != str(original.seed):
        console.warn(f"--seed has no effect: the run keeps the seed that it began with, {original.seed}")
        settings["seed"] = original.seed
    return settings


def _is_inside(name: str, folder: Path) -> bool:
    return bool(name) and os.path.exists(name) and Path(name).resolve().is_relative_to(folder.resolve())


def _count_devices(flags: Flags) -> int:
    if rank_info := rank_info_from_env():
        return rank_info.world_size
    return 1 if flags.no_cuda else max(1, count_gpus())


def _prepare_output_dir(run: RunDirectory, flags: Flags, console: Console) -> None:
    if not flags.overwrite_output_dir and run.path.is_dir() and any(run.path.iterdir()):
        raise InputError(
            f"{run.path} is not empty", "add --overwrite_output_dir, which resumes there and deletes nothing"
        )
    if run.sample_text.exists() and not run.request.exists():  # the script also writes a sample.txt
        names = (run.path / f"sample-{number}.txt" for number in count(1))
        kept = run.sample_text.rename(next(path for path in names if not path.exists()))
        console.info(f"the earlier {run.sample_text.name} is now {kept}")


def _warn_if_finished(run: RunDirectory, config: Config, console: Console) -> None:
    """Warns that a finished run trains no further, whereas the script would repeat all its epochs."""
    if run.journal.exists() and read_stored_status(run).state == "finished":
        before = read_request(run).train
        if (before.epochs, before.steps) == (config.train.epochs, config.train.steps):
            flag = "--max_steps" if config.train.steps else "--num_train_epochs"
            console.warn(f"{flag} is the length of the whole run, which has reached it: raise it to train on")


def _evaluate(
    run: RunDirectory, config: Config, flags: Flags, status: dict[str, Any], console: Console
) -> None:
    given = {key: value for key, value in dotted.settings_of(config).items() if value is not None}
    if is_run(run.path):  # the run has stored the other settings
        given = {key: given[key] for key in ("data.eval", "eval.micro_batch") if key in given}

    def perplexity_of(model: Path | str) -> Any:
        from lmstream.cli.commands.eval import evaluate

        return evaluate(str(model), given, False, console)["perplexity"]

    last = status["evaluation"]
    if last and last["step"] == status["step"]:
        results = {"perplexity": last["perplexity"]}
    else:
        has_model = is_run(run.path) or (run.path / "config.json").exists()
        results = {"perplexity": perplexity_of(run.path if has_model else config.model.name)}
    if flags.eval_all_checkpoints:
        folders = _checkpoint_folders(run)
        results |= {f"perplexity_{step}": perplexity_of(folder) for step, folder in sorted(folders.items())}
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        write_results(run, results)
    except OSError as error:
        raise InputError(
            f"cannot write to {run.path}: {error.strerror}", "give another --output_dir"
        ) from None
    console.info("\n".join(f"{name} = {value}" for name, value in results.items()))


def _checkpoint_folders(run: RunDirectory) -> dict[int, Path]:
    """Returns a run's checkpoints by step, or else the `checkpoint-N` folders that the script wrote."""
    if is_run(run.path):
        store = CheckpointStore(run.checkpoints)
        return {step: store.path(step) for step in store.steps()}
    named = {folder.name.removeprefix("checkpoint-"): folder for folder in run.path.glob("checkpoint-*")}
    return {int(step): folder for step, folder in named.items() if step.isdecimal()}
