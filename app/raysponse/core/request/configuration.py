"""Applies a conversation's `configuration_update` items, which override what the request's own fields say."""

from collections.abc import Iterable
from dataclasses import replace

from raysponse.core.request.answer_format import AnswerFields, TextFormat
from raysponse.core.request.items import ConfigurationUpdate, Effort, Item
from raysponse.core.request.mcp import WHOLE_SERVER, McpServer
from raysponse.core.request.search import Search
from raysponse.core.request.tools import Chosen, Custom, Function, Namespace, Tool, ToolUpdate
from raysponse.core.request.turn import Turn

NO_CONSTRAINT: AnswerFields = {"schema": None, "schema_description": None, "pattern": None}


def with_updates(turn: Turn, items: Iterable[Item]) -> Turn:
    """The turn as the updates among these items leave it."""
    updates = [item for item in items if isinstance(item, ConfigurationUpdate)]
    efforts = [update.reasoning.effort for update in updates if update.reasoning and update.reasoning.effort]
    formats = [update.text.format for update in updates if update.text]
    tool_updates = [update.tools for update in updates if update.tools]
    if efforts:
        turn = _with_effort(turn, efforts[-1])
    if formats:
        turn = _with_format(turn, formats[-1])
    if tool_updates:
        active = ActiveTools([*turn.tools, *turn.searches], turn.servers)
        for tool_update in tool_updates:
            active.apply(tool_update)
        tools = [tool for tool in active.tools() if not isinstance(tool, Search)]
        searches = [tool for tool in active.tools() if isinstance(tool, Search)]
        turn = replace(turn, tools=tools, searches=searches, servers=active.servers())
    return turn


def _with_effort(turn: Turn, effort: Effort) -> Turn:
    reasoning = turn.settings.reasoning.model_copy(update={"effort": effort})
    return replace(turn, settings=turn.settings.model_copy(update={"reasoning": reasoning}))


def _with_format(turn: Turn, format: TextFormat) -> Turn:
    fields = NO_CONSTRAINT | format.answer_fields()
    return replace(turn, echo=turn.echo | {"text": {"format": format.echo()}}, **fields)


class ActiveTools:
    """Every tool that has been defined, and which of them are on. One that was removed can come back by name."""

    def __init__(self, tools: Iterable[Tool | Search], servers: Iterable[McpServer]) -> None:
        self._servers = {server.server_label: server for server in servers}
        self._defined: dict[str, Tool | Search] = {}
        self._on: set[str] = set()
        self._switched_members: dict[str, dict[str, bool]] = {}  # Those that differ from their namespace.
        for tool in tools:
            self._define(tool)

    def apply(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self._on.clear()
            self._switched_members.clear()
            self._servers = {label: server.switched(WHOLE_SERVER, False) for label, server in self._servers.items()}
        for reference in update.remove or []:
            self._switch(reference, is_on=False)
        for entry in [*(update.replace or []), *(update.add or [])]:
            if entry.definition:
                self._define(entry.definition)
            if entry.reference:
                self._switch(entry.reference, is_on=True)

    def servers(self) -> list[McpServer]:
        return list(self._servers.values())

    def tools(self) -> list[Tool | Search]:
        tools: list[Tool | Search] = []
        for key, tool in self._defined.items():
            is_on = key in self._on
            if isinstance(tool, Namespace):
                switched = self._switched_members.get(key, {})
                members = [member for member in tool.tools if switched.get(member.name, is_on)]
                tool = tool.model_copy(update={"tools": members})
                is_on = bool(members)
            if is_on:
                tools.append(tool)
        return tools

    def _define(self, tool: Tool | Search) -> None:
        name = tool.name if isinstance(tool, Function | Custom | Namespace) else None
        key = _key(tool.type, name)
        self._defined[key] = tool
        self._on.add(key)
        self._switched_members.pop(key, None)

    def _switch(self, reference: Chosen, is_on: bool) -> None:
        label = reference.server_label
        if reference.type == "mcp" and label in self._servers:
            self._servers[label] = self._servers[label].switched(reference.name or WHOLE_SERVER, is_on)
        elif reference.namespace and reference.name:
            members = self._switched_members.setdefault(_key("namespace", reference.namespace), {})
            members[reference.name] = is_on
        else:
            key = _key(reference.type, reference.name)
            self._switched_members.pop(key, None)
            if is_on:
                self._on.add(key)
            else:
                self._on.discard(key)


def _key(kind: str, name: str | None) -> str:
    """Functions and custom tools share their names, so that either kind can redefine the other."""
    return f"{'function' if kind == 'custom' else kind} {name or ''}"
