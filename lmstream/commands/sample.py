"""`sample`: generates text."""

import secrets

from lmstream.cluster.device import Device
from lmstream.commands.model_settings import config_for
from lmstream.commands.source import ModelSource
from lmstream.commands.tasks import make_task
from lmstream.evaluation.samples import write_samples
from lmstream.model.blueprint import load_blueprint
from lmstream.model.loading import quieten_libraries
from lmstream.run.console import Console
from lmstream.tasks.engine import Engine


def sample(model: str, prompt: str, tokens: int, seed: int | None, device: str, console: Console) -> str:
    source = ModelSource.find(model, console.warn)
    quieten_libraries(download_bars=console.is_terminal)
    blueprint = load_blueprint(source.name)
    config = config_for(source, blueprint, {"train.device": device, "sample.prompts": [prompt]})
    task = make_task(config, blueprint)
    engine = Engine.of(task.load(), task, Device.choose(config.train.device, "fp32"))
    seed = secrets.randbits(63) if seed is None else seed
    return write_samples(engine, config.sample.prompts, tokens, seed, console.watch)[0]
