"""`resume`: continues a run with its stored settings."""

import os
from collections.abc import Sequence
from typing import Any

from lmstream.config.load import Overrides, parse_overrides
from lmstream.launch.launch import launch
from lmstream.run.directory import RunDirectory
from lmstream.run.request import Callback, Request
from lmstream.run.signals import Signals


def resume(
    run: str | os.PathLike[str] | None = None,
    overrides: Overrides = None,
    *,
    replan: bool = False,
    callbacks: Sequence[Callback] = (),
    signals: Signals | None = None,
) -> dict[str, Any]:
    """Resumes a run with its stored settings. Returns its status once it has finished or stopped."""
    request = Request(RunDirectory.find(run), None, parse_overrides(overrides), replan, callbacks)
    return launch(request, signals or Signals())
