"""What the model is given for a request to /v1/messages."""

import base64
from typing import get_args, get_type_hints

import pytest
from anthropic.types import ContentBlockParam
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam

from raysponse.api.messages.body import CountBody
from raysponse.api.transport.http import MAX_IGNORED_NAMES
from raysponse.core.request.items import attachments_of
from raysponse.service.models.served_model import ServedModel
from support.checkpoints import MARKERS, MEDIA, SENSING, byte_tokenizer, write_checkpoint

ASK = {"role": "user", "content": "Tide?"}
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "The tide at a port.", "input_schema": PORT}
WIND = {"name": "wind", "description": "The wind at a port.", "input_schema": PORT}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
USE = {"type": "tool_use", "id": "toolu_1", "name": "tide", "input": {"port": "Brest"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def system(*blocks, **fields):
    return {"role": "system", "content": list(blocks), **fields}


def result(*blocks, **fields):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": list(blocks), **fields}


def post(api, *messages, headers=None, **fields):
    request = {"model": "capable", "max_tokens": 20, "messages": list(messages or [ASK])}
    return api.http.post("/messages", json=request | fields, headers=headers)


def send(api, *messages, **fields):
    """The names that the reply reports as ignored."""
    reply = post(api, *messages, **fields)
    assert reply.status_code == 200, reply.text
    return reply.headers["x-raysponse-ignored"]


def turns(api):
    """The prompt's messages, as "role: text"."""
    *written, _ = api.prompt.removeprefix("<|im_start|>").split("<|im_end|>\n<|im_start|>")
    return [message.replace("\n", ": ", 1) for message in written]


def shown_tools(api):
    return [name for name in ("tide", "wind") if f"The {name} at a port." in api.prompt]


def test_the_attribution_line_never_reaches_the_model(api):
    line = "x-anthropic-billing-header: cc_version=2.1; cch=a1;"
    for prompt in ([text(line), text("Be brief.")], f"{line}\nBe brief."):
        send(api, ASK, system(text(line)), system=prompt)
        assert turns(api) == ["system: Be brief.", "user: Tide?"]


def test_inline_system_messages_keep_their_place_and_the_cache(api):
    first = [ASK, system(text("Half is left."))]
    before = post(api, *first, system="Mind the tide. " * 60).json()["usage"]
    later = [assistant(text("Hello.")), user(text("And now?")), system(text("None is left."))]
    after = post(api, *first, *later, system="Mind the tide. " * 60).json()["usage"]
    assert turns(api)[1:] == [
        "user: Tide?",
        "system: Half is left.",
        "assistant: Hello.",
        "user: And now?",
        "system: None is left.",
    ]
    assert after["cache_read_input_tokens"] >= 0.95 * (before["input_tokens"] + before["cache_read_input_tokens"])


def test_a_system_message_can_last_for_one_turn(api):
    fleeting = system(text("Hurry."), clear_at="next_user_message")
    send(api, ASK, fleeting, assistant(text("High.")), ASK, fleeting)
    assert turns(api) == ["user: Tide?", "assistant: High.", "user: Tide?", "system: Hurry."]


def test_a_broken_history_is_repaired(api):
    send(api, ASK, assistant(USE), user(text("Stop.")))
    assert turns(api)[2:] == ["tool: This call has no result.", "user: Stop."]
    send(api, user(result(text("6.4")), text("So?")))
    assert turns(api) == ["user: [output of a tool]\n6.4", "user: So?"]


def test_a_result_may_be_a_failure_or_empty_and_text_may_follow(api):
    send(api, ASK, assistant(USE), user(result(text("No such port."), is_error=True), text("Try Cork.")))
    assert turns(api)[2:] == ["tool: The call failed.\nNo such port.", "user: Try Cork."]
    send(api, ASK, assistant(USE), user({"type": "tool_result", "tool_use_id": "toolu_1"}))
    assert turns(api)[2:] == ["tool: "]


def test_a_foreign_signature_is_no_error(api):
    thoughts = [{"type": "thinking", "thinking": words, "signature": "EqQBCkgIARAB"} for words in ("", "Ask.")]
    ignored = send(api, ASK, assistant(*thoughts, {"type": "redacted_thinking", "data": "x"}, USE), user(result()))
    assert turns(api)[1].startswith("assistant: <think>Ask.</think><tool_call>")
    assert ignored == "messages.content.redacted_thinking"


def test_documents_and_search_results_are_shown(api):
    encoded = {"type": "base64", "media_type": "text/plain", "data": base64.b64encode(b"Three.").decode()}
    blocks = [
        {"type": "document", "source": {"type": "text", "data": "One."}, "title": "Log", "context": "From May"},
        {"type": "document", "source": {"type": "content", "content": [text("Two.")]}},
        {"type": "document", "source": encoded},
        {"type": "search_result", "source": "almanac", "title": "Tides", "content": [text("Four.")]},
    ]
    assert send(api, user(*blocks)) == ""
    assert turns(api)[0].splitlines() == [
        *("user: [document: Log]", "[context: From May]", "One."),
        *("[document]", "Two.", "[document]", "Three."),
        *("[search result: Tides, from almanac]", "Four."),
    ]


def test_a_model_that_cannot_see_refuses_an_image_only_in_the_question(api):
    assert post(api, user(text("This?"), IMAGE)).json()["error"]["message"].startswith("messages[0].content[1]: ")
    assert send(api, user(IMAGE), assistant(USE), user(result(IMAGE))) == "messages.content.image"
    assert api.prompt.count("this model can't see images") == 2


def test_the_oldest_images_of_a_long_history_leave_a_note(tmp_path):
    tokenizer = byte_tokenizer(markers=MARKERS + MEDIA)
    seer = ServedModel(
        "seer", write_checkpoint(tmp_path, SENSING, 65_536, tokenizer, vision_config={}), None, max_media=4
    )

    def shown(*messages):
        turn = CountBody.model_validate({"messages": list(messages)}).turn("", seer)
        return len(attachments_of(turn.items)), str(turn.items).count("no longer shown"), set(turn.ignored)

    screenshot = [assistant(USE), user(result(IMAGE))]
    reported = {"messages.content.image"}
    counts = [shown(ASK, *screenshot * count) for count in (4, 5, 6, 7)]
    assert counts == [(4, 0, set()), (3, 2, reported), (4, 2, reported), (3, 4, reported)]
    assert shown(ASK, *screenshot, assistant(text("Yes?")), user(*[IMAGE] * 4)) == (4, 1, reported)


def test_a_compaction_block_stands_for_what_precedes_it(api):
    send(api, ASK, assistant({"type": "compaction", "content": "They asked."}, text("High.")), ASK, system="Be brief.")
    summary = "user: The conversation so far was shortened. This is its summary:\nThey asked."
    assert turns(api) == ["system: Be brief.", summary, "assistant: High.", "user: Tide?"]


def test_a_deferred_tool_is_shown_once_it_is_revealed(api):
    tools = [WIND | {"defer_loading": True}, TIDE]
    send(api, tools=tools)
    assert shown_tools(api) == ["tide"]
    send(api, ASK, assistant(USE), user(result({"type": "tool_reference", "tool_name": "wind"})), tools=tools)
    assert shown_tools(api) == ["tide", "wind"]
    send(api, tools=[*tools, {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}])
    assert shown_tools(api) == ["tide", "wind"]


def test_system_messages_add_and_remove_tools(api):
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WIND}}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}}
    assert send(api, ASK, system(addition, removal), tools=[TIDE]) == ""
    assert shown_tools(api) == ["wind"]


def test_forced_calls_and_schemas_are_enforced(api):
    for fields, start, named, unnamed in [
        ({"tools": [TIDE, WIND], "tool_choice": {"type": "tool", "name": "wind"}}, "<tool_call>", "wind", "tide"),
        ({"tools": [TIDE], "tool_choice": {"type": "any"}}, "<tool_call>", "tide", "wind"),
        ({"output_config": {"format": {"type": "json_schema", "schema": PORT}}}, "{", "port", "tide"),
    ]:
        api.say(start)
        send(api, max_tokens=1, **fields)
        assert named in api.runner.job.constraints.grammar
        assert unnamed not in api.runner.job.constraints.grammar


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({}, "off"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "off"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, 2000),
        ({"thinking": {"type": "adaptive"}}, 4096),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, 1024),
        ({"output_config": {"effort": "max"}}, 8192),
        ({"reasoning_effort": "low"}, 1024),
        ({"messages": [ASK, system(output_config={"effort": "low"})], "output_config": {"effort": "max"}}, 1024),
    ],
)
def test_the_model_thinks_only_if_asked(api, fields, budget):
    send(api, **fields)
    is_off = api.prompt.endswith("<think></think>")
    assert ("off" if is_off else api.runner.job.constraints.budget.tokens) == budget


def test_sampling_applies_and_the_rest_is_reported(api):
    cached = text("Hi") | {"cache_control": {"type": "ephemeral"}}
    fields = {"temperature": 0.25, "top_k": 7, "context_management": {"edits": [1]}, "tools": [TIDE, SEARCH]}
    ignored = send(api, user(cached), thinking={"type": "disabled"}, output_config={"effort": "low"}, **fields)
    assert ignored.split(", ") == [
        "context_management",
        "messages.content.cache_control",
        "output_config.effort",
        "tools.max_uses",
        "tools.web_search",
    ]
    assert (api.runner.job.sampling.temperature, api.runner.job.sampling.top_k) == (0.25, 7)


def test_each_agent_of_a_session_is_routed_by_itself(api):
    keys = []
    for agent in ("a", "a", "b"):
        send(api, headers={"x-claude-code-session-id": "s", "x-claude-code-agent-id": agent})
        keys.append(api.runner.job.cache_key)
    assert "" != keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [assistant()]}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0]"),
        ({"messages": [user(USE)]}, "messages[0].content[0]"),
        ({"messages": [user({"text": "x"})]}, "messages[0].content[0]"),
        ({"messages": [user({"type": "image"})]}, "messages[0].content[0].source"),
        ({"messages": [ASK, assistant(USE | {"input": "x"})]}, "messages[1].content[0].input"),
        ({"system": [7]}, "system[0]"),
        ({"tools": [{"name": "tide"}]}, "tools[0].input_schema"),
        ({"tools": [TIDE, WIND | {"name": "tide"}]}, "tools"),
        ({"tools": [SEARCH]}, "tools"),
        ({"tools": [TIDE], "tool_choice": {"type": "tool", "name": "wind"}}, "tool_choice"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": "x"}}, "thinking.budget_tokens"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
    ],
)
def test_a_refusal_names_the_field(api, fields, named):
    reply = post(api, **fields)
    assert (reply.status_code, reply.json()["error"]["message"].partition(": ")[0]) == (400, named)


def types_in(union):
    shapes = [shape for shape in get_args(union) if hasattr(shape, "__required_keys__")]
    return {name for shape in shapes for name in get_args(get_type_hints(shape)["type"]) if isinstance(name, str)}


def test_every_block_and_tool_of_the_sdk_is_known(api):
    """A new release of the SDK fails here, and so shows what is new."""
    for kind in types_in(ContentBlockParam) | types_in(BetaContentBlockParam):
        replies = (post(api, ASK, author({"type": kind}), ASK) for author in (user, assistant, system))
        assert not all("of a type that is served" in reply.text for reply in replies), kind
    kinds = sorted(kind for kind in types_in(BetaToolUnionParam) if not kind.startswith("web_search_"))
    ignored = send(api, tools=[TIDE, *({"type": kind} for kind in kinds)])
    assert ignored.split(", ") == [f"tools.{kind}" for kind in kinds[:MAX_IGNORED_NAMES]]
