"""Arguments as raw text between tags."""

from raysponse.core.wire import JsonDict
from raysponse.formats.spelling.markers import tags
from raysponse.formats.spelling.notations import Tagged
from raysponse.formats.spelling.value_types import ANY, parameter_types
from raysponse.prompt.grammars.inputs import InputGrammar
from raysponse.prompt.grammars.rules import ANY_TEXT, Rules, Unenforceable, either, join, literal, optional
from raysponse.prompt.grammars.schemas import Schema, branches, members, raw_string, standalone

_ANY_KEY = r'/[^\s<>"]([^\n<>"]{0,62}[^\s<>"])?/'
# The parser gives text its type by its look. These are the looks of each type but the string.
_LOOKS = {
    "null": r"/\s*(null|None)\s*/",
    "boolean": r"/\s*(true|false|True|False)\s*/",
    "integer": r"/\s*[-0-9](?s:.*)/",
    "number": r"/\s*[-0-9](?s:.*)/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}


class TaggedArguments:
    """Each member is followed by the layout."""

    def __init__(self, rules: Rules, notation: Tagged, layout: str) -> None:
        self._rules, self._notation, self._layout = rules, notation, layout
        self._ending = notation.padding + notation.value.close

    def of_schema(self, root: JsonDict) -> str:
        options = [self._object(branch, root) for branch in branches(root, root) if branch["type"] == "object"]
        return either(options)

    def of_input(self, grammar: InputGrammar) -> str:
        rules = self._rules
        ends_in_token = rules.markup(self._ending).startswith("<")
        text = grammar.write(rules, in_json=False, before="" if ends_in_token else self._ending[0])
        value = self._raw(text) if grammar.is_regular else join(text, rules.markup(self._ending))
        return self._member('"input"', join(self._opener(self._notation.value.open), value))

    def _object(self, branch: JsonDict, root: JsonDict) -> str:
        types, parts = parameter_types(root), []
        for key, schema, is_required in members(branch):
            if key != key.strip() or self._notation.key.close in key:
                raise Unenforceable(f"this model's notation can't write the key {key!r}")
            member = self._member(literal(key), self._value(schema, root, types.get(key) or types.get(None, ANY)))
            parts.append(member if is_required else optional(member))
        if not parts and (others := branch.get("additionalProperties", True)) is not False:
            return self._member(_ANY_KEY, self._value(others, root, types.get(None, ANY))) + "*"
        return join(*parts)

    def _member(self, key: str, value: str) -> str:
        rules, notation = self._rules, self._notation
        gap = self._layout if tags(notation.value.open) else ""
        tag = join(rules.markup(notation.key.open), key, rules.markup(notation.key.close, gap))
        return rules.rule(join(tag, value, rules.markup(self._layout)))

    def _value(self, schema: Schema, root: JsonDict, read_as: frozenset[str]) -> str:
        if "string" not in read_as and isinstance(schema, dict):
            return self._json(schema, root)
        found = list(branches(schema, root))
        strings = [raw_string(branch) for branch in found if branch["type"] == "string"]
        others = [branch for branch in found if branch["type"] != "string"]
        if strings and not self._notation.json_open:
            strings, others = _told_apart(strings, others, read_as)
        options = [join(self._opener(self._notation.value.open), self._raw(either(strings)))] if strings else []
        return either([*options, *([self._json({"anyOf": others}, root)] if others else [])])

    def _json(self, schema: JsonDict, root: JsonDict) -> str:
        opener = self._opener(self._notation.json_open or self._notation.value.open)
        return join(opener, self._rules.json(standalone(schema, root)), self._rules.markup(self._ending))

    def _raw(self, text: str) -> str:
        return self._rules.until(self._rules.without(text, [self._notation.value.close]), self._ending)

    def _opener(self, opener: str) -> str:
        return self._rules.markup(opener, self._notation.padding)


def _told_apart(
    strings: list[str], others: list[JsonDict], read_as: frozenset[str]
) -> tuple[list[str], list[JsonDict]]:
    """Keeps strings from looking like a type that would break the schema. Words join the strings' lexeme."""
    free = {branch["type"] for branch in others if len(branch) == 1} if ANY_TEXT in strings else set()
    free |= {"integer"} if "number" in free else set()
    looks = [look for kind, look in _LOOKS.items() if kind in read_as - free]
    texts = [f"({either(strings)} & ~{either(looks)})"] if looks else strings
    for branch in others:
        if branch["type"] == "null":
            texts.append('"null"')
        elif branch["type"] == "boolean":
            texts += [literal(str(value).lower()) for value in (True, False) if branch.get("const", value) == value]
    return texts, [branch for branch in others if branch["type"] not in {"null", "boolean", *free}]
