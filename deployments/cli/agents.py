"""`raysponse launch`: starts a coding agent against a running server.

All of its settings are arguments and variables of that one process, so the user's own config stays as it is.
"""

import json
import os
import shlex
import shutil
from dataclasses import dataclass
from typing import Literal, NoReturn
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from raysponse.core.errors import StartupError

AgentName = Literal["claude", "codex"]

KEY_VARIABLE = "RAYSPONSE_KEY"
PACKAGES = {"claude": "@anthropic-ai/claude-code", "codex": "@openai/codex"}
LIST_TIMEOUT_S = 30
PATIENCE_MS = 3_600_000  # A CPU takes minutes to read an agent's first prompt.
MAX_OUTPUT_TOKENS = 32_000  # Claude Code's own default.
ROOMY_TOKENS = 64_000  # In less, an agent's instructions and tools leave little room for work.
CLAUDE_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    *(f"ANTHROPIC_DEFAULT_{line}_MODEL" for line in ("FABLE", "OPUS", "SONNET", "HAIKU")),
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
CLAUDE_PROVIDERS = ("ANTHROPIC_AWS", "BEDROCK", "FOUNDRY", "VERTEX")  # Any of these would replace the server.


@dataclass(frozen=True)
class Target:
    """A served model, as an agent needs to know it."""

    url: str  # Without /v1.
    model: str
    context_tokens: int


@dataclass(frozen=True)
class Agent:
    """How an agent is started."""

    command: list[str]

    def as_shell(self) -> str:
        """A command that does the same. It names the key's variable, and doesn't show the key."""
        lines = [f'{KEY_VARIABLE}="${{{KEY_VARIABLE}:-unused}}" {self.command[0]}']
        for word in self.command[1:]:
            if word.startswith("-"):
                lines.append(shlex.quote(word))
            else:
                lines[-1] += f" {shlex.quote(word)}"
        return " \\\n  ".join(lines)

    def start(self) -> NoReturn:
        """Replaces this process. The key goes in a variable, since other users can read a command line."""
        name = self.command[0]
        program = shutil.which(name)
        if not program:
            raise StartupError(f"{name} is not installed, or not on the PATH. Run: npm install -g {PACKAGES[name]}")
        os.execve(program, self.command, os.environ | {KEY_VARIABLE: _key()})


def find_target(url: str, model: str | None) -> Target:
    """Asks the server for its models. With no `model`, the first that generates is taken."""
    url = url if "://" in url else f"http://{url}"
    url = url.rstrip("/").removesuffix("/v1")
    contexts = _contexts_by_model(url)
    name = model or next(iter(contexts), "")
    if name not in contexts:
        raise StartupError(f"{url} has no model {name!r} for an agent. It has: {', '.join(contexts) or 'none'}.")
    return Target(url, name, contexts[name])


def agent_for(name: AgentName, target: Target, arguments: list[str]) -> Agent:
    if name == "claude":
        # As a flag, these overrule the user's own settings, which would overrule a variable of the process.
        settings = {
            "env": _claude_variables(target),
            "apiKeyHelper": f"printenv {KEY_VARIABLE}",
            "skipWebFetchPreflight": True,
        }
        return Agent([name, "--settings", json.dumps(settings, indent=2), *arguments])
    overrides = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in _codex_config(target).items()]
    return Agent([name, *(word for override in overrides for word in ("-c", override)), *arguments])


def _claude_variables(target: Target) -> dict[str, str]:
    return {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_API_KEY": "",  # The user's keys for other services are not for this server.
        "ANTHROPIC_AUTH_TOKEN": "",
        **dict.fromkeys(CLAUDE_MODEL_VARIABLES, target.model),
        **{f"CLAUDE_CODE_USE_{provider}": "" for provider in CLAUDE_PROVIDERS},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_tokens),
        # It keeps this much of the context free.
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(min(MAX_OUTPUT_TOKENS, target.context_tokens // 8)),
        "API_TIMEOUT_MS": str(PATIENCE_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(PATIENCE_MS),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_TOTAL_TOKENS_REMINDER": "off",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
    }


def _codex_config(target: Target) -> dict[str, str | int | bool]:
    provider: dict[str, str | int | bool] = {
        "name": "Raysponse",
        "base_url": f"{target.url}/v1",
        "model_catalog_url": f"{target.url}/v1/models",
        "env_key": KEY_VARIABLE,
        "supports_websockets": True,
        "stream_idle_timeout_ms": PATIENCE_MS,
    }
    return {
        "model": target.model,
        "model_context_window": target.context_tokens,
        "model_provider": "raysponse",
        **{f"model_providers.raysponse.{key}": value for key, value in provider.items()},
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "feedback.enabled": False,
        "features.apps": False,
        "features.plugins": False,
    }


def _contexts_by_model(url: str) -> dict[str, int]:
    try:
        request = Request(f"{url}/v1/models")
        request.add_unredirected_header("authorization", f"Bearer {_key()}")
        with urlopen(request, timeout=LIST_TIMEOUT_S) as reply:
            return {entry["slug"]: entry["context_window"] for entry in json.load(reply)["models"]}
    except HTTPError as error:
        advice = f" Set {KEY_VARIABLE} to one of its API keys." if error.code == 401 else ""
        raise StartupError(f"{url}/v1/models answers with the status {error.code}.{advice}") from None
    except OSError:
        raise StartupError(f"No server answers at {url}. Start one with `raysponse serve`, or give --url.") from None
    except (ValueError, KeyError, TypeError):
        raise StartupError(f"{url} is not the address of a Raysponse server.") from None


def _key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip() or "unused"
