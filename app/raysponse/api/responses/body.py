"""The body of POST /v1/responses, and the Turn that it asks for."""

import sys
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from raysponse.core.errors import ApiError
from raysponse.core.request.attachment import locate
from raysponse.core.request.items import PART_TAGS, CompactionTrigger, Item
from raysponse.core.request.mcp import McpServer, ToolOrServer
from raysponse.core.request.settings import Settings
from raysponse.core.request.tools import ToolChoice
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict, Wire

# Ignoring one of these would answer another question than the one asked.
REFUSED = ("prompt", "moderation", "multi_agent")
LOGPROBS, ENCRYPTED = "message.output_text.logprobs", "reasoning.encrypted_content"


def _as_items(value: Any) -> Any:
    """A string, or a run of bare content parts, is a user message."""

    def is_part(entry: Any) -> bool:
        return isinstance(entry, dict) and str(entry.get("type")) in PART_TAGS

    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if not isinstance(value, list):
        return value
    runs = ([{"role": "user", "content": list(run)}] if parts else run for parts, run in groupby(value, is_part))
    return [item for run in runs for item in run]


class TextFormat(Wire):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    json_schema: JsonDict | None = Field(None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("A schema goes with the type json_schema, and with no other")
        return self

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        if self.description:
            yield "description"

    def echo(self) -> JsonDict:
        return ({"name": "response"} if self.type == "json_schema" else {}) | self.wire()


class TextOptions(Wire):
    format: TextFormat = TextFormat(schema=None)


class ContextManagement(Wire):
    type: Literal["compaction"]
    compact_threshold: PositiveInt = sys.maxsize  # The model's context then decides.


class ResponsesBody(Settings):
    model: str | None = None
    input: Annotated[list[Item], BeforeValidator(_as_items), BeforeValidator(locate)] = []
    instructions: str | None = None
    stream: bool = False
    tools: list[ToolOrServer] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: NonNegativeInt | None = None
    text: TextOptions = TextOptions()
    include: list[str] = []
    metadata: dict[str, str] = {}
    store: bool = True
    background: bool = False
    previous_response_id: str | None = None
    conversation: str | None = None
    prompt_cache_key: str | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: list[ContextManagement] = []

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        for name in REFUSED:
            if data.pop(name, False) is not False:
                raise ApiError(f"{name}: This server does not support it.", name, "unsupported_parameter")
        if isinstance(data.get("conversation"), dict):
            data["conversation"] = data["conversation"].get("id", {})
        if data.get("conversation") and data.get("previous_response_id"):
            raise ApiError(
                "conversation: It can't be combined with previous_response_id.", "conversation", "invalid_value"
            )
        if data.get("background") is True and data.get("store") is False:
            raise ApiError("background: It needs store to be true.", "background", "invalid_value")
        return super().normalize(data)

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (f"include.{name}" for name in self.include if name not in (LOGPROBS, ENCRYPTED))

    def turn(self, tenant: str) -> Turn:
        format = self.text.format
        items: list[Item] = [item for item in self.input if not isinstance(item, CompactionTrigger)]
        if any(isinstance(item, CompactionTrigger) for item in self.input[:-1]):
            raise ApiError("input: A compaction_trigger must be the last item.", "input", "invalid_value")
        return Turn(
            model=self.model,
            items=items,
            settings=self,
            instructions=self.instructions,
            tools=[tool for tool in self.tools if not isinstance(tool, McpServer)],
            servers=[tool for tool in self.tools if isinstance(tool, McpServer)],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            max_tool_calls=self.max_tool_calls,
            schema={"type": "object"} if format.type == "json_object" else format.json_schema,
            logprobs=LOGPROBS in self.include,
            summary=None if self.reasoning.summary == "none" else self.reasoning.summary,
            encrypts_reasoning=ENCRYPTED in self.include,
            truncates=self.truncation == "auto",
            compact_threshold=min((entry.compact_threshold for entry in self.context_management), default=None),
            only_compacts=len(items) < len(self.input),
            tenant=tenant,
            cache_key=self.prompt_cache_key,
            store=self.store,
            background=self.background,
            previous_response_id=self.previous_response_id,
            conversation_id=self.conversation,
            ignored=frozenset(self.ignored()),
            echo={
                "metadata": self.metadata,
                "prompt_cache_key": self.prompt_cache_key,
                "text": {"format": format.echo()},
            },
        )
