"""A corpus on a server that fails, refuses, or gets new commits."""

import json
import socket
import threading
import time
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from lmstream.base.errors import LmstreamError
from lmstream.base.progress import no_progress
from lmstream.data.files import storage
from lmstream.data.files.listing import list_corpus
from tests.kit import OPEN_ENDED, STEADY, checkpoint_steps, column, last_step, read_all, stored_status
from tools import tiny

QUICK = [*STEADY, "eval.every=off", "sample.every=off"]
REPO, URL = "owner/texts", "hf://datasets/owner/texts"
TEXT = tiny.prose(3000).encode()


def listing_code(url):
    with pytest.raises(LmstreamError) as failure:
        list_corpus("data.train", url)
    return failure.value.exit_code


def test_a_new_commit_does_not_reach_a_run_until_it_plans_anew(bench, hub):
    first = hub.commit(REPO, {"data/a.txt": TEXT})
    run = bench.train(*QUICK, "train.steps=2", f"data.train={URL}/data")
    newer = hub.commit(REPO, {"data/a.txt": TEXT[::-1], "data/b.txt": TEXT})
    assert bench.cli("resume", run, "train.steps=4", "data.cache=cold").code == 0
    assert column(run, "batch") == column(bench.train(*QUICK, "train.steps=4", "run=runs/local"), "batch")
    del hub.repos[REPO][first]  # as when a repository's history is squashed
    storage.file_system.cache_clear()
    bench.cli("resume", run, "train.steps=5").refused(first, "lmstream resume --replan")
    assert "already finished" in bench.cli("resume", run).out
    assert bench.cli("resume", run, "train.steps=5", "--replan").code == 0
    assert json.loads((run / "plan.json").read_text())["data.train"][0]["commits"] == {URL: newer}


@pytest.mark.parametrize("place", ["", "/data/*.txt", "@main/data/a.txt"])
def test_what_was_listed_is_what_is_read(hub, place):
    hub.commit(REPO, {"data/a.txt": TEXT})
    listing = list_corpus("data.train", URL + place)
    hub.commit(REPO, {"data/a.txt": TEXT[::-1]})
    [file] = listing.files
    assert file.name == ("a.txt" if place else "data/a.txt")
    assert storage.StoredFile(listing.root, file, no_progress).read() == TEXT


def test_a_run_whose_plan_names_no_commit_goes_on(bench, hub):
    hub.commit(REPO, {"a.txt": TEXT})
    run = bench.train(*QUICK, "train.steps=1", f"data.train={URL}")
    plan = json.loads((run / "plan.json").read_text())
    plan["data.train"][0].pop("commits", None)
    (run / "plan.json").write_text(json.dumps(plan))
    hub.commit(REPO, {"a.txt": TEXT, ".gitattributes": b"*"})
    assert bench.cli("resume", run, "train.steps=2").code == 0
    # The Hub answers for a private repository that a token no longer opens as for one that is not there.
    hub.repos.clear()
    assert "already finished" in bench.cli("resume", run).out
    assert bench.cli("resume", run, "train.steps=3").code == 1
    assert bench.cli("resume", run, "train.steps=3", "--replan").code == 1
    bench.cli("resume", run, "--replan", f"data.train={URL}-misspelt").refused("check the name")


def test_a_data_set_is_a_mistake_only_if_the_hub_says_so(hub):
    hub.commit(REPO, {"a.txt": TEXT})
    assert [listing_code(each) for each in (f"{URL}-misspelt", f"{URL}/none", f"{URL}@none")] == [2, 2, 2]
    with pytest.raises(LmstreamError, match="none does not exist"):
        list_corpus("data.train", f"{URL}/none")
    for fault in (503, "drop"):
        hub.fault = lambda path: fault  # noqa: B023
        assert listing_code(URL) == 1
    hub.fault = lambda path: None
    hub.gated.add(REPO)
    assert listing_code(URL) == 2


@pytest.mark.parametrize("place", ["a.txt", "corpus/", "corpus/*.txt"])
def test_a_web_server_that_is_down_or_busy_is_no_mistake(hub, place):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert listing_code(f"http://127.0.0.1:{closed.getsockname()[1]}/{place}") == 1
    for status, code in [(503, 1), (429, 1), (404, 2), (403, 2)]:
        hub.fault = lambda path: status  # noqa: B023
        assert listing_code(f"http://127.0.0.1:{hub.server_port}/{place}") == code


def test_a_web_folder_that_fails_for_a_moment_is_not_left_out(tmp_path):
    faults = ["/corpus/b/"]

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path in faults:
                faults.clear()
                return self.send_error(404)  # fsspec passes over it, as over a failed connection
            return super().do_GET()

        def log_message(self, *_):
            pass

    for name in ("a", "b"):
        (tmp_path / "corpus" / name).mkdir(parents=True)
        (tmp_path / "corpus" / name / "text.txt").write_bytes(TEXT)
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            listing = list_corpus("data.train", f"http://127.0.0.1:{server.server_port}/corpus/")
        finally:
            server.shutdown()
    assert ([file.name for file in listing.files], faults) == (["a/text.txt", "b/text.txt"], [])


def test_a_missing_bucket_or_key_stays_a_mistake(s3):
    urls = ("s3://missing/corpus/", "s3://missing/*.txt", "s3://bucket/missing.txt")
    assert list(map(listing_code, urls)) == [2, 2, 2]


def test_a_token_that_expires_gives_a_checkpoint_and_exit_1_until_it_is_renewed(bench, s3, monkeypatch):
    s3.files.pipe("bucket/corpus/a.txt", tiny.prose(600).encode())
    recipe = bench.settings(*QUICK, "train.steps=40", "data.train=s3://bucket/corpus/*.txt")
    s3.denied = lambda request: "HTTP_RANGE" in request
    bench.cli("train", *recipe).refused("credentials")
    s3.denied = lambda request: False

    def expired(request):
        return "Credential=test/" in request.get("HTTP_AUTHORIZATION", "") and last_step(bench.run)

    s3.expired = expired
    # With no room in the cache, each epoch reads the bucket again.
    outcome = bench.cli("train", *recipe, "data.cache_size=1kB")
    assert (outcome.code, "renew the credentials" in outcome.err) == (1, True), outcome.err
    assert checkpoint_steps(bench.run) == [last_step(bench.run)]
    assert bench.cli("resume", bench.run).code == 1
    s3.expired, s3.denied = s3.denied, expired
    assert bench.cli("resume", bench.run).code == 1
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "renewed")
    storage.file_system.cache_clear()  # as in a new process
    assert bench.cli("resume", bench.run, "data.cache_size=1GB").code == 0
    assert column(bench.run, "step") == list(range(1, 41))


def test_renewed_credentials_are_found_without_a_restart(s3, monkeypatch):
    s3.files.pipe("bucket/a.txt", TEXT)
    assert read_all("s3://bucket/a.txt")
    monkeypatch.setattr(storage, "_DENIED_PATIENCE_SECONDS", 5)
    s3.expired = lambda request: "Credential=test/" in request.get("HTTP_AUTHORIZATION", "")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "renewed")
    assert (
        storage.StoredFile("s3://bucket", storage.CorpusFile("a.txt", len(TEXT)), no_progress).read() == TEXT
    )


def test_an_expired_token_is_told_at_once_where_the_answer_has_no_words(s3):
    s3.files.pipe("bucket/a.txt", TEXT)
    s3.expired, began = (lambda request: True), time.monotonic()  # the answer to a HEAD is a bare 400

    def watch(*_):
        assert time.monotonic() - began < 5

    with pytest.raises(storage.AccessLostError):
        storage.StoredFile("s3://bucket", storage.CorpusFile("a.txt", len(TEXT)), watch).read()
    with pytest.raises(storage.AccessLostError):
        list_corpus("data.train", "s3://bucket/a.txt")


@pytest.mark.long  # a bucket is looked at only every ten seconds
def test_a_followed_bucket_gives_new_objects_and_appended_records(bench, s3):
    lines = [json.dumps({"text": tiny.prose(100, seed)}).encode() + b"\n" for seed in range(10)]
    s3.files.pipe({"bucket/texts/a.txt": TEXT, "bucket/texts/log.jsonl": b"".join(lines[:5])})
    settings = bench.settings(*QUICK, *OPEN_ENDED, "data.follow=true", "data.train=s3://bucket/texts")
    process = bench.fork("train", *settings)
    bench.wait_for(lambda: stored_status(bench.run).get("state") == "waiting", process)
    s3.files.pipe({"bucket/texts/b.txt": TEXT[::-1], "bucket/texts/log.jsonl": b"".join(lines)})
    bench.wait_for(lambda: stored_status(bench.run)["kept_texts"] >= 12, process)
    assert bench.cli("stop", bench.run).code == process.wait() == 0
    assert (stored_status(bench.run)["kept_texts"], stored_status(bench.run)["rejected_texts"]) == (12, 0)


CARD = b"""---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/a-*}
  - {split: validation, path: [en/b.txt]}
- config_name: ru
  data_files: ru/*.txt
- {config_name: uk, data_dir: uk}
---
"""


def test_a_run_from_before_cards_were_read_goes_on_with_the_card_s_files(bench, hub, monkeypatch):
    files = {"en/a-0.txt": TEXT, "ru/a.txt": tiny.prose(3000, 1, tiny.CYRILLIC).encode()}
    hub.commit(REPO, files | {"README.md": CARD})
    with monkeypatch.context() as earlier:
        earlier.setattr("lmstream.data.files.listing.find_dataset", lambda *_: None)
        earlier.setattr("lmstream.training.start.run_start.reading_rules", lambda: None)
        run = bench.train(*QUICK, "train.steps=1", f"data.train={URL}")
    outcome = bench.cli("resume", run, "train.steps=2", "train.batch_size=64")
    assert (outcome.code, "it goes on without ru/a.txt" in outcome.err) == (0, True), outcome.err
    blocks = bench.cli("peek", run, "--step", 2, "--json").json["blocks"]
    assert {name for block in blocks for name in block["sources"]} == {"en/a-0.txt"}


def test_a_dataset_by_name_gives_one_configuration_and_split_at_one_commit(bench, hub):
    def names(suffix, setting="data.train", **options):
        return [file.name for file in list_corpus(setting, URL + suffix, **options).files]

    files = dict.fromkeys(
        ["en/a-0.txt", "en/a-1.txt", "en/b.txt", "ru/test.txt", "uk/train.txt", "uk/test.txt"], TEXT
    )
    first = hub.commit(REPO, files | {"README.md": CARD})
    assert names("") == names(":en:train") == ["en/a-0.txt", "en/a-1.txt"]
    assert names("", "data.eval") == names("::validation") == ["en/b.txt"]
    assert names(":ru") == ["ru/test.txt"]
    assert (names(":uk"), names(":uk:test")) == (["train.txt"], ["test.txt"])
    bench.cli("prepare", *bench.settings(f"data.train={URL}:de")).refused("no configuration de", "en, ru")
    bench.cli("prepare", *bench.settings(f"data.train={URL}:en:test")).refused("no split test", "validation")

    run = bench.train(*QUICK, "train.steps=1", f"data.train={URL}:ru")
    hub.commit(REPO, files)
    storage.file_system.cache_clear()
    assert bench.cli("resume", run, "train.steps=2", "data.cache=cold").code == 0
    assert json.loads((run / "plan.json").read_text())["data.train"][0]["commits"] == {URL: first}
    assert names(":ru:test") == ["test.txt"]  # without a card, names decide
