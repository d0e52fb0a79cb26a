"""The requests that `lmstream set` and `lmstream finish` leave for a run, as files in its folder.

A request stays there until the run has written it to the journal, so a kill cannot lose it.
"""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lmstream.base import atomic
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.formats import RUN_FORMAT, to_json
from lmstream.base.run_directory import RunDirectory
from lmstream.run.events import SettingsEvent
from lmstream.run.journal import Journal
from lmstream.run.status import LIVE_STATES, next_status


@dataclass(frozen=True)
class ControlRequest:
    """A request to change `settings`, or if there are none, to finish."""

    settings: dict[str, Any] | None = None
    steps: int | None = None  # the length of the cool-down
    deadline: float | None = None  # when the model must be there, in seconds since 1970
    id: str = field(default_factory=lambda: f"{time.time_ns()}-{os.urandom(2).hex()}")
    format: int = RUN_FORMAT

    def path(self, run: RunDirectory) -> Path:
        return run.control / f"{self.id}.json"

    def send(self, run: RunDirectory) -> None:
        try:
            run.control.mkdir(exist_ok=True)
            with suppress(OSError):  # under sudo, the run's own user must still be able to delete it
                os.chown(run.control, (owner := run.path.stat()).st_uid, owner.st_gid)
            atomic.write_file(self.path(run), to_json(asdict(self)))
        except OSError as error:
            raise InputError(
                f"cannot write to {run.control}: {error.strerror}",
                "check the space and the permissions there",
            ) from None

    def remove(self, run: RunDirectory) -> None:
        with suppress(OSError):  # a leftover is harmless: the journal shows that it was carried out
            self.path(run).unlink()

    def refuse(self, run: RunDirectory, message: str) -> None:
        """Leaves the cause for the sender. Call it before `remove`."""
        with suppress(OSError):
            atomic.write_file(self._refusal(run), message, durable=False)

    def _refusal(self, run: RunDirectory) -> Path:
        return run.control / f"{self.id}.refused"

    def wait_for_answer(self, run: RunDirectory) -> SettingsEvent | None:
        """Returns the journal's event for this request. If the run ends first, it is withdrawn."""
        while next_status(run).state in LIVE_STATES:
            if self.path(run).exists():
                continue
            if event := Journal(run).answer_to(self.id):
                return event
            if (refusal := self._refusal(run)).exists():
                message = refusal.read_text()
                refusal.unlink()
                raise InputError(f"nothing was changed: {message}")
            if self.settings:  # a request to finish is dropped only when the run is ending anyway
                raise LmstreamError(f"{run.path} did not take the request", f"the cause is in {run.log}")
        self.remove(run)
        return Journal(run).answer_to(self.id)


def has_requests(run: RunDirectory) -> bool:
    return any(run.control.glob("[0-9]*.json"))


def pending_requests(run: RunDirectory) -> list[ControlRequest]:
    """Returns the requests, oldest first."""
    found = []
    for path in sorted(run.control.glob("[0-9]*.json")):
        with suppress(OSError, ValueError, TypeError):  # its sender may have withdrawn it just now
            found.append(ControlRequest(**json.loads(path.read_bytes())))
    return found
