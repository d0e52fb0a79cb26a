"""Calls the callbacks that were given to `lmstream.train`."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from lmstream.base.errors import InputError
from lmstream.base.signals import BY_CALLBACK
from lmstream.run.live import LiveRun
from lmstream.run.records import Record
from lmstream.run.request import Callback
from lmstream.training.loop.hook import Hook, add_figures


@dataclass(frozen=True)
class Training:
    """The second argument of a callback that takes two."""

    model: Any  # the model that is being trained, in eval mode and without gradients
    tokenizer: Any
    _live: LiveRun

    def stop(self) -> None:
        """Has the run save and stop, as `lmstream stop` does."""
        self._live.signals.request_stop(BY_CALLBACK)


class Callbacks(Hook):
    """Shows each record to every callback, and adds the figures that they return. A failure ends that."""

    def on_record(self, record: Record) -> None:
        engine = self.context.engine
        for callback in () if self.has_failed else self.context.callbacks:
            training = Training(engine.model, engine.task.spec.tokenizer.pretrained, self.context.live)
            try:
                with engine.inference():
                    figures = callback(deepcopy(record), *([training] if _takes_two(callback) else []))
                if figures is not None:
                    add_figures(record, _as_figures(figures, record, callback))
            except Exception as error:
                self.has_failed = True
                if isinstance(error, OSError):  # or it would be explained as trouble with the run's disk
                    raise RuntimeError(f"a callback failed: {error}") from error
                raise


def _takes_two(callback: Callback) -> bool:
    """A second parameter with a default keeps it, unless it is named `training`."""
    with suppress(ValueError):  # some built-in functions have no signature, or fewer than two parameters
        parameters = inspect.signature(callback).parameters.values()
        _, second, *_ = (each for each in parameters if each.kind < each.VAR_POSITIONAL)
        return second.default is second.empty or second.name == "training"
    return False


def _as_figures(figures: Any, record: Record, callback: Callback) -> dict[str, float]:
    with suppress(TypeError, ValueError, RuntimeError):
        if isinstance(figures, Mapping) and record.keys().isdisjoint(figures):
            return {str(name): float(value) for name, value in figures.items()}
    raise InputError(
        f"the callback {getattr(callback, '__name__', callback)} returned {figures!r:.100}",
        'return None, or numbers under names that the record lacks, as in {"my_score": 0.5}',
    )
