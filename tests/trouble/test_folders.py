"""Writing a folder loses nothing, leaves nothing behind, and shows a private corpus to nobody."""

import errno
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from lmstream.base import atomic, disk
from tests.kit import OWN_MOUNTS, STEADY, can_run, same_weights

QUICK = [*STEADY, "train.steps=1", "eval.blocks=2"]
KILLED_WRITER = """
import os, sys
from pathlib import Path
from lmstream.base import atomic

rename = Path.rename
Path.rename = lambda path, to: os._exit(9) if path.suffix == ".partial" else rename(path, to)
with atomic.new_folder(Path(sys.argv[1])) as folder:
    (folder / "weights").write_text("new")
"""


def write_folder(path, text):
    with atomic.new_folder(path) as folder:
        (folder / "weights").write_text(text)


def kill_writer_at_last_rename(path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, path]).returncode == 9


def test_the_old_folder_survives_a_failed_second_rename(tmp_path, monkeypatch):
    write_folder(model := tmp_path / "model", "old")
    rename, calls = Path.rename, []

    def failing(path, to):
        calls.append(path)
        if len(calls) == 2:
            raise OSError(errno.EIO, "the disk failed")
        return rename(path, to)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError, match="the disk failed"):
        write_folder(model, "new")
    assert (os.listdir(tmp_path), (model / "weights").read_text()) == (["model"], "old")


def test_the_old_folder_comes_back_after_a_kill_between_the_renames(tmp_path):
    write_folder(model := tmp_path / "model", "old")
    (tmp_path / ".notes.partial").write_text("mine")
    kill_writer_at_last_rename(model)
    atomic.clear_leftovers(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [".notes.partial", "model"]
    assert (model / "weights").read_text() == "old"


def test_the_next_writer_removes_what_a_killed_one_left_but_not_a_live_ones_work(tmp_path):
    with atomic.new_folder(tmp_path / "slow") as live:
        (live / "weights").write_text("slow")
        kill_writer_at_last_rename(tmp_path / "first")
        kill_writer_at_last_rename(tmp_path / "second")
        write_folder(tmp_path / "second", "new")
    assert sorted(os.listdir(tmp_path)) == ["second", "slow"]
    assert (tmp_path / "slow/weights").read_text() == "slow"


@pytest.mark.parametrize("exists", [False, True])
def test_files_that_appear_at_the_target_meanwhile_stay(tmp_path, exists):
    to = tmp_path / "out"
    if exists:
        to.mkdir()
    with pytest.raises(OSError, match=r"exists|not empty"), atomic.new_folder(to) as folder:
        (folder / "weights").write_text("new")
        to.mkdir(exist_ok=True)
        (to / "weights").write_text("mine")
    assert (os.listdir(to), (to / "weights").read_text()) == (["weights"], "mine")


def test_export_and_fork_fill_the_shells_own_folder(bench, monkeypatch):
    run = bench.train(*QUICK)
    for command in ("export", "fork"):
        bench.write(f"{command}/.{command}.0123abcd.partial/weights", "a killed one's")
        monkeypatch.chdir(bench.folder / command)
        outcome = bench.cli(command, run, "--to", ".")
        assert outcome.code == 0, outcome.err
        assert os.listdir()
        assert not list(Path().glob(".*.partial"))
    assert bench.cli("resume", "train.steps=2").code == 0
    assert same_weights(bench.folder / "export", run / "model")


@pytest.mark.skipif(not can_run(*OWN_MOUNTS, "true"), reason="needs mount namespaces")
def test_an_empty_mount_point_is_filled(tmp_path):
    code = (
        "from pathlib import Path; from lmstream.base import atomic, disk\n"
        "with atomic.new_folder(disk.new_folder_path(Path('.'))) as new: (new / 'weights').touch()"
    )
    script = 'mount -t tmpfs none "$1" && cd "$1" && mkdir lost+found && "$2" -c "$3" && ls -A'
    ended = subprocess.run(
        [*OWN_MOUNTS, "sh", "-c", script, "sh", tmp_path, sys.executable, code],
        capture_output=True,
        text=True,
    )
    assert ended.stdout.split() == ["lost+found", "weights"], ended.stderr


@pytest.fixture
def public(bench, monkeypatch):
    """A folder that every user can enter, which pytest's are not, with the cache and a corpus in it."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "corpus.txt").write_bytes((bench.corpus / "a.txt").read_bytes())
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield folder
    os.umask(umask)


def readable_by_others(folder):
    """The files that a user of another group finds and can read."""
    found = []
    for path in folder.iterdir() if folder.stat().st_mode & stat.S_IXOTH else ():
        if path.is_dir():
            found += readable_by_others(path)
        elif path.stat().st_mode & stat.S_IROTH:
            found.append(path)
    return found


def test_nothing_that_is_made_from_a_private_corpus_is_readable_by_others(bench, public):
    corpus, run = public / "corpus.txt", public / "run"
    settings = [*QUICK, f"data.train={corpus}", f"checkpoint.remote={public / 'mirror'}"]
    corpus.chmod(0o600)
    bench.train(*settings, f"run={run}")
    assert bench.cli("fork", run, "--to", public / "fork").code == 0
    assert list(public.glob("cache/lmstream/shards/*/*.tar"))
    assert readable_by_others(public) == []


def test_a_public_corpus_leaves_its_run_open_and_a_shared_cache_stays_shared(bench, public):
    for name, mode in [("shared", 0o1777), ("mine", 0o755)]:
        (public / name / "shards").mkdir(parents=True)
        (public / name).chmod(mode)
        settings = [f"data.train={public / 'corpus.txt'}", f"data.cache={public / name}"]
        run = bench.train(*QUICK, *settings, f"run={public / 'runs' / name}")
        assert run / "model/model.safetensors" in readable_by_others(public)
        shards = set(public.glob(f"{name}/shards/*/*.tar"))
        assert shards
        assert shards & set(readable_by_others(public)) == (shards if name == "shared" else set())


def test_a_readable_file_in_a_closed_folder_is_private(public):
    files = [str(public / "corpus.txt")]
    assert disk.is_public(files)
    public.chmod(0o750)
    assert not disk.is_public(files)
    assert not disk.is_public(["s3://bucket/corpus.txt"])
