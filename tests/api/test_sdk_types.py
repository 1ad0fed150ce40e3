"""Every item, part and tool that the SDK's types allow is served, shown as text, or ignored and reported."""

import types
from typing import Annotated, Literal, Required, Union, get_args, get_origin

import pytest
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolUnionParam
from openai.types.responses import ResponseInputContentParam, ResponseInputItemParam, ResponseOutputItem, ToolParam
from typing_extensions import get_type_hints, is_typeddict

from raysponse.core.request.attachment import SPELLINGS
from raysponse.core.request.items import ITEM_TAGS
from support.wire import TIDE, refusal

ASK = {"role": "user", "content": "Go on."}
CHAT_TIDE = {"type": "function", "function": TIDE}
# Where a string must mean something. A server is only reached if the deployment lists it, and so is left out.
STRINGS = {"arguments": "{}", "definition": 'start: "a"', "file_data": "aGk="}
LEFT_OUT = ("file_url", "server_url", "tunnel_id")
# These name what a server must already have, and the tests of the store and of compaction cover them.
NEED_STATE = ("item_reference", "compaction", "compaction_trigger")
# These change what the server does, and not the prompt. The tests of MCP and of updates cover them.
ONLY_ACT = ("configuration_update", "mcp_list_tools", "mcp_approval_response")


def examples(hint, key=""):
    """Values of a type, among which each member of every union within it appears."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Required, Annotated):
        return examples(arguments[0], key)
    if origin is Literal:
        return list(arguments) if key in ("type", "role", "execution") else [arguments[0]]
    if origin in (Union, types.UnionType):
        return [value for member in arguments if member is not type(None) for value in examples(member, key)]
    if is_typeddict(hint):
        hints = get_type_hints(hint, include_extras=True)
        fields = {name: examples(inner, name) for name, inner in hints.items() if name not in LEFT_OUT}
        count = max(map(len, fields.values()), default=1)
        return [{name: values[n % len(values)] for name, values in fields.items()} for n in range(count)]
    if origin is dict or hint is object:
        return [{}]
    if origin:
        return [[value] for value in examples(arguments[0], key)]
    return [{str: STRINGS.get(key, "x"), int: 1, float: 1.0, bool: True}[hint]]


def as_text_files(value):
    """The scripted model has no eyes or ears, so a medium is named by its id alone."""
    if isinstance(value, list):
        return [as_text_files(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    if SPELLINGS.get(str(value.get("type")), "file") != "file":
        return {"type": value["type"], "file_id": "x"}
    return {key: as_text_files(inner) for key, inner in value.items()}


def members(union):
    return [pytest.param(as_text_files(examples(member)), id=member.__name__) for member in get_args(union)]


@pytest.mark.parametrize("items", members(ResponseInputItemParam))
def test_every_item_can_be_replayed(api, items):
    call = {"type": "function_call", "call_id": "x", "name": "tide"}
    request = {"type": "mcp_approval_request", "id": "x", "server_label": "x", "name": "x"}
    declined = {"mcp_approval_response": {"approve": False}}
    items = [item | declined.get(item["type"], {}) for item in items if item["type"] not in NEED_STATE]
    before = [ASK, call, request]
    api.create("/responses/input_tokens", input=[*before, *items, ASK], tool_choice="none")
    stored = api.create(input=[*before, *items[:1], ASK], tool_choice="none", max_output_tokens=1)
    api.create("/responses/input_tokens", previous_response_id=stored["id"], tool_choice="none")


def is_shown_or_reported(api, without, with_it):
    before, after = (api.create("/responses/explain", **fields) for fields in (without, with_it))
    return before["prompt"] != after["prompt"] or bool(set(after["ignored"]) - set(before["ignored"]))


@pytest.mark.parametrize("items", members(ResponseInputItemParam))
def test_every_item_is_shown_or_reported(api, items):
    call = {"type": "function_call", "call_id": "x", "name": "tide"}
    for item in {item["type"]: item for item in items if item["type"] not in (*NEED_STATE, *ONLY_ACT)}.values():
        assert is_shown_or_reported(api, {"input": [ASK, call]}, {"input": [ASK, call, item]}), item


def test_every_item_of_a_response_is_known_as_input():
    classes = get_args(get_args(ResponseOutputItem)[0])
    kinds = {kind for one in classes for kind in get_args(one.model_fields["type"].annotation)}
    assert kinds and kinds - ITEM_TAGS.keys() == set()


@pytest.mark.parametrize("parts", members(ResponseInputContentParam))
def test_every_part_is_shown_or_reported(api, parts):
    for part in parts:
        without, with_it = ({"input": [{"role": "user", "content": some}, ASK]} for some in ([], [part]))
        assert is_shown_or_reported(api, without, with_it), part


@pytest.mark.parametrize("tools", members(ToolParam))
def test_every_tool_is_shown_or_reported(api, tools):
    for tool in tools:
        if tool["type"] == "file_search":
            tool = {"type": "file_search", "vector_store_ids": [api.sdk.vector_stores.create().id]}
        assert is_shown_or_reported(api, {"tools": [TIDE]}, {"tools": [TIDE, tool]}), tool


@pytest.mark.parametrize("messages", members(ChatCompletionMessageParam))
def test_every_chat_message_can_be_replayed(api, messages):
    call = {"role": "assistant", "tool_calls": [{"id": "x", "function": {"name": "x"}}]}
    api.create("/chat/completions", messages=[ASK, call, *messages, ASK])


@pytest.mark.parametrize("tools", members(ChatCompletionToolUnionParam))
def test_every_chat_tool_is_served(api, tools):
    for tool in tools:
        api.create("/chat/completions", messages=[ASK], tools=[tool], tool_choice="none")


def called(name, arguments, result):
    return [
        {"type": "function_call", "call_id": "c", "name": name, "arguments": arguments},
        {"type": "function_call_output", "call_id": "c", "output": result},
    ]


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("items", "plain"),
    [
        (
            [
                {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
                {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "a.png", "stderr": "Hm"}]},
            ],
            called("shell", {"commands": ["ls"]}, "a.png\nHm"),
        ),
        (
            [
                {"type": "local_shell_call", "id": "lsh", "call_id": "c", "action": {"command": ["ls"]}},
                {"type": "local_shell_call_output", "id": "lsh", "output": "a.png"},
            ],
            called("local_shell", {"command": ["ls"]}, "a.png"),
        ),
        (
            [
                {"type": "apply_patch_call", "call_id": "c", "operation": {"path": "a"}},
                {"type": "apply_patch_call_output", "call_id": "c", "status": "failed", "output": "No file"},
            ],
            called("apply_patch", {"operation": {"path": "a"}}, "The call failed.\nNo file"),
        ),
        (
            [{"type": "function_call_output", "name": "timer", "output": "Noon."}],
            said("[output of the tool timer]\nNoon."),
        ),
        (
            [{"type": "agent_message", "author": "a", "recipient": "b", "content": "Count."}],
            said("[message from a to b]\nCount."),
        ),
        (
            [
                {
                    "role": "assistant",
                    "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "4"}],
                }
            ],
            [{"type": "reasoning", "content": "Hm."}, {"role": "assistant", "content": "4"}],
        ),
    ],
)
def test_the_model_sees_other_items_as_plain_ones(api, items, plain):
    prompts = [api.create("/responses/explain", input=[ASK, *some])["prompt"] for some in (items, plain)]
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize("kind", ["web_search", "image_generation", "tool_search"])
def test_a_hosted_tool_is_refused_unless_another_can_be_called(api, kind):
    hosted = {"type": kind}
    only_it = {"type": "allowed_tools", "tools": [hosted]}
    for param, fields in [
        ("tools", {"tools": [hosted]}),
        ("tool_choice", {"tools": [TIDE, hosted], "tool_choice": hosted}),
        ("tool_choice", {"tools": [TIDE, hosted], "tool_choice": only_it}),
    ]:
        reply = api.post(**fields)
        assert (refusal(reply), kind in reply.text) == ((400, param), True)
    for fields in [{"tools": [TIDE, hosted]}, {"tools": [hosted], "tool_choice": "none"}]:
        assert api.create("/responses/explain", **fields)["ignored"] == [f"tools.{kind}"]


def test_a_server_within_an_item_is_stored_without_its_secrets(api):
    server = {"type": "mcp", "server_label": "sea", "server_url": "http://127.0.0.1/secret", "authorization": "secret"}
    response = api.create(input=[{"type": "additional_tools", "tools": [server]}, ASK], tools=[TIDE])
    listed = api.http.get(f"/responses/{response['id']}/input_items", params={"order": "asc"}).json()
    assert listed["data"][0]["tools"] == [{"type": "mcp", "server_label": "sea"}]


def test_configuration_updates_override_the_request(api):
    wind = TIDE | {"name": "wind"}
    format = {"type": "json_schema", "name": "answer", "schema": {"type": "string"}}
    updates = [
        {"reasoning": {"effort": "high"}, "tools": {"replace": [{"definition": wind}]}},
        {"reasoning": {"effort": "low"}, "text": {"format": format}},
        {"tools": {"add": [{"reference": {"type": "function", "name": "tide"}}]}},
        {"tools": {"remove": [{"type": "function", "name": "wind"}]}},
    ]
    items = [ASK, *({"type": "configuration_update"} | update for update in updates)]
    api.say('"Yes"')
    response = api.create(input=items, tools=[TIDE, TIDE | {"name": "fog"}], reasoning={"effort": "max"})
    applied = [response["reasoning"]["effort"], response["text"], [tool["name"] for tool in response["tools"]]]
    assert applied == ["low", {"format": format}, ["tide"]]


def test_legacy_functions_give_the_prompt_that_tools_do(api):
    call = {"name": "tide", "arguments": {"port": "Cork"}}
    legacy = [{"role": "assistant", "function_call": call}, {"role": "function", "name": "tide", "content": "06:40"}]
    modern = [
        {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "06:40"},
    ]
    api.create("/chat/completions", messages=[ASK, *legacy], functions=[TIDE])
    prompt = api.prompt
    api.create("/chat/completions", messages=[ASK, *modern], tools=[CHAT_TIDE])
    assert (api.prompt, "06:40" in prompt) == (prompt, True)
