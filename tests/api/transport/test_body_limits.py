import json

import pytest

from support.wire import TIDE, refusal


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def tools(count):
    return [TIDE | {"name": f"t{number}"} for number in range(count)]


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("input", lambda: {"input": [{"role": "user", "content": ""}] * 20_001}),
        ("input", lambda: {"input": [{"role": "user", "content": [{"type": "text", "text": ""}] * 200_001}]}),
        ("input", lambda: {"input": "tide " * 4_000_000}),
        ("input", lambda: {"instructions": "tide " * 400_000, "truncation": "auto"}),
        ("tools", lambda: {"tools": tools(2049)}),
        ("tools", lambda: {"input": [{"type": "additional_tools", "tools": tools(2049)}]}),
        ("tools", lambda: {"tools": [TIDE | {"parameters": nested(120)}]}),
        ("text", lambda: {"text": {"format": {"type": "json_schema", "schema": {"const": "x" * (1 << 20)}}}}),
        ("metadata", lambda: {"metadata": {str(number): "" for number in range(65)}}),
    ],
)
def test_input_past_a_limit_is_refused_by_name(api, param, fields):
    assert refusal(api.post(**fields())) == (400, param)


@pytest.mark.parametrize("is_announced", [True, False])
def test_a_body_past_the_limit_is_a_413(api, is_announced):
    body = b" " * (65 << 20)
    assert refusal(api.http.post("/responses", content=body if is_announced else iter([body]))) == (413, None)


def test_a_flood_of_tiny_values_is_not_parsed(api):
    assert refusal(api.http.post("/responses", content=b"[" + b"0," * 5_000_000 + b"0]")) == (413, None)


def test_what_real_clients_send_fits(api):
    deep = TIDE | {"parameters": {"type": "object", "default": nested(40)}}
    assert api.post(tools=[deep], metadata={str(number): "x" * 512 for number in range(16)}).status_code == 200
    assert api.post("/responses/input_tokens", tools=tools(300), input="tide " * 10_000).status_code == 200
