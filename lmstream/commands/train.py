"""`train`: starts a run, or resumes it if it exists."""

from typing import Any

from lmstream.config.schema import Config
from lmstream.launch.launch import launch
from lmstream.run.directory import RunDirectory
from lmstream.run.request import Request
from lmstream.run.signals import Signals


def train(config: Config, *, signals: Signals | None = None) -> dict[str, Any]:
    """Starts the run, or resumes it if it exists. Returns its status once it has finished or stopped."""
    return launch(Request(RunDirectory.at(config.run), config), signals or Signals())
