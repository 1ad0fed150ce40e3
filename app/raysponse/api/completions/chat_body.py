"""The body of POST /v1/chat/completions, and the Turn that it asks for."""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, Tag

from raysponse.api.completions.choices_body import ChoicesBody, refuse, unsupported
from raysponse.core.request.attachment import locate
from raysponse.core.request.items import Call, CustomCall, Item, Message, MixedContent, Reasoning, Result, Text
from raysponse.core.request.tools import Custom, Function, ToolChoice
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict, Wire, by_type

ROLE_OF_FIELD = dict.fromkeys(("reasoning_content", "refusal", "tool_calls"), "assistant") | {"tool_call_id": "tool"}


class CalledFunction(Wire):
    name: str
    arguments: str = "{}"


class CalledCustom(Wire):
    name: str
    input: str = ""


class PastFunctionCall(Wire):
    type: Literal["function"] = "function"
    id: str
    function: CalledFunction

    def item(self) -> Item:
        return Call(call_id=self.id, name=self.function.name, arguments=self.function.arguments)


class PastCustomCall(Wire):
    type: Literal["custom"]
    id: str
    custom: CalledCustom

    def item(self) -> Item:
        return CustomCall(type="custom_tool_call", call_id=self.id, name=self.custom.name, input=self.custom.input)


PastCall = Annotated[
    Annotated[PastFunctionCall, Tag("Function")] | Annotated[PastCustomCall, Tag("Custom")],
    by_type("a call", {"function": "Function", "custom": "Custom"}, default="function"),
]


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: MixedContent = []
    reasoning_content: str = ""
    refusal: str = ""
    tool_calls: list[PastCall] = []
    tool_call_id: str | None = None

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        if isinstance(data.get("reasoning"), str):
            thought = data.pop("reasoning")
            data["reasoning_content"] = data.get("reasoning_content") or thought
        return data

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (name for name, role in ROLE_OF_FIELD.items() if getattr(self, name) and role != self.role)


def items_of(messages: Sequence[ChatMessage]) -> Iterator[Item]:
    call_ids: set[str] = set()
    for index, message in enumerate(messages):
        if "function_call" in (message.model_extra or {}):
            refuse(f"messages[{index}].function_call", "Use `tool_calls`.", "unsupported_parameter")
        if message.role == "assistant":
            call_ids.update(call.id for call in message.tool_calls)
            yield from _reply(message)
        elif message.role == "tool":
            if message.tool_call_id is None or message.tool_call_id not in call_ids:
                refuse(f"messages[{index}].tool_call_id", "It should be the id of an earlier call.")
            yield Result(call_id=message.tool_call_id, output=message.content)
        elif "content" in message.model_fields_set:
            yield Message(role=message.role, content=message.content)
        else:
            refuse(f"messages[{index}].content", "Field required.")


def _reply(message: ChatMessage) -> Iterator[Item]:
    if message.reasoning_content:
        yield Reasoning(content=[Text(text=message.reasoning_content)])
    refusal = [Text(text=message.refusal)] if message.refusal else []
    yield Message(role="assistant", content=[*message.content, *refusal])
    yield from (call.item() for call in message.tool_calls)


# Ignoring one of these would answer another question than the one asked.
REFUSED = {"functions": "Use `tools`.", "function_call": "Use `tool_choice`.", "audio": "", "moderation": ""}


class NestedTool(Wire):
    """Read as it is nested, so that an error names `tools[0].function.name`."""

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        kind = data.get("type") or "function"
        if kind not in data:
            return {"type": kind, kind: data}
        return data | {kind: data[kind] | {"type": kind}} if isinstance(data[kind], dict) else data


class FunctionTool(NestedTool):
    type: Literal["function"] = "function"
    function: Function


class CustomTool(NestedTool):
    type: Literal["custom"]
    custom: Custom


ChatTool = Annotated[
    Annotated[FunctionTool, Tag("Function")] | Annotated[CustomTool, Tag("Custom")],
    by_type("a tool", {"function": "Function", "custom": "Custom"}, default="function"),
]


class NamedSchema(Wire):
    name: str | None = None
    definition: JsonDict | None = Field(default=None, alias="schema")
    strict: bool | None = None  # Every schema is enforced.


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema()
    definition: JsonDict | None = Field(default=None, alias="schema")  # Where llama.cpp's clients put it.

    def shape(self) -> tuple[JsonDict | None, str]:
        """The answer's schema, and where the client wrote it."""
        nested = self.json_schema.definition is not None
        schema = self.json_schema.definition if nested else self.definition
        if self.type == "text" and schema is not None:
            refuse("response_format.type", "A schema needs the type `json_schema`.")
        if schema is not None:
            return schema, "response_format.json_schema.schema" if nested else "response_format.schema"
        if self.type == "json_schema":
            refuse("response_format.json_schema.schema", "Field required.")
        return {"type": "object"} if self.type == "json_object" else None, "response_format"


class ChatBody(ChoicesBody):
    input_field: ClassVar[str] = "messages"

    messages: Annotated[list[ChatMessage], Field(min_length=1), BeforeValidator(locate)]
    tools: list[ChatTool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    logprobs: bool = False
    modalities: list[Literal["text"]] = []

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        for name, advice in REFUSED.items():
            if data.pop(name, None) not in (None, False, []):
                unsupported(name, advice)
        return super().normalize(data)

    def turn(self) -> Turn:
        schema, schema_param = self.response_format.shape()
        return Turn(
            model=self.model,
            items=list(items_of(self.messages)),
            settings=self,
            tools=[tool.function if isinstance(tool, FunctionTool) else tool.custom for tool in self.tools],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            schema=schema,
            schema_param=schema_param,
            logprobs=self.logprobs or bool(self.top_logprobs),
            ignored=frozenset(self.ignored()),
        )
