import pytest
from starlette.testclient import TestClient
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from raysponse.api.app import create_app
from raysponse.api.transport.auth import tenants_by_digest
from raysponse.api.transport.origins import BrowserPolicy, normalize_origin

PAGE = "https://pages.example"


def client(api, keys=(), **policy):
    app = create_app(api.service, tenants_by_digest(keys), BrowserPolicy(**policy))
    return TestClient(app, base_url="http://localhost:8000")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000", "origin": "http://[::1]:8000"}, 200),
        ({"host": "192.168.1.9"}, 200),
        ({"host": "host.docker.internal:8000"}, 200),
        ({"origin": PAGE}, 403),
        ({"origin": "null"}, 403),
        ({"origin": ""}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"origin": "http://localhost:8000.pages.example"}, 403),
        ({"host": "pages.example:8000"}, 403),
        ({"host": "pages.example:8000", "origin": "http://pages.example:8000"}, 403),
        ({"host": "127.0.0.1.pages.example"}, 403),
        ({"host": "printer.local"}, 403),
        ({"host": "[::1"}, 403),
    ],
)
def test_a_server_without_keys_refuses_foreign_pages(api, headers, status):
    assert client(api).get("/v1/models", headers=headers).status_code == status


def test_a_foreign_page_gets_no_websocket(api):
    own = f"http://127.0.0.1:{api.http.base_url.port}"
    url = f"{own.replace('http', 'ws')}/v1/responses"
    with pytest.raises(InvalidStatus, match="403"), connect(url, origin=PAGE):
        pass
    with connect(url, origin=own):
        pass


def test_a_server_on_a_network_answers_to_local_and_listed_names(api):
    server = client(api, hosts=["llm.example"], is_on_network=True)
    names = ["gpu-box:8000", "api.default.svc.cluster.local", "LLM.example", "pages.example"]
    assert [server.get("/v1/models", headers={"host": name}).status_code for name in names] == [200, 200, 200, 403]


def test_with_keys_the_key_decides(api):
    headers = {"host": "llm.example", "origin": PAGE, "authorization": "Bearer k"}
    reply = client(api, ["a=k"]).get("/v1/models", headers=headers)
    assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (200, None)


@pytest.mark.parametrize(("keys", "status"), [([], 200), (["a=k"], 401)])
def test_an_allowed_origin_passes_its_preflight_and_reads_replies(api, keys, status):
    server = client(api, keys, origins=[normalize_origin("HTTPS://Pages.example:443/")])
    asked = {"access-control-request-method": "DELETE", "access-control-request-headers": "authorization"}
    preflight = server.options("/v1/responses/r", headers={"origin": PAGE} | asked)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")
    assert server.options("/v1/responses/r", headers={"origin": "https://other.example"} | asked).is_client_error

    reply = server.get("/v1/models", headers={"origin": PAGE})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, PAGE)
    assert "x-raysponse-ignored" in reply.headers["access-control-expose-headers"]


@pytest.mark.parametrize("text", ["pages.example", "https://*.example", "https://pages.example/app"])
def test_what_is_no_origin_is_refused(text):
    with pytest.raises(ValueError, match="SCHEME://HOST"):
        normalize_origin(text)
