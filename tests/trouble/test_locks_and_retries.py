"""The small helpers under every lock, retry and linked copy."""

import errno
import fcntl
import os
import time
from itertools import islice

import pytest

from lmstream.base import disk
from lmstream.base.errors import StopRequested
from lmstream.base.locks import LockResult, locked
from lmstream.base.retries import attempts, backoff


def failing(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("create", [False, True])
def test_a_lock_keeps_others_out_until_its_block_ends(tmp_path, create):
    path = tmp_path / "lock" if create else tmp_path
    with locked(path, create=create) as first, locked(path, wait=False, create=create) as second:
        assert (first, second) == (LockResult.TAKEN, LockResult.BUSY)
    with locked(path, wait=False, create=create) as third:
        assert third is LockResult.TAKEN


@pytest.mark.parametrize(
    ("code", "result"), [(errno.ENOLCK, LockResult.UNSUPPORTED), (errno.EACCES, LockResult.BUSY)]
)
def test_a_file_system_without_locks_is_told_from_a_lock_held_over_smb(tmp_path, monkeypatch, code, result):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    with locked(tmp_path, wait=False) as lock:
        assert lock is result


def test_attempts_wait_out_each_pause_and_a_stop_ends_the_wait():
    def stop():
        raise StopRequested

    first, second, third = (time.monotonic() for _ in attempts([0.01, 0.06]))
    assert second - first >= 0.01
    assert third - second >= 0.06
    assert list(islice(backoff(1, 5), 5)) == [1, 2, 4, 5, 5]
    with pytest.raises(StopRequested):
        list(attempts([3600], stop))


def test_a_file_is_linked_or_else_copied_even_where_permissions_cannot_be_set(tmp_path, monkeypatch):
    source = tmp_path / "weights"
    source.write_bytes(b"12345")
    source.chmod(0o600)
    assert disk.link_or_copy(source, tmp_path / "new" / "linked") == 0
    assert source.samefile(tmp_path / "new" / "linked")
    monkeypatch.setattr(os, "link", failing(errno.EXDEV))
    assert disk.link_or_copy(source, tmp_path / "copy") == 5
    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr(os, "chmod", failing(errno.EPERM))
    disk.link_or_copy(source, tmp_path / "plain")
    assert (tmp_path / "plain").read_bytes() == b"12345"
