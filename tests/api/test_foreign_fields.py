"""The fields of vLLM, SGLang and llama.cpp that decide an answer are honoured, or refused by name."""

import re

import pytest

from raysponse.api.completions.chat_body import ChatBody
from raysponse.api.responses.body import ResponsesBody
from raysponse.core.request.body import UNSUPPORTED
from raysponse.core.wire import read
from raysponse.service.planning.toolbox import Toolbox
from support.wire import TIDE, refusal

ASK = {"role": "user", "content": "Count."}
BEGUN = {"role": "assistant", "content": "one, two,"}
BODIES = {"/responses": {}, "/chat/completions": {"messages": [ASK]}, "/completions": {"prompt": "Hi"}}
SCHEMA = {"type": "string"}
GBNF = '# A comment.\nroot ::= "aye"'
LARK = 'start: "::="'


def chat_turn(**fields):
    return read(ChatBody, {"messages": [ASK], **fields}).turn()


def responses_turn(**fields):
    return read(ResponsesBody, {"input": [ASK], **fields}).turn("")


def chat(api, **fields):
    return api.http.post("/chat/completions", json={"messages": [ASK], **fields})


@pytest.mark.parametrize("turn_of", [chat_turn, responses_turn])
@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        ({"structured_outputs": {"json": SCHEMA}}, SCHEMA),
        ({"structured_outputs": {"json_object": True}}, {"type": "object"}),
        ({"guided_json": '{"type": "string"}'}, SCHEMA),
        ({"response_format": {"type": "json_object"}}, {"type": "object"}),
        ({"structured_outputs": {"regex": "a+"}}, ("regex", "a+")),
        ({"guided_regex": "a+"}, ("regex", "a+")),
        ({"regex": "a+"}, ("regex", "a+")),
        ({"guided_choice": ["aye", "nay"]}, ("regex", "(aye|nay)")),
        ({"structured_outputs": {"grammar": LARK}}, ("lark", LARK)),
        ({"structured_outputs": {"grammar": GBNF}}, GBNF),
        ({"guided_grammar": GBNF}, GBNF),
        ({"ebnf": GBNF}, GBNF),
    ],
)
def test_every_spelling_of_a_constraint(turn_of, fields, constraint):
    turn = turn_of(**fields)
    pattern = turn.pattern and (turn.pattern.syntax, turn.pattern.definition)
    given = [one for one in (turn.schema, pattern, turn.settings.grammar) if one]
    assert (given, turn.ignored) == ([constraint], set())


def test_a_choice_is_taken_literally():
    choices = ["a.b", "1/2", "(c|d)*\n\\", "潮 🌊"]
    regex = chat_turn(structured_outputs={"choice": choices}).pattern.definition
    assert [text for text in [*choices, "axb", "c"] if re.fullmatch(regex, text)] == choices


def test_what_an_omitted_strict_means():
    format = {"name": "a", "schema": SCHEMA, "description": "A word."}
    turns = [
        responses_turn(tools=[TIDE], text={"format": {"type": "json_schema", **format}}),
        chat_turn(tools=[TIDE], response_format={"type": "json_schema", "json_schema": format}),
    ]
    assert [(turn.schema_is_strict, turn.schema_description) for turn in turns] == [(False, "A word.")] * 2
    assert [Toolbox(turn.tools).offer(turn)[1].callees[0].strict for turn in turns] == [None, False]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_json": SCHEMA, "response_format": {"type": "json_object"}}, "guided_json"),
        ({"guided_grammar": GBNF, "grammar": GBNF}, "guided_grammar"),
        ({"guided_regex": "a", "grammar": GBNF}, "grammar"),
        ({"guided_json": "{"}, "guided_json"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"stop_token_ids": [100_000]}, "stop_token_ids"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"prompt_cache_key": "k" * 513}, "prompt_cache_key"),
        ({"messages": [ASK | {"name": "n" * 513}]}, "messages[0].name"),
    ],
)
def test_what_cannot_be_honoured_is_refused(api, fields, param):
    assert refusal(chat(api, **fields)) == (400, param)


@pytest.mark.parametrize("path", ["/responses", "/chat/completions", "/completions"])
def test_an_unsupported_field_is_refused_only_when_it_asks_for_something(api, path):
    body = BODIES[path]
    neutral = {name: values[0] for name, values in UNSUPPORTED.items() if values}
    assert api.post(path, **body, **neutral).status_code == 200
    for name, value in {"min_tokens": 5, "bad_words": ["a"], "use_beam_search": True, "lora": [{"id": 0}]}.items():
        assert refusal(api.post(path, **body, **{name: value})) == (400, name)


def test_the_final_message_is_continued(api):
    reply = chat(api, messages=[ASK, BEGUN], continue_final_message=True, add_generation_prompt=False)
    assert (reply.status_code, reply.headers["x-raysponse-ignored"]) == (200, "")
    assert api.prompt.endswith("one, two,") and api.prompt.count("assistant") == 1
    turns = [chat_turn(messages=[ASK, BEGUN], continue_final_message=True, echo=echo) for echo in (False, True)]
    assert [turn.repeats_prefill for turn in turns] == [False, True]


def test_values_that_mean_no_limit(api):
    settings = api.create("/responses/explain", max_tokens=-1, stop="")["settings"]
    assert [settings[name]["value"] for name in ("max_output_tokens", "stop")] == [None, []]


def test_the_safety_identifier_is_repeated(api):
    assert api.create(safety_identifier="ann")["safety_identifier"] == "ann"


@pytest.mark.parametrize(
    ("start", "rest"),
    [("{", '"a": 1}'), ('\n{\n  "a b": [1 ,\n 2\n],\n "c": "x, ', 'y"}'), ("{}", ""), ("Sure:", None)],
)
def test_a_schema_goes_on_from_a_prefill(api, start, rest):
    api.say(rest or "")
    messages = [ASK, {"role": "assistant", "content": start}]
    reply = chat(api, messages=messages, continue_final_message=True, response_format={"type": "json_object"})
    if rest is None:
        assert (reply.status_code, "prefill" in reply.text) == (400, True)
    else:
        assert (reply.json()["choices"][0]["message"]["content"] or "") == rest


@pytest.mark.parametrize(
    ("prefill", "written"),
    [("a <", "b>"), ("a <", ""), ("a <", "<b"), ("Hello ", "world"), ("x\n", "\ny"), ("\n  ", "  x"), ("<t", "d>")],
)
def test_a_continuation_repeats_nothing_of_the_prefill(api, prefill, written):
    api.say(written)
    messages = [ASK, {"role": "assistant", "content": prefill}]
    reply = chat(api, messages=messages, continue_final_message=True, tools=[TIDE])
    assert (reply.json()["choices"][0]["message"]["content"] or "") == written


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"system": "Be brief."}, "system"),
        ({"format": "json"}, "format"),
        ({"guided_decoding": {"choice": ["a"]}}, "guided_decoding"),
        ({"sampling_params": {"max_new_tokens": 2}}, "sampling_params"),
        ({"options": {"num_ctx": 9, "stop": ["a"]}}, "options.stop"),
    ],
)
def test_fields_of_other_apis_are_refused_on_every_route(api, path, fields, param):
    assert refusal(api.post(path, **BODIES[path], **fields)) == (400, param)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/chat/completions", {"text": {"format": {"type": "json_object"}}}, "text.format"),
        ("/chat/completions", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("/chat/completions", {"messages": [ASK | {"prefix": True}]}, "messages[0].prefix"),
        ("/completions", {"instructions": "Be brief."}, "instructions"),
        ("/completions", {"messages": [ASK]}, "messages"),
        ("/responses", {"messages": [ASK]}, "messages"),
    ],
)
def test_another_route_s_fields_are_refused(api, path, fields, param):
    assert refusal(api.post(path, **BODIES[path] | fields)) == (400, param)


@pytest.mark.parametrize("path", BODIES)
def test_other_names_for_the_length_and_the_stops(api, path):
    api.create(path, **BODIES[path], max_new_tokens=2, stop_sequences=["l"])
    assert (api.runner.job.max_tokens, api.runner.job.stop) == (2, ("l",))


@pytest.mark.parametrize("flag", ["prefix", "partial"])
def test_a_flag_on_the_last_message_continues_it(flag):
    messages = [ASK, BEGUN | {flag: True}]
    for turn in (chat_turn(messages=messages), responses_turn(input=messages)):
        assert (turn.settings.prefill_assistant, len(turn.items), turn.ignored) == ("one, two,", 1, frozenset())


def test_llama_cpp_s_unsigned_seed_is_random(api):
    seeds = set()
    for _ in range(2):
        api.create(seed=4294967295)
        seeds.add(api.runner.job.seed)
    assert len(seeds) == 2


@pytest.mark.parametrize(("skips", "text"), [(True, "ab"), (False, "a<|im_start|>b")])
def test_special_tokens_are_skipped_on_request(api, skips, text):
    api.say("a<|im_start|>b")
    assert chat(api, skip_special_tokens=skips).json()["choices"][0]["message"]["content"] == text
    assert api.create("/completions", prompt="Hi", skip_special_tokens=skips)["choices"][0]["text"] == text
