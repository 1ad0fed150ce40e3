"""What a batch needs of the routes that its lines name. Their bodies and replies are the API's to know."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from raysponse.service.output.events import Usage


@dataclass(frozen=True)
class LineRequest:
    tenant: str
    endpoint: str
    body: bytes
    key: str  # The same in every attempt at this line.


@dataclass(frozen=True)
class LineReply:
    body: Any
    usage: Usage = field(default_factory=Usage)
    ignored: str = ""  # As in the header x-raysponse-ignored.


class Endpoints(Protocol):
    def parse(self, line: bytes) -> Any:
        """JSON, within the limits of a request's body. Otherwise it raises an ApiError."""

    async def answer(self, request: LineRequest) -> LineReply:
        """It raises the ApiError that the route would."""
