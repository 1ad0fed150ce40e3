"""Runs one response's calls to server tools. They are held back while the model writes, and then made."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from pydantic_core import from_json

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.core.request.output_spec import OutputSpec
from raysponse.core.request.tools import Choice
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict
from raysponse.service.output.builder import ResponseBuilder
from raysponse.service.output.events import CallItem, Event, ItemAdded, ServerItem
from raysponse.service.state.journal import Journal
from raysponse.service.tools.server_tool import ServerTool, ToolCall

MAX_CALLS = 32  # In one response, unless max_tool_calls says otherwise.
MAX_CALLS_AT_ONCE = 8
INTERRUPTED = "The server was lost during this call, which may or may not have taken effect. It was not repeated."
CANCELLED = "The response was cancelled during this call, which may or may not have taken effect."

# Waits for a call, and gives None if the reply is cancelled first.
Wait = Callable[[Callable[[], Awaitable[JsonDict]]], Awaitable[JsonDict | None]]


class ToolRunner:
    def __init__(
        self, tools: Sequence[ServerTool], builder: ResponseBuilder, journal: Journal, max_calls: int | None
    ) -> None:
        self._tools = tools
        self._builder = builder
        self._journal = journal
        self._max_calls = MAX_CALLS if max_calls is None else max_calls
        self._call_count = 0
        self.has_acted = False  # Whether a call was made that may have changed something.
        self.pending = deque((tool, call) for tool in tools for call in tool.approved_calls())
        self._open: ToolCall | None = None
        self._started: deque[asyncio.Future[JsonDict]] = deque()  # Calls whose results are not yet in an item.

    @property
    def has_called(self) -> bool:
        return self._call_count > 0

    @property
    def awaits_client(self) -> bool:
        """Whether the response holds a call or a question that only the client can answer."""
        output = self._builder.output
        return any(
            isinstance(item, CallItem) or (isinstance(item, ServerItem) and item.awaits_client) for item in output
        )

    def announcements(self) -> list[Event]:
        """The events of the items that lead the response. It gives them only once."""
        events: list[Event] = []
        for tool in self._tools:
            for added, done in iter(lambda: tool.announce(self._builder.next_id), None):  # noqa: B023  Used at once.
                events += [ItemAdded(added), self._builder.add(done)]
        return events

    def intercept(self, deltas: Iterable[Delta], spec: OutputSpec) -> Iterator[Delta]:
        """Passes on all but the calls to server tools that `spec` allows."""
        for delta in deltas:
            tool = self._tool_for(delta, spec)
            if tool and isinstance(delta, Open):
                self._open = ToolCall(delta.name)
                self.pending.append((tool, self._open))
            elif not self._open:
                yield delta
            elif isinstance(delta, Append):
                self._open.arguments += delta.text
            elif isinstance(delta, Close):
                self._open.is_complete = delta.complete
                self._open = None

    async def run_pending(self, is_cancelled: Callable[[], bool], wait: Wait) -> AsyncGenerator[list[Event], None]:
        """Calls that run at once still have their items in the model's order."""
        while self.pending:
            was_begun = self._journal.is_replaying
            tool, calls = self._next_group()
            skips = [self._journal.remember("skip", not call.is_complete or is_cancelled()) for call in calls]
            are_started = False
            for place, (call, is_skipped) in enumerate(zip(calls, skips, strict=True)):
                item = tool.begin(call, self._builder.next_id, is_skipped=is_skipped)
                if item.awaits_client:
                    yield [ItemAdded(item), self._builder.add(item)]
                    continue
                yield [ItemAdded(item)]
                if not (are_started or is_skipped):
                    await self._journal.flush()  # A later owner must know that these calls were begun.
                    self._start(tool, calls[place:], skips[place:], was_begun)
                    are_started = True
                result = None if is_skipped else await self._next_result(tool, wait)
                yield [self._builder.add(tool.finish(item, call, result))]
                await self._journal.flush()  # Unlike tokens, a result can't be had again.

    def close(self) -> None:
        """Ends the calls that are under way, and the tools' sessions."""
        for call in self._started:
            call.cancel()
        for tool in self._tools:
            tool.close()

    def next_turn(self, turn: Turn) -> Turn:
        """The turn to plan next. A call that was forced has been made, and once none is left the model must answer."""
        if not self.has_called:
            return turn
        choice = turn.tool_choice
        if isinstance(choice, Choice) and choice.type == "allowed_tools":
            choice = choice.model_copy(update={"mode": "none" if choice.mode == "none" else "auto"})
        elif choice != "none":
            choice = "auto"
        calls_left = max(0, self._max_calls - self._call_count)
        # Any limit brings a grammar with it, so ours shows only when it is reached.
        is_limited = turn.max_tool_calls is not None or not calls_left
        return replace(turn, tool_choice=choice, max_tool_calls=calls_left if is_limited else None)

    def _tool_for(self, delta: Delta, spec: OutputSpec) -> ServerTool | None:
        if not (self._tools and isinstance(delta, Open) and delta.kind == "call"):
            return None
        if all(callee.name != delta.name for callee in spec.callees):
            return None
        return next((tool for tool in self._tools if tool.handles(delta.name)), None)

    def _next_group(self) -> tuple[ServerTool, list[ToolCall]]:
        """Takes the pending calls that are to run at once."""
        tool = self.pending[0][0]
        size = 1
        if self._journal.is_replaying:
            size = self._journal.replay("group") or 1
        elif tool.is_parallel:
            same_tool = takewhile(lambda entry: entry[0] is tool, self.pending)
            size = min(len(list(same_tool)), MAX_CALLS_AT_ONCE)
            if size > 1:
                self._journal.record("group", size)
        return tool, [self.pending.popleft()[1] for _ in range(size)]

    def _start(self, tool: ServerTool, calls: list[ToolCall], skips: list[bool], was_begun: bool) -> None:
        for call, is_skipped in zip(calls, skips, strict=True):
            if not (is_skipped or tool.begin(call, self._builder.next_id, is_skipped=False).awaits_client):
                self._call_count += 1
                self.has_acted |= not tool.is_repeatable
                is_allowed = self._call_count <= self._max_calls
                self._started.append(asyncio.ensure_future(_make(tool, call, is_allowed, was_begun)))

    async def _next_result(self, tool: ServerTool, wait: Wait) -> JsonDict:
        running = self._started[0]
        result: JsonDict | None = self._journal.replay("result")
        if not result:
            await wait(partial(asyncio.shield, running))
            result = running.result() if running.done() else tool.failure(CANCELLED)
            self._journal.record("result", result)
        self._started.popleft().cancel()
        return result


async def _make(tool: ServerTool, call: ToolCall, is_allowed: bool, was_begun: bool) -> JsonDict:
    arguments = _as_object(call.arguments)
    if not is_allowed:
        return tool.failure("The limit on calls in one response was reached.")
    if arguments is None:
        return tool.failure("The arguments are not a JSON object.")
    if was_begun and not tool.is_repeatable:
        return tool.failure(INTERRUPTED)
    return await tool.call(call, arguments)


def _as_object(arguments: str) -> JsonDict | None:
    try:
        value = from_json(arguments or "{}")
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
