"""What a run says about itself before its first step."""

import getpass
import shlex
import socket

from lmstream import phrases
from lmstream.cluster.device import Device
from lmstream.commands.corpora import Corpus
from lmstream.config.schema import Config, settled
from lmstream.evaluation.heldout import EvaluationSet
from lmstream.run.directory import RunDirectory
from lmstream.run.report import table
from lmstream.tasks.engine import Engine


def summarize(
    run: RunDirectory,
    config: Config,
    engine: Engine,
    corpus: Corpus,
    evaluation_set: EvaluationSet,
    steps: int,
    seconds: float,
) -> str:
    settings, device = config.train, engine.device
    batch = f"{phrases.count(settings.batch_size, 'block')} of {engine.task.block_size:,} tokens"
    origin = "of data.eval" if config.data.eval else "held out of the corpus"
    return table(
        ("model", f"{config.model.name}, {engine.parameters / 1e6:,.1f}M parameters"),
        ("corpus", corpus.describe()),
        ("precision", f"{device.precision} on {device.where} ({device.hardware})"),
        ("batch", f"{batch}, {min(settled(settings.micro_batch), settings.batch_size)} at a time"),
        ("evaluation", f"{phrases.count(len(evaluation_set), 'block')} {origin}"),
        (
            "length",
            f"about {phrases.count(steps, 'step')}; expected duration from here: {phrases.duration(seconds)}",
        ),
        ("watch", f"tensorboard --logdir {shlex.quote(str(run.tensorboard))} --port 6006"),
        ("from afar", f"ssh -L 6006:localhost:6006 {_login()}, then open http://localhost:6006"),
    )


def cautions(config: Config, device: Device, evaluation_set: EvaluationSet) -> list[str]:
    found = []
    if not evaluation_set and config.eval.blocks:
        found.append("the corpus is too small to hold a block out, so nothing is evaluated: set data.eval")
    if device.is_cpu and device.precision not in ("fp32", device.native_precision):
        found.append(
            f"{device.precision} can be many times slower than fp32 on this CPU: see train.precision"
        )
    return found


def _login() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()
