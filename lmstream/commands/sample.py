"""`sample`: generates text."""

import secrets
from functools import partial

from lmstream import phrases
from lmstream.checkpoint.model_source import ModelSource
from lmstream.device.device import Device
from lmstream.errors import InputError
from lmstream.evaluation.standalone import config_for, load_engine
from lmstream.model.load_errors import silence_libraries
from lmstream.model.spec import load_model_spec
from lmstream.run.console import Console
from lmstream.tasks.build import build_task
from lmstream.tasks.causal import CONTINUES_TEXT, CausalTask
from lmstream.tasks.chat import ChatTask
from lmstream.tasks.task import Task


def sample(
    model: str, prompt: str, tokens: int, seed: int | None, device: str, console: Console, raw: bool = False
) -> str:
    """Returns the generated text. With `raw`, a chat model continues the prompt without its template."""
    source = ModelSource.find(model, console.warn)
    silence_libraries(download_bars=console.is_terminal)
    spec = load_model_spec(source.name)
    config = config_for(source, spec, {"train.device": device, "sample.prompts": [prompt]})
    task = build_task(config, spec)
    if raw and isinstance(task, ChatTask):
        task = CausalTask(task.spec, task.block_size, config.data.short_texts)
    elif not raw and not source.run and isinstance(task, CausalTask):
        task = _chat_task_if_templated(task, console)
    engine = load_engine(task, Device.choose(config.train.device, "fp32"), config, console.warn)
    seed = secrets.randbits(63) if seed is None else seed
    return engine.generate(config.sample.prompts, tokens, seed, partial(console.progress, "sampling"))[0]


def _chat_task_if_templated(task: CausalTask, console: Console) -> Task:
    """Treats a model with a chat template as a chat model, unless its config says it continues text."""
    spec = task.spec
    if not spec.tokenizer.pretrained.chat_template or getattr(spec.config, CONTINUES_TEXT, False):
        return task
    try:
        return ChatTask(spec, task.block_size)
    except InputError as error:
        console.warn(f"the prompt is continued as plain text: {phrases.first_line(error)}")
        return task
