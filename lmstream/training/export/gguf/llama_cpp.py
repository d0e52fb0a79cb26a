"""Finds and runs two programs of llama.cpp: its converter and its tokenizer."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from lmstream.base import phrases
from lmstream.base.errors import InputError

CONVERTER = "convert_hf_to_gguf.py"
TOKENIZER = "llama-tokenize"
FOLDER_VARIABLE = "LMSTREAM_LLAMA_CPP"
_LINES_SHOWN = 3


def find_program(name: str) -> Path | None:
    """Looks in the folder of llama.cpp that the environment names, and then on PATH."""
    folders = os.get_exec_path()
    if named := os.environ.get(FOLDER_VARIABLE):
        root = Path(named).expanduser()
        if not root.is_dir():
            raise InputError(
                f"{FOLDER_VARIABLE} is {named}, which is not a folder",
                f"set it to llama.cpp's folder, which holds {CONVERTER}",
            )
        folders = [str(root), str(root / "build" / "bin"), str(root / "bin"), *folders]
    found = shutil.which(name, os.R_OK, os.pathsep.join(folders))
    return Path(found).resolve() if found else None  # the converter imports what lies beside its real file


def commands_by_hand(run: Path, dtype: str) -> list[str]:
    """The lines of an error message that say how to convert a run without lmstream's help."""
    return [
        f"  lmstream export {shlex.quote(str(run))} --to merged",
        f"  python llama.cpp/{CONVERTER} merged --outtype {dtype} --outfile model-{dtype}.gguf",
    ]


def convert(converter: Path, source: Path, name: str, dtype: str, path: Path, remedy: Sequence[str]) -> None:
    """Runs the converter in this Python, whose transformers has just loaded the folder."""
    options = [f"--outfile={path}", f"--outtype={dtype}", f"--model-name={name}"]
    _run([sys.executable, str(converter), str(source), *options], "", f"{converter} failed", remedy)
    if not path.is_file():
        raise InputError(f"{converter} wrote no GGUF file", *remedy)


def tokenize(program: Path, path: Path, text: str, parse_special: bool) -> list[int]:
    """Returns the ids that llama.cpp gives a prompt, with the beginning token if the file asks for one."""
    options = ["--stdin", "--ids", "--no-escape", *([] if parse_special else ["--no-parse-special"])]
    failure = f"{program} cannot read the GGUF file, so the export was not written"
    remedy = [f"update llama.cpp, or set {FOLDER_VARIABLE} to the folder of a newer build"]
    output = _run([str(program), "--model", str(path), *options], text, failure, remedy)
    try:
        return list(json.loads(output))
    except ValueError:
        raise InputError(f"{program} printed no list of ids", *remedy) from None


def _run(command: Sequence[str], given: str, failure: str, remedy: Sequence[str]) -> bytes:
    """Returns the program's output. If it fails, the error shows the end of its log."""
    try:
        done = subprocess.run(command, input=given.encode(), capture_output=True, check=False)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}", *remedy) from None
    if done.returncode:
        # The indented lines of a traceback say where; the others say why.
        lines = done.stderr.decode(errors="replace").splitlines()
        causes = [line for line in lines if line[:1].strip() and not line.startswith(("Traceback", "INFO"))]
        shown = [f"  {phrases.printable(line)}" for line in causes[-_LINES_SHOWN:]]
        raise InputError(f"{failure} (exit code {done.returncode})", *shown, *remedy)
    return done.stdout
