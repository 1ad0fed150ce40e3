"""The grammar of arguments that are written as raw text between tags."""

import json

from raysponse.core.wire import JsonDict
from raysponse.formats.spelling.markers import tags
from raysponse.formats.spelling.notations import JSON_TYPES, Elements, Tagged
from raysponse.formats.spelling.value_types import ANY, parameter_types
from raysponse.prompt.grammars.inputs import InputGrammar
from raysponse.prompt.grammars.rules import ANY_TEXT, Rules, Unenforceable, either, join, literal, optional, repeat
from raysponse.prompt.grammars.schemas import Schema, branches, members, only, raw_string, standalone

_ANY_KEY = r'/[^\s<>"]([^\n<>"]{0,62}[^\s<>"])?/'
_ANY_ELEMENT = "/[A-Za-z0-9_.$-]{1,64}/"
# The parser gives text its type by its look. These are the looks of each type but the string.
_LOOKS = {
    "null": r"/\s*(null|None)\s*/",
    "boolean": r"/\s*(true|false|True|False)\s*/",
    "integer": r"/\s*[-+]?\.?[0-9](?s:.*)/",
    "number": r"/\s*[-+]?\.?[0-9](?s:.*)/",
    "array": r"/\s*(\[(?s:.*)|\((?s:.*)\)\s*)/",
    "object": r"/\s*\{(?s:.*)/",
}


class TaggedArguments:
    """Writes a schema, or a custom tool's grammar, as rules for a Tagged notation. The layout follows each member."""

    def __init__(self, rules: Rules, notation: Tagged, layout: str) -> None:
        self._rules = rules
        self._notation = notation
        self._layout = layout
        self._key_tags: list[str] = []  # In a value, the parser may take one of these for the next member.
        self._ending = notation.padding + notation.value.close

    def of_schema(self, root: JsonDict) -> str:
        key = self._notation.key
        self._key_tags = [key.open + name + key.close for name in parameter_types(root) if name]
        options = [self._object(branch, root) for branch in branches(root, root) if branch["type"] == "object"]
        return either(options)

    def of_input(self, grammar: InputGrammar) -> str:
        rules = self._rules
        ends_in_token = rules.markup(self._ending).startswith("<")
        text = grammar.write(rules, in_json=False, before="" if ends_in_token else self._ending[0])
        value = self._raw(text) if grammar.is_regular else join(text, rules.markup(self._ending))
        return self._member('"input"', join(self._opener(self._notation.value.open), value))

    def _object(self, branch: JsonDict, root: JsonDict) -> str:
        types = parameter_types(root)
        parts = []
        for key, schema, is_required in members(branch):
            if key != key.strip() or self._notation.key.close in key:
                raise Unenforceable(f"this model's notation can't write the key {key!r}")
            member = self._member(literal(key), self._value(schema, root, types.get(key) or types.get(None, ANY)))
            parts.append(member if is_required else optional(member))
        others = branch.get("additionalProperties", True)
        if not parts and others is not False:
            return self._member(_ANY_KEY, self._value(others, root, types.get(None, ANY))) + "*"
        return join(*parts)

    def _member(self, key: str, value: str) -> str:
        rules = self._rules
        notation = self._notation
        gap = self._layout if tags(notation.value.open) else ""
        tag = join(rules.markup(notation.key.open), key, rules.markup(notation.key.close, gap))
        return rules.rule(join(tag, value, rules.markup(self._layout)))

    def _value(self, schema: Schema, root: JsonDict, read_as: frozenset[str]) -> str:
        if "string" not in read_as and isinstance(schema, dict):
            return self._json(schema, root, read_as)
        found = list(branches(schema, root))
        strings = [raw_string(branch) for branch in found if branch["type"] == "string"]
        others = [branch for branch in found if branch["type"] != "string"]
        if strings and not self._notation.json_open:
            strings, others = _told_apart(strings, others, read_as)
        options = [join(self._opener(self._notation.value.open), self._raw(either(strings)))] if strings else []
        if others:
            options.append(self._json({"anyOf": others}, root, read_as))
        return either(options)

    def _json(self, schema: JsonDict, root: JsonDict, read_as: frozenset[str]) -> str:
        kinds = [kind for kind in JSON_TYPES if kind in read_as or (kind == "number" and "integer" in read_as)]
        opener = either(self._opener(self._notation.json_opener(kind)) for kind in kinds)
        return join(opener, self._rules.json(standalone(schema, root)), self._rules.markup(self._ending))

    def _raw(self, text: str) -> str:
        text = self._rules.without(text, [self._notation.value.close, *self._key_tags])
        return self._rules.until(text, self._ending)

    def _opener(self, opener: str) -> str:
        return self._rules.markup(opener, self._notation.padding)


class ElementArguments:
    """Writes a schema, or a custom tool's grammar, as rules for an Elements notation.

    The rule for an element's content includes the start of the closing tag, which is what ends raw text.
    """

    def __init__(self, rules: Rules, notation: Elements, markers: tuple[str, ...]) -> None:
        self._rules = rules
        self._notation = notation
        self._ending = notation.tag_open + "/"
        # An undeclared key must not have the name of one of the call's own tags.
        closers = [marker for marker in markers if marker.startswith(self._ending)]
        self._reserved = [closer.removeprefix(self._ending).removesuffix(">") for closer in closers]
        self._root: JsonDict = {}
        self._names: dict[str, str] = {}  # By schema, since one may contain itself.

    def of_schema(self, root: JsonDict) -> str:
        self._root = root
        self._names = {}
        return either(self._members(branch) for branch in branches(root, root) if branch["type"] == "object")

    def of_input(self, grammar: InputGrammar) -> str:
        ending = self._rules.markup(self._ending)
        text = grammar.write(self._rules, in_json=False, before="" if ending.startswith("<") else self._ending[0])
        return self._element('"input"', self._raw(text) if grammar.is_regular else join(text, ending))

    def _element(self, key: str, content: str) -> str:
        return self._rules.rule(join(self._rules.markup(self._notation.tag_open), key, '">"', content, key, '">"'))

    def _members(self, branch: JsonDict) -> str:
        parts = []
        for key, schema, is_required in members(branch):
            if ">" in key or key.startswith("/"):
                raise Unenforceable(f"this model's notation can't write the key {key!r}")
            element = self._element(literal(key), self._content(schema))
            parts.append(element if is_required else optional(element))
        others = branch.get("additionalProperties", True)
        if not parts and others is not False:
            any_key = self._rules.terminal(f"{_ANY_ELEMENT} & ~{either(map(literal, self._reserved))}")
            return self._element(any_key, self._content(others)) + "*"
        return join(*parts)

    def _content(self, schema: Schema) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._rules.name()
            self._rules.define(self._names[key], either(self._options(schema)))
        return self._names[key]

    def _options(self, schema: Schema) -> list[str]:
        found = list(branches(schema, self._root))
        strings = [raw_string(branch) for branch in found if branch["type"] == "string"]
        containers = [branch for branch in found if branch["type"] in ("array", "object")]
        scalars = [branch for branch in found if branch["type"] not in ("string", "array", "object")]
        options = []
        if strings:
            read_as = frozenset(branch["type"] for branch in found)
            strings, others = _told_apart(strings, scalars + containers, read_as)
            scalars = [branch for branch in others if branch not in containers]
            options.append(self._raw(either(strings)))
        ending = self._rules.markup(self._ending)
        if scalars:
            options.append(join(self._rules.json({"anyOf": scalars}), ending))
        for branch in containers:
            inside = self._items(branch) if branch["type"] == "array" else self._members(branch)
            options.append(join(inside, ending))
        return options

    def _items(self, branch: JsonDict) -> str:
        only(branch, "type", "items", "minItems", "maxItems")
        item = self._element(literal(self._notation.item), self._content(branch.get("items", True)))
        return repeat(item, "", branch.get("minItems", 0), branch.get("maxItems"))

    def _raw(self, text: str) -> str:
        return self._rules.until(self._rules.without(text, [self._notation.tag_open]), self._ending)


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
