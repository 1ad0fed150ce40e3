"""The body of POST /v1/chat/completions, and the Turn that it asks for."""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, Tag

from raysponse.api.completions.choices_body import ChoicesBody
from raysponse.core.request.attachment import locate
from raysponse.core.request.body import DialogueBody, NeutralValues, refuse_unless_neutral
from raysponse.core.request.builtin_tools import BUILTIN_TOOLS
from raysponse.core.request.items import (
    Arguments,
    Call,
    CustomCall,
    Item,
    Message,
    MixedContent,
    Reasoning,
    Result,
    Text,
)
from raysponse.core.request.tools import HOSTED_TOOL_TYPES, Choice, Custom, Function, HostedTool, Tool, ToolChoice
from raysponse.core.request.turn import Turn
from raysponse.core.wire import CallId, JsonDict, Name, Wire, by_type, refuse, unsupported

ROLE_OF_FIELD = {
    "reasoning_content": "assistant",
    "refusal": "assistant",
    "tool_calls": "assistant",
    "function_call": "assistant",
    "tool_call_id": "tool",
}
# Ignoring one of these would answer another question than the one asked. Each has the values that ask for nothing.
REFUSED: NeutralValues = {"audio": (False, []), "best_of": (1,), "add_special_tokens": (False,)}
MAX_FUNCTIONS = 2048


class CalledFunction(Wire):
    name: Name
    arguments: Arguments = "{}"


class CalledCustom(Wire):
    name: Name
    input: str = ""


class PastFunctionCall(Wire):
    type: Literal["function"] = "function"
    id: CallId
    function: CalledFunction

    def item(self) -> Call | CustomCall:
        return Call(call_id=self.id, name=self.function.name, arguments=self.function.arguments)


class PastCustomCall(Wire):
    type: Literal["custom"]
    id: CallId
    custom: CalledCustom

    def item(self) -> Call | CustomCall:
        return CustomCall(type="custom_tool_call", call_id=self.id, name=self.custom.name, input=self.custom.input)


PastCall = Annotated[
    Annotated[PastFunctionCall, Tag("PastFunctionCall")] | Annotated[PastCustomCall, Tag("PastCustomCall")],
    by_type("a call", {"function": "PastFunctionCall", "custom": "PastCustomCall"}, default="function"),
]


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    name: Name | None = None
    content: MixedContent = []
    reasoning_content: str = ""
    refusal: str = ""
    tool_calls: list[PastCall] = []
    function_call: CalledFunction | None = None
    tool_call_id: CallId | None = None

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        if isinstance(data.get("reasoning"), str):
            thought = data.pop("reasoning")
            data["reasoning_content"] = data.get("reasoning_content") or thought
        return data

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (name for name, role in ROLE_OF_FIELD.items() if getattr(self, name) and role != self.role)

    def calls(self, index: int) -> list[Call | CustomCall]:
        calls = [call.item() for call in self.tool_calls]
        if self.function_call:  # The legacy form has no id.
            legacy = PastFunctionCall(id=f"call_{index}", function=self.function_call)
            calls.append(legacy.item())
        return calls


def items_of(messages: Sequence[ChatMessage]) -> Iterator[Item]:
    call_ids: set[str] = set()
    unanswered: dict[str, list[str]] = {}  # The ids of the latest reply's calls by name, the last call first.
    for index, message in enumerate(messages):
        if message.role == "assistant":
            calls = message.calls(index)
            unanswered = {}
            for call in reversed(calls):
                call_ids.add(call.call_id)
                unanswered.setdefault(call.name, []).append(call.call_id)
            yield from _reply(message)
            yield from calls
        elif message.role == "tool" and (message.tool_call_id is not None or not message.name):
            if message.tool_call_id is None or message.tool_call_id not in call_ids:
                refuse(f"messages[{index}].tool_call_id", "It should be the id of an earlier call.")
            yield Result(call_id=message.tool_call_id, output=message.content)
        elif message.role == "tool" or message.role == "function":
            if not message.name:
                refuse(f"messages[{index}].name", "Field required.")
            awaiting = unanswered.get(message.name)
            yield Result(call_id=awaiting.pop() if awaiting else "", name=message.name, output=message.content)
        elif "content" in message.model_fields_set:
            yield Message(role=message.role, name=message.name, content=message.content)
        else:
            refuse(f"messages[{index}].content", "Field required.")


def _reply(message: ChatMessage) -> Iterator[Item]:
    if message.reasoning_content:
        yield Reasoning(content=[Text(text=message.reasoning_content)])
    refusal = [Text(text=message.refusal)] if message.refusal else []
    yield Message(role="assistant", name=message.name, content=[*message.content, *refusal])


class NestedTool(Wire):
    """A tool whose fields stand under its type's name. It is read as it is nested, so that errors name them."""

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


CHAT_TOOL_TAGS = {
    "function": "FunctionTool",
    "custom": "CustomTool",
    **dict.fromkeys([*HOSTED_TOOL_TYPES, *BUILTIN_TOOLS], "HostedTool"),  # This API has no items for the built-in ones.
}
ChatTool = Annotated[
    Annotated[FunctionTool, Tag("FunctionTool")]
    | Annotated[CustomTool, Tag("CustomTool")]
    | Annotated[HostedTool, Tag("HostedTool")],
    by_type("a tool", CHAT_TOOL_TAGS, default="function"),
]


class ForcedFunction(Wire):
    name: Name


class ChatBody(ChoicesBody, DialogueBody):
    input_field: ClassVar[str] = "messages"

    messages: Annotated[list[ChatMessage], Field(min_length=1), BeforeValidator(locate)]
    tools: list[ChatTool] = []
    functions: Annotated[list[Function], Field(max_length=MAX_FUNCTIONS)] = []
    function_call: Literal["auto", "none"] | ForcedFunction | None = None
    web_search_options: JsonDict | None = None
    logprobs: bool = False
    modalities: list[Literal["text"]] = []

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        refuse_unless_neutral(data, REFUSED)
        if "function_call" in data and "tool_choice" in data:
            refuse("function_call", "It can't be combined with tool_choice.")
        return super().normalize(data)

    @property
    def uses_legacy_functions(self) -> bool:
        """Whether the client expects one `function_call` in place of `tool_calls`."""
        return bool(self.functions) and not self.tools

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        if self.web_search_options is not None:
            yield "web_search_options"

    def turn(self) -> Turn:
        tools = list(self._tools())
        choice = self._tool_choice()
        has_runnable = not all(isinstance(tool, HostedTool) for tool in tools)
        if self.web_search_options is not None and not has_runnable and choice != "none":
            unsupported("web_search_options", "It can't search the web.")
        turn = Turn(
            model=self.model,
            items=list(items_of(self.messages)),
            settings=self,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls and not self.uses_legacy_functions,
            logprobs=self.logprobs or bool(self.top_logprobs),
            cache_key=self.prompt_cache_key,
            ignored=frozenset(self.ignored()),
            **self.answer_fields(),
        )
        return self.continued(turn)

    def _tools(self) -> Iterator[Tool]:
        for tool in self.tools:
            if isinstance(tool, FunctionTool):
                yield _loose_by_default(tool.function)
            else:
                yield tool.custom if isinstance(tool, CustomTool) else tool
        yield from map(_loose_by_default, self.functions)

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.function_call, ForcedFunction):
            return Choice(type="function", name=self.function_call.name)
        return self.function_call or self.tool_choice


def _loose_by_default(function: Function) -> Function:
    """In this API, unlike Responses, a function that omits `strict` is not strict."""
    return function.model_copy(update={"strict": bool(function.strict)})
