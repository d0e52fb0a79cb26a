"""What a run says about itself before its first step."""

import getpass
import shlex
import socket
from collections.abc import Sequence

from lmstream import phrases
from lmstream.config import dotted
from lmstream.config.schema import Config, resolved_int
from lmstream.config.traits import Trait
from lmstream.data.corpora import Corpus, describe_corpora
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.model.lora import describe_adapters
from lmstream.run.directory import RunDirectory
from lmstream.run.report import table
from lmstream.run.reporter import StatusReporter
from lmstream.training.context import RunContext
from lmstream.training.estimate import RunEstimate
from lmstream.training.preflight import blockers, cadence_warnings, start_warnings
from lmstream.training.schedule import describe_length
from lmstream.training.state import TrainState

Rows = list[tuple[str, str | None]]

_SPREADS = {
    "ddp": "ddp: each process has the whole model",
    "fsdp": "fsdp: each process has a part of the model",
}
_STARTS = {
    "transfer": "each starts from the model's own tokens that spell it",
    "reuse": "each takes the embedding that its id had",
    "random": "their embeddings start at random",
}


def report_plan(
    config: Config,
    context: RunContext,
    engine: Engine,
    eval_set: EvaluationSet,
    estimate: RunEstimate,
    state: TrainState,
    timed: bool,
) -> None:
    """Prints the table of the run, and its warnings. `timed` says that `report_times` follows at once."""
    reporter, request, corpora = context.live.reporter, context.request, context.corpora.train
    reporter.update(save_seconds=reporter.status.save_seconds or estimate.save_seconds)
    plan = describe_plan(config, engine, corpora, len(eval_set), estimate)
    later = ("time", None if timed else "the expected duration follows the second step")
    reporter.info(table(*plan, later, *describe_watching(context.run)))
    found = start_warnings(config, engine, corpora, eval_set, estimate, len(context.store.steps()))
    if state.finished and (request.replan or set(dotted.keys_with(Trait.LENGTH)) & set(request.changed)):
        found.append(f"the run has reached its length already: {describe_length(config.train)}")
    for number, warning in enumerate([*blockers(config, engine, estimate), *found]):
        reporter.set_warning(f"caution {number}", warning)


def report_times(
    config: Config, estimate: RunEstimate, fraction_done: float, reporter: StatusReporter
) -> None:
    """Prints the expected duration, once the speed is known, and warns of cadences that cost much time."""
    reporter.update(eta_seconds=seconds_left(estimate, fraction_done))
    reporter.info(table(*describe_times(estimate, fraction_done)))
    for number, warning in enumerate(cadence_warnings(config, estimate)):
        reporter.set_warning(f"cadence {number}", warning)


def seconds_left(estimate: RunEstimate, progress: float) -> float | None:
    return estimate.step_seconds and estimate.step_seconds * estimate.steps * (1 - progress)


def describe_plan(
    config: Config,
    engine: Engine,
    corpora: Sequence[Corpus],
    evaluation_blocks: int,
    estimate: RunEstimate,
) -> Rows:
    settings, device = config.train, engine.device
    batch = f"{phrases.count(settings.batch_size, 'block')} of {engine.task.block_size:,} tokens"
    evaluation = (
        f"{phrases.count(evaluation_blocks, 'block')} {'of data.eval' if config.data.eval else 'held out'}"
    )
    in_each = " in each process" if device.processes > 1 else ""
    memory = estimate.memory_bytes and f"about {phrases.size(estimate.memory_bytes)} a step"
    return [
        ("model", f"{config.model.name}, {engine.parameters:,} parameters"),
        ("vocabulary", _describe_vocabulary(config, engine)),
        ("trained", _describe_trained(config, engine)),
        ("new head", _describe_new_head(engine)),
        ("corpus", describe_corpora(corpora)),
        ("precision", f"{device.precision} on {device.name} ({device.hardware})"),
        ("parallel", _SPREADS[engine.parallel.name] if device.processes > 1 else None),
        (
            "batch",
            f"{batch}, {min(resolved_int(settings.micro_batch), settings.batch_size)} at a time{in_each}",
        ),
        ("memory", memory or None),
        (
            "disk",
            f"up to {phrases.size(estimate.run_bytes)}, and {phrases.size(estimate.cache_bytes)} of shards",
        ),
        ("compiled", "in the first step, which takes longer" if settings.compile else None),
        ("evaluation", evaluation),
        ("length", f"about {phrases.count(estimate.steps, 'step')}"),
    ]


def describe_times(estimate: RunEstimate, progress: float) -> Rows:
    evaluation = (
        f", an evaluation {_about(estimate.evaluation_seconds)}" if estimate.evaluation_seconds else ""
    )
    return [
        ("pace", f"an epoch takes {_about(estimate.epoch_seconds)}{evaluation}"),
        ("time", f"expected duration from here: {_about(seconds_left(estimate, progress))}"),
    ]


def describe_watching(run: RunDirectory) -> Rows:
    return [
        ("watch", f"tensorboard --logdir {shlex.quote(str(run.tensorboard))} --port 6006"),
        ("from afar", f"ssh -L 6006:localhost:6006 {_login()}, then open http://localhost:6006"),
    ]


def _describe_vocabulary(config: Config, engine: Engine) -> str | None:
    spec = engine.task.spec
    start = f"; {_STARTS[spec.source_vocab.embeddings]}" if spec.source_vocab else ""
    return config.model.tokenizer and f"{spec.tokenizer.size:,} tokens, of {config.model.tokenizer}{start}"


def _describe_trained(config: Config, engine: Engine) -> str | None:
    trained = f"{MemoryEstimate.of(engine, config.train.optimizer).trained.total:,} parameters"
    if config.lora.rank:
        return f"{describe_adapters(engine.model)}: {trained}"
    if config.unfreeze.at is not None:
        return f"embeddings and head first, then layers from both ends, up to {trained}"
    return "all parameters, from fresh weights" if engine.task.spec.from_scratch else None


def _describe_new_head(engine: Engine) -> str | None:
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in engine.model.new_weights))
    return f"a new head is being trained: {', '.join(phrases.first_few(modules))}" if modules else None


def _about(seconds: float | None) -> str:
    return "an unknown time" if seconds is None else f"about {phrases.duration(seconds)}"


def _login() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()
