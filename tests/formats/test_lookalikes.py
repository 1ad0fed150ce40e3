"""Calls that look like prose, and prose that looks like a call."""

import pytest

from raysponse.core.wire import read
from raysponse.deployments.cli.parse import Recording
from support.wire import outline

TOOL = {"name": "tide", "parameters": {"properties": {"any": {"anyOf": [{}, {"type": "null"}]}}}}
CASES = [
    (
        "glm45",
        "<tool_call> nope\n<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
        [("function_call", '{"a": 1}')],
    ),
    (
        "glm45",
        "<tool_call>tide<arg_key>any</arg_key><arg_value>true</arg_value></tool_call>",
        [("function_call", '{"any": true}')],
    ),
    ("glm45", "Put <tool_call> and </tool_call>", [("message", "Put <tool_call> and </tool_call>")]),
    ("pythonic", "[tide (noun)](x) is a rise", [("message", "[tide (noun)](x) is a rise")]),
]


@pytest.mark.parametrize("chunk", [1, None])
@pytest.mark.parametrize(("parser", "output", "items"), CASES)
def test_items(parser, output, items, chunk):
    recording = read(Recording, {"tool_parser": parser, "tools": [TOOL], "output": output})
    assert outline({"output": recording.items(chunk)}) == items
