"""A builder for grammars in llguidance's Lark.

llguidance's lexer is greedy and never steps back. So literals are kept apart, and free text shares a lexeme
with what ends it.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from raysponse.core.wire import JsonDict

ANY_TEXT = "/(?s:.*)/"
# With no whitespace to skip, JSON shares the lexemes of the grammar around it, so that the two can begin alike.
COMMA = ", ?"
COLON = ": ?"
# A string, which may be unfinished, or else whitespace that parts no two numbers or words.
_STRING_OR_LAYOUT = re.compile(r'("(?:[^"\\]|\\.)*+"?)|(?<![\w.+\s-])[ \t\r\n]+|(?<!\s)[ \t\r\n]++(?=[]},])')
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": COMMA,
    "key_separator": COLON,
    "json_allowed_escapes": 'nrbtf\\"u',  # Not \/, which Python's literals lack.
}


class Unenforceable(ValueError):
    """No grammar can hold the output to this. The message says why, as a clause."""


class Spelling:
    """The parts of a model's markup that are single tokens."""

    def __init__(self, table: LLTokenizer, added: Mapping[str, int], markers: Collection[str]) -> None:
        self.table = table
        self.special = {text for text, token in added.items() if table.is_special_token(token)}
        self.tokens = {text: token for text, token in added.items() if text in self.special or text in markers}
        longest_first = sorted(self.tokens, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, markup: str) -> list[str]:
        return list(filter(None, self._pattern.split(markup)))


class Rules:
    """A grammar that is being written. Methods return expressions, which are empty where there is nothing to write."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("r", body) if body else ""

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def json(self, schema: JsonDict) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}")

    def markup(self, *texts: str) -> str:
        tokens = self._spelling.tokens
        parts = (part for text in texts for part in self._spelling.split(text))
        return " ".join(f"<[{tokens[part]}]>" if part in tokens else literal(part) for part in parts)

    def without(self, text: str, markers: Iterable[str]) -> str:
        """A terminal. A special token is never part of one, and its mere spelling is harmless."""
        spelled = [literal(marker) for marker in markers if marker not in self._spelling.special]
        return self.terminal(f"({text}) & ~({ANY_TEXT} {either(spelled)} {ANY_TEXT})" if spelled else text)

    def until(self, text: str, markup: str) -> str:
        """The terminal `text`, and then the markup."""
        first, *rest = self._spelling.split(markup)
        if first in self._spelling.tokens:
            return join(text, self.markup(markup))
        lexeme = join(text, literal(first))
        return join(self.terminal(lexeme), self.markup(*rest)) if rest else self._named("r", lexeme, "[lazy]")

    def finish(self, start: str) -> str:
        """The whole grammar, which llguidance has validated. That can crash, so only a worker calls this."""
        lark = "\n".join([f"start: {start}", *self._lines])
        grammar = json.dumps({"grammars": [{"lark_grammar": lark}]})
        error = LLMatcher.validate_grammar(grammar, self._spelling.table)
        if error:
            raise Unenforceable(explain(error))
        return grammar

    def _named(self, prefix: str, body: str, options: str = "") -> str:
        key = (prefix, body, options)
        if key not in self._names:
            self._names[key] = self.name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]


def explain(error: str) -> str:
    """llguidance's error as a clause, without its listing of our grammar."""
    first, *rest = error.splitlines()
    details = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join([first, *details]))[:500]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def join(*parts: str) -> str:
    return " ".join(filter(None, parts))


def either(options: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(option or '""' for option in options))
    if not distinct:
        raise Unenforceable("a part of it admits no value")
    return f"({' | '.join(distinct)})"


def optional(part: str) -> str:
    return f"({part})?" if part else ""


def repeat(item: str, separator: str, least: int = 1, most: int | None = None, first: str = "") -> str:
    """Items with separators between them. `first` stands in for the first item where that is spelled otherwise."""
    if most == 0:
        return ""
    more = ""
    if most != 1:
        least_more = max(least - 1, 0)
        most_more = "" if most is None else most - 1
        more = f"({join(separator, item)}){{{least_more},{most_more}}}"
    some = join(first or item, more)
    return some if least else optional(some)


def without_layout(start: str) -> str:
    """The start of some JSON as a schema's grammar would write it, which allows no indentation."""
    return _STRING_OR_LAYOUT.sub(r"\1", start)
