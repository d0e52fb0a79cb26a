"""Whatever a script could use in a release is still there. Later code may add to it."""

import fcntl
import json
import os
import socket
import threading

import pytest

from lmstream.base import atomic
from tests.release.pinned import CASES, INTERFACES, OUTPUTS, name_of
from tools.checks.public_interface import describe_interface, field_names

# The facts of an interface.json that may differ on purpose, each with its new value.
INTENDED_CHANGES = {
    "default of train.compile": "auto",  # which is off on a CPU; true and false stay valid
    "default of train.lr": "auto",  # a stored run keeps its rate
    "default of train.batch_size": "auto",  # which is 8, as before, on up to 8 processes
    "default of data.replay": "auto",  # which is 0, as before, unless a chat model trains on documents
    "lmstream.train(config=)": {"position": 1, "default": None},  # a model and data may be given in its place
    "lmstream.train: required parameters": [],
    "lmstream peek: required flags": [],  # --steps or --worst may stand in for --step
}
# Settings may still name it, which test_released_runs.py tries, but it has no value any more.
RETIRED = {"default of data.version", "data.version=1"}


def test_every_command_flag_setting_and_python_name_is_as_released():
    now = describe_interface()
    assert INTENDED_CHANGES.keys() <= set().union(*INTERFACES.values())
    for commit, facts in INTERFACES.items():
        assert [name for name in facts if name not in {*now, *RETIRED}] == [], (
            f"removed or renamed since {commit}"
        )
        changed = {name: now[name] for name, value in facts.items() if now.get(name, value) != value}
        assert changed == {name: INTENDED_CHANGES.get(name, facts[name]) for name in changed}, commit


@pytest.mark.parametrize("output", OUTPUTS, ids=name_of)
def test_json_output_has_every_released_field(bench, released, output):
    released(output["case"], with_base_models=True)
    outcome = bench.cli(*output["command"].split())
    assert outcome.code == 0, outcome.err
    documents = [outcome.out] if "--json" in output["command"] else outcome.out.splitlines()
    assert set(output["fields"].split()) <= set(field_names(list(map(json.loads, documents))))


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        (["train.lr=fast"], 2),
        (["train.lr=1e30", "train.steps=1", "eval.every=off", "sample.every=off"], 3),
        (["train.max_time=0.001s", "train.steps=1000000"], 0),
        (["train.max_time=0.001s", "train.steps=1000000", "train.stop_exit_code=75"], 75),
    ],
    ids=["wrong-setting", "diverged", "stopped", "stopped-for-a-scheduler"],
)
def test_exit_codes_are_as_released(bench, released, settings, code):
    released("shards", with_base_models=True)
    assert bench.cli(*CASES["shards"]["command"], *settings).code == code


@pytest.mark.parametrize("sign_of_life", ["pid", "heartbeat"])
def test_a_run_that_the_release_still_holds_exits_four(bench, released, sign_of_life):
    """The release writes its name into run.lock once. After that it rewrites only status.json."""
    run, ended = released("lora"), threading.Event()
    holder = f"{os.getppid()} on {socket.gethostname()}" if sign_of_life == "pid" else "7 on elsewhere"

    def beat():
        while sign_of_life == "heartbeat" and not ended.wait(0.5):
            atomic.write_file(run / "status.json", (run / "status.json").read_bytes(), durable=False)

    with (run / "run.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(f"process {holder}", file=lock, flush=True)
        (heartbeat := threading.Thread(target=beat)).start()
        try:
            outcome = bench.cli("resume", run)
        finally:
            ended.set()
            heartbeat.join()
    assert (outcome.code, holder in outcome.err) == (4, True)
