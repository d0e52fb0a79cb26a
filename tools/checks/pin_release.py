"""Makes the fixtures of tests/release/: what a released commit writes, and how it goes on from there.

    python -m tools.checks.pin_release COMMIT

`release_cases` lists the commits and their cases. This tool takes the commit's code with `git archive`, and
starts itself again inside that copy. So `lmstream` and `tools.tiny` are the release's, whatever is
checked out.
"""

import argparse
import getpass
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from tools.checks.public_interface import describe_interface, field_names
from tools.checks.release_cases import RELEASES, Release, make_case, run_command, settings_of, write_model

REPOSITORY = Path(__file__).resolve().parents[2]
FIXTURES = REPOSITORY / "tests/release/fixtures"

_COMPARED = ("kind", "step", "batch", "tokens", "epoch", "skipped", "loss_scale", "lr", "loss", "grad_norm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    releases = {release.commit: release for release in RELEASES}
    parser.add_argument("commit", choices=releases)
    parser.add_argument("--to", type=Path, default=FIXTURES, help="where to put the commit's folder")
    parser.add_argument("--within", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.within:
        return write_fixtures(releases[arguments.commit], arguments.within, arguments.to / arguments.commit)
    # Not in TMPDIR, which may name the user: runs store this path.
    with tempfile.TemporaryDirectory(prefix="lmstream-release-", dir="/tmp") as folder:
        code = Path(folder, "code")
        archived = subprocess.check_output(["git", "archive", arguments.commit], cwd=REPOSITORY)
        with tarfile.open(fileobj=io.BytesIO(archived)) as archive:
            archive.extractall(code, filter="data")
        shutil.copytree(REPOSITORY / "tools/checks", code / "tools/checks", dirs_exist_ok=True)
        environment = {
            "PYTHONPATH": str(code),
            "XDG_CACHE_HOME": f"{folder}/cache",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
        }
        command = ["-m", "tools.checks.pin_release", arguments.commit]
        command += ["--within", folder, "--to", str(arguments.to.resolve())]
        subprocess.run([sys.executable, *command], cwd=code, env=os.environ | environment, check=True)
    return None


def dropout_mask() -> list[int]:
    """Tells whether another machine's torch draws the masks that this one does."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.nn.functional.dropout(torch.ones(32), 0.5).bool().int().tolist()


def load_whole(folder: Path) -> Any:
    """Loads an export with plain `transformers`, as the class that it names."""
    [architecture] = transformers.AutoConfig.from_pretrained(folder).architectures
    model, loading = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def weight_norms(folder: Path) -> dict[str, float]:
    """By the names in the loaded model, which stay when an export takes its base's names on disk."""
    return {name: each.double().norm().item() for name, each in load_whole(folder).named_parameters()}


def compared_fields(record: dict[str, Any]) -> dict[str, Any]:
    """What a resume must repeat of a record in metrics.jsonl."""
    fields = {key: record[key] for key in _COMPARED if key in record}
    return fields | ({"retain_loss": record["retain"]["loss"]} if record.get("retain") else {})


def write_fixtures(release: Release, folder: Path, to: Path) -> None:
    live, kept = folder / "live", folder / "kept"
    for name in release.models:
        write_model(live / "models" / name)
    with (
        patch.object(socket, "gethostname", lambda: "host"),
        patch.object(getpass, "getuser", lambda: "user"),
    ):
        for case in release.cases:
            (live / case).mkdir()
            with chdir(live / case):
                make_case(case)
        shutil.copytree(live, kept)

        @contextmanager
        def in_fresh(case: str) -> Iterator[None]:
            shutil.rmtree(live / case)
            with chdir(shutil.copytree(kept / case, live / case)):
                yield

        pinned: dict[str, Any] = {
            "commit": release.commit,
            "made_in": str(live),
            "dropout_mask": dropout_mask(),
        }
        pinned |= {"cases": {}, "outputs": [], "exports": []}
        for case in release.cases:
            with in_fresh(case):
                pinned["cases"][case] = _go_on(case)
        for case, line in release.outputs:
            with in_fresh(case):
                pinned["outputs"].append({"case": case, **_output_fields(case, line)})
        for case, flags in release.exports:
            with in_fresh(case):
                pinned["exports"].append({"case": case, **_export(flags)})
    interface = describe_interface()
    _check_imported_from(folder)
    to.mkdir(parents=True, exist_ok=True)
    _write_archive(kept, to / "written.tar.xz")
    (to / "expected.json").write_text(_as_json(pinned, depth=4) + "\n")
    (to / "interface.json").write_text(_as_json(interface, depth=1) + "\n")


def _check_imported_from(folder: Path) -> None:
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in ("lmstream", "tools"):
            assert Path(str(module.__file__)).is_relative_to(folder), f"{name} is not the release's"


def _read_lines(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def _go_on(case: str) -> dict[str, Any]:
    steps = [int(path.name.removeprefix("step-")) for path in Path().glob("*/checkpoints/step-*")]
    command, step = ["train", *settings_of(case)], max(steps, default=0)
    known = len(_read_lines("run/journal.jsonl")) if Path("run").exists() else None
    run_command(*command)
    records = _read_lines("run/metrics.jsonl")
    new_entries = _read_lines("run/journal.jsonl")[known:] if known else []
    if case == "causal-fp16":
        assert records[step]["loss_scale"] < 2**16, "a lost loss scale would not show"
    return {
        "command": command,
        "step": step,
        "changes": [entry["settings"] for entry in new_entries if entry["settings"]],
        "records": list(map(compared_fields, records)),
        "fields": {
            kind: " ".join(
                field_names([each for each in records if each["kind"] == kind and each["step"] > step])
            )
            for kind in ("train", "eval")
        },
    }


def _output_fields(case: str, line: str) -> dict[str, Any]:
    command = [
        each for word in line.split() for each in (settings_of(case) if word == "SETTINGS" else [word])
    ]
    output = run_command(*command)
    documents = [output] if "--json" in command else output.splitlines()
    return {"command": " ".join(command), "fields": " ".join(field_names(list(map(json.loads, documents))))}


def _export(flags: str) -> dict[str, Any]:
    command = f"export run --to exported {flags}".strip()
    run_command(*command.split())
    files = " ".join(sorted(os.listdir("exported")))
    return {"command": command, "files": files, "norms": weight_norms(Path("exported"))}


def _write_archive(folder: Path, to: Path) -> None:
    names = [socket.gethostname(), str(Path.home()), sys.prefix]
    private = re.compile("|".join(rf"(?<!\w){re.escape(name)}\b" for name in names))
    # Sorted by name, so that the copies of a tokenizer lie together and compress to one.
    files = sorted((path for path in folder.rglob("*") if path.is_file()), key=lambda path: (path.name, path))
    with tarfile.open(to, "w:xz", preset=9) as archive:
        for path in files:
            member, content = tarfile.TarInfo(path.relative_to(folder).as_posix()), path.read_bytes()
            text = "" if b"\0" in content else content.decode(errors="replace")
            assert not private.search(f"{member.name} {text}"), f"{member.name} names this machine"
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _as_json(value: Any, depth: int, indent: str = "") -> str:
    """What lies deeper than `depth` stays on one line, so that a record or a fact is one line of a diff."""
    if not (depth and isinstance(value, dict | list) and value):
        return json.dumps(value)
    inner = indent + " "
    if isinstance(value, dict):
        rows = [
            f"{inner}{json.dumps(key)}: {_as_json(each, depth - 1, inner)}" for key, each in value.items()
        ]
        return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
    if not isinstance(value[0], dict):
        return json.dumps(value)
    return "[\n" + ",\n".join(inner + _as_json(each, depth - 1, inner) for each in value) + f"\n{indent}]"


if __name__ == "__main__":
    main()
