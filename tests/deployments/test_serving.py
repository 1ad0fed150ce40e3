"""What only real Ray, a real model and the real SDK can show. The tests share one server, and the last kills it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import psutil
import pytest
from websockets.exceptions import InvalidStatus

from support.cluster import PATIENCE_S, SMALL_MODEL, served, write_config
from support.nodes import lives
from support.scripted import scripted_server, wait_until
from support.wire import TIDE, final_of, read_events

pytestmark = pytest.mark.ray

QUESTION = "What is the capital of France?"
KEY = "a-very-secret-key"
WITH_KEY = {"authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name in ("app", "configs", "deployments"):
        (folder / f"{name}.py").write_text("raise SystemExit('a module of the user was imported')")
    models = [{"model": SMALL_MODEL, "threads": 1, "draft": "none"}]
    config = write_config(folder, models=models, ingress={"autoscaling": {"min_replicas": 2}})
    with served(folder, "--config", config, "--api-key", KEY, "--store", "sqlite:///kept.db") as running:
        running.sdk.api_key = KEY
        yield running


def test_the_sdk_streams_an_answer(server):
    with server.sdk.responses.stream(model=SMALL_MODEL, input=QUESTION, temperature=0, max_output_tokens=12) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
    assert "".join(deltas).startswith("The capital of France is Paris")


def test_a_reply_with_tools_passes_through_the_parser(server):
    body = {"input": QUESTION, "tools": [TIDE], "max_output_tokens": 8, "ignore_eos": True, "stream": True}
    headers = WITH_KEY | {"x-request-id": "mine"}
    reply = httpx.post(f"{server.url}/v1/responses", json=body, headers=headers, timeout=PATIENCE_S)
    assert final_of(list(read_events(reply)))["usage"]["output_tokens"] == 8
    assert reply.headers["x-request-id"] == "mine"


def test_only_the_model_loads_torch(server):
    def has_torch(deployment):
        return [any("libtorch" in area.path for area in one.memory_maps()) for one in server.replicas(deployment)]

    assert [has_torch(name) for name in ("ingress", "parser", "model-")] == [[False, False], [False], [True]]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_the_model(server, stream):
    (model,) = server.replicas("model-")
    body = {"input": QUESTION, "ignore_eos": True, "stream": stream}
    request = {"url": f"{server.url}/v1/responses", "json": body, "headers": WITH_KEY}
    if stream:
        with httpx.stream("POST", **request, timeout=PATIENCE_S) as reply:
            next(event for event in read_events(reply) if "delta" in event)
    else:
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(**request, timeout=1)
    worked_s = model.cpu_times().user
    wait_until(lambda: model.cpu_percent(0.5) < 5, PATIENCE_S)
    assert model.cpu_times().user - worked_s < 10  # The whole context would take a minute of a core or more.


def test_a_chain_goes_on_through_either_ingress(server):
    previous = None
    sizes = []
    for _ in range(6):
        reply = server.sdk.responses.create(input="Hi", previous_response_id=previous, max_output_tokens=2)
        previous = reply.id
        sizes.append(reply.usage.input_tokens)
    assert sorted(set(sizes)) == sizes


def test_a_websocket_needs_the_key_too(server):
    with pytest.raises(InvalidStatus, match="401"), server.sdk.with_options(api_key="wrong").responses.connect():
        pass


def test_the_key_and_the_users_text_are_in_no_command_line_or_log(server):
    lines = [" ".join(one.cmdline()) for one in (psutil.Process(server.process.pid), *server.descendants())]
    assert [text for text in (*lines, server.log.read_text()) if KEY in text or "France" in text] == []


def test_sigkill_of_the_launcher_leaves_no_process_and_loses_no_answered_response(server, tmp_path):
    answered = []

    def ask_until_it_dies():
        with suppress(openai.APIError):
            for _ in range(500):
                answered.append(server.sdk.responses.create(input="Hi", max_output_tokens=1))

    with ThreadPoolExecutor(8) as pool:
        for _ in range(8):
            pool.submit(ask_until_it_dies)
        wait_until(lambda: len(answered) >= 60, PATIENCE_S)
        pids = [process.pid for process in server.descendants()]
        server.process.kill()
        wait_until(lambda: not any(map(lives, pids)), PATIENCE_S)
    with scripted_server(tmp_path, f"sqlite:///{server.log.with_name('kept.db')}", [KEY]) as successor:
        successor.sdk.api_key = KEY
        assert [successor.sdk.responses.retrieve(one.id) for one in answered] == answered
