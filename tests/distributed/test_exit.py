"""A process of a distributed job exits with the run's code, whatever torch's threads are doing."""

import os
import subprocess
import sys

# Like a gloo thread that frees a tensor, this one takes the GIL from within C++ while Python shuts down.
BUSY_AT_EXIT = """
import atexit, runpy, sys, threading, torch

def multiply(matrix):
    while True:
        matrix @ matrix

for _ in range(4):
    threading.Thread(target=multiply, args=[torch.ones(30, 30)], daemon=True).start()
atexit.register(print, "cleaned up")
sys.argv = ["lmstream", "resume", "missing"]
runpy.run_module("lmstream", run_name="__main__")
"""


def test_a_thread_of_torch_cannot_abort_the_exit(tmp_path):
    job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    command = [sys.executable, "-c", BUSY_AT_EXIT]
    ended = subprocess.run(command, env=os.environ | job, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (2, "cleaned up\n"), ended.stderr
