"""Lists that are read a page at a time."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from raysponse.core.wire import JsonDict


class PageQuery(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


@dataclass(frozen=True)
class Page:
    items: list[JsonDict]
    has_more: bool = False

    def wire(self) -> JsonDict:
        first, last = (self.items[0]["id"], self.items[-1]["id"]) if self.items else (None, None)
        return {"object": "list", "data": self.items, "first_id": first, "last_id": last, "has_more": self.has_more}
