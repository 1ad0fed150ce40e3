"""Where protocols differ outside their routes: how a key is sent, and how an error is written."""

import re
from abc import ABC, abstractmethod
from functools import cached_property

from starlette.datastructures import Headers
from starlette.types import Scope

from raysponse.api.transport.paths import route_path
from raysponse.core.errors import ApiError
from raysponse.core.ids import new_id
from raysponse.core.wire import JsonDict

ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
NO_THREAD = "thread_not_found"  # On this code, Anthropic's SDK sends the whole conversation again.
# The words of `context_exceeded`. An error crosses processes and the store as its message alone.
OVERFLOW = re.compile(r"maximum context length is (?P<context>\d+) tokens\. However, \D+(?P<prompt>\d+) input")


class Protocol(ABC):
    """One request's protocol. Middleware needs it before any route is chosen."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def api_keys(self) -> list[str]:
        """The API keys that the request presents. The first that is known counts."""
        scheme, _, key = Headers(scope=self._scope).get("authorization", "").partition(" ")
        return [key.strip()] if scheme.lower() == "bearer" else []

    def headers(self) -> dict[str, str]:
        """Of every reply."""
        return {}

    def status(self, error: ApiError) -> int:
        return error.status

    @abstractmethod
    def envelope(self, error: ApiError) -> JsonDict: ...


class OpenAI(Protocol):
    def envelope(self, error: ApiError) -> JsonDict:
        return {"error": error.wire()}


class Anthropic(Protocol):
    @cached_property
    def request_id(self) -> str:
        """Serve's proxy gives each request one, under which it is logged."""
        return Headers(scope=self._scope).get("x-request-id") or new_id("req")

    def api_keys(self) -> list[str]:
        # Its clients send both headers if the environment has a second key.
        return [*super().api_keys(), *Headers(scope=self._scope).getlist("x-api-key")[:1]]

    def headers(self) -> dict[str, str]:
        return {"request-id": self.request_id}

    def status(self, error: ApiError) -> int:
        return 529 if error.status == 503 else error.status

    def envelope(self, error: ApiError) -> JsonDict:
        status = self.status(error)
        kind = ANTHROPIC_ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        message = error.message
        overflow = OVERFLOW.search(message) if error.code == "context_length_exceeded" else None
        if overflow:  # Claude Code compacts and retries on exactly these words. An answer needs one token.
            message = f"prompt is too long: {overflow['prompt']} tokens > {int(overflow['context']) - 1} maximum"
            if error.param not in ("input", "messages"):
                message += f". Reduce the length of {error.param}."
        described: JsonDict = {"type": kind, "message": message}
        if error.code == NO_THREAD:
            described["details"] = {"error_code": NO_THREAD}
        return {"type": "error", "error": described, "request_id": self.request_id}


def protocol_of(scope: Scope) -> Protocol:
    """Both protocols have /v1/models, so there a header tells them apart. /v1/v1 comes of a wrong base URL."""
    path = route_path(scope)
    is_shared = path.startswith("/v1/models") and "anthropic-version" in Headers(scope=scope)
    if is_shared or path.startswith(("/v1/messages", "/v1/v1/messages")):
        return Anthropic(scope)
    return OpenAI(scope)
