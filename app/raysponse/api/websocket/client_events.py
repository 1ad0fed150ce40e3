"""The events that a client sends over a WebSocket."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field

from raysponse.api.responses.body import ResponsesBody
from raysponse.api.transport import body_limits as limits
from raysponse.core.errors import ApiError
from raysponse.core.request.items import Item, Message
from raysponse.core.wire import JsonDict, Wire, read


class Envelope(Wire):
    type: Literal["response.create", "response.steer"]


class Lane(Wire):
    stream_id: str | None = Field(None, max_length=256)


class CreateEvent(ResponsesBody):
    type: Literal["response.create"]
    stream_id: str | None = None
    generate: bool = True
    stream: bool = True

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        if data.get("background") is True:
            raise ApiError("background: It is not served over WebSocket.", "background", "unsupported_parameter")
        return super().normalize(data)

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        if not self.stream:
            yield "stream"


class SteerEvent(Wire):
    model_config = ConfigDict(extra="forbid")

    type: Literal["response.steer"]
    previous_response_id: str
    input: Any

    def items(self) -> list[Item]:
        items = read(ResponsesBody, {"input": self.input}).input
        if not items or not all(isinstance(item, Message) and item.role == "user" for item in items):
            raise ApiError("input: Steering takes one or more user messages, and nothing else.", "input")
        return items


def read_event(frame: str | bytes) -> JsonDict:
    event = limits.parse(frame.encode() if isinstance(frame, str) else frame, "event")
    if not isinstance(event, dict):
        raise ApiError("The event is not a JSON object.", code="invalid_value")
    return event
