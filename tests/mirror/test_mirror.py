"""A mirror in a folder, and on a real S3 server on loopback."""

import json
import shutil
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmstream
from lmstream.base.run_directory import RunDirectory
from lmstream.run.checkpoint_store import find_damage
from lmstream.run.events import Replanned, Rollback, to_line
from lmstream.run.journal import Journal
from lmstream.run.mirror.layout import MirrorState, mirror_state
from lmstream.run.mirror.storage import RemoteFolder
from tests.kit import ENDLESS, NOTIFY, STEADY, alerts, checkpoint_steps, column, same_weights, stored_status

QUICK = [*STEADY, "checkpoint.every=2", "eval.every=off", "sample.every=off"]


@pytest.fixture
def mirror(bench):
    (bench.folder / "volume").mkdir()
    return bench.folder / "volume" / "one"


def settings(bench, mirror, steps, *overrides):
    return bench.settings(*QUICK, f"checkpoint.remote={mirror}", f"train.steps={steps}", *overrides)


def train(bench, mirror, steps, *overrides):
    outcome = bench.cli("train", *settings(bench, mirror, steps, *overrides))
    assert outcome.code == 0, outcome.err
    return outcome


def is_as_if_uninterrupted(bench, steps, *overrides):
    whole = bench.train(*QUICK, f"train.steps={steps}", "run=runs/whole", *overrides)
    return column(bench.run, "loss") == column(whole, "loss") and same_weights(
        bench.run / "model", whole / "model"
    )


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def spoil(checkpoint):
    largest = max(checkpoint.iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-4] + b"oops")


@pytest.fixture
def s3(monkeypatch):
    """Holds an upload to a path in `held` until the test ends."""
    moto = pytest.importorskip("moto.server", reason="needs moto")
    from werkzeug.serving import make_server

    backend, ended = moto.DomainDispatcherApplication(moto.create_backend_app), threading.Event()

    def application(request, respond):
        if request["REQUEST_METHOD"] == "PUT" and request["PATH_INFO"] in server.held:
            server.held.remove(request["PATH_INFO"])
            ended.wait()
        return backend(request, respond)

    server = make_server("127.0.0.1", 0, application, threaded=True)
    server.held = set()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name, value in {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "EC2_METADATA_DISABLED": "true",
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "DEFAULT_REGION": "us-east-1",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    yield server
    ended.set()
    server.shutdown()


@pytest.mark.long
def test_killed_during_an_upload_and_deleted_a_run_resumes_from_s3(bench, s3):
    import s3fs

    url = "s3://runs/one"
    bench.cli("train", *settings(bench, url, 2)).refused(url, "bucket")
    (bucket := s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)).mkdir("runs")
    train(bench, url, 2)
    s3.held.add("/runs/one/checkpoints/step-00000004/state.json")
    process = bench.spawn(
        "train", *settings(bench, url, 0, ENDLESS, "checkpoint.every=off"), "checkpoint.milestones=[4]"
    )
    bench.wait_for(lambda: not s3.held, process)
    process.kill()
    process.wait()
    assert bucket.ls("runs/one/checkpoints/step-00000004")
    shutil.rmtree(bench.run)

    assert "fetching checkpoints/step-00000002" in train(bench, url, 8, "checkpoint.keep=2").out
    assert is_as_if_uninterrupted(bench, 8)
    bucket.get("runs/one", str(copy := bench.folder / "copy"), recursive=True)
    assert files_in(copy / "checkpoints") == files_in(bench.run / "checkpoints")
    assert same_weights(copy / "model", bench.run / "model")


def test_a_finished_run_is_all_there_with_the_same_rotation(bench, mirror):
    train(
        bench, mirror, 10, "checkpoint.keep=2", "checkpoint.milestones=[3]", "eval.every=5", "sample.every=5"
    )
    here, there = files_in(bench.run), files_in(mirror)
    assert here.keys() - there.keys() == {"run.lock"}
    assert {name for name in there if there[name] != here.get(name)} == {"model/manifest.json"}
    assert checkpoint_steps(mirror) == [3, 8, 10]
    assert (stored_status(mirror)["state"], stored_status(mirror)["mirrored_step"]) == ("finished", 10)


def test_a_restore_takes_only_what_it_needs_and_the_milestones_stay_there(bench, mirror):
    train(bench, mirror, 8, "checkpoint.milestones=[1]")
    bench.cli("resume", bench.run, f"data.train={bench.write('other.txt', 'text')}").refused("not the corpus")
    shutil.rmtree(bench.run)
    train(bench, mirror, 10, "checkpoint.milestones=[1]")
    assert 1 not in checkpoint_steps(bench.run)
    assert checkpoint_steps(mirror) == [1, 6, 8, 10]


def test_a_lora_run_comes_back_with_its_base_model(bench, mirror):
    train(bench, mirror, 2, "lora.rank=2")
    shutil.rmtree(bench.run)
    assert "fetching base" in (said := train(bench, mirror, 4, "lora.rank=2").out)
    assert "mirrored base" not in said
    assert is_as_if_uninterrupted(bench, 4, "lora.rank=2")


def test_a_damaged_checkpoint_there_is_passed_over_and_then_replaced(bench, mirror):
    train(bench, mirror, 4)
    spoil(mirror / "checkpoints/step-00000004")
    shutil.rmtree(bench.run)
    assert "step-00000004" in train(bench, mirror, 6).err
    assert is_as_if_uninterrupted(bench, 6)
    assert [find_damage(each) for each in (mirror / "checkpoints").iterdir()] == [None] * 3


def test_a_mirror_that_cannot_be_read_never_means_starting_again(bench, mirror):
    train(bench, mirror, 2)
    shutil.rmtree(bench.run)
    mirror.parent.rename("unmounted")
    bench.cli("train", *settings(bench, mirror, 4)).refused(str(mirror), "parent folder")
    (bench.folder / "unmounted").rename(mirror.parent)
    spoil(mirror / "checkpoints/step-00000002")
    before = files_in(mirror)
    bench.cli("train", *settings(bench, mirror, 4)).refused("every checkpoint of the mirror is damaged")
    bench.cli("resume", bench.run, "checkpoint.remote=null").refused("damaged")
    assert files_in(mirror) == before


@pytest.mark.parametrize("last", ["journal.jsonl", "checkpoints/step-00000004/manifest.json"])
def test_a_restore_that_is_broken_off_goes_on(bench, mirror, monkeypatch, last):
    train(bench, mirror, 4)
    shutil.rmtree(bench.run)
    get = RemoteFolder.get

    def failing(folder, name, path):
        get(folder, name, path)
        if name == last:
            raise ConnectionResetError("the line went dead")

    with monkeypatch.context() as patch:
        patch.setattr(RemoteFolder, "get", failing)
        assert bench.cli("train", *settings(bench, mirror, 6)).code == 1
    assert "fetching checkpoints/step-00000004" in train(bench, mirror, 6).out
    assert is_as_if_uninterrupted(bench, 6)


def test_a_machine_that_comes_back_goes_on_from_where_another_got_to(bench, mirror):
    train(bench, mirror, 2)
    train(bench, mirror, 6, "run=runs/elsewhere")
    assert column(bench.run, "step") == [1, 2]
    assert "step 5 " not in train(bench, mirror, 8).out
    assert is_as_if_uninterrupted(bench, 8)


def test_what_is_not_this_runs_mirror_is_left_alone(bench, mirror):
    train(bench, mirror, 2)
    before, other = files_in(mirror), bench.train(*QUICK, "train.steps=2", "run=runs/other")
    bench.cli("resume", other, f"checkpoint.remote={mirror}").refused("holds another run")
    assert files_in(mirror) == before
    bench.write("volume/project/config.yaml", "theirs: 1")
    bench.cli("train", *settings(bench, "volume/project", 2, "run=new")).refused("holds another run")
    bench.cli("train", *settings(bench, "new/mirror", 2, "run=new")).refused("lies within")
    bench.cli("check", *settings(bench, "nosuch://a", 2, "run=new")).refused("nosuch")


def test_a_lost_mirror_costs_no_training_but_is_no_clean_end(bench, mirror):
    train(bench, mirror, 2)
    mirror.parent.rename("unmounted")
    outcome = bench.cli("train", *settings(bench, mirror, 6, NOTIFY))
    assert (outcome.code, checkpoint_steps(bench.run)) == (1, [2, 4, 6])
    assert "keep this disk" in outcome.err
    assert "failed mirror" in [alert["event"] for alert in alerts(bench.folder)]
    (bench.folder / "unmounted").rename(mirror.parent)
    assert lmstream.resume(bench.run)["state"] == "finished"
    assert checkpoint_steps(mirror) == [2, 4, 6]


def test_a_checkpoint_that_was_rolled_back_is_not_gone_on_from(bench, mirror):
    train(bench, mirror, 4)
    shutil.rmtree(bench.run)
    # This is what a machine leaves if it vanishes between sending the journal and rotating.
    details = {
        "from_step": 4,
        "well_through": 2,
        "reason": "",
        "passed_over": [[0, [], 0]] * 2,
        "gave_up": True,
    }
    Journal(RunDirectory.at(mirror)).append(Rollback(step=2, **details))
    assert "step 3 " in train(bench, mirror, 5, "checkpoint.every=off").out
    assert checkpoint_steps(mirror) == [2, 5]
    assert json.loads((mirror / "checkpoints/step-00000005/state.json").read_bytes())["rollbacks"] == 1


@given(st.lists(st.integers(0, 1), max_size=3), st.lists(st.integers(0, 1), max_size=3), st.booleans())
def test_only_a_history_that_holds_all_of_the_other_may_replace_it(ours, theirs, has_later_step):
    def lines(numbers):
        return [to_line(Replanned(step=0, time=0, number=number)).encode() for number in numbers]

    state = mirror_state(lines(ours), lines(theirs), has_later_step)
    assert (state == MirrorState.NOT_AHEAD) == (ours[: len(theirs)] == theirs and not has_later_step)
    assert state != MirrorState.AHEAD or theirs[: len(ours)] == ours


def test_a_mirror_that_was_added_later_brings_a_lost_journal_back(bench, mirror):
    run = bench.train(*QUICK, "train.steps=2")
    assert bench.cli("resume", "train.steps=3", f"checkpoint.remote={mirror}").code == 0
    (run / "journal.jsonl").write_text("")
    outcome = bench.cli("resume", "train.steps=4")
    assert (outcome.code, column(run, "step")) == (0, [1, 2, 3, 4]), outcome.err
