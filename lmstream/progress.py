"""How slow work says where it is."""

from typing import Protocol


class Watch(Protocol):
    """Called often during slow work. It may raise StopRequested to abandon that work."""

    def __call__(self, activity: str, fraction: float, /) -> None: ...


def unwatched(activity: str, fraction: float, /) -> None:
    """For work that nobody is waiting on."""
