"""What a tool that the server runs must provide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from raysponse.core.request.tools import Tool
from raysponse.core.wire import JsonDict
from raysponse.service.output.events import ServerItem
from raysponse.service.tools.citations import Source

CALL_ITEM_TYPES = {"mcp_call"}  # A run that fails after it has logged one of these tells its client not to retry.


@dataclass
class ToolCall:
    name: str  # As the model spells it.
    arguments: str = ""
    is_complete: bool = True
    approval_id: str | None = None


class NextId(Protocol):
    def __call__(self, prefix: str) -> str: ...


class ServerTool(Protocol):
    """One kind of tool, for one turn. `ToolRunner` decides when a call is made, and sees that none is made twice.

    Its items come back as input in later turns. `planning/function_items.py` shows them to the model as calls.
    """

    is_repeatable: bool  # Whether its calls change nothing, so that one which was interrupted may be made again.
    is_parallel: bool  # Whether the calls that the model makes together run at once.

    @property
    def sources(self) -> Sequence[Source]:
        """What its calls have found that an answer may cite."""

    def declare(self) -> list[Tool]:
        """Its functions, as the model is shown them."""

    def handles(self, name: str) -> bool: ...

    def announce(self, next_id: NextId) -> tuple[ServerItem, ServerItem] | None:
        """The next item that leads the response, as it is added and as it is done. None once there are no more."""

    def approved_calls(self) -> list[ToolCall]:
        """The calls of earlier turns that the client has now approved."""

    def begin(self, call: ToolCall, next_id: NextId, *, is_skipped: bool) -> ServerItem:
        """The call's item. If that `awaits_client`, the call is not made."""

    async def call(self, call: ToolCall, arguments: JsonDict) -> JsonDict:
        """Makes the call. The result may be a failure, and is stored as JSON."""

    def failure(self, message: str) -> JsonDict:
        """The result of a call that could not be made."""

    def finish(self, item: ServerItem, call: ToolCall, result: JsonDict | None) -> ServerItem:
        """The item as it is done. A call that was skipped has no result."""

    def close(self) -> None:
        """Ends the connections that it kept open for the response."""
