"""Schemas as generators write them, and schemas that aren't strict."""

import json
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from raysponse.core.errors import ApiError
from raysponse.core.request.output_spec import Callee, OutputSpec
from support.grammars import BY_NAME, Model

TEXT = {"type": "string"}
WHOLE = {"type": "integer"}


class Oak(BaseModel):
    tree: Literal["oak"] = "oak"
    rings: int


class Fir(BaseModel):
    tree: Literal["fir"] = "fir"
    cones: int


class Side(Enum):
    LEFT = "left"


def schema_of(annotation):
    return TypeAdapter(annotation).json_schema()


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), BY_NAME["hermes"])


@pytest.mark.parametrize("is_strict", [True, False])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1}, -(2**62), 2**63),
        (WHOLE | {"minimum": 0, "maximum": 2**60 - 1}, 2**59, 2**60),
        (WHOLE | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (TEXT | {"minLength": 2.0, "maxLength": 2**53}, "ab", "a"),
        ({"$schema": "https://json-schema.org/schema", "$id": "A name", "const": 1}, 1, 2),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, 1, 2),
        ({"$ref": "#/$defs/Box[a b, é]", "$defs": {"Box[a b, é]": WHOLE, "unused": {"not": TEXT}}}, 1, "a"),
        ({"$ref": "#mark", "definitions": {"a": WHOLE | {"$anchor": "mark"}}}, 1, "a"),
        ({"type": "array", "items": {"$ref": "#"}}, [[], [[]]], [1]),
        (record(a=WHOLE, b={"$ref": "#/properties/a"}), {"a": 1, "b": 2}, {"a": 1, "b": "2"}),
        (record(default=WHOLE, title=TEXT), {"default": 1, "title": ""}, {"default": 1}),
        ({"type": "array", "items": [WHOLE, TEXT], "additionalItems": False}, [1, "a"], [1, "a", 2]),
        (TEXT | {"pattern": r"^[^\0]\cJ[^][[&&]{,2}{\<\ud83d\ude00[[:digit:]]\Z"}, "a\nb[&{<😀1", "\0\nb{<😀1"),
        (schema_of(Annotated[Oak | Fir, Field(discriminator="tree")]), {"tree": "fir", "cones": 1}, {"cones": 1}),
        (schema_of(dict[Side, int]), {"left": 1}, {"right": 1}),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"y": 1}),
    ],
)
def test_these_are_enforced_in_full(model, schema, good, bad, is_strict):
    spec = OutputSpec(schema=schema, schema_is_strict=is_strict)
    assert model.compile(spec).unenforced == set()
    assert model.admits(spec, json.dumps(good, ensure_ascii=False))
    assert not model.admits(spec, json.dumps(bad, ensure_ascii=False))


NEXT = {"$ref": "#/$defs/link", "type": "object"}


@pytest.mark.parametrize(
    ("schema", "dropped", "good", "bad"),
    [
        (schema_of(set[int]), {"uniqueItems"}, [1, 2], ["a"]),
        (TEXT | {"pattern": r"^(?!(a|b)c)\b[a-z]+$"}, {"pattern"}, "xy", "X"),
        (TEXT | {"pattern": r"^(a)\1$", "maxLength": 2}, {"pattern"}, "aa", "aaa"),
        ({"oneOf": [WHOLE, {"type": "number"}]}, {"oneOf"}, 1.5, "a"),
        (WHOLE | {"not": {"const": 1}, "if": {"minimum": 5}, "then": {"maximum": 9}}, {"not", "if"}, 2, "a"),
        (WHOLE | {"minimum": 0, "maximum": 2**64 - 1}, {"maximum"}, 2**64 - 1, -1),
        ({"type": "object", "properties": {"a": WHOLE}, "minProperties": 1}, {"minProperties"}, {"a": 1}, {"a": ""}),
        (
            {"type": "object", "patternProperties": {"a": WHOLE, "b": TEXT}, "additionalProperties": False},
            {"patternProperties", "additionalProperties"},
            {"a": 1},
            [],
        ),
        (
            {"$ref": "#/$defs/link", "$defs": {"link": {"type": "object", "properties": {"next": NEXT}}}},
            {"type"},
            {"next": {}},
            {"next": 1},
        ),
        (record(a={"$ref": "other.json"}), {"$ref"}, {"a": 1}, {}),
    ],
)
def test_a_loose_schema_loses_only_what_cannot_be_enforced(model, schema, dropped, good, bad):
    spec = OutputSpec(schema=schema, schema_param="format", schema_is_strict=False)
    assert model.compile(spec).unenforced == {f"format.{keyword}" for keyword in dropped}
    assert model.admits(spec, json.dumps(good))
    assert not model.admits(spec, json.dumps(bad))


@pytest.mark.parametrize(
    ("schema", "is_strict", "why"),
    [
        (schema_of(set[int]), True, "uniqueItems"),
        ({"oneOf": [WHOLE, {"type": "number"}]}, True, "oneOf"),
        (TEXT | {"pattern": "(?=a)"}, True, "look-around"),
        ({"const": 2**60 + 1}, True, "const"),
        ({"type": "crab"}, False, "crab"),
        ({"$ref": "#/$defs/gone"}, False, "gone"),
        ({"properties": []}, False, "properties"),
        (WHOLE | {"minimum": 2, "maximum": 1}, False, "Unsatisfiable"),
    ],
)
def test_strict_and_malformed_schemas_are_refused(model, schema, is_strict, why):
    with pytest.raises(ApiError, match=why) as refusal:
        model.compile(OutputSpec(schema=schema, schema_param="format", schema_is_strict=is_strict))
    assert (refusal.value.status, refusal.value.param) == (400, "format")


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "gemma4"])
def test_a_tool_that_omits_strict_is_bound_where_that_is_safe(tmp_path, family):
    model = Model(tmp_path, BY_NAME[family])
    schemas = {
        "whole": record(a=WHOLE),
        "last_optional": record(a=WHOLE, b=WHOLE) | {"required": ["a"]},
        "optional": record(a=WHOLE, b=WHOLE) | {"required": ["b"]},
        "partly": record(a=schema_of(set[int])),
        "broken": record(a={"type": "crab"}),
    }
    spec = OutputSpec(tuple(Callee(name, schema, strict=None) for name, schema in schemas.items()))
    compiled = model.compile(spec)
    assert compiled.strict_tools == {"whole", "last_optional"}
    assert compiled.unenforced == {"tools.parameters.uniqueItems", "tools.parameters"}
    calls = [
        ("whole", {"a": 1}, True),
        ("whole", {"a": "x"}, False),
        ("optional", {"b": 1, "a": 2}, True),
        ("partly", {"a": [1, 1]}, True),
        ("partly", {"a": ["x"]}, False),
        ("broken", {"z": 1}, True),
    ]
    assert [(name, given, model.admits(spec, model.written(name, given))) for name, given, _ in calls] == calls


def test_a_loose_tool_loses_what_its_notation_cannot_keep(tmp_path):
    model = Model(tmp_path, BY_NAME["qwen3_coder"])
    spec = OutputSpec((Callee("plan", record(day=TEXT | {"format": "date"}, hours=WHOLE), strict=None),))
    assert model.compile(spec).unenforced == {"tools.parameters.format"}
    assert model.admits(spec, model.written("plan", {"day": "2030-01-01", "hours": 1}))
    assert not model.admits(spec, model.written("plan", {"day": "2030-01-01"}))
