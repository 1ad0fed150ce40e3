import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from raysponse.core.job import Sampling
from support.scripted import wait_until
from support.wire import TIDE, final_of, outline, read_events

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
REPLY = f"<think>\nAsk the table.\n</think>\n\nÇa vient 🌊\n{CALL}"
ITEMS = [("reasoning", "Ask the table."), ("message", "Ça vient 🌊"), ("function_call", '{"port": "Brest"}')]


def test_streamed_and_plain_replies_hold_the_same_items(api):
    api.say(REPLY, pause_s=0.002)
    assert outline(final_of(api.stream(tools=[TIDE]))) == outline(api.create(tools=[TIDE])) == ITEMS


def test_the_event_sequence(api):
    api.say(REPLY)
    kinds = [event["type"].removeprefix("response.") for event in api.stream(tools=[TIDE])]
    assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]


def test_the_sdk_assembles_a_stream(api):
    api.say(REPLY)
    with api.sdk.responses.stream(model="capable", input="Hi", tools=[TIDE]) as stream:
        response = stream.get_final_response()
    assert (response.output_text, json.loads(response.output[2].arguments)) == ("Ça vient 🌊", {"port": "Brest"})


def test_usage_counts_cached_and_reasoning_tokens(api):
    api.say("<think>abc</think>de")
    api.create(input="u" * 100)
    assert api.create(input="u" * 100)["usage"] == {
        "input_tokens": 119,
        "input_tokens_details": {"cached_tokens": 112, "cache_write_tokens": 0},
        "output_tokens": 8,
        "output_tokens_details": {"reasoning_tokens": 5},
        "total_tokens": 127,
    }


def test_a_cut_reply_is_incomplete(api):
    response = final_of(api.stream(max_output_tokens=3))
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (outline(response), response["output"][0]["status"]) == ([("message", "Hel")], "incomplete")


def test_output_is_cut_to_the_context(api):
    api.say("x" * 200)
    response = api.create(input="u" * 4000, max_output_tokens=10**9)
    assert (response["status"], response["usage"]["total_tokens"]) == ("incomplete", 4096)


def test_a_stop_string_never_leaks(api):
    api.say("one two twain three")
    response = final_of(api.stream(stop=" twa"))
    assert (response["status"], outline(response)) == ("completed", [("message", "one two")])


def test_tool_choice_none_leaves_markup_as_text(api):
    api.say(CALL)
    assert outline(api.create(tools=[TIDE], tool_choice="none")) == [("message", CALL)]


def test_effort_none_turns_thinking_off(api):
    api.create(reasoning={"effort": "none"})
    assert api.prompt.endswith("<think></think>")


def test_settings_reach_the_model(api):
    api.create(temperature=0, top_p=0.5, top_k=-1, min_p=0, seed=0, ignore_eos=True)
    job = api.runner.job
    assert (job.sampling, job.seed, job.ignore_eos) == (Sampling(temperature=0, top_p=0.5), 0, True)


def test_many_streams_share_the_parser_and_stay_whole(api):
    api.say(REPLY, pause_s=0.002)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda _: outline(final_of(api.stream(tools=[TIDE]))), range(16))) == [ITEMS] * 16


def test_a_client_that_leaves_frees_its_slot(api):
    api.say("x" * 4000, pause_s=0.05)
    with api.http.stream("POST", "/responses", json={"input": "Hi", "stream": True}) as reply:
        next(event for event in read_events(reply) if "delta" in event)
        assert api.engine.scheduler.sequences
    wait_until(lambda: api.engine.stats.cache_use == 0)


def test_a_failure_after_the_headers_ends_the_stream_and_logs_no_user_text(api, caplog):
    api.say("x" * 20, pause_s=0.02, fail_at=10)
    events = api.stream(input="my secret")
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert outline(final_of(events)) == [("message", "x" * 10)]
    assert api.post().status_code == 500
    assert "RuntimeError" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ({"text": {}, "include": [], "user": None}, ""),
        ({"service_tier": "flex", "tools": [{"type": "web_search"}, TIDE]}, "service_tier, tools.web_search"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"new\r\nfield: é": 1}, "new%0D%0Afield%3A%20%C3%A9"),
    ],
)
def test_what_has_no_effect_is_reported(api, fields, ignored):
    assert api.post(**fields).headers["x-raysponse-ignored"] == ignored


def test_odd_but_valid_json_is_served(api):
    call = {"type": "function_call", "call_id": "c", "name": "tide", "arguments": '{"port": "\\ud83d"}'}
    tool = {**TIDE, "parameters": {"type": "object", "maxProperties": 2**70}}
    assert api.create(input=[call], tools=[tool])["tools"][0]["parameters"] == tool["parameters"]


def test_models_are_listed_in_order(api):
    assert [model.id for model in api.sdk.models.list()][:2] == ["capable", "plain"]
    assert api.sdk.models.retrieve("plain").id == "plain"
