"""A failure must look like one, to the SDK and to whatever decides on a retry."""

import openai
import pytest

from raysponse.core.errors import ApiError, ReplicaLost, context_exceeded
from raysponse.core.job import Accepted, Failed
from support.wire import final_of


def fail_with(api, monkeypatch, error):
    async def generate(job):
        yield Accepted(len(job.prompt))
        yield Failed(error)

    monkeypatch.setattr(api.service.model("capable"), "generate", generate)


def test_the_sdk_raises_when_a_stream_fails(api):
    api.say("Hello.", fail_at=3)
    with (
        pytest.raises(openai.APIError, match="model failed"),
        api.sdk.responses.stream(model="capable", input="Hi") as stream,
    ):
        list(stream)


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "grammar"}])
@pytest.mark.parametrize("path", ["/responses", "/chat/completions"])
def test_a_clients_own_failed_grammar_is_its_own_fault(api, monkeypatch, path, headers):
    fail_with(api, monkeypatch, ApiError("It can't be enforced.", code="grammar_failed"))
    body = {"input" if path == "/responses" else "messages": [{"role": "user", "content": "Hi"}]}
    reply = api.http.post(path, json=body, headers=headers)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "grammar_failed")


def test_a_request_that_kills_replicas_is_not_to_be_retried(api, monkeypatch):
    fail_with(api, monkeypatch, ReplicaLost())
    reply = api.post()
    assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")


def test_an_overflow_in_a_stream_has_the_code_that_makes_codex_compact(api, monkeypatch):
    fail_with(api, monkeypatch, context_exceeded(5000, 4096))
    assert api.stream()[-1]["response"]["error"]["code"] == "context_length_exceeded"


def test_a_background_response_starts_as_queued(api):
    events = api.stream(background=True)
    starts = [(event["type"], event["response"]["status"]) for event in events[:3]]
    assert starts == [
        ("response.created", "queued"),
        ("response.queued", "queued"),
        ("response.in_progress", "in_progress"),
    ]
    assert final_of(events)["status"] == "completed"


def test_a_seed_of_minus_one_is_drawn_anew(api):
    seeds = set()
    for _ in range(3):
        api.create(seed=-1)
        seeds.add(api.runner.job.seed)
    assert len(seeds) == 3


def test_health_says_why_no_reply_can_be_made(api, monkeypatch):
    async def no_replica():
        return False

    health = api.http.base_url.join("/health")
    assert api.http.get(health).json() == {"status": "ok"}
    for model in api.service.models.values():
        monkeypatch.setattr(model, "probe", no_replica)
    reply = api.http.get(health)
    assert (reply.status_code, reply.json()["reason"]) == (503, "No model has the replicas that it needs.")
