"""One response's calls to MCP tools. They are held back while the model writes, and then made in order."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, replace

from pydantic_core import from_json

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.core.errors import ApiError
from raysponse.core.ids import new_id
from raysponse.core.request.items import McpApproval, McpApprovalRequest, McpCall, McpListing
from raysponse.core.request.mcp import ListedTool, McpServer
from raysponse.core.request.output_spec import OutputSpec
from raysponse.core.request.tools import Choice, Function, Namespace
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict
from raysponse.service.output.builder import Event, ResponseBuilder
from raysponse.service.planning.toolbox import flat_name
from raysponse.service.tools.mcp_client import McpClient, failure

MAX_SERVERS = 16


@dataclass(frozen=True)
class McpTools:
    client: McpClient
    by_name: dict[str, tuple[McpServer, ListedTool]]  # As the model spells them.
    new_listings: list[McpListing]
    approved: list[McpApprovalRequest]  # And not yet called.


async def with_mcp_tools(turn: Turn, client: McpClient) -> tuple[Turn, McpTools | None]:
    approved = _approved(turn)
    if not (turn.servers or approved):
        return turn, None
    if len({server.server_label for server in turn.servers}) < len(turn.servers) or len(turn.servers) > MAX_SERVERS:
        message = f"tools: There may be {MAX_SERVERS} MCP servers, each with a server_label of its own."
        raise ApiError(message, "tools", "invalid_value")
    for server in turn.servers:
        client.check(server)
    # Listed anew each time: what an earlier item says of a tool must not decide whether it needs approval.
    listed = await asyncio.gather(*map(client.list_tools, turn.servers))
    offered = [(server, list(filter(server.offers, tools))) for server, tools in zip(turn.servers, listed, strict=True)]
    by_name = {flat_name(server.server_label, tool.name): (server, tool) for server, tools in offered for tool in tools}
    for request in approved:
        if flat_name(request.server_label, request.name) not in by_name:
            message = f"tools: The approved tool {request.name[:200]!r} is not among those of this request's servers."
            raise ApiError(message, "tools", "invalid_value")
    known = {item.server_label: item.tools for item in turn.all_items if isinstance(item, McpListing)}
    listings = [McpListing(server_label=server.server_label, tools=tools) for server, tools in offered]
    new = [listing for listing in listings if known.get(listing.server_label) != listing.tools]
    namespaces = [_namespace(server, tools) for server, tools in offered]
    return replace(turn, remote_tools=namespaces), McpTools(client, by_name, new, approved)


def _namespace(server: McpServer, tools: list[ListedTool]) -> Namespace:
    functions = [
        Function.model_construct(name=tool.name, description=tool.description, parameters=tool.input_schema)
        for tool in tools
    ]
    return Namespace.model_construct(name=server.server_label, description=server.server_description, tools=functions)


def _approved(turn: Turn) -> list[McpApprovalRequest]:
    requests = {item.id: item for item in turn.all_items if isinstance(item, McpApprovalRequest)}
    calls = (item for item in turn.all_items if isinstance(item, McpCall))
    called = {call.approval_request_id for call in calls if call.status != "incomplete"}
    answers = {item.approval_request_id: item.approve for item in turn.items if isinstance(item, McpApproval)}
    if unknown := answers.keys() - requests.keys():
        message = f"input: No mcp_approval_request has the id {min(unknown)[:200]!r}."
        raise ApiError(message, "input", "invalid_value")
    return [requests[id] for id, is_approved in answers.items() if is_approved and id not in called]


MAX_CALLS = 32  # In one response, unless max_tool_calls says otherwise.
AWAITED = ("function_call", "custom_tool_call", "tool_search_call", "mcp_approval_request")


@dataclass
class _Held:
    name: str
    arguments: str = ""
    approval_request_id: str | None = None
    is_whole: bool = True


class McpCalls:
    def __init__(self, tools: McpTools, draft: ResponseBuilder, max_calls: int | None) -> None:
        self._tools, self._draft, self._left = tools, draft, MAX_CALLS if max_calls is None else max_calls
        self.held = [_Held(flat_name(one.server_label, one.name), one.arguments, one.id) for one in tools.approved]
        self._open: _Held | None = None
        self._has_news = False

    def take_news(self) -> bool:
        """Whether the model's last turn brought it results, and left nothing for the client to do."""
        has_news, self._has_news = self._has_news, False
        return has_news and not any(item["type"] in AWAITED for item in self._draft.output)

    def listings(self) -> list[Event]:
        events = []
        for listing in self._tools.new_listings:
            item = listing.wire() | {"id": new_id("mcpl")}
            events += self._draft.open_item(item | {"tools": []}, {"type": "mcp_list_tools.in_progress"})
            events += self._draft.close_item(item, {"type": "mcp_list_tools.completed"})
        return events

    def hold(self, deltas: Iterable[Delta], shape: OutputSpec) -> Iterator[Delta]:
        """Passes on all that is not a call of ours that `shape` allows."""
        ours = self._tools.by_name.keys() & (callee.name for callee in shape.callees)
        for delta in deltas:
            if isinstance(delta, Open) and delta.kind == "call" and delta.name in ours:
                self.held.append(held := _Held(delta.name))
                self._open, self._has_news = held, True
            elif not self._open:
                yield delta
            elif isinstance(delta, Append):
                self._open.arguments += delta.text
            elif isinstance(delta, Close):
                self._open.is_whole, self._open = delta.complete, None

    async def make_next(self, *, is_cut: bool) -> AsyncGenerator[list[Event], None]:
        held = self.held.pop(0)
        server, tool = self._tools.by_name[held.name]
        fields = {"server_label": server.server_label, "name": tool.name, "arguments": held.arguments}
        is_due = held.is_whole and not is_cut
        if is_due and server.needs_approval(tool) and not held.approval_request_id:
            request = {"type": "mcp_approval_request", "id": new_id("mcpr"), **fields}
            yield self._draft.open_item(request) + self._draft.close_item(request)
            return
        item: JsonDict = {"type": "mcp_call", "id": new_id("mcp"), **fields, "output": None, "error": None}
        item["approval_request_id"] = held.approval_request_id
        yield self._draft.open_item(
            item | {"arguments": "", "status": "in_progress"},
            {"type": "mcp_call.in_progress"},
            {"type": "mcp_call_arguments.delta", "delta": held.arguments},
            {"type": "mcp_call_arguments.done", "arguments": held.arguments},
        )
        if not is_due:
            yield self._draft.close_item(item | {"status": "incomplete"})
            return
        self._left -= 1
        if self._left < 0:
            outcome = failure("The limit on calls in one response was reached.")
        elif (arguments := _as_object(held.arguments)) is None:
            outcome = failure("The arguments are not a JSON object.")
        else:
            outcome = await self._tools.client.call(server, tool.name, arguments)
        status = "failed" if "error" in outcome else "completed"
        yield self._draft.close_item(item | outcome | {"status": status}, {"type": f"mcp_call.{status}"})

    def going_on(self, turn: Turn) -> Turn:
        """A call that was forced has been made, and once none is left the model must answer."""
        if not any(item["type"] == "mcp_call" for item in self._draft.output):
            return turn
        choice = turn.tool_choice
        if isinstance(choice, Choice) and choice.type == "allowed_tools":
            choice = choice.model_copy(update={"mode": "none" if choice.mode == "none" else "auto"})
        elif choice != "none":
            choice = "auto"
        # Any limit brings a grammar with it, so ours shows only when it is reached.
        is_limited = turn.max_tool_calls is not None or self._left <= 0
        return replace(turn, tool_choice=choice, max_tool_calls=max(0, self._left) if is_limited else None)


def _as_object(arguments: str) -> JsonDict | None:
    try:
        value = from_json(arguments or "{}")
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
