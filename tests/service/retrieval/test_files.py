"""Uploads that are refused, and files in a bucket. tests/store has what holds on both databases."""

import os
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import openai
import pytest

from raysponse.api.retrieval import files as routes
from raysponse.core.errors import StartupError
from raysponse.service.retrieval.files import Files
from support.documents import upload
from support.wire import refusal


class Bucket(BaseHTTPRequestHandler):
    """As much of S3 as obstore uses."""

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"content-length": len(body), "etag": '"e"'} | headers).items():
            self.send_header(name, str(value))
        self.send_header("last-modified", self.date_time_string())
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def serve(self):
        objects, parts = self.server.objects, self.server.parts
        key, query = urlsplit(self.path).path, parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.server.is_locked:
            self.answer(403)
        elif "uploads" in query:
            parts.clear()
            self.answer(200, b"<InitiateMultipartUploadResult><UploadId>u</UploadId></InitiateMultipartUploadResult>")
        elif "partNumber" in query:
            parts[int(query["partNumber"][0])] = body
            self.answer(200)
        elif "uploadId" in query:
            objects[key] = b"".join(parts[number] for number in sorted(parts))
            self.answer(200, b"<CompleteMultipartUploadResult><ETag>e</ETag></CompleteMultipartUploadResult>")
        elif "delete" in query:
            name = re.search(b"<Key>(.*)</Key>", body)[1]
            objects.pop(f"{key.rstrip('/')}/{name.decode()}", None)
            self.answer(200, b"<DeleteResult><Deleted><Key>%b</Key></Deleted></DeleteResult>" % name)
        elif key not in objects:
            self.answer(404)
        elif self.command == "HEAD":
            self.answer(200, objects[key])
        else:
            first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
            span = {"content-range": f"bytes {first}-{last}/{len(objects[key])}"}
            self.answer(206, objects[key][first : last + 1], **span)

    do_GET = do_HEAD = do_PUT = do_POST = serve

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Bucket)
    server.objects, server.parts, server.is_locked = {}, {}, False
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    yield server
    server.shutdown()


def test_files_go_to_a_bucket_and_earlier_ones_stay_readable(api, bucket, monkeypatch):
    earlier = upload(api.sdk, "a.txt", "Earlier.")
    monkeypatch.setattr(api.service, "files", Files(api.service.database, "s3://town/files"))
    api.call(api.service.files.check())
    for data in (b"", random.Random(0).randbytes(9 << 20)):
        id = upload(api.sdk, "b.bin", data)
        assert bucket.objects == {f"/town/files/{id}": data}
        assert api.sdk.files.content(id).read() == data
        api.sdk.files.delete(id)
    assert (bucket.objects, api.sdk.files.content(earlier).text) == ({}, "Earlier.")


def test_a_bucket_that_fails_is_an_error_and_never_an_empty_file(api, bucket, monkeypatch):
    monkeypatch.setattr(api.service, "files", Files(api.service.database, "s3://town"))
    id = upload(api.sdk, "a.txt", "Hello.")
    bucket.objects.clear()
    with pytest.raises(openai.InternalServerError, match="no longer stored"):
        api.sdk.files.content(id)
    api.sdk.files.delete(id)
    bucket.is_locked = True
    with pytest.raises(openai.InternalServerError, match="was not saved"):
        upload(api.sdk, "refused.txt", "Hello.")
    assert "refused.txt" not in [file.filename for file in api.sdk.files.list()]
    with pytest.raises(StartupError, match="can't be kept in s3://town"):
        api.call(api.service.files.check())


def test_no_bucket_is_opened_without_credentials(api, bucket, monkeypatch):
    monkeypatch.setattr("raysponse.store.retrieval.blobs.S3Store", None)  # So that nothing could ask for any.
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StartupError, match="no credentials"):
        api.call(Files(api.service.database, "s3://town").check())


@pytest.mark.parametrize(
    ("form", "data", "wanted"),
    [
        ({"purpose": "fun"}, b"a", (400, "purpose")),
        ({}, b"a", (400, "purpose")),
        ({"purpose": "batch", "expires_after[seconds]": "5"}, b"a", (400, "expires_after[seconds]")),
        ({"purpose": "batch"}, None, (400, "file")),
        ({"purpose": "batch"}, bytes(11), (413, "file")),
    ],
)
def test_a_bad_upload_names_its_field(api, monkeypatch, form, data, wanted):
    monkeypatch.setattr(routes, "MAX_FILE_BYTES", 10)
    assert refusal(api.http.post("/files", data=form, files=data and {"file": ("a.txt", data)})) == wanted


def test_a_form_that_is_cut_short_is_no_file(api):
    head = b'--b\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n'
    body = head % (b"purpose", b"") + b"batch\r\n" + head % (b"file", b'; filename="a"') + b"The first half"
    reply = api.http.post("/files", content=body, headers={"content-type": "multipart/form-data; boundary=b"})
    assert refusal(reply) == (400, "file")
