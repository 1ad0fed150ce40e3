"""Splits output into markers and the text between them, so that nothing later has to look across a cut."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from raysponse.core.job import Piece


class Lexeme(NamedTuple):
    """A marker, or a run of text."""

    text: str
    kind: Literal["text", "marker", "stub"] = "text"  # A stub is the start of a marker, with which the output ended.
    tokens: int = 0  # Each token counts once, with the first lexeme that it helps to complete.

    def is_marker(self, *markers: str) -> bool:
        return self.kind == "marker" and self.text in markers

    def remainder(self, rest: str) -> "Lexeme":
        return self if len(rest) == len(self.text) else Lexeme(rest)


class Lexer:
    """Splits pieces into lexemes. Text that may begin a marker is held back, and the longest marker wins."""

    def __init__(self, markers: tuple[str, ...], marker_tokens: Mapping[str, int]) -> None:
        self._markers = markers
        self._by_token = {marker_tokens[marker]: marker for marker in markers if marker in marker_tokens}
        self._spelled = tuple(marker for marker in markers if marker not in marker_tokens)
        self._due: list[str] = []  # A marker's text lags behind its token while it might begin a stop string.
        self._stub = ""
        self._tokens = 0

    def split(self, piece: Piece) -> list[Lexeme]:
        markers = self._markers
        if piece.token is not None:
            self._tokens += 1
            if piece.token in self._by_token:
                self._due.append(self._by_token[piece.token])
            markers = (*self._spelled, *self._due)

        text = self._stub + piece.text
        self._stub = ""
        lexemes = []
        at = 0
        for match in _pattern(markers).finditer(text):
            if match.start() > at:
                lexemes.append(self._lexeme(text[at : match.start()], "text"))
            at = match.end()
            if match["stub"]:
                self._stub = match[0]
            else:
                lexemes.append(self._lexeme(match[0], "marker"))
                if match[0] in self._due:
                    self._due.remove(match[0])
        if at < len(text):
            lexemes.append(self._lexeme(text[at:], "text"))
        return lexemes

    def end(self) -> Lexeme:
        """What was still held back. Its text may be empty."""
        stub = self._stub
        self._stub = ""
        return self._lexeme(stub, "stub" if stub else "text")

    def _lexeme(self, text: str, kind: Literal["text", "marker", "stub"]) -> Lexeme:
        tokens = self._tokens
        self._tokens = 0
        return Lexeme(text, kind, tokens)


@lru_cache(maxsize=256)
def _pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    if not markers:
        return re.compile("(?!)")
    stubs = {marker[:length] for marker in markers for length in range(1, len(marker))}
    begun = "|".join(map(re.escape, stubs)) or "(?!)"
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    first = re.escape("".join({marker[0] for marker in markers}))  # Spares most characters the long list of stubs.
    return re.compile(rf"(?=[{first}])(?:(?P<stub>{begun})\Z|{whole})")
