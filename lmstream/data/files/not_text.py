"""Finds what a folder holds beside its text: lmstream's own output, models, and a web site's scripts."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lmstream.base.run_directory import RunDirectory, is_run
from lmstream.data.files.file_types import known_format
from lmstream.data.files.left_out import MODEL, OUTPUT, SITE_DATA

CACHE_TAG = "CACHEDIR.TAG"
_MARK = ".lmstream-output"
_SIGNS_OF_A_MODEL = ("tokenizer_config.json", "adapter_config.json", "Modelfile")
_MODEL_FILE = re.compile(
    r"(\w+_)?config\.json|(tokenizer|vocab|merges|added_tokens|special_tokens_map|chat_template|spiece)\.\w+"
    r"|.*\.(safetensors|safetensors\.index\.json|gguf)|Modelfile|README(\.lmstream)?\.md|loss\.png|earlier-\d+"
)
_SIGNS_OF_SPHINX = ("searchindex.js", "objects.inv", "_static/documentation_options.js")


def mark_as_output(path: Path) -> None:
    """Keeps a file that a command has written out of any corpus that its folder belongs to."""
    if known_format(path.name):
        with suppress(OSError):  # the output itself is safe, and matters more
            path.with_name(f".{path.name}{_MARK}").write_text(str(path.stat().st_size))


def mark_folder_as_output(folder: Path) -> None:
    (folder / _MARK).touch()


def not_text_in(folder: Path, names: Collection[str], top: Path) -> dict[str, str]:
    """Returns the paths to leave out, each with its reason. `names` are the entries of `folder`.

    If the search starts at `top` inside a run, that run's folder may hold corpus too, so only its own
    files count.
    """
    if _MARK in names or (folder.name == "shards" and (folder / CACHE_TAG).exists()):
        return {str(folder): OUTPUT}
    found: dict[str, str] = {}
    if is_run(folder):
        run = RunDirectory.at(folder)
        paths = [folder] if top in folder.parents else [run.lock, *run.contents()]
        found |= dict.fromkeys(map(str, paths), OUTPUT)
    if any(sign in names for sign in _SIGNS_OF_A_MODEL):
        found |= {str(folder / name): MODEL for name in names if _MODEL_FILE.fullmatch(name)}
    if folder.name == "_static" and any((folder.parent / sign).exists() for sign in _SIGNS_OF_SPHINX):
        found |= {str(folder / name): SITE_DATA for name in names if name.endswith(".json")}
    for mark in (name for name in names if name.endswith(_MARK)):
        path = folder / mark[1:].removesuffix(_MARK)
        with suppress(OSError):  # a file of another size is the user's own
            if (folder / mark).read_bytes() == b"%d" % os.path.getsize(path):
                found[str(path)] = OUTPUT
    return found
