"""The `mcp` tool: a server whose tools we call on the model's behalf."""

import base64
import json
import re
from contextlib import suppress
from typing import Annotated, Literal, Self
from urllib.parse import quote, unquote, urlsplit

from pydantic import AnyHttpUrl, ConfigDict, Field, StringConstraints, Tag, model_validator

from raysponse.core.request.builtin_tools import ApplyPatch, Computer, LocalShell, Shell
from raysponse.core.request.search import SEARCH_TAGS, FileSearch, WebSearch
from raysponse.core.request.tools import (
    TOOL_TAGS,
    Custom,
    Function,
    HostedTool,
    Namespace,
    ToolName,
    ToolSearch,
    hosted_tag,
)
from raysponse.core.wire import JsonDict, Name, Wire, by_type

MAX_HEADERS = 64
MAX_CREDENTIAL_CHARACTERS = 16 << 10  # The URL, the token and the headers' values together.
SHORTEST_SECRET = 8  # Of a credential's parts. Shorter ones, such as a cookie's `true`, are ordinary words.
SHORTEST_RANDOM_SECRET = 16
CREDENTIAL_NAME = re.compile(
    r"(auth|authori[sz]ation|authentication|key|token|secret|passw(or)?d|pwd|passphrase|cookie|credentials?|signature"
    r"|jwt|bearer|(^|[-_])(sig|pat|pass))([-_]?(value|header|v?\d+))?$",
    re.IGNORECASE,
)
ORDINARY_WORD = re.compile(r"([A-Z]?[a-z]{1,15}([A-Z][a-z]{2,15})*|[A-Z]{1,15})\d{0,2}|\d{1,8}")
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
        """The credentials that we send, in the spellings that a server may repeat it in. The longest is first."""
        url = self.server_url
        parameters = [pair.partition("=") for pair in (url.query or "").split("&")]
        named = [*self.headers.items(), *((name, value) for name, _, value in parameters)]
        credentials = [self.authorization or "", url.password or ""]
        credentials += [value for name, value in named if CREDENTIAL_NAME.search(name)]
        credentials += [_basic_password(value) for value in credentials]
        found = {re.sub(r"(?i)^\s*(bearer|basic) ", "", value).strip() for value in credentials}
        for credential in credentials:
            found.update(part for part in _parts(credential) if len(part) >= SHORTEST_SECRET)
        others = [url.username or "", *(url.path or "").split("/"), *(value for _, value in named)]
        others += [name for name, equals, _ in parameters if not equals]  # It is no key, but a value alone.
        found.update(part for value in others for part in _parts(value) if _looks_random(part))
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


def _parts(value: str) -> list[str]:
    """The values in a list such as a cookie's, without their names."""
    return [re.sub(r"^[\w.-]+=(?=[^=])", "", part) for part in re.split(r"[ &;,]", value)]


def _looks_random(value: str) -> bool:
    """Whether it is long, and not made of words and numbers as `pull_requests` or `us-east-1` is."""
    pieces = re.findall(r"[A-Za-z0-9]+", unquote(value))
    random_characters = sum(len(piece) for piece in pieces if not ORDINARY_WORD.fullmatch(piece))
    return len(value) >= SHORTEST_RANDOM_SECRET and random_characters >= SHORTEST_SECRET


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
    return "HostedTool" if is_connector else hosted_tag(tool)


# Only a request's own tools can be servers or searches. Those in its items are stored, and secrets must not be.
ToolOrServer = Annotated[
    Annotated[Function, Tag("Function")]
    | Annotated[Custom, Tag("Custom")]
    | Annotated[Namespace, Tag("Namespace")]
    | Annotated[ToolSearch, Tag("ToolSearch")]
    | Annotated[Shell, Tag("Shell")]
    | Annotated[LocalShell, Tag("LocalShell")]
    | Annotated[ApplyPatch, Tag("ApplyPatch")]
    | Annotated[Computer, Tag("Computer")]
    | Annotated[HostedTool, Tag("HostedTool")]
    | Annotated[FileSearch, Tag("FileSearch")]
    | Annotated[WebSearch, Tag("WebSearch")]
    | Annotated[McpServer, Tag("McpServer")],
    by_type("a tool", TOOL_TAGS | SEARCH_TAGS | {"mcp": "McpServer"}, default="function", special=_hosted_tag),
]
