"""The body of POST /v1/messages, and the Turn that it asks for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

from pydantic import Field

from raysponse.api.messages.blocks import AnyMessage, EffortConfig, TextContent
from raysponse.api.messages.tools import DeclaredTool, MessagesToolChoice, ShownTools
from raysponse.api.messages.transcript import Transcript
from raysponse.api.transport.protocols import NO_THREAD
from raysponse.core.errors import ApiError
from raysponse.core.request.answer_format import AnswerFields, Schema, schema_fields
from raysponse.core.request.body import GenerationBody, NeutralValues, refuse_unless_neutral
from raysponse.core.request.items import Effort
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict, Name, Wire, refuse
from raysponse.service.defaults.thinking import BUDGET, EFFORT, settle
from raysponse.service.models.served_model import ServedModel

OWN_FIELDS = ("system", "thinking", "output_format")  # Other protocols refuse these, or read them otherwise.
# Ignoring one of these would answer another question than the one asked. Each has the values that ask for nothing.
REFUSED: NeutralValues = {"mcp_servers": ([],), "compaction": (), "previous_response_id": ("",), "conversation": ("",)}
OWN_NAMES = {
    "input.reasoning": "messages.content.thinking",
    "continue_final_message": "messages",
    "tools.parameters": "tools.input_schema",
    EFFORT: "output_config.effort",
    BUDGET: "thinking.budget_tokens",
    "input": "messages",
}
FOREIGN_NAME = re.compile(rf"^({'|'.join(map(re.escape, OWN_NAMES))})\b")


class ThinkingConfig(Wire):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Name | None = None


class OutputFormat(Wire):
    type: Literal["json_schema"] = "json_schema"
    definition: Annotated[Schema, Field(alias="schema")]


class OutputConfig(EffortConfig):
    format: OutputFormat | None = None


class CountBody(GenerationBody):
    """The body of /v1/messages/count_tokens, which has all that decides the prompt."""

    messages: Annotated[list[AnyMessage], Field(min_length=1)]
    system: TextContent = []
    tools: list[DeclaredTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # Its name while it was in beta.

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        refuse_unless_neutral(data, REFUSED)
        thread = data.get("thread")
        if isinstance(thread, dict) and thread.get("type") == "continue":
            raise ApiError("thread: This server keeps none. Send the whole conversation.", "thread", NO_THREAD, 404)
        own = {name: data.pop(name) for name in OWN_FIELDS if name in data}
        return super().normalize(data) | own

    def turn(self, tenant: str, model: ServedModel) -> Turn:
        tools = ShownTools(self.tools)
        transcript = Transcript(tools, "image" in model.prompter.media_kinds, model.max_media)
        transcript.read(self.system, self.messages)
        if self.tool_choice.name:
            tools.reveal(self.tool_choice.name)
        settings = self._thinking_settings(transcript.effort or self.output_config.effort)
        if transcript.prefill:
            if self.prefill_assistant:
                refuse("prefill_assistant", "It can't be combined with a last message of the assistant's.")
            settings["prefill_assistant"] = transcript.prefill
        return Turn(
            model=self.model,
            items=transcript.items,
            settings=self.model_copy(update=settings),
            tools=tools.tools(),
            searches=tools.searches(),
            tool_choice=self.tool_choice.choice(has_search=bool(tools.searches())),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            repeats_prefill=not transcript.prefill,
            encrypts_reasoning=True,
            tenant=tenant,
            cache_key=self.prompt_cache_key,
            ignored=frozenset([*self.ignored(), *transcript.ignored]),
            **self.answer_fields(self._format_fields()),
        )

    def _thinking_settings(self, effort: Effort | None) -> JsonDict:
        """In this API a model thinks only if the request asks: its clients read `content[0].text`."""
        settings: JsonDict = {EFFORT: effort} if effort else {}
        if self.thinking is None:
            is_asked = effort or settle(self.given(), {}, None) is not None
            return settings if is_asked else {BUDGET: 0}
        if self.thinking.type == "disabled":
            return settings | {BUDGET: 0}
        if self.thinking.budget_tokens is not None:
            return settings | {BUDGET: self.thinking.budget_tokens}
        return settings

    def _format_fields(self) -> AnswerFields:
        if self.output_config.format and self.output_format:
            refuse("output_format", "It can't be combined with output_config.format.")
        if self.output_config.format:
            return schema_fields(self.output_config.format.definition, "output_config.format.schema")
        return schema_fields(self.output_format.definition, "output_format.schema") if self.output_format else {}


class MessagesBody(CountBody):
    max_output_tokens: Annotated[int, Field(ge=0, validation_alias="max_tokens")]  # Zero only fills the cache.
    stream: bool = False


def own_name(path: str) -> str:
    """A path of the service's, as this protocol's clients write it."""
    return FOREIGN_NAME.sub(lambda found: OWN_NAMES[found[0]], path)


@contextmanager
def own_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.param is None:
            raise
        param = own_name(error.param)
        message = error.message.replace(f"{error.param}: ", f"{param}: ", 1)
        raise ApiError(message, param, error.code, error.status, error.should_retry) from None
