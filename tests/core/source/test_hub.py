"""Models on a hub of our own, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import HfFileSystem, constants

from raysponse.core.errors import StartupError, TransientStartupError
from raysponse.core.progress import PROGRESS
from raysponse.core.source.model_source import ModelSource
from support.gguf_files import BYTE_LEVEL, llama_tensors, write_gguf

pytestmark = pytest.mark.usefixtures("own_cache")

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    """Serves the folders in `server.root` as repositories, and counts the bytes of their files that it sends."""

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        repository, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?(.*)", path).groups()
        folder = self.server.root / repository
        files = {file.name: file.stat().st_size for file in folder.glob("*")}
        entries = [{"type": "file", "path": name, "size": size, "oid": name} for name, size in files.items()]
        if self.server.is_down:
            self.send(503, b"")
        elif not files:
            self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif rest.startswith("resolve/"):
            self.send_file((folder / rest.split("/", 2)[2]).read_bytes())
        elif rest.startswith("tree/"):
            self.send(200, json.dumps(entries).encode())
        elif rest.startswith("paths-info/"):
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.send(200, json.dumps([entry for entry in entries if entry["path"] in asked]).encode())
        else:
            info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.send(200, json.dumps(info).encode())

    do_GET = do_HEAD = do_POST = answer

    def send_file(self, data):
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked:
            data = data[int(asked[1]) : int(asked[2]) + 1]
        if self.command == "GET":
            self.server.sent += len(data)
        self.send(206 if asked else 200, data, headers)

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root = tmp_path / "repositories"
    server.sent = 0
    server.is_down = False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "downloads"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    HfFileSystem.clear_instance_cache()
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def repository(hub, name, **texts):
    folder = hub.root / name
    folder.mkdir(parents=True)
    for stem, content in texts.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def test_an_ingress_reads_only_a_header_and_agrees_with_a_replica_which_later_needs_no_hub(hub, monkeypatch):
    folder = repository(hub, "maker/m-GGUF", config={})
    large = llama_tensors() | {"output.weight": np.zeros((1 << 18, 32), np.float32)}
    file = write_gguf(folder / "m-Q8_0.gguf", metadata=BYTE_LEVEL | {"general.file_type": 7}, tensors=large)
    write_gguf(folder / "m-Q4_K_M.gguf", metadata=BYTE_LEVEL | {"general.file_type": 15})

    ingress = ModelSource.fetch("maker/m-GGUF:q8_0", weights=False)
    assert (ingress.has_weights, hub.sent < file.stat().st_size / 3) == (False, True)
    replica = ModelSource.fetch("hf.co/maker/m-GGUF:Q8_0", weights=True)
    assert (replica.commit, replica.description_fingerprint) == (ingress.commit, ingress.description_fingerprint)
    assert [file.name for file in replica.weight_files[0].parent.iterdir()] == ["m-Q8_0.gguf"]
    assert ModelSource.fetch("maker/m-GGUF", weights=False).gguf.file_type == "Q4_K_M"

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ModelSource.fetch("maker/m-GGUF:Q8_0", weights=True).gguf == replica.gguf


def test_an_adapter_on_the_hub_brings_its_base_and_has_one_fingerprint_with_weights_or_without(hub):
    base = repository(hub, "maker/base", config={"vocab_size": 8}, tokenizer={})
    adapter = repository(hub, "me/tuned", config={}, adapter_config={"base_model_name_or_path": "maker/base"})
    (base / "model.safetensors").write_bytes(b"base")
    (base / "base-Q4_K_M.gguf").write_bytes(b"passed over")
    (adapter / "adapter_model.safetensors").write_bytes(b"tuned")
    ingress = ModelSource.fetch("me/tuned", weights=False)
    assert not ingress.has_weights
    replica = ModelSource.fetch("me/tuned", weights=True)
    assert [file.read_bytes() for file in replica.weight_files] == [b"base"]
    assert (replica.adapter / "adapter_model.safetensors").read_bytes() == b"tuned"
    assert replica.description_fingerprint == ingress.description_fingerprint


def test_an_unknown_repository_is_named(hub):
    with pytest.raises(
        StartupError, match="maker/none is neither a folder nor a model that Hugging Face offers"
    ) as refusal:
        ModelSource.fetch("maker/none:Q8_0", weights=False)
    assert refusal.type is StartupError


def test_an_outage_is_worth_another_try_which_reports_its_progress(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    (repository(hub, "maker/m", config={}, tokenizer={}) / "model.safetensors").write_bytes(b"weights")
    for weights in (False, True):  # An ingress on the same node has the other files by the second time.
        hub.is_down = True
        with pytest.raises(TransientStartupError, match="maker/m"):
            ModelSource.fetch("maker/m", weights=weights)
        hub.is_down = False
        PROGRESS.begin("downloading")
        assert ModelSource.fetch("maker/m", weights=weights).has_weights is weights
        assert PROGRESS.share == 1
