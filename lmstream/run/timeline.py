"""A value that changes at some steps of a run, and can be looked up at any step without a scan."""

from bisect import bisect_left, bisect_right
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Timeline(Generic[_Value]):
    """The value at a step is the last one that was set for that step or an earlier one.

    After a rollback, a value may be set for an earlier step than the one before it, which it then replaces.
    """

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._values: list[_Value] = []

    @property
    def last_step(self) -> int:
        return self._steps[-1]

    def set(self, step: int, value: _Value) -> None:
        kept = bisect_left(self._steps, step)
        self._steps[kept:] = [step]
        self._values[kept:] = [value]

    def is_set_at(self, step: float) -> bool:
        return bool(self._steps) and self._steps[0] <= step

    def at(self, step: float) -> _Value:
        assert self.is_set_at(step)
        return self._values[bisect_right(self._steps, step) - 1]
