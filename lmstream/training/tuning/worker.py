"""What a worker process of `tune` does: the dry run, and each trial with its score."""

import gc
import hashlib
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from itertools import chain
from pathlib import Path

from lmstream.base.config import dotted
from lmstream.base.config.resolved import SizedConfig
from lmstream.base.config.schema import Config
from lmstream.base.errors import DoesNotFitError, InputError, StopRequested, UnrecoverableError
from lmstream.base.progress import no_progress
from lmstream.base.run_directory import RunDirectory
from lmstream.base.signals import Signals
from lmstream.data.corpora import Corpus
from lmstream.data.loader import Position
from lmstream.data.passages import sample_each
from lmstream.data.shard import blocks_in
from lmstream.engine.device.device import Device
from lmstream.engine.sizing import device_settings
from lmstream.engine.tasks.build import build_task
from lmstream.engine.tasks.passages import passage_task
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.console import Console, NullConsole
from lmstream.run.request import Request
from lmstream.training.checkpoint.model_source import ModelSource
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.mix import weights_of
from lmstream.training.evaluation.scores import Scores
from lmstream.training.evaluation.standalone import build_evaluator, config_for, spec_for
from lmstream.training.launch.launch import launch
from lmstream.training.start.base_text import BaseText, named_passages
from lmstream.training.start.dry_run import dry_run
from lmstream.training.tuning.question import Question
from lmstream.training.tuning.trial import RealRun, Result, SourceScore, Trial

_BYTES_A_TOKEN = 4
_RETAIN_SHARE, _LEAST_BYTES = 1 / 2, 8_000  # of the evaluation set's size
_LOADS = 2  # a trial loads its model to train it, and again to score it
DIVERGED = "diverged"


def measure_run(question: Question, settings: dotted.Settings) -> RealRun:
    """Finds the real run's length, rate and pace with a dry run, which also shows what would fail."""
    started, console = time.monotonic(), Console(sys.stderr)
    with dry_run(dotted.with_changes(question.config, settings), console) as (preflight, loader):
        config, estimate, block_size = preflight.config, preflight.estimate, preflight.engine.task.block_size
        if not preflight.eval_set:
            raise InputError("the corpus is too small to hold text out", "name some text with data.eval")
        if not estimate.step_seconds:
            raise InputError(
                "a trial must fit on one device, and not one block of this run does",
                "tune a recipe that does: `lmstream check` lists some",
            )
        for warning in [*preflight.eval_set.warnings, *loader.warnings().values()]:
            console.warn(warning)
        epoch_steps = math.ceil(loader.blocks_per_epoch(Position()) / config.train.batch_size)
        start_seconds = _LOADS * (time.monotonic() - started) + (estimate.evaluation_seconds or 0)
        retained_bits, passages = None, list[str]()
        if question.most_rise is not None:
            base = BaseText(config, preflight.engine, no_progress, console.warn).base
            passages = _retain_passages(question.config, config.eval.blocks * block_size)
            retained_bits = _bits_per_byte(Evaluator(base, 1, console.progress, lambda _: None), passages)
        corpora = [*preflight.corpora, *_eval_corpora(config)]
        files = ((file.name, file.size) for corpus in corpora for file in corpus.plan.files)
        held_out = preflight.eval_set.arrays["tokens"].tobytes()
        return RealRun(
            steps=estimate.steps or epoch_steps,
            batch_size=config.train.batch_size,
            block_size=block_size,
            rate=config.train.lr,
            step_seconds=estimate.step_seconds,
            start_seconds=start_seconds + estimate.save_seconds,
            inputs=_digest(chain(files, _named_files(question), passages, [held_out])),
            retained_bits=retained_bits,
            replay=config.data.replay_share,
        )


def run_trial(question: Question, real: RealRun, trial: Trial, settings: dotted.Settings) -> Result | None:
    """Trains, or resumes, and scores one trial. Returns None if a signal has stopped it."""
    started, config = time.monotonic(), dotted.build(settings)
    run = RunDirectory.at(config.run)
    try:
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
            status = launch(Request(run, config, is_trial=True), Signals())  # train.log has what it prints
        if status["state"] != "finished":
            return None
        result = _score(question, real, trial, run)
    except UnrecoverableError:
        return Result(failure=DIVERGED, seconds=time.monotonic() - started)
    except DoesNotFitError:
        return Result(failure="does not fit", seconds=time.monotonic() - started)
    except StopRequested:
        return None
    finally:
        gc.collect()
    training = status["seconds"]["training"] + status["seconds"]["data"]
    seconds = max(training, time.monotonic() - started)  # a resumed trial has trained before this call
    if not math.isfinite(result.loss + (result.rise or 0)):
        return Result(failure=DIVERGED, seconds=seconds)
    return replace(result, seconds=seconds, training_seconds=training)


def _score(question: Question, real: RealRun, trial: Trial, run: RunDirectory) -> Result:
    source = ModelSource.of_run(run, CheckpointStore(run.checkpoints), lambda _: None)
    spec = spec_for(source, {})
    config = config_for(source, spec, {})
    device = Device.choose(config.train.device, config.train.precision)
    config = SizedConfig.of(config, device_settings(config, device))
    tokens = config.eval.blocks * real.block_size
    if trial.for_forgetting and real.retained_bits:
        task = passage_task(spec, min(real.block_size, spec.positions or real.block_size))  # as the base's
        evaluator = build_evaluator(task, device, config, NullConsole())
        bits = _bits_per_byte(evaluator, _retain_passages(question.config, tokens))
        return Result(rise=bits / real.retained_bits - 1)
    evaluator = build_evaluator(build_task(config, spec), device, config, NullConsole())
    if by_byte := bool(question.keys_that_change_blocks):
        passages = _eval_passages(question.config, tokens)
        scores = {
            name: Scores.on_passages(evaluator, each, "").in_groups() for name, each in passages.items()
        }
        text = _digest(passages.values())
    else:
        eval_set = EvaluationSet.read(run.evaluation_set)
        parts = {name: part for name, part in eval_set.parts().items() if blocks_in(part)}
        scores = {name: Scores.on_blocks(evaluator, part, "") for name, part in parts.items()}
        text = _digest([eval_set.arrays["tokens"].tobytes()])
    return Result(_weighted(scores, weights_of(question.config.data), by_byte), text=text)


def _eval_passages(config: Config, tokens: int) -> dict[str, list[str]]:
    corpora, size = _eval_corpora(config), max(_LEAST_BYTES, tokens * _BYTES_A_TOKEN)
    sampled = sample_each(corpora, config.data, config.seed, size, [], no_progress)
    return {corpus.source.name: each for corpus, each in zip(corpora, sampled, strict=True) if each}


def _retain_passages(config: Config, tokens: int) -> list[str]:
    size = max(_LEAST_BYTES, int(tokens * _BYTES_A_TOKEN * _RETAIN_SHARE))
    return named_passages(config, size, no_progress, lambda _: None)  # the dry run has warned


def _bits_per_byte(evaluator: Evaluator, passages: list[str]) -> float:
    return float(Scores.on_passages(evaluator, passages, "measuring forgetting").figures()["bits_per_byte"])


def _weighted(scores: Mapping[str, Scores], weights: Mapping[str, float], by_byte: bool) -> list[SourceScore]:
    """Gives each source its weight in the user's settings, whatever weights the trial had."""
    sizes = {name: each.text_bytes if by_byte else each.targets for name, each in scores.items()}
    if not scores.keys() <= weights.keys():
        weights = {name: float(each.sum()) for name, each in sizes.items()}
    total, unit = sum(weights[name] for name in scores), math.log(2) if by_byte else 1
    return [
        SourceScore(weights[name] / total, (each.nats / unit).tolist(), sizes[name].tolist())
        for name, each in scores.items()
    ]


def _eval_corpora(config: Config) -> list[Corpus]:
    return Corpus.find_all("data.eval", config.data.eval, data=config.data) if config.data.eval else []


def _named_files(question: Question) -> Iterator[tuple[str, int]]:
    """When each local model, tokenizer and drop list was written. Stored trials are of no use after that."""
    named = ((each.model.name, each.model.tokenizer, each.data.drop) for each in question.configs)
    names = set(filter(None, chain.from_iterable(named)))
    for path in map(Path, sorted(names)):
        yield from ((str(x), x.stat().st_mtime_ns) for x in (path, *sorted(path.glob("*"))) if x.is_file())


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr(part).encode())
    return digest.hexdigest()
