"""Regular expressions, rewritten to match a text as it stands inside a JSON string."""

import re

from llguidance import regex_to_lark

from raysponse.formats.spelling.json_text import escape
from raysponse.prompt.grammars.rules import Unenforceable

_ESCAPED = ['"', "\\", *map(chr, range(32))]
_PART = re.compile(
    r"""(?P<flags>\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]+))?[:)])
      | (?P<open>\((?:\?P?<\w+>|\?<?[=!])?)
      | (?P<sign>[)|^$*+?]|\{\d*,?\d*\}|\\[AzbB])
      | (?P<atom>\[\^?\]?(?:\\.|[^\]\\])*\]|\\[pPxu]\{[^}]*\}|\\x\w\w|\\u\w{4}|\\U\w{8}|\\[pP]\w|\\.|.)""",
    re.VERBOSE | re.DOTALL,
)
_OPEN_END = re.compile(r"(?:[*+?]|,\d*\})[)$]*")


def escaped(pattern: str) -> str:
    parts, dotall = [], [False]  # For each open group.
    for part in _PART.finditer(pattern):
        text = part[0]
        if part["atom"]:
            text = _atom(r"[\s\S]" if text == "." and dotall[-1] else text)
        elif part["flags"]:
            if "x" in part["on"]:
                raise Unenforceable("the regex flag x can't be rewritten for a JSON string")
            now = ("s" in part["on"] or dotall[-1]) and "s" not in (part["off"] or "")
            dotall[-1:] = [dotall[-1], now] if text.endswith(":") else [now]
        elif part["open"]:
            dotall.append(dotall[-1])
        elif text == ")" and len(dotall) > 1:
            dotall.pop()
        parts.append(text)
    return "".join(parts)


def runs_into(pattern: str, character: str) -> bool:
    """Whether the pattern ends in a repeat that takes this character."""
    atoms = [part for part in _PART.finditer(pattern) if part["atom"]]
    if not atoms or not _OPEN_END.search(pattern, atoms[-1].end()):
        return False
    return bool(_compile(atoms[-1][0]).fullmatch(character))


def _atom(atom: str) -> str:
    matches = _compile(atom).fullmatch
    if not (escapes := [re.escape(escape(character)) for character in _ESCAPED if matches(character)]):
        return atom
    members = r"[^\n]" if atom == "." else regex_to_lark(atom, "dw")
    return rf'(?:[{members}&&[^"\\\x00-\x1f]]|(?-i:{"|".join(escapes)}))'


def _compile(atom: str) -> re.Pattern[str]:
    """Python tells which characters an atom takes, so it has to read the atom as llguidance does."""
    refusal = Unenforceable(f"{atom} can't be rewritten for this model's calls")
    if re.search(r"\[|&&|--|~~|\|\|", re.sub(r"\\.", "x", atom)[1:]):
        raise refusal
    try:
        return re.compile(atom)
    except re.error:
        raise refusal from None
