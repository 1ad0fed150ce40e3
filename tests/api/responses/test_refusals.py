import pytest

from support.wire import TIDE, refusal

ASK = {"role": "user", "content": "Hi"}
BAD = [
    ({"input": 7}, "input"),
    ({"input": []}, "input"),
    ({"input": [ASK, {"type": "postcard"}]}, "input[1]"),
    ({"input": [{"type": ["message"]}]}, "input[0]"),
    ({"input": [{"role": "wizard", "content": "Hi"}]}, "input[0].role"),
    ({"input": [{"role": "user"}]}, "input[0].content"),
    ({"input": [{"role": "user", "content": [{"type": "smell"}]}]}, "input[0].content[0]"),
    ({"input": [{"role": "user", "content": [{"type": "input_text", "text": 1}]}]}, "input[0].content[0].text"),
    ({"input": [ASK, {"type": "function_call_output", "call_id": "c", "output": "x"}]}, "input"),
    ({"input": "u" * 5000}, "input"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"top_k": True}, "top_k"),
    ({"stop": [7]}, "stop[0]"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"reasoning": {"effort": "heroic"}}, "reasoning.effort"),
    ({"tools": [{"type": "telescope"}]}, "tools[0]"),
    ({"input": [ASK, {"type": "function_call_output", "output": "x"}]}, "input[1]"),
    ({"input": [ASK | {"id": "i" * 513}]}, "input[0].id"),
    ({"safety_identifier": "s" * 513}, "safety_identifier"),
    ({"tools": [{**TIDE, "name": "two words"}]}, "tools[0].name"),
    ({"tools": [TIDE, {**TIDE, "description": "Another."}]}, "tools"),
    ({"prompt": {"id": "p"}}, "prompt"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fields", "param"), BAD, ids=[param for _, param in BAD])
def test_bad_input_is_a_400_that_names_the_field(api, fields, param, stream):
    assert refusal(api.post(stream=stream, **fields)) == (400, param)


def test_too_long_an_input_has_the_code_that_clients_compact_on(api):
    assert api.post(input="u" * 5000).json()["error"]["code"] == "context_length_exceeded"


def test_unknown_models_and_routes_are_openai_errors(api):
    assert refusal(api.post(model="nobody")) == (404, "model")
    assert refusal(api.http.get("/nothing")) == (404, None)


@pytest.mark.parametrize(
    ("body", "param"),
    [(b'{"input": ', None), (b"[]", None), (b"\xff", None), (b"[" * 9999, None), (b'{"top_p": NaN}', "top_p")],
)
def test_broken_bodies(api, body, param):
    assert refusal(api.http.post("/responses", content=body)) == (400, param)


def test_a_byte_order_mark_and_no_content_type_do_no_harm(api):
    assert api.http.post("/responses", content=b'\xef\xbb\xbf{"input": "Hi"}\r\n').json()["status"] == "completed"
