import subprocess
import sys
import threading
from dataclasses import dataclass, field

from lmstream.engine.tasks.causal import CausalEncoder
from tests.kit import builder_for
from tools import tiny

HOLDER = """
import pathlib, sys
from lmstream.data.cache import ShardLocks
locks = ShardLocks(pathlib.Path(sys.argv[1]))
print(all([locks.take(key) for key in sys.argv[2:]]), flush=True)
input()
"""


@dataclass(frozen=True)
class Counting(CausalEncoder):
    built: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    def encode(self, texts):
        self.built.release()
        return super().encode(texts)


def test_a_piece_that_another_process_has_locked_is_left_to_it_until_it_dies(spec, tmp_path):
    (tmp_path / "a.txt").write_text(tiny.prose(1400))
    with builder_for(
        tmp_path / "a.txt", CausalEncoder(spec, 32, "reject"), tmp_path / "theirs", piece_bytes=2000
    ) as theirs:
        expected = theirs.get(range(4))
    locked, encoder = [theirs.path(index).stem for index in (0, 2)], Counting(spec, 32, "reject")
    command = [sys.executable, "-c", HOLDER, tmp_path / "cache/shards/.claims", *locked]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other,
        builder_for(tmp_path / "a.txt", encoder, tmp_path / "cache", piece_bytes=2000) as ours,
    ):
        assert other.stdout.readline() == b"True\n"
        ours.request(range(4))
        ours.get([1, 3])
        assert [encoder.built.acquire(blocking=False) for _ in range(3)] == [True, True, False]
        ours.path(0).parent.mkdir(exist_ok=True)
        theirs.path(0).rename(ours.path(0))
        other.kill()
        found = ours.get([0, 2])
    assert [encoder.built.acquire(blocking=False) for _ in range(2)] == [True, False]
    assert [each.arrays["tokens"].tolist() for each in found] == [
        each.arrays["tokens"].tolist() for each in expected[::2]
    ]
