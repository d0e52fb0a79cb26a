"""Real servers on loopback."""

import os
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import lmstream
from lmstream.data.files import storage
from tests.kit import STEADY, column, read_all
from tools import samples, tiny

pytestmark = pytest.mark.usefixtures("no_export")

TEXTS = [tiny.prose(200, seed) for seed in range(40)]


class Ranges(SimpleHTTPRequestHandler):
    def do_GET(self):
        wanted, server = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")), self.server
        if not (wanted and server.gives_ranges):
            return super().do_GET()
        content = Path(self.translate_path(self.path)).read_bytes()
        body = content[int(wanted[1]) : int(wanted[2]) + 1]
        fault = server.faults.pop() if server.faults else None
        if fault == "busy":
            return self.send_error(503)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{len(content)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        server.sent += self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def web(bench):
    server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *given: Ranges(*given, directory=bench.folder))
    server.url, server.gives_ranges, server.faults, server.sent = (
        f"http://127.0.0.1:{server.server_port}",
        True,
        [],
        0,
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv.zst", "a.parquet", "a.arrow", "files.zip", "a.tar.gz"])
def test_a_flaky_server_gives_every_text(bench, web, name):
    bench.write(name, samples.write(name, TEXTS))
    web.faults += ["busy", "cut"]
    assert [text.content for text in read_all(f"{web.url}/{name}?signature=x.y", 8000)] == TEXTS
    assert web.faults == []


def test_a_piece_costs_a_range_and_not_the_file(bench, web):
    bench.write("large.txt", tiny.prose(200_000) * 12)
    bench.cli("prepare", *bench.settings(f"data.train={web.url}/large.txt"), "--part", "7/13")
    assert 0 < web.sent < (bench.folder / "large.txt").stat().st_size / 5


def test_a_folder_on_a_server_without_ranges_trains_as_it_does_here(bench, web):
    web.gives_ranges = False
    bench.write("corpus/b.jsonl", samples.json_lines(TEXTS))
    remote = bench.train("train.steps=3", f"data.train={web.url}/corpus/", "run=runs/remote")
    assert column(remote, "batch") == column(bench.train("train.steps=3"), "batch")
    bench.cli("train", *bench.settings(f"data.train={web.url}/none.txt", "run=x")).refused("does not exist")


def test_a_lost_mount_is_waited_for(bench):
    def remount(activity, _):
        assert "a.txt: No such file" in activity
        if not bench.corpus.exists():
            (bench.folder / "away").rename(bench.corpus)

    file = storage.CorpusFile("a.txt", (bench.corpus / "a.txt").stat().st_size)
    bench.corpus.rename("away")
    assert (
        storage.StoredFile(str(bench.corpus), file, remount).read_at(0, 50) == tiny.prose(3000).encode()[:50]
    )


def test_a_run_on_s3_resumes_and_moves_to_a_local_copy(bench, monkeypatch):
    moto = pytest.importorskip("moto.server", reason="needs moto")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    environment = {
        "ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in (
        environment | {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    try:
        bench.write("corpus/sub/b.parquet", samples.parquet(TEXTS))
        bucket = storage.file_system("s3")
        bucket.mkdir("texts")
        bucket.put(str(bench.corpus), "texts/corpus", recursive=True)
        run = bench.train(*STEADY, "train.steps=2", "data.train=s3://texts/corpus")
        lmstream.resume(run, ["train.steps=4", "data.train=s3://texts/corpus/**", "data.cache=cold"])
        bench.cli("prepare", *bench.settings("data.train=s3://texts/none")).refused("does not exist")
    finally:
        server.stop()
    lmstream.resume(run, ["train.steps=6", "data.train=corpus"])
    assert column(run, "batch") == column(bench.train(*STEADY, "train.steps=6", "run=runs/local"), "batch")


def test_files_that_look_alike_in_two_places_do_not_share_shards(bench, web):
    for folder, text in [("en", "ab " * 99), ("de", "cd " * 99)]:
        os.utime(bench.write(f"{folder}/train.txt", text), (0, 0))
    one, other = (
        bench.cli("prepare", *bench.settings(f"data.train={web.url}/{name}"), "--json").json
        for name in ("en", "de")
    )
    assert (one["texts"], one["shards"] == other["shards"]) == (1, False)
    assert read_all(f"{web.url}/en")[0].content == "ab " * 99
