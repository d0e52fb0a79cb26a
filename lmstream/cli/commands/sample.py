"""`sample`: generates text. `chat` loads its model in the same way."""

import secrets
from dataclasses import dataclass, replace
from functools import partial

from lmstream.base import phrases
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.data.texts.records import BadRecordError
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.build import build_task
from lmstream.engine.tasks.causal import CausalPresenter, causal_task
from lmstream.engine.tasks.chat.task import ChatPresenter, chat_task
from lmstream.engine.tasks.generation import Sampling
from lmstream.engine.tasks.next_token import CONTINUES_TEXT
from lmstream.engine.tasks.task import Task
from lmstream.run.console import Console
from lmstream.training.checkpoint.model_source import ModelSource
from lmstream.training.evaluation.standalone import config_for, load_engine


@dataclass(frozen=True)
class GenerationOptions:
    """The flags that `sample` and `chat` share."""

    tokens: int
    seed: int | None
    device: str
    temperature: float | None = None
    top_p: float | None = None
    system: str | None = None

    def pick_seed(self) -> int:
        return secrets.randbits(63) if self.seed is None else self.seed


def sample(model: str, prompt: str, options: GenerationOptions, console: Console, raw: bool = False) -> str:
    """Returns the generated text. With `raw`, a chat model continues the prompt without its template."""
    task, config = generating_task(ModelSource.find(model, console.warn), options, console, raw)
    engine, show = generating_engine(task, config, console), partial(console.progress, "sampling")
    return engine.generate([prompt], options.tokens, options.pick_seed(), show)[0]


def generating_task(
    source: ModelSource, options: GenerationOptions, console: Console, raw: bool = False
) -> tuple[Task, Config]:
    silence_libraries(download_bars=console.is_terminal)
    spec = load_model_spec(source.name)
    config = config_for(source, spec, {"train.device": options.device})
    task = build_task(config, spec)
    if raw and isinstance(task.presenter, ChatPresenter):
        task = causal_task(task.spec, task.block_size, config.data.short_texts)
    elif not raw and not source.run and isinstance(task.presenter, CausalPresenter):
        task = _chat_task_if_templated(task, console)
    if options.system is not None:
        task = _with_system_prompt(task, options.system)
    if (options.temperature, options.top_p) != (None, None) and not task.objective.stop_ids:
        console.warn(f"--temperature and --top-p have no effect: task={config.task} generates no text")
    temperature = Sampling.temperature if options.temperature is None else options.temperature
    presenter = replace(task.presenter, sampling=Sampling(temperature, options.top_p))
    return replace(task, presenter=presenter), config


def generating_engine(task: Task, config: Config, console: Console) -> Engine:
    return load_engine(task, Device.choose(config.train.device, "fp32"), config, console.warn)


def _with_system_prompt(task: Task, system: str) -> Task:
    if not isinstance(task.presenter, ChatPresenter):
        raise InputError(
            "--system needs a chat model and its template", "put that text in the prompt instead"
        )
    presenter = replace(task.presenter, system=system)
    try:
        presenter.render_prompt([{"role": "user", "content": "Hello"}])
    except BadRecordError as error:
        raise InputError(f"--system is refused: {error.advice}", "leave it out") from None
    return replace(task, presenter=presenter)


def _chat_task_if_templated(task: Task, console: Console) -> Task:
    """Treats a model with a chat template as a chat model, unless its config says it continues text."""
    spec = task.spec
    if not spec.tokenizer.pretrained.chat_template or getattr(spec.config, CONTINUES_TEXT, False):
        return task
    try:
        return chat_task(spec, task.block_size)
    except InputError as error:
        console.warn(f"the prompt is continued as plain text: {phrases.first_line(error)}")
        return task
