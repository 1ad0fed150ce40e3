"""Loads all that a turn refers to: remote files, stored items, its history, and the tools that the server runs."""

import secrets
from dataclasses import dataclass, replace

from raysponse.core.request.configuration import with_updates
from raysponse.core.request.items import Item
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.attachments import Attachments
from raysponse.service.state.journal import Journal
from raysponse.service.state.persistence import dereference, load_history
from raysponse.service.tools.mcp_client import McpClient
from raysponse.service.tools.mcp_tool import open_mcp_tool
from raysponse.service.tools.server_tool import ServerTool
from raysponse.store.database import Database


@dataclass
class Loader:
    database: Database
    attachments: Attachments
    mcp: McpClient

    async def load(self, turn: Turn, model: ServedModel, history: list[Item] | None = None) -> LoadedTurn:
        """`history` is for a caller that remembers the previous response itself."""
        items = await self.attachments.admit(turn.items, turn.tenant, model.prompter.media_kinds)
        items = await dereference(self.database, turn.tenant, items)
        conversation_end = None
        if history is None:
            history, conversation_end = await load_history(self.database, turn)
        return LoadedTurn(turn, items, secrets.randbits(62), history, conversation_end)

    async def configure(self, loaded: LoadedTurn, journal: Journal) -> tuple[LoadedTurn, list[ServerTool]]:
        """Applies the history's configuration updates, and opens the server tools that the turn then has."""
        loaded = replace(loaded, turn=with_updates(loaded.turn, loaded.all_items))
        opened = [await open_mcp_tool(loaded, self.mcp, journal)]  # A new kind of server tool is added here.
        tools: list[ServerTool] = [tool for tool in opened if tool]
        declared = [namespace for tool in tools for namespace in tool.declare()]
        return replace(loaded, server_tools=declared), tools
