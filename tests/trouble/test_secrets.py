"""Made-up passwords and tokens, planted in every setting that can hold one, and searched for everywhere."""

import base64
import json
import pickle
import re
import shutil
import stat
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest
import yaml
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_storage_options

import lmstream
from lmstream.base import secrets
from lmstream.base.config import dotted
from lmstream.base.migrations import with_redacted_messages
from lmstream.base.redaction import redact_text, redact_url
from lmstream.base.run_directory import RunDirectory
from lmstream.data import shard
from lmstream.run.checkpoint_store import find_damage, write_manifest
from lmstream.run.trackers.tracker import Tracker
from tests.kit import STEADY, alerts, column, journal
from tools import tiny

MARK = "zq7plant"  # in each part of every secret
PASSWORD, TOKEN, HOOK = f"{MARK}a/{MARK}b", f"{MARK}c/{MARK}d", f"{MARK}hook"
QUICK = [*STEADY, "checkpoint.every=2", "eval.blocks=4", "sample.every=off"]


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        login = "Basic " + base64.b64encode(f"me:{self.server.password}".encode()).decode()
        token = parse_qs(urlsplit(self.path).query).get("t")
        if self.headers.get("Authorization") == login or token == [self.server.token]:
            return super().send_head()
        return self.send_error(401)

    def log_message(self, *_):
        pass


class Vault(LocalFileSystem):
    """A local folder behind a password, which takes it as fsspec's FTP and SFTP do."""

    protocol = "vault"
    logins: ClassVar = []

    def __init__(self, username=None, password=None, **_):
        super().__init__()
        self.logins.append((username, password))

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(str(path))["path"]


@pytest.fixture
def web(bench, impatient, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *given: Guarded(*given, directory=bench.folder))
    server.password, server.token, host = PASSWORD, TOKEN, f"127.0.0.1:{server.server_port}"
    server.with_password = lambda name: f"http://me:{server.password}@{host}/{name}"
    server.with_token = lambda name: f"http://{host}/{name}?t={server.token}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    fsspec.register_implementation("vault", Vault, clobber=True)
    monkeypatch.setattr(secrets, "_urls", {})
    yield server
    server.shutdown()
    server.server_close()


def anew(bench, *arguments):
    """A command that knows no more than a new process would, and shows no secret."""
    secrets._urls.clear()
    outcome = bench.cli(*arguments)
    assert MARK not in outcome.out + outcome.err
    return outcome


def succeeds(bench, *arguments):
    outcome = anew(bench, *arguments)
    assert outcome.code == 0, outcome.err
    return outcome


def files_with_a_secret(folder):
    found = [path for path in folder.rglob("*") if path.is_file() and MARK.encode() in path.read_bytes()]
    assert not [path for path in folder.rglob("*") if MARK in path.name]
    return {str(path.relative_to(folder)): stat.S_IMODE(path.stat().st_mode) for path in found}


def planted(bench, web):
    return {
        "data.train": f"['{web.with_password('corpus/')}', '{web.with_token('more.txt')}']",
        "data.eval": web.with_token("valid.txt"),
        "eval.retain": web.with_password("general.txt"),
        "checkpoint.remote": f"vault://me:{PASSWORD}@127.0.0.1{bench.folder}/mirror",
        "notify.command": f"cat >> alerts.jsonl; echo bad key {HOOK} >&2; exit 7",
    }


def test_no_planted_secret_is_shown_exported_or_mirrored(bench, web):
    for name in ("more.txt", "valid.txt", "general.txt"):
        bench.write(name, f"{name} " + tiny.prose(3000)[len(name) * 9 :])

    def settings(*more):
        return bench.settings(*QUICK, *(f"{key}={url}" for key, url in planted(bench, web).items()), *more)

    assert "bad key REDACTED" in succeeds(bench, "train", *settings("train.steps=2")).err
    assert set(Vault.logins) == {("me", PASSWORD)}
    for command in [
        ["resume", bench.run, "train.steps=3"],
        ["status", bench.run],
        ["status", bench.run, "--json"],
        ["service", bench.run],
        ["fork", bench.run, "--to", "runs/fork", "train.steps=4"],
        ["resume", "runs/fork"],
        ["export", bench.run, "--to", "exported"],
        ["prepare", bench.run / "config.yaml", "--json"],
        ["dedup", bench.run / "config.yaml", "--to", "copies"],
    ]:
        succeeds(bench, *command)
    anew(bench, "service", *settings()).refused("data.train", "YAML")
    assert [alert["event"] for alert in alerts(bench.folder)].count("finish") == 3
    tracker = type("Any", (Tracker,), dict.fromkeys(Tracker.__abstractmethods__))(RunDirectory.at(bench.run))
    assert MARK not in repr(vars(tracker))
    assert files_with_a_secret(bench.folder) == {
        "runs/one/secrets.json": 0o600,
        "runs/fork/secrets.json": 0o600,
    }

    # On a new machine, with a password and a token that were renewed meanwhile.
    shutil.rmtree(bench.run)
    web.password, web.token = f"{MARK}e*?", f"{MARK}f"
    assert "restoring" in succeeds(bench, "train", *settings("train.steps=4")).out
    assert column(bench.run, "batch") == column(bench.folder / "runs/fork", "batch")
    assert {key for entry in journal(bench.run)[1:] for key in entry["settings"]} == {"train.steps"}
    assert set(files_with_a_secret(bench.folder)) == {"runs/one/secrets.json", "runs/fork/secrets.json"}


def test_a_secret_that_is_refused_or_lost_is_asked_for_and_can_be_renewed(bench, web):
    first = bench.settings(*QUICK, "train.steps=1", f"data.train={web.with_token('corpus/a.txt')}")
    succeeds(bench, "train", *first, f"notify.command=true {HOOK}")
    web.token = f"{MARK}new"
    assert "renew the credentials" in anew(bench, "resume", "train.steps=2").err
    assert "next start" in succeeds(bench, "set", f"data.train={web.with_token('corpus/a.txt')}").out
    succeeds(bench, "train", *first, "train.steps=2", f"notify.command=true {HOOK}")  # as a service would

    web.token, config = f"{MARK}typed", bench.run / "config.yaml"
    config.write_text(config.read_text().replace("a.txt?REDACTED", f"a.txt?t={web.token}"))
    succeeds(bench, "resume", "train.steps=3")
    assert files_with_a_secret(bench.folder) == {"runs/one/secrets.json": 0o600}

    (bench.run / "secrets.json").unlink()
    anew(bench, "resume", "train.steps=4").refused("a.txt?REDACTED", "give the setting again")
    outcome = succeeds(bench, "resume", "train.steps=4", f"data.train={web.with_token('corpus/a.txt')}")
    assert "no alert will be sent" in outcome.err
    assert column(bench.run, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("lost", [False, True], ids=["here", "only in its mirror"])
def test_a_run_that_an_earlier_release_stored_with_its_secrets_resumes_and_is_cleaned(bench, web, lost):
    web.token, mirror = f"{MARK}old", bench.folder / "mirror"
    given = [*QUICK, f"data.train={web.with_token('corpus/a.txt')}", f"notify.command=true {HOOK}"]
    expected = column(bench.train(*given, "train.steps=4", "run=runs/whole"), "batch")
    shutil.rmtree("runs/whole")
    bench.train(*given, "train.steps=2", f"checkpoint.remote={mirror}")
    (bench.run / "secrets.json").unlink()
    for name in ("run.json", "journal.jsonl", "config.yaml", "plan.json", "train.log"):
        for path in (bench.run / name, mirror / name):
            text = path.read_text().replace("?REDACTED", f"?t={web.token}")
            path.write_text(text.replace("REDACTED", f"true {HOOK}"))
    assert len(files_with_a_secret(bench.folder)) == 10
    if lost:
        shutil.rmtree(bench.run)
        succeeds(bench, "train", *bench.settings(*given, "train.steps=4", f"checkpoint.remote={mirror}"))
    else:
        succeeds(bench, "resume", "train.steps=4")
    assert column(bench.run, "batch") == expected
    assert files_with_a_secret(bench.folder) == {"runs/one/secrets.json": 0o600}


@pytest.mark.parametrize("token", [f"{MARK}old", TOKEN])
def test_a_token_in_an_earlier_checkpoint_or_evaluation_set_goes_no_further(bench, web, token):
    web.token = token
    for name in ("a.jsonl", "b.jsonl"):
        texts = [json.dumps({"text": tiny.prose(60, seed + 200 * (name < "b"))}) for seed in range(200)]
        bench.write(name, "\n".join(["not JSON", *texts]))
    given = [f"data.train={web.with_token('a.jsonl')}", f"data.eval={web.with_token('b.jsonl')}"]
    bench.train(*QUICK, *given, "train.steps=2")

    def as_released(text):
        """A message named a file by what follows the last slash of its URL."""
        text = re.sub(r"\w\.jsonl\?REDACTED,", lambda name: f"{name[0][:-9]}t={token},".split("/")[-1], text)
        return text.replace("?REDACTED", f"?t={token}")

    (bench.run / "secrets.json").unlink()
    [state] = bench.run.glob("checkpoints/*/state.json")
    for path in (state, *(bench.run / name for name in ("run.json", "journal.jsonl", "train.log"))):
        path.write_text(as_released(path.read_text()))
    (state.parent / "manifest.json").unlink()
    write_manifest(state.parent)
    arrays, notes = shard.unpack(stored := bench.run / "evaluation.tar")
    stored.write_bytes(shard.pack("evaluation", arrays, secrets.map_strings(notes, as_released)))
    assert len(files_with_a_secret(bench.folder)) == 5

    succeeds(bench, "fork", bench.run, "--to", "runs/fork")
    outcome = succeeds(
        bench, "resume", bench.run, "train.steps=3", f"checkpoint.remote={bench.folder}/mirror"
    )
    assert "not JSON" in outcome.err and column(bench.run, "step") == [1, 2, 3]
    assert find_damage(state.parent) is None
    assert set(files_with_a_secret(bench.folder)) == {"runs/one/secrets.json", "runs/fork/secrets.json"}


def test_the_messages_in_an_earlier_checkpoint_lose_their_tokens():
    messages = [f"a.jsonl?t={TOKEN}, line 3: not JSON", f"http://h/a?t={TOKEN}: binary", "why?.txt: binary"]
    cleaned = ["a.jsonl?REDACTED, line 3: not JSON", "http://h/a?REDACTED: binary", "why?.txt: binary"]
    assert with_redacted_messages({"texts": 3, "problems": messages}) == {"texts": 3, "problems": cleaned}


@pytest.mark.parametrize(
    "mistake",
    [
        "data.train=http://me:{secret}@{host}/corpus/a.txt",
        "data.train=http://{host}/corpus/a.txt?t={secret}",
        "data.train=[http://{host}/a.txt?t={secret},http://{host}/b.txt?t={secret}]",
        "data.train=ftp://me:{secret}@{host}/a.txt",
        "data.cache=http://me:{secret}@{host}/a",
        "checkpoint.remote=unknown://me:{secret}@{host}/a",
        "http://me:{secret}@{host}/a.txt",
    ],
)
def test_an_error_shows_no_secret(bench, web, mistake):
    mistake = mistake.format(secret=f"{MARK}/{MARK}", host=f"127.0.0.1:{web.server_port}")
    anew(bench, "train", *bench.settings(mistake)).refused("REDACTED")
    assert not files_with_a_secret(bench.folder)


def test_settings_cannot_be_printed_with_their_secrets(bench, web):
    config = lmstream.load_config(None, bench.settings(*map("=".join, planted(bench, web).items())))
    shown = [repr(config), config.model_dump_json(), json.dumps(config.model_dump()), f"{config.data.eval}"]
    assert MARK not in "".join([*shown, yaml.safe_dump(config.model_dump())])
    copy = dotted.with_changes(pickle.loads(pickle.dumps(config)), {"seed": 1})
    assert copy.data.eval.reveal() == web.with_token("valid.txt")


def test_files_that_differ_only_in_their_tokens_stay_apart(bench, web):
    urls = [f"http://127.0.0.1/get?t={MARK}{number}" for number in range(3)]
    data = lmstream.load_config(None, {"model.name": "a", "data.train": urls[:2], "data.eval": urls[2]}).data
    assert [secrets.reveal_url(str(url)) for url in (*data.train, data.eval)] == urls


@pytest.mark.parametrize(
    ("url", "redacted"),
    [
        ("https://me:a/b@host/a.txt", "https://REDACTED@host/a.txt"),
        ("https://me@mail:p@ss@host:80/a@b.txt", "https://REDACTED@host:80/a@b.txt"),
        ("https://token@host/a.txt", "https://REDACTED@host/a.txt"),
        ("https://host/a.txt?X-Amz-Expires=600&X-Amz-Signature=a/b", "https://host/a.txt?REDACTED"),
        ("https://host/get?code=abc&file=a.jsonl&part=2", "https://host/get?REDACTED&file=a.jsonl&part=2"),
        ("http://host:8000/a@b.txt", None),
        ("http://[::1]:8000/a@b.txt", None),
        ("hf://datasets/me/books@main:default:train", None),
        ("s3://bucket/a:b@c/part-?.txt", None),
        ("abfs://container@account/run", None),
        ("/data/what?.txt", None),
    ],
)
def test_only_the_secret_parts_of_a_url_are_redacted(url, redacted):
    assert redact_url(url) == (redacted or url)
    message = "cannot read [{0},'{0}']: no"
    assert redact_text(message.format(url)) == message.format(redacted or url)


def test_a_refused_resume_leaves_the_stored_secrets_as_they_were(bench, web):
    succeeds(bench, "train", *bench.settings(*QUICK, "train.steps=1", f"notify.command=true {HOOK}"))
    before = (bench.run / "secrets.json").read_bytes()
    bench.write("corpus/new.txt", tiny.prose(100))
    anew(bench, "resume", "train.steps=2", "notify.command=true other").refused("new.txt")
    assert (bench.run / "secrets.json").read_bytes() == before
    assert files_with_a_secret(bench.folder) == {"runs/one/secrets.json": 0o600}


def test_the_status_of_an_earlier_release_shows_no_token(bench):
    run = bench.train(*QUICK, "train.steps=1")
    warnings = [f"data.eval: 1 bad text skipped:\n  b.jsonl?t={TOKEN}, line 1: not JSON"]
    stored = json.loads((run / "status.json").read_text())
    (run / "status.json").write_text(json.dumps(stored | {"warnings": warnings}))
    assert "b.jsonl?REDACTED, line 1" in succeeds(bench, "status", run, "--json").out
