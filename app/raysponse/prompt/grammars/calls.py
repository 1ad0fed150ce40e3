"""Calls, in whatever way a CallSyntax spells them."""

from collections.abc import Sequence

from raysponse.core.request.output_spec import Callee
from raysponse.core.wire import JsonDict
from raysponse.formats.spelling import notations
from raysponse.formats.spelling.json_text import dump
from raysponse.formats.spelling.syntax import CallSyntax
from raysponse.prompt.grammars.inputs import InputGrammar
from raysponse.prompt.grammars.literals import LiteralArguments
from raysponse.prompt.grammars.rules import (
    ANY_TEXT,
    COLON,
    COMMA,
    Rules,
    Unenforceable,
    either,
    join,
    literal,
    optional,
    regex,
    repeat,
)
from raysponse.prompt.grammars.tagged import TaggedArguments
from raysponse.prompt.grammars.tidy import tidy


def parameters(callee: Callee) -> JsonDict:
    """The schema that binds the callee's arguments."""
    if not (callee.strict or callee.input_format):
        return {"type": "object"}
    stated = callee.parameters.get("type", "object")
    if "object" not in (stated if isinstance(stated, list) else [stated]):
        raise Unenforceable("its parameters must have the type object")
    return dict(tidy(callee.parameters)) | ({} if "$ref" in callee.parameters else {"type": "object"})


def prose(rules: Rules, syntax: CallSyntax) -> str:
    """A terminal for text in which no call begins."""
    if syntax.is_marked:
        return rules.without(ANY_TEXT, syntax.openers)
    starts = map(literal, filter(None, ("[" if syntax.listed else "{", syntax.outer.open)))
    return rules.terminal(rf"{ANY_TEXT} & ~(/\s*/ {either(starts)} {ANY_TEXT})")


def calls(rules: Rules, syntax: CallSyntax, callees: Sequence[Callee], most: int | None, text: str = "") -> str:
    """One call or more, after the terminal `text` where the syntax has an opener to end that."""
    markup, layout, outer = rules.markup, syntax.layout, syntax.outer
    body = rules.rule(either(call_body(rules, syntax, callee) for callee in callees))
    if syntax.channels:  # Its closer ends the output.
        return join(markup(syntax.call.open), body)

    def opened(marker: str) -> str:
        return rules.until(text, marker) if text else markup(marker)

    rest = join(body, markup(syntax.call.close))
    call, separator = join(markup(syntax.call.open), rest), markup(syntax.separator)
    if syntax.is_marked and not syntax.section:
        first = join(opened(syntax.call.open), rest)
        if syntax.wrapper:
            inside, closer = join(markup(layout), call), markup(layout, outer.close)
            first = either([join(opened(outer.open), inside, closer), join(first, optional(closer))])
            call = join(markup(outer.open), inside, closer)
        return repeat(call, separator, most=most, first=first)
    run = repeat(call, separator, most=most)
    run = join('"["', run, '"]"') if syntax.listed else run
    if syntax.section:
        return join(opened(outer.open), markup(layout), run, markup(layout, outer.close))
    return join(optional(markup(outer.open)), run, optional(markup(outer.close)))


def call_body(rules: Rules, syntax: CallSyntax, callee: Callee) -> str:
    """What stands between a call's opener and its closer."""
    notation, layout = syntax.arguments, rules.markup(syntax.layout)
    form = callee.input_format
    grammar = InputGrammar(form) if form and form.type == "grammar" else None
    if isinstance(notation, notations.Tagged):
        tagged = TaggedArguments(rules, notation, syntax.layout)
        arguments = tagged.of_input(grammar) if grammar else tagged.of_schema(parameters(callee))
        return join(_name(rules, syntax, callee), layout, arguments)
    if isinstance(notation, notations.Literals):
        literals = LiteralArguments(rules, notation)
        arguments = literals.of_input(grammar) if grammar else literals.of_schema(parameters(callee))
    elif grammar:
        arguments = _object({"input": join(literal('"'), grammar.write(rules, in_json=True), literal('"'))})
    else:
        arguments = rules.json(parameters(callee))
    if isinstance(notation, notations.JsonObject):
        whole = _object({notation.name_key: literal(dump(callee.name)), notation.argument_keys[0]: arguments})
        return join(layout, whole, layout)
    if notation == notations.Json(fenced=True):
        arguments = join(literal("```json\n"), arguments, literal("\n```"))
    return join(_name(rules, syntax, callee), layout, arguments, layout)


def _name(rules: Rules, syntax: CallSyntax, callee: Callee) -> str:
    name = syntax.name
    any_id = "/[0-9]{1,4}/" if name.id.isdigit() else f"/[A-Za-z0-9]{{{len(name.id)}}}/"
    own_id = join(rules.markup(name.id_open), any_id) if name.id else ""
    before = rules.markup(name.keyword, name.open, name.namespace)
    return join(before, literal(callee.name), own_id, rules.markup(name.close))


def _object(members: dict[str, str]) -> str:
    """In the lexemes of llguidance's own JSON."""
    written = (join(literal(dump(key)), regex(COLON), value) for key, value in members.items())
    return join('"{"', f" {regex(COMMA)} ".join(written), '"}"')
