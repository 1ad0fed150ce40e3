"""Reads a part of a config. Ray drops most keys that it doesn't know, so we look for those ourselves."""

from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import RayActorOptionsSchema

from raysponse.core.errors import StartupError, nearest
from raysponse.core.wire import JsonDict, first_problem

Shape = TypeVar("Shape", bound=BaseModel)
# Mappings that are typed loosely, since they are laid over defaults.
RAY_SECTIONS: dict[str, type[BaseModel]] = {
    "autoscaling": AutoscalingConfig,
    "autoscaling_config": AutoscalingConfig,
    "ray_actor_options": RayActorOptionsSchema,
}


def validated(shape: type[Shape], data: JsonDict) -> Shape:
    for complaint in _unknown_keys(shape, data, ""):
        raise StartupError(f"The config is wrong at {complaint}")
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        path, message = first_problem(error, data)
        place = f" at {path}" if path else ""
        raise StartupError(f"The config is wrong{place}: {message}.") from None


def _unknown_keys(shape: type[BaseModel], data: object, path: str) -> Iterator[str]:
    if isinstance(data, list):
        for index, entry in enumerate(data):
            yield from _unknown_keys(shape, entry, f"{path}[{index}]")
    elif isinstance(data, dict):
        for key, value in data.items():
            place = f"{path}.{key}".removeprefix(".")
            if not path and str(key).startswith("x-"):  # The usual place for YAML's anchors.
                continue
            if key not in shape.model_fields:
                yield f"{place}: There is no such key.{nearest(str(key), shape.model_fields)}"
                continue
            inner = RAY_SECTIONS.get(key) or _model_in(shape.model_fields[key].annotation)
            if inner:
                yield from _unknown_keys(inner, value, place)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """The pydantic model that a type is or holds."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    for argument in get_args(annotation):
        model = _model_in(argument)
        if model:
            return model
    return None
