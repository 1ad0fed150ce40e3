"""Reading JSON from clients: null means unset, errors name their field, and nothing unknown goes unreported."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import from_json

from raysponse.core.errors import ApiError

JsonDict = dict[str, Any]

MAX_NAME_CHARACTERS = 512
MAX_CALL_ID_CHARACTERS = 16_384  # Some gateways carry a model's signed reasoning in a call's id.
FROM_CLIENT = "from a client"  # The validation context of `read`.

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_UNESCAPED = rb"\xed[\xa0-\xbf][\x80-\xbf]"
LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)|%b" % (_HIGH, _LOW, _LOW, _HIGH, _LOW, _UNESCAPED))


class Wire(BaseModel):
    """An object in a request. It keeps the keys that it doesn't know, so that they can be reported."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return cls.normalize(without_nulls(data))

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        """Rewrites the other spellings that a subclass accepts into its fields. `data` is a copy."""
        return data

    def ignored(self) -> Iterator[str]:
        """The paths, without indices, of what was sent and has no effect."""
        for key, value in (self.model_extra or {}).items():
            if value not in ([], {}):
                yield key
        for name in self.model_fields_set & type(self).model_fields.keys():
            value = getattr(self, name)
            members = value if isinstance(value, list) else [value]
            for member in members:
                if isinstance(member, Wire):
                    yield from (f"{name}.{path}" for path in member.ignored())

    def wire(self) -> JsonDict:
        return self.model_dump(exclude_none=True, by_alias=True)


W = TypeVar("W", bound=BaseModel)


def _at_most(characters: int) -> BeforeValidator:
    """A limit on a string from a client. What is already stored may be from before the limit, and must still open."""

    def check(value: Any, info: ValidationInfo) -> Any:
        if info.context != FROM_CLIENT:
            return str(value) if isinstance(value, int | float) else value
        if isinstance(value, str) and len(value) > characters:
            raise ValueError(f"String should have at most {characters} characters")
        return value

    return BeforeValidator(check)


Name = Annotated[str, _at_most(MAX_NAME_CHARACTERS)]  # Any id, name, key or label.
CallId = Annotated[str, _at_most(MAX_CALL_ID_CHARACTERS)]


def without_nulls(data: JsonDict) -> JsonDict:
    return {key: value for key, value in data.items() if value is not None}


def refuse(param: str, reason: str, code: str = "invalid_value") -> NoReturn:
    raise ApiError(f"{param}: {reason}", param, code)


def unsupported(param: str, advice: str = "") -> NoReturn:
    refuse(param, f"This server does not support it. {advice}".rstrip(), "unsupported_parameter")


def load_json(text: bytes) -> Any:
    """Parses JSON, or raises ValueError. Half of a surrogate pair, as in a string cut within an emoji, is U+FFFD."""
    try:
        return from_json(text)
    except ValueError:
        if b"\xff" in text or not LONE_SURROGATE.search(text):
            raise
    # An escaped backslash begins no escape. It is hidden as a byte that UTF-8 never holds.
    text = text.replace(b"\\\\", b"\xff")
    text = LONE_SURROGATE.sub("\N{REPLACEMENT CHARACTER}".encode(), text)
    return from_json(text.replace(b"\xff", b"\\\\"))


def by_type(
    noun: str,
    tags: dict[str, str],
    default: str | None = None,
    special: Callable[[JsonDict], str | None] | None = None,
) -> Discriminator:
    """Chooses a union's member, whose tag is the name of its class.

    `tags` maps each `type` to a tag. `special` is asked first, for members that their `type` doesn't tell apart.
    """

    def tag_of(value: Any) -> str | None:
        if not isinstance(value, dict):
            return type(value).__name__ if isinstance(value, Wire) else None
        kind = value.get("type") or default
        if not isinstance(kind, str):
            return None
        return (special(value) if special else None) or tags.get(kind)

    message = f"Input should be {noun} of a type that is served: {', '.join(tags)}"
    return Discriminator(tag_of, custom_error_type="unserved_type", custom_error_message=message)


def read(shape: type[W], data: Any) -> W:
    """Validates what a client sent. A failure is a 400 that names the field."""
    try:
        return shape.model_validate(data, context=FROM_CLIENT)
    except ValidationError as error:
        path, message = first_problem(error, data)
        raise ApiError(f"{path or 'The body'}: {message}.", path or None, "invalid_value") from None


def first_problem(error: ValidationError, data: Any) -> tuple[str, str]:
    """The path of a problem, as the sender wrote it, and its message."""
    problems = error.errors(include_url=False)
    problem = max(problems, key=lambda one: len(one["loc"]))  # The deepest is a union's likeliest member.
    path = _path(problem["loc"], data, is_missing=problem["type"] == "missing")
    message = problem["msg"]
    if problem["type"] == "unserved_type" and isinstance(problem["input"], dict):
        message += f"; not {str(problem['input'].get('type'))[:64]!r}"
    return path, message.removeprefix("Value error, ").rstrip(".")


def _path(location: Sequence[int | str], data: Any, is_missing: bool) -> str:
    """Pydantic's locations also name the members of unions. Only the steps that the data has are kept."""
    path = ""
    for depth, step in enumerate(location):
        if isinstance(step, int) and isinstance(data, list) and step < len(data):
            path += f"[{step}]"
            data = data[step]
        elif isinstance(data, dict) and step in data:
            path += f".{str(step)[:MAX_NAME_CHARACTERS]}"
            data = data[step]
        elif not path or (is_missing and depth == len(location) - 1):
            path += f".{step}"
    return path.removeprefix(".")
