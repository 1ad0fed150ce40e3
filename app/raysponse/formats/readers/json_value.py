"""Finds where a JSON value ends as it streams past, whether or not it is well formed."""

import re
from dataclasses import dataclass

_SIGNS = re.compile(r'\\.?|["{}\[\],`]', re.DOTALL)


@dataclass
class JsonValue:
    """A value in progress. An object or array ends with its own bracket, and anything else before one of `stops`."""

    brackets: str = "{}"  # The other kind is not counted, so that a missing one can't hide the end.
    stops: str = ""
    fenced: bool = False  # It ends before a backtick too, at any depth.
    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    @classmethod
    def starting_with(cls, first: str) -> "JsonValue":
        if first == "[":
            return cls(brackets="[]")
        return cls() if first == "{" else cls(stops=",}")

    def find_end(self, text: str, at: int) -> int | None:
        """Reads on from `text[at]`, which must exist. None means that the value goes on after `text`."""
        if self.escaped:
            at += 1
            self.escaped = False
        for match in _SIGNS.finditer(text, at):
            sign = match[0]
            if sign == "\\":  # Alone only as the last character.
                self.escaped = True
            elif sign == '"':
                self.quoted = not self.quoted
            elif self.quoted:
                continue
            elif (self.depth == 0 and sign in self.stops) or (self.fenced and sign == "`"):
                return match.start()
            elif sign in self.brackets:
                self.depth += 1 if sign == self.brackets[0] else -1
                if self.depth == 0 and not self.stops:
                    return match.end()
        return None
