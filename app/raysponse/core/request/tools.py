"""The tools that a request declares, and its choice among them."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, Tag, model_validator

from raysponse.core.wire import JsonDict, Wire, by_type

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


def _flattened(data: JsonDict, *keys: str) -> JsonDict:
    """Chat Completions nests a thing's fields under the name of its type."""
    for key in keys:
        if isinstance(data.get(key), dict):
            data.update({name: value for name, value in data.pop(key).items() if value is not None})
    return data


class Declared(Wire):
    name: ToolName
    description: str | None = None
    defer_loading: bool | None = None

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        return _flattened(data, "function", "custom")


class Function(Declared):
    type: Literal["function"] = "function"
    parameters: JsonDict | None = None
    strict: bool | None = None


class InputFormat(Wire):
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


class Custom(Declared):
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
    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: JsonDict | None = None


class WebSearch(Wire):
    """Accepted and ignored, because Codex always sends one."""

    type: str

    def ignored(self) -> Iterator[str]:
        yield self.type


WEB_SEARCH_TYPES = ("web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11")
TOOL_TAGS = {"function": "Function", "custom": "Custom", "namespace": "Namespace", "tool_search": "ToolSearch"}
Tool = Annotated[
    Annotated[Function, Tag("Function")]
    | Annotated[Custom, Tag("Custom")]
    | Annotated[Namespace, Tag("Namespace")]
    | Annotated[ToolSearch, Tag("ToolSearch")]
    | Annotated[WebSearch, Tag("WebSearch")],
    by_type("a tool", TOOL_TAGS | dict.fromkeys(WEB_SEARCH_TYPES, "WebSearch"), default="function"),
]


class Chosen(Wire):
    type: str
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        return _flattened(data, "function", "custom", "allowed_tools")


class Choice(Chosen):
    """One tool to call or, with the type `allowed_tools`, those to choose from."""

    mode: Literal["auto", "required", "none"] | None = None
    tools: list[Chosen] | None = None


ToolChoice = Literal["auto", "none", "required"] | Choice
