"""Chat templates: finding a checkpoint's, and rendering one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from raysponse.core.errors import ApiError, StartupError
from raysponse.core.source.model_source import ModelSource
from raysponse.core.wire import JsonDict

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROBE = "zqprobe"  # A word that no template writes by itself.


@dataclass(frozen=True)
class Template:
    """A Jinja chat template, rendered as transformers renders it."""

    source: str
    variables: Mapping[str, Any]  # bos_token and its kind.

    def render(self, messages: list[JsonDict], tools: list[Any] | None = None, **variables: Any) -> str:
        if self._needs_parts:
            messages = [_with_parts(message) for message in messages]
        return self._render(messages, tools, **variables)

    def try_render(self, messages: list[JsonDict], **variables: Any) -> str:
        """The prompt, or an empty string if the template raises."""
        try:
            return self.render(messages, **variables)
        except ApiError:
            return ""

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it shows text only as a content part, as some templates that know media do."""

        def shows(message: JsonDict) -> bool:
            try:
                return PROBE in self._render([message], None)
            except ApiError:
                return False

        question = {"role": "user", "content": PROBE}
        return not shows(question) and shows(_with_parts(question))

    def _render(self, messages: list[JsonDict], tools: list[Any] | None, **variables: Any) -> str:
        variables = {"add_generation_prompt": True, **self.variables, **variables}
        try:
            rendered = render_jinja_template([messages], tools, None, self.source, **variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise ApiError(f"The model's chat template refuses this input: {error}", "input", "invalid_value") from None
        return str(rendered[0][0])


@dataclass(frozen=True)
class TemplateSources:
    """A checkpoint's template for plain chat and its template for tools. Most have one for both."""

    default: str
    tool_use: str


def find_templates(checkpoint: ModelSource, loaded: Any) -> TemplateSources | None:
    """The checkpoint's templates, if it has any. `loaded` is its tokenizer's `chat_template`."""
    if checkpoint.processor_template:
        return TemplateSources(checkpoint.processor_template, checkpoint.processor_template)
    named = _by_name(loaded)
    config_file = checkpoint.folder / "tokenizer_config.json"
    if named and "default" not in named and config_file.exists():
        # Once transformers finds any template in a file of its own, it forgets those in the config.
        named = _by_name(json.loads(config_file.read_bytes()).get("chat_template")) | named
    if not named:
        return None
    if len(named) == 1:
        (only,) = named.values()
        return TemplateSources(only, only)
    default = named.get("default") or named.get("tool_use")
    if not default:
        names = ", ".join(sorted(named))
        raise StartupError(f"The model has several chat templates ({names}), and none is named default.")
    return TemplateSources(default, named.get("tool_use") or default)


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    if isinstance(templates, dict):
        return templates
    return {"default": templates} if templates else {}


def _with_parts(message: JsonDict) -> JsonDict:
    text = message.get("content")
    if not isinstance(text, str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}
