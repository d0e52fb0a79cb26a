"""`sample`: generates text."""

import secrets

from lmstream.cluster.device import Device
from lmstream.commands.source import ModelSource, begun_journal
from lmstream.commands.tasks import make_task
from lmstream.config import dotted
from lmstream.evaluation.samples import write_samples
from lmstream.model.blueprint import load_blueprint
from lmstream.model.loading import quieten_libraries
from lmstream.run.console import Console
from lmstream.tasks.engine import Engine


def sample(model: str, prompt: str, tokens: int, seed: int | None, device: str, console: Console) -> str:
    source = ModelSource.find(model, console.warn)
    bare = dotted.PLACEHOLDERS | {"model.name": source.name}
    config = begun_journal(source.run).config if source.run else dotted.build(bare)
    config = dotted.changed(config, {"train.device": device, "sample.prompts": [prompt]})
    quieten_libraries(download_bars=console.is_terminal)
    blueprint = load_blueprint(source.name)
    task = make_task(config, blueprint)
    engine = Engine.of(task.load(), task, Device.choose(config.train.device, "fp32"))
    seed = secrets.randbits(63) if seed is None else seed
    return write_samples(engine, config.sample.prompts, tokens, seed, console.watch)[0]
