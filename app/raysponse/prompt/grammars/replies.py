"""The grammar of a whole reply: reasoning whose words are free, and then an answer or calls."""

import re
from enum import Enum, auto

from raysponse.core.request.output_spec import OutputSpec
from raysponse.formats.spelling.family import Family
from raysponse.formats.spelling.syntax import Channels, ReasoningSyntax
from raysponse.prompt.grammars.calls import calls, prose
from raysponse.prompt.grammars.inputs import InputGrammar
from raysponse.prompt.grammars.rules import ANY_TEXT, Rules, either, join, optional
from raysponse.prompt.grammars.tidy import tidy

_GAP = r"/[ \n]{1,2}/?"


class Start(Enum):
    """Where the prompt leaves the model."""

    MAY_THINK = auto()
    THINKING = auto()
    NO_THINKING = auto()
    IN_MESSAGE = auto()  # Past the header of a message that isn't reasoning.


def start_after(prompt_end: str, family: Family, thinking: bool | None) -> Start:
    reasoning = family.reasoning
    frame = _frame(family)
    if frame:
        last = re.split("|".join(map(re.escape, (frame.start, *frame.ends))), prompt_end)[-1]
        header, has_body, _ = last.partition(frame.message)
        if has_body and frame.channel in header:
            return Start.THINKING if frame.channel + frame.reasoning in header else Start.IN_MESSAGE
    elif reasoning and reasoning.is_open_after(prompt_end):
        return Start.THINKING
    if not reasoning or thinking is False or prompt_end.rstrip().endswith((*reasoning.closers, reasoning.forced_close)):
        return Start.NO_THINKING
    return Start.MAY_THINK


def answer_grammar(spec: OutputSpec) -> InputGrammar | None:
    """The grammar that the client wrote for the answer, if no schema decides that."""
    source = spec.gbnf if spec.pattern is None else spec.pattern
    return None if source is None or spec.schema is not None else InputGrammar(source)


def answer(rules: Rules, spec: OutputSpec) -> str:
    """The expression for the answer. It is empty where the answer is free."""
    if spec.schema is not None:
        return rules.json(tidy(spec.schema))
    grammar = answer_grammar(spec)
    return rules.rule(grammar.write(rules, in_json=False)) if grammar else ""


def reply(rules: Rules, family: Family, spec: OutputSpec, start: Start) -> str:
    frame = _frame(family)
    if frame:
        return _messages(rules, family, frame, spec, start)
    syntax = family.calls
    bound = answer(rules, spec)
    text = ""
    if not (bound or spec.must_call):
        text = prose(rules, syntax) if syntax else ANY_TEXT
    options = [] if spec.must_call else [bound or text]
    if syntax and spec.callees:
        options.append(calls(rules, syntax, spec.callees, spec.max_calls, text))
    body = rules.rule(either(options))
    if not family.reasoning or start is Start.NO_THINKING:
        return body
    thought = _thought(rules, family.reasoning, syntax.openers if syntax and spec.callees else ())
    wrapped = [body]
    marks = family.reasoning.answer
    if marks:
        wrapped.append(join(rules.markup(marks.open), _GAP, body, optional(rules.markup(marks.close))))
    after_opener = join(thought, _GAP, either(wrapped))
    if start is Start.THINKING:
        return after_opener
    indent = rules.terminal(r"/\s*/" if text else r"/\n?/")
    openers = either(rules.until(indent, opener) for opener in family.reasoning.openers)
    return either([join(openers, after_opener), body])


def _thought(rules: Rules, reasoning: ReasoningSyntax, call_openers: tuple[str, ...]) -> str:
    """Reasoning and its closer. It holds no call, since the parser takes one that ends the output for real."""
    words = rules.without(ANY_TEXT, (*reasoning.closers, *call_openers))
    return either(rules.until(words, closer) for closer in reasoning.closers)


def _messages(rules: Rules, family: Family, frame: Channels, spec: OutputSpec, start: Start) -> str:
    """A reply that is a series of messages on channels, as in Harmony."""
    markup = rules.markup
    words = rules.without(ANY_TEXT, frame.markers)
    bound = answer(rules, spec)
    onward = frame.ends[0] + frame.start + frame.role
    rest = rules.until(words, onward)
    options = []
    call = ""
    if not spec.must_call:
        options.append(join(markup(frame.channel, frame.answer, frame.message), bound or words))
    if family.calls and spec.callees:
        call = calls(rules, family.calls, spec.callees, spec.max_calls)
        preamble = join(markup(frame.channel, frame.preamble, frame.message), rest)
        options.append(call if bound or spec.must_call else join(optional(preamble), call))
    if start is Start.IN_MESSAGE:
        continuations = [] if spec.must_call else [bound or words]
        if call:
            continuations.append(join(markup(onward), call))
        return either(continuations)
    if start is Start.NO_THINKING:
        return either(options)
    thoughts = f"({join(markup(frame.channel, frame.reasoning, frame.message), rest)})*"
    return join(rest if start is Start.THINKING else "", thoughts, either(options))


def call_channel(family: Family) -> str:
    return family.calls.name.keyword.partition(" ")[0] if family.calls else ""


def _frame(family: Family) -> Channels | None:
    return (family.reasoning and family.reasoning.channels) or (family.calls and family.calls.channels) or None
