"""The shared store on a real S3 server, behind a proxy that injects Amazon's failures."""

import http.client
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks.servers import SEAWEEDFS_EXECUTABLE, run_s3_server
from unmask.errors import UnmaskError
from unmask.jobs.store import storage_backend
from unmask.jobs.store.storage_backend import StorageBackend

pytestmark = pytest.mark.skipif(not SEAWEEDFS_EXECUTABLE, reason="needs SeaweedFS (`weed`)")


class FaultProxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward_request(self):
        server = self.server
        body = self.read_body()
        if self.command != "HEAD" and server.failure_count:
            server.failure_count -= 1
            return self.send_s3_error(400, "IncompleteBody")  # the client does not retry this
        if not server.can_list and "list-type" in self.path:
            return self.send_s3_error(403, "AccessDenied")
        connection = http.client.HTTPConnection(server.upstream)
        connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        if not server.can_list and response.status == 404:
            return self.send_s3_error(403, "AccessDenied")
        return self.send_reply(response.status, response.getheaders(), response.read())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def read_body(self):
        """Return the body as it was sent, with any chunk framing."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, size = b"", None
        while size != 0:
            size = int(line := self.rfile.readline(), 16)
            body += line + self.rfile.read(size + 2)
        return body

    def send_s3_error(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
        self.send_reply(status, [("Content-Length", len(body))], body)

    def send_reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with run_s3_server(tmp_path_factory.mktemp("s3")) as uri_and_credentials:
        yield uri_and_credentials


@pytest.fixture
def proxy(s3, monkeypatch):
    uri, credentials = s3
    for name, value in credentials.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(storage_backend, "UPLOAD_RETRY_DELAYS", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultProxy) as server:
        server.upstream = re.search(r"127\.0\.0\.1:\d+", uri)[0]
        server.uri = uri.replace(server.upstream, f"127.0.0.1:{server.server_port}")
        server.failure_count, server.can_list = 0, True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "weights").write_bytes(b"weights")
    return tmp_path / "weights"


def test_upload_retries_transient_failures(proxy, weights):
    backend, proxy.failure_count = StorageBackend(proxy.uri), 3
    backend.upload(weights, "store/a/weights")
    assert proxy.failure_count == 0
    assert backend.read("store/a/weights") == b"weights"


def test_upload_reports_a_persistent_outage(proxy, weights):
    proxy.failure_count = 1000
    with pytest.raises(UnmaskError, match=r"cannot use the job store.*injected"):
        StorageBackend(proxy.uri).upload(weights, "store/b/weights")


def test_try_upload_survives_an_outage_and_keeps_earlier_progress(proxy, weights):
    backend = StorageBackend(proxy.uri)
    assert backend.try_upload(weights, "unfinished/c")
    weights.write_bytes(b"later")
    proxy.failure_count = 2
    assert not backend.try_upload(weights, "unfinished/c")
    assert not backend.try_remove("unfinished/c")
    assert backend.read("unfinished/c") == b"weights"


def test_backend_works_without_list_permission(proxy, weights, tmp_path):
    backend, proxy.can_list = StorageBackend(proxy.uri), False
    assert backend.read("store/d/weights") is None
    assert not backend.download("store/d/weights", tmp_path / "copy")
    backend.upload(weights, "store/d/weights")
    assert backend.download("store/d/weights", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"weights"
    backend.remove("store/d/weights")
    assert backend.read("store/d/weights") is None
    with pytest.raises(UnmaskError, match="s3:ListBucket"):
        backend.list_entry_sizes("store")


def test_read_does_not_mistake_wrong_credentials_for_a_missing_key(proxy, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UnmaskError, match="cannot use the job store"):
        StorageBackend(proxy.uri).read("store/e/weights")
