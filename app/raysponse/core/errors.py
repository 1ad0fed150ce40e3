"""Failures that are explained to a person. Their messages may quote a request, so they are never logged."""

from collections.abc import Iterable
from difflib import get_close_matches


class StartupError(Exception):
    """The server can't start as configured. The message is one sentence for the operator."""


class ReplicaLost(Exception):
    """A replica died or fell silent. Its work can go to another."""


class ApiError(Exception):
    """A request fails, and the client gets this as an OpenAI error object."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message, param, code, status)  # All of them, so that it survives pickling.
        self.message, self.param, self.code, self.status = message, param, code, status

    def __str__(self) -> str:
        return self.message

    def wire(self) -> dict[str, str | None]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}


def context_exceeded(prompt_tokens: int, context_tokens: int) -> ApiError:
    message = f"The input is {prompt_tokens} tokens, which leaves no room in a context of {context_tokens}."
    return ApiError(message, "input", "context_length_exceeded")


def server_error(message: str = "The server failed while answering.") -> ApiError:
    return ApiError(message, code="server_error", status=500)


def unavailable(message: str) -> ApiError:
    return ApiError(message, code="server_error", status=503)


def overloaded() -> ApiError:
    return ApiError("The model's queue is full. Try again shortly.", code="rate_limit_exceeded", status=429)


def not_found(kind: str, id: str) -> ApiError:
    return ApiError(f"There is no {kind} {id[:200]!r}.", None, "not_found", 404)


def nearest(word: str, known: Iterable[str]) -> str:
    """A question to end a complaint with, or nothing."""
    close = get_close_matches(word.lower().replace("-", "_"), list(known), n=1, cutoff=0.5)
    return f" Did you mean {close[0]}?" if close else ""
