"""GET /v1/models."""

import asyncio
from collections.abc import Collection
from dataclasses import asdict
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from raysponse.api.transport.http import json_reply, service_of
from raysponse.api.transport.protocols import Anthropic, protocol_of
from raysponse.core.wire import JsonDict
from raysponse.service.models.embedder import ServedEncoder
from raysponse.service.models.served_model import ServedModel
from raysponse.service.models.status import PendingModel

router = APIRouter()

CODEX_INSTRUCTIONS = (
    "You are a coding agent in the user's workspace. Read the code and run commands with the tools, and edit files "
    "with apply_patch. Keep going until the task is done, check your work, and then say briefly what you changed."
)
CODEX_EFFORTS = {"none": "No thinking", "low": "Brief thinking", "medium": "More thinking", "high": "Long thinking"}


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    service = service_of(request)
    models = list(service.models.values())
    await asyncio.gather(*(model.probe() for model in models))  # For their status, and their real context.
    protocol = protocol_of(request.scope)
    if isinstance(protocol, Anthropic):
        return json_reply(_anthropic_page(models), headers=protocol.headers())
    catalog = [_codex_entry(model, priority) for priority, model in enumerate(models, 1)]
    cards = [*map(_card, models), *map(_card, service.pending.values())]
    cards += await asyncio.gather(*map(_encoder_card, service.encoders.served.values()))
    return json_reply({"object": "list", "data": cards, "models": catalog})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    service = service_of(request)
    if name in service.encoders.served:
        return json_reply(await _encoder_card(service.encoders.served[name]))
    model = service.find_model(name)
    if isinstance(model, ServedModel):
        await model.probe()
    protocol = protocol_of(request.scope)
    card = _anthropic_card(name, service.model(name)) if isinstance(protocol, Anthropic) else _card(model)
    return json_reply(card, headers=protocol.headers())


def _card(model: ServedModel | PendingModel) -> JsonDict:
    card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "raysponse"}
    context_tokens = model.listed_context_tokens if isinstance(model, ServedModel) else None
    modalities = ["text", *model.prompter.media_kinds] if isinstance(model, ServedModel) else None
    return card | {"max_model_len": context_tokens, "input_modalities": modalities, "status": asdict(model.status)}


async def _encoder_card(model: ServedEncoder) -> JsonDict:
    """Its context is known once it has been used."""
    await model.probe()
    context_tokens = model.client.info.context_tokens if model.client.info else None
    card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "raysponse"}
    return card | {"max_model_len": context_tokens, "status": asdict(model.status), "task": model.task}


def _anthropic_page(served: Collection[ServedModel]) -> JsonDict:
    """With aliases, since Claude Code offers only the models whose names begin with claude or anthropic."""
    models = {model.name: model for model in served}
    models |= {alias: model for model in served for alias in model.aliases if "*" not in alias}
    cards = [_anthropic_card(name, model) for name, model in models.items()]
    return {
        "data": cards,
        "has_more": False,
        "first_id": next(iter(models), None),
        "last_id": next(reversed(models), None),
    }


def _anthropic_card(name: str, model: ServedModel) -> JsonDict:
    return {
        "id": name,
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model.listed_context_tokens,
        "max_tokens": model.listed_context_tokens,
    }


def _codex_entry(model: ServedModel, priority: int) -> JsonDict:
    """Only with this does Codex send apply_patch, and learn when to compact."""
    efforts = CODEX_EFFORTS if model.format.family.reasoning else {}
    return {
        "slug": model.name,
        "display_name": model.name,
        "description": "Served by Raysponse",
        "supported_reasoning_levels": [{"effort": effort, "description": text} for effort, text in efforts.items()],
        "shell_type": "unified_exec",
        "visibility": "list",
        "supported_in_api": True,
        "priority": priority,
        "support_verbosity": False,
        "apply_patch_tool_type": "freeform",
        "truncation_policy": {"mode": "tokens", "limit": min(10_000, model.listed_context_tokens // 8)},
        "input_modalities": ["text", "image"] if "image" in model.prompter.media_kinds else ["text"],
        "context_window": model.listed_context_tokens,
        "experimental_supported_tools": [],
        "base_instructions": CODEX_INSTRUCTIONS,
    }
