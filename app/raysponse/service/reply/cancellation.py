"""Interrupting a wait from another task."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio

T = TypeVar("T")
Reason = TypeVar("Reason")


class Cancellation(Generic[Reason]):
    """A cancel scope with a reason, which covers any number of waits, one at a time."""

    def __init__(self) -> None:
        self.reason: Reason | None = None
        self._scope: anyio.CancelScope | None = None
        self._despite: Reason | None = None

    def cancel(self, reason: Reason) -> None:
        self.reason = self.reason or reason
        if self._scope and reason != self._despite:
            self._scope.cancel()

    async def wait_for(self, work: Callable[[], Awaitable[T]], despite: Reason | None = None) -> T | None:
        """The work's result, or None once this is cancelled for another reason than `despite`."""
        if self.reason and self.reason != despite:
            return None
        self._despite = despite
        with anyio.CancelScope() as self._scope:
            return await work()
        return None
