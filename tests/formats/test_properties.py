"""Promises that hold for any output, in every family."""

import json
import random
import re

import pytest

from formats.parsing import FAMILIES, message, parse, reasoning
from raysponse.formats.spelling.notations import Elements, Tagged

SIGNS = [*"{}[]()\"',:;=\\ \n`<>x7🫖", "</", "null", "True", "brew", '"name"', '"""', "\\u00", "\\N{", "```json"]
ARGUMENTS = ['{"leaf": "green", "cups": [1, {"a": null}], "hot": true}', "{}", json.dumps({"note": "steep " * 16})]
SCHEMA = {"properties": {"cups": {"type": "array"}, "leaf": {"type": "string"}}}

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def cut_up(output, rng):
    cuts = sorted(rng.choices(range(len(output) + 1), k=rng.randrange(8)))
    return [output[begin:end] for begin, end in zip([0, *cuts], [*cuts, len(output)], strict=True)]


def damaged_output(family, rng):
    calls = [family.calls.write(rng.choice(["brew", "brew", "other"]), rng.choice(ARGUMENTS)) for _ in range(2)]
    output = rng.choice(["", "", family.reasoning.open]) + family.calls.separator.join(calls[: rng.randint(1, 2)])
    parts = re.findall(r"<[^<>]*>|\w+|.", output, re.DOTALL)
    for _ in range(rng.randrange(5)):
        at = rng.randrange(len(parts) + 1)
        fragments = rng.choice([SIGNS, [*family.markers, *calls, "\ud83d"]])
        parts[at : at + rng.randrange(3)] = rng.choices(fragments, k=rng.randrange(3))
    output = "".join(parts)
    return output[: rng.choice([None, rng.randrange(len(output) + 1)])]


@every_family
def test_any_text_gives_the_same_items_however_it_is_cut_and_pickled(family):
    rng = random.Random(0)
    for _ in range(150):
        output, finish = damaged_output(family, rng), rng.choice(["stop", "length"])
        settings = {"family": family, "finish": finish, "tools": {"brew": SCHEMA}}
        whole = parse([output], **settings)
        assert parse(output, **settings) == whole, output
        assert parse(cut_up(output, rng), pickled=True, **settings) == whole, output
        assert all(item.complete for item in (whole if finish == "stop" else whole[:-1])), output


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.channels])
def test_output_that_names_no_tool_loses_nothing(name):
    rng, family = random.Random(0), FAMILIES[name]
    fragments = [*family.calls.markers, *(sign for sign in SIGNS if not re.search(r"\w", sign))]
    for _ in range(100):
        output = "".join(rng.choices(fragments, k=rng.randrange(14))).lstrip() + "!"
        assert parse(cut_up(output, rng), family=family) == [message(output)]


def any_string(family, rng):
    return "".join(rng.choices([*SIGNS, *family.markers, chr(rng.randrange(0xD000))], k=rng.randrange(6)))


def any_value(family, rng, depth=0):
    match rng.randrange(6 if depth < 2 else 4):
        case 0:
            return rng.choice([None, True, False, -7, 10**30, 2.5, 1e-9])
        case 4:
            return [any_value(family, rng, depth + 1) for _ in range(rng.randrange(3))]
        case 5:
            return {any_string(family, rng): any_value(family, rng, depth + 1) for _ in range(rng.randrange(3))}
    return any_string(family, rng)


def is_representable(syntax, value):
    """Raw text has no escapes, so it can't hold its own end."""
    notation = syntax.arguments
    if isinstance(notation, Elements):  # Its nested values are raw too, and need a schema.
        return not isinstance(value, list | dict) and notation.tag_open not in str(value)
    if not isinstance(notation, Tagged):
        return True
    ends = "|".join(map(re.escape, (notation.key.open, syntax.call.close)))
    return not re.search(rf"{re.escape(notation.value.close)}\s*({ends})", str(value))


@every_family
def test_a_written_call_parses_back_to_itself(family):
    rng, think = random.Random(0), family.reasoning
    for _ in range(100):
        values = {f"key-{index}": any_value(family, rng) for index in range(rng.randrange(4))}
        values = {key: value for key, value in values.items() if is_representable(family.calls, value)}
        strings = {key: {"type": "string"} for key, value in values.items() if isinstance(value, str)}
        is_raw = isinstance(family.calls.arguments, Tagged | Elements)
        looks_abandoned = is_raw and think.close in str(values)
        closed = think.channels or not family.calls.is_marked or looks_abandoned or rng.random() < 0.5
        written = family.calls.write("brew.v-2", json.dumps(values, ensure_ascii=rng.random() < 0.5))
        output = think.open + "Tea." + (think.close if closed else "") + written
        thought, call = parse(cut_up(output, rng), family=family, tools={"brew.v-2": {"properties": strings}})
        assert (thought, call.name, call.complete) == (reasoning("Tea."), "brew.v-2", True), output
        assert json.dumps(json.loads(call.text)) == json.dumps(values), output


@every_family
def test_a_call_cut_by_the_limit_is_text_then_incomplete_then_complete(family):
    output, stages = family.calls.write("brew", ARGUMENTS[0]), ""
    for length in range(len(output) + 1):
        match parse([output[:length]], family=family, finish="length"):
            case [] | [("message", *_)]:
                stages += "t"
            case [("call", _, "brew", False)]:
                stages += "i"
            case [("call", arguments, "brew", True)] if json.loads(arguments) == json.loads(ARGUMENTS[0]):
                stages += "c"
            case _:
                stages += "?"
    assert re.fullmatch("t+i+c+", stages)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.calls.is_marked])
def test_after_a_marker_an_undeclared_call_is_delivered(name):
    family = FAMILIES[name]
    [item] = parse([family.calls.write("other", "")], family=family)
    assert (item.name, item.text) == ("other", "{}")
