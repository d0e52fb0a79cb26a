"""`sample`: generates text."""

import secrets

from lmstream import phrases
from lmstream.checkpoint.model_source import ModelSource
from lmstream.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.errors import InputError
from lmstream.evaluation.samples import write_samples
from lmstream.model.load_errors import quieten_libraries
from lmstream.model.spec import load_blueprint
from lmstream.run.console import Console
from lmstream.tasks.build import make_task
from lmstream.tasks.causal import CONTINUES_TEXT, Causal
from lmstream.tasks.chat import Chat
from lmstream.tasks.task import Task
from lmstream.training.auto_settings import config_for


def sample(
    model: str, prompt: str, tokens: int, seed: int | None, device: str, console: Console, raw: bool = False
) -> str:
    """With `raw`, a chat model too continues the prompt as it is."""
    source = ModelSource.find(model, console.warn)
    quieten_libraries(download_bars=console.is_terminal)
    blueprint = load_blueprint(source.name)
    config = config_for(source, blueprint, {"train.device": device, "sample.prompts": [prompt]})
    task = make_task(config, blueprint)
    if raw and isinstance(task, Chat):
        task = Causal(task.blueprint, task.block_size, config.data.short_texts)
    elif not raw and not source.run and isinstance(task, Causal):
        task = _as_it_was_trained(task, console)
    engine = Engine.of(task.load(), task, Device.choose(config.train.device, "fp32"))
    seed = secrets.randbits(63) if seed is None else seed
    return write_samples(engine, config.sample.prompts, tokens, seed, console.watch)[0]


def _as_it_was_trained(task: Causal, console: Console) -> Task:
    """Outside a run, a model with a chat template is a chat model, unless its config says otherwise."""
    blueprint = task.blueprint
    if not blueprint.tokenizer.pretrained.chat_template or getattr(blueprint.config, CONTINUES_TEXT, False):
        return task
    try:
        return Chat(blueprint, task.block_size)
    except InputError as error:
        console.warn(f"the prompt is continued as plain text: {phrases.first_line(error)}")
        return task
