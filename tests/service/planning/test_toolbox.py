import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raysponse.service.output.custom_input import CustomInput
from support.wire import TIDE, final_of, outline, refusal

ASK = {"role": "user", "content": "Hi"}
NOTE = {"type": "custom", "name": "note"}
SEA = {"type": "namespace", "name": "sea", "description": "Sea data.", "tools": [TIDE]}
SEARCH = {"type": "tool_search", "execution": "client"}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def prompt(api, **fields):
    return api.create("/responses/explain", **fields)["prompt"]


def test_a_custom_call_streams_its_decoded_input_and_replays_as_a_function(api):
    api.say(call("note", input='a "b"\n🌊'), pause_s=0.003)
    (item,) = final_of(api.stream(tools=[NOTE]))["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "note", 'a "b"\n🌊')
    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Kept."}
    assert '{"input": "a \\"b\\"\\n🌊"}}</tool_call>' in prompt(api, input=[ASK, item, result], tools=[NOTE])


@settings(derandomize=True)
@given(st.text(), st.booleans(), st.sampled_from(["input", "patch"]))
def test_custom_input_survives_any_cut(text, ascii_only, key):
    decoder = CustomInput()
    parts = [decoder.feed(character) for character in json.dumps({key: text}, ensure_ascii=ascii_only)]
    assert "".join(parts) + decoder.feed("", last=True) == text


def test_a_namespace_is_flat_for_the_model_only(api):
    api.say(call("sea__tide", port="Brest"))
    (item,) = final_of(api.stream(tools=[SEA]))["output"]
    assert (item["namespace"], item["name"]) == ("sea", "tide")
    assert prompt(api, input=[ASK, item], tools=[SEA]).count("sea__tide") == 2


def test_a_deferred_tool_is_shown_once_a_search_finds_it(api):
    tools = [SEARCH, {**TIDE, "defer_loading": True}]
    api.say(call("tool_search", query="sea"))
    (item,) = api.create(tools=tools)["output"]
    assert (item["type"], item["arguments"], "high tide" in api.prompt) == ("tool_search_call", {"query": "sea"}, False)
    found = {"type": "tool_search_output", "call_id": item["call_id"], "tools": tools[1:]}
    assert "high tide" in prompt(api, input=[ASK, item, found], tools=tools)


def test_additional_tools_are_tools(api):
    assert prompt(api, input=[{"type": "additional_tools", "tools": [SEA]}, ASK]) == prompt(api, tools=[SEA])


@pytest.mark.parametrize("choice", [{"type": "function", "name": "fly"}, {"type": "web_search"}, "always"])
def test_a_choice_must_be_a_tool_that_can_be_called(api, choice):
    assert refusal(api.post(tools=[TIDE, {"type": "web_search"}], tool_choice=choice)) == (400, "tool_choice")


def test_the_catalog_tells_codex_the_context(api):
    assert [(one["slug"], one["context_window"]) for one in api.http.get("/models").json()["models"]] == [
        ("capable", 4096),
        ("plain", 4096),
    ]


def test_zods_schemas_are_taken_and_a_stop_string_cannot_cut_them(api):
    record = {"type": "object", "propertyNames": {"type": "string"}}
    optional = {"anyOf": [{"not": {}}, {"type": "string", "format": "path"}]}
    api.say('{"a": {}, "format": "x"}')
    reply = api.post(json_schema={"type": "object", "properties": {"a": record, "format": optional}}, stop=" ")
    assert outline(reply.json()) == [("message", '{"a": {}, "format": "x"}')]
    assert reply.headers["x-raysponse-ignored"] == "stop"


def test_a_forced_call_follows_its_schema_without_strict(api):
    loose = TIDE | {"strict": False}
    api.create(tools=[loose], tool_choice="auto")
    free = api.runner.job.constraints.grammar
    api.say(call("tide", port="Brest"))
    api.create(tools=[loose], tool_choice="required")
    assert free is None and "port" in api.runner.job.constraints.grammar


@pytest.mark.parametrize("holder", [{"type": "additional_tools"}, {"type": "tool_search_output", "call_id": "a"}])
def test_a_lone_hosted_tool_is_refused_in_an_item_too(api, holder):
    search = {"type": "tool_search_call", "call_id": "a", "arguments": {}}
    items = [ASK, *([search] if "call_id" in holder else []), holder | {"tools": [{"type": "web_search"}]}]
    assert refusal(api.post(input=items)) == (400, "tools")
    assert api.post(input=items, tools=[TIDE]).status_code == 200
