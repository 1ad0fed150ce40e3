"""The response being built. It alone assigns ids and sequence numbers, so a stream always agrees with its end."""

import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Literal

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.core.errors import ApiError
from raysponse.core.ids import new_id
from raysponse.core.job import Finish
from raysponse.core.request.items import Compaction
from raysponse.core.wire import JsonDict
from raysponse.service.output.writers import ItemWriter, Writers

Event = JsonDict
Cut = Literal["cancelled", "steered"]


def is_last(event: Event) -> bool:
    return event["type"] in ("response.completed", "response.incomplete", "response.failed")


@dataclass
class Usage:
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def wire(self) -> JsonDict:
        return {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.input_tokens + self.output_tokens,
        }


class ResponseBuilder:
    def __init__(self, echo: JsonDict, writers: Writers) -> None:
        self.output: list[JsonDict] = []
        self.usages: list[Usage] = []  # One for each time that the model ran.
        self.id = new_id("resp")
        self.outcome = "abandoned"  # Until it ends.
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), **echo}
        self._count = 0
        self._writers = writers
        self._writer: ItemWriter | None = None

    @property
    def usage(self) -> Usage:
        return sum(self.usages, Usage())

    def begin(self) -> list[Event]:
        return [self._event("created", response=self._response("in_progress")), *self.still_working()]

    def still_working(self) -> list[Event]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def apply(self, deltas: Iterable[Delta]) -> list[Event]:
        return [event for delta in deltas for event in self._apply(delta)]

    def compacted(self, compaction: Compaction) -> list[Event]:
        """It appears only once it is whole: a client may drop all that precedes it."""
        item = {"id": new_id("cmp"), **compaction.wire()}
        return self.open_item(item, {"type": "compaction.compacting"}) + self.close_item(item)

    def open_item(self, item: JsonDict, *inside: JsonDict) -> list[Event]:
        """For an item that the model doesn't write."""
        return [self._item_event("added", item), *self._inside(item["id"], inside)]

    def close_item(self, item: JsonDict, *inside: JsonDict) -> list[Event]:
        events = [*self._inside(item["id"], inside), self._item_event("done", item)]
        self.output.append(item)
        return events

    def end(self, finish: Finish, cut: Cut | None = None) -> list[Event]:
        if finish == "length" and cut == "cancelled":
            return [self._last("incomplete", status="cancelled")]  # No event type is named after this status.
        if finish == "length":
            return [self._last("incomplete", incomplete_details={"reason": cut or "max_output_tokens"})]
        return [self._last("completed", completed_at=int(time.time()))]

    def fail(self, error: ApiError) -> list[Event]:
        events = self._apply(Close(complete=False)) if self._writer else []
        events.append(error.wire() | {"type": "error", "sequence_number": self._number()})
        return [*events, self._last("failed", error={"code": "server_error", "message": error.message})]

    def fail_instead(self, error: ApiError) -> list[Event]:
        """In place of the last event, which was not sent."""
        self._count -= 1
        return self.fail(error)

    def _number(self) -> int:
        self._count += 1
        return self._count - 1

    def _apply(self, delta: Delta) -> list[Event]:
        if isinstance(delta, Open):
            self._writer = self._writers.open(delta)
            return self.open_item(self._writer.item("in_progress"), *self._writer.open())
        assert self._writer
        if isinstance(delta, Append):
            return self._inside(self._writer.id, self._writer.append(delta.text))
        writer, self._writer = self._writer, None
        closing = writer.close()
        return self.close_item(writer.item("completed" if delta.complete else "incomplete"), *closing)

    def _inside(self, item_id: str, events: Iterable[JsonDict]) -> list[Event]:
        place = {"item_id": item_id, "output_index": len(self.output)}
        return [self._event(event.pop("type"), **place, **event) for event in events]

    def _item_event(self, step: str, item: JsonDict) -> Event:
        return self._event(f"output_item.{step}", output_index=len(self.output), item=item)

    def _last(self, status: str, /, **fields: object) -> Event:
        self.outcome = str(fields.get("status", status))
        return self._event(status, response=self._response(status) | {"usage": self.usage.wire(), **fields})

    def _response(self, status: str) -> JsonDict:
        unknown_yet = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": list(self.output), **unknown_yet}

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": f"response.{kind}", "sequence_number": self._number(), **fields}
