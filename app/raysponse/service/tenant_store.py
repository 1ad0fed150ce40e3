"""One tenant's view of what is stored. Another tenant's ids don't exist in it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.paging import Page, PageQuery
from raysponse.core.request.items import Item
from raysponse.core.wire import JsonDict
from raysponse.service.planning.attachments import Attachments
from raysponse.service.runs.runs import Runs
from raysponse.service.state.persistence import ItemStore
from raysponse.service.state.stored_items import as_listed
from raysponse.store import conversations, responses, runs
from raysponse.store.database import Database


@dataclass(frozen=True)
class TenantStore:
    database: Database
    runs: Runs
    attachments: Attachments
    item_store: ItemStore
    tenant: str
    includes: Collection[str] = ()  # What the items of searches list.

    async def response(self, id: str) -> JsonDict:
        response = await self.database.read(responses.get, self.tenant, id)
        return response | {"output": [as_listed(item, self.includes) for item in response["output"]]}

    async def input_items(self, id: str, wanted: PageQuery) -> Page:
        return self._listed(await self.database.read(responses.input_page, self.tenant, id, wanted))

    async def cancel(self, id: str) -> JsonDict:
        if not (await self.response(id))["background"]:
            raise ApiError("Only a background response can be cancelled.", "response_id", "invalid_value")
        await self.runs.cancel(self.tenant, id)
        return await self.response(id)

    async def delete_response(self, id: str) -> None:
        async def remove(db: AsyncConnection) -> None:
            had_run = await runs.remove(db, self.tenant, id)
            try:
                await responses.remove(db, self.tenant, id)
            except ApiError:
                if not had_run:  # An unstored response has only its run, which is kept for a retry.
                    raise

        await self.database.write(remove)

    async def create_conversation(self, metadata: JsonDict, items: list[Item]) -> JsonDict:
        return await self.database.write(conversations.create, self.tenant, metadata, await self._stored(items))

    async def conversation(self, id: str) -> JsonDict:
        return await self.database.read(conversations.get, self.tenant, id)

    async def set_metadata(self, id: str, metadata: JsonDict) -> JsonDict:
        return await self.database.write(conversations.set_metadata, self.tenant, id, metadata)

    async def delete_conversation(self, id: str) -> None:
        await self.database.write(conversations.remove, self.tenant, id)

    async def add_items(self, id: str, items: list[Item]) -> Page:
        return self._listed(Page(await self.item_store.append(self.tenant, id, await self._stored(items))))

    async def items(self, id: str, wanted: PageQuery) -> Page:
        return self._listed(await self.database.read(conversations.page, self.tenant, id, wanted))

    async def item(self, id: str, item_id: str) -> JsonDict:
        return as_listed(await self.database.read(conversations.item, self.tenant, id, item_id), self.includes)

    async def delete_item(self, id: str, item_id: str) -> JsonDict:
        return await self.database.write(conversations.remove_item, self.tenant, id, item_id)

    async def _stored(self, items: list[Item]) -> list[JsonDict]:
        admitted = await self.attachments.admit(items, self.tenant)
        return await self.item_store.as_stored(self.tenant, admitted)

    def _listed(self, page: Page) -> Page:
        return replace(page, items=[as_listed(item, self.includes) for item in page.items])
