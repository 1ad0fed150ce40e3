"""Models in a bucket of our own, on loopback. It speaks the XML API that S3 and Google Cloud Storage share."""

import hashlib
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants

from raysponse.core.errors import StartupError, TransientStartupError
from raysponse.core.progress import PROGRESS
from raysponse.core.source import bucket as bucket_module
from raysponse.core.source.model_source import ModelSource
from support.gguf_files import BYTE_LEVEL, llama_tensors, write_gguf

pytestmark = pytest.mark.usefixtures("own_cache")

WEIGHTS = np.random.default_rng(0).bytes(100_000)
MODEL = {"m/config.json": b"{}", "m/tokenizer.json": b"{}", "m/model.safetensors": WEIGHTS, "m/empty.txt": b""}
OTHERS = {"m/checkpoint-1/model.safetensors": b"old", "m/optimizer.pt": b"large", "m2/model.safetensors": b"other"}


def etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class Bucket(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        bucket, _, key = unquote(url.path)[1:].partition("/")
        self.server.authorizations.add(self.headers.get("Authorization", "")[:24])
        if self.server.status or bucket != "weights":
            self.send(self.server.status or 404, b"")
        elif key:
            self.send_object(key)
        else:
            self.send_listing(parse_qs(url.query).get("prefix", [""])[0])

    def send_listing(self, prefix):
        entries = [
            f"<Contents><Key>{key}</Key><Size>{len(data)}</Size><ETag>{etag(data)}</ETag>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for key, data in self.server.objects.items()
            if key.startswith(prefix)
        ]
        self.send(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())
        self.server.objects |= self.server.uploads

    def send_object(self, key):
        data = self.server.objects[key]
        if self.headers.get("If-Match", etag(data)) != etag(data):
            self.send(412, b"")
            return
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        part = data[first : last + 1]
        self.server.sent.append(len(part))
        place = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
        modified = "Thu, 01 Jan 2026 00:00:00 GMT"
        self.send(206, part, {"ETag": etag(data), "Content-Range": place, "Last-Modified": modified})

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """It is the proxy for every address too, so that no request of these tests can leave loopback."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Bucket, bind_and_activate=False)
    server.request_queue_size = 64
    server.server_bind()
    server.server_activate()
    vars(server).update(objects=MODEL | OTHERS, uploads={}, sent=[], authorizations=set(), status=None)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCE_"))]:
        monkeypatch.delenv(name)
    variables = {"AWS_ENDPOINT_URL": endpoint, "GOOGLE_BASE_URL": endpoint, "HOME": str(tmp_path)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(bucket_module.CLIENT, "proxy_url", endpoint)
    monkeypatch.setitem(bucket_module.RETRIES, "max_retries", 0)
    monkeypatch.setattr(bucket_module, "PART_BYTES", 30_000)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("url", ["s3://weights/m", "gs://weights/m/"])
def test_a_node_downloads_a_model_once_and_an_ingress_no_weights(bucket, url):
    ingress = ModelSource.fetch(url, weights=False)
    assert (ingress.has_weights, sum(bucket.sent)) == (False, 4)
    PROGRESS.begin("downloading")
    with ThreadPoolExecutor(4) as pool:
        replicas = list(pool.map(lambda _: ModelSource.fetch(url, weights=True), range(4)))
    assert [file.read_bytes() for replica in replicas for file in replica.weight_files] == [WEIGHTS] * 4
    assert (sum(bucket.sent), PROGRESS.share, replicas[0].commit) == (4 + len(WEIGHTS), 1, ingress.commit)
    assert bucket.authorizations == {""}


@pytest.mark.parametrize(
    ("url", "variables", "authorization"),
    [
        ("s3://weights/m", {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "s"}, "AWS4-HMAC-SHA256 Credent"),
        ("s3://weights/m", {"AWS_ROLE_ARN": "only half of what a role needs"}, ""),
        ("gs://weights/m", {"GOOGLE_BEARER_TOKEN": "token"}, "Bearer token"),
    ],
)
def test_credentials_come_from_the_environment_alone(bucket, monkeypatch, url, variables, authorization):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ModelSource.fetch(url, weights=True)
    assert bucket.authorizations == {authorization}


def test_new_weights_are_a_new_commit_and_a_node_keeps_the_last_through_an_outage(bucket):
    old = ModelSource.fetch("s3://weights/m", weights=True)
    bucket.objects["m/model.safetensors"] = b"new"
    bucket.sent.clear()
    new = ModelSource.fetch("s3://weights/m", weights=True)
    assert (new.weight_files[0].read_bytes(), old.weight_files[0].read_bytes(), bucket.sent) == (b"new", WEIGHTS, [3])
    bucket.status = 503
    assert ModelSource.fetch("s3://weights/m", weights=True) == new
    assert ModelSource.fetch("s3://weights/m", old.commit, weights=True) == old


def test_an_upload_during_the_download_gives_no_mixed_file(bucket):
    bucket.uploads = {"m/model.safetensors": WEIGHTS[::-1]}
    with pytest.raises(TransientStartupError, match="changed while it was downloaded"):
        ModelSource.fetch("s3://weights/m", weights=True)
    assert ModelSource.fetch("s3://weights/m", weights=True).weight_files[0].read_bytes() == WEIGHTS[::-1]


@pytest.mark.parametrize("url", ["s3://weights/g:q8_0", "gs://weights/g/m-Q8_0.gguf"])
def test_an_ingress_reads_only_the_header_of_a_gguf(bucket, tmp_path, monkeypatch, url):
    monkeypatch.setattr(bucket_module, "PART_BYTES", 8 << 20)
    large = llama_tensors() | {"output.weight": np.zeros((1 << 17, 32), np.float32)}
    file = write_gguf(tmp_path / "m.gguf", metadata=BYTE_LEVEL | {"general.file_type": 7}, tensors=large)
    bucket.objects = {"g/m-Q8_0.gguf": file.read_bytes(), "g/m-Q4_K_M.gguf": b"passed over"}
    ingress = ModelSource.fetch(url, weights=False)
    assert sum(bucket.sent) < file.stat().st_size / 3
    replica = ModelSource.fetch(url, weights=True)
    assert replica.description_fingerprint == ingress.description_fingerprint
    assert replica.weight_files[0].read_bytes() == file.read_bytes()


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize(
    ("path", "status", "kind", "sentence"),
    [
        ("weights/m", 503, TransientStartupError, "doesn't answer"),
        ("weights/m", 403, StartupError, "refuses a request with no credentials"),
        ("wieghts/m", None, StartupError, "doesn't exist"),
        ("weights/none", None, StartupError, "holds no model's files"),
    ],
)
def test_a_refusal_names_its_cause_and_only_an_outage_is_tried_again(bucket, scheme, path, status, kind, sentence):
    bucket.status = status
    with pytest.raises(StartupError, match=sentence) as refusal:
        ModelSource.fetch(f"{scheme}://{path}", weights=False)
    assert refusal.type is kind


def test_a_closed_port_is_an_outage(bucket):
    bucket.shutdown()
    bucket.server_close()
    with pytest.raises(TransientStartupError, match="doesn't answer"):
        ModelSource.fetch("s3://weights/m", weights=False)
