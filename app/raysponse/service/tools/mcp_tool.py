"""A turn's MCP servers, as a server tool."""

import asyncio
from collections import deque
from dataclasses import replace

from raysponse.core.errors import ApiError
from raysponse.core.request.items import Item, McpApproval, McpApprovalRequest, McpCall, McpListing
from raysponse.core.request.mcp import ListedTool, McpServer
from raysponse.core.request.tools import Function, Namespace, Tool
from raysponse.core.request.turn import LoadedTurn
from raysponse.core.wire import JsonDict
from raysponse.service.output.events import ServerItem
from raysponse.service.planning.toolbox import flat_name
from raysponse.service.state.journal import Journal
from raysponse.service.tools.mcp_client import McpClient, failure
from raysponse.service.tools.mcp_session import Session
from raysponse.service.tools.server_tool import NextId, ToolCall

MAX_SERVERS = 16

Offer = tuple[McpServer, list[ListedTool]]


async def open_mcp_tool(loaded: LoadedTurn, client: McpClient, journal: Journal) -> "McpTool | None":
    """Lists the servers' tools. None for a turn that has nothing to do with MCP."""
    servers = loaded.turn.servers
    approved = _approved_requests(loaded)
    if not (servers or approved):
        return None
    labels = {server.server_label for server in servers}
    if len(labels) < len(servers) or len(servers) > MAX_SERVERS:
        message = f"tools: There may be {MAX_SERVERS} MCP servers, each with a server_label of its own."
        raise ApiError(message, "tools", "invalid_value")
    for server in servers:
        client.check(server)
    listings = journal.replay("mcp_tools")
    if listings is None:
        # Listed anew for each turn: what an earlier item says of a tool must not decide whether it needs approval.
        listed = await asyncio.gather(*map(client.list_tools, servers))
        listings = [[tool.wire() for tool in tools] for tools in listed]
        journal.record("mcp_tools", listings)
    offers = []
    for server, listing in zip(servers, listings, strict=True):
        offers.append((server, [tool for tool in map(ListedTool.model_validate, listing) if server.offers(tool)]))
    return McpTool(client, offers, approved, loaded.all_items)


class McpTool:
    is_repeatable = False
    is_parallel = True
    sources = ()

    def __init__(
        self, client: McpClient, offers: list[Offer], approved: list[McpApprovalRequest], items: list[Item]
    ) -> None:
        self._client = client
        self._offers = offers
        self._approved = approved
        self._sessions: dict[str, Session] = {}  # By the server's label. Each opens at its first call.
        self._by_name = {
            flat_name(server.server_label, tool.name): (server, tool) for server, tools in offers for tool in tools
        }
        for request in approved:
            if not self.handles(flat_name(request.server_label, request.name)):
                name = request.name[:200]
                message = f"tools: The approved tool {name!r} is not among those of this request's servers."
                raise ApiError(message, "tools", "invalid_value")
        known = {item.server_label: item.tools for item in items if isinstance(item, McpListing)}
        self._unannounced = deque(
            (server, tools) for server, tools in offers if known.get(server.server_label) != tools
        )

    def declare(self) -> list[Tool]:
        return [_namespace(server, tools) for server, tools in self._offers]

    def handles(self, name: str) -> bool:
        return name in self._by_name

    def announce(self, next_id: NextId) -> tuple[ServerItem, ServerItem] | None:
        if not self._unannounced:
            return None
        server, tools = self._unannounced.popleft()
        fields: JsonDict = {"server_label": server.server_label, "tools": []}
        added = ServerItem(next_id("mcpl"), "mcp_list_tools", fields, (("mcp_list_tools.in_progress", {}),))
        listed = fields | {"tools": [tool.wire() for tool in tools]}
        return added, replace(added, fields=listed, steps=(("mcp_list_tools.completed", {}),))

    def approved_calls(self) -> list[ToolCall]:
        return [
            ToolCall(flat_name(request.server_label, request.name), request.arguments, approval_id=request.id)
            for request in self._approved
        ]

    def begin(self, call: ToolCall, next_id: NextId, *, is_skipped: bool) -> ServerItem:
        server, tool = self._by_name[call.name]
        fields: JsonDict = {"server_label": server.server_label, "name": tool.name, "arguments": call.arguments}
        if server.needs_approval(tool) and not (call.approval_id or is_skipped):
            return ServerItem(next_id("mcpr"), "mcp_approval_request", fields, awaits_client=True)
        fields |= {"arguments": "", "output": None, "error": None}
        fields |= {"approval_request_id": call.approval_id, "status": "in_progress"}
        steps = (
            ("mcp_call.in_progress", JsonDict()),
            ("mcp_call_arguments.delta", {"delta": call.arguments}),
            ("mcp_call_arguments.done", {"arguments": call.arguments}),
        )
        return ServerItem(next_id("mcp"), "mcp_call", fields, steps)

    async def call(self, call: ToolCall, arguments: JsonDict) -> JsonDict:
        server, tool = self._by_name[call.name]
        session = self._sessions.get(server.server_label)
        if not session or session.is_over:
            session = self._client.open(server)
            self._sessions[server.server_label] = session
        return await self._client.call(session, server, tool.name, arguments)

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()

    def failure(self, message: str) -> JsonDict:
        return failure(message)

    def finish(self, item: ServerItem, call: ToolCall, result: JsonDict | None) -> ServerItem:
        fields = item.fields | {"arguments": call.arguments}
        if result is None:
            return replace(item, fields=fields | {"status": "incomplete"}, steps=())
        status = "failed" if "error" in result else "completed"
        return replace(item, fields=fields | result | {"status": status}, steps=((f"mcp_call.{status}", {}),))


def _namespace(server: McpServer, tools: list[ListedTool]) -> Namespace:
    # A server checks its own arguments, and its schemas weren't written to be enforced.
    functions = [
        Function.model_construct(
            name=tool.name, description=tool.description, parameters=tool.input_schema, strict=False
        )
        for tool in tools
    ]
    return Namespace.model_construct(name=server.server_label, description=server.server_description, tools=functions)


def _approved_requests(loaded: LoadedTurn) -> list[McpApprovalRequest]:
    """Those that this turn approves, and that no earlier turn has carried out."""
    requests = {item.id: item for item in loaded.all_items if isinstance(item, McpApprovalRequest)}
    calls = (item for item in loaded.all_items if isinstance(item, McpCall))
    called = {call.approval_request_id for call in calls if call.status != "incomplete"}
    answers = {item.approval_request_id: item.approve for item in loaded.items if isinstance(item, McpApproval)}
    unknown = answers.keys() - requests.keys()
    if unknown:
        raise ApiError(f"input: No mcp_approval_request has the id {min(unknown)[:200]!r}.", "input", "invalid_value")
    return [requests[id] for id, is_approved in answers.items() if is_approved and id not in called]
