"""Speaks to the MCP servers that the deployment lists, and to no others."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from pydantic import AnyHttpUrl
from pydantic_core import from_json

from raysponse.core.errors import ApiError
from raysponse.core.request.mcp import ListedTool, McpServer
from raysponse.core.wire import JsonDict
from raysponse.service.planning.toolbox import MAX_TOOLS
from raysponse.service.tools.mcp_session import MAX_RECEIVED_BYTES, ReceiveLimit, Session

if TYPE_CHECKING:
    import httpx2
    from mcp import Client
    from mcp.types import ContentBlock, ImageContent

MCP_TIMEOUT_S = 60.0
MAX_OUTPUT_CHARACTERS = 100_000
MAX_ERROR_CHARACTERS = 1000
MASK = "***"
OWN_HEADERS = {"host", "content-length", "transfer-encoding", "connection"}
INTERNAL_ERROR = -32603

for noisy in ("mcp", "client", "httpx2"):  # They log URLs and messages, which may hold tokens and users' text.
    logging.getLogger(noisy).setLevel(logging.CRITICAL + 1)


class McpClient:
    def __init__(self, listed: Sequence[AnyHttpUrl] = (), timeout_s: float = MCP_TIMEOUT_S) -> None:
        self._listed = listed
        self._timeout_s = timeout_s

    def check(self, server: McpServer) -> None:
        if not self._is_listed(server.server_url):
            message = f"tools: The server_url of {server.server_label!r} is not among this deployment's mcp_servers."
            raise ApiError(message, "tools", "mcp_server_not_allowed")
        reserved = OWN_HEADERS & {name.lower() for name in server.headers}
        if reserved:
            raise ApiError(f"tools: The header {min(reserved)} can't be set.", "tools", "invalid_value")

    def open(self, server: McpServer) -> Session:
        """It connects in the background. Whoever opens it closes it."""
        return Session(partial(self._connect, server))

    async def list_tools(self, server: McpServer) -> list[ListedTool]:
        with closing(self.open(server)) as session:
            try:
                async with asyncio.timeout(self._timeout_s):
                    tools = await _all_tools(await session.client())
            except Exception as error:
                cause = self._explained(error, server, session.limit.is_passed)
                message = f"tools: The MCP server {server.server_label!r} did not list its tools. {cause}"
                raise ApiError(message, "tools", "mcp_list_tools_failed", 424) from None
        secrets = server.secrets()
        return await asyncio.to_thread(lambda: [_listed_tool(tool, secrets) for tool in tools])

    async def call(self, session: Session, server: McpServer, name: str, arguments: JsonDict) -> JsonDict:
        """The `output` or the `error` of an mcp_call item, and any `images`."""
        try:
            async with asyncio.timeout(self._timeout_s):
                client = await session.client()
                name = await _original_name(client, server, name)
                result = await client.call_tool(name, arguments)
        except Exception as error:
            cut_reply = session.limit.take_cut_reply(name, arguments)
            start = _text_of_cut_result(cut_reply or b"")
            if start:
                return {"output": _shown(start, server, MAX_OUTPUT_CHARACTERS, is_cut=True)}
            return failure(self._explained(error, server, session.limit.is_passed or cut_reply is not None))
        images = [_image_url(part) for part in result.content if part.type == "image"]
        text = "\n".join(map(_text, result.content)) or result.model_dump_json(include={"structured_content"})
        text = _shown(text, server, MAX_OUTPUT_CHARACTERS)
        if result.is_error:
            return {"error": {"type": "mcp_tool_execution_error", "content": [{"type": "text", "text": text}]}}
        return {"output": text, "images": images} if images else {"output": text}

    @asynccontextmanager
    async def _connect(self, server: McpServer, limit: ReceiveLimit) -> AsyncIterator["Client"]:
        import httpx2  # Here, so that a deployment without MCP doesn't load these in every replica.
        from mcp import Client
        from mcp.client.streamable_http import streamable_http_client

        token = server.authorization and server.authorization.removeprefix("Bearer ")
        headers = server.headers | ({"Authorization": f"Bearer {token}"} if token else {})
        hooks: dict[str, list[Any]] = {"request": [self._guard], "response": [limit.watch]}
        url = str(server.server_url)
        async with (
            httpx2.AsyncClient(headers=headers, timeout=None, trust_env=False, event_hooks=hooks) as http,
            Client(streamable_http_client(url, http_client=http, max_sse_event_size=None), cache=None) as client,
        ):
            yield client

    async def _guard(self, request: "httpx2.Request") -> None:
        """The SDK follows a redirect within its origin, where we list paths too."""
        if not self._is_listed(AnyHttpUrl(str(request.url))):
            raise PermissionError

    def _is_listed(self, url: AnyHttpUrl) -> bool:
        def steps(one: AnyHttpUrl) -> list[object]:
            return [one.scheme, one.host, one.port, *unquote(one.path or "").rstrip("/").split("/")]

        return ".." not in steps(url) and any(steps(url)[: len(steps(one))] == steps(one) for one in self._listed)

    def _explained(self, error: BaseException, server: McpServer, is_too_large: bool) -> str:
        """A sentence for a failure. Only a server's own message is repeated. Others may quote the URL."""
        from mcp import MCPError

        if is_too_large:
            return f"Its reply is larger than {MAX_RECEIVED_BYTES >> 20} MiB."
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"It did not answer within {self._timeout_s:g} s."
        if isinstance(error, MCPError) and "redirect" not in error.message.lower():
            return _shown(error.message, server, MAX_ERROR_CHARACTERS)
        return "It could not be reached, or redirected to an address that is not listed."


def failure(message: str) -> JsonDict:
    return {"error": {"type": "mcp_protocol_error", "code": INTERNAL_ERROR, "message": message}}


async def _all_tools(client: "Client") -> list[JsonDict]:
    tools: list[JsonDict] = []
    cursor = None
    while len(tools) <= MAX_TOOLS:
        page = await client.list_tools(cursor=cursor)
        tools += [tool.model_dump(by_alias=True, exclude_none=True) for tool in page.tools]
        cursor = page.next_cursor
        if not cursor:
            break
    return tools


async def _original_name(client: "Client", server: McpServer, name: str) -> str:
    """The server's own name for a tool. One that held a secret was kept nowhere, so it is asked for again."""
    if MASK not in name:
        return name
    secrets = server.secrets()
    originals: list[str] = [tool["name"] for tool in await _all_tools(client) if _masked(tool["name"], secrets) == name]
    return originals[0] if len(originals) == 1 else name


def _listed_tool(tool: JsonDict, secrets: list[str]) -> ListedTool:
    return ListedTool(
        name=_masked(tool["name"], secrets),
        description=_masked(tool.get("description"), secrets),
        input_schema=_masked(tool["inputSchema"], secrets),
        annotations=_masked(tool.get("annotations"), secrets),
    )


def _masked(value: Any, secrets: list[str]) -> Any:
    """A JSON value with the secrets masked in all its strings."""
    if isinstance(value, dict):
        return {_masked(key, secrets): _masked(inner, secrets) for key, inner in value.items()}
    if isinstance(value, list):
        return [_masked(inner, secrets) for inner in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    return value


def _shown(text: str, server: McpServer, characters: int, is_cut: bool = False) -> str:
    """A server's text as it may be stored and shown: masked, and no longer than `characters`."""
    secrets = server.secrets()
    if len(text) <= characters and not is_cut:
        return str(_masked(text, secrets))
    longest = len(secrets[0]) if secrets else 0
    text = _masked(text[: characters + longest], secrets)
    text = text[: max(0, len(text) - longest)]  # The end may be the first part of a secret.
    return f"{text[:characters]}\n[cut at {characters} characters]"


def _text_of_cut_result(start: bytes) -> str:
    """The text in the start of a JSON-RPC reply, or of an event stream's last event."""
    message = start.rpartition(b"\ndata:")[2].removeprefix(b"data:")
    message = message.decode(errors="ignore").encode()  # The cut may fall within a character.
    try:
        parts = from_json(message, allow_partial="trailing-strings")["result"]["content"]
        return "\n".join(part["text"] if "text" in part else _note(part.get("type", "other")) for part in parts)
    except (ValueError, LookupError, TypeError, AttributeError):
        return ""


def _text(part: "ContentBlock") -> str:
    from mcp.types import TextResourceContents

    if part.type == "text":
        return part.text
    if part.type == "resource" and isinstance(part.resource, TextResourceContents):
        return part.resource.text
    return "[image]" if part.type == "image" else _note(part.type)


def _image_url(image: "ImageContent") -> str:
    kind = image.mime_type if re.fullmatch(r"image/[\w.+-]{1,32}", image.mime_type) else "image/*"
    return f"data:{kind};base64,{image.data}"


def _note(kind: str) -> str:
    return f"[{kind} content, not shown]"
