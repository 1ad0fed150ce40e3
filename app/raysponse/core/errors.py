"""Failures that are explained to a person. Their messages may quote a request, so they are never logged."""

from collections.abc import Iterable
from difflib import get_close_matches


class StartupError(Exception):
    """The server can't start as configured. The message is one sentence for the operator."""


class TransientStartupError(StartupError):
    """The hub, a bucket or the store doesn't answer. A replica tries again, where any other failure ends its start."""


class ReplicaLost(Exception):
    """A replica died or fell silent. Its work can go to another."""


class ApiError(Exception):
    """A request fails. Each protocol puts this into its own envelope."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
        should_retry: bool = True,
    ) -> None:
        """Without `should_retry`, the client is told not to, whatever the status."""
        super().__init__(message, param, code, status, should_retry)  # All of them, so that it survives pickling.
        self.message = message
        self.param = param
        self.code = code
        self.status = status
        self.should_retry = should_retry

    def __str__(self) -> str:
        return self.message

    def wire(self) -> dict[str, str | None]:
        """OpenAI's error object."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}


def context_exceeded(
    prompt_tokens: int, context_tokens: int, *, is_estimate: bool = False, param: str = "input"
) -> ApiError:
    """Gateways and agents recognize an overflow by OpenAI's first sentence. `param` is the field to shorten."""
    count = f"about {prompt_tokens}" if is_estimate else prompt_tokens
    message = (
        f"This model's maximum context length is {context_tokens} tokens. However, your request has {count} input"
        f" tokens, which leaves no room to answer. Please reduce the length of the {param}."
    )
    return ApiError(message, param, "context_length_exceeded")


def server_error(message: str = "The server failed while answering.", *, should_retry: bool = True) -> ApiError:
    return ApiError(message, code="server_error", status=500, should_retry=should_retry)


def unavailable(message: str, *, should_retry: bool = True) -> ApiError:
    return ApiError(message, code="server_error", status=503, should_retry=should_retry)


def stopping() -> ApiError:
    return unavailable("The server is stopping. Try again shortly.")


def overloaded() -> ApiError:
    return ApiError("The model's queue is full. Try again shortly.", code="rate_limit_exceeded", status=429)


def not_found(kind: str, id: str) -> ApiError:
    return ApiError(f"There is no {kind} {id[:200]!r}.", None, "not_found", 404)


def nearest(word: str, known: Iterable[str]) -> str:
    """A question to end a complaint with, or nothing."""
    close = get_close_matches(word.lower().replace("-", "_"), list(known), n=1, cutoff=0.5)
    return f" Did you mean {close[0]}?" if close else ""
