"""The grammar of arguments that are written as source code."""

import json
import re

from raysponse.core.wire import JsonDict
from raysponse.formats.spelling.notations import Literals
from raysponse.prompt.grammars.inputs import InputGrammar
from raysponse.prompt.grammars.rules import Rules, either, join, literal, optional, repeat
from raysponse.prompt.grammars.schemas import Schema, branches, members, only, raw_string

_BARE_KEY = "[A-Za-z0-9_.$-]{1,64}"


class LiteralArguments:
    """Writes a schema, or a custom tool's grammar, as rules for a Literals notation."""

    def __init__(self, rules: Rules, notation: Literals) -> None:
        self._rules = rules
        self._notation = notation
        self._comma = f"/{notation.comma.strip()} ?/"
        self._root: JsonDict = {}
        self._names: dict[str, str] = {}  # By schema, since one may contain itself.

    def of_schema(self, root: JsonDict) -> str:
        self._root = root
        self._names = {}
        objects = (branch for branch in branches(root, root) if branch["type"] == "object")
        return self._bracketed(either(self._members(branch, is_outermost=True) for branch in objects))

    def of_input(self, grammar: InputGrammar) -> str:
        rules = self._rules
        quote = self._notation.quote
        if not quote:
            value = join(literal('"'), grammar.write(rules, in_json=True), literal('"'))
        else:
            text = grammar.write(rules, in_json=False, before="" if rules.markup(quote).startswith("<") else quote[0])
            value = self._quoted(text) if grammar.is_regular else join(rules.markup(quote), text, rules.markup(quote))
        return self._bracketed(join('"input"', literal(self._notation.assign), value))

    def _bracketed(self, inside: str) -> str:
        return join(literal(self._notation.brackets.open), inside, literal(self._notation.brackets.close))

    def _value(self, schema: Schema) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._rules.name()
            self._rules.define(self._names[key], either(map(self._branch, branches(schema, self._root))))
        return self._names[key]

    def _branch(self, branch: JsonDict) -> str:
        true, false, null = map(literal, self._notation.constants)
        match branch["type"]:
            case "null":
                return null
            case "boolean" if "const" in branch:
                return true if branch["const"] else false
            case "boolean":
                return either([true, false])
            case "string" if self._notation.quote:
                return self._quoted(raw_string(branch))
            case "array":
                only(branch, "type", "items", "minItems", "maxItems")
                item = self._value(branch.get("items", True))
                return join('"["', repeat(item, self._comma, branch.get("minItems", 0), branch.get("maxItems")), '"]"')
            case "object":
                return join('"{"', self._members(branch, is_outermost=False), '"}"')
        return self._rules.json(branch)

    def _members(self, branch: JsonDict, *, is_outermost: bool) -> str:
        assign = literal(self._notation.assign) if is_outermost else "/: ?/"
        is_bare = is_outermost or bool(self._notation.quote)
        named = members(branch)
        others = branch.get("additionalProperties", True)
        if not named and others is not False:
            key = f"/{_BARE_KEY}/" if is_bare else self._value({"type": "string"})
            return repeat(self._rules.rule(join(key, assign, self._value(others))), self._comma, least=0)
        whole = ""  # The members from one onwards, with none before them.
        rest = ""  # The same, after some.
        for key, schema, is_required in reversed(named):
            spelled = literal(key) if is_bare and re.fullmatch(_BARE_KEY, key) else self._value({"const": key})
            member = join(spelled, assign, self._value(schema))
            whole = self._rules.rule(either([join(member, rest), *([] if is_required else [whole])]))
            later = join(self._comma, member)
            rest = self._rules.rule(join(later if is_required else optional(later), rest))
        return whole

    def _quoted(self, text: str) -> str:
        rules = self._rules
        quote = self._notation.quote
        return join(rules.markup(quote), rules.until(rules.without(text, [quote]), quote))
