"""The launch scripts in the docs, run with stand-ins for the programs that they call."""

import os
import re
import subprocess
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs/guides"


def scripts_of(page):
    return re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_documented(folder, page, word, programs, **environment):
    """Returns the script that holds the word, its exit code, and what the stand-ins printed."""
    [script] = [block for block in scripts_of(page) if word in block]
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    environment["PATH"] = f"{folder}:{os.environ['PATH']}"
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    return script, done.returncode, done.stdout


@pytest.mark.parametrize("page", ["long-runs.md", "large-models.md"])
def test_a_slurm_script_asks_for_memory_and_requeues_only_while_that_can_help(tmp_path, page):
    def requeues(code, **environment):
        programs = {"srun": f"exit {code}", "scontrol": 'echo "$@"'}
        script, exited, said = run_documented(
            tmp_path, page, "#SBATCH", programs, SLURM_JOB_ID="7", **environment
        )
        assert (exited, bool(re.search(r"^#SBATCH .*--mem=", script, re.MULTILINE))) == (code, True)
        return said == "requeue 7\n"

    codes = [0, 1, 2, 3, 4, 75, 137]
    assert [code for code in codes if requeues(code)] == [1, 75, 137]
    assert [code for code in codes if requeues(code, SLURM_RESTART_COUNT="50")] == [75]


def test_the_torchrun_command_has_only_flags_of_the_oldest_supported_torch(tmp_path):
    from torch.distributed.run import parse_args

    programs = {"torchrun": 'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" "$@"'}
    timeout, *arguments = run_documented(tmp_path, "large-models.md", "torchrun --", programs)[2].split()
    assert (timeout, [each for each in arguments if "shutdown" in each]) == ("900", [])
    parsed = parse_args(arguments)
    assert (parsed.module, parsed.training_script, parsed.training_script_args[0]) == (
        True,
        "lmstream",
        "train",
    )


def test_the_docs_set_the_interface_for_gloo_as_well_as_for_nccl():
    [script] = [block for block in scripts_of("large-models.md") if "SOCKET_IFNAME" in block]
    done = subprocess.run(["bash", "-c", f"{script}env"], env={}, capture_output=True, text=True)
    assert {"GLOO_SOCKET_IFNAME=eth0", "NCCL_SOCKET_IFNAME=eth0"} <= set(done.stdout.split())
