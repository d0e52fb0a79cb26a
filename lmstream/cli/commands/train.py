"""`train`: starts a run, or resumes it if it exists."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from lmstream.base.config import dotted
from lmstream.base.config.load import Given, settings_from
from lmstream.base.run_directory import RunDirectory
from lmstream.base.signals import Signals
from lmstream.run.console import Console
from lmstream.run.request import Callback, Request
from lmstream.training.launch.launch import launch
from lmstream.training.launch.python_inputs import PythonInputs


def train(
    config: Given = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    eval_data: Any = None,
    callbacks: Sequence[Callback] = (),
    signals: Signals | None = None,
) -> dict[str, Any]:
    """Starts the run, or resumes it if it exists. Returns its status once it has finished or stopped.

    `config` is a Config, the path of a YAML file, or overrides. `model`, `tokenizer`, `data` and `eval_data`
    take the place of their settings, and are stored in the run. docs/reference/python.md describes them.
    """
    inputs, console = PythonInputs(model, tokenizer, data, eval_data), Console(sys.stdout)
    origin = model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", None)
    settings = settings_from(config, origin)
    run = RunDirectory.at(dotted.build(dotted.PLACEHOLDERS | {"run": settings["run"]}).run)
    given = dotted.build(settings | inputs.settings(run))
    store = partial(inputs.store, run, console) if inputs.objects else None
    if store and given.checkpoint.remote:
        console.warn(f"the mirror leaves out {run.from_python}; on another machine, pass the same data again")
    status = launch(Request(run, given, callbacks=callbacks, store_inputs=store), signals or Signals())
    if status["state"] == "finished" and run.model.exists():
        inputs.update_model(run, console)
    return status
