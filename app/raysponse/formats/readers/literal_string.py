"""A string in Python's quotes, read as it streams past. It is never evaluated."""

import re
import unicodedata

from raysponse.formats.spelling.json_text import escape

_ESCAPE = re.compile(r"\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|N\{[\w -]{1,90}\}|[0-7]{1,3}|.)", re.DOTALL)
_UNFINISHED = re.compile(r"\\(?:x[\da-fA-F]?|u[\da-fA-F]{,3}|U[\da-fA-F]{,7}|N(?:\{[\w -]{,90})?|[0-7]{1,2})?\Z")
_PLAIN = {"'": re.compile(r"[^'\\]+"), '"': re.compile(r'[^"\\]+')}
_LETTERS = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}


def read_part(text: str, at: int, quote: str, *, raw: bool) -> tuple[int, str | None]:
    """Where the next part ends, and its JSON, or None for the closing quote. It is empty if more must come first."""
    plain = _PLAIN[quote[0]].match(text, at)
    if plain:
        return plain.end(), escape(plain[0])
    if text.startswith(quote, at):
        return at + len(quote), None
    if text[at] != "\\":
        return (at, "") if quote.startswith(text[at : at + 3]) else (at + 1, escape(text[at]))
    match = _ESCAPE.match(text, at)
    if match is None or _UNFINISHED.match(text, at):
        return at, ""
    return match.end(), escape(match[0]) if raw else _decode(match[0])


def _decode(sequence: str) -> str:
    letter = sequence[1]
    digits = sequence[2:]
    if letter == "u" and digits:
        return sequence  # JSON has it too, and joins the halves of a pair.
    try:
        if letter in "01234567":
            return _character(int(letter + digits, 8))
        if letter == "N" and digits:
            return escape(unicodedata.lookup(digits[1:-1]))
        return _character(int(digits, 16)) if digits else escape(_LETTERS[letter])
    except (KeyError, ValueError, OverflowError):
        return escape(sequence)  # Python too keeps the backslash of an unknown escape.


def _character(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else chr(code)
