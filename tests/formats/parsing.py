"""Runs the parser and folds its deltas into items, checking on the way that they are well ordered."""

import pickle
from typing import NamedTuple

from raysponse.core.deltas import Append, Open
from raysponse.core.job import Piece
from raysponse.formats.parser.state import advance, start
from raysponse.formats.spelling import builtin_syntaxes as syntaxes
from raysponse.formats.spelling.family import Family

TOOLS = {"brew": {}, "ring": {}}


class Item(NamedTuple):
    kind: str
    text: str
    name: str = ""
    complete: bool = True


def reasoning(text, complete=True):
    return Item("reasoning", text, "", complete)


def message(text, complete=True):
    return Item("message", text, "", complete)


def call(name, arguments, complete=True):
    return Item("call", arguments, name, complete)


def fold(deltas):
    items = []
    opened = None
    text = ""
    for delta in deltas:
        assert (opened is None) == isinstance(delta, Open)
        if isinstance(delta, Open):
            opened = delta
            text = ""
        elif isinstance(delta, Append):
            assert delta.text
            text += delta.text
        else:
            items.append(Item(opened.kind, text, opened.name, delta.complete))
            opened = None
    assert opened is None
    return items


def parse(texts, *, family=None, tools=TOOLS, prompt_end="", finish="stop", pickled=False, verbatim=False):
    state = start(family or QWEN3, tools, prompt_end, verbatim=verbatim)
    deltas = []
    for text in texts:
        state, more = advance(pickle.loads(pickle.dumps(state)) if pickled else state, [Piece(text)])
        deltas += more
    return fold(deltas + advance(state, [], finish)[1])


def check(output, items, **settings):
    for cut in range(len(output) + 1):
        assert parse([output[:cut], output[cut:]], **settings) == items
    assert parse(output, pickled=True, **settings) == items


def family(calls, reasoning=syntaxes.THINK):
    return Family("test", reasoning=reasoning, calls=calls)


THINKING = {"HARMONY": syntaxes.HARMONY_THINK, "GEMMA4": syntaxes.GEMMA4_THINK, "GRANITE": syntaxes.GRANITE_THINK}
THINKING |= {"MISTRAL": syntaxes.MISTRAL_THINK, "MISTRAL_OLD": syntaxes.GRANITE33_THINK}
THINKING |= {"MUSE": syntaxes.MUSE_THINK, "KIMI_K3": syntaxes.KIMI_K3_THINK, "MINIMAX_M3": syntaxes.MINIMAX_M3_THINK}
SYNTAXES = {name.removesuffix("_CALLS"): calls for name, calls in vars(syntaxes).items() if name.endswith("_CALLS")}
FAMILIES = {name: family(calls, THINKING.get(name, syntaxes.THINK)) for name, calls in SYNTAXES.items()}
QWEN3 = FAMILIES["HERMES"]
HERMES = family(syntaxes.HERMES_CALLS, None)
