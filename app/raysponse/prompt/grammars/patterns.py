"""Rewrites of regular expressions: from a schema's dialect to llguidance's, and to match inside a JSON string."""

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

_ESCAPE = r"""\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[pPxu]\{[^}]*\}|\\c[A-Za-z]|\\0[0-7]{0,2}|\\."""
_POSIX_CLASS = r"\[:[a-z]+:\]"
_CLASS = rf"\[\^?\]?(?:{_POSIX_CLASS}|\\.|[^\]\\])*+\]"
_ECMASCRIPT_PART = re.compile(rf"\[\^\]|{_CLASS}|{_ESCAPE}|\{{(?:\d+,?\d*|,\d+)\}}|.", re.DOTALL)
_CLASS_PART = re.compile(rf"{_POSIX_CLASS}|{_ESCAPE}|.", re.DOTALL)
_REWRITES = {"[^]": r"[\s\S]", "{": r"\{", "}": r"\}", r"\Z": r"\z", r"\<": "<", r"\>": ">"}
_CLASS_REWRITES = {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08", r"\<": "<", r"\>": ">"}
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


def from_ecmascript(pattern: str) -> str:
    """A schema's pattern, with the spellings of JavaScript and Python that Rust lacks or reads otherwise replaced."""
    parts = []
    for part in _ECMASCRIPT_PART.findall(pattern):
        if part in _REWRITES:
            parts.append(_REWRITES[part])
        elif part.startswith("{,"):
            parts.append("{0" + part[1:])
        elif part.startswith("["):
            members = (
                _CLASS_REWRITES.get(member) or _rewrite_escape(member) for member in _CLASS_PART.findall(part[1:])
            )
            parts.append("[" + "".join(members))
        else:
            parts.append(_rewrite_escape(part))
    return "".join(parts)


def _rewrite_escape(part: str) -> str:
    if part.startswith(r"\0"):
        return rf"\x{int(part[1:], 8):02x}"
    if part.startswith(r"\c") and len(part) == 3:
        return rf"\x{ord(part[2]) % 32:02x}"
    if re.fullmatch(r"(\\u[0-9a-fA-F]{4}){2}", part):  # A surrogate pair.
        return bytes.fromhex(part.replace(r"\u", "")).decode("utf-16-be")
    if part.startswith("\\") and not part.isascii():
        return part[1:]
    return part


def without_assertions(pattern: str) -> str:
    """The pattern less its lookarounds and word boundaries. It matches all that the original does, and more."""
    parts = []
    depth = 0  # Of groups, inside a lookaround.
    for part in _PART.finditer(pattern):
        text = part[0]
        if depth:
            opens = part["open"] or (part["flags"] and text.endswith(":"))
            if opens:
                depth += 1
            elif text == ")":
                depth -= 1
        elif text in _LOOKAROUNDS:
            depth = 1
        elif text not in (r"\b", r"\B"):
            parts.append(text)
    return "".join(parts)


def escaped(pattern: str) -> str:
    """A pattern for the same texts as they stand inside a JSON string."""
    parts = []
    dotall = [False]  # For each open group.
    for part in _PART.finditer(pattern):
        text = part[0]
        if part["atom"]:
            text = _atom(r"[\s\S]" if text == "." and dotall[-1] else text)
        elif part["flags"]:
            if "x" in part["on"]:
                raise Unenforceable("the regex flag x can't be rewritten for a JSON string")
            is_dotall = ("s" in part["on"] or dotall[-1]) and "s" not in (part["off"] or "")
            if text.endswith(":"):
                dotall.append(is_dotall)
            else:
                dotall[-1] = is_dotall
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
    escapes = [re.escape(escape(character)) for character in _ESCAPED if matches(character)]
    if not escapes:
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
