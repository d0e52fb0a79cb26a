"""Servers on loopback that can be made to fail: a stand-in for the Hub, and S3."""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from lmstream.data.files import search, storage

_FILE = re.compile(r"/(?:datasets/)?(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(
    r"/api/\w+/(?P<repo>[^/]+/[^/]+)(?:/(?P<call>revision|tree)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)
_EXPIRED = b"<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>"
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


def _sha(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.repos, self.gated, self.private = {}, set(), set()
        self.fault = lambda path: None  # gives a status to answer with, or "drop"

    def commit(self, repo, contents):
        sha = _sha(repr(contents).encode())
        self.repos.setdefault(repo, {}).update({"main": (sha, contents), sha: (sha, contents)})
        return sha


class _HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        if fault := hub.fault(path):
            return None if fault == "drop" else self._answer(fault)
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not asked or asked["repo"] not in hub.repos:
            return self._answer(401, X_Error_Code="RepoNotFound")
        if (revision := asked["revision"] or "main") not in hub.repos[asked["repo"]]:
            return self._answer(404, X_Error_Code="RevisionNotFound")
        sha, contents = hub.repos[asked["repo"]][revision]
        if asked.re is _API:
            siblings = [{"rfilename": name} for name in contents]
            info = {
                "id": asked["repo"],
                "sha": sha,
                "siblings": siblings,
                "private": asked["repo"] in hub.private,
            }
            found = self._tree(contents, asked["path"]) if asked["call"] == "tree" else info
            if found or not (contents or asked["path"]):
                return self._answer(200, json.dumps(found).encode())
        elif asked["repo"] in hub.gated:
            return self._answer(401, X_Error_Code="GatedRepo")
        elif (content := contents.get(asked["path"])) is not None:
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self._answer(206, content[int(part[1]) : int(part[2]) + 1])
            return self._answer(200, content, X_Repo_Commit=sha, ETag=_sha(content))
        return self._answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)

    do_HEAD = do_GET

    def do_POST(self):
        path, hub = urlsplit(self.path).path, self.server
        lines = list(map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines()))
        if fault := hub.fault(path):
            return self._answer(fault)
        repo, answer = "/".join(path.split("/")[3:5]), {}
        if path == "/api/repos/create":
            repo = f"{lines[0]['organization']}/{lines[0]['name']}"
            if repo not in hub.repos:
                hub.commit(repo, {})
                hub.private |= (
                    {repo} if lines[0].get("private") or lines[0].get("visibility") == "private" else set()
                )
            answer = {"url": f"https://huggingface.co/{repo}"}
        elif "/preupload/" in path:
            answer = {
                "files": [
                    {"path": each["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for each in lines[0]["files"]
                ]
            }
        elif "/commit/" in path:
            contents = dict(hub.repos[repo]["main"][1])
            for line in lines:
                if line["key"] == "file":
                    contents[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del contents[line["value"]["path"]]
            sha = hub.commit(repo, contents)
            answer = {"commitOid": sha, "commitUrl": f"https://huggingface.co/{repo}/commit/{sha}"}
        return self._answer(200, json.dumps(answer).encode())

    def _tree(self, contents, folder):
        below = {name: each for name, each in contents.items() if name.startswith(folder and f"{folder}/")}
        folders = {name.rpartition("/")[0] for name in below} - {folder}
        return [{"type": "directory", "path": name, "oid": "0"} for name in folders] + [
            {"type": "file", "path": name, "size": len(content), "oid": _sha(content)}
            for name, content in below.items()
            if "recursive=true" in self.path.lower() or name.rpartition("/")[0] == folder
        ]

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def impatient(monkeypatch):
    """One retry where a run would make many."""
    monkeypatch.setattr(search, "_LISTING_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(storage, "_DENIED_PATIENCE_SECONDS", 0.05)
    storage.file_system.cache_clear()
    yield
    storage.file_system.cache_clear()


@pytest.fixture
def hub(tmp_path, monkeypatch, impatient):
    """Every request of huggingface_hub goes to it, and that library's retries do not pause."""
    server, client = Hub(), type(huggingface_hub.get_session())

    def reroute(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=server.server_port)

    def open_client():
        return client(event_hooks={"request": [reroute]}, trust_env=False, verify=False)

    huggingface_hub.set_client_factory(open_client)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")  # which asks another server
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    huggingface_hub.set_client_factory(_http.default_client_factory)
    server.shutdown()
    server.server_close()


@pytest.fixture
def s3(monkeypatch, impatient):
    """Says that the token has expired where `expired(request)`, and refuses where `denied(request)`."""
    moto = pytest.importorskip("moto.server", reason="needs moto")
    import s3fs
    from werkzeug.serving import make_server

    backend = moto.DomainDispatcherApplication(moto.create_backend_app)

    def application(request, respond):
        for applies, status, body in [
            (server.expired, "400 Bad", _EXPIRED),
            (server.denied, "403 No", _DENIED),
        ]:
            if applies(request):
                respond(status, [("Content-Type", "application/xml")])
                return [] if request["REQUEST_METHOD"] == "HEAD" else [body]
        return backend(request, respond)

    server = make_server("127.0.0.1", 0, application, threaded=True)
    server.expired = server.denied = lambda request: False
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name, value in {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "EC2_METADATA_DISABLED": "true",
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "DEFAULT_REGION": "us-east-1",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server.files = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    server.files.mkdir("bucket")
    yield server
    server.expired = server.denied = lambda request: False
    server.files.rm("bucket", recursive=True)
    server.shutdown()
