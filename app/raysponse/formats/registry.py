"""Parsers by name: the built-in ones, and those that users add by a call, an entry point or a file."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TypeVar

from raysponse.core.errors import StartupError
from raysponse.formats.detect import detect
from raysponse.formats.parser.format import Format
from raysponse.formats.spelling.builtin_families import FAMILIES
from raysponse.formats.spelling.builtin_syntaxes import REASONING_PARSERS, TOOL_PARSERS
from raysponse.formats.spelling.family import Family

ENTRY_POINT_GROUP = "raysponse.parsers"
OFF = "none"

Plugin = Family | type
Syntax = TypeVar("Syntax")


@dataclass(frozen=True)
class Entry:
    """One registration of a plugin."""

    plugin: Plugin
    names: tuple[str, ...]
    replaces: bool = False


class Registry:
    """The plugins that one process knows, beside the built-in parsers."""

    def __init__(self) -> None:
        self.called: list[Entry] = []  # No other process would find these, so they are sent to the replicas.
        self._plugins: dict[str, Plugin] = {}
        self._sources: set[str] = set()

    def add(self, entry: Entry) -> None:
        if not isinstance(entry.plugin, Family) and not callable(getattr(entry.plugin, "feed", None)):
            raise TypeError("A plugin is a Family, or a class with a `feed` method.")
        for name in entry.names:
            is_taken = name in (OFF, *REASONING_PARSERS, *TOOL_PARSERS, *self._plugins)
            if is_taken and not entry.replaces and not _is_same(self._plugins.get(name), entry.plugin):
                raise ValueError(f"The parser name {name!r} is taken; register with replace=True to take it over.")
        self._plugins |= dict.fromkeys(entry.names, entry.plugin)
        self.called.append(entry)

    def load(self, files: Iterable[str] = (), called: Iterable[Entry] = ()) -> None:
        """Loads the installed entry points and these files, each once, and what another process registered by calls."""
        for entry in called:
            self.add(entry)
        for point in entry_points(group=ENTRY_POINT_GROUP):
            self._load_once(f"{point.name} = {point.value}", partial(self._load_entry_point, point))
        for file in files:
            self._load_once(file, partial(_run_file, Path(file)))

    def choose(
        self, reasoning_parser: str | None, tool_parser: str | None, template: str, added_tokens: Mapping[str, int]
    ) -> Family:
        """The detected family, with the named parsers in place of its own."""
        own = [plugin for plugin in self._plugins.values() if isinstance(plugin, Family)]
        detected = detect(template, added_tokens, (*(one for one in reversed(own) if one.marks), *FAMILIES))
        return self.named(reasoning_parser, tool_parser, detected).family

    def named(self, reasoning_parser: str | None, tool_parser: str | None, family: Family | None = None) -> Format:
        """A family with the named parsers in place of its own."""
        family = family or Family("named")
        if reasoning_parser and not self._keeps_own(family, reasoning_parser):
            family = self._with_reasoning(family, reasoning_parser)
        if tool_parser and not self._keeps_own(family, tool_parser):
            family = self._with_calls(family, tool_parser)
        for name in (tool_parser, reasoning_parser):
            plugin = self._plugins.get(name or "")
            if isinstance(plugin, type):
                return Format(family, plugin)
        return Format(family)

    def _keeps_own(self, family: Family, parser: str) -> bool:
        return parser in family.parsers and parser not in self._plugins

    def _with_reasoning(self, family: Family, parser: str) -> Family:
        reasoning = self._syntax("reasoning", parser, REASONING_PARSERS, lambda one: one.reasoning)
        if reasoning == family.reasoning:
            return family
        owner = self._owner(parser, lambda one: one.reasoning == reasoning) if reasoning else None
        return replace(family, reasoning=reasoning, thinking=(owner or family).thinking)

    def _with_calls(self, family: Family, parser: str) -> Family:
        calls = self._syntax("tool", parser, TOOL_PARSERS, lambda one: one.calls)
        if calls == family.calls:
            return family
        owner = self._owner(parser, lambda one: one.calls == calls) if calls else None
        if owner is None:
            return replace(family, calls=calls)
        return replace(
            family,
            calls=calls,
            stops=family.stops + owner.stops,
            not_stops=family.not_stops + owner.not_stops,
            call_id=owner.call_id,
        )

    def _owner(self, name: str, has_syntax: Callable[[Family], bool]) -> Family | None:
        """The family whose stops, call ids and thinking switch go with a named parser."""
        candidates = (self._plugins.get(name), *(family for family in FAMILIES if family.name == name), *FAMILIES)
        return next((one for one in candidates if isinstance(one, Family) and has_syntax(one)), None)

    def _syntax(
        self, kind: str, name: str, built_in: Mapping[str, Syntax], part: Callable[[Family], Syntax | None]
    ) -> Syntax | None:
        known: dict[str, Syntax | None] = {OFF: None, **built_in}
        for own_name, plugin in self._plugins.items():
            if not isinstance(plugin, Family):
                known[own_name] = None
            elif part(plugin):
                known[own_name] = part(plugin)
        if name not in known:
            raise StartupError(f"There is no {kind}_parser {name!r}; the known ones are {', '.join(sorted(known))}.")
        return known[name]

    def _load_once(self, source: str, load: Callable[[], None]) -> None:
        if source in self._sources:
            return
        count = len(self.called)
        try:
            load()
        except Exception as error:
            raise StartupError(f"The plugin {source} failed to load: {type(error).__name__}: {error}") from error
        del self.called[count:]
        self._sources.add(source)

    def _load_entry_point(self, point: EntryPoint) -> None:
        """An entry point names a plugin, or a module that registers its own."""
        plugin = point.load()
        if point.attr and self._plugins.get(point.name) is not plugin:
            self.add(Entry(plugin, (point.name,)))


def _is_same(old: Plugin | None, new: Plugin) -> bool:
    return old is new or (isinstance(old, Family) and old == new)


def _run_file(file: Path) -> None:
    # Parser states are pickled by their class's module, so it has one name in every replica, which no other has.
    name = f"raysponse_plugin_{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}"
    spec = spec_from_file_location(name, file)
    if not spec or not spec.loader:
        raise ImportError("its name must end in .py")
    module = module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)


REGISTRY = Registry()
P = TypeVar("P", bound=Plugin)


def register(plugin: P, names: Sequence[str] | str = (), *, replace: bool = False) -> P:
    """Make a Family or a parser class known, under `names` or else its own name."""
    own = plugin.name if isinstance(plugin, Family) else getattr(plugin, "__name__", "")
    if isinstance(names, str):
        names = [names]
    REGISTRY.add(Entry(plugin, tuple(names or [own]), replace))
    return plugin


def parser_named(*names: str, replace: bool = False) -> Callable[[P], P]:
    """`register`, as a class decorator."""
    return lambda plugin: register(plugin, names, replace=replace)
