"""The tools that a Messages request declares, and its choice among them."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Tag, model_validator
from pydantic_core import to_json

from raysponse.api.messages.web_search import TYPE_PREFIX, SearchTool
from raysponse.core.request.search import Search
from raysponse.core.request.tools import Choice, Function, HostedTool, Tool, ToolChoice, ToolName
from raysponse.core.wire import JsonDict, Name, Wire, refuse


class ClientTool(Wire):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonDict
    input_examples: list[JsonDict] = []
    strict: bool = False
    defer_loading: bool = False

    def tool(self) -> Function:
        examples = [f"Example input: {to_json(example).decode()}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Function(name=self.name, description=description, parameters=self.input_schema, strict=self.strict)


class BuiltinTool(Wire):
    """A tool with a dated type and no schema, which only Anthropic's models know. It is ignored and reported."""

    type: Name
    name: Name | None = None

    def ignored(self) -> Iterator[str]:
        yield self.type

    def tool(self) -> HostedTool:
        return HostedTool(type=self.type)


def _tag_of(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    if kind in (None, "custom"):
        return "ClientTool"
    return "SearchTool" if str(kind).startswith(TYPE_PREFIX) else "BuiltinTool"


DeclaredTool = Annotated[
    Annotated[ClientTool, Tag("ClientTool")]
    | Annotated[SearchTool, Tag("SearchTool")]
    | Annotated[BuiltinTool, Tag("BuiltinTool")],
    Discriminator(_tag_of),
]


class MessagesToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("A name goes with the type tool, and with no other")
        return self

    def choice(self, has_search: bool) -> ToolChoice:
        if has_search and self.name == "web_search":
            return Choice(type="web_search")
        if self.type == "tool":
            return Choice(type="function", name=self.name)
        return "required" if self.type == "any" else self.type


class ShownTools:
    """The tools that the model is shown, as a conversation reveals, adds and removes them."""

    def __init__(self, declared: list[DeclaredTool]) -> None:
        self._known: dict[str, DeclaredTool] = {}
        for tool in declared:
            if self._known.setdefault(_name_of(tool), tool) != tool:
                refuse("tools", f"Two different tools are named {_name_of(tool)!r}.")
        # Only Anthropic can run its own search for tools, so the tools that it would find are all shown.
        shows_all = any(tool.type.startswith("tool_search_tool") for tool in declared)
        self._shown = {name: tool for name, tool in self._known.items() if shows_all or not _is_deferred(tool)}

    def tools(self) -> list[Tool]:
        return [tool.tool() for tool in self._shown.values() if not isinstance(tool, SearchTool)]

    def searches(self) -> list[Search]:
        return [tool.search() for tool in self._shown.values() if isinstance(tool, SearchTool)]

    def define(self, tool: DeclaredTool) -> None:
        self._known[_name_of(tool)] = tool
        self._shown[_name_of(tool)] = tool

    def reveal(self, name: str) -> None:
        """It goes last, so that the prompt stays the same up to there."""
        if name in self._known:
            self._shown[name] = self._known[name]

    def hide(self, name: str) -> None:
        self._shown.pop(name, None)


def _name_of(tool: DeclaredTool) -> str:
    return tool.name or tool.type


def _is_deferred(tool: DeclaredTool) -> bool:
    return isinstance(tool, ClientTool) and tool.defer_loading
