"""What is said about one route."""

from dataclasses import dataclass

from pydantic import BaseModel

from raysponse.api.openapi.replies import ErrorReply
from raysponse.core.wire import JsonDict


@dataclass(frozen=True)
class Operation:
    """Routes read their own bodies and queries, and write their own replies, so FastAPI sees none of this."""

    summary: str
    description: str
    reply: type[BaseModel] | None  # None for a file's bytes.
    body: type[BaseModel] | None = None
    example: JsonDict | None = None  # Of the body. It is short, and gets a 200 once any id in it is a real one.
    query: type[BaseModel] | None = None
    error: type[BaseModel] = ErrorReply
    streams: bool = False  # With `stream: true`.
    is_upload: bool = False  # The body is a form, with a part named file.
