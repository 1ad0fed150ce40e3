"""`raysponse launch`, with stand-ins for the agents. `make test-clients` runs the real ones."""

import json
import os
import subprocess
import tomllib

import pytest
from typer.testing import CliRunner

from raysponse.deployments.cli.main import app

KEY = "it's a secret"


def launch(api, *arguments):
    return CliRunner().invoke(app, ["launch", "--url", str(api.http.base_url), *arguments], env={"RAYSPONSE_KEY": KEY})


@pytest.fixture
def run_printed(api, tmp_path):
    """Runs what --print shows, and returns the agent's key and arguments."""

    def run(agent, *arguments):
        printed = launch(api, agent, "--print", *arguments).stdout
        assert KEY not in printed
        (tmp_path / agent).write_text('#!/bin/sh\nprintf "%s\\0" "$RAYSPONSE_KEY" "$@"')
        (tmp_path / agent).chmod(0o755)
        variables = {"PATH": f"{tmp_path}:{os.defpath}", "RAYSPONSE_KEY": KEY}
        return subprocess.check_output(printed, shell=True, env=variables, text=True).split("\0")[:-1]

    return run


def test_claude_code_is_told_the_model_and_its_context(api, run_printed):
    key, flag, settings, *rest = run_printed("claude", "--", "-p", "What's $HOME?")
    assert (key, flag, rest) == (KEY, "--settings", ["-p", "What's $HOME?"])
    variables = json.loads(settings)["env"]
    assert f"{variables['ANTHROPIC_BASE_URL']}/v1/" == api.http.base_url
    assert (variables["ANTHROPIC_MODEL"], variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == ("capable", "4096")


def test_claude_code_gets_the_servers_key_in_place_of_the_users_own(run_printed):
    key, _, text = run_printed("claude")
    settings = json.loads(text)
    variables = {"PATH": os.defpath, "RAYSPONSE_KEY": key}
    assert subprocess.check_output(settings["apiKeyHelper"], shell=True, env=variables, text=True) == f"{KEY}\n"
    assert (settings["env"]["ANTHROPIC_API_KEY"], settings["env"]["ANTHROPIC_AUTH_TOKEN"]) == ("", "")


def test_codex_is_told_the_model_and_its_context(api, run_printed):
    key, *arguments = run_printed("codex", "--model", "plain")
    config = tomllib.loads("\n".join(arguments[1::2]))
    assert (key, config["model"], config["model_context_window"]) == (KEY, "plain", 4096)
    assert f"{config['model_providers']['raysponse']['base_url']}/" == api.http.base_url


@pytest.mark.parametrize(
    ("arguments", "advice"), [(["--model", "other"], "It has: capable, plain"), ([], "npm install -g @openai/codex")]
)
def test_a_missing_model_or_agent_is_named(api, tmp_path, monkeypatch, arguments, advice):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = launch(api, "codex", *arguments)
    assert (result.exit_code, advice in result.stderr) == (1, True)
