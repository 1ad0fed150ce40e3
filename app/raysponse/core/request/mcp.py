"""The `mcp` tool: a server whose tools we call on the model's behalf."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AnyHttpUrl, ConfigDict, Field, StringConstraints, Tag

from raysponse.core.errors import ApiError
from raysponse.core.request.tools import TOOL_TAGS, WEB_SEARCH_TYPES, Tool, ToolName
from raysponse.core.wire import JsonDict, Wire, by_type

SHORTEST_SECRET = 8
HeaderName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]+$")]
HeaderValue = Annotated[str, StringConstraints(pattern=r"^[ -~]*$")]


class ListedTool(Wire):
    name: str
    description: str | None = None
    input_schema: JsonDict = {}
    annotations: JsonDict | None = None


class Filter(Wire):
    model_config = ConfigDict(extra="forbid")  # With its one criterion misspelt, it would admit every tool.

    tool_names: list[str] | None = None
    read_only: bool | None = None

    def admits(self, tool: ListedTool) -> bool:
        is_read_only = bool((tool.annotations or {}).get("readOnlyHint"))
        return (self.tool_names is None or tool.name in self.tool_names) and self.read_only in (None, is_read_only)


class Approvals(Wire):
    model_config = ConfigDict(extra="forbid")

    always: Filter | None = None
    never: Filter | None = None


class McpServer(Wire):
    type: Literal["mcp"]
    server_label: ToolName
    server_url: AnyHttpUrl = Field(strict=False, exclude=True, repr=False)  # Its path may hold a token.
    server_description: str = ""
    headers: dict[HeaderName, HeaderValue] = Field({}, exclude=True, repr=False)
    authorization: HeaderValue | None = Field(None, exclude=True, repr=False)
    allowed_tools: list[str] | Filter | None = None
    require_approval: Literal["always", "never"] | Approvals = "always"

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        if hosted := data.keys() & {"connector_id", "tunnel_id"}:
            raise ApiError(f"tools: {min(hosted)} is not served. Give a server_url.", "tools", "unsupported_parameter")
        return data

    def wire(self) -> JsonDict:
        origin = f"{self.server_url.scheme}://{urlsplit(str(self.server_url)).netloc.rpartition('@')[2]}"
        known = self.model_dump(
            include=set(McpServer.model_fields), exclude_none=True
        )  # A misspelt key may be a secret.
        return known | {"server_url": origin}

    def masked(self, text: str) -> str:
        """For a server's error message, which may quote what we sent."""
        sent = [self.authorization or "", *self.headers.values(), self.server_url.query or ""]
        for word in " ".join(sent).replace("=", " ").replace("&", " ").split():
            text = text.replace(word, "***") if len(word) >= SHORTEST_SECRET else text
        return text

    def offers(self, tool: ListedTool) -> bool:
        allowed = self.allowed_tools
        return allowed is None or (tool.name in allowed if isinstance(allowed, list) else allowed.admits(tool))

    def needs_approval(self, tool: ListedTool) -> bool:
        if isinstance(rule := self.require_approval, str):
            return rule == "always"
        is_exempt = rule.never and rule.never.model_fields_set and rule.never.admits(tool)
        return bool(rule.always and rule.always.admits(tool)) or not is_exempt


_TAGS = dict.fromkeys([*TOOL_TAGS, *WEB_SEARCH_TYPES], "Tool") | {"mcp": "McpServer"}
# Only a request's own tools can be servers. Those in its items are stored, and secrets must not be.
ToolOrServer = Annotated[
    Annotated[Tool, Tag("Tool")] | Annotated[McpServer, Tag("McpServer")], by_type("a tool", _TAGS, default="function")
]
