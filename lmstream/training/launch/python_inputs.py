"""Stores the model, tokenizer and data that `lmstream.train` is given in memory, as files in the run."""

import filecmp
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmstream.base import atomic, disk, phrases
from lmstream.base.config import dotted
from lmstream.base.errors import InputError
from lmstream.base.formats import RUN_FORMAT, read_document
from lmstream.base.run_directory import RunDirectory
from lmstream.run.console import Console


@dataclass(frozen=True)
class PythonInputs:
    """Each field is None, a name or path as the setting takes it, or an object."""

    model: Any = None
    tokenizer: Any = None
    data: Any = None
    eval_data: Any = None

    @property
    def objects(self) -> dict[str, Any]:
        """The inputs that must be stored, by their setting."""
        return {key: value for key, value in self._given.items() if not _is_setting(value)}

    def settings(self, run: RunDirectory) -> dotted.Settings:
        settings = self._given | {key: str(self._path(run, key)) for key in self.objects}
        if {"model.name", "model.tokenizer"} <= self.objects.keys():
            settings["model.tokenizer"] = None  # it is stored with the model, as its own
        return settings

    def store(self, run: RunDirectory, console: Console, has_trained: bool) -> None:
        """A run that has trained keeps its files, and refuses other data or another model."""
        run.from_python.mkdir(exist_ok=True)
        disk.restrict_to_writers(run.from_python)
        atomic.clear_leftovers(run.from_python)
        for key in self.objects.keys() & {"data.train", "data.eval"}:
            _store_data(self.objects[key], self._path(run, key), key, has_trained)
        if (key := "model.name" if "model.name" in self.objects else "model.tokenizer") not in self.objects:
            return
        from lmstream.engine.model.load_errors import silence_libraries
        from lmstream.training.launch import model_objects

        silence_libraries(download_bars=False)
        if key == "model.name":
            _check_can_be_stored(self.model)
            model_objects.check_nothing_is_ignored(self.model)
            if has_trained:
                model_objects.check_is_the_runs_model(self.model, run, self._path(run, key))
            else:
                atomic.write_file(run.python_model, model_objects.weights_digest(self.model))
        if has_trained:
            console.info(f"{run.path} has trained already, so it goes on from its own weights")
            return
        with atomic.new_folder(self._path(run, key)) as folder:
            for part in [self.model, self._own_tokenizer()] if key == "model.name" else [self.tokenizer]:
                if part is not None:
                    _check_can_be_stored(part)
                    part.save_pretrained(folder)

    def update_model(self, run: RunDirectory, console: Console) -> None:
        """Copies a finished run's weights into the model object, as its owner would expect of training."""
        if "model.name" not in self.objects:
            return
        from lmstream.engine.model.weights import copy_saved_weights

        if copy_saved_weights(run.model, self.model):
            console.info("the model object now has the trained weights")
        else:
            console.info(
                f"the trained model has another shape or context than your object; load it from {run.model}"
            )

    @property
    def _given(self) -> dict[str, Any]:
        keys = ("model.name", "model.tokenizer", "data.train", "data.eval")
        values = (self.model, self.tokenizer, self.data, self.eval_data)
        return {key: value for key, value in zip(keys, values, strict=True) if value is not None}

    def _path(self, run: RunDirectory, key: str) -> Path:
        if key.startswith("model."):
            return run.from_python / ("model" if key == "model.name" else "tokenizer")
        return (
            run.from_python
            / f"{key.removeprefix('data.')}.{'parquet' if _is_table(self._given[key]) else 'jsonl'}"
        )

    def _own_tokenizer(self) -> Any:
        if self.tokenizer is not None:
            return self.objects.get("model.tokenizer")
        from lmstream.data.tokenizer.load import load_tokenizer

        if not (name := getattr(self.model, "name_or_path", None)):
            raise InputError("the model does not say where its tokenizer is", "pass that too, as tokenizer=…")
        return load_tokenizer(name).pretrained


def _is_setting(value: Any) -> bool:
    """Whether it is a name, a path, or a list of paths that exist, and so no object to store."""
    if isinstance(value, list | tuple) and value:
        return all(
            isinstance(each, os.PathLike) or (isinstance(each, str) and os.path.exists(each))
            for each in value
        )
    return isinstance(value, str | os.PathLike)


def _check_can_be_stored(part: Any) -> None:
    if not hasattr(part, "save_pretrained"):
        raise InputError(
            f"a {type(part).__name__} cannot be stored in the run",
            "pass a model and a tokenizer of transformers",
        )
    if hasattr(part, "merge_and_unload"):  # it would store only its adapter
        raise InputError(
            "model cannot be a peft model", "pass its base with lora.rank, or model.merge_and_unload()"
        )


def _is_table(data: Any) -> bool:
    """Whether it is a `datasets.Dataset`, which writes Parquet quickly and keeps the names of its labels."""
    return hasattr(data, "to_parquet") and hasattr(data, "num_rows")


def _store_data(data: Any, path: Path, key: str, has_trained: bool) -> None:
    name = "data" if key == "data.train" else "eval_data"
    if isinstance(data, Mapping) or hasattr(data, "iterrows") or not hasattr(data, "__iter__"):
        raise InputError(
            f"{name} cannot be a {type(data).__name__}",
            'pass a list of texts or of dicts, or one split of a dataset, as in dataset["train"]',
        )
    with atomic.new_file(path) as temporary:
        if _is_table(data):
            data.with_format(None).to_parquet(temporary)
        else:
            _write_lines(data, temporary, name)
        if path.exists() and filecmp.cmp(temporary, path, shallow=False):
            shutil.copystat(path, temporary)  # or the run would warn that the file has been touched
        elif has_trained and (
            path.exists() or [path.name, temporary.stat().st_size] not in _planned(path, key)
        ):
            raise InputError(
                f"{name} differs from what {path.parent.parent} has trained on",
                "set another `run` to train on it",
            )


def _planned(path: Path, key: str) -> list[Any]:
    """The names and sizes in the run's plan, for a run that has lost this file, as in a restore."""
    sources = read_document(RunDirectory.at(path.parent.parent).plan, RUN_FORMAT)[key]
    return [file for source in sources for file in source["files"]]


def _write_lines(data: Iterable[Any], path: Path, name: str) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        for number, item in enumerate(data):
            record = (
                {"text": item}
                if isinstance(item, str)
                else {"messages": item}
                if isinstance(item, list)
                else item
            )
            try:
                stream.write(json.dumps(dict(record), ensure_ascii=False, default=_plain) + "\n")
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"item {number} of {name} cannot be stored: {phrases.first_line(error)}",
                    "each item must be a text, a list of messages, or a dict of plain values",
                ) from None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
