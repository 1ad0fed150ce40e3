import openai
import pytest
from websockets.exceptions import InvalidStatus

from support.scripted import scripted_server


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
