"""A custom tool's regex or Lark grammar, as rules among ours."""

import json
import re
from graphlib import CycleError, TopologicalSorter

from raysponse.core.request.tools import InputFormat
from raysponse.formats.spelling.json_text import escape
from raysponse.prompt.grammars.escaping import escaped, runs_into
from raysponse.prompt.grammars.rules import Rules, Unenforceable, either, join, literal, regex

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

Word = tuple[str, str]  # Its kind (text, regex, name or sign), and its value.


class InputGrammar:
    """One without recursion becomes a single terminal, which is exact whatever stands after it."""

    def __init__(self, form: InputFormat) -> None:
        definition = form.definition or ""
        self._bodies = _read(definition) if form.syntax == "lark" else {"start": [("regex", definition)]}
        uses = {name: {value for kind, value in body if kind == "name"} for name, body in self._bodies.items()}
        if missing := {"start"}.union(*uses.values()) - uses.keys():
            raise Unenforceable(f"its grammar doesn't define {min(missing)}")
        try:
            TopologicalSorter(uses).prepare()
            self.is_regular = True
        except CycleError:
            self.is_regular = False

    def write(self, rules: Rules, *, in_json: bool, before: str = "") -> str:
        """`before` is the character that follows the input."""
        if not self.is_regular:
            self._check_ends("\\" if in_json else before)
        names = {name: rules.name("T" if self.is_regular or name.isupper() else "r") for name in self._bodies}
        gap = f"{names[_IGNORED]}*" if _IGNORED in names else ""
        for name, body in self._bodies.items():
            parts = []
            for kind, value in body:
                part = names[value] if kind == "name" else _spell(kind, value, in_json)
                is_lexeme = kind in ("text", "regex") or (kind == "name" and value.isupper())
                parts.append(rules.terminal(join(gap, part)) if gap and is_lexeme and not name.isupper() else part)
            rules.define(names[name], either([join(*parts)]))
        return names["start"]

    def _check_ends(self, character: str) -> None:
        for kind, value in (word for body in self._bodies.values() for word in body):
            if character and kind == "regex" and runs_into(value, character):
                raise Unenforceable(f"in a recursive grammar, /{value}/ would swallow what follows it")


def _spell(kind: str, value: str, in_json: bool) -> str:
    if kind == "text":
        return literal(escape(value) if in_json else value)
    if kind == "regex":
        return regex(escaped(value) if in_json else value)
    return value


def _read(lark: str) -> dict[str, list[Word]]:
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
                body += [("sign", "|")] if body else []
            case "head" if body is None and word["defined"] not in bodies:
                body = bodies[word["defined"]] = []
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
    return "".join(rf"\x{ord(one):02x}" if one.isascii() else one for one in _text(quoted))
