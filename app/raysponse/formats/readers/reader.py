"""The boundary between the driver, which owns the rules, and the readers, which each know one kind of syntax."""

import re
from collections.abc import Container
from typing import Protocol

from raysponse.core.deltas import Delta
from raysponse.formats.readers.lexer import Lexeme

LONGEST_WORD = 1024  # Of a name or a key. What is longer is neither.
NAME = re.compile(r"[\w.-]*")
SPACE = re.compile(r"\s*")


class Reader(Protocol):
    """Reads one call, from just after its opener. It is pickled between any two lexemes.

    It puts in `out` an Open once the name is whole, Appends of JSON, and a Close that says whether the arguments
    closed. It never goes back: if it stops before the Open, the driver turns what it read into text.
    """

    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        """Returns None while the call goes on, and then the end of the lexeme that is not part of it."""

    def end(self, out: list[Delta], *, cut: bool) -> None:
        """The output ended inside the call; `cut` if by the length limit."""


def is_callable(name: str, only: Container[str] | None) -> bool:
    """An ellipsis has the characters of a name, but stands for one only in prose."""
    return bool(name.strip(".")) and (only is None or name in only)


def skip(run: re.Pattern[str], text: str, at: int) -> int:
    match = run.match(text, at)
    return match.end() if match else at
