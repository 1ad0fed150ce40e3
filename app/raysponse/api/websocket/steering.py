"""One response on a WebSocket, with the input that steers it. Nothing here waits, so no steer falls between states."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count

from raysponse.api.transport.http import ignored_header
from raysponse.core.errors import ApiError, server_error
from raysponse.core.ids import new_id
from raysponse.core.request.items import Item
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict
from raysponse.service.output.builder import Event, is_last
from raysponse.service.planning.plan import Plan
from raysponse.service.reply import Reply
from raysponse.service.state.persistence import from_stored

MAX_STEERS = 16
# For each call that the client answers, the type of its result and the fields that identify it.
RESULTS = {
    "function_call": ("function_call_output", ("call_id", "name")),
    "custom_tool_call": ("custom_tool_call_output", ("call_id",)),
    "tool_search_call": ("tool_search_output", ("call_id", "execution")),
}


@dataclass(frozen=True)
class Steer:
    sent: JsonDict
    items: list[Item]
    id: str = field(default_factory=lambda: new_id("steer"))


def steer_failed(sent: JsonDict, code: str | None, message: str, **id: str) -> Event:
    return {
        "type": "response.steer.failed",
        "sequence_number": 0,
        "steer": {"previous_response_id": sent.get("previous_response_id", ""), "input": sent.get("input", ""), **id},
        "error": {"type": "invalid_request_error", "code": code, "message": message},
    }


def in_lane(event: Event, lane: str | None) -> Event:
    return event if lane is None else event | {"stream_id": lane}


class Exchange:
    def __init__(self, plan: Plan, lane: str | None, reply: Reply | None = None) -> None:
        self.turn, self.lane = plan.turn, lane
        self.steers: list[Steer] = []
        self.history: list[Item] | None = None  # With its own output, once it can be continued.
        self._reply, self._ignored, self._numbers = reply, plan.ignored, count()
        self._status = "in_progress"
        self._is_calling = False
        self._required: list[JsonDict] = []

    @property
    def is_running(self) -> bool:
        return self._status == "in_progress"

    def relay(self, events: list[Event]) -> list[Event]:
        """The reply's events, as the socket sends them."""
        self._is_calling |= any(event.get("item", {}).get("type") in RESULTS for event in events)
        after = self._end(events[-1]["response"]) if is_last(events[-1]) else []
        return self.stamp([*map(self._respell, events), *after])

    def steer(self, steer: Steer) -> list[Event]:
        if self.turn.conversation_id:
            raise ApiError("A response in a conversation can't be steered.", code="steering_not_supported")
        if not self._reply and not self._required:
            code = "response_already_completed" if self._status == "completed" else "response_not_active"
            raise ApiError("The response has ended. Send the input in a response.create.", code=code)
        if len(self.steers) >= MAX_STEERS:
            raise ApiError(f"{MAX_STEERS} steers already wait for this response.", code="too_many_pending_steers")
        self.steers.append(steer)
        if self._reply and not self._is_calling:  # Half a call is of no use to anyone.
            self._reply.cut("steered")
        return self.stamp([_about(steer, "accepted"), *self._pending([steer])])

    def successor(self, id: str) -> Turn | None:
        """The turn that follows by itself, still without the steering input."""
        if not self.steers or self._required:
            return None
        anew: JsonDict = {"only_compacts": False, "arrived": time.monotonic()}
        return replace(self.turn, items=[], previous_response_id=id, history=self.history, **anew)

    def hand_over(self) -> list[Steer]:
        """The steers, to a continuation. Later ones come too late for it."""
        if self.is_running:
            return []
        steers, self.steers, self._required = self.steers, [], []
        return steers

    def give_back(self, steers: list[Steer], why: str) -> list[Event]:
        return self.stamp(steer_failed(one.sent, "successor_creation_failed", why, id=one.id) for one in steers)

    def stamp(self, events: Iterable[Event]) -> list[Event]:
        """Numbered anew, since steering adds events to the reply's."""
        return [in_lane(event | {"sequence_number": next(self._numbers)}, self.lane) for event in events]

    def _respell(self, event: Event) -> Event:
        if event["type"] == "response.created":
            return event | {"headers": ignored_header(self._ignored)}
        if event["type"] == "error":
            return {"type": "error", "error": server_error(event["message"]).wire() | {"code": event["code"]}}
        return event

    def _end(self, response: JsonDict) -> list[Event]:
        self._reply, self._status = None, response["status"]
        if error := response["error"]:
            code = "successor_creation_failed"
            return [steer_failed(one.sent, code, error["message"], id=one.id) for one in self.hand_over()]
        self.history = [*self.turn.all_items, *from_stored(response["output"])]
        for item in response["output"]:
            if item["type"] in RESULTS and item["status"] == "completed":
                kind, names = RESULTS[item["type"]]
                self._required.append({"type": kind} | {name: item[name] for name in names})
            elif item["type"] == "mcp_approval_request":
                self._required.append({"type": "mcp_approval_response", "approval_request_id": item["id"]})
        return self._pending(self.steers)

    def _pending(self, steers: list[Steer]) -> list[Event]:
        waiting = {"reason": "waiting_for_required_input", "required_input": self._required}
        return [_about(steer, "pending") | waiting for steer in steers if self._required]


def _about(steer: Steer, step: str) -> Event:
    target = steer.sent["previous_response_id"]
    return {"type": f"response.steer.{step}", "steer": {"id": steer.id, "previous_response_id": target}}
