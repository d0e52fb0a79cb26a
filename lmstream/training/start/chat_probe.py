"""Finds out whether the base model chats, and with that picks `model.chats` and `data.replay`."""

from itertools import product

import numpy as np

from lmstream.base.config.resolved import SizedConfig
from lmstream.base.errors import InputError
from lmstream.data.shard import Arrays
from lmstream.data.texts.records import BadRecordError
from lmstream.engine.engine import Engine
from lmstream.engine.tasks.build import with_result
from lmstream.engine.tasks.chat_sentinels import check_loss_mask
from lmstream.engine.tasks.chat_template import ChatTemplate
from lmstream.engine.tasks.next_token import CONTINUES_TEXT, NextTokenObjective
from lmstream.engine.tasks.packing import lengths_of, padded

_AUTO_SHARE = 0.125  # one block in each batch of the default size
_EXCHANGES = (
    ("Hello!", "Hello! How can I help you today?"),
    ("What is 2 + 2? Reply with the number alone.", "4"),
    ("Name the capital of France in one short sentence.", "The capital of France is Paris."),
)
_ENDINGS = ("", "\n", " \n")  # some models write white space before their end token
# SmolLM2-135M-Instruct ends these replies with a mean chance of over 50%, and its base with under 0.01%.
_LEAST_CHANCE = 0.1


def resolve_chat(config: SizedConfig, engine: Engine) -> SizedConfig:
    """Picks `model.chats` and `data.replay`. A run with conversations of its own needs no others."""
    if not isinstance(engine.objective, NextTokenObjective):
        return config
    chats = _chats(engine) if config.model.chats == "auto" else config.model.chats
    if chats and not engine.task.spec.tokenizer.pretrained.chat_template:
        raise InputError(
            f"model.chats is true, but the tokenizer of {config.model.name} has no chat template",
            "leave model.chats out, or set model.name to an instruction-tuned model",
        )
    replay = config.data.replay
    if replay == "auto":
        replay = _AUTO_SHARE if chats and not (config.has_conversations or config.model.from_scratch) else 0.0
    return SizedConfig.of(config, {"model.chats": chats, "data.replay": replay})


def keep_chat_model(engine: Engine, config: SizedConfig) -> None:
    """Makes the run's samples and checkpoints those of a chat model."""
    check_loss_mask(template_of(engine), engine.task.spec)
    engine.task = with_result(engine.task, config)
    vars(engine.model.config).pop(CONTINUES_TEXT, None)


def template_of(engine: Engine) -> ChatTemplate:
    return getattr(engine.objective, "template", None) or ChatTemplate(engine.task.spec)


def _chats(engine: Engine) -> bool:
    """A model chats if it would end its turn after a complete reply. Many that would not have a template."""
    spec = engine.task.spec
    if not spec.tokenizer.pretrained.chat_template or spec.from_scratch:
        return False
    if getattr(spec.config, CONTINUES_TEXT, False):
        return False
    try:
        template = template_of(engine)
        check_loss_mask(template, spec)
        blocks = _ended_replies(template)
    except (InputError, BadRecordError):
        return False
    tokens, rows = blocks["tokens"], engine.model.get_input_embeddings().weight.shape[0]
    if tokens.shape[1] > (spec.positions or np.inf) or tokens.max() >= rows:
        return False
    losses = engine.infer(blocks, len(tokens), lambda _: None)["loss"]
    chances = np.exp(-losses).reshape(len(_EXCHANGES), len(_ENDINGS)).max(axis=1)
    return bool(chances.mean() >= _LEAST_CHANCE)


def _ended_replies(template: ChatTemplate) -> Arrays:
    """Blocks of one exchange each, in which only the reply's end token is a target."""
    rows = []
    for (question, reply), ending in product(_EXCHANGES, _ENDINGS):
        asked = template.render(
            [{"role": "user", "content": question}], prompting=True, enable_thinking=False
        )
        rows.append([*template.ids(asked + reply + ending), template.end_ids[0]])
    lengths = lengths_of(rows)
    columns = np.arange(lengths.max())
    return {
        "tokens": padded(rows, len(columns), template.end_ids[0], np.int64),
        "lengths": lengths,
        "learned": columns == lengths[:, None] - 1,
        "begins": np.tile(columns == 0, (len(rows), 1)),
    }
