"""The manual's tables, held against the code."""

import json
import re
from functools import reduce
from pathlib import Path

import pytest

from raysponse.core.errors import ApiError
from raysponse.core.request.body import UNSUPPORTED
from raysponse.core.request.settings import NAMES, Settings
from raysponse.core.request.settings_aliases import FROM_TRANSFORMERS, names_of
from raysponse.core.wire import read
from raysponse.service.defaults.profiles import packages

MANUAL = (Path(__file__).parents[3] / "docs/settings.md").read_text()
TABLES = re.findall(r"\| Setting \|.*\n.*\n((?:\|.*\n)+)", MANUAL)
CELLS = [[cell.strip() for cell in line.split("|")[1:4]] for table in TABLES for line in table.splitlines()]
ROWS = [(re.findall(r"`(.+?)`", names), json.loads(fallback.strip("`")), span) for names, fallback, span in CELLS]
DUMP = Settings().model_dump()


def body(name, value):
    return reduce(lambda inner, key: {key: inner}, reversed(name.split(".")), value)


def accepts(name, value):
    try:
        return not list(read(Settings, body(name, value)).ignored())
    except ApiError:
        return False


def edges(span, name):
    """Values just inside the range, and just outside."""
    if found := re.fullmatch(r"at most (\d+)", span):
        entry = (lambda n: [n, 0]) if name == "logit_bias" else (lambda n: n if name == "stop_token_ids" else "dry")
        return [[[entry(n) for n in range(int(found[1]) + extra)]] for extra in (0, 1)]
    if span == "1 MiB":
        document = name in ("json_schema", "chat_template_kwargs")
        return [[{"a": "x" * (size - 8)} if document else "x" * size] for size in (1 << 20, (1 << 20) + 1)]
    above, low, high = re.fullmatch(r"(above )?(-?\d+)(?: or more|,? to (\d+))?", span).groups()
    inside, outside = ([1e-9], [int(low)]) if above else ([int(low)], [int(low) - 1, int(low) - 1e-9])
    return [*inside, int(high or 10**6)], outside + ([int(high) + 1, int(high) + 1e-9] if high else [])


def test_every_name_is_listed():
    nested = {f"{group}.{key}" for group in ("dry", "xtc") for key in DUMP[group]}
    names = {one for name in NAMES if name not in ("dry", "xtc") for one in names_of(Settings, name)}
    names |= nested | {one.replace(".", "_") for one in nested} | {"reasoning.effort", "reasoning.max_tokens"}
    assert {name for names, _, _ in ROWS for name in names} == names
    assert [
        name
        for name in [*FROM_TRANSFORMERS, *packages(), *UNSUPPORTED.keys() - {"moderation"}]
        if f"`{name}`" not in MANUAL
    ] == []


@pytest.mark.parametrize(("names", "fallback", "span"), ROWS, ids=[row[0][0] for row in ROWS])
def test_fallbacks_and_ranges_are_the_codes(names, fallback, span):
    assert reduce(dict.get, names[0].split("."), DUMP) == fallback
    for name in names if span else []:
        inside, outside = edges(span, name)
        assert all(accepts(name, value) for value in inside)
        assert not any(accepts(name, value) for value in outside)
