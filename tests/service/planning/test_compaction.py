import pytest

from support.scripted import wait_until
from support.wire import SDK_EVENT, TIDE, refusal

FACT = {"role": "user", "content": "My boat is Tern."}
HISTORY = [FACT, {"role": "assistant", "content": "The sea was calm. " * 80}]
ASK = {"role": "user", "content": "Her name?"}
TRIGGER = {"type": "compaction_trigger"}
CALL = {"type": "function_call", "call_id": "c", "name": "tide", "arguments": "{}"}
AUTOMATIC = {"context_management": [{"type": "compaction", "compact_threshold": 1000}]}


def compact(api, input, summary="They sailed."):
    api.say(summary)
    return api.create("/responses/compact", input=input)["output"]


def prompt(api, **fields):
    return api.create("/responses/explain", **fields)["prompt"]


def kinds(response):
    return [item["type"] for item in response["output"]]


def test_users_messages_and_a_sealed_summary_replace_the_history(api):
    api.say("They sailed.")
    compacted = api.sdk.responses.compact(model="capable", input=HISTORY)
    assert "The sea was calm." in api.prompt and api.prompt.endswith("<think></think>")
    assert compacted.usage.input_tokens == len(api.runner.job.prompt)
    message, item = (one.model_dump(exclude_none=True, warnings=False) for one in compacted.output)
    assert message["content"][0]["text"] == FACT["content"] and "sailed" not in item["encrypted_content"]
    text = prompt(api, input=[message, item, ASK])
    assert text.count("Tern") == 1 and "They sailed." in text and "calm" not in text
    assert text == prompt(api, input=[item, ASK]) == prompt(api, input=[*HISTORY, item, ASK])


def test_system_messages_tools_and_open_calls_survive(api):
    fixed = [{"role": "system", "content": "Be brief."}, {"type": "additional_tools", "tools": [TIDE]}]
    output = compact(api, [*fixed, *HISTORY, CALL])
    text = prompt(api, input=[*output, {"type": "function_call_output", "call_id": "c", "output": "At noon."}])
    assert all(part in text for part in ("Be brief.", TIDE["description"], "<tool_call>", "At noon."))
    text = prompt(api, input=[{"role": "system", "content": "Be long."}, ASK, *output])
    assert "Be long." in text and "Her name?" in text and "Be brief." not in text


def test_a_second_compaction_summarizes_the_first(api):
    output = compact(api, [*compact(api, HISTORY), ASK, HISTORY[1]], "They docked.")
    assert "They sailed." in api.prompt and len(output) == 3
    text = prompt(api, input=output)
    assert "They docked." in text and "They sailed." not in text


def test_a_history_longer_than_the_context_is_read_in_parts(api):
    api.say("word " * 400)
    result = {"type": "function_call_output", "call_id": "c", "output": "wave " * 3000 + "The end."}
    compacted = api.create("/responses/compact", input=[FACT, CALL, result])
    assert "[summary of the earlier part] word" in api.prompt and "The end." in api.prompt
    assert compacted["usage"]["input_tokens"] > 15000
    assert len(prompt(api, input=compacted["output"])) < 800


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
def test_automatic_compaction_is_streamed_counted_and_continued_from(api, link):
    start = {"conversation": api.sdk.conversations.create().id} if link == "conversation" else {}
    events = api.stream(input=[*HISTORY, ASK], **AUTOMATIC, **start)
    assert [SDK_EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    steps = ["output_item.added", "compaction.compacting", "output_item.done", "output_item.added"]
    assert [event["type"].removeprefix("response.") for event in events[2:6]] == steps
    response = events[-1]["response"]
    assert kinds(response) == ["compaction", "message"]
    assert "calm" not in api.prompt and api.prompt.endswith("Her name?<|im_end|>\n<|im_start|>assistant\n")
    assert response["usage"]["input_tokens"] > len(api.runner.job.prompt) + len(HISTORY[1]["content"])
    answered = api.prompt
    following = api.create(**AUTOMATIC, **(start or {link: response["id"]}))
    assert kinds(following) == ["message"] and api.prompt.startswith(answered + "Hello.")
    assert response["usage"]["output_tokens"] == 2 * following["usage"]["output_tokens"]


def test_a_lone_question_is_not_compacted(api):
    assert kinds(api.create(input="x" * 2000, **AUTOMATIC)) == ["message"]


def test_a_trigger_compacts_and_does_not_answer(api):
    response = api.create(input=[TRIGGER], previous_response_id=api.create(input=[*HISTORY, ASK])["id"])
    assert (kinds(response), response["status"]) == (["compaction"], "completed")
    text = prompt(api, previous_response_id=response["id"])
    assert "Tern" in text and "calm" not in text


def test_a_cancelled_or_empty_summary_leaves_no_item(api):
    api.say("")
    assert api.post("/responses/compact", input=HISTORY).status_code == 500
    api.say("word " * 100, pause_s=0.05)
    started = api.create(input=[*HISTORY, TRIGGER], background=True)
    wait_until(lambda: api.sdk.responses.retrieve(started["id"]).status == "in_progress")
    cancelled = api.sdk.responses.cancel(started["id"])
    assert (cancelled.status, cancelled.output) == ("cancelled", [])


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("", {"input": [{"type": "compaction", "encrypted_content": "opaque"}, ASK]}, "input"),
        ("", {"input": [TRIGGER, ASK]}, "input"),
        ("", {"context_management": [{"type": "forget"}]}, "context_management[0].type"),
        ("/compact", {"input": []}, "input"),
        ("/compact", {"input": [FACT, {"role": "assistant", "content": "x" * 70_000}]}, "input"),
        ("/compact", {"conversation": "conv_1"}, "conversation"),
    ],
)
def test_refusals(api, path, fields, param):
    assert refusal(api.post(f"/responses{path}", **fields)) == (400, param)


def test_messages_that_one_compaction_dropped_stay_dropped_after_the_next(api):
    many = [{"role": "user", "content": f"{number} " + "wave " * 90} for number in range(8)]
    first = compact(api, [*many, HISTORY[1]])[-1]
    second = compact(api, [*many, first, ASK, HISTORY[1]])[-1]
    assert prompt(api, input=[*many, ASK, second]) == prompt(api, input=[second])
