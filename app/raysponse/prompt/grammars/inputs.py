"""Grammars that clients write, as a regex, in Lark or in GBNF: read in linear time, and written as rules among ours."""

import json
import re
import sys
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from raysponse.core.request.tools import InputFormat
from raysponse.formats.spelling.json_text import escape
from raysponse.prompt.grammars.patterns import escaped, runs_into
from raysponse.prompt.grammars.rules import Rules, Unenforceable, either, join, literal, regex

# How far terminals may be defined by one another. llguidance inlines them, and may recurse that deep in any mask.
MAX_TERMINAL_DEPTH = 64

_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
_STRING = r'"(?:\\.|[^"\\\n])*"'
_WORD = re.compile(
    rf"""(?P<skip>[ \t\r]+|(?://|\#)[^\n]*|\n(?=(?:\s|(?://|\#)[^\n]*+)*+\|)|->[ \t]*\w+)
      | (?P<imports>%import[ \t]+common(?:\.(?P<one>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|[ \t]*\((?P<many>[^)]*)\)))
      | (?P<ignore>%ignore)
      | (?P<range>(?P<low>{_STRING})[ \t]*\.\.[ \t]*(?P<high>{_STRING}))
      | (?P<string>(?P<quoted>{_STRING})(?P<anycase>i\b)?)
      | (?P<regex>/(?P<pattern>(?:\\.|[^/\\\n])+)/(?P<flags>[imsux]*))
      | (?P<head>[?!]?(?P<defined>[A-Za-z_]\w*(?:-\w+)*)[ \t]*:)
      | (?P<name>[A-Za-z_]\w*(?:-\w+)*)
      | (?P<sign>[()\[\]|*+?]|~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{{[\d, ]+\}})
      | (?P<end>\n++)
      | (?P<other>\S+)""",
    re.VERBOSE,
)
_IGNORED = "%IGNORED"
_GBNF_WORD = re.compile(
    r"""(?P<skip>\s+|\#[^\r\n]*)
      | (?P<head>(?P<defined>[\w-]++)[ \t]*+::=)
      | (?P<name>[\w-]+)
      | (?P<string>"(?P<quoted>(?:\\.|[^"\\])*+)")
      | (?P<set>\[(?P<negated>\^?)(?P<members>(?:\\.|[^\]\\])*+)\])
      | (?P<any>\.)
      | (?P<sign>[()|*+?]|\{\s*+\d+\s*+(?:,\s*+\d*\s*+)?\})
      | (?P<other>\S+)""",
    re.VERBOSE | re.DOTALL,
)
_GBNF_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_GBNF_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "[": "[", "]": "]", "-": "-"}

Word = tuple[str, str]  # Its kind (text, regex, name or sign), and its value.


class InputGrammar:
    """A client's grammar. One without recursion becomes a single terminal, which is exact whatever stands after it."""

    def __init__(self, source: InputFormat | str) -> None:
        """A string is GBNF."""
        if isinstance(source, str):
            self._start = "root"
            self._bodies = _read_gbnf(source)
        else:
            definition = source.definition or ""
            self._start = "start"
            self._bodies = _read_lark(definition) if source.syntax == "lark" else {"start": [("regex", definition)]}
        uses = {name: {value for kind, value in body if kind == "name"} for name, body in self._bodies.items()}
        missing = {self._start}.union(*uses.values()) - uses.keys()
        if missing:
            raise Unenforceable(f"its grammar doesn't define {min(missing)}")
        self._terminals = _shallow_names(uses)
        self.is_regular = len(self._terminals) == len(uses)
        if not self.is_regular and not isinstance(source, str):  # In Lark, the author chooses the terminals.
            chosen = {name for name in uses if name.isupper()}
            if not chosen <= self._terminals:
                name = min(chosen - self._terminals)
                raise Unenforceable(f"its terminal {name} is recursive, or nested more than {MAX_TERMINAL_DEPTH} deep")
            self._terminals = chosen

    def write(self, rules: Rules, *, in_json: bool, before: str = "") -> str:
        """The expression for the grammar's texts. `before` is the character that follows them."""
        if not self.is_regular:
            self._check_ends("\\" if in_json else before)
        names = {name: rules.name("T" if name in self._terminals else "r") for name in self._bodies}
        gap = f"{names[_IGNORED]}*" if _IGNORED in names else ""
        for name, body in self._bodies.items():
            parts = []
            for kind, value in body:
                part = names[value] if kind == "name" else _spell(kind, value, in_json)
                is_lexeme = kind in ("text", "regex") or (kind == "name" and value.isupper())
                if gap and is_lexeme and not name.isupper():
                    part = rules.terminal(join(gap, part))
                parts.append(part)
            rules.define(names[name], either([join(*parts)]))
        return names[self._start]

    def _check_ends(self, character: str) -> None:
        for kind, value in (word for body in self._bodies.values() for word in body):
            if character and kind == "regex" and runs_into(value, character):
                raise Unenforceable(f"in a recursive grammar, /{value}/ would swallow what follows it")


def _shallow_names(uses: dict[str, set[str]]) -> set[str]:
    """The names that can be terminals: they lead to no recursion, and to no long chain."""
    sorter = TopologicalSorter(uses)
    with suppress(CycleError):  # The sorter still gives all that no cycle blocks.
        sorter.prepare()
    shallow: set[str] = set()
    for _ in range(MAX_TERMINAL_DEPTH):
        level = sorter.get_ready()
        shallow.update(level)
        sorter.done(*level)
    return shallow


def _spell(kind: str, value: str, in_json: bool) -> str:
    if kind == "text":
        return literal(escape(value) if in_json else value)
    if kind == "regex":
        return regex(escaped(value) if in_json else value)
    return value


def _read_lark(lark: str) -> dict[str, list[Word]]:
    bodies: dict[str, list[Word]] = {}
    body: list[Word] | None = None
    for word in _WORD.finditer(lark):
        match word.lastgroup:
            case "skip":
                pass
            case "end":
                body = None
            case "imports":
                for name in re.findall(r"\w+", word["one"] or word["many"]):
                    if name not in _COMMON:
                        raise Unenforceable(f"common.{name} can't be imported")
                    bodies[word["alias"] or name] = [("regex", _COMMON[name])]
            case "ignore":
                body = bodies.setdefault(_IGNORED, [])
                if body:
                    body.append(("sign", "|"))
            case "head" if body is None and word["defined"] not in bodies:
                body = []
                bodies[word["defined"]] = body
            case "range" | "string" | "regex" | "name" | "sign" if body is not None:
                body.append(_word(word))
            case _:
                raise Unenforceable(f"its grammar has {word[0][:40]} where that is not supported")
    return bodies


def _word(word: re.Match[str]) -> Word:
    if word["range"]:
        return "regex", f"[{_pattern(word['low'])}-{_pattern(word['high'])}]"
    if word["string"]:
        return ("regex", f"(?i:{_pattern(word['quoted'])})") if word["anycase"] else ("text", _text(word["quoted"]))
    if word["regex"]:
        return "regex", f"(?{word['flags']}:{word['pattern']})" if word["flags"] else word["pattern"]
    return "name" if word["name"] else "sign", word[0]


def _text(quoted: str) -> str:
    as_json = re.sub(r"\\(?:x(\w\w)|.)", lambda one: rf"\u00{one[1]}" if one[1] else one[0], quoted)
    return str(json.loads(as_json, strict=False))


def _pattern(quoted: str) -> str:
    return "".join(map(_character_pattern, _text(quoted)))


def _character_pattern(character: str) -> str:
    return rf"\x{ord(character):02x}" if character.isascii() else character


def _read_gbnf(gbnf: str) -> dict[str, list[Word]]:
    """Reads llama.cpp's notation. A rule runs up to the next one's head."""
    bodies: dict[str, list[Word]] = {}
    body: list[Word] | None = None
    for word in _GBNF_WORD.finditer(gbnf):
        if word["skip"]:
            continue
        if word["head"]:
            body = []
            bodies[word["defined"]] = body
        elif body is None:
            raise Unenforceable("a rule must begin with its name and ::=")
        elif word["other"]:
            line = gbnf.count("\n", 0, word.start()) + 1
            raise Unenforceable(f"line {line} has {word[0][:40]} where that is not supported")
        else:
            body.append(_gbnf_word(word))
    return bodies


def _gbnf_word(word: re.Match[str]) -> Word:
    if word["string"]:
        return "text", "".join(map(_gbnf_character, _GBNF_CHARACTER.findall(word["quoted"])))
    if word["set"]:
        members = _GBNF_CHARACTER.findall(word["members"])
        parts: list[str] = []
        for index, member in enumerate(members):
            is_range = member == "-" and 0 < index < len(members) - 1 and "-" not in parts[-2:]
            parts.append("-" if is_range else _character_pattern(_gbnf_character(member)))
        return "regex", f"[{word['negated']}{''.join(parts)}]"
    if word["any"]:
        return "regex", "(?s:.)"
    return ("name", word[0]) if word["name"] else ("sign", "".join(word[0].split()))


def _gbnf_character(spelled: str) -> str:
    if len(spelled) == 1:
        return spelled
    if len(spelled) > 2:
        return chr(min(int(spelled[2:], 16), sys.maxunicode))
    if spelled[1] not in _GBNF_ESCAPES:
        raise Unenforceable(f"{spelled} is not an escape in GBNF")
    return _GBNF_ESCAPES[spelled[1]]
