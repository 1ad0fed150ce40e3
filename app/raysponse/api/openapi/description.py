"""Builds the OpenAPI description from the application's routes and what `operations` says about them."""

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from raysponse.api.openapi.operation import Operation
from raysponse.api.openapi.operations import SECTIONS
from raysponse.core.wire import JsonDict

References = dict[type[BaseModel], JsonDict]

INTRODUCTION = (
    "The OpenAI Responses API for open-weight models. Open a route and press **Execute** to try it. "
    "If the server has keys, press **Authorize** first.\n\n"
    "Where `model` is left out, the first served model answers. A field that has no effect is named in the reply's "
    "`x-raysponse-ignored` header."
)
PARAMETERS = {
    "id": "The id that it got when it was created.",
    "item_id": "The item's id.",
    "file_id": "The file's id.",
    "batch_id": "The file batch's id.",
    "name": "A model's name or alias.",
    "model": "A model's name. The default is the first model.",
    "after": "Lists what follows this id.",
    "before": "Lists what comes before this id.",
    "limit": "The most entries in a page.",
    "order": "`desc` lists the newest first.",
    "filter": "Lists only the files with this status.",
    "purpose": "Lists only the files with this purpose.",
    "stream": "Sends a background response's events.",
    "starting_after": "With `stream`, the `sequence_number` of the last event that you have.",
    "start": "The first day, in UTC.",
    "end": "The last day, in UTC.",
}
REFERENCE = "#/components/schemas/{model}"
BINARY = {"type": "string", "format": "binary"}


def describe(app: FastAPI) -> JsonDict:
    found = get_openapi(title=app.title, version=app.version, description=INTRODUCTION, routes=app.routes)
    operations = [operation for section in SECTIONS.values() for operation in section.values()]
    references, schemas = _schemas_of(operations)
    for tag, section in SECTIONS.items():
        for route, operation in section.items():
            method, path = route.split()
            entry = found["paths"][path][method.lower()]
            entry |= {"tags": [tag], **_entry(operation, entry.get("parameters", []), references)}
    return found | {
        "tags": [{"name": tag} for tag in SECTIONS],
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],
    }


def _schemas_of(operations: list[Operation]) -> tuple[References, JsonDict]:
    shapes = dict.fromkeys(shape for one in operations for shape in (one.body, one.reply, one.error) if shape)
    references, schema = models_json_schema([(shape, "validation") for shape in shapes], ref_template=REFERENCE)
    return {shape: references[shape, "validation"] for shape in shapes}, schema["$defs"]


def _entry(operation: Operation, known_parameters: list[JsonDict], references: References) -> JsonDict:
    parameters = [*known_parameters, *_query_parameters(operation.query)]
    entry: JsonDict = {
        "summary": operation.summary,
        "description": operation.description,
        "parameters": [one | {"description": PARAMETERS.get(one["name"], "")} for one in parameters],
        "responses": _responses(operation, references),
    }
    if operation.body:
        entry["requestBody"] = {"required": True, "content": _body(operation, operation.body, references)}
    return entry


def _query_parameters(query: type[BaseModel] | None) -> list[JsonDict]:
    fields = query.model_json_schema()["properties"] if query else {}
    # A query has no null, so an optional field is just its first type.
    return [
        {"name": name, "in": "query", "schema": schema.get("anyOf", [schema])[0]} for name, schema in fields.items()
    ]


def _body(operation: Operation, shape: type[BaseModel], references: References) -> JsonDict:
    if not operation.is_upload:
        return {"application/json": {"schema": references[shape], "example": operation.example}}
    form = shape.model_json_schema()
    required = {name: form["properties"][name] for name in form["required"]}  # Swagger UI fills in all that it shows.
    schema = {"type": "object", "properties": {"file": BINARY, **required}, "required": ["file", *required]}
    return {"multipart/form-data": {"schema": schema}}


def _responses(operation: Operation, references: References) -> JsonDict:
    if operation.reply:
        content: JsonDict = {"application/json": {"schema": references[operation.reply]}}
    else:
        content = {"application/octet-stream": {"schema": BINARY}}
    if operation.streams:
        content["text/event-stream"] = {"schema": {"type": "string", "description": "Server-sent events."}}
    failure = {"application/json": {"schema": references[operation.error]}}
    return {
        "200": {"description": "It succeeded.", "content": content},
        "default": {"description": "It was refused, or failed.", "content": failure},
    }
