"""Limits on what a request expands to. A body's own limits can't see these: a few bytes may stand for very many."""

from raysponse.core.errors import ApiError

MIB = 1 << 20

MAX_REFERENCED_BYTES = 8 * MIB  # Of the items that one request's references stand for, each time that they occur.
MAX_HISTORY_BYTES = 128 * MIB  # Of a conversation or a chain of responses, as it is stored.
MAX_HISTORY_ITEMS = 100_000
MAX_PAGE_BYTES = 8 * MIB  # Of a list's items, unless its first alone is larger.
MAX_CHOICES_BYTES = 128 * MIB  # Of the media and the grammars of all of a request's choices.
MAX_SOCKET_BYTES = 64 * MIB  # That one WebSocket is sent in its life.
MAX_OPEN_SOCKET_BYTES = 32 * MIB  # Of a WebSocket's requests that are running or waiting.
MAX_REMEMBERED_BYTES = 64 * MIB  # Of the responses that a WebSocket remembers, with their histories.

# Text is tokenized only if an estimate puts it below these. They are in contexts.
MAX_CONTEXTS_TO_ANSWER = 2
MAX_CONTEXTS_TO_COUNT = 32
MAX_CONTEXTS_TO_COMPACT = 16
MAX_TOKENS_TO_COUNT = 500_000  # Unless the model's context is longer.
MAX_CHARACTERS_PER_TOKEN = 16  # On average. No estimate is lower than this allows.

MAX_UNFINISHED_RUNS = 2048  # Of one tenant, at one ingress.
MAX_WAITING_TURNS = 256  # Of one tenant, for conversations that other turns hold.


def check_bytes(size: int, limit: int, param: str, what: str) -> None:
    if size > limit:
        message = f"{param}: {what} {size / MIB:.1f} MiB, and the limit is {limit // MIB} MiB."
        raise ApiError(message, param, "limit_exceeded")
