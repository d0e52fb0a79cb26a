"""Downloads what tools/gpu_check needs beyond the usual image for CUDA, for a machine with no network.

The arguments describe that machine.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

MOST_BYTES = 55 * 2**20

_ROOT = Path(__file__).parents[3]
_WITH_DEPENDENCIES = ["pydantic", "zstandard"]
# Their other dependencies come with torch and transformers, and pip would download those too.
_ALONE = ["webdataset", "braceexpand", "bitsandbytes", "flash-linear-attention", "fla-core", "einops"]
_GLIBC_MINORS = range(17, 29)  # pip matches a tag exactly, and torch's own wheels need glibc 2.28
_NATIVE_LIBRARY = re.compile(r"bitsandbytes/libbitsandbytes_(\w+)\.so")


def download(to: Path, python: str, processor: str) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--dest={to}", f"--constraint={_ROOT / 'constraints.txt'}", f"--python-version={python}"]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    command += [f"--platform={tag}_{processor}" for tag in tags]
    for packages in (_WITH_DEPENDENCIES, ["--no-deps", *_ALONE]):
        if subprocess.run([*command, *packages]).returncode:
            sys.exit(f"error: pip cannot download the wheels for Python {python} on {processor}")


def slim_bitsandbytes(wheel: Path, cuda: str) -> None:
    """Keeps only the libraries for the CPU and for one version of CUDA, which are a tenth of the wheel."""
    wanted = f"cuda{cuda.replace('.', '')}"
    slim = wheel.with_suffix(".slim")
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(slim, "w") as target:
        libraries = {each[0]: each[1] for each in map(_NATIVE_LIBRARY.fullmatch, source.namelist()) if each}
        if wanted not in libraries.values():
            sys.exit(f"error: bitsandbytes has no library for --cuda {cuda}: {', '.join(libraries.values())}")
        dropped = {name for name, kind in libraries.items() if kind not in ("cpu", wanted)}
        for member in (each for each in source.infolist() if each.filename not in dropped):
            content = source.read(member)
            if member.filename.endswith(".dist-info/RECORD"):
                lines = content.decode().splitlines(keepends=True)
                content = "".join(each for each in lines if each.split(",")[0] not in dropped).encode()
            target.writestr(member, content)
    slim.replace(wheel)


def main() -> None:
    parser = argparse.ArgumentParser("tools/gather_wheels", description=__doc__)
    parser.add_argument("python", nargs="?", default="3.12", help="default: 3.12")
    parser.add_argument("processor", nargs="?", default="x86_64", help="default: x86_64")
    parser.add_argument("--cuda", default="13.0", help="its torch.version.cuda; default: 13.0")
    parser.add_argument("--to", type=Path, default=_ROOT / ".wheels", help="the wheels in it are replaced")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        download(folder, options.python, options.processor)
        slim_bitsandbytes(next(folder.glob("bitsandbytes-*.whl")), options.cuda)
        sizes = {wheel.name: wheel.stat().st_size for wheel in folder.glob("*.whl")}
        mebibytes = sum(sizes.values()) / 2**20
        if sum(sizes.values()) >= MOST_BYTES:
            sys.exit(
                f"error: the wheels take {mebibytes:.0f} MiB, and must stay under {MOST_BYTES >> 20};"
                f" the largest is {max(sizes, key=sizes.__getitem__)}"
            )
        for old in options.to.glob("*.whl"):
            old.unlink()
        options.to.mkdir(parents=True, exist_ok=True)
        for wheel in sizes:
            shutil.move(folder / wheel, options.to)
    print(f"{len(sizes)} wheels, {mebibytes:.0f} MiB, in {options.to}; copy them with the project")


if __name__ == "__main__":
    main()
