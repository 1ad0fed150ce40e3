"""Speaks to the MCP servers that the deployment lists, and to no others. Each operation is a session of its own."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING
from urllib.parse import unquote

from pydantic import AnyHttpUrl

from raysponse.core.errors import ApiError
from raysponse.core.request.mcp import ListedTool, McpServer
from raysponse.core.wire import JsonDict
from raysponse.service.planning.toolbox import MAX_TOOLS

if TYPE_CHECKING:
    import httpx2
    from mcp import Client

MCP_TIMEOUT_S = 60.0
MAX_OUTPUT_CHARACTERS = 100_000
OWN_HEADERS = {"host", "content-length", "transfer-encoding", "connection"}
INTERNAL_ERROR = -32603

for noisy in ("mcp", "client", "httpx2"):  # They log URLs and messages, which may hold tokens and users' text.
    logging.getLogger(noisy).setLevel(logging.CRITICAL + 1)


class McpClient:
    def __init__(self, listed: Sequence[AnyHttpUrl] = (), timeout_s: float = MCP_TIMEOUT_S) -> None:
        self._listed, self._timeout_s = listed, timeout_s

    def check(self, server: McpServer) -> None:
        if not self._is_listed(server.server_url):
            message = f"tools: The server_url of {server.server_label!r} is not among this deployment's mcp_servers."
            raise ApiError(message, "tools", "mcp_server_not_allowed")
        if own := OWN_HEADERS & {name.lower() for name in server.headers}:
            raise ApiError(f"tools: The header {min(own)} can't be set.", "tools", "invalid_value")

    async def list_tools(self, server: McpServer) -> list[ListedTool]:
        tools: list[ListedTool] = []
        cursor = None
        try:
            async with self._session(server) as client:
                while len(tools) <= MAX_TOOLS:
                    page = await client.list_tools(cursor=cursor)
                    for tool in page.tools:
                        hints = tool.annotations and tool.annotations.model_dump(by_alias=True, exclude_none=True)
                        fields = {"description": tool.description, "input_schema": tool.input_schema}
                        tools.append(ListedTool.model_validate({"name": tool.name, "annotations": hints, **fields}))
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            cause = server.masked(self._explained(error))
            message = f"tools: The MCP server {server.server_label!r} did not list its tools. {cause}"
            raise ApiError(message, "tools", "mcp_list_tools_failed", 424) from None
        return tools

    async def call(self, server: McpServer, name: str, arguments: JsonDict) -> JsonDict:
        """The `output` or the `error` of an mcp_call item."""
        try:
            async with self._session(server) as client:
                result = await client.call_tool(name, arguments)
        except Exception as error:
            return failure(server.masked(self._explained(error)))
        parts = [part.text if part.type == "text" else f"[{part.type} content, not shown]" for part in result.content]
        text = "\n".join(parts) or result.model_dump_json(include={"structured_content"})
        if len(text) > MAX_OUTPUT_CHARACTERS:
            text = f"{text[:MAX_OUTPUT_CHARACTERS]}\n[cut at {MAX_OUTPUT_CHARACTERS} characters]"
        if result.is_error:
            content = [{"type": "text", "text": server.masked(text)}]
            return {"error": {"type": "mcp_tool_execution_error", "content": content}}
        return {"output": text}

    @asynccontextmanager
    async def _session(self, server: McpServer) -> AsyncIterator["Client"]:
        import httpx2  # Here, so that a deployment without MCP doesn't load these in every replica.
        from mcp import Client
        from mcp.client.streamable_http import streamable_http_client

        token = server.authorization and server.authorization.removeprefix("Bearer ")
        headers = server.headers | ({"Authorization": f"Bearer {token}"} if token else {})
        hooks = {"request": [self._guard]}
        async with (
            asyncio.timeout(self._timeout_s),
            httpx2.AsyncClient(headers=headers, timeout=None, trust_env=False, event_hooks=hooks) as http,
            Client(streamable_http_client(str(server.server_url), http_client=http), cache=None) as client,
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

    def _explained(self, error: BaseException) -> str:
        """Only a server's own message is repeated. Others may quote the URL."""
        from mcp import MCPError

        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"It did not answer within {self._timeout_s:g} s."
        if isinstance(error, MCPError) and "redirect" not in error.message.lower():
            return error.message[:1000]
        return "It could not be reached, or redirected to an address that is not listed."


def failure(message: str) -> JsonDict:
    return {"error": {"type": "mcp_protocol_error", "code": INTERNAL_ERROR, "message": message}}
