"""A run's request as JSON, from which another ingress can plan it again."""

from dataclasses import replace

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from raysponse.core.request.mcp import McpServer
from raysponse.core.request.settings import Settings
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.core.wire import JsonDict
from raysponse.service.output.events import Started
from raysponse.service.reply.reply import Resumed
from raysponse.service.state.stored_items import from_stored

TURN = TypeAdapter(Turn)
STARTED = TypeAdapter(Started)


def is_history_held(turn: Turn) -> bool:
    """Whether the turn's stored response holds its history. Any other may be deleted or edited while a run goes on."""
    return turn.store and bool(turn.previous_response_id)


def dump_request(loaded: LoadedTurn, stored_input: list[JsonDict], started: Started) -> str:
    turn = replace(loaded.turn, model=started.request["model"])
    apart = {"items", "settings", "servers", "arrived"}
    settings = turn.settings.model_dump(mode="json", include=set(Settings.model_fields), exclude_unset=True)
    request = {
        "turn": TURN.dump_python(turn, mode="json", exclude=apart, exclude_none=True, by_alias=True),
        "settings": settings,
        "servers": [_with_secrets(server) for server in turn.servers],
        "items": stored_input,
        "history": [] if is_history_held(turn) else [item.wire() for item in loaded.history],
        "conversation_end": loaded.conversation_end,
        "seed": loaded.seed,
        "started": started,
    }
    return to_json(request).decode()


def load_request(text: str) -> Resumed:
    request = from_json(text)
    items = from_stored(request["items"])
    turn = TURN.validate_python(
        request["turn"] | {"items": items, "settings": request["settings"], "servers": request["servers"]}
    )
    loaded = LoadedTurn(turn, items, request["seed"], from_stored(request["history"]), request["conversation_end"])
    return Resumed(loaded, STARTED.validate_python(request["started"]))


def _with_secrets(server: McpServer) -> JsonDict:
    secrets = {"server_url": str(server.server_url), "headers": server.headers, "authorization": server.authorization}
    return server.wire() | secrets
