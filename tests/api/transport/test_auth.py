import openai
import pytest
from websockets.exceptions import InvalidStatus

from support.scripted import scripted_server, wait_until


def client(server, key):
    return server.sdk.with_options(api_key=key)


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("locked"), keys=["red=old", "red=new", "Ymx1ZQ=="]) as server:
        yield server


def test_a_missing_or_wrong_key_is_a_401_on_every_route(locked):
    assert [locked.http.get(path).status_code for path in ("/models", "/responses/r", "/nothing")] == [401] * 3
    with pytest.raises(openai.AuthenticationError):
        client(locked, "red").responses.create(input="Hi")
    with pytest.raises(InvalidStatus, match="401"), client(locked, "red").responses.connect():
        pass


def test_a_tenant_keeps_its_data_under_any_of_its_keys_and_no_other_sees_it(locked):
    mine = client(locked, "old").responses.create(input="Hi")
    assert client(locked, "new").responses.retrieve(mine.id) == mine
    with pytest.raises(openai.NotFoundError):
        client(locked, "Ymx1ZQ==").responses.retrieve(mine.id)


def test_tenants_share_no_cached_prefix_in_any_protocol(locked):
    def cached(key):
        reply = client(locked, key).chat.completions.create(
            model="plain", messages=[{"role": "user", "content": "x" * 99}]
        )
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert [cached(key) for key in ("old", "Ymx1ZQ==", "new")] == [False, False, True]


def get(server, path, **headers):
    return server.http.get(server.http.base_url.copy_with(path=path), headers=headers)


def test_only_the_listed_pages_are_open(locked):
    assert [get(locked, path).status_code for path in ("/", "/health", "/docs", "/openapi.json")] == [200] * 4
    closed = ("/tokenize", "/detokenize", "/health/x", "//v1/models", "/docs/oauth2-redirect")
    assert [get(locked, path).status_code for path in closed] == [401] * 5


@pytest.mark.parametrize(
    ("path", "hint"), [("/models", "lacks /v1"), ("/responses", "lacks /v1"), ("/v1/v1/models", "more than once")]
)
def test_a_wrong_base_url_gets_a_hint(api, locked, path, hint):
    replies = [get(api, path), get(locked, path, authorization="Bearer old"), get(locked, path)]
    assert [reply.status_code for reply in replies] == [404, 404, 401]
    assert all(hint in reply.json()["error"]["message"] for reply in replies)
    assert "base URL" not in get(api, "/nothing").text


def test_with_keys_each_request_is_logged_once_with_its_route(locked, caplog):
    with caplog.at_level("INFO", "raysponse"):
        made = client(locked, "old").responses.create(input="Hi")
        client(locked, "old").responses.retrieve(made.id)
        wait_until(lambda: "GET" in caplog.text)
    lines = [record.getMessage() for record in caplog.records if record.name == "raysponse"]
    assert len(lines) == 2
    assert lines[1].startswith("GET /v1/responses/{id} 200")
