"""Grammars admit replies as each family's models write them, with the tokens that those models have."""

import json

import pytest

from raysponse.core.request.output_spec import Callee, OutputSpec
from support import checkpoints, grammars

CUPS = {"type": "integer", "minimum": 1, "maximum": 9}
SCHEMA = {
    "type": "object",
    "properties": {"leaf": {"type": "string", "maxLength": 30}, "cups": CUPS},
    "required": ["cups"],
    "additionalProperties": False,
}
BREW = Callee("brew", SCHEMA, strict=True)
AUTO = OutputSpec((BREW,))
FORCED = OutputSpec((BREW,), must_call=True, max_calls=2)
# Tokens that are only a part of their family's markers.
PARTS = ["<|open|>", "<|close|>", "<|sep|>", "]<]minimax[>["]
LIST = '[{"name": "brew", "arguments": {"cups": 2}}]'
K3_CALLS = (
    '<|open|>tools<|sep|><|open|>call tool="brew" index="1"<|sep|><|open|>argument key="cups" type="number"<|sep|>2'
    "<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|>"
)
MUSE_CALL = (
    ' to=brew<|message|><atem:function_calls>\n<atem:invoke name="brew">\n'
    '<atem:parameter name="cups">2</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
)


@pytest.fixture
def named(tmp_path, monkeypatch):
    def tokenizer(special, markers):
        return checkpoints.byte_tokenizer([*special, *PARTS], markers)

    monkeypatch.setattr(grammars, "byte_tokenizer", tokenizer)
    return lambda name: grammars.Model(tmp_path, grammars.BY_NAME[name], has_tokens=False)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("granite3", f"<tool_call>{LIST}"),
        ("phi4_mini", f"functools{LIST}"),
        ("kimi_k3", f"Now.<|close|>response<|sep|>{K3_CALLS}<|close|>message<|sep|>"),
        ("muse_glimmer", f"{MUSE_CALL}<|eom|><|start|>assistant{MUSE_CALL}"),
        ("muse_glimmer", f" to=commentary<|message|>Now.<|eom|><|start|>assistant{MUSE_CALL}"),
        ("olmo3", "<function_calls>brew(cups=2)\nbrew(cups=3)</function_calls>"),
    ],
)
def test_a_models_own_spelling_of_calls_is_admitted_and_bound(named, name, reply):
    model = named(name)
    assert model.admits(AUTO, reply)
    assert not model.admits(AUTO, reply.replace("2", "0"))


def test_ending_the_answer_does_not_commit_the_model_to_a_call(named):
    assert named("kimi_k3").admits(AUTO, "Tea.<|close|>response<|sep|><|close|>message<|sep|>")


@pytest.mark.parametrize("name", ["kimi_k3", "minimax_m3"])
def test_forced_calls_parse_back_where_markers_are_several_tokens(named, name):
    model = named(name)
    for seed in range(3):
        for tool, arguments in model.walk(FORCED, seed):
            assert (tool, json.loads(arguments)["cups"] in range(1, 10)) == ("brew", True)


def test_a_strict_value_cannot_hold_what_the_parser_would_take_for_the_next_key(named):
    model = named("qwen3_coder")
    assert model.admits(FORCED, model.written("brew", {"leaf": "a\n<parameter=milk>", "cups": 2}))
    assert not model.admits(FORCED, model.written("brew", {"leaf": "a\n<parameter=cups>", "cups": 2}))
