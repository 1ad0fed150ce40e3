"""Warming the prefix cache, and asking why a prompt missed it."""

import itertools

import pytest
from openai.types.responses import Response

from support.scripted import wait_until

EDITIONS = itertools.count()
TOOL = {"type": "function", "name": "tide", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture
def rules():
    return f"Edition {next(EDITIONS)} of the rules. " + "Mind the tide and trim the lamp. " * 20


def diagnosis(api, compared, **fields):
    response = api.create(prompt_cache_options={"comparison_response_id": compared["id"]}, **fields)
    Response.model_validate(response)
    return response["prompt_cache_diagnostics"]


@pytest.mark.parametrize("question", ["Hi", []])
def test_a_warm_up_writes_nothing_and_leaves_its_prompt_in_the_cache(api, rules, question):
    events = api.stream(instructions=rules, input=question, prompt_cache_options={"prewarm": True})
    assert [event["type"] for event in events] == ["response.created", "response.in_progress", "response.completed"]
    warmed = events[-1]["response"]
    assert (warmed["output"], warmed["usage"]["output_tokens"]) == ([], 0)
    usage = api.create(instructions=rules)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] > 0.9 * warmed["usage"]["input_tokens"] > 100


def test_the_same_prompt_and_the_next_turn_are_hits(api, rules):
    first = api.create(instructions=rules)
    assert "prompt_cache_diagnostics" not in first
    assert diagnosis(api, first, instructions=rules) == {"type": "cache_hit"}
    assert diagnosis(api, first, instructions=rules, previous_response_id=first["id"]) == {"type": "cache_hit"}


def test_a_background_response_can_be_compared_with(api, rules):
    first = api.create(instructions=rules, background=True)
    wait_until(lambda: api.http.get(f"/responses/{first['id']}").json()["status"] == "completed")
    assert diagnosis(api, first, instructions=rules) == {"type": "cache_hit"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"instructions": "It is Monday."}, "input_changed"),
        ({"tools": [TOOL]}, "tools_changed"),
        ({"model": "plain"}, "model_changed"),
        ({"text": {"format": {"type": "json_schema", "name": "n", "schema": {"const": 1}}}}, "text_format_changed"),
    ],
)
def test_a_miss_names_what_changed(api, rules, change, reason):
    api.say("1")
    fields = {"instructions": "Be brief.", "input": [{"role": "user", "content": rules}] * 2}
    first = api.create(**fields)
    found = diagnosis(api, first, **fields | change)
    assert (found["type"], found["reason"]) == ("cache_miss", reason)
    assert 0 <= found["cache_missed_tokens"] <= found["comparison_reusable_tokens"] < first["usage"]["input_tokens"]


def test_a_response_that_is_not_stored_is_not_found(api):
    deleted = api.create()
    api.http.delete(f"/responses/{deleted['id']}")
    for compared in (deleted, api.create(store=False)):
        assert diagnosis(api, compared) == {"type": "comparison_response_not_found"}


def test_lifetimes_and_modes_are_reported_as_ignored(api):
    reply = api.post(prompt_cache_options={"mode": "explicit", "ttl": "12h"})
    assert reply.headers["x-raysponse-ignored"] == "prompt_cache_options.mode, prompt_cache_options.ttl"


@pytest.mark.parametrize("store", [True, False])
def test_only_a_stored_request_may_reach_a_disk(api, store):
    api.create(store=store)
    assert api.runner.job.is_stored is store
