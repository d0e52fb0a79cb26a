"""`lmstream.DataLoader`: the batches of a run, for a training loop of the user's own."""

import copy
import hashlib
import json
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch

from lmstream.base import migrations
from lmstream.base.config import dotted
from lmstream.base.config.load import Given, settings_from
from lmstream.base.config.schema import Config
from lmstream.base.config.traits import Trait
from lmstream.base.errors import InputError
from lmstream.base.formats import RUN_FORMAT, SeedTag, to_json
from lmstream.data.corpora import Corpora
from lmstream.data.loader import Position
from lmstream.data.order import seed_for
from lmstream.data.rules import reading_rules
from lmstream.data.shard import Arrays, rows
from lmstream.engine.build import model_spec_for
from lmstream.engine.device.device import Device
from lmstream.run.console import Console
from lmstream.training.loop import schedule
from lmstream.training.start.data_pipeline import build_data

Tensors = dict[str, torch.Tensor]
_NO_REPLAY = (
    "these batches lack the conversations of data.replay, so a chat model may forget how to end its replies\n"
    "  add a source of conversations, use lmstream.train, or set data.replay=0"
)


class DataLoader:
    """Yields the batches that `lmstream train` takes with these settings, as a model's keyword arguments.

    It loads no weights and writes no run. With several processes, each gives its `rank` and gets its share.
    """

    def __init__(self, config: Given, *, rank: int = 0, world_size: int = 1) -> None:
        config, self._console = dotted.build(settings_from(config)), Console(sys.stderr)
        if config.data.follow:
            raise InputError("data.follow needs a run's journal", "leave it out, or use lmstream.train")
        if config.data.replay_share:
            raise InputError("data.replay needs the model's weights", "leave it out, or use lmstream.train")
        may_replay = config.data.replay == "auto" and config.task in ("causal", "chat") and config.model.chats
        batch_size = config.train.batch_size_on(world_size)
        config = dotted.with_changes(config, {"train.batch_size": batch_size, "data.replay": 0.0})
        if not 0 <= rank < world_size <= batch_size:
            cause = f"rank {rank} of {world_size} has no share of train.batch_size={batch_size}"
            raise InputError(cause, "count ranks from 0, and have a block for each")
        corpora = Corpora.find(config.data)
        device = Device.choose(config.train.device, "fp32")
        task, pipeline = build_data(config, device, model_spec_for(config), corpora, self._console.progress)
        if (
            may_replay
            and task.spec.tokenizer.pretrained.chat_template
            and not pipeline.config.has_conversations
        ):
            self._console.warn(_NO_REPLAY)
        self._objective = task.objective
        self._config = pipeline.config
        self._rank = rank
        self._world_size = world_size
        with ExitStack() as stack:
            stack.enter_context(pipeline)
            self._eval_set = pipeline.first_evaluation_set()
            self._loader = pipeline.loader(self._eval_set)
            self.close = weakref.finalize(self, stack.pop_all().close)
        self._position, self._done, self._warned = Position(), schedule.Progress(), set[str]()
        self._counts_version = -1
        self._identities = _identities(corpora, task.encoder.cache_key, self._config)
        for warning in [
            *(each for corpus in corpora.train for each in corpus.warnings()),
            *self._eval_set.warnings,
        ]:
            self._console.warn(warning)

    @property
    def tokenizer(self) -> Any:
        return self._objective.spec.tokenizer.pretrained

    @property
    def step(self) -> int:
        """How many batches have been taken."""
        return self._done.step

    @property
    def epoch(self) -> float:
        return self._done.epoch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Tensors:
        if schedule.fraction_done(self._done, self._config) == 1:
            raise StopIteration
        batch = self._loader.batch_at(self._position, self._config.train.batch_size)
        seed = self._config.seed
        blocks = self._objective.augment(
            batch.arrays, lambda row: seed_for(SeedTag.AUGMENT, seed, 0, batch.start.blocks + row)
        )
        self._position, self._done = batch.end, self._done.after(batch)
        self._warn_of_rejected()
        # An epoch's last batch may be too short for all ranks. They still need one each, to stay in step.
        size = len(blocks["tokens"])
        first, after = (size * rank // self._world_size for rank in (self._rank, self._rank + 1))
        return self._tensors(rows(blocks, first, max(after, first + 1)))

    def evaluation_batches(self) -> Iterator[Tensors]:
        """Yields the evaluation set, which the training batches never include."""
        size = self._config.train.batch_size
        for first in range(0, len(self._eval_set), size):
            yield self._tensors(self._objective.augment(rows(self._eval_set.arrays, first, first + size)))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch, in plain values that JSON and `torch.save` can store."""
        state: dict[str, Any] = {
            "position": self._position,
            "done": self._done,
            "loader": self._loader.state_dict(),
        }
        state["rules"] = reading_rules()
        return {"format": RUN_FORMAT, "identity": self._identities[0], **json.loads(to_json(state))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("identity") not in self._identities:
            raise InputError(
                "this state is from a loader with other files, another tokenizer or other data settings",
                "make the loader as it was made then, with the same eval.blocks",
            )
        self._position, self._done = Position.parse(state["position"]), schedule.Progress(*state["done"])
        self._loader.load_state_dict(copy.deepcopy(state["loader"]))
        if state.get("rules") != reading_rules():
            self._take_in_new_rules()

    def _take_in_new_rules(self) -> None:
        """Keeps the place in the epoch, if today's reading rules give the window other blocks."""
        source, place = self._loader.source_at(0, self._position)
        share, after = source.share_of_window(place, self.epoch), f"after batch {self.step:,}, the loader"
        if share is None or (offset := source.offset_at(place, share)) == place.offset:
            self._console.info(f"{after} reads its corpus with an upgraded lmstream or library")
            return
        places = (place._replace(offset=offset), *self._position.places[1:])
        self._position = self._position._replace(places=places)
        self._console.warn(
            f"{after} has other blocks, as an upgrade reads its corpus differently\n"
            "  it keeps its place; one window may repeat or miss some text"
        )

    def _tensors(self, blocks: Arrays) -> Tensors:
        inputs = self._objective.model_inputs(blocks).items()
        return {
            name: torch.from_numpy(each.astype(np.float32 if each.dtype.kind == "f" else np.int64))
            for name, each in inputs
        }

    def _warn_of_rejected(self) -> None:
        if self._counts_version == self._loader.counts_version:
            return
        self._counts_version = self._loader.counts_version
        for topic, warning in self._loader.warnings().items():
            if topic not in self._warned:
                self._warned.add(topic)
                self._console.warn(warning)


def _identities(corpora: Corpora, task_key: str, config: Config) -> list[str]:
    """The digest that this loader's states have, and then the one that an earlier release gave them."""
    files = [[(file.name, file.size) for file in corpus.plan.files] for corpus in corpora.train]
    settings = dotted.settings_of(config)
    keys = {*dotted.keys_with(Trait.FIXED), "data.exclude", "data.where"}  # a loader has no journal
    fixed = [
        settings[key] for key in dotted.KEYS if key in keys and key.startswith(("data.", "eval.", "seed"))
    ]
    forms = [fixed, migrations.loader_settings(settings)]
    return [hashlib.sha256(repr((files, task_key, each)).encode()).hexdigest()[:16] for each in forms]
