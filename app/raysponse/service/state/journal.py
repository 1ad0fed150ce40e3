"""What a reply can't work out a second time: its plans, its jobs, its tokens and its tools' results."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.service.output.events import Finished
from raysponse.store.database import Database

T = TypeVar("T")
Write = Callable[[AsyncConnection], Awaitable[None]]


class Journal:
    """The journal of a reply that ends with its request, which keeps nothing.

    A run's journal is stored. Its next owner runs the reply again from the start, and is given each recorded value in
    turn until none is left. So a reply must record a value before it emits an event that depends on it.
    """

    is_durable = False

    @property
    def next_kind(self) -> str | None:
        """Of the next recorded value, if one is left."""
        return None

    @property
    def is_replaying(self) -> bool:
        return self.next_kind is not None

    def replay(self, kind: str) -> Any:
        """The next recorded value if it is of this kind, and otherwise None."""
        return None

    def record(self, kind: str, value: Any) -> None:
        """`value` is JSON, and not None."""

    def remember(self, kind: str, value: T) -> T:
        """The value that an earlier owner had here, or else this one."""
        earlier: T | None = self.replay(kind)
        if earlier is not None:
            return earlier
        self.record(kind, value)
        return value

    async def flush(self) -> None:
        """Returns once all that the reply has emitted is in the store."""

    async def commit(self, database: Database, finished: Finished, write: Write | None) -> None:
        """Ends the reply, in one transaction with `write`."""
        if write:
            await database.write(write)
