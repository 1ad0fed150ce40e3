from itertools import pairwise

from support.wire import TIDE, refusal


def turns(count):
    return [item for n in range(count) for item in (ask(f"question {n}."), answer(f"answer {n}. " + "sea " * 30))]


def answer(text):
    return {"role": "assistant", "content": text}


def ask(text="Last?"):
    return {"role": "user", "content": text}


def prompt(api, input, **fields):
    return api.create("/responses/explain", input=input, truncation="auto", **fields)["prompt"]


def test_what_fits_is_left_whole(api):
    history = [*turns(3), ask()]
    assert prompt(api, history) == api.create("/responses/explain", input=history)["prompt"]


def test_the_oldest_turns_go_and_instructions_and_tools_stay(api):
    fixed = [{"role": "developer", "content": "Be brief."}, {"type": "additional_tools", "tools": [TIDE]}]
    fields = {"input": [*turns(1), *fixed, *turns(60), ask()], "instructions": "Be kind."}
    assert refusal(api.post(**fields)) == (400, "input")
    response = api.create(**fields, truncation="auto")
    assert response["truncation"] == "auto"
    assert all(text in api.prompt for text in ("Be kind.", "Be brief.", TIDE["description"], "question 59.", "Last?"))
    assert "question 0." not in api.prompt
    counted = api.create("/responses/input_tokens", **fields, truncation="auto")
    assert counted["input_tokens"] == response["usage"]["input_tokens"]


def test_room_is_left_for_the_answer(api):
    response = api.create(input=[*turns(22), ask()], truncation="auto", max_output_tokens=2000)
    assert 500 < response["usage"]["input_tokens"] <= 4096 - 2000


def test_a_run_of_calls_keeps_its_task_and_each_call_its_result(api):
    history = [ask("Survey the ports.")]
    for step in range(25):
        ids = [f"<{step}a>", f"<{step}b>"]
        history += [{"type": "function_call", "call_id": id, "name": "tide", "arguments": f'"{id}"'} for id in ids]
        history += [{"type": "function_call_output", "call_id": id, "output": f"at {id} " + "x" * 90} for id in ids]
        text = prompt(api, history)
        assert "Survey the ports." in text and f"at <{step}b>" in text
        assert text.count("<tool_call>") == text.count("at <")
    assert "at <0a>" not in text


def test_most_turns_extend_the_prompt_before_them(api):
    prompts = [prompt(api, turns(count)[:-1]) for count in range(30, 60)]
    assert sum(not later.startswith(earlier) for earlier, later in pairwise(prompts)) <= 5


def test_a_last_message_that_cannot_fit_is_refused(api):
    reply = api.post(input=[*turns(2), ask("x" * 5000)], truncation="auto")
    assert reply.json()["error"]["code"] == "context_length_exceeded"
