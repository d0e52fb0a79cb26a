"""`resume`: continues a run with its stored settings."""

import os
from collections.abc import Sequence
from typing import Any

from lmstream.base.config.load import Overrides
from lmstream.base.run_directory import RunDirectory
from lmstream.base.signals import Signals
from lmstream.run.request import Callback, Request
from lmstream.training.launch.launch import launch
from lmstream.training.launch.resolve import changes_for


def resume(
    run: str | os.PathLike[str] | None = None,
    overrides: Overrides = None,
    *,
    replan: bool = False,
    callbacks: Sequence[Callback] = (),
    signals: Signals | None = None,
) -> dict[str, Any]:
    """Resumes a run with its stored settings. Returns its status once it has finished or stopped."""
    directory = RunDirectory.find(run)
    request = Request(directory, None, changes_for(directory, overrides), replan, callbacks)
    return launch(request, signals or Signals())
