"""A corpus on a web server that compresses its answers, or that only a proxy can reach."""

import base64
import gzip
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lmstream.base.errors import LmstreamError
from lmstream.base.progress import no_progress
from lmstream.data.files import storage
from lmstream.data.files.listing import list_corpus
from tools import tiny

TEXT = tiny.prose(3000).encode()


class Compressing(BaseHTTPRequestHandler):
    """Gives ranges of the compressed file to whoever accepts gzip, as RFC 9110 says. It is a proxy too."""

    def do_GET(self):
        self.server.paths.append(self.path)
        if self.headers.get("Proxy-Authorization") != self.server.login:
            return self.send_error(407)
        compress = "gzip" in self.headers.get("Accept-Encoding", "")
        body = gzip.compress(TEXT, mtime=0) if compress else TEXT
        self.send_response(206 if "Range" in self.headers else 200)
        if "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_header("Content-Range", f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}")
            body = body[first : last + 1]
        if compress:
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(impatient):
    with ThreadingHTTPServer(("127.0.0.1", 0), Compressing) as server:
        server.paths, server.login, server.host = [], None, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed_host():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


def middle_of(host):
    listing = list_corpus("data.train", f"http://{host}/a.txt")
    return storage.StoredFile(listing.root, listing.files[0], no_progress).read_at(100, 1000)


def test_a_server_that_compresses_ranges_gives_the_bytes_of_the_file(server):
    assert middle_of(server.host) == TEXT[100:1100]


@pytest.mark.parametrize(("variable", "scheme"), [("HTTP_PROXY", "http://"), ("http_proxy", "")])
def test_a_corpus_is_read_through_the_proxy(server, closed_host, monkeypatch, variable, scheme):
    server.login = "Basic " + base64.b64encode(b"me:hunter2").decode()
    monkeypatch.setenv(variable, f"{scheme}me:hunter2@{server.host}")
    assert middle_of(closed_host) == TEXT[100:1100]
    assert set(server.paths) == {f"http://{closed_host}/a.txt"}


def test_a_host_in_no_proxy_is_read_directly(server, closed_host, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://{closed_host}")
    monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
    assert middle_of(server.host) == TEXT[100:1100]


@pytest.mark.parametrize(
    ("proxy", "words"),
    [
        ("http://me:hunter2@{live}", "Proxy Authentication Required"),
        ("http://me:hunter2@{closed}", "through the proxy"),
    ],
)
def test_a_proxy_that_fails_is_named_without_its_password(server, closed_host, monkeypatch, proxy, words):
    server.login, hosts = "another", {"live": server.host, "closed": closed_host}
    monkeypatch.setenv("HTTP_PROXY", proxy.format(**hosts))
    with pytest.raises(LmstreamError) as failure:
        middle_of(server.host)
    assert words in str(failure.value) and "hunter2" not in str(failure.value)
