"""`chat`: a conversation in the terminal, with each reply printed as it is generated."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from transformers import TextStreamer

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.cli.commands.sample import GenerationOptions, generating_engine, generating_task
from lmstream.data.texts.messages import ASSISTANT, Message
from lmstream.data.texts.records import BadRecordError
from lmstream.engine.engine import Engine
from lmstream.engine.tasks.chat.task import ChatPresenter
from lmstream.engine.tasks.generation import PrefixCache
from lmstream.run.console import Console
from lmstream.training.checkpoint.model_source import ModelSource

_HELP = "/clear starts afresh, /reload takes the run's newest checkpoint, and /exit or Ctrl-D ends"


class _Printer(TextStreamer):  # type: ignore[misc]
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        phrases.write(sys.stdout, phrases.printable(text))


def chat(model: str, options: GenerationOptions, console: Console) -> None:
    """Reads one message from each line of standard input. Only the replies go to standard output."""
    engine, presenter = _load(model, options, console)
    messages: list[Message] = []
    cache = PrefixCache()
    if sys.stdin.isatty():
        console.info(_HELP)
    for line in _lines():
        if line == "/clear":
            messages = []
        elif line == "/reload":
            cache = PrefixCache()
            del engine  # free one model before loading the next
            engine, presenter = _load(model, options, console)
        elif line:
            try:
                asked = [*messages, {"role": "user", "content": line}]
                messages = _answer(asked, engine, presenter, cache, options, console)
            except BadRecordError as error:
                console.warn(f"that message was left out: {error.advice}")
            except KeyboardInterrupt:  # it cancels this exchange, and the conversation goes on
                phrases.write(sys.stdout, "\n")


def _load(model: str, options: GenerationOptions, console: Console) -> tuple[Engine, ChatPresenter]:
    source = ModelSource.find(model, console.warn)
    task, config = generating_task(source, options, console)
    if not isinstance(task.presenter, ChatPresenter):
        raise InputError(f"{model} is not a chat model", "use `lmstream sample`, or train it with task=chat")
    engine = generating_engine(task, config, console)
    engine.device.seed(options.pick_seed())
    console.info(f"talking to {model}" + (f" at step {source.step:,}" if source.run else ""))
    return engine, task.presenter


def _answer(
    messages: list[Message],
    engine: Engine,
    presenter: ChatPresenter,
    cache: PrefixCache,
    options: GenerationOptions,
    console: Console,
) -> list[Message]:
    """Prints the reply, and returns the conversation with it."""
    length = len(messages)
    while len(messages) > 1 and not presenter.fits(messages, options.tokens):
        messages = messages[2:]
    if dropped := length - len(messages):
        console.warn(f"the model's context is full, so it forgets the {dropped} oldest messages")
    decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    printer = _Printer(presenter.spec.tokenizer.pretrained, skip_prompt=True, **decoding)
    with engine.inference():
        reply, truncated = presenter.reply(engine.model, messages, options.tokens, printer, cache)
    phrases.write(sys.stdout, "\n")
    if truncated:
        console.warn("the reply reached --tokens or the model's context, and was cut off")
    return [*messages, {"role": ASSISTANT, "content": reply}]


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` its history and its editing keys
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("\n> " if sys.stdin.isatty() else "").strip()) != "/exit":
            yield line
