"""A chat template, and what it is able to show."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from raysponse.core.errors import ApiError
from raysponse.core.wire import JsonDict

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = {"role": "user", "content": "zqprobe"}


@dataclass(frozen=True)
class Template:
    source: str
    variables: Mapping[str, Any]  # bos_token and its kind.

    def render(self, messages: list[JsonDict], tools: list[Any] | None = None, **variables: Any) -> str:
        return self._render(list(map(_in_parts, messages)) if self._wants_parts else messages, tools, **variables)

    @cached_property
    def _wants_parts(self) -> bool:
        """Some that know media show no text unless it comes as a part."""

        def shows(message: JsonDict) -> bool:
            try:
                return QUESTION["content"] in self._render([message], None)
            except ApiError:
                return False

        return not shows(QUESTION) and shows(_in_parts(QUESTION))

    def _render(self, messages: list[JsonDict], tools: list[Any] | None, **variables: Any) -> str:
        try:
            rendered = render_jinja_template(
                [messages], tools, None, self.source, add_generation_prompt=True, **{**self.variables, **variables}
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ApiError(f"The model's chat template refuses this input: {error}", "input", "invalid_value") from None
        return str(rendered[0][0])

    def attempt(self, messages: list[JsonDict], **variables: Any) -> str:
        """The prompt, or nothing if the template raises."""
        try:
            return self.render(messages, **variables)
        except ApiError:
            return ""


def _in_parts(message: JsonDict) -> JsonDict:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message
