"""The grammar of tool calls, in whatever way a CallSyntax spells them."""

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
from raysponse.prompt.grammars.tagged import ElementArguments, TaggedArguments
from raysponse.prompt.grammars.tidy import tidy


def parameters(callee: Callee) -> JsonDict:
    """The schema that binds the callee's arguments."""
    if callee.strict is False and not callee.input_format:
        return {"type": "object"}
    stated = callee.parameters.get("type", "object")
    if "object" not in (stated if isinstance(stated, list) else [stated]):
        raise Unenforceable("its parameters must have the type object")
    return dict(tidy(callee.parameters)) | ({} if "$ref" in callee.parameters else {"type": "object"})


def prose(rules: Rules, syntax: CallSyntax) -> str:
    """A terminal for text in which no call begins."""
    if syntax.has_bare_calls:  # To the parser, the closer alone makes calls of what it follows.
        return rules.without(ANY_TEXT, (*syntax.openers, syntax.outer.close))
    if syntax.is_marked:
        return rules.without(ANY_TEXT, syntax.openers)
    starts = map(literal, filter(None, ("[" if syntax.listed else "{", syntax.outer.open)))
    return rules.terminal(rf"{ANY_TEXT} & ~(/\s*/ {either(starts)} {ANY_TEXT})")


def calls(rules: Rules, syntax: CallSyntax, callees: Sequence[Callee], most: int | None, text: str = "") -> str:
    """One call or more, after the terminal `text` where the syntax has an opener to end that."""
    if syntax.channels:
        return _messages(rules, syntax, callees, most)
    body = rules.rule(either(call_body(rules, syntax, callee) for callee in callees))
    after_opener = join(body, rules.markup(syntax.call.close))
    if syntax.is_marked and not syntax.section:
        return _blocks(rules, syntax, after_opener, most, text)
    call = join(rules.markup(syntax.call.open), after_opener)
    run = rules.rule(repeat(call, rules.markup(syntax.separator), most=most))
    if syntax.section:
        return _section(rules, syntax, run, text)
    if syntax.listed:
        run = join('"["', run, '"]"')
    return join(optional(rules.markup(syntax.outer.open)), run, optional(rules.markup(syntax.outer.close)))


def call_body(rules: Rules, syntax: CallSyntax, callee: Callee) -> str:
    """What stands between a call's opener and its closer."""
    notation = syntax.arguments
    layout = rules.markup(syntax.layout)
    arguments = _arguments(rules, syntax, callee)
    if isinstance(notation, notations.JsonObject):
        members = {notation.name_key: literal(dump(callee.name)), notation.argument_keys[0]: arguments}
        whole = _object(members if notation.name_key else {callee.name: arguments})
        return join(layout, whole, layout) if syntax.call.open else whole
    name = _name(rules, syntax, callee)
    if isinstance(notation, notations.Elements):
        return join(name, arguments)
    if isinstance(notation, notations.Tagged):
        return join(name, layout, arguments)
    if notation == notations.Json(fenced=True):
        arguments = join(literal("```json\n"), arguments, literal("\n```"))
    return join(name, layout, arguments, layout)


def _messages(rules: Rules, syntax: CallSyntax, callees: Sequence[Callee], most: int | None) -> str:
    """Calls that are messages, each with a header."""
    if not syntax.section:  # The first call's closer ends the output.
        body = rules.rule(either(call_body(rules, syntax, callee) for callee in callees))
        return join(rules.markup(syntax.call.open), body)
    assert syntax.channels
    opener = rules.markup(syntax.channels.message, syntax.section.open, syntax.layout, syntax.call.open)
    closer = rules.markup(syntax.call.close, syntax.layout, syntax.section.close)
    options = [join(literal(callee.name), opener, call_body(rules, syntax, callee)) for callee in callees]
    message = rules.rule(join(rules.markup(syntax.channels.channel), either(options), closer))
    return repeat(message, rules.markup(syntax.separator), most=most)


def _blocks(rules: Rules, syntax: CallSyntax, after_opener: str, most: int | None, text: str) -> str:
    """Calls that each stand alone, or in a wrapper that the first may lack."""
    call = join(rules.markup(syntax.call.open), after_opener)
    first = join(_after(rules, text, syntax.call.open), after_opener)
    if syntax.wrapper:
        inside = join(rules.markup(syntax.layout), call)
        closer = rules.markup(syntax.layout, syntax.wrapper.close)
        wrapped = join(_after(rules, text, syntax.wrapper.open), inside, closer)
        first = either([wrapped, join(first, optional(closer))])
        call = join(rules.markup(syntax.wrapper.open), inside, closer)
    return repeat(call, rules.markup(syntax.separator), most=most, first=first)


def _section(rules: Rules, syntax: CallSyntax, run: str, text: str) -> str:
    """A run of calls in either spelling of their section, since the model's own choice must stay open to it."""
    layout = rules.markup(syntax.layout)
    options = []
    for section in filter(None, (syntax.section, syntax.variant)):
        opener = _after(rules, text, section.open)
        if syntax.around:
            opener = either([opener, join(_after(rules, text, syntax.around.open), rules.markup(section.open))])
        inside = run
        if syntax.listed:
            inside = join("" if section.open.endswith("[") else '"["', run, '"]"')
        closer = rules.markup(syntax.layout, section.close)
        options.append(join(opener, layout, inside, closer if section is syntax.section else optional(closer)))
    if not syntax.around:
        return either(options)
    if text:  # What comes before the section also ends a plain answer, so it must not commit the model to a call.
        options.append(_after(rules, text, syntax.around.open))
    return join(either(options), optional(rules.markup(syntax.around.close)))


def _after(rules: Rules, text: str, marker: str) -> str:
    """A marker, after the terminal `text` if there is one."""
    return rules.until(text, marker) if text else rules.markup(marker)


def _arguments(rules: Rules, syntax: CallSyntax, callee: Callee) -> str:
    notation = syntax.arguments
    form = callee.input_format
    grammar = InputGrammar(form) if form and form.type == "grammar" else None
    writer: TaggedArguments | ElementArguments | LiteralArguments
    if isinstance(notation, notations.Tagged):
        writer = TaggedArguments(rules, notation, syntax.layout)
    elif isinstance(notation, notations.Elements):
        writer = ElementArguments(rules, notation, syntax.markers)
    elif isinstance(notation, notations.Literals):
        writer = LiteralArguments(rules, notation)
    elif grammar:
        return _object({"input": join(literal('"'), grammar.write(rules, in_json=True), literal('"'))})
    else:
        return rules.json(parameters(callee))
    return writer.of_input(grammar) if grammar else writer.of_schema(parameters(callee))


def _name(rules: Rules, syntax: CallSyntax, callee: Callee) -> str:
    name = syntax.name
    any_id = "/[0-9]{1,4}/" if name.id.isdigit() else f"/[A-Za-z0-9]{{{len(name.id)}}}/"
    call_id = join(rules.markup(name.id_open), any_id) if name.id else ""
    before = rules.markup(name.keyword, name.open, name.namespace)
    return join(before, literal(callee.name), call_id, rules.markup(name.close))


def _object(members: dict[str, str]) -> str:
    """A JSON object, in the lexemes of llguidance's own JSON."""
    written = (join(literal(dump(key)), regex(COLON), value) for key, value in members.items())
    return join('"{"', f" {regex(COMMA)} ".join(written), '"}"')
