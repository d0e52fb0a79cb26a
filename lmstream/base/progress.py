"""The callback through which slow work reports its progress."""

from typing import Protocol


class ProgressCallback(Protocol):
    """Called often during slow work. It may raise StopRequested to abandon that work."""

    def __call__(self, activity: str, fraction: float, /) -> None: ...


def no_progress(activity: str, fraction: float, /) -> None:
    """A ProgressCallback that does nothing."""
