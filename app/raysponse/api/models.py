"""GET /v1/models."""

import asyncio

from fastapi import APIRouter, Request, Response

from raysponse.api.transport.http import json_reply, service_of
from raysponse.core.wire import JsonDict
from raysponse.service.models.served_model import ServedModel

router = APIRouter()

CODEX_INSTRUCTIONS = (
    "You are a coding agent in the user's workspace. Read the code and run commands with the tools, and edit files "
    "with apply_patch. Keep going until the task is done, check your work, and then say briefly what you changed."
)
CODEX_EFFORTS = {"none": "No thinking", "low": "Brief thinking", "medium": "More thinking", "high": "Long thinking"}


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    models = service_of(request).models.values()
    await asyncio.gather(*(model.probe() for model in models))  # For the context that their replicas really have.
    catalog = [_codex_entry(model, priority) for priority, model in enumerate(models, 1)]
    return json_reply({"object": "list", "data": [_card(model) for model in models], "models": catalog})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    model = service_of(request).model(name)
    await model.probe()
    return json_reply(_card(model))


def _card(model: ServedModel) -> JsonDict:
    card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "raysponse"}
    return card | {"max_model_len": model.context_tokens}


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
        "truncation_policy": {"mode": "tokens", "limit": min(10_000, model.context_tokens // 8)},
        "input_modalities": ["text", "image"] if "image" in model.prompter.media_kinds else ["text"],
        "context_window": model.context_tokens,
        "experimental_supported_tools": [],
        "base_instructions": CODEX_INSTRUCTIONS,
    }
