"""Loads all that a turn refers to: remote files, stored items, its history, and the tools that the server runs."""

import secrets
from dataclasses import dataclass, replace

from raysponse.core.request.configuration import with_updates
from raysponse.core.request.items import Item
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.attachments import Attachments
from raysponse.service.planning.plan import Planner
from raysponse.service.planning.tool_images import with_tool_images
from raysponse.service.state.journal import Journal
from raysponse.service.state.persistence import ItemStore
from raysponse.service.tools.mcp_client import McpClient
from raysponse.service.tools.mcp_tool import open_mcp_tool
from raysponse.service.tools.search_tools import SearchTools
from raysponse.service.tools.server_tool import ServerTool


@dataclass
class Loader:
    item_store: ItemStore
    planner: Planner
    attachments: Attachments
    mcp: McpClient
    searches: SearchTools

    async def load(self, turn: Turn, model: ServedModel, history: list[Item] | None = None) -> LoadedTurn:
        """`history` is for a caller that remembers the previous response itself."""
        items = await self.attachments.admit(turn.items, turn.tenant, model.prompter.media_kinds)
        items = await self.item_store.dereference(turn.tenant, items)
        conversation_end = None
        if history is None:
            history, conversation_end = await self.item_store.history(turn)
        loaded = LoadedTurn(turn, items, secrets.randbits(62), history, conversation_end)
        if history:
            loaded = await self.planner.prune(loaded, model)
        return await with_tool_images(loaded, model, self.attachments)

    async def reload_history(self, loaded: LoadedTurn, model: ServedModel, response_id: str) -> LoadedTurn:
        """For a run that is resumed, from its unfinished response."""
        history = await self.item_store.held_history(loaded.turn.tenant, response_id, len(loaded.items))
        return await self.planner.prune(replace(loaded, history=history), model)

    async def configure(
        self, loaded: LoadedTurn, model: ServedModel, journal: Journal
    ) -> tuple[LoadedTurn, list[ServerTool]]:
        """Applies the history's configuration updates, and opens the server tools that the turn then has."""
        if loaded.turn.compared_response_id:
            outline = await self.item_store.prompt_outline(loaded.turn.tenant, loaded.turn.compared_response_id)
            loaded = replace(loaded, compared_outline=outline)
        turn = with_updates(loaded.turn, loaded.all_items)
        loaded = replace(loaded, turn=self.searches.narrow(turn, journal))
        tools = await self.searches.open(loaded, model.context_tokens, journal)
        mcp_tool = await open_mcp_tool(loaded, self.mcp, journal)
        if mcp_tool:
            tools.append(mcp_tool)
        declared = [declaration for tool in tools for declaration in tool.declare()]
        return replace(loaded, server_tools=declared), tools
