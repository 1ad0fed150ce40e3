"""A Serve config as a plain document: read from a file or made for some models. It needs no Ray."""

import os
from collections.abc import Iterator
from pathlib import Path

import yaml

from raysponse.core.errors import StartupError
from raysponse.core.source.name import ModelName
from raysponse.core.wire import JsonDict
from raysponse.store.url import parse_url

from ..config.environment import STORE_VARIABLE

IMPORT_PATH = "raysponse.deployments.graph:build"


def load(file: Path) -> JsonDict:
    """A Serve config, or the one that a KubeRay manifest holds."""
    try:
        documents = [document for document in yaml.safe_load_all(file.read_bytes()) if document is not None]
        documents = [yaml.safe_load(text) for text in _embedded_configs(documents)] or documents
    except OSError as error:
        raise StartupError(f"{file} can't be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{file} is not valid YAML: {' '.join(str(error).split())}.") from None
    if len(documents) > 1:
        raise StartupError(
            f"{file} has {len(documents)} documents, and should have one Serve config or one RayService."
        )
    if not (documents and isinstance(documents[0], dict)):
        raise StartupError(f"{file} is not a mapping, with the key `applications`.")
    return documents[0]


def _embedded_configs(documents: list[object]) -> list[str]:
    services = [document for document in _mappings(documents) if document.get("kind") == "RayService"]
    specs = _mappings([service.get("spec") for service in services])
    return [str(spec["serveConfigV2"]) for spec in specs if spec.get("serveConfigV2")]


def for_models(models: list[str], replicas: int = 1, quantize: str | None = None) -> JsonDict:
    """`replicas` and `quantize` are for the first."""
    entries: list[JsonDict] = [
        {"model": model, "autoscaling": {"min_replicas": 1, "max_replicas": 1}} for model in models
    ]
    entries[0] |= {"quantize": quantize, "autoscaling": {"min_replicas": replicas, "max_replicas": replicas}}
    return {"applications": [{"name": "raysponse", "import_path": IMPORT_PATH, "args": {"models": entries}}]}


def our_applications(document: JsonDict) -> Iterator[JsonDict]:
    for application in _mappings(document.get("applications")):
        if application.get("import_path") == IMPORT_PATH and isinstance(application.get("args"), dict):
            yield application


def our_args(document: JsonDict) -> Iterator[JsonDict]:
    return (application["args"] for application in our_applications(document))


def localize(document: JsonDict, host: str | None, port: int | None) -> None:
    """Settle the address, and make paths absolute: replicas have another home and need not share our folder."""
    given = {key: value for key, value in {"host": host, "port": port}.items() if value}
    options = document.get("http_options") or {}
    if isinstance(options, dict):
        document["http_options"] = {"host": "127.0.0.1", "port": 8000} | options | given
    _move_store_to_environment(document)
    for args in our_args(document):
        if isinstance(args.get("plugins"), list):
            args["plugins"] = [os.path.abspath(os.path.expanduser(str(file))) for file in args["plugins"]]
        for entry in _mappings(args.get("models")):
            place, quant = ModelName.parse(str(entry.get("model")))
            path = os.path.expanduser(place)
            if os.path.exists(path):
                entry["name"] = entry.get("name") or entry["model"]
                entry["model"] = os.path.abspath(path) + (f":{quant}" if quant else "")


def override(document: JsonDict, **flags: object) -> None:
    """Set the keys of `args` whose flags were given."""
    for args in our_args(document):
        args.update({key: value for key, value in flags.items() if value})


def _move_store_to_environment(document: JsonDict) -> None:
    """Its URL may hold a password, and the dashboard shows the config."""
    if len({str(args.get("store")) for args in our_args(document)}) > 1:
        raise StartupError("The applications name different stores, and `raysponse serve` runs with one.")
    store = os.environ.get(STORE_VARIABLE)
    for args in our_args(document):
        if isinstance(args.get("store"), str):
            configured = args.pop("store")
            store = store or configured
    if store:
        os.environ[STORE_VARIABLE] = parse_url(store).render_as_string(hide_password=False)


def _mappings(value: object) -> list[JsonDict]:
    """The mappings in a list. What has another shape is left for validation to name."""
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
