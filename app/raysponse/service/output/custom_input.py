"""A custom tool's input, out of the {"input": "..."} that the model writes, as it arrives."""

import json
import re

from pydantic_core import from_json

HEAD = re.compile(r'\s*\{\s*"input"\s*:\s*"')
HEAD_CHARACTERS = 64
HEX = "[0-9a-fA-F]"
ESCAPE = re.compile(
    rf'\\u[dD][89abAB]{HEX}{{2}}\\u[dD][c-fC-F]{HEX}{{2}}|\\u(?![dD][89a-fA-F]){HEX}{{4}}|\\["\\/bfnrt]'
)
LONGEST_ESCAPE = 12
SPECIAL = re.compile(r'["\\]')


class CustomInput:
    """Decodes the string's escapes, and holds back one that is cut short."""

    def __init__(self) -> None:
        self._held = ""
        self._is_open = False
        self._is_closed = False

    def feed(self, text: str, *, last: bool = False) -> str:
        if self._is_closed:
            return ""
        self._held += text
        if not self._is_open:
            head = HEAD.match(self._held[:HEAD_CHARACTERS])
            if not head:
                return _only_string(self._held) if last else ""
            self._held = self._held[head.end() :]
            self._is_open = True
        return self._unescape(last)

    def _unescape(self, last: bool) -> str:
        text = self._held
        parts = []
        at = 0
        while True:
            special = SPECIAL.search(text, at)
            if not special:
                break
            parts.append(text[at : special.start()])
            at = special.start()
            escape = ESCAPE.match(text, at)
            if escape:
                parts.append(json.loads(f'"{escape[0]}"'))
                at = escape.end()
            elif special[0] == '"' or (not last and len(text) - at < LONGEST_ESCAPE):
                self._is_closed = special[0] == '"'
                self._held = text[at:]
                return "".join(parts)
            else:  # No JSON escape, so it stays as written.
                parts.append("\\")
                at += 1
        self._held = ""
        return "".join(parts) + text[at:]


def _only_string(arguments: str) -> str:
    """The model used another key, or no JSON at all."""
    try:
        value = from_json(arguments)
    except ValueError:
        return arguments
    values = list(value.values()) if isinstance(value, dict) else [value]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
