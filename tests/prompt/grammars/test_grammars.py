"""Grammars against the engine's masks and the parser: by random walks, and by replies that must or must not pass."""

import json
import re

import jsonschema
import pytest

from raysponse.core.errors import ApiError
from raysponse.core.request.output_spec import Callee, OutputSpec
from raysponse.core.request.tools import InputFormat
from raysponse.formats.spelling.builtin_families import FAMILIES
from support.grammars import BY_NAME, Model

SHORT = {"type": "string", "maxLength": 4}
SCHEMA = {
    "type": "object",
    "properties": {
        "port": SHORT,
        "port_code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 20},
        "unit": {"enum": ["m", "ft", None]},
        "either": {"anyOf": [SHORT, {"type": "integer", "minimum": 5, "maximum": 9}, {"const": True}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["days", "either"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"at": SHORT, "wet": {"type": "boolean"}, "next": {"$ref": "#/$defs/stop"}},
            "additionalProperties": False,
        }
    },
}
VALIDATE = jsonschema.Draft202012Validator(SCHEMA).validate
ARGUMENTS = {"port": 'a"\n', "days": 12, "unit": None, "either": 7, "stops": [{"at": "é", "next": {"wet": True}}]}
TIDE = Callee("tide", SCHEMA, strict=True)
LOOSE = Callee("tide_log", {"type": "crab"})
PATCH = r"""
start: "*** Begin" LF hunk+ "*** End" LF?  // A comment.
hunk: "*** Add: " path LF line+
    | "*** Drop: " path LF
path: /(.+)/
line: ("+" | "-") /(.*)/ LF -> changed
%import common.LF
"""
SUMS = 'start: sum\n?sum: INT | "(" sum "+" sum ")"\n%import common.INT\n%ignore " "'


def custom(definition, syntax="lark"):
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return Callee("edit", parameters, input_format=InputFormat(type="grammar", syntax=syntax, definition=definition))


def forced(*callees, most=1):
    return OutputSpec(callees, must_call=True, max_calls=most)


def answer_header(family):
    frame = family.calls.channels
    return frame.channel + frame.answer + frame.message if frame else ""


DISTINCT = {(family.reasoning, family.calls): family for family in FAMILIES}.values()


@pytest.fixture(scope="module", params=[(f.name, t) for f in DISTINCT for t in (True, False)], ids=str)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), BY_NAME[request.param[0]], request.param[1])


@pytest.fixture
def named(tmp_path):
    return lambda name: Model(tmp_path, BY_NAME[name])


def test_forced_calls_parse_back_valid(model):
    for seed in range(4):
        items = model.walk(forced(TIDE, most=2), seed, thinking=None, budget=6)
        made = [item for item in items if item[0] != "reasoning"]
        assert len(made) in (1, 2) and {name for name, _ in made} == {"tide"}
        for _, arguments in made:
            VALIDATE(json.loads(arguments))


def test_a_loose_callee_gets_an_object(model):
    ((name, arguments),) = model.walk(forced(LOOSE), 0)
    assert name == "tide_log" and isinstance(json.loads(arguments), dict)


def test_a_schema_binds_the_answer_after_the_budget(model):
    prompt = model.family.reasoning.open if model.family.reasoning else ""
    for seed in range(2):
        *before, (kind, text) = model.walk(OutputSpec(schema=SCHEMA), seed, prompt, thinking=True, budget=5)
        assert kind == "message" and all(item[0] == "reasoning" for item in before)
        VALIDATE(json.loads(text))


def test_auto_leaves_text_free_and_binds_a_strict_call(model):
    spec = OutputSpec((TIDE, LOOSE))
    header = answer_header(model.family)
    assert model.admits(spec, header + "High <b>tide</b> {now}.")
    assert model.admits(spec, model.written("tide", ARGUMENTS))
    assert model.admits(spec, model.written("tide_log", {"any": [1, {"b": None}], "more": "x"}))
    assert not model.admits(spec, model.written("tide", ARGUMENTS | {"days": 21}))
    assert not model.admits(spec, model.written("fly", {}))
    assert not model.admits(OutputSpec(is_subset=True), model.written("tide", ARGUMENTS))
    if model.family.calls.is_marked and not header:
        assert model.admits(spec, "Let me look. " + model.written("tide", ARGUMENTS))


def test_with_tools_and_a_schema_it_calls_or_answers(model):
    spec = OutputSpec((TIDE,), schema=SCHEMA)
    header = answer_header(model.family)
    assert model.admits(spec, model.written("tide", ARGUMENTS))
    assert model.admits(spec, header + '{"days": 1,"either": true}')
    assert not model.admits(spec, header + '{"days":  1,"either": true}')
    assert not model.admits(spec, header + "Hello")


def test_a_custom_grammar_binds_the_decoded_input(model):
    patch = '*** Begin\n*** Add: a b.py\n+print("é\\n")\t<b>\n+\n*** Drop: c\n*** End\n'
    for grammar, good, bad in [(PATCH, patch, patch.replace("+p", "p")), (SUMS, "(1 + (2+30))", "(1+2")]:
        assert model.admits(forced(custom(grammar)), model.written("edit", {"input": good}))
        assert not model.admits(forced(custom(grammar)), model.written("edit", {"input": bad}))
    pattern = r'\d{2}["\\\n]{1,3}[^a-z]{2}(?s:.)\s(?i:n\t)'
    ((_, arguments),) = model.walk(forced(custom(pattern, "regex")), 0)
    assert re.fullmatch(pattern, json.loads(arguments)["input"])


def test_a_reply_cannot_end_or_call_inside_reasoning(named):
    model, spec = named("qwen3"), OutputSpec((TIDE,))
    call = model.written("tide", ARGUMENTS)
    assert model.admits(spec, "<think>Hm.</think>\n\n" + call, thinking=None)
    assert not model.admits(spec, "<think>Hm.</think>" + call, thinking=False)
    assert not model.admits(spec, "<think>Hm.", thinking=None)
    assert not model.admits(spec, f"<think>{call}</think>", thinking=None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite33", "<think>a</think><response>yes</response>"),
        ("granite32", "Here's my thought process: a\nHere is my response: yes"),
        ("harmony", "<|channel|>analysis<|message|>a<|end|><|start|>assistant" * 2 + "<|channel|>final<|message|>yes"),
    ],
)
def test_gbnf_begins_after_the_familys_own_markers(named, name, text):
    model, spec = named(name), OutputSpec(gbnf='root ::= "yes" | "no"')
    assert model.admits(spec, text, thinking=True)
    assert not model.admits(spec, text.replace("yes", "maybe"), thinking=True)


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= [a-z]+ "x"', "abx", "ab"),
        (r'root ::= "\u00e9" . [-+\]/] [^a-c-]{ 1, 2 }  # A note.', "é\n]z", "é\n]-"),
        ('root ::= a-b aB start\na-b ::= "1"\naB ::= "2" |\nstart ::= (\n"3"\n)', "13", "23"),
        ('root ::= "(" root ")" | digit+\ndigit ::= [0-9]', "((12))", "((12)"),
        ("root ::= c0\n" + "".join(f'c{n} ::= "a" c{n + 1}\n' for n in range(99)) + 'c99 ::= "b"', "a" * 99 + "b", "b"),
    ],
    ids=["greedy", "escapes", "names", "recursive", "chained"],
)
def test_gbnf_is_read_as_llama_cpp_reads_it(named, gbnf, good, bad):
    model = named("hermes")
    assert model.admits(OutputSpec(gbnf=gbnf), good)
    assert not model.admits(OutputSpec(gbnf=gbnf), bad)


@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [("regex", r'^(yes|yes "/sir)\d?$', 'yes "/sir1', "yes "), ("lark", SUMS, "(1 + 2)", "(1 +")],
)
def test_a_pattern_binds_the_answer_after_reasoning(named, syntax, definition, good, bad):
    model = named("qwen3")
    spec = OutputSpec(pattern=InputFormat(type="grammar", syntax=syntax, definition=definition))
    assert model.admits(spec, good)
    assert model.admits(spec, f"<think>Hm.</think>\n\n{good}", thinking=True)
    assert not model.admits(spec, bad)


def test_a_family_that_reasons_always_has_a_budget(named):
    model = named("qwen3")
    unlimited = model.compile(OutputSpec(), "<think>", thinking=True).constraints.budget
    assert (unlimited.tokens, unlimited.is_open) == (None, True)
    assert model.compile(OutputSpec(), thinking=None, budget=9).constraints.budget.tokens == 9
    assert model.compile(OutputSpec(), thinking=False, budget=9).constraints.budget.tokens is None


def test_nothing_to_enforce_costs_nothing(named):
    model = named("qwen3")
    assert model.guide(OutputSpec((LOOSE,)), "<think></think>\n", thinking=None, budget=9) is None
    assert model.grammars.token_bytes(model.encode("é")[0]) == b"\xc3"


def strict(**properties):
    return forced(Callee("tide", {"properties": properties}, strict=True))


@pytest.mark.parametrize(
    ("name", "spec", "param", "why"),
    [
        (
            "hermes",
            OutputSpec(schema={"type": "crab"}, schema_param="text.format.schema"),
            "text.format.schema",
            "crab",
        ),
        ("hermes", OutputSpec(schema={"uniqueItems": True}), "json_schema", "uniqueItems"),
        ("hermes", OutputSpec(gbnf="root ::= missing"), "grammar", "missing"),
        ("hermes", OutputSpec(gbnf="root = ("), "grammar", "::="),
        ("hermes", OutputSpec(pattern=custom("(", "regex").input_format, schema_param="regex"), "regex", "unclosed"),
        ("hermes", OutputSpec(must_call=True), "tool_choice", "no tool"),
        ("hermes", forced(custom(r"\p{L}", "regex")), "tools", r"\p{L}"),
        ("hermes", forced(custom("(?=a)a", "regex")), "tools", "edit"),
        ("hermes", forced(custom("start: <[256]>")), "tools", "<[256]>"),
        ("hermes", forced(custom("start: line")), "tools", "line"),
        ("hermes", forced(custom('start: /.+/ "\\n" start?')), "tools", "swallow"),
        ("qwen3_coder", strict(day={"type": "string", "format": "date"}), "tools", "format"),
        ("gemma4", strict(pair={"type": "array", "prefixItems": [SHORT]}), "tools", "prefixItems"),
    ],
)
def test_refusals_name_the_field_and_the_reason(named, name, spec, param, why):
    with pytest.raises(ApiError, match=re.escape(why)) as refusal:
        named(name).guide(spec)
    assert refusal.value.param == param
