"""One response on a WebSocket, with the input that steers it. Nothing here waits, so no steer falls between states."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count

from raysponse.api.transport.http import ignored_header
from raysponse.core.errors import ApiError
from raysponse.core.ids import new_id
from raysponse.core.request.items import Item
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict
from raysponse.service.output.encoding import ResponseEncoder, encode_history
from raysponse.service.output.events import (
    CallItem,
    Event,
    Finished,
    ItemAdded,
    Outcome,
    OutputItem,
    ServerItem,
    Started,
)
from raysponse.service.reply.reply import Reply
from raysponse.service.state.persistence import Size
from raysponse.service.state.stored_items import from_stored

MAX_STEERS = 16
ITEM_OVERHEAD_BYTES = 1024  # What the objects of even a one-letter item take.


@dataclass(frozen=True)
class Steer:
    sent: JsonDict
    items: list[Item]
    id: str = field(default_factory=lambda: new_id("steer"))


def steer_failed(sent: JsonDict, code: str | None, message: str, **id: str) -> JsonDict:
    return {
        "type": "response.steer.failed",
        "sequence_number": 0,
        "steer": {"previous_response_id": sent.get("previous_response_id", ""), "input": sent.get("input", ""), **id},
        "error": {"type": "invalid_request_error", "code": code, "message": message},
    }


def in_lane(event: JsonDict, lane: str | None) -> JsonDict:
    return event if lane is None else event | {"stream_id": lane}


class Exchange:
    """A response that its connection remembers, so that it can be steered and continued."""

    def __init__(self, reply: Reply, lane: str | None, input_size: Size, frame_bytes: int) -> None:
        self.id = reply.id
        self.turn = reply.turn
        self.lane = lane
        self.input_size = input_size  # Of its items and its history, as they were loaded.
        self.held_bytes = frame_bytes + input_size.bytes + input_size.items * ITEM_OVERHEAD_BYTES
        self.steers: list[Steer] = []
        self.history: list[Item] | None = None  # With its own output, once it can be continued.
        self._reply: Reply | None = reply
        self._outcome: Outcome | None = None
        self._encoder = ResponseEncoder()
        self._numbers = count()
        self._is_calling = False
        self._required: list[JsonDict] = []

    @property
    def is_running(self) -> bool:
        return self._outcome is None

    @property
    def has_failed(self) -> bool:
        return bool(self._outcome and self._outcome.error)

    def encode(self, events: list[Event]) -> list[JsonDict]:
        assert self._reply
        encoded = []
        for event in events:
            own = self._encoder.encode([event])
            match event:
                case Started():
                    own[0]["headers"] = ignored_header(self._reply.plan.ignored)
                case ItemAdded(CallItem()):
                    self._is_calling = True
                case Finished(outcome):
                    own += self._end(self._reply, outcome)
            encoded += own
        return self.stamp(encoded)

    def steer(self, steer: Steer) -> list[JsonDict]:
        if self.turn.conversation_id:
            raise ApiError("A response in a conversation can't be steered.", code="steering_not_supported")
        if self._outcome and not self._required:
            code = "response_already_completed" if self._outcome.finish == "stop" else "response_not_active"
            raise ApiError("The response has ended. Send the input in a response.create.", code=code)
        if len(self.steers) >= MAX_STEERS:
            raise ApiError(f"{MAX_STEERS} steers already wait for this response.", code="too_many_pending_steers")
        self.steers.append(steer)
        if self._reply and not self._is_calling:  # Half a call is of no use to anyone.
            self._reply.interrupt("steered")
        return self.stamp([_about(steer, "accepted"), *self._pending([steer])])

    def successor(self) -> Turn | None:
        """The turn that follows by itself, still without the steering input."""
        if not self.steers or self._required:
            return None
        return replace(
            self.turn,
            items=[],
            previous_response_id=self.id,
            only_compacts=False,
            only_warms_up=False,
            awaits_warm_up=False,
            arrived=time.monotonic(),
        )

    def take_steers(self) -> list[Steer]:
        """The steers, for a continuation. Later ones come too late for it."""
        if self.is_running:
            return []
        steers = self.steers
        self.steers = []
        self._required = []
        return steers

    def give_back(self, steers: list[Steer], why: str) -> list[JsonDict]:
        return self.stamp(_given_back(steers, why))

    def stamp(self, events: Iterable[JsonDict]) -> list[JsonDict]:
        """Numbers the events anew, since steering adds its own to the reply's."""
        return [in_lane(event | {"sequence_number": next(self._numbers)}, self.lane) for event in events]

    def _end(self, reply: Reply, outcome: Outcome) -> list[JsonDict]:
        self._reply = None
        self._outcome = outcome
        if outcome.error:
            return _given_back(self.take_steers(), outcome.error.message)
        self.history = [*reply.loaded.all_items, *from_stored(encode_history(outcome.output))]
        self._required = list(filter(None, map(_required_input, outcome.output)))
        return self._pending(self.steers)

    def _pending(self, steers: list[Steer]) -> list[JsonDict]:
        waiting = {"reason": "waiting_for_required_input", "required_input": self._required}
        return [_about(steer, "pending") | waiting for steer in steers if self._required]


def _required_input(item: OutputItem) -> JsonDict | None:
    """What the client must send before the model can go on."""
    match item:
        case CallItem(status="completed", kind="function"):
            return {"type": "function_call_output", "call_id": item.call_id, "name": item.name}
        case CallItem(status="completed", kind="custom"):
            return {"type": "custom_tool_call_output", "call_id": item.call_id}
        case CallItem(status="completed", kind="tool_search"):
            return {"type": "tool_search_output", "call_id": item.call_id, "execution": "client"}
        case CallItem(status="completed", kind="builtin"):
            return {"type": f"{item.name}_call_output", "call_id": item.call_id}
        case ServerItem(awaits_client=True):
            return {"type": "mcp_approval_response", "approval_request_id": item.id}
    return None


def _given_back(steers: list[Steer], why: str) -> list[JsonDict]:
    return [steer_failed(steer.sent, "successor_creation_failed", why, id=steer.id) for steer in steers]


def _about(steer: Steer, step: str) -> JsonDict:
    target = steer.sent["previous_response_id"]
    return {"type": f"response.steer.{step}", "steer": {"id": steer.id, "previous_response_id": target}}
