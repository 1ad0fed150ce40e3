"""Which whitespace is layout, on examples that are tried at every cut."""

import pytest

from formats.parsing import FAMILIES, HERMES, call, check, message, reasoning
from raysponse.formats.spelling.family import Family


@pytest.mark.parametrize("tools", [{}, {"ring": {}}])
@pytest.mark.parametrize(
    "family", [Family("plain"), *(FAMILIES[name] for name in ("HERMES", "LLAMA3", "LFM2", "MUSE"))]
)
@pytest.mark.parametrize(
    ("output", "text"), [(" \n  a\n b \n", "  a\n b"), ("\ta", "\ta"), (" a", "a"), ("  \na", "a")]
)
def test_the_first_line_keeps_its_indentation(output, text, family, tools):
    check(output, [message(text)], family=family, tools=tools)


def test_each_block_keeps_only_its_own_indentation():
    output = '  <think>\n\ta  </think>b\n  <tool_call>{"name": "ring"}\n  </tool_call>\n   c'
    check(output, [reasoning("\ta"), message("b"), call("ring", "{}"), message("   c")])


@pytest.mark.parametrize(
    ("family", "output", "items"),
    [
        (HERMES, "\n a \n", [message("\n a \n")]),
        (HERMES, " ", [message(" ")]),
        (FAMILIES["HERMES"], "\n a \n", [message("\n a \n")]),
        (FAMILIES["HERMES"], "\n<think>\nHm.\n</think>\n\n\n a\n", [reasoning("Hm."), message("\n a\n")]),
        (FAMILIES["HERMES"], '<think></think>\n\n<tool_call>{"name": "ring"}\n</tool_call>', [call("ring", "{}")]),
        (FAMILIES["HARMONY"], "<|channel|>final<|message|>\n a ", [message("\n a ")]),
    ],
)
def test_a_grammars_answer_is_not_trimmed(family, output, items):
    check(output, items, family=family, verbatim=True)
