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

    def cancel(self, reason: Reason) -> None:
        self.reason = self.reason or reason
        if self._scope:
            self._scope.cancel()

    async def wait_for(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """The work's result, or None once this is cancelled."""
        if self.reason:
            return None
        with anyio.CancelScope() as self._scope:
            return await work()
        return None
