import json
from contextlib import aclosing

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from raysponse.core.errors import overloaded
from raysponse.service.reply.reply import Reply
from support.scoring import score_tokens
from support.scripted import wait_until
from support.wire import TIDE, read_events, refusal

HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {key: value for key, value in TIDE.items() if key != "type"}}
DIAL = {"type": "custom", "custom": {"name": "dial"}}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
CRAB = {"type": "object", "properties": {"legs": {"type": "integer"}}}


def post(api, **fields):
    return api.http.post("/chat/completions", json={"messages": HI, **fields})


def plain(api, **fields):
    reply = post(api, **fields)
    assert reply.status_code == 200, reply.text
    return ChatCompletion.model_validate(reply.json())


def streamed(api, **fields):
    """The completion that the SDK assembles from valid chunks."""
    reply, state = post(api, stream=True, stream_options={"include_usage": True}, **fields), ChatCompletionStreamState()
    for chunk in read_events(reply):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    assert reply.text.endswith("data: [DONE]\n\n")
    return state.current_completion_snapshot


both_ways = pytest.mark.parametrize("chat", [plain, streamed])


@pytest.fixture
def plans(monkeypatch):
    seen = []
    events = Reply.__aiter__
    monkeypatch.setattr(Reply, "__aiter__", lambda reply: seen.append(reply.plan) or events(reply))
    return seen


@both_ways
def test_reasoning_text_and_calls_are_apart(api, chat):
    api.say(f"<think>Ask.</think>Ça vient 🌊\n{CALL}\nAnd again.\n{CALL}")
    (choice,) = chat(api, tools=[TOOL]).choices
    message, calls = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content) == ("Ask.", "Ça vient 🌊\n\nAnd again.")
    assert [(call.function.name, call.function.arguments) for call in calls] == [("tide", '{"port": "Brest"}')] * 2
    assert (choice.finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)


def test_a_custom_call_has_its_input(api):
    api.say('<tool_call>\n{"name": "dial", "arguments": {"input": "555"}}\n</tool_call>')
    message = plain(api, tools=[DIAL]).choices[0].message
    assert (message.content, message.tool_calls[0].custom.model_dump()) == (None, {"name": "dial", "input": "555"})
    deltas = [chunk["choices"][0]["delta"] for chunk in read_events(post(api, tools=[DIAL], stream=True))]
    assert "".join(call["custom"]["input"] for delta in deltas for call in delta.get("tool_calls", [])) == "555"


@both_ways
def test_a_cut_reply_ends_with_length(api, chat):
    (choice,) = chat(api, max_completion_tokens=3).choices
    assert (choice.message.content, choice.finish_reason) == ("Hel", "length")


@both_ways
def test_choices_have_their_own_seeds_and_the_prompt_counts_once(api, chat, plans):
    reply = chat(api, n=3, seed=7)
    assert [(one.index, one.message.content, one.finish_reason) for one in reply.choices] == [
        (index, "Hello.", "stop") for index in range(3)
    ]
    assert [plan.job.seed for plan in plans] == [7, 8, 9]
    single = api.create()["usage"]
    assert reply.usage.prompt_tokens == single["input_tokens"]
    assert reply.usage.completion_tokens == 3 * single["output_tokens"]


@both_ways
def test_logprobs_spell_the_content(api, chat, monkeypatch):
    score_tokens(api.runner, monkeypatch)
    entries = chat(api, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [(entry.token, len(entry.top_logprobs)) for entry in entries] == [(letter, 2) for letter in "Hello."]
    assert chat(api).choices[0].logprobs is None


@pytest.mark.parametrize("thought", ["reasoning_content", "reasoning"])
def test_history_makes_the_same_prompt_as_items(api, thought):
    arguments = '{"port": "Brest"}'
    calls = [
        {"id": "a", "type": "function", "function": {"name": "tide", "arguments": arguments}},
        {"id": "b", "type": "custom", "custom": {"name": "dial", "input": "555"}},
    ]
    opening = [{"role": "system", "content": "Be brief."}, {"role": "developer", "content": "No lies."}, *HI]
    messages = [
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "user", "content": [{"type": "text", "text": "Please?"}]},
        {"role": "assistant", "content": None, thought: "Ask.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "6 pm"},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "Busy"}]},
    ]
    items = [
        {"role": "assistant", "content": "No."},
        {"role": "user", "content": "Please?"},
        {"type": "reasoning", "content": "Ask."},
        {"type": "function_call", "call_id": "a", "name": "tide", "arguments": arguments},
        {"type": "custom_tool_call", "call_id": "b", "name": "dial", "input": "555"},
        {"type": "function_call_output", "call_id": "a", "output": "6 pm"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Busy"},
    ]
    api.create(input=opening + items, tools=[TIDE, DIAL])
    expected = api.prompt
    plain(api, messages=opening + messages, tools=[TOOL, DIAL])
    assert api.prompt == expected and "Ask." in expected


@pytest.mark.parametrize(
    ("asked", "schema"),
    [
        ({"type": "text"}, None),
        ({"type": "json_object"}, {"type": "object"}),
        ({"type": "json_object", "schema": CRAB}, CRAB),
        ({"type": "json_schema", "json_schema": {"name": "crab", "strict": True, "schema": CRAB}}, CRAB),
    ],
)
def test_response_format_is_the_answers_schema(api, plans, asked, schema):
    api.say("{}")
    assert post(api, response_format=asked).headers["x-raysponse-ignored"] == ""
    assert plans[0].turn.schema == schema


def test_the_choice_of_tools_reaches_the_turn(api, plans):
    api.say(CALL)
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "tide"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    plain(api, tools=[TIDE, DIAL], tool_choice=choice, parallel_tool_calls=False)
    turn = plans[0].turn
    assert ([tool.name for tool in turn.tool_choice.tools], turn.parallel_tool_calls) == (["tide"], False)


@pytest.mark.parametrize("stream", [False, True])
def test_what_has_no_effect_is_reported(api, stream):
    past = {"role": "assistant", "content": "Yes?", "reasoning_content": "Hm."}
    messages = [{**HI[0], "name": "ann", "tool_call_id": "a"}, past, *HI]
    ignored = post(api, messages=messages, user="ann", stream=stream).headers["x-raysponse-ignored"]
    assert ignored == "messages.reasoning_content, messages.tool_call_id, user"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": ""}]}, "messages[0].name"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "crab"}]}]}, "messages[0].content[0]"),
        ({"messages": [*HI, {"role": "tool", "tool_call_id": "a", "content": ""}]}, "messages[1].tool_call_id"),
        ({"messages": [{"role": "user", "content": "u" * 5000}], "stream": True}, "messages"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"modalities": ["text", "audio"]}, "modalities[1]"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "crab"}}}},
            "response_format.json_schema.schema",
        ),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 17}, "n"),
    ],
)
def test_bad_input_is_named_as_it_was_written(api, fields, param):
    assert refusal(post(api, **fields)) == (400, param)


def test_a_failure_is_an_error_before_and_after_the_headers(api):
    api.say("x" * 20, pause_s=0.02, fail_at=10)
    assert refusal(post(api, n=2)) == (500, None)
    text = ""
    with pytest.raises(openai.APIError, match="failed"):
        for chunk in api.sdk.chat.completions.create(model="capable", messages=HI, stream=True):
            text += chunk.choices[0].delta.content
    assert text == "x" * 10


def test_a_client_that_leaves_frees_every_slot(api):
    api.say("x" * 4000, pause_s=0.05)
    with api.http.stream("POST", "/chat/completions", json={"messages": HI, "n": 3, "stream": True}) as reply:
        chunks = read_events(reply)
        next(chunks)
        wait_until(lambda: len(api.engine.scheduler.sequences) == 3)
    wait_until(lambda: api.engine.stats.cache_use == 0)


def test_a_keep_alive_is_a_comment(api, monkeypatch):
    monkeypatch.setattr(api.service.replies, "silence_s", 0.02)
    api.say("Hi", pause_s=0.2)
    role, comment, *_ = post(api, stream=True).text.split("\n\n")
    assert (json.loads(role[6:])["choices"][0]["delta"]["role"], comment) == ("assistant", ": keep-alive")


def test_a_continued_message_is_not_repeated(api):
    api.say(" four")
    messages = [*HI, {"role": "assistant", "content": "two, three,"}]
    for echo, text in ((False, " four"), (True, "two, three, four")):
        reply = post(api, messages=messages, continue_final_message=True, echo=echo).json()
        assert reply["choices"][0]["message"]["content"] == text


def test_legacy_functions_are_answered_in_their_own_shape(api):
    api.say(CALL)
    functions = [{"name": "tide", "parameters": {"type": "object"}}]
    (choice,) = api.sdk.chat.completions.create(model="capable", messages=HI, functions=functions).choices
    call = {"name": "tide", "arguments": '{"port": "Brest"}'}
    assert (choice.finish_reason, choice.message.function_call.to_dict()) == ("function_call", call)
    deltas = [chunk["choices"][0]["delta"] for chunk in read_events(post(api, functions=functions, stream=True))]
    assert (
        "".join(delta["function_call"]["arguments"] for delta in deltas if "function_call" in delta)
        == call["arguments"]
    )


def test_a_choice_that_cannot_begin_fails_the_request_and_frees_the_others(api, monkeypatch):
    model = api.service.model("capable")
    api.say("x" * 4000, pause_s=0.01)

    async def second_is_refused(job):
        if job.seed == 2:
            raise overloaded()
        async with aclosing(api.engine.generate(job)) as messages:
            async for message in messages:
                yield message

    monkeypatch.setattr(model, "generate", second_is_refused)
    assert refusal(post(api, n=3, seed=1, stream=True)) == (429, None)
    wait_until(lambda: not api.engine.scheduler.sequences)
