"""The ways in which a request can constrain its answer. Each comes down to a few fields of a Turn."""

import re
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import to_json

from raysponse.core.request.tools import InputFormat
from raysponse.core.wire import JsonDict, Name, Wire, load_json, refuse

MAX_DOCUMENT_BYTES = 1 << 20
MAX_CHOICES = 10_000
ANY_OBJECT = {"type": "object"}
GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
ASCII_NON_WORD = re.compile(r"[^A-Za-z0-9\x80-\U0010ffff]")


class AnswerFields(TypedDict, total=False):
    """The fields of a Turn that constrain its answer. It is empty for free text."""

    schema: JsonDict | None
    schema_param: str
    schema_is_strict: bool
    schema_description: str | None
    pattern: InputFormat | None


def within_size(value: Any) -> Any:
    encoded = value.encode() if isinstance(value, str) else to_json(value)
    if len(encoded) > MAX_DOCUMENT_BYTES:
        raise ValueError("Input should be at most 1 MiB")
    return value


def _from_json_text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return load_json(within_size(value).encode())


Source = Annotated[str, AfterValidator(within_size)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(within_size)]
Schema = Annotated[JsonDict, AfterValidator(within_size), BeforeValidator(_from_json_text)]
Choices = Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES), AfterValidator(within_size)]


class TextFormat(Wire):
    """`text.format` of the Responses API."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name | None = None
    description: str | None = None
    json_schema: JsonDict | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("A schema goes with the type json_schema, and with no other")
        return self

    def answer_fields(self) -> AnswerFields:
        if self.type == "text":
            return {}
        return {
            "schema": ANY_OBJECT if self.json_schema is None else self.json_schema,
            "schema_param": "text.format.schema",
            "schema_is_strict": bool(self.strict),
            "schema_description": self.description,
        }

    def echo(self) -> JsonDict:
        required = {"name": "response"} if self.type == "json_schema" else {}
        return required | self.wire()


class TextOptions(Wire):
    format: TextFormat = TextFormat()


class NamedSchema(Wire):
    name: Name | None = None
    description: str | None = None
    definition: JsonDict | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponseFormat(Wire):
    """`response_format` of Chat Completions."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema()
    definition: JsonDict | None = Field(default=None, alias="schema")  # Where llama.cpp's clients put it.

    def answer_fields(self) -> AnswerFields:
        schema = self.json_schema.definition
        param = "response_format.json_schema.schema"
        if schema is None and self.definition is not None:
            schema = self.definition
            param = "response_format.schema"
        if self.type == "text":
            if schema is not None:
                refuse("response_format.type", "A schema needs the type `json_schema`.")
            return {}
        if schema is None:
            if self.type == "json_schema":
                refuse(param, "Field required.")
            schema = ANY_OBJECT
            param = "response_format"
        return {
            "schema": schema,
            "schema_param": param,
            "schema_is_strict": bool(self.json_schema.strict),
            "schema_description": self.json_schema.description,
        }


class StructuredOutputs(Wire):
    """vLLM's `structured_outputs`."""

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Pattern | None = None
    choice: Choices | None = None
    grammar: Pattern | None = None


def schema_fields(schema: JsonDict, param: str) -> AnswerFields:
    return {"schema": schema, "schema_param": param, "schema_is_strict": False}


def pattern_fields(syntax: Literal["regex", "lark"], definition: str, param: str) -> AnswerFields:
    if len(definition) > MAX_DOCUMENT_BYTES:
        refuse(param, "As a pattern it is larger than 1 MiB.", "limit_exceeded")
    return {"pattern": InputFormat(type="grammar", syntax=syntax, definition=definition), "schema_param": param}


def regex_of(choices: list[str]) -> str:
    """A regex for exactly these strings. Hexadecimal escapes mean the same in every dialect."""
    escaped = [ASCII_NON_WORD.sub(lambda found: f"\\x{ord(found[0]):02x}", choice) for choice in choices]
    return f"({'|'.join(escaped)})"


def is_gbnf(grammar: Any) -> bool:
    """vLLM takes GBNF and Lark in one field, and tells them apart by how a rule is written."""
    return isinstance(grammar, str) and bool(GBNF_RULE.search(grammar))
