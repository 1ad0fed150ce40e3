"""What /v1/messages answers, through Anthropic's SDK."""

import json
import re

import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter

from support.scripted import scripted_server

ASK = {"role": "user", "content": "Tide?"}
REQUEST = {"model": "capable", "max_tokens": 500, "messages": [ASK]}
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "The tide at a port.", "input_schema": PORT}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
THINKS = {"type": "adaptive"}


@pytest.fixture(params=["plain", "streamed"])
def ask(request, claude):
    def ask(**fields):
        if request.param == "plain":
            return claude.messages.create(**REQUEST | fields)
        with claude.messages.stream(**REQUEST | fields) as stream:
            return stream.get_final_message()

    return ask


def outline(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, fields[block.type])) for block in message.content]


def events_of(reply):
    frames = [re.fullmatch(r"event: (\w+)\ndata: (.*)", frame) for frame in reply.text.strip().split("\n\n")]
    assert all(frame[1] == json.loads(frame[2])["type"] for frame in frames)
    return [json.loads(frame[2]) for frame in frames]


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_thinking_text_and_calls(api, ask):
    api.say(f"<think>Look it up.</think>One moment.{CALL}{CALL}")
    message = ask(tools=[TIDE], thinking=THINKS)
    call = ("tool_use", {"port": "Brest"})
    assert outline(message) == [("thinking", "Look it up."), ("text", "One moment."), call, call]
    assert (message.stop_reason, message.stop_sequence, message.model) == ("tool_use", None, "capable")
    assert message.content[2].id != message.content[3].id
    assert message.usage.output_tokens_details.thinking_tokens > 0


def test_every_object_is_as_the_sdk_types_it(api):
    api.say(f"<think>Hm.</think>Wait.{CALL}")
    request = REQUEST | {"tools": [TIDE], "thinking": THINKS}
    plain = api.http.post("/messages?beta=true", json=request)
    Message.model_validate_json(plain.text, strict=True)
    assert plain.headers["request-id"]
    events = events_of(api.http.post("/messages", json=request | {"stream": True}))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events, strict=True)
    steps = [(event["type"], event.get("index")) for event in events if event["type"] != "content_block_delta"]
    blocks = [(f"content_block_{step}", index) for index in range(3) for step in ("start", "stop")]
    assert steps == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize(
    ("fields", "text", "stop"),
    [
        ({}, "Hello.", ("end_turn", None)),
        ({"max_tokens": 10_000}, "Hello.", ("end_turn", None)),
        ({"max_tokens": 2}, "He", ("max_tokens", None)),
        ({"stop_sequences": ["x", "lo"]}, "Hel", ("stop_sequence", "lo")),
    ],
)
def test_why_it_stopped(ask, fields, text, stop):
    message = ask(**fields)
    assert (outline(message), (message.stop_reason, message.stop_sequence)) == ([("text", text)], stop)


def test_the_end_of_the_context_is_told_from_the_limit(api, claude, ask):
    used = claude.messages.count_tokens(model="capable", messages=[ASK]).input_tokens
    message = ask(messages=[{"role": "user", "content": "Tide?" + "x" * (4096 - used - 3)}])
    assert (outline(message), message.stop_reason) == ([("text", "Hel")], "model_context_window_exceeded")


def test_zero_tokens_only_fill_the_cache_and_cached_tokens_are_counted_apart(claude, ask, request):
    system = request.node.name * 5
    warmed = ask(system=system, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    usage = ask(system=system).usage
    counted = claude.messages.count_tokens(model="capable", system=system, messages=[ASK]).input_tokens
    assert prompt_tokens(warmed.usage) == prompt_tokens(usage) == counted
    assert usage.input_tokens <= 16


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_signature_carries_the_thinking_back(api, ask, display):
    api.say(f"<think>Look it up.</think>{CALL}")
    first = ask(tools=[TIDE], thinking=THINKS | {"display": display})
    assert first.content[0].thinking == ("" if display == "omitted" else "Look it up.")
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "6.4"}
    history = [ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    ask(tools=[TIDE], thinking=THINKS, messages=history)
    assert "<think>Look it up.</think>" in api.prompt


@pytest.mark.parametrize("arguments", ['{"port": Brest, ]', '{"port": NaN}', '{"port": "a\\qb"}', "[1]"])
def test_a_malformed_call_reaches_the_client_as_json(api, claude, ask, arguments):
    api.say(f'<tool_call>\n{{"name": "tide", "arguments": {arguments}}}\n</tool_call>')
    message = ask(tools=[TIDE])
    assert message.content
    assert outline(message) == outline(claude.messages.create(**REQUEST, tools=[TIDE]))


def test_half_of_a_call_has_no_arguments(api, ask):
    api.say(CALL)
    message = ask(tools=[TIDE], max_tokens=44)
    assert (outline(message), message.stop_reason) == ([("tool_use", {})], "max_tokens")


def test_a_last_message_of_the_assistant_is_continued(api, ask):
    api.say(" is high.")
    message = ask(messages=[ASK, {"role": "assistant", "content": "The tide"}])
    assert outline(message) == [("text", " is high.")]
    assert api.prompt.endswith("</think>The tide")


def test_the_sdks_tool_runner_sends_its_history_again_since_no_thread_is_kept(api, claude):
    @anthropic.beta_tool
    def tide(port: str) -> str:
        """The tide at a port."""
        api.say("At noon.")
        return f"12:00 in {port}"

    api.say(CALL)
    answer = claude.beta.messages.tool_runner(**REQUEST, tools=[tide]).until_done()
    assert outline(answer) == [("text", "At noon.")]
    assert "Tide?" in api.prompt and "12:00 in Brest" in api.prompt


def test_an_overflow_is_worded_so_that_claude_code_compacts(claude, ask):
    messages = [{"role": "user", "content": "x" * 5000}]
    counted = claude.messages.count_tokens(model="capable", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(messages=messages)
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {counted} tokens > 4095 maximum"}
    assert refusal.value.body == {"type": "error", "error": error, "request_id": refusal.value.request_id}
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095 maximum"):
        ask(messages=[{"role": "user", "content": "x" * 500_000}])


def test_a_failure_within_a_stream_is_an_error_event(api):
    api.say("Hello.", fail_at=3)
    last = events_of(api.http.post("/messages", json=REQUEST | {"stream": True}))[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


def test_a_silent_stream_is_pinged(api, monkeypatch):
    monkeypatch.setattr(api.service.replies, "silence_s", 0.02)
    api.say("H", pause_s=0.15)
    assert {"type": "ping"} in events_of(api.http.post("/messages", json=REQUEST | {"stream": True}))


def test_errors_outside_the_route_have_the_envelope_too(api, claude, monkeypatch):
    with pytest.raises(anthropic.NotFoundError, match=r"is not served here.*not_found_error"):
        claude.messages.create(**REQUEST | {"model": "claude-opus-5"})
    with pytest.raises(anthropic.NotFoundError, match=r"should not end in /v1.*not_found_error"):
        claude.with_options(base_url=str(api.http.base_url)).messages.create(**REQUEST)
    with pytest.raises(anthropic.PermissionDeniedError, match="permission_error"):
        claude.messages.create(**REQUEST, extra_headers={"origin": "http://localhost:1"})
    monkeypatch.setattr(api.service, "_is_draining", True)
    with pytest.raises(anthropic.OverloadedError, match="overloaded_error") as refusal:
        claude.messages.create(**REQUEST)
    assert refusal.value.response.headers["retry-after"] == "1"


def test_either_header_names_the_same_tenant(tmp_path):
    with scripted_server(tmp_path, keys=["red=red-key", "blue=blue-key"]) as locked:

        def is_cached(**keys):
            client = anthropic.Anthropic(base_url=str(locked.http.base_url).removesuffix("v1/"), max_retries=0, **keys)
            return client.messages.create(**REQUEST, system="x" * 99).usage.cache_read_input_tokens > 0

        assert not is_cached(api_key="red-key")
        assert is_cached(auth_token="red-key")
        both = {"x-api-key": "red-key", "authorization": "Bearer for another server"}
        assert locked.http.post("/messages", json=REQUEST, headers=both).status_code == 200
        assert not is_cached(api_key="blue-key")
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            is_cached(api_key="wrong")


def test_models_are_listed_as_the_sdk_types_them(claude):
    listed = [ModelInfo.model_validate(model.to_dict()) for model in claude.models.list()]
    assert {("capable", 4096), ("plain", 4096)} <= {(model.id, model.max_input_tokens) for model in listed}
    assert claude.models.retrieve("capable").to_dict() == listed[0].to_dict()
