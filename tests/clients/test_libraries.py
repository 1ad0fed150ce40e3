"""Each library's example, against a real model."""

import json
import os
import re
from contextlib import suppress

import pytest
from openai import OpenAI

from raysponse.backend.cpu.program.processor import best_instruction_set
from raysponse.backend.load import choose_device
from raysponse.backend.model.forward import Unsupported
from raysponse.core.engine_options import EngineOptions
from support.cluster import served

MODEL = "HuggingFaceTB/SmolLM3-3B"
EXAMPLES = ["openai_sdk.py", "openai_agents.py", "langchain_agent.py", "pydantic_agent.py", "vercel_ai.mjs"]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    if running := os.environ.get("RAYSPONSE_BASE_URL"):
        yield running
        return
    faster = []
    with suppress(Unsupported):
        if best_instruction_set() and choose_device(EngineOptions()).type == "cpu":
            faster = ["--quantize", "int8"]
    with served(tmp_path_factory.mktemp("served"), MODEL, *faster) as server:
        yield f"{server.url}/v1"


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_library_calls_a_tool_streams_and_gets_an_object(run_example, url, example):
    lines = run_example(example, RAYSPONSE_BASE_URL=url)
    check_tool_and_object(lines)
    assert re.search(r"1\W+2\W+3\W+4\W+5", streamed_text(lines))


def test_so_does_the_anthropic_sdk(run_example, small):
    url = f"{small.url}/v1"
    lines = run_example("anthropic_sdk.py", RAYSPONSE_BASE_URL=url, RAYSPONSE_MODEL=small.model)
    check_tool_and_object(lines)
    # So small a model may say anything, but the stream must say what the plain reply does.
    client = OpenAI(base_url=url, api_key="unused")
    question = "Why are there tides? Answer in one sentence."
    plain = client.responses.create(model=small.model, input=question, temperature=0, max_output_tokens=300)
    assert streamed_text(lines) == plain.output_text


def test_the_agents_sdks_shell_and_patch_tools_work_unchanged(run_example, small):
    lines = run_example("openai_agents_tools.py", RAYSPONSE_BASE_URL=f"{small.url}/v1", RAYSPONSE_MODEL=small.model)
    assert printed(lines, "command")[-1] == "cat code.txt"
    assert "4817" in printed(lines, "answer")[-1]
    assert "Hello, world" in printed(lines, "file")[-1]


def printed(lines, label):
    return [line.removeprefix(f"{label}: ") for line in lines if line.startswith(f"{label}: ")]


def check_tool_and_object(lines):
    assert printed(lines, "tool") == ["Brest"]
    (answer,) = printed(lines, "answer")
    assert re.search("14:05|2:05", answer)
    assert [json.loads(city) for city in printed(lines, "object")] == [{"name": "Paris", "country": "France"}]


def streamed_text(lines):
    deltas = [json.loads(delta) for delta in printed(lines, "delta")]
    assert len(deltas) > 1
    return "".join(deltas)
