import gzip
import json
import tracemalloc
import zlib

import pytest
import zstandard

from raysponse.api.transport import body_limits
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


def raw_deflate(data):
    return zlib.compress(data, wbits=-15)


ENCODINGS = [
    ("gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", raw_deflate),
    ("zstd", zstandard.compress),
]


@pytest.mark.parametrize(("encoding", "compress"), ENCODINGS)
def test_a_compressed_body_is_read_and_limited_as_it_expands(api, monkeypatch, encoding, compress):
    def post(content):
        return api.http.post("/responses/explain", content=content, headers={"content-encoding": encoding})

    body = compress(b'{"input": "High water"}')
    assert "High water" in post(body).json()["prompt"]
    assert [refusal(post(broken)) for broken in (body[:-9], b"plain")] == [(400, None)] * 2
    monkeypatch.setattr(body_limits, "MAX_BODY_BYTES", 100_000)
    bomb = compress(b" " * 20_000_000)
    tracemalloc.start()
    try:
        assert refusal(post(bomb)) == (413, None)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_an_unknown_encoding_is_a_415(api):
    assert refusal(api.http.post("/responses", content=b"{}", headers={"content-encoding": "br"})) == (415, None)


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (rb"a\ud83c", "a\ufffd"),
        (rb"\uDF0A\ud83c\ud83c\udf0a\udf0a", "\ufffd\ufffd🌊\ufffd"),
        (rb"\\ud83c\udf0a\\\ud83c", "\\ud83c\ufffd\\\ufffd"),
        (b"a\xed\xa0\xbc", "a\ufffd"),
    ],
)
def test_half_an_emoji_is_a_replacement_character(api, written, text):
    body = b'{"input": "Hi", "instructions": "%b"}' % written
    assert api.http.post("/responses", content=body).json()["instructions"] == text
    with api.sdk.responses.connect() as connection:
        connection._connection.send(body.replace(b"{", b'{"type": "response.create", '))
        assert json.loads(connection.recv_bytes())["response"]["instructions"] == text
