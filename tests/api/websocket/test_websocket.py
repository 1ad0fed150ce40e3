import json

import pytest
from openai.types.responses import ResponsesServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed

from raysponse.api.websocket import connection, routes
from raysponse.api.websocket.connection import MAX_OPEN_REQUESTS, MAX_REMEMBERED
from raysponse.service.state import persistence
from support.scripted import wait_until
from support.wire import TIDE, final_of, outline

SDK_EVENT = TypeAdapter(ResponsesServerEvent)
ENDS = ("response.completed", "response.incomplete", "response.failed")
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'


class Client:
    def __init__(self, connection):
        self.connection = connection

    def create(self, **fields):
        self.connection.send({"type": "response.create", "input": "Hi", "store": False, **fields})

    def steer(self, id, input="Turn left.", **fields):
        self.connection.send({"type": "response.steer", "previous_response_id": id, "input": input, **fields})

    def next(self):
        event = json.loads(self.connection.recv_bytes())
        SDK_EVENT.validate_python(event)
        return event

    def until(self, *types):
        events = [self.next()]
        while events[-1]["type"] not in types:
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.next())
        return events

    def turn(self, **fields):
        self.create(**fields)
        return final_of(self.until(*ENDS))

    def start(self, at="response.output_text.delta", **fields):
        self.create(**fields)
        return self.until(at)[0]["response"]["id"]


@pytest.fixture
def client(api):
    with api.sdk.responses.connect() as connection:
        yield Client(connection)
    wait_until(lambda: not api.engine.scheduler.sequences)


def test_an_unstored_response_continues_on_its_connection_only(api, client):
    first = client.turn(input="One")
    second = client.turn(input="Two", previous_response_id=first["id"])
    assert outline(second) == [("message", "Hello.")]
    assert api.prompt.index("One") < api.prompt.index("Hello.") < api.prompt.index("Two")
    assert api.http.get(f"/responses/{first['id']}").status_code == 404
    with api.sdk.responses.connect() as connection:
        (other := Client(connection)).create(previous_response_id=first["id"])
        assert other.next()["error"]["code"] == "previous_response_not_found"


def test_a_stored_child_keeps_its_unstored_history_until_it_is_deleted(api, client):
    child = client.turn(store=True, previous_response_id=client.turn(input="One")["id"])
    api.create(previous_response_id=child["id"])
    assert "One" in api.prompt
    api.sdk.responses.delete(child["id"])
    client.create(previous_response_id=child["id"])
    assert client.next()["error"]["code"] == "previous_response_not_found"


def test_a_connection_forgets_its_oldest_responses(api, client):
    first, second, *_ = (client.turn(generate=False) for _ in range(MAX_REMEMBERED + 1))
    client.create(previous_response_id=first["id"])
    assert client.next()["error"]["code"] == "previous_response_not_found"
    assert client.turn(previous_response_id=second["id"])["status"] == "completed"


@pytest.mark.parametrize("store", [False, True])
def test_a_warm_up_says_nothing_and_fills_the_cache(api, client, store):
    rules = f"{store}: be brief. " * 20
    warm = client.turn(generate=False, store=store, input=[{"role": "developer", "content": rules}])
    assert (warm["status"], warm["output"], warm["usage"]["output_tokens"]) == ("completed", [], 0)
    wait_until(lambda: hasattr(api.runner, "job") and rules.strip() in api.prompt)
    usage = client.turn(previous_response_id=warm["id"])["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] > 200
    whole = [{"role": "developer", "content": rules}, {"role": "user", "content": "Hi"}]
    assert api.prompt == api.create("/responses/explain", input=whole)["prompt"]


def test_lanes_run_side_by_side_and_each_in_order(api, client):
    api.say("x" * 100, pause_s=0.005)
    for lane, tokens in [("a", 90), ("a", 1), ("b", 2)]:
        client.create(stream_id=lane, max_output_tokens=tokens)
    ends = [client.until(*ENDS)[-1] for _ in range(3)]
    assert [(end["stream_id"], end["response"]["max_output_tokens"]) for end in ends] == [("b", 2), ("a", 90), ("a", 1)]


@pytest.mark.parametrize(
    ("frame", "status", "param"),
    [
        ("{", 400, None),
        ("[]", 400, None),
        ('{"type": "response.dance"}', 400, "type"),
        ('{"type": "response.create", "stream_id": 1}', 400, "stream_id"),
        ('{"type": "response.create", "input": "Hi", "temperature": "hot"}', 400, "temperature"),
        ('{"type": "response.create", "input": "Hi", "background": true}', 400, "background"),
        ('{"type": "response.create", "input": "Hi", "model": "other"}', 404, "model"),
    ],
)
def test_a_refusal_leaves_the_socket_open(client, frame, status, param):
    client.connection.send_raw(frame)
    error = client.next()
    assert (error["type"], error["status"], error["error"]["param"]) == ("error", status, param)
    assert client.turn()["status"] == "completed"


def test_too_many_open_requests_are_refused_in_their_lane(api, client):
    api.say("x" * 4000, pause_s=0.05)
    for _ in range(MAX_OPEN_REQUESTS + 1):
        client.create(stream_id="a")
    error = client.until("error")[-1]
    assert (error["status"], error["stream_id"]) == (429, "a")


def test_a_failure_is_a_nested_error_and_then_the_failed_response(api, client):
    api.say("x" * 20, pause_s=0.005, fail_at=10)
    client.create()
    assert client.until("error")[-1]["error"]["type"] == "server_error"
    assert client.next()["type"] == "response.failed"


def test_ignored_fields_are_reported(client):
    client.create(novelty=1, stream=False, stream_id="a", generate=True)
    assert client.next()["headers"] == {"x-raysponse-ignored": "novelty, stream"}


def test_a_client_that_leaves_frees_its_slot(api, client):
    api.say("x" * 4000, pause_s=0.05)
    client.start()
    assert api.engine.scheduler.sequences
    client.connection.close()
    wait_until(lambda: api.engine.stats.cache_use == 0)


def test_a_plain_get_is_told_to_upgrade(api):
    reply = api.http.get("/responses")
    assert (reply.status_code, reply.json()["error"]["code"]) == (426, "upgrade_required")


@pytest.mark.parametrize("store", [False, True])
def test_steering_cuts_a_reply_and_continues_from_the_cache(api, client, store):
    api.say("x" * 200, pause_s=0.005)
    client.create(store=store, stream_id="a", max_output_tokens=100, input="Tell me of the sea. " * 4)
    events = client.until("response.output_text.delta")
    client.steer(id := events[0]["response"]["id"])
    events += client.until(*ENDS)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["stream_id"] for event in events if event["type"] == "response.steer.accepted"] == ["a"]
    cut, successor = events[-1]["response"], final_of(client.until(*ENDS))
    assert cut["incomplete_details"] == {"reason": "steered"}
    assert (successor["previous_response_id"], successor["max_output_tokens"]) == (id, 100)
    assert api.prompt.index(outline(cut)[0][1] + "<|im_end|>") < api.prompt.index("Turn left.")
    assert successor["usage"]["input_tokens_details"]["cached_tokens"] > 64


@pytest.mark.parametrize("at", ["response.function_call_arguments.delta", "response.completed"])
def test_a_steer_waits_for_the_result_of_a_call(api, client, at):
    api.say(CALL, pause_s=0.005)
    client.steer(id := client.start(at, tools=[TIDE]))
    (stub,) = client.until("response.steer.pending")[-1]["required_input"]
    assert (stub["type"], stub["name"]) == ("function_call_output", "tide")
    api.say("Noon.")
    client.turn(previous_response_id=id, input=[stub | {"output": "12:00"}], tools=[TIDE])
    assert [api.prompt.count(text) for text in ("Brest", "12:00", "Turn left.")] == [1, 1, 1]


def test_a_steer_that_does_not_fit_comes_back(api, client):
    api.say("x" * 4000, pause_s=0.01)
    client.steer(client.start(), "y" * 5000)
    accepted = client.until("response.steer.accepted")[-1]["steer"]
    failed = client.until("response.steer.failed")[-1]
    assert failed["steer"] == accepted | {"input": "y" * 5000}
    assert failed["error"]["code"] == "successor_creation_failed"


def test_steers_that_cannot_apply_are_refused(api, client):
    def code(*steer, **fields):
        client.steer(*steer, **fields)
        return client.until("response.steer.failed")[-1]["error"]["code"]

    done = client.turn()["id"]
    assert code(done) == "response_already_completed"
    assert code("resp_other") == "response_not_found"
    assert code(done, []) == code(done, stream_id="a") == "invalid_input"
    assert code(client.turn(max_output_tokens=1)["id"]) == "response_not_active"
    api.say("x" * 4000, pause_s=0.01)
    assert code(client.start(conversation=api.sdk.conversations.create().id)) == "steering_not_supported"


def test_a_continuation_that_fails_evicts_its_unstored_parent(client):
    parent = client.turn()["id"]
    client.create(previous_response_id=parent, input=[{"type": "function_call_output", "call_id": "no", "output": ""}])
    assert client.next()["error"]["param"] == "input"
    client.create(previous_response_id=parent)
    assert client.next()["error"]["code"] == "previous_response_not_found"


def test_a_connection_ends_when_it_has_been_sent_its_limit(client, monkeypatch):
    monkeypatch.setattr(routes, "MAX_SOCKET_BYTES", 1000)
    client.turn()
    client.create()
    assert client.next()["error"]["code"] == "websocket_connection_limit_reached"
    with pytest.raises(ConnectionClosed):
        client.next()


def test_open_requests_and_remembered_responses_are_limited_in_bytes(api, client, monkeypatch):
    monkeypatch.setattr(connection, "MAX_OPEN_SOCKET_BYTES", 2000)
    monkeypatch.setattr(connection, "MAX_REMEMBERED_BYTES", 2000)
    client.create(input="x" * 2000)
    assert client.next()["status"] == 429
    first, second = (client.turn(input="x" * 1200)["id"] for _ in range(2))
    client.turn(previous_response_id=second)
    client.create(previous_response_id=first)
    assert client.next()["error"]["code"] == "previous_response_not_found"


def test_a_history_from_the_store_counts_as_remembered(api, client, monkeypatch):
    monkeypatch.setattr(connection, "MAX_REMEMBERED_BYTES", 10_000)
    stored = api.create(input="x" * 3000)["id"]
    first, _ = (client.turn(previous_response_id=stored)["id"] for _ in range(2))
    client.create(previous_response_id=first)
    assert client.next()["error"]["code"] == "previous_response_not_found"


def test_an_unstored_chain_obeys_the_history_limit(api, client, monkeypatch):
    monkeypatch.setattr(persistence, "MAX_HISTORY_ITEMS", 2)
    second = client.turn(previous_response_id=client.turn()["id"])
    client.create(previous_response_id=second["id"])
    assert client.next()["error"]["code"] == "limit_exceeded"
