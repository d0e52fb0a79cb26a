"""Finds the tokenizer class that a run began with. `AutoTokenizer` would let a config.json decide it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from lmstream.base import migrations
from lmstream.base.run_directory import RunDirectory, is_run
from lmstream.data.tokenizer import hub
from lmstream.data.tokenizer.files import LoadedTokenizer
from lmstream.data.tokenizer.sample import DamagedSampleError, TokenSample


def class_of_run(folder: Path, loaded: LoadedTokenizer) -> Any:
    """Returns the class for a run's checkpoint or base/, which has `loaded`. None if it is not known."""
    if not (run := _run_of(Path(os.path.abspath(folder)))):
        return None
    with suppress(DamagedSampleError):  # a resume reports and replaces it
        if sample := TokenSample.read(run.token_sample):
            return getattr(transformers, sample.tokenizer_class, None)
    whole_type = migrations.whole_model_type(model_type_of(str(folder)) or "")
    if whole_type and base_model_type(run) == whole_type:
        return type(loaded.beside(whole_type).pretrained)
    return None


def base_model_type(run: RunDirectory) -> str | None:
    # A checkpoint must load even if the journal is missing or damaged.
    with suppress(OSError), run.journal.open("rb") as lines:
        if name := migrations.base_model_name(lines):
            return model_type_of(name)
    return None


def model_type_of(model: str) -> str | None:
    """Returns None if the model has no readable config.json on this machine."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if folder := hub.folder_of(model):
            return str(json.loads((folder / "config.json").read_bytes())["model_type"])
    return None


def _run_of(folder: Path) -> RunDirectory | None:
    for run in map(RunDirectory.at, folder.parents[:2]):
        if (folder == run.base or folder.parent == run.checkpoints) and is_run(run.path):
            return run
    return None
