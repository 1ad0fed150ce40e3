"""A whole reply: reasoning whose words are free, and then an answer or calls."""

import re
from enum import Enum, auto

from llguidance.gbnf_to_lark import gbnf_to_lark

from raysponse.core.request.output_spec import OutputSpec
from raysponse.formats.spelling.family import Family
from raysponse.formats.spelling.syntax import Channels, ReasoningSyntax
from raysponse.prompt.grammars.calls import calls, prose
from raysponse.prompt.grammars.rules import ANY_TEXT, Rules, Unenforceable, either, join, optional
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
    if frame := _frame(family):
        last = re.split("|".join(map(re.escape, (frame.start, *frame.ends))), prompt_end)[-1]
        header, has_body, _ = last.partition(frame.message)
        if has_body and frame.channel in header:
            return Start.THINKING if frame.channel + frame.reasoning in header else Start.IN_MESSAGE
    elif reasoning and reasoning.is_open_after(prompt_end):
        return Start.THINKING
    if not reasoning or thinking is False or prompt_end.rstrip().endswith((*reasoning.closers, reasoning.forced_close)):
        return Start.NO_THINKING
    return Start.MAY_THINK


def answer(rules: Rules, shape: OutputSpec) -> str:
    """Empty where the answer is free."""
    if shape.schema is not None:
        return rules.json(tidy(shape.schema))
    if shape.gbnf is None:
        return ""
    try:
        return rules.nest(gbnf_to_lark(shape.gbnf))
    except Exception as error:  # The converter raises bare exceptions too.
        raise Unenforceable(str(error).partition("\n")[0]) from None


def reply(rules: Rules, family: Family, shape: OutputSpec, start: Start) -> str:
    if frame := _frame(family):
        return _messages(rules, family, frame, shape, start)
    syntax, bound = family.calls, answer(rules, shape)
    text = "" if bound or shape.must_call else prose(rules, syntax) if syntax else ANY_TEXT
    options = [] if shape.must_call else [bound or text]
    if syntax and shape.callees:
        options.append(calls(rules, syntax, shape.callees, shape.max_calls, text))
    body = rules.rule(either(options))
    if not family.reasoning or start is Start.NO_THINKING:
        return body
    thought = _thought(rules, family.reasoning, syntax.openers if syntax and shape.callees else ())
    wrapped = [body]
    if marks := family.reasoning.answer:
        wrapped.append(join(rules.markup(marks.open), _GAP, body, optional(rules.markup(marks.close))))
    after_opener = join(thought, _GAP, either(wrapped))
    if start is Start.THINKING:
        return after_opener
    indent = rules.terminal(r"/\s*/" if text else r"/\n?/")
    openers = either(rules.until(indent, opener) for opener in family.reasoning.openers)
    return either([join(openers, after_opener), body])


def _thought(rules: Rules, reasoning: ReasoningSyntax, call_openers: tuple[str, ...]) -> str:
    """It holds no call, since the parser takes one that ends the output for real."""
    words = rules.without(ANY_TEXT, (*reasoning.closers, *call_openers))
    return either(rules.until(words, closer) for closer in reasoning.closers)


def _messages(rules: Rules, family: Family, frame: Channels, shape: OutputSpec, start: Start) -> str:
    markup, words, bound = rules.markup, rules.without(ANY_TEXT, frame.markers), answer(rules, shape)
    onward = frame.ends[0] + frame.start + frame.role
    rest = rules.until(words, onward)
    options, call = [], ""
    if not shape.must_call:
        options.append(join(markup(frame.channel, frame.answer, frame.message), bound or words))
    if family.calls and shape.callees:
        call = calls(rules, family.calls, shape.callees, shape.max_calls)
        preamble = join(markup(frame.channel, call_channel(family), frame.message), rest)
        options.append(call if bound or shape.must_call else join(optional(preamble), call))
    if start is Start.IN_MESSAGE:
        return either([*([] if shape.must_call else [bound or words]), *([join(markup(onward), call)] if call else [])])
    thoughts = f"({join(markup(frame.channel, frame.reasoning, frame.message), rest)})*"
    return join(
        rest if start is Start.THINKING else "", "" if start is Start.NO_THINKING else thoughts, either(options)
    )


def call_channel(family: Family) -> str:
    return family.calls.name.keyword.partition(" ")[0] if family.calls else ""


def _frame(family: Family) -> Channels | None:
    return (family.reasoning and family.reasoning.channels) or (family.calls and family.calls.channels) or None
