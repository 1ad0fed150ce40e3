"""The tools that a request declares, and its choice among them."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, Tag, model_validator

from raysponse.core.request.builtin_tools import (
    BUILTIN_TOOLS,
    ApplyPatch,
    Computer,
    LocalShell,
    Shell,
    is_beyond_client,
)
from raysponse.core.request.search import SEARCH_NAMES
from raysponse.core.wire import JsonDict, Name, Wire, by_type, without_nulls

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


def _flattened(data: JsonDict, *keys: str) -> JsonDict:
    """Chat Completions nests a thing's fields under the name of its type."""
    for key in keys:
        if isinstance(data.get(key), dict):
            data.update(without_nulls(data.pop(key)))
    return data


class NamedTool(Wire):
    name: ToolName
    description: str | None = None
    defer_loading: bool | None = None

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        return _flattened(data, "function", "custom")


class Function(NamedTool):
    type: Literal["function"] = "function"
    parameters: JsonDict | None = None
    strict: bool | None = None


class InputFormat(Wire):
    """Free text, or text that follows a regex or a Lark grammar."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["regex", "lark"] | None = None
    definition: Annotated[str, Field(max_length=1 << 20)] | None = None

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        return _flattened(data, "grammar")

    @model_validator(mode="after")
    def _is_whole(self) -> "InputFormat":
        if self.type == "grammar" and not (self.syntax and self.definition):
            raise ValueError("A grammar needs a syntax and a definition")
        return self


class Custom(NamedTool):
    """A tool whose input is one string."""

    type: Literal["custom"]
    format: InputFormat | None = None


Member = Annotated[
    Annotated[Function, Tag("Function")] | Annotated[Custom, Tag("Custom")],
    by_type("a tool", {"function": "Function", "custom": "Custom"}, default="function"),
]


class Namespace(Wire):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Member]


class ToolSearch(Wire):
    """A tool with which the model asks the client for more tools."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: JsonDict | None = None


class HostedTool(Wire):
    """A tool that only another provider can run.

    Clients send these beside their own tools, so it is ignored and reported. It may be stored in an item, and so
    keeps no options, which can hold secrets.
    """

    type: Name
    server_label: Name | None = None
    execution: Name | None = None

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        return {name: value for name, value in data.items() if name in cls.model_fields}

    def ignored(self) -> Iterator[str]:
        yield self.type


HOSTED_TOOL_TYPES = (
    *SEARCH_NAMES,  # Where they are not among a request's own tools, or this server can't run them.
    *("code_interpreter", "image_generation", "programmatic_tool_calling", "clock", "video_read"),
)
TOOL_TAGS = {
    "function": "Function",
    "custom": "Custom",
    "namespace": "Namespace",
    "tool_search": "ToolSearch",
    **{kind: tool.__name__ for kind, tool in BUILTIN_TOOLS.items()},
    "mcp": "HostedTool",  # In an item. Among a request's own tools it is an McpServer.
    **dict.fromkeys(HOSTED_TOOL_TYPES, "HostedTool"),
}


def hosted_tag(data: JsonDict) -> str | None:
    """Some tools are hosted only with some options. Without a hosted search, the deferred tools are all shown."""
    is_search = data.get("type") == "tool_search" and data.get("execution") in (None, "server")
    is_builtin = data.get("type") in BUILTIN_TOOLS and is_beyond_client(data)
    return "HostedTool" if is_search or is_builtin else None


Tool = Annotated[
    Annotated[Function, Tag("Function")]
    | Annotated[Custom, Tag("Custom")]
    | Annotated[Namespace, Tag("Namespace")]
    | Annotated[ToolSearch, Tag("ToolSearch")]
    | Annotated[Shell, Tag("Shell")]
    | Annotated[LocalShell, Tag("LocalShell")]
    | Annotated[ApplyPatch, Tag("ApplyPatch")]
    | Annotated[Computer, Tag("Computer")]
    | Annotated[HostedTool, Tag("HostedTool")],
    by_type("a tool", TOOL_TAGS, default="function", special=hosted_tag),
]


class Chosen(Wire):
    """A reference to a tool, to a namespace or to an MCP server."""

    type: Name
    name: Name | None = None
    namespace: Name | None = None
    server_label: Name | None = None

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        return _flattened(data, "function", "custom", "allowed_tools")


class Choice(Chosen):
    """One tool to call or, with the type `allowed_tools`, those to choose from."""

    mode: Literal["auto", "required", "none"] | None = None
    tools: list[Chosen] | None = None


ToolChoice = Literal["auto", "none", "required"] | Choice


class ToolUpdateEntry(Wire):
    definition: Tool | None = None
    reference: Chosen | None = None


class ToolUpdate(Wire):
    """A change to the tools, part of the way through a conversation."""

    replace: list[ToolUpdateEntry] | None = None
    add: list[ToolUpdateEntry] | None = None
    remove: list[Chosen] | None = None
