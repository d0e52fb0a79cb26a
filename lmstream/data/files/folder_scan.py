"""Reads what a local folder holds, and checks that folders still hold the same.

The check is a process of its own, which runs this file. So the file imports only the standard library.
"""

import hashlib
import marshal
import os
import stat
import subprocess
import sys
from array import array
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

_ENTRIES_A_REPORT = 4096
_UNCHANGED = b"="  # the check ends with this. Where SIGCHLD is ignored, every exit status reads as 0.
_NOTHING = os.stat_result([0] * 10, {"st_mtime_ns": 0})


class FolderScan(NamedTuple):
    """The entries of a folder, in the order of their names. A symbolic link is not followed."""

    path: str
    names: list[str]
    modes: "array[int]"  # 0 for an entry that has just gone, or cannot be looked at
    sizes: "array[int]"
    times: list[int]  # of the last change, in nanoseconds

    def digest(self) -> bytes:
        """Covers all that a listing learns from the folder, with the targets of its links."""
        links = (name for name, mode in zip(self.names, self.modes, strict=True) if stat.S_ISLNK(mode))
        targets = [_target(os.path.join(self.path, name)) for name in links]
        found = (
            os.path.realpath(self.path),
            "/".join(self.names),
            self.modes,
            self.sizes,
            self.times,
            targets,
        )
        return hashlib.sha256(marshal.dumps(found, 2)).digest()  # later versions depend on reference counts


def scan_folder(path: str, on_entries: Callable[[int], object]) -> FolderScan:
    """`on_entries` is given the number of entries that were read since its last call."""
    scan = FolderScan(path, sorted(os.listdir(path)), array("I"), array("q"), [])
    descriptor = os.open(path, os.O_RDONLY)  # so that the kernel need not find the folder for each entry
    try:
        for first in range(0, len(scan.names), _ENTRIES_A_REPORT):
            names = scan.names[first : first + _ENTRIES_A_REPORT]
            for name in names:
                try:
                    found = os.lstat(name, dir_fd=descriptor)
                except OSError:
                    found = _NOTHING
                scan.modes.append(found.st_mode)
                scan.sizes.append(found.st_size)
                scan.times.append(found.st_mtime_ns)
            on_entries(len(names))
    finally:
        os.close(descriptor)
    return scan


def are_unchanged(
    digests: Mapping[str, bytes], meanwhile: Callable[[], object], on_progress: Callable[[int], object]
) -> bool:
    """Whether each folder still has its digest. Another process finds out, while this one does `meanwhile`.

    A thread would not do: it would wait for the interpreter's lock after each of a million system calls.
    """
    command = [sys.executable, "-I", "-S", __file__]
    try:
        process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError:
        return False
    with process:
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(marshal.dumps(dict(digests)))
            meanwhile()
            entries = 0
            while reports := process.stdout.read(_ENTRIES_A_REPORT):
                if reports.endswith(_UNCHANGED):
                    return True
                entries += len(reports) * _ENTRIES_A_REPORT
                on_progress(entries)
            return False
        finally:
            process.kill()


def _target(link: str) -> tuple[str, int, int, int] | None:
    try:
        found = os.stat(link)
    except OSError:
        return None
    return os.path.realpath(link), found.st_mode, found.st_size, found.st_mtime_ns


def _check(digests: Mapping[str, bytes]) -> bool:
    """Reports its progress in single bytes, so that the pipe does not fill while nobody reads it."""
    unreported = 0

    def report(entries: int) -> None:
        nonlocal unreported
        reports, unreported = divmod(unreported + entries, _ENTRIES_A_REPORT)
        if reports:
            os.write(sys.stdout.fileno(), bytes(reports))

    return all(scan_folder(path, report).digest() == digest for path, digest in digests.items())


if __name__ == "__main__" and _check(marshal.loads(sys.stdin.buffer.read())):
    os.write(sys.stdout.fileno(), _UNCHANGED)
