"""The ways to spell a call's arguments. Each writes JSON text as parts, which the call's layout then joins."""

import re
from dataclasses import dataclass

from raysponse.formats.spelling.json_text import dump, load
from raysponse.formats.spelling.markers import Markers, tags
from raysponse.formats.spelling.value_types import types_of

JSON_TYPES = ("number", "boolean", "null", "array", "object")  # All but the string.


@dataclass(frozen=True)
class JsonObject:
    """The name and the arguments in one object: {"name": "tide", "arguments": {"port": "Brest"}}."""

    name_key: str = "name"  # If empty, the name is the key of the arguments: {"tide": {"port": "Brest"}}.
    # Any is read, and the first is written. Small models copy "parameters" from the tool's definition.
    argument_keys: tuple[str, ...] = ("arguments", "parameters")

    @property
    def markers(self) -> tuple[str, ...]:
        return ()

    def write(self, name: str, arguments: str) -> list[str]:
        if not self.name_key:
            return [f"{{{dump(name)}: {arguments}}}"]
        return [f'{{"{self.name_key}": {dump(name)}, "{self.argument_keys[0]}": {arguments}}}']


@dataclass(frozen=True)
class Json:
    """The arguments alone, after the name: {"port": "Brest"}."""

    fenced: bool = False  # In a Markdown code block.

    @property
    def markers(self) -> tuple[str, ...]:
        return ()

    def write(self, arguments: str) -> list[str]:
        return [f"```json\n{arguments}\n```" if self.fenced else arguments]


@dataclass(frozen=True)
class Tagged:
    """Raw text between tags, typed by the tool's schema: <arg_key>port</arg_key><arg_value>Brest</arg_value>."""

    key: Markers
    value: Markers
    padding: str = ""  # One character on each side of a value, which is not part of it.
    # Opens a value that is JSON, and may name its `{type}`. `value.open` then means a string, whatever the schema says.
    json_open: str = ""

    def json_opener(self, kind: str) -> str:
        """What opens a value of one of the JSON_TYPES."""
        return self.json_open.replace("{type}", kind) or self.value.open

    @property
    def markers(self) -> tuple[str, ...]:
        return self.key.open, *tags(self.key.close, self.value.open, self.json_open), self.value.close

    def write(self, arguments: str) -> list[str]:
        members = load(arguments)
        if not isinstance(members, dict):
            return [arguments]
        return [part for key, value in members.items() for part in self._write_member(key, value)]

    def _write_member(self, key: str, value: object) -> list[str]:
        if isinstance(value, str):
            opener = self.value.open
            text = value
        else:
            (kind,) = types_of(value).intersection(JSON_TYPES)
            opener = self.json_opener(kind)
            text = dump(value)
        parts = [self.key.open + key + self.key.close, f"{opener}{self.padding}{text}{self.padding}{self.value.close}"]
        return parts if tags(opener) else ["".join(parts)]


@dataclass(frozen=True)
class Elements:
    """Nested elements named by their keys, with raw text typed by the schema: <stops><item>Brest</item></stops>."""

    tag_open: str  # Begins every tag, in place of a plain `<`.
    item: str = "item"  # The name of an array's elements.

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.tag_open,)

    def write(self, arguments: str) -> list[str]:
        members = load(arguments)
        return [self._content(members) if isinstance(members, dict) else arguments]

    def _content(self, value: object) -> str:
        if isinstance(value, dict):
            return "".join(self._element(key, member) for key, member in value.items())
        if isinstance(value, list):
            return "".join(self._element(self.item, item) for item in value)
        return value if isinstance(value, str) else dump(value)

    def _element(self, key: str, value: object) -> str:
        return f"{self.tag_open}{key}>{self._content(value)}{self.tag_open}/{key}>"


@dataclass(frozen=True)
class Literals:
    """Values as in source code: (port="Brest", days=2). Python's and JSON's spellings are always read."""

    brackets: Markers
    assign: str
    comma: str = ","
    quote: str = ""  # A marker on each side of a string with no escapes. With it, nested keys are bare too.
    constants: tuple[str, str, str] = ("true", "false", "null")

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.quote,) if self.quote else ()

    def write(self, arguments: str) -> list[str]:
        members = load(arguments)
        if not isinstance(members, dict):
            return [arguments]
        inside = self.comma.join(self._key(key) + self.assign + self._value(value) for key, value in members.items())
        return [self.brackets.open + inside + self.brackets.close]

    def _key(self, key: str) -> str:
        return key if re.fullmatch(r"[\w.$-]+", key) else self._value(key)

    def _value(self, value: object) -> str:
        match value:
            case None | bool():
                return self.constants[(True, False, None).index(value)]
            case str() if self.quote and self.quote not in value:
                return self.quote + value + self.quote
            case list():
                return f"[{self.comma.join(map(self._value, value))}]"
            case dict():
                key = self._key if self.quote else self._value
                return "{" + self.comma.join(f"{key(name)}:{self._value(item)}" for name, item in value.items()) + "}"
        return dump(value)


Notation = JsonObject | Json | Tagged | Elements | Literals
