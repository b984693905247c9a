import hashlib
import http.server
import threading

import pytest

import dask_distinf as di
from dask_distinf.storage import files
from dask_distinf.storage.files import Location
from dask_distinf.storage.redaction import redact_credentials


class MockS3Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.objects`, and answers the next `server.conflict_count` writes with 409."""

    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        self.respond(200 if self.path in self.server.objects else 404)

    def do_GET(self):
        if "list-type" in self.path:
            self.respond(200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>")
        else:
            self.respond(403)

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        etag = self.get_etag()
        if self.server.conflict_count:
            self.server.conflict_count -= 1
            self.server.objects |= self.server.concurrent_objects
            self.respond(409, b"<Error><Code>ConditionalRequestConflict</Code><Message>Conflict</Message></Error>")
        elif self.headers.get("If-Match", etag) != etag or ("If-None-Match" in self.headers and etag):
            self.respond(412, b"<Error><Code>PreconditionFailed</Code></Error>")
        else:
            self.server.objects[self.path] = body
            self.respond(200)

    def get_etag(self):
        content = self.server.objects.get(self.path)
        return None if content is None else f'"{hashlib.sha256(content).hexdigest()}"'

    def respond(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", self.get_etag())
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(files, "_CONFLICT_RETRY_DELAYS", (0, 0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockS3Handler) as server:
        server.objects = {}
        server.concurrent_objects = {}
        server.conflict_count = 0
        server.address = f"127.0.0.1:{server.server_port}"
        server.storage_options = {"endpoint_url": f"http://{server.address}", "key": "test", "secret": "test"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def latest(server):
    return Location.from_url("s3://test/latest.json", server.storage_options)


def test_conflicting_conditional_writes_are_retried(server, latest):
    server.conflict_count = 2
    assert latest.create_exclusively()
    server.conflict_count = 2
    with latest.guard_replacement() as write:
        assert write(b"new")
    assert (server.objects, server.conflict_count) == ({"/test/latest.json": b"new"}, 0)


def test_retried_write_does_not_replace_winner_of_conflict(server, latest):
    server.conflict_count = 1
    server.concurrent_objects = {"/test/latest.json": b"winner"}
    with latest.guard_replacement() as write:
        assert not write(b"loser")
    assert not latest.create_exclusively()
    assert server.objects == server.concurrent_objects


def test_persistent_conflict_is_error_that_names_intact_path(server, latest):
    server.conflict_count = 100
    with pytest.raises(di.StorageError, match="Cannot write s3://test/latest.json: .*Conflict"):
        latest.create_exclusively()
    assert server.conflict_count == 96


@pytest.mark.parametrize(
    "url",
    [
        "http://{}/data/?sig=HUNTER2",
        "http://{}/data?HUNTER2",
        "http://HUNTER2@{}/data",
        "http://user:HUNTER2@{}/data",
        "s3://DUMMY:HUNTER2@bucket/data",
        "s3://DUMMY:HUNTER2/HUNTER2@bucket/data",
    ],
)
@pytest.mark.parametrize("read", [di.load, di.read_parquet])
def test_url_credentials_are_absent_from_errors(server, url, read):
    with pytest.raises(di.DistInfError) as caught:
        read(url.format(server.address), storage_options=server.storage_options if url.startswith("s3") else None)
    assert "HUNTER2" not in str(caught.value)
    assert "/data" in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "latest.json and test.json",
        "s3://test/env=test/test",
        "'test/data/part-?.parquet'",
        "/tmp/test/x",
        "http://host:8080/user@example.com/data",
        "abfs://container@account.dfs.core.windows.net/data",
    ],
)
def test_redaction_preserves_paths(text):
    assert redact_credentials(text, {"key": "test"}) == text


def test_redaction_masks_short_secret_as_word_and_long_secret_anywhere():
    options = {"key": "test", "secret": "a/long/secret/with/slashes"}
    text = "The key 'test' (key=test) is invalid for /a/long/secret/with/slashes/x."
    assert redact_credentials(text, options) == "The key '***' (key=***) is invalid for /***/x."
