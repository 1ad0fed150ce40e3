"""The `mcp` tool: a server whose tools we call on the model's behalf."""

import base64
import json
import re
from contextlib import suppress
from typing import Annotated, Literal, Self
from urllib.parse import quote, unquote, urlsplit

from pydantic import AnyHttpUrl, ConfigDict, Field, StringConstraints, Tag, model_validator

from raysponse.core.request.tools import (
    TOOL_TAGS,
    Custom,
    Function,
    HostedTool,
    Namespace,
    ToolName,
    ToolSearch,
    hosted_search_tag,
)
from raysponse.core.wire import JsonDict, Name, Wire, by_type

MAX_HEADERS = 64
MAX_CREDENTIAL_CHARACTERS = 16 << 10  # The URL, the token and the headers' values together.
# Shorter values are ordinary words, such as `true` or `mcp`, unless they were sent as a credential.
SHORTEST_SECRET = 8
SHORTEST_PATH_SECRET = 16
CREDENTIAL_HEADER = re.compile("auth|key|token|secret|password|cookie", re.IGNORECASE)
WHOLE_SERVER = ""

HeaderName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]+$", max_length=256)]
HeaderValue = Annotated[str, StringConstraints(pattern=r"^[ -~]*$")]


class ListedTool(Wire):
    name: str
    description: str | None = None
    input_schema: JsonDict = {}
    annotations: JsonDict | None = None


class Filter(Wire):
    model_config = ConfigDict(extra="forbid")  # With its one criterion misspelt, it would admit every tool.

    tool_names: list[Name] | None = None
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
    headers: dict[HeaderName, HeaderValue] = Field({}, max_length=MAX_HEADERS, exclude=True, repr=False)
    authorization: HeaderValue | None = Field(None, exclude=True, repr=False)
    allowed_tools: list[Name] | Filter | None = None
    require_approval: Literal["always", "never"] | Approvals = "always"
    # What configuration updates have turned on or off: tools by name, and WHOLE_SERVER for all others.
    _switches: dict[str, bool] = {}

    @model_validator(mode="after")
    def _is_within_limit(self) -> Self:
        sent = [str(self.server_url), self.authorization or "", *self.headers.values()]
        if sum(map(len, sent)) > MAX_CREDENTIAL_CHARACTERS:
            raise ValueError(f"Its URL, authorization and headers may have {MAX_CREDENTIAL_CHARACTERS} characters")
        return self

    def wire(self) -> JsonDict:
        host = urlsplit(str(self.server_url)).netloc.rpartition("@")[2]
        # Unknown keys are left out: a misspelt one may hold a secret.
        known = self.model_dump(include=set(McpServer.model_fields), exclude_none=True)
        return known | {"server_url": f"{self.server_url.scheme}://{host}"}

    def secrets(self) -> list[str]:
        """All that we send and must not keep, in the spellings that a server may repeat it in. The longest is first."""
        url = self.server_url
        credentials = [self.authorization or "", url.password or ""]
        credentials += [value for name, value in self.headers.items() if CREDENTIAL_HEADER.search(name)]
        credentials += [_basic_password(value) for value in credentials]
        found = {re.sub(r"(?i)^\s*(bearer|basic) ", "", value).strip() for value in credentials}
        for value in [*credentials, *self.headers.values(), url.username or "", url.query or ""]:
            words = [value, *re.split(r"[ =&;,]", value)]
            found.update(word for word in words if len(word) >= SHORTEST_SECRET)
        found.update(step for step in (url.path or "").split("/") if len(step) >= SHORTEST_PATH_SECRET)
        spellings = {spelling for secret in found if secret for spelling in _spellings(secret)}
        return sorted(spellings, key=len, reverse=True)

    def switched(self, name: str, is_on: bool) -> Self:
        """A copy with one tool, or WHOLE_SERVER, turned on or off."""
        server = self.model_copy()
        kept = {} if name == WHOLE_SERVER else self._switches
        server._switches = kept | {name: is_on}
        return server

    def offers(self, tool: ListedTool) -> bool:
        if not self._switches.get(tool.name, self._switches.get(WHOLE_SERVER, True)):
            return False
        if isinstance(self.allowed_tools, Filter):
            return self.allowed_tools.admits(tool)
        return self.allowed_tools is None or tool.name in self.allowed_tools

    def needs_approval(self, tool: ListedTool) -> bool:
        rule = self.require_approval
        if isinstance(rule, str):
            return rule == "always"
        is_exempt = rule.never and rule.never.model_fields_set and rule.never.admits(tool)
        return bool(rule.always and rule.always.admits(tool)) or not is_exempt


def _basic_password(value: str) -> str:
    scheme, _, encoded = value.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(encoded).decode().partition(":")[2]
    return ""


def _spellings(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    spellings = {secret, in_json, in_json.replace("/", "\\/"), quote(secret), quote(secret, safe=""), unquote(secret)}
    if len(secret) >= SHORTEST_SECRET:
        spellings.add(base64.b64encode(secret.encode()).decode().rstrip("="))
    return spellings


def _hosted_tag(tool: JsonDict) -> str | None:
    is_connector = tool.get("type") == "mcp" and (tool.get("connector_id") or tool.get("tunnel_id"))
    return "HostedTool" if is_connector else hosted_search_tag(tool)


# Only a request's own tools can be servers. Those in its items are stored, and secrets must not be.
ToolOrServer = Annotated[
    Annotated[Function, Tag("Function")]
    | Annotated[Custom, Tag("Custom")]
    | Annotated[Namespace, Tag("Namespace")]
    | Annotated[ToolSearch, Tag("ToolSearch")]
    | Annotated[HostedTool, Tag("HostedTool")]
    | Annotated[McpServer, Tag("McpServer")],
    by_type("a tool", TOOL_TAGS | {"mcp": "McpServer"}, default="function", special=_hosted_tag),
]
