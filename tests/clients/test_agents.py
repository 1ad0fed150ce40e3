"""The real Claude Code and Codex, started by `raysponse launch`."""

import json
import os
import re
import socket
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from raysponse.engine.interface import Capacity
from support.checkpoints import write_checkpoint
from support.cluster import RAYSPONSE
from support.scripted import ScriptedRunner, scripted_server
from support.search_engine import PAGE, search_engine

PROGRAMS = Path(__file__).parents[2] / "examples/node_modules/.bin"
CONTEXT_TOKENS = 196_608  # A token of the scripted model is one byte.
TASK = "Read the log, and fix the typo in greeting.txt."
SUMMARY = "The log was read, and is of no use."
DONE = "It is done."
PATCH = "*** Begin Patch\n*** Update File: greeting.txt\n@@\n-Helo, sea.\n+Hello, sea.\n*** End Patch\n"
CLAUDE = ["--print", "--output-format", "stream-json", "--verbose", "--permission-mode", "acceptEdits"]
CODEX = ["exec", "--json", "--strict-config", "--skip-git-repo-check", "--sandbox", "workspace-write"]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Reader(ScriptedRunner):
    """Reads a long log again and again. It edits the file only once its prompt holds its own summary."""

    capacity = Capacity(block_size=16, block_count=65536, step_tokens=32768, context_tokens=CONTEXT_TOKENS)
    job = None
    reply_to = None

    def run(self, spans):
        sampled = []
        for span in spans:
            if span.job is not self.job:
                self.say(self.reply_to(self.tokenizer.decode(span.job.prompt)))
            sampled += super().run([span])
        return sampled


def reply_to_claude(file, prompt):
    if "create a detailed summary" in prompt:
        return f"<summary>{SUMMARY}</summary>"
    if SUMMARY not in prompt:
        return "<think>Read on.</think>" + call("Bash", command="cat log.txt")
    if "updated successfully" in prompt:
        return DONE
    if "Helo, sea." in prompt:
        return call("Edit", file_path=str(file), old_string="Helo", new_string="Hello")
    return call("Read", file_path=str(file))


def reply_with_a_search(prompt):
    """Claude Code makes a request of its own for the search, in which the server's tool is the only one."""
    if PAGE["url"] in prompt:
        return DONE
    return call("web_search" if '"name": "web_search"' in prompt else "WebSearch", query="tide")


def reply_to_codex(prompt):
    if "CONTEXT CHECKPOINT COMPACTION" in prompt:
        return SUMMARY
    if SUMMARY not in prompt:
        return "<think>Read on.</think>" + call("exec_command", cmd="cat log.txt", login=False)
    return DONE if "M greeting.txt" in prompt else call("apply_patch", input=PATCH)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    roomy = patch("support.scripted.write_checkpoint", partial(write_checkpoint, context_tokens=CONTEXT_TOKENS))
    with roomy, scripted_server(tmp_path_factory.mktemp("reader"), runner=Reader(), encoders=[]) as server:
        server.url = str(server.http.base_url).removesuffix("/v1/")
        yield server


@pytest.fixture
def greeting(tmp_path):
    (tmp_path / "log.txt").write_text("The tide came in, and the tide went out.\n" * 500)
    file = tmp_path / "greeting.txt"
    file.write_text("Helo, sea.\n")
    return file


@pytest.fixture
def home():
    """Codex wants its home outside the system's temporary folder."""
    cache = Path.home() / ".cache"
    cache.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="raysponse-agent.", dir=cache) as folder:
        yield Path(folder)


@pytest.fixture
def proxy():
    """Stands for every other host. It forwards nothing, and the test fails if an agent called it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            connection, _ = listener.accept()
            print(connection.recv(200))


@pytest.fixture
def run_agent(tmp_path, home, proxy):
    """Runs a command with none of the user's own settings, and returns the events that it prints."""

    def run(*command, **variables):
        variables |= {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "HOME": str(home), "no_proxy": "127.0.0.1"}
        variables |= dict.fromkeys(["http_proxy", "https_proxy"], proxy)
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, input="", capture_output=True, text=True, timeout=900
        )
        print(*(line[:1000] for line in done.stdout.splitlines()), done.stderr, sep="\n")
        assert done.returncode == 0
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def launch(agent, url):
    return [RAYSPONSE, "launch", agent, "--url", url, "--"]


def answer_of_codex(events):
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    return [item["text"] for item in items if item["type"] == "agent_message"][-1]


def test_claude_code_compacts_and_edits_a_file(run_agent, reader, greeting):
    reader.runner.reply_to = partial(reply_to_claude, greeting)
    events = run_agent(*launch("claude", reader.url), *CLAUDE, TASK)
    assert (events[-1]["result"], greeting.read_text()) == (DONE, "Hello, sea.\n")


def test_claude_code_by_hand_keeps_the_cache_and_compacts_on_overflow(run_agent, reader, greeting, monkeypatch, caplog):
    """It asks for its own models, sends its billing line, and believes that there is more context."""
    caplog.set_level("INFO", "uvicorn")
    monkeypatch.setattr(reader.service.models["capable"], "aliases", ["claude-*"])
    reader.runner.reply_to = partial(reply_to_claude, greeting)
    variables = {
        "ANTHROPIC_BASE_URL": reader.url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "1000000",
    }
    events = run_agent("claude", "--include-partial-messages", *CLAUDE, TASK, **variables)
    assert (events[-1]["result"], greeting.read_text()) == (DONE, "Hello, sea.\n")
    assert re.search(r"POST /v1/messages\S* HTTP/1.1. 400", caplog.text)

    streamed = [event["event"] for event in events if event["type"] == "stream_event"]
    first, second, *_ = [event["usage"] for event in streamed if event["type"] == "message_delta"]
    assert second["cache_read_input_tokens"] >= 0.95 * (first["input_tokens"] + first["cache_read_input_tokens"])


def test_claude_code_searches_the_web(run_agent, reader):
    reader.runner.reply_to = reply_with_a_search
    with search_engine(reader) as engine:
        events = run_agent(*launch("claude", reader.url), "--allowedTools=WebSearch", *CLAUDE, "When is high tide?")
    assert (events[-1]["result"], engine.queries) == (DONE, ["tide"])
    assert PAGE["url"] in reader.prompt


def test_codex_compacts_and_edits_a_file(run_agent, reader, greeting):
    reader.runner.reply_to = reply_to_codex
    events = run_agent(*launch("codex", reader.url), *CODEX, TASK)
    assert (answer_of_codex(events), greeting.read_text()) == (DONE, "Hello, sea.\n")


def test_claude_code_gets_an_answer_from_a_real_model(run_agent, small):
    events = run_agent(*launch("claude", small.url), "--bare", *CLAUDE, "What is the capital of France?")
    assert "Paris" in events[-1]["result"]


def test_codex_gets_an_answer_from_a_real_model(run_agent, small):
    events = run_agent(*launch("codex", small.url), *CODEX, "What is the capital of France?")
    assert "Paris" in answer_of_codex(events)
