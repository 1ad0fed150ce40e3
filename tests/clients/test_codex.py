"""Codex's example, against a scripted model: no model that a CPU serves quickly can write its patches."""

import json
from functools import partial
from unittest.mock import patch

import pytest

from raysponse.engine.interface import Capacity
from support.checkpoints import write_checkpoint
from support.scripted import ScriptedRunner, scripted_server

CONTEXT_TOKENS = 65536
PATCH = "*** Begin Patch\n*** Update File: greeting.txt\n@@\n-Helo, sea.\n+Hello, sea.\n*** End Patch\n"
REPORT = '{"fixed": "greeting.txt"}'


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Mender(ScriptedRunner):
    """Takes each step only once its prompt shows the result of the one before."""

    capacity = Capacity(block_size=16, block_count=8192, step_tokens=4096, context_tokens=CONTEXT_TOKENS)

    def run(self, spans):
        prompt = self.tokenizer.decode(spans[-1].job.prompt)
        if "M greeting.txt" in prompt:
            self.say(REPORT)
        elif "Helo, sea." in prompt:
            self.say(call("apply_patch", input=PATCH))
        else:
            self.say("<think>Read it first.</think>" + call("exec_command", cmd="cat greeting.txt", login=False))
        return super().run(spans)


@pytest.fixture(scope="module")
def mender(tmp_path_factory):
    roomy = patch("support.scripted.write_checkpoint", partial(write_checkpoint, context_tokens=CONTEXT_TOKENS))
    with roomy, scripted_server(tmp_path_factory.mktemp("mender"), runner=Mender()) as server:
        yield server


@pytest.mark.parametrize("websocket", ["true", "false"])
def test_codex_runs_a_command_applies_a_patch_and_reports_in_a_schema(run_example, mender, websocket, caplog):
    caplog.set_level("INFO", "uvicorn")
    url = str(mender.http.base_url).rstrip("/")
    *events, file = run_example(
        "codex.sh", RAYSPONSE_BASE_URL=url, RAYSPONSE_MODEL="capable", RAYSPONSE_WEBSOCKET=websocket
    )
    items = [event["item"] for event in map(json.loads, events) if event["type"] == "item.completed"]
    assert [(item["type"], item.get("text") or item["status"]) for item in items] == [
        ("reasoning", "Read it first."),
        ("command_execution", "completed"),
        ("file_change", "completed"),
        ("agent_message", REPORT),
    ]
    assert file == "file: Hello, sea."
    assert "<think>Read it first.</think>" in mender.prompt
    assert "fixed" in mender.runner.job.constraints.grammar
    used = ("WebSocket /v1/responses" in caplog.text, "POST /v1/responses" in caplog.text)
    assert used == (websocket == "true", websocket == "false")
