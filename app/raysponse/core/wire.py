"""Reading JSON from people: null means unset, errors name their field, and nothing unknown goes unreported."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, ValidationError, model_validator

from raysponse.core.errors import ApiError

JsonDict = dict[str, Any]


class Wire(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return cls.normalize({key: value for key, value in data.items() if value is not None})

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        """Rewrite the other spellings that a subclass accepts into its fields. `data` is a copy."""
        return data

    def ignored(self) -> Iterator[str]:
        """The paths, without indices, of what was sent and has no effect."""
        yield from (key for key, value in (self.model_extra or {}).items() if value not in ([], {}))
        for name in self.model_fields_set & type(self).model_fields.keys():
            value = getattr(self, name)
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, Wire):
                    yield from (f"{name}.{path}" for path in inner.ignored())

    def wire(self) -> JsonDict:
        return self.model_dump(exclude_none=True, by_alias=True)


W = TypeVar("W", bound=BaseModel)


def by_type(noun: str, tags: dict[str, str], default: str | None = None) -> Discriminator:
    """Chooses a union's member by `type`, where `tags` maps each served type to a member's tag."""

    def tag(value: Any) -> str | None:
        kind = (value.get("type") or default) if isinstance(value, dict) else getattr(value, "type", None)
        if isinstance(value, dict) and [key for key in value if value[key] is not None] == ["id"]:
            kind = "item_reference"
        return tags.get(kind) if isinstance(kind, str) else None

    message = f"Input should be {noun} of a type that is served: {', '.join(tags)}"
    return Discriminator(tag, custom_error_type="unserved_type", custom_error_message=message)


def read(shape: type[W], data: Any) -> W:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        path, message = first_problem(error, data)
        raise ApiError(f"{path or 'The body'}: {message}.", path or None, "invalid_value") from None


def first_problem(error: ValidationError, data: Any) -> tuple[str, str]:
    """Where, as the sender wrote it, and what."""
    problem = max(error.errors(include_url=False), key=lambda one: len(one["loc"]))  # A union's likeliest member.
    path, message = _path(problem["loc"], data, problem["type"] == "missing"), problem["msg"]
    if problem["type"] == "unserved_type" and isinstance(problem["input"], dict):
        message += f"; not {str(problem['input'].get('type'))[:64]!r}"
    return path, message.removeprefix("Value error, ").rstrip(".")


def _path(location: Sequence[int | str], data: Any, is_missing: bool) -> str:
    """Pydantic's locations also name the members of unions. Only the steps that the data has are kept."""
    path = ""
    for depth, step in enumerate(location):
        if isinstance(step, int) and isinstance(data, list) and step < len(data):
            path, data = f"{path}[{step}]", data[step]
        elif isinstance(data, dict) and step in data:
            path, data = f"{path}.{step}", data[step]
        elif not path or (is_missing and depth == len(location) - 1):
            path = f"{path}.{step}"
    return path.removeprefix(".")
