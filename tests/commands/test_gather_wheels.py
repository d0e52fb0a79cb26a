"""tools/gather_wheels, against a folder of stand-ins that have the real wheels' tags."""

import os
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tools.checks.gpu.wheels import MOST_BYTES

ROOT = Path(__file__).parents[2]
PINNED = dict(re.findall(r"(?m)^([\w-]+)==([\w.]+)", (ROOT / "constraints.txt").read_text()))
TAGS = {
    "bitsandbytes": "py3-none-manylinux_2_24_x86_64",
    "braceexpand": "py2.py3-none-any",
    "einops": "py3-none-any",
    "fla-core": "py3-none-any",
    "flash-linear-attention": "py3-none-any",
    "pydantic": "py3-none-any",
    "pydantic-core": "cp312-cp312-manylinux2014_x86_64.manylinux_2_17_x86_64",
    "webdataset": "py3-none-any",
    "zstandard": "cp312-cp312-manylinux2014_x86_64.manylinux_2_17_x86_64",
}
NEEDS = {"pydantic": "pydantic-core", "bitsandbytes": "torch", "flash-linear-attention": "transformers"}
LIBRARIES = {
    f"bitsandbytes/libbitsandbytes_{each}.so": b"code" for each in ("cpu", "cuda128", "cuda130", "rocm70")
}


def write_wheel(index, name, files):
    stem = f"{name.replace('-', '_')}-{PINNED.get(name, '1.0')}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {PINNED.get(name, '1.0')}\n"
    files = files | {
        f"{stem}.dist-info/METADATA": metadata + (f"Requires-Dist: {NEEDS[name]}\n" if name in NEEDS else ""),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\n",
    }
    with zipfile.ZipFile(index / f"{stem}-{TAGS[name]}.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
        wheel.writestr(f"{stem}.dist-info/RECORD", "".join(f"{path},,\n" for path in files))


@pytest.fixture
def index(tmp_path):
    (folder := tmp_path / "index").mkdir()
    for name in TAGS:
        write_wheel(folder, name, LIBRARIES if name == "bitsandbytes" else {})
    return folder


def gather(index, to, *arguments):
    pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index), "PIP_CONFIG_FILE": os.devnull}
    command = [ROOT / "tools/gather_wheels", "--to", to, *arguments]
    return subprocess.run(
        command, env=os.environ | pip | {"PYTHON": sys.executable}, capture_output=True, text=True
    )


def test_the_wheels_are_gathered_with_one_version_of_cuda(index, tmp_path):
    (to := tmp_path / "wheels").mkdir()
    (to / "pydantic-0.1-py3-none-any.whl").touch()
    done = gather(index, to)
    assert done.returncode == 0, done.stderr
    assert sorted(each.name for each in to.iterdir()) == sorted(each.name for each in index.iterdir())
    with zipfile.ZipFile(next(to.glob("bitsandbytes-*"))) as wheel:
        names = wheel.namelist()
        record = wheel.read(next(each for each in names if each.endswith("RECORD"))).decode()
    for listing in (" ".join(names), record):
        assert re.findall(r"libbitsandbytes_(\w+)\.so", listing) == ["cpu", "cuda130"]


@pytest.mark.parametrize(
    ("padding", "arguments", "message"),
    [(MOST_BYTES, [], "must stay under 55"), (0, ["--cuda", "9.0"], "no library for --cuda 9.0")],
)
def test_wheels_that_would_not_serve_are_refused_and_the_old_ones_stay(
    index, tmp_path, padding, arguments, message
):
    write_wheel(index, "einops", {"padding": random.randbytes(padding)})
    (to := tmp_path / "wheels").mkdir()
    (old := to / "old-1-py3-none-any.whl").touch()
    done = gather(index, to, *arguments)
    assert done.returncode == 1
    assert message in done.stderr
    assert list(to.iterdir()) == [old]
