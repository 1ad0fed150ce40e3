"""Each library's example, against a real model."""

import json
import os
import re
from contextlib import suppress

import pytest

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
    check(run_example(example, RAYSPONSE_BASE_URL=url))


def test_so_does_the_anthropic_sdk(run_example, small):
    check(run_example("anthropic_sdk.py", RAYSPONSE_BASE_URL=f"{small.url}/v1", RAYSPONSE_MODEL=small.model))


def test_the_agents_sdks_shell_and_patch_tools_work_unchanged(run_example, small):
    lines = run_example("openai_agents_tools.py", RAYSPONSE_BASE_URL=f"{small.url}/v1", RAYSPONSE_MODEL=small.model)
    printed = dict(line.split(": ", 1) for line in lines if ": " in line)
    assert printed["command"] == "cat code.txt"
    assert "4817" in printed["answer"]
    assert "Hello, world" in printed["file"]


def check(lines):
    def printed(label):
        return [line.removeprefix(f"{label}: ") for line in lines if line.startswith(f"{label}: ")]

    assert printed("tool") == ["Brest"]
    (answer,) = printed("answer")
    assert re.search("14:05|2:05", answer)
    deltas = [json.loads(delta) for delta in printed("delta")]
    assert len(deltas) > 1 and re.search(r"1\W+2\W+3\W+4\W+5", "".join(deltas))
    assert [json.loads(city) for city in printed("object")] == [{"name": "Paris", "country": "France"}]
