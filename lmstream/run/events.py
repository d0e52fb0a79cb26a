"""What a run's journal can record. The field names are stored, as one line of JSON for each event."""

import json
import time
from dataclasses import dataclass, field, fields
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

from lmstream.base import migrations, phrases
from lmstream.base.formats import to_json
from lmstream.base.secrets import Secret

if TYPE_CHECKING:
    from pydantic import TypeAdapter

FILES_LINE = b'{"kind": "files"'  # how the line of a FilesChanged begins
# A name, a size, a version, and the `head` and `skipped` of a part that was appended to a file.
AddedFile = tuple[str, int, str, int, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class _Event:
    kind: str
    step: int  # it applies from the next step on
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, slots=True, kw_only=True)
class SettingsEvent(_Event):
    """An event that gives some settings new values."""

    settings: dict[str, Any]
    automatic: list[str] | None = None  # the settings that are left to lmstream, if that has changed
    hardware: str | None = None
    reason: str | None = None
    request: str | None = None  # the id of the `lmstream set` or `finish` that it carries out


@dataclass(frozen=True, slots=True, kw_only=True)
class Start(SettingsEvent):
    """The beginning of a run, with every setting."""

    kind: Literal["start"] = "start"
    base_revision: str | None = None  # the commit of the Hub model, if that is known
    rules: str | None = None  # the digest of the reading rules


@dataclass(frozen=True, slots=True, kw_only=True)
class SettingsChanged(SettingsEvent):
    """A change by the user, or one that follows from other hardware."""

    kind: Literal["change"] = "change"


@dataclass(frozen=True, slots=True, kw_only=True)
class OutOfMemory(SettingsEvent):
    """A change to one setting, so that a step fits."""

    kind: Literal["out of memory"] = "out of memory"
    former: bool | int | list[str] | None = None  # to go back to when other programs have left the GPU


@dataclass(frozen=True, slots=True, kw_only=True)
class Cooldown(SettingsEvent):
    """The run was told to finish, and does so in `steps` more steps."""

    kind: Literal["finish"] = "finish"
    steps: int
    lr_share: float  # the rate that it begins at, as a share of train.lr


@dataclass(frozen=True, slots=True, kw_only=True)
class Forked(SettingsEvent):
    """The events before this one are those of the run at `parent`."""

    kind: Literal["fork"] = "fork"
    parent: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollback(_Event):
    """The run diverged at `from_step`, and went back to the checkpoint of `step`."""

    kind: Literal["rollback"] = "rollback"
    from_step: int
    reason: str = ""
    passed_over: tuple[Any, Any]  # the positions before and after the batches that are skipped
    gave_up: bool
    well_through: int  # the last healthy step


@dataclass(frozen=True, slots=True, kw_only=True)
class Replanned(_Event):
    """A fresh pass begins over the corpus as it is now."""

    kind: Literal["plan"] = "plan"
    number: int


@dataclass(frozen=True, slots=True, kw_only=True)
class FilesChanged(_Event):
    """A source has gained or lost files."""

    kind: Literal["files"] = "files"
    plan: int
    source: int
    at: tuple[int, int, bool]  # the epoch and window where that applies, and whether the run waited there
    added: list[AddedFile]
    gone: dict[str, str]
    back: list[str]
    places: dict[str, tuple[str, int, str, str]] | None = None  # a path, a size, a version and a fingerprint


@dataclass(frozen=True, slots=True, kw_only=True)
class RulesChanged(_Event):
    """An upgrade has changed the reading rules."""

    kind: Literal["reading"] = "reading"
    rules: str
    files: list[FilesChanged]
    offsets: list[tuple[int, int, Any, int]]  # in a plan, a source goes on from a position at another offset
    differs: bool  # the run has other blocks from here on


@dataclass(frozen=True, slots=True, kw_only=True)
class SelectionChanged(_Event):
    """From `position` on, the run chooses other texts, or mixes its sources by other weights.

    It is tied to a place in the data, which a rollback may make the run reach at another step.
    """

    kind: Literal["selection"] = "selection"
    plan: int
    position: Any
    exclude: list[str]
    where: dict[str, Any]
    drop: str | None = None  # the digest of the list, of which the run has a copy
    weights: list[float]
    files: list[FilesChanged]  # those that data.exclude had kept out of the plan
    skips: list[tuple[int, str] | None]  # by source, the blocks to skip in the window that is begun
    skipped: int  # their number
    left: int  # the blocks that those windows had left
    skipped_in_all: int  # by this change and all earlier ones
    warnings: list[str]

    def describe(self) -> str:
        news = "no block is skipped"
        if self.skipped:
            left = phrases.count(self.left, "block")
            news = f"it skips {self.skipped:,} of the {left} left in the current window, for removed text"
        if added := sum(len(each.added) for each in self.files):
            news += f"; the epoch gains {phrases.count(added, 'file')}"
        return f"after step {self.step:,}, the pass goes on with the new choice of text: {news}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplayLimited(_Event):
    """The base model could not write a stage of the replay pool as planned, so the stage has other text."""

    kind: Literal["replay"] = "replay"
    stage: int
    rows: int  # how many texts it wrote at once; with 0, the stage repeats the earlier ones
    reason: str


Event = (
    Start
    | SettingsChanged
    | OutOfMemory
    | Cooldown
    | Forked
    | Rollback
    | Replanned
    | FilesChanged
    | RulesChanged
    | SelectionChanged
    | ReplayLimited
)


def to_line(event: Event) -> str:
    return to_json(_stored(event)) + "\n"


def parse_line(line: str | bytes, exposed: list[Secret]) -> Event:
    """Raises ValueError if the line is no event. Adds any secret that it shows to `exposed`, and hides it."""
    is_plain = isinstance(line, bytes) and line.startswith(FILES_LINE) and rb"\ud" not in line
    if is_plain and not exposed:  # twice as fast, but it refuses the escapes in a name that is no UTF-8
        return _validator().validate_json(line)
    return _validator().validate_python(migrations.todays_event(json.loads(line), exposed))


def _stored(event: Event) -> dict[str, Any]:
    stored = {each.name: value for each in fields(event) if (value := getattr(event, each.name)) is not None}
    if isinstance(event, RulesChanged | SelectionChanged):
        stored["files"] = list(map(_stored, event.files))
    return stored


@cache
def _validator() -> "TypeAdapter[Event]":
    from pydantic import Field, TypeAdapter  # too slow an import for `status`

    return TypeAdapter[Event](Annotated[Event, Field(discriminator="kind")])
