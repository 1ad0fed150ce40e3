"""One session with an MCP server, which any number of tasks can use at once."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from raysponse.core.tasks import detach

if TYPE_CHECKING:
    import httpx2
    from mcp import Client

MAX_RECEIVED_BYTES = 8 << 20  # In one reply, or in all the pages of a listing, after decompression.
KEPT_BYTES = 1 << 20  # Of a reply that is cut off.
GOODBYE_S = 5.0


class ReceiveLimit:
    """Breaks a reply off at the limit. The SDK would read it whole."""

    def __init__(self) -> None:
        self._shared_room = [MAX_RECEIVED_BYTES]  # For all but the results of calls.
        self._cut: list[tuple[Any, bytes]] = []  # The parameters of each call whose result was cut, and its start.
        self.is_passed = False  # By what is no call's result.

    def take_cut_reply(self, name: str, arguments: Any) -> bytes | None:
        """The start of this call's reply, if that passed the limit."""
        for place, (call, start) in enumerate(self._cut):
            if (call.get("name"), call.get("arguments")) == (name, arguments):
                del self._cut[place]
                return start
        return None

    async def watch(self, response: "httpx2.Response") -> None:
        """A response hook. Every way of reading a decoded body goes through `aiter_bytes`."""
        decoded = response.aiter_bytes
        message = from_json(await response.request.aread() or b"{}")
        call = message["params"] if message.get("method") == "tools/call" else None
        room = [MAX_RECEIVED_BYTES] if call else self._shared_room

        async def counted(chunk_size: int | None = None) -> AsyncGenerator[bytes, None]:
            start = bytearray()
            async for chunk in decoded(chunk_size):
                start += chunk[: KEPT_BYTES - len(start)]
                room[0] -= len(chunk)
                if room[0] < 0:
                    if call:
                        self._cut.append((call, bytes(start)))
                    else:
                        self.is_passed = True
                    await response.aclose()
                    raise OverflowError
                yield chunk

        response.aiter_bytes = counted  # type: ignore[method-assign]


class Session:
    """A task of its own holds the connection, since the SDK must close it in the task that opened it."""

    def __init__(self, connect: Callable[[ReceiveLimit], AbstractAsyncContextManager["Client"]]) -> None:
        self.limit = ReceiveLimit()
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._failure: BaseException = ConnectionError()
        self._holder = detach(self._hold(connect(self.limit)))

    @property
    def is_over(self) -> bool:
        return self._holder.done() or self._closing.is_set()

    async def client(self) -> "Client":
        """Waits for the handshake."""
        either: list[asyncio.Future[Any]] = [self._client, self._holder]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._client.done():
            raise self._failure
        return self._client.result()

    def close(self) -> None:
        """The server is told in the background."""
        self._closing.set()
        asyncio.get_running_loop().call_later(GOODBYE_S if self._client.done() else 0, self._holder.cancel)

    async def _hold(self, connection: AbstractAsyncContextManager["Client"]) -> None:
        try:
            async with connection as client:
                self._client.set_result(client)
                await self._closing.wait()
        except Exception as error:
            self._failure = error
