"""Times the parser on every syntax, a token at a time, at two lengths: linear time gives both the same figure.

python benchmarks/parser.py [TOOL_PARSER ...]
"""

import json
import sys
import time

from raysponse.core.job import Piece
from raysponse.formats.parser.state import advance, start
from raysponse.formats.spelling.builtin_syntaxes import HARMONY_THINK, THINK, TOOL_PARSERS
from raysponse.formats.spelling.family import Family
from raysponse.formats.spelling.syntax import CallSyntax

TOKEN_CHARACTERS = 4
ARGUMENT_CHARACTERS = (100_000, 1_000_000)
NEAR_MARKER_CHARACTERS = (20_000, 200_000)
TOOLS = {"save": {"properties": {"text": {"type": "string"}}}}


def repeated(text: str, characters: int) -> str:
    return text * (characters // len(text))


def long_argument(calls: CallSyntax, characters: int) -> str:
    text = repeated('if rows[0] < limit:\n    print("under", {"rows": rows})\n', characters)
    return calls.write("save", json.dumps({"text": text}))


def near_markers(family: Family, characters: int) -> str:
    """Every marker less its last character, and every opener with no call after it."""
    openers = family.calls.openers if family.calls and not family.calls.channels else ()
    return repeated(" ".join((*(marker[:-1] for marker in family.markers), *openers, "! ")), characters)


def microseconds_per_token(family: Family, output: str) -> float:
    steps = [[Piece(output[at : at + TOKEN_CHARACTERS])] for at in range(0, len(output), TOKEN_CHARACTERS)]
    state, began = start(family, TOOLS, ""), time.perf_counter()
    for pieces in steps:
        advance(state, pieces)
    advance(state, [], "stop")
    return (time.perf_counter() - began) / len(steps) * 1e6


def main(names: list[str]) -> None:
    print("µs a token          argument: 0.1 MB    1 MB   near-markers: 20 kB  200 kB")
    syntaxes = {TOOL_PARSERS[name]: name for name in names or TOOL_PARSERS}
    for calls, name in syntaxes.items():
        family = Family(name, reasoning=HARMONY_THINK if calls.channels else THINK, calls=calls)
        small, large = (microseconds_per_token(family, long_argument(calls, size)) for size in ARGUMENT_CHARACTERS)
        few, many = (microseconds_per_token(family, near_markers(family, size)) for size in NEAR_MARKER_CHARACTERS)
        print(f"{name:20}{small:16.1f}{large:8.1f}{few:22.1f}{many:8.1f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
