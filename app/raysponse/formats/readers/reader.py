"""The interface between the call scanner and the readers, which each know one kind of syntax."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence

from raysponse.core.deltas import Delta
from raysponse.formats.readers.lexer import Lexeme

LONGEST_WORD = 1024  # Of a name or a key. What is longer is neither.
NAME = re.compile(r"[\w.-]*")
SPACE = re.compile(r"\s*")


class Reader(ABC):
    """Reads one call, from just after its opener. It is pickled between any two lexemes.

    It puts in `out` an Open once the name is whole, Appends of JSON, and a Close that says whether the arguments
    closed. If it stops before the Open, the scanner turns what it read into text.
    """

    @abstractmethod
    def read(self, lexeme: Lexeme, out: list[Delta]) -> str | None:
        """Returns None while the call goes on, and then the end of the lexeme that is not part of it."""

    @abstractmethod
    def end(self, out: list[Delta], *, cut: bool) -> None:
        """The output ended inside the call; `cut` if by the length limit."""

    def lookahead(self) -> Sequence[Lexeme]:
        """What was read past the call's end in order to find it, which the scanner must read again."""
        return ()


def is_callable(name: str, only: Container[str] | None) -> bool:
    """Whether a name makes a call. An ellipsis has the characters of a name, but stands for one only in prose."""
    return bool(name.strip(".")) and (only is None or name in only)


def skip(run: re.Pattern[str], text: str, at: int) -> int:
    """Where the run that starts at `at` ends."""
    match = run.match(text, at)
    return match.end() if match else at
